#include "plan/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"
#include "plan/sampling.h"

struct runner {
    const plan *plan;
    int32_t *slot_of;       /* [op_count]; values that are never alive together share a slot */
    int64_t *cache_offsets; /* [cache_count] of each attention op's part of a block */
    int64_t slot_floats, block_floats;
    size_t region_bytes;
    float *slots;       /* [slot count][slot_floats]; starts the one region that holds all these */
    float *gates, *ups; /* [slot_floats] each: the inside of a feed-forward op */
    float *scratch;     /* a decoded weight row, a head's attention scores, or sampling's */
    float *cache;       /* [blocks][cache_count][KV_BLOCK_TOKENS][key, value][kv width] */
    step_result *results; /* [max_outputs] of the latest step */
    int32_t result_count;
};

static float *rows_of(const runner *r, value_id value) {
    return r->slots + r->slot_of[value] * r->slot_floats;
}

/* ---- The ops ---- */

/* Separate sums, so that the loop vectorises without reordering any of them. */
static float dot(const float *a, const float *b, int64_t length) {
    enum { LANES = 16 };
    float sums[LANES] = {0};
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) sums[i] += a[at + i] * b[at + i];
    }
    float total = 0;
    for (int i = 0; i < LANES; i++) total += sums[i];
    for (; at < length; at++) total += a[at] * b[at];
    return total;
}

static void decode_row(const weight *matrix, int64_t row, float *out) {
    size_t row_bytes = block_row_bytes(matrix->type, matrix->columns);
    block_decode(matrix->type, matrix->data + (size_t)row * row_bytes, out, matrix->columns);
}

static void embed(const runner *r, const weight *table, const step *s, float *out) {
    for (int64_t i = 0; i < s->token_count; i++) {
        lathe_token token = s->tokens[i];
        if (token < 0) token = r->results[-1 - token].token;
        decode_row(table, token, out + i * table->columns);
    }
}

static void normalise(const norm_op *norm, const float *x, int64_t values, float *out) {
    for (int64_t at = 0; at < values; at += norm->group) {
        float mean_square = dot(x + at, x + at, norm->group) / (float)norm->group;
        float scale = 1 / sqrtf(mean_square + norm->epsilon);
        for (int32_t i = 0; i < norm->group; i++) out[at + i] = x[at + i] * scale * norm->gains[i];
    }
}

/* x[count][columns] to out[count][rows] */
static void multiply(const runner *r, const weight *matrix, const float *bias, const float *x,
                     int64_t count, float *out) {
    for (int64_t row = 0; row < matrix->rows; row++) {
        decode_row(matrix, row, r->scratch);
        for (int64_t i = 0; i < count; i++)
            out[i * matrix->rows + row] =
                dot(r->scratch, x + i * matrix->columns, matrix->columns) + (bias ? bias[row] : 0);
    }
}

static void rotate_row(const rotary_op *rotary, int32_t position, const float *x, int32_t width,
                       float *out) {
    int32_t pairs = rotary->head_size / 2;
    for (int32_t pair = 0; pair < pairs; pair++) {
        float angle = (float)position * rotary->frequencies[pair];
        float cosine = cosf(angle) * rotary->magnitude;
        float sine = sinf(angle) * rotary->magnitude;
        for (int32_t head = 0; head < width; head += rotary->head_size) {
            int32_t first = head + (rotary->adjacent_pairs ? 2 * pair : pair);
            int32_t second = first + (rotary->adjacent_pairs ? 1 : pairs);
            out[first] = x[first] * cosine - x[second] * sine;
            out[second] = x[second] * cosine + x[first] * sine;
        }
    }
}

static void rotate(const op *o, const step *s, const float *x, float *out) {
    for (int32_t n = 0; n < s->sequence_count; n++)
        for (int32_t i = 0; i < s->sequences[n].token_count; i++, x += o->width, out += o->width)
            rotate_row(&o->rotary, s->sequences[n].position + i, x, o->width, out);
}

static int64_t kv_width(const attention_op *attention) {
    return (int64_t)attention->kv_heads * attention->head_size;
}

/* A position's keys; its values follow them. */
static float *cached_keys(const runner *r, const attention_op *attention,
                          const step_sequence *sequence, int32_t position) {
    return r->cache + sequence->blocks[position / KV_BLOCK_TOKENS] * r->block_floats +
           r->cache_offsets[attention->cache_index] +
           position % KV_BLOCK_TOKENS * 2 * kv_width(attention);
}

