/* A check of a GPU back end's kernels against their plain twins, before a model trusts them. */
#pragma once

#include "plan/backend.h"

/* Runs small random models, with the kinds of layer that `p` has, through each kind of step on
 * `tested` and on the reference back end. Fails with LATHE_ERROR_DEVICE if they differ. A check
 * that has passed is not run again. */
lathe_status self_check_run(const backend *tested, const plan *p, kv_type type,
                            lathe_error *warning, lathe_error *error);
