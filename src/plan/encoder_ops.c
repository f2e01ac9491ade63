#include "plan/encoder_ops.h"

#include <string.h>

static void add_row(const float *restrict row, int64_t width, float *restrict sum) {
    for (int64_t i = 0; i < width; i++) sum[i] += row[i];
}

static void add_positions(const op *o, const step_sequence *text, const float *x, float *out) {
    const positions_op *tables = &o->positions;
    int64_t width = o->width;
    memcpy(out, x, sizeof *out * width * text->token_count);
    for (int32_t t = 0; t < text->token_count; t++, out += width) {
        int32_t position = text->position + t;
        bool is_second =
            tables->type_count > 1 && text->second_start > 0 && position >= text->second_start;
        if (tables->types) add_row(tables->types + is_second * width, width, out);
        if (tables->positions) add_row(tables->positions + position * width, width, out);
    }
}

static void pool(const op *o, const step_sequence *text, const float *x, float *out) {
    int64_t width = o->width, first = text->unpooled_count;
    int64_t end = o->pool.takes_first ? first + 1 : text->token_count;
    memset(out, 0, sizeof *out * width);
    for (int64_t t = first; t < end; t++) add_row(x + t * width, width, out);
    for (int64_t i = 0; i < width; i++) out[i] /= (float)(end - first);
    for (int64_t t = 1; t < text->token_count; t++)
        memcpy(out + t * width, out, sizeof *out * width);
}

void encoder_work_on_text(const op *o, const step_sequence *text, const float *x, float *out) {
    (o->kind == OP_POOL ? pool : add_positions)(o, text, x, out);
}