static void attend_head(const runner *r, const attention_op *attention,
                        const step_sequence *sequence, int32_t position, int32_t head,
                        const float *query, float *out) {
    int32_t size = attention->head_size;
    int64_t column = (int64_t)(head / (attention->heads / attention->kv_heads)) * size;
    float *scores = r->scratch;
    float largest = -INFINITY;
    for (int32_t p = 0; p <= position; p++) {
        const float *key = cached_keys(r, attention, sequence, p) + column;
        scores[p] = dot(query, key, size) * attention->scale;
        if (scores[p] > largest) largest = scores[p];
    }
    double total = 0;
    memset(out, 0, (size_t)size * sizeof *out);
    for (int32_t p = 0; p <= position; p++) {
        const float *value = cached_keys(r, attention, sequence, p) + kv_width(attention) + column;
        float share = expf(scores[p] - largest);
        total += share;
        for (int32_t i = 0; i < size; i++) out[i] += share * value[i];
    }
    for (int32_t i = 0; i < size; i++) out[i] /= (float)total;
}

static void attend(const runner *r, const op *o, const step *s, float *out) {
    const attention_op *attention = &o->attention;
    const float *queries = rows_of(r, o->inputs[0]);
    const float *keys = rows_of(r, o->inputs[1]);
    const float *values = rows_of(r, o->inputs[2]);
    int64_t width = kv_width(attention);
    /* All are cached first: a sequence may read blocks that another fills in this step. */
    for (int32_t n = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++, keys += width, values += width) {
            float *cached = cached_keys(r, attention, sequence, sequence->position + i);
            memcpy(cached, keys, (size_t)width * sizeof *keys);
            memcpy(cached + width, values, (size_t)width * sizeof *values);
        }
    }
    for (int32_t n = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++)
            for (int32_t head = 0; head < attention->heads; head++) {
                attend_head(r, attention, sequence, sequence->position + i, head, queries, out);
                queries += attention->head_size;
                out += attention->head_size;
            }
    }
}

static void feed_forward(const runner *r, const gated_ffn_op *ffn, const float *x, int64_t count,
                         float *out) {
    multiply(r, &ffn->gate, NULL, x, count, r->gates);
    multiply(r, &ffn->up, NULL, x, count, r->ups);
    for (int64_t i = 0; i < count * ffn->up.rows; i++)
        r->ups[i] *= r->gates[i] / (1 + expf(-r->gates[i]));
    multiply(r, &ffn->down, NULL, r->ups, count, out);
}

/* Writes `count` rows of the op's value. */
static void run_op(const runner *r, const step *s, value_id value, int64_t count) {
    const op *o = &r->plan->ops[value];
    const float *x = rows_of(r, o->inputs[0]);
    float *out = rows_of(r, value);
    switch (o->kind) {
    case OP_EMBED: embed(r, &o->embed.table, s, out); break;
    case OP_NORM: normalise(&o->norm, x, count * o->width, out); break;
    case OP_LINEAR: multiply(r, &o->linear.matrix, o->linear.bias, x, count, out); break;
    case OP_ROTARY: rotate(o, s, x, out); break;
    case OP_ATTENTION: attend(r, o, s, out); break;
    case OP_GATED_FFN: feed_forward(r, &o->gated_ffn, x, count, out); break;
    case OP_ADD:
        for (int64_t i = 0; i < count * o->width; i++) out[i] = x[i] + rows_of(r, o->inputs[1])[i];
        break;
    case OP_SELECT:
        for (int64_t i = 0; i < count; i++)
            memcpy(out + i * o->width, x + (int64_t)s->outputs[i].row * o->width,
                   (size_t)o->width * sizeof *out);
        break;
    default: break;
    }
}

/* ---- Steps ---- */

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    (void)error;
    const plan *p = r->plan;
    int32_t count = s->token_count;
    for (value_id value = 0; value < p->op_count; value++) {
        if (p->ops[value].kind == OP_SELECT) count = s->output_count;
        if (count == 0) break;
        run_op(r, s, value, count);
        if (s->trace) s->trace(s->trace_context, value, rows_of(r, value), count);
    }
    int32_t width = p->ops[p->hidden].width;
    int32_t vocabulary = p->ops[p->logits].width;
    for (int64_t i = 0; i < s->output_count; i++) {
        const step_output *output = &s->outputs[i];
        if (output->hidden)
            memcpy(output->hidden, rows_of(r, p->hidden) + i * width,
                   (size_t)width * sizeof(float));
        sample_row(output, rows_of(r, p->logits) + i * vocabulary, vocabulary, r->scratch,
                   &r->results[i]);
    }
    r->result_count = s->output_count;
    return LATHE_OK;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    for (int32_t i = 0; i < r->result_count; i++) results[i] = r->results[i];
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    (void)kind;
    (void)error;
    memmove(r->cache + to * r->block_floats, r->cache + from * r->block_floats,
            (size_t)r->block_floats * sizeof(float));
    return LATHE_OK;
}

