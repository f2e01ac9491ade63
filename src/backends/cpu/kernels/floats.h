/* Products in floats: unquantised weights, and both halves of attention. */
#pragma once

#include "backends/cpu/kernels/vector.h"

INLINE floats load_elements(element_type type, const uint8_t *from) {
    switch (type) {
    case ELEMENT_F32: return load_floats(from);
    case ELEMENT_F16: return load_f16(from);
    case ELEMENT_BF16: return (floats)(load_u16(from) << 16);
    case ELEMENT_INT8:
    case ELEMENT_INT16:
    case ELEMENT_FP8:
    case ELEMENT_COUNT:
    default: return to_floats(load_int8(from));
    }
}

/* For the line that is read at `offset`. */
INLINE void prefetch_floats(const read_ahead *ahead, size_t offset, int tokens) {
    enum { STREAMS = 8 };
    size_t line = offset / CACHE_LINE;
    if (tokens <= STREAMED_FLOAT_TOKENS && ahead->window)
        prefetch_near(ahead->from, ahead->done / STREAMS + line / STREAMS * CACHE_LINE +
                                       line % STREAMS * (ahead->window / STREAMS));
    else
        prefetch(ahead->from, offset);
}

INLINE void multiply_float_tile(element_type type, const float_product *p, int first, int tokens) {
    enum { X_STRIDE = sizeof(float_strip) / sizeof(float) };
    size_t half_bytes = LANES * element_bytes(type);
    const float *x = p->x + (size_t)first * X_STRIDE;
    float *sums = p->sums + first * p->sums_stride;
    floats totals[FLOAT_TILE][2];
    UNROLLED (int t = 0; t < tokens; t++)
        UNROLLED (int h = 0; h < 2; h++) {
            totals[t][h] = load_floats(sums + t * p->sums_stride + h * LANES);
        }
    const uint8_t *weights = p->weights;
    for (int column = 0; column < p->columns; column++) {
        UNROLLED (size_t at = 0; at < 2 * half_bytes; at += CACHE_LINE)
            prefetch_floats(&p->ahead, 2 * half_bytes * column + at, tokens);
        floats low = load_elements(type, weights + column * p->column_stride);
        floats high = load_elements(type, weights + column * p->column_stride + half_bytes);
        UNROLLED (int t = 0; t < tokens; t++) {
            floats value = splat(x[t * X_STRIDE + column]);
            totals[t][0] = multiply_add(low, value, totals[t][0]);
            totals[t][1] = multiply_add(high, value, totals[t][1]);
        }
    }
    UNROLLED (int t = 0; t < tokens; t++)
        UNROLLED (int h = 0; h < 2; h++) {
            store_floats(sums + t * p->sums_stride + h * LANES, totals[t][h]);
        }
}

INLINE void multiply_floats(element_type type, const float_product *product) {
    static const int tiles[] = {12, 8, 6, 4, 3, 2, 1};
    float_product p = *product; /* a copy, which the stores cannot alias */
    int done = 0;
    UNROLLED (int i = 0; i < 7; i++) {
        if (tiles[i] > FLOAT_TILE) continue;
        for (; done + tiles[i] <= p.tokens; done += tiles[i])
            multiply_float_tile(type, &p, done, tiles[i]);
    }
}

static void multiply_f32(const float_product *p) { multiply_floats(ELEMENT_F32, p); }
static void multiply_f16(const float_product *p) { multiply_floats(ELEMENT_F16, p); }
static void multiply_bf16(const float_product *p) { multiply_floats(ELEMENT_BF16, p); }
static void multiply_int8(const float_product *p) { multiply_floats(ELEMENT_INT8, p); }

/* Each pair of columns becomes two columns of f16, which hold 1/256 of the values. */
INLINE void expand_fp8(const uint8_t *codes, int columns, shorts *out) {
    for (int i = 0; i < columns; i += 2, codes += VECTOR_BYTES) {
        shorts pair = (shorts)load_words(codes), kept = (shorts)((words){0} + 0xbf80bf80U);
        out[i] = (shorts)((unsigned_shorts)pair << 8) >> 1 & kept;
        out[i + 1] = pair >> 1 & kept;
    }
}

static void multiply_fp8(const float_product *p) {
    enum { TOKENS = 4 * FLOAT_TILE, BLOCK_BYTES = PANEL_ROWS * (4 + FP8_BLOCK_COLUMNS) };
    shorts halves[FP8_BLOCK_COLUMNS];
    floats unscaled[TOKENS][2];
    for (int first = 0; first < p->columns; first += FP8_BLOCK_COLUMNS) {
        size_t start = (size_t)first / FP8_BLOCK_COLUMNS * BLOCK_BYTES;
        const uint8_t *scales = p->weights + start;
        float_product part = {.weights = (const uint8_t *)halves,
                              .column_stride = sizeof *halves,
                              .columns = (int)min64(FP8_BLOCK_COLUMNS, p->columns - first),
                              .ahead = p->ahead,
                              .sums = (float *)unscaled,
                              .sums_stride = PANEL_ROWS};
        if (part.ahead.window)
            part.ahead.done += start;
        else
            part.ahead.from = address_ahead(part.ahead.from, start);
        expand_fp8(scales + 2 * VECTOR_BYTES, part.columns, halves);
        for (int done = 0; done < p->tokens; done += TOKENS) {
            part.x = p->x + done * (sizeof(float_strip) / sizeof(float)) + first;
            part.tokens = (int)min64(TOKENS, p->tokens - done);
            memset(unscaled, 0, part.tokens * sizeof *unscaled);
            multiply_f16(&part);
            for (int i = 0; i < 2 * part.tokens; i++) {
                float *sum = p->sums + (done + i / 2) * p->sums_stride + i % 2 * LANES;
                floats scale = load_floats(scales + i % 2 * VECTOR_BYTES) * 256;
                store_floats(sum, multiply_add(unscaled[i / 2][i % 2], scale, load_floats(sum)));
            }
        }
    }
}
