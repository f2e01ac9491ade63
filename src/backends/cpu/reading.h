/* Chooses how to read weights ahead, by timing each way on this machine. No result depends on it.
 */
#pragma once

#include "backends/cpu/runner.h"

/* Sets `reading` in each of the runner's matrices, once they are packed. Takes some milliseconds.
 */
void reading_choose(runner *r);
