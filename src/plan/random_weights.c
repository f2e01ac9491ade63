#include "plan/random_weights.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"

uint32_t random_plan_bits(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

float random_plan_distance(const float *actual, const float *expected, int64_t length) {
    double difference = 0, size = 0;
    for (int64_t i = 0; i < length; i++) {
        difference += ((double)actual[i] - expected[i]) * ((double)actual[i] - expected[i]);
        size += (double)expected[i] * expected[i];
    }
    return (float)sqrt(difference / size);
}

float random_between(random_maker *m, float low, float high) {
    return low + (high - low) * (float)(random_plan_bits(&m->state) >> 8) * 0x1p-24F;
}

float *random_vector(random_maker *m, int64_t length, float low, float high) {
    float *values = plan_new_floats(&m->builder, length);
    for (int64_t i = 0; values && i < length; i++) values[i] = random_between(m, low, high);
    return values;
}

/* ---- Values ---- */

static void fill_floats(random_maker *m, block_type type, int64_t count, float size, uint8_t *out) {
    for (int64_t i = 0; i < count; i++) {
        float value = random_between(m, -1.7F * size, 1.7F * size);
        uint16_t half = type == TYPE_F16 ? f16_from_float(value) : float_bits(value) >> 16;
        if (type == TYPE_F32)
            memcpy(out + i * sizeof value, &value, sizeof value);
        else
            memcpy(out + i * sizeof half, &half, sizeof half);
    }
}

static uint32_t scale_bits(scale_format format, float scale) {
    switch (format) {
    case SCALE_F16: return f16_from_float(scale);
    case SCALE_BF16: return float_bits(scale) >> 16;
    case SCALE_F32: return float_bits(scale);
    case SCALE_EXPONENT: break;
    }
    return (uint32_t)(128 + lrintf(log2f(fabsf(scale))));
}

static bool has_min_scale(const block_info *info) {
    return info->has_mins && !info->mins_are_zero_points;
}

static void set_scales(block_type type, uint8_t *block, float scale, float min_scale) {
    const block_info *info = block_info_of(type);
    size_t bytes = (size_t)scale_bytes(info->scale_format);
    block_set_scale(type, block, scale_bits(info->scale_format, scale));
    if (!has_min_scale(info)) return;
    uint32_t bits = scale_bits(info->scale_format, min_scale);
    memcpy(block + info->scale_offset + bytes, &bits, bytes);
}

/* Takes out what no file holds: NaN, negative 8-bit scales, and zero points far from the middle. */
static void tame_block(const block_info *info, uint8_t *block) {
    uint8_t *after_scale = block + scale_bytes(info->scale_format);
    int floats = info->codes_are_e4m3 ? info->block_values : info->groups_are_e4m3 ? 16 : 0;
    for (int i = 0; i < floats; i++) {
        if ((after_scale[i] & 0x7f) == 0x7f) after_scale[i]--;
        if (info->groups_are_e4m3) after_scale[i] &= 0x7f;
    }
    if (info->mins_are_zero_points)
        *after_scale = (uint8_t)((1 << (info->code_bits - 1)) - *after_scale % 2);
}

typedef struct moments {
    float mean, size; /* the second is the root mean square */
} moments;

static moments moments_with(block_type type, uint8_t *block, int count, float scale,
                            float min_scale) {
    float values[BLOCK_MAX_VALUES], sum = 0, squares = 0;
    set_scales(type, block, scale, min_scale);
    block_decode(type, block, values, count);
    for (int i = 0; i < count; i++) {
        sum += values[i];
        squares += values[i] * values[i];
    }
    return (moments){sum / (float)count, sqrtf(squares / (float)count)};
}

/* Random bytes, which need no encoder and reach codes that none would write, with scales to make
 * the first `count` of this `size`. Trained weights centre on zero. Blocks that did not would give
 * every output of a matrix a shared term, which magnifies rounding in the layers after it. */
static void fill_block(random_maker *m, block_type type, int count, float size, uint8_t *block) {
    const block_info *info = block_info_of(type);
    float scale, minimum = 0; /* the second is for a scale of 1 */
    do { /* again if the values are all in one group, and it drew a scale or a minimum of zero */
        for (int at = 0; at < info->block_bytes; at++)
            block[at] = random_plan_bits(&m->state) >> 24;
        tame_block(info, block);
        if (has_min_scale(info))
            minimum = -moments_with(type, block, count, 1, 0).mean /
                      moments_with(type, block, count, 0, 1).mean;
        scale = size * random_between(m, 0.5F, 1.25F) /
                moments_with(type, block, count, 1, minimum).size;
    } while (!isfinite(scale * minimum));
    if (random_between(m, -1, 1) < 0) scale = -scale;
    set_scales(type, block, scale, scale * minimum);
}

/* Most blocks of a large matrix repeat earlier ones, in random order. */
static void fill_blocks(random_maker *m, block_type type, int64_t count, float size, uint8_t *out) {
    enum { DISTINCT = 128 };
    const block_info *info = block_info_of(type);
    size_t bytes = (size_t)info->block_bytes;
    for (int64_t i = 0; i < min64(count, DISTINCT); i++)
        fill_block(m, type, info->block_values, size, out + i * bytes);
    for (int64_t i = DISTINCT; i < count; i++)
        memcpy(out + i * bytes, out + random_plan_bits(&m->state) % DISTINCT * bytes, bytes);
}

/* They start as all ones, which no type takes for a plausible weight. */
static uint8_t *new_bytes(random_maker *m, size_t count) {
    uint8_t *bytes = (uint8_t *)plan_new_floats(&m->builder, divide_up((int64_t)count, 4));
    if (bytes) memset(bytes, 0xff, count);
    return bytes;
}

weight random_matrix(random_maker *m, block_type type, int64_t rows, int64_t columns, float size) {
    const block_info *info = block_info_of(type);
    int64_t blocks = rows * divide_up(columns, info->block_values);
    uint8_t *data = new_bytes(m, (size_t)(blocks * info->block_bytes));
    if (data) (info->code_bits ? fill_blocks : fill_floats)(m, type, blocks, size, data);
    int rest = (int)(columns % info->block_values);
    for (int64_t row = 1; data && rest && row <= rows; row++)
        fill_block(m, type, rest, size, data + (row * blocks / rows - 1) * info->block_bytes);
    return (weight){.name = "random", .type = type, .rows = rows, .columns = columns, .data = data};
}

/* ---- Layouts. Each keeps `spread` rows apart what were neighbours. ---- */

static weight transposed(random_maker *m, weight w, size_t spread) {
    size_t bytes = block_row_bytes(w.type, 1);
    uint8_t *data = new_bytes(m, spread * weight_bytes(&w));
    w.packing = (matrix_packing){PACKING_TRANSPOSED, .skipped_rows = (int64_t)spread - 1,
                                 .file_rows = (int64_t)spread * w.rows};
    for (int64_t row = 0; data && row < w.rows; row++)
        for (int64_t column = 0; column < w.columns; column++, w.data += bytes)
            memcpy(data + (column * w.rows + row) * spread * bytes, w.data, bytes);
    w.data = data;
    return w;
}

static weight with_exponents_apart(random_maker *m, weight w, size_t spread) {
    const block_info *info = block_info_of(w.type);
    size_t blocks = (size_t)w.columns / info->block_values, code_bytes = info->block_bytes - 1;
    uint8_t *exponents = new_bytes(m, spread * w.rows * blocks);
    uint8_t *codes = new_bytes(m, spread * w.rows * blocks * code_bytes);
    for (size_t i = 0; exponents && codes && i < w.rows * blocks; i++) {
        size_t at = i / blocks * spread * blocks + i % blocks;
        exponents[at] = w.data[i * info->block_bytes];
        memcpy(codes + at * code_bytes, w.data + i * info->block_bytes + 1, code_bytes);
    }
    w.data = codes;
    w.packing =
        (matrix_packing){PACKING_STREAMS, .skipped_rows = (int64_t)spread - 1, .group_rows = 1,
                         .group_columns = info->block_values, .scales = {exponents, blocks, 1}};
    return w;
}

static weight interleaved(random_maker *m, weight w, size_t spread) {
    size_t bytes = weight_row_bytes(&w);
    uint8_t *data = new_bytes(m, spread * weight_bytes(&w));
    w.packing.skipped_rows = (int64_t)spread - 1;
    for (int64_t row = 0; data && row < w.rows; row++)
        memcpy(data + row * spread * bytes, w.data + row * bytes, bytes);
    w.data = data;
    return w;
}

weight random_laid_out(random_maker *m, weight w) {
    size_t spread = m->shape->interleaved ? 2 : 1;
    if (m->builder.failed) return w;
    if (m->shape->rearranged && w.type == TYPE_MXFP4) return with_exponents_apart(m, w, spread);
    if (m->shape->rearranged && !block_info_of(w.type)->code_bits) return transposed(m, w, spread);
    return spread > 1 ? interleaved(m, w, spread) : w;
}
