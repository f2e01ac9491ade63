/* The kernels of a step, in order. */
#pragma once

#include "backends/cuda/resident.h"

/* Queues the step in r->packet, from embedding to sampling. `traced` is NULL unless the step has a
 * trace, which waits for the device at each value and so cannot be recorded. */
lathe_status forward_queue(resident_plan *r, const step *traced, lathe_error *error);

/* Queues the download of the hidden states and logits that `s`, the latest step, asked for. */
void forward_fetch_rows(resident_plan *r, const step *s);
