/* Turning floats into the types that weights are stored in. */
#pragma once

#include "quant/quant.h"

/* F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K and Q6_K. */
bool block_can_encode(block_type type);

/* The K-quants choose their scales by a search, which can favour the columns that matter most. */
bool block_weighs_columns(block_type type);
/* Replaces each column's sum of squares, over some of a matrix's rows, by its importance. */
void block_importance_from_squares(float *columns, int64_t count);

/* Writes block_row_bytes(type, count) bytes, which need no alignment. A last block that the values
 * do not fill is completed with zeros. The same values give the same bytes on every machine.
 * `importance` has one for each value, or is NULL if all are alike.
 *
 * Returns false if the type cannot hold some value. One that is too large is then stored as the
 * largest that fits, and a NaN as zero. Float types hold infinities and NaNs as they are. */
bool block_encode(block_type type, const float *values, const float *importance, void *out,
                  int64_t count);

/* The smallest of GGUF's types that takes the codes and scales of an affine or zero-point type as
 * they are, or TYPE_COUNT. `is_centred` says that every zero point is the middle code. Only a BF16
 * scale or offset under 2^-17 is rounded, as the F16 scale of any other choice would be. */
block_type block_type_with_same_values(block_type type, bool is_centred);
/* Rewrites `count` values in the type that this gave. False if a scale is beyond F16's range. */
bool block_move_codes(block_type from, const void *source, block_type to, void *out, int64_t count);
