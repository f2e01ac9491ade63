/* What rounding a sound back end may do, and how to measure a difference that exceeds it. */
#pragma once

#include "plan/backend.h"

/* Whether the op may take its activations, or its cache, as 8-bit integers. */
bool rounding_is_int8(const op *o, kv_type cache);

enum { ROUNDING_MAX_SOURCES = OP_MAX_INPUTS };
/* The values whose errors reach an op: its inputs, and any keys and values that it borrows. Returns
 * how many there are. */
int32_t rounding_sources(const plan *p, const op *o, value_id sources[ROUNDING_MAX_SOURCES]);

/* If `value` is the keys or values of an attention op, rounds one row of it as the cache does. */
void rounding_as_cached(const plan *p, value_id value, kv_type cache, float *row);

/* Adds to one row of the op's value as much noise as a sound back end's rounding usually does. */
void rounding_imitate(const op *o, kv_type cache, float *row, uint64_t *random_state);

/* The median length of rows[count][width]. `scratch` holds `count` doubles. */
double rounding_usual_length(const float *rows, int32_t count, int32_t width, double *scratch);

/* The length of row - truth, over that of `truth` or else `usual_length` if that is greater. A row
 * whose terms nearly cancel, as the values of an attention sink do, is short, but its rounding
 * errors are as large as any other's. NaN gives infinity. */
double rounding_error(const float *row, const float *truth, int32_t width, double usual_length);

/* Subtracts the row's mean. Adding the same to all logits changes nothing, so must hide nothing. */
void rounding_centre(float *row, int32_t width);
