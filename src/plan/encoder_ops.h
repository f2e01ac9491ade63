/* What the back ends on the host share of the ops of encoders. */
#pragma once

#include "base/common.h"
#include "plan/step.h"

static inline int32_t span_first_seen(const span_attention_op *a, int32_t position) {
    return a->reach ? (int32_t)max64(position - a->reach, 0) : 0;
}

static inline int32_t span_end_seen(const span_attention_op *a, int32_t position, int32_t length) {
    return a->reach ? (int32_t)min64((int64_t)position + a->reach + 1, length) : length;
}

/* What a query at `position` adds to its scores, by the key's position. */
static inline const float *span_biases(const span_attention_op *a, int32_t head, int32_t position) {
    return a->biases + (int64_t)head * (2 * a->longest - 1) + a->longest - 1 - position;
}

/* OP_POSITIONS or OP_POOL, over the rows of one sequence. */
void encoder_work_on_text(const op *o, const step_sequence *text, const float *x, float *out);
