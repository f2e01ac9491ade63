/* A check of a GPU back end's kernels against their plain twins, before a model trusts them. */
#pragma once

#include "plan/backend.h"
#include "plan/random_plan.h"

enum { SELF_CHECK_STEPS = 8, SELF_CHECK_POSITIONS = 160 };

typedef struct self_check {
    const char *name; /* of what it tries, such as "experts and windows" */
    random_shape shape;
    /* Of one sequence, up to the first 0; at most SELF_CHECK_POSITIONS in all. A single token is
     * the last step's sample. If two end the list, the first goes on. */
    int32_t step_tokens[SELF_CHECK_STEPS];
} self_check;

/* Runs a small random model on `tested` and on the reference back end. Fails with
 * LATHE_ERROR_DEVICE if their logits differ, or a sample breaks plan/sampling.h. */
lathe_status self_check_against_reference(const backend *tested, const self_check *check,
                                          kv_type type, lathe_error *error);
