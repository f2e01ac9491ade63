/* Turning each task's ops into its kernels' arguments. */
#pragma once

#include "backends/cuda/resident.h"

/* The back end's `supports`. */
bool arguments_support(const op *o, lathe_error *reason);

/* Places the weights and claims the memory that the kernels use. The first pass over a cut only
 * counts; the second, once all is allocated, uploads. The conveyed cut follows the usual one. */
void arguments_bind(resident_plan *r, plan_cut *cut, const runner_options *options);