static void describe_fusion(const runner *r, value_id *kernel_of) {
    for (value_id value = 0; value < r->plan->op_count; value++) kernel_of[value] = value;
}

/* ---- Preparing ---- */

static value_id last_reader(const plan *p, value_id value) {
    if (value == p->hidden) return p->op_count;
    for (value_id reader = p->op_count - 1; reader > value; reader--)
        for (int32_t i = 0; i < p->ops[reader].input_count; i++)
            if (p->ops[reader].inputs[i] == value) return reader;
    return value;
}

/* Returns how many slots it took. `busy_until` has room for one slot an op. */
static int32_t assign_slots(runner *r, value_id *busy_until) {
    int32_t slot_count = 0;
    for (value_id value = 0; value < r->plan->op_count; value++) {
        int32_t slot = 0;
        while (slot < slot_count && busy_until[slot] >= value) slot++;
        if (slot == slot_count) slot_count++;
        busy_until[slot] = last_reader(r->plan, value);
        r->slot_of[value] = slot;
    }
    return slot_count;
}

static uint64_t bytes_of(const weight *matrix) {
    return (uint64_t)matrix->rows * block_row_bytes(matrix->type, matrix->columns);
}

/* Sizes the slots, the cache's blocks and the weights. Returns the widest row of any op. */
static int64_t measure(runner *r, const runner_options *options, runner_info *info) {
    const plan *p = r->plan;
    const weight *table = NULL;
    int64_t rows = options->max_tokens, widest = 0;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        int64_t width = o->width;
        if (o->kind == OP_SELECT) rows = options->max_outputs;
        if (o->kind == OP_EMBED) table = &o->embed.table;
        if (o->kind == OP_LINEAR) {
            info->weight_bytes_per_step += bytes_of(&o->linear.matrix);
            if (table && table->data == o->linear.matrix.data) table = NULL;
        }
        if (o->kind == OP_GATED_FFN) {
            const gated_ffn_op *ffn = &o->gated_ffn;
            width = max64(width, ffn->up.rows);
            info->weight_bytes_per_step +=
                bytes_of(&ffn->gate) + bytes_of(&ffn->up) + bytes_of(&ffn->down);
        }
        if (o->kind == OP_ATTENTION) {
            r->cache_offsets[o->attention.cache_index] = r->block_floats;
            r->block_floats += KV_BLOCK_TOKENS * 2 * kv_width(&o->attention);
        }
        r->slot_floats = max64(r->slot_floats, rows * width);
        widest = max64(widest, width);
    }
    info->weight_bytes = info->weight_bytes_per_step + (table ? bytes_of(table) : 0);
    info->block_bytes = (uint64_t)r->block_floats * sizeof(float);
    return widest;
}

static bool reserve_floats(runner *r, int32_t slot_count, const runner_options *options,
                           runner_info *info) {
    int64_t scratch_floats = max64(2 * measure(r, options, info), options->context);
    int64_t affordable = (int64_t)(memory_available() / (info->block_bytes + 1));
    info->blocks = min64(options->blocks, affordable);
    int64_t floats =
        (slot_count + 2) * r->slot_floats + scratch_floats + info->blocks * r->block_floats;
    r->region_bytes = (size_t)floats * sizeof(float);
    r->slots = region_reserve(r->region_bytes, false);
    if (!r->slots) return false;
    r->gates = r->slots + slot_count * r->slot_floats;
    r->ups = r->gates + r->slot_floats;
    r->scratch = r->ups + r->slot_floats;
    r->cache = r->scratch + scratch_floats;
    return true;
}

static void free_runner(runner *r) {
    if (!r) return;
    region_free(r->slots, r->region_bytes);
    free(r->slot_of);
    free(r->cache_offsets);
    free(r->results);
    free(r);
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    *out = NULL;
    *info = (runner_info){.device = "reference", .threads = 1};
    runner *r = calloc(1, sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    r->plan = p;
    r->slot_of = calloc((size_t)p->op_count, sizeof *r->slot_of);
    r->cache_offsets = calloc((size_t)p->cache_count + 1, sizeof *r->cache_offsets);
    r->results = calloc((size_t)options->max_outputs + 1, sizeof *r->results);
    value_id *busy_until = calloc((size_t)p->op_count, sizeof *busy_until);
    bool ready = r->slot_of && r->cache_offsets && r->results && busy_until &&
                 reserve_floats(r, assign_slots(r, busy_until), options, info);
    free(busy_until);
    if (!ready) {
        free_runner(r);
        return FAIL_MEMORY(error);
    }
    *out = r;
    return LATHE_OK;
}

const backend reference_backend = {
    .name = "reference",
    .prepare = prepare,
    .free = free_runner,
    .submit = submit,
    .wait = wait_for_step,
    .copy_block = copy_block,
    .describe_fusion = describe_fusion,
};
