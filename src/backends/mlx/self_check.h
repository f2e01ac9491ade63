/* What MLX must get right before a model trusts it. */
#pragma once

#include "plan/backend.h"

/* Tries the kinds of layer that `p` has. A check that has passed is not run again. */
lathe_status self_check_run(const backend *tested, const plan *p, kv_type type, lathe_error *error);
