/* The tokens that some threads can take, found without trying each. */
#pragma once

#include "text/grammar/cache.h"
#include "text/grammar/matching/chart.h"

/* Writes the whole mask, and leaves the chart as it was. False if out of memory. */
bool mask_fill(const grammar *compiled, chart *c, thread_set set, bool drops_space,
               uint32_t *allowed);
