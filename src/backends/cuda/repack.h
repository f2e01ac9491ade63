/* Repacking weights of any type, without loss, into the layouts of kernels.h. */
#pragma once

#include "backends/cuda/kernels.h"
#include "plan/weight.h"

/* All but its pointers. */
cuda_matrix repack_shape(const weight *source);
/* Writes a strip from the first `count` of `rows`, and returns its unit. */
uint8_t repack_strip(const cuda_matrix *shape, const weight *source, row_run rows, int64_t count,
                     uint8_t *strip);
