/* Choosing the scales and codes of a K-quant block. Private to this folder. */
#pragma once

#include "quant/quant.h"

/* `x` is 256 finite values, within the reach of f16 scales. Each has an importance above 0. */
void search_block_with_mins(const block_info *info, const float *x, const float *importance,
                            unpacked_block *out);
void search_centred_block(const block_info *info, const float *x, const float *importance,
                          unpacked_block *out);
