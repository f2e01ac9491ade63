#include "plan/random_plan.h"

#include <math.h>

#include "base/common.h"
#include "base/half.h"
#include "plan/builder.h"

typedef struct maker {
    const random_shape *shape;
    plan_builder builder;
    uint64_t state;
    int32_t matrices;
} maker;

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

static float between(maker *m, float low, float high) {
    return low + (high - low) * (float)(random_plan_bits(&m->state) >> 8) * 0x1p-24F;
}

/* ---- Weights ---- */

static void fill_floats(maker *m, block_type type, int64_t count, float size, uint8_t *out) {
    for (int64_t i = 0; i < count; i++) {
        float value = between(m, -1.7F * size, 1.7F * size);
        uint16_t half = type == TYPE_F16 ? f16_from_float(value) : float_bits(value) >> 16;
        if (type == TYPE_F32)
            memcpy(out + i * sizeof value, &value, sizeof value);
        else
            memcpy(out + i * sizeof half, &half, sizeof half);
    }
}

/* Trained weights centre on zero. Blocks that do not would give every output of a matrix a shared
 * term, which magnifies rounding in the layers after it. */
static bool looks_trained(block_type type, const uint8_t *block, float size) {
    float values[BLOCK_MAX_VALUES], sum = 0, squares = 0;
    int count = block_info_of(type)->block_values;
    block_decode(type, block, values, count);
    for (int i = 0; i < count; i++) {
        sum += values[i];
        squares += values[i] * values[i];
    }
    float ratio = sqrtf(squares / (float)count) / size;
    return ratio > 0.5F && ratio < 1.5F && sum * sum < 4 * squares;
}

/* A byte holds a scale's exponent if flipping its second bit makes the block far larger. */
static void find_exponents(block_type type, uint8_t *block, bool *is_exponent) {
    const block_info *info = block_info_of(type);
    float before[BLOCK_MAX_VALUES], after[BLOCK_MAX_VALUES];
    block_decode(type, block, before, info->block_values);
    for (int at = 0; at < info->block_bytes; at++) {
        block[at] ^= 0x40;
        block_decode(type, block, after, info->block_values);
        block[at] ^= 0x40;
        is_exponent[at] = !(random_plan_distance(after, before, info->block_values) < 10);
    }
}

/* Blocks are random bytes that happen to decode to plausible weights, which needs no encoder and
 * reaches codes and scales that none would write. Few exponents are plausible, so all but the first
 * blocks borrow theirs. */
static void fill_blocks(maker *m, block_type type, int64_t count, float size, uint8_t *out) {
    enum { ORIGINALS = 4 };
    bool is_exponent[BLOCK_MAX_VALUES] = {false};
    int bytes = block_info_of(type)->block_bytes;
    for (int64_t i = 0; i < count; i++) {
        uint8_t *block = out + i * bytes;
        if (i == ORIGINALS) find_exponents(type, out, is_exponent);
        do {
            const uint8_t *original =
                out + random_plan_bits(&m->state) % min64(i + 1, ORIGINALS) * bytes;
            for (int at = 0; at < bytes; at++)
                block[at] = is_exponent[at] ? original[at] : random_plan_bits(&m->state) >> 24;
        } while (!looks_trained(type, block, size));
    }
}

static weight sized_matrix(maker *m, int64_t rows, int64_t columns, float size) {
    block_type type = m->shape->types[m->matrices++ % m->shape->type_count];
    const block_info *info = block_info_of(type);
    int64_t blocks = rows * columns / info->block_values;
    uint8_t *data = (uint8_t *)plan_new_floats(&m->builder, blocks * info->block_bytes / 4 + 1);
    if (data) (info->code_bits ? fill_blocks : fill_floats)(m, type, blocks, size, data);
    return (weight){.name = "random", .type = type, .rows = rows, .columns = columns, .data = data};
}

/* Its outputs are about as large as its inputs. */
static weight matrix(maker *m, int64_t rows, int64_t columns) {
    return sized_matrix(m, rows, columns, 1 / sqrtf((float)columns));
}

static const float *vector(maker *m, int32_t length, float low, float high) {
    float *values = plan_new_floats(&m->builder, length);
    for (int32_t i = 0; values && i < length; i++) values[i] = between(m, low, high);
    return values;
}

/* ---- Ops ---- */

static value_id norm(maker *m, value_id x, int32_t group) {
    return plan_norm(&m->builder, x, (norm_op){vector(m, group, 0.5F, 1.5F), group, 1e-2F});
}

static value_id linear(maker *m, value_id x, int32_t rows, int32_t columns) {
    linear_op settings = {.matrix = matrix(m, rows, columns)};
    if (m->shape->biases) settings.bias = vector(m, rows, -0.5F, 0.5F);
    return plan_linear(&m->builder, x, settings);
}

static value_id attention(maker *m, value_id x, rotary_op rotary) {
    const random_shape *s = m->shape;
    value_id q = linear(m, x, s->heads * s->head_size, s->width);
    value_id k = linear(m, x, s->kv_heads * s->head_size, s->width);
    value_id v = linear(m, x, s->kv_heads * s->head_size, s->width);
    if (s->head_norms) {
        q = norm(m, q, s->head_size);
        k = norm(m, k, s->head_size);
    }
    q = plan_rotary(&m->builder, q, rotary);
    k = plan_rotary(&m->builder, k, rotary);
    attention_op settings = {.heads = s->heads,
                             .kv_heads = s->kv_heads,
                             .head_size = s->head_size,
                             .scale = 1 / sqrtf((float)s->head_size)};
    x = plan_attention(&m->builder, q, k, v, settings);
    return linear(m, x, s->width, s->heads * s->head_size);
}

static value_id feed_forward(maker *m, value_id x) {
    gated_ffn_op ffn = {0};
    ffn.gate = matrix(m, m->shape->ffn_width, m->shape->width);
    ffn.up = matrix(m, m->shape->ffn_width, m->shape->width);
    ffn.down = matrix(m, m->shape->width, m->shape->ffn_width);
    return plan_gated_ffn(&m->builder, x, ffn);
}

static rotary_op rotation(maker *m) {
    int32_t size = m->shape->head_size;
    float *frequencies = plan_new_floats(&m->builder, size / 2);
    for (int32_t i = 0; frequencies && i < size / 2; i++)
        frequencies[i] = powf(1e4F, -2 * (float)i / (float)size);
    return (rotary_op){.frequencies = frequencies,
                       .head_size = size,
                       .adjacent_pairs = m->shape->adjacent_pairs,
                       .magnitude = 1.1F};
}

lathe_status random_plan_build(const random_shape *shape, plan **out, lathe_error *error) {
    maker m = {.shape = shape};
    plan_builder *builder = &m.builder;
    rotary_op rotary = rotation(&m);
    weight table = sized_matrix(&m, shape->vocabulary, shape->width,
                                shape->residual_size > 0 ? shape->residual_size : 1);
    value_id x = plan_embed(builder, table);
    for (builder->layer = 0; builder->layer < shape->layers; builder->layer++) {
        x = plan_add(builder, x, attention(&m, norm(&m, x, shape->width), rotary));
        x = plan_add(builder, x, feed_forward(&m, norm(&m, x, shape->width)));
    }
    builder->layer = -1;
    value_id hidden = norm(&m, plan_select(builder, x), shape->width);
    if (!shape->tied) table = matrix(&m, shape->vocabulary, shape->width);
    plan_linear(builder, hidden, (linear_op){.matrix = table});
    return plan_finish(builder, hidden, out, error);
}
