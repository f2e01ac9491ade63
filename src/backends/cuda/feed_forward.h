/* A feed-forward, dense or of routed experts: two products, and what lies between them. */
#pragma once

#include "backends/cuda/conveyor.h"
#include "backends/cuda/kernels.h"

/* The products' input, and all that the last does with its output, are the caller's to set. */
typedef struct feed_forward {
    cuda_product gate; /* has no parts, unless the gate's type is not the up matrix's */
    cuda_product widen, narrow;
    /* Without a gate, `gate` multiplies by the up matrix, `widen` has no parts, and this makes
     * its output. */
    cuda_inner inner;
    cuda_grouping grouping; /* with experts */
    cuda_choosing choosing; /* has no `out`, unless their router needs it */
} feed_forward;

/* With experts and many rows, `narrow` leaves a row for each visit, for the caller to mix. */
void feed_forward_queue(conveyor *weights, feed_forward *f, cuda_operand input,
                        const cuda_split_space *split);
