/* Turning each task's ops into its kernels' arguments. */
#pragma once

#include "backends/cuda/resident.h"

/* Refuses, by name, an op whose shape or type no kernel takes. */
lathe_status arguments_check(const op *o, lathe_error *error);

/* Places the weights and claims the working memory that they point to. The first pass over a cut
 * only counts; the second, once both are allocated, uploads. */
void arguments_bind(resident_plan *r, const runner_options *options);
/* Points the kernels at their cache_part, once that has its memory. */
void arguments_bind_caches(resident_plan *r);
