/* Choosing how much of a model, and of its cache, the GPU holds. */
#pragma once

#include "backends/cuda/resident.h"

/* Leaves `r` cut and counted for the choice, and fills in the GPU's part of `info`. */
lathe_status fitting_choose(resident_plan *r, const runner_options *options, runner_info *info,
                            lathe_error *error);
/* Takes that from the GPU's budget, once the host's part has settled info->blocks. */
lathe_status fitting_take(const resident_plan *r, const runner_options *options,
                          const runner_info *info, lathe_error *error);
