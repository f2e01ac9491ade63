/* A check of a GPU back end's kernels against their plain twins, before a model trusts them. */
#pragma once

#include "plan/backend.h"

/* Runs a small random model, with every weight type, through each kind of step on `tested` and on
 * the reference back end. Fails with LATHE_ERROR_DEVICE if they differ. */
lathe_status self_check_run(const backend *tested, kv_type type, lathe_error *error);
