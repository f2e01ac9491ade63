/* llama-server's "samplers": which samplers run, and in what order. */
#pragma once

#include "server/task.h"

/* After the sampling settings. Turns off those that the list leaves out, and places the
 * temperature. Refuses an order that would give other tokens than lathe's. */
void sampler_order_read(task *t, fields *f);
