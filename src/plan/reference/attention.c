#include <math.h>
#include <string.h>

#include "base/common.h"
#include "plan/indexer.h"
#include "plan/reference/runner.h"

/* A position's keys; its values follow them. */
static float *cached_keys(const runner *r, const attention_op *attention,
                          const step_sequence *sequence, int32_t position) {
    const int32_t *blocks = attention->window ? sequence->window_blocks : sequence->blocks;
    return block_at(r, attention_cache_kind(attention), blocks[position / KV_BLOCK_TOKENS]) +
           r->cache_offsets[attention->cache_index] +
           position % KV_BLOCK_TOKENS * 2 * kv_width(attention);
}

static void cache_step(const runner *r, const op *o, const step *s) {
    const float *keys = rows_of(r, o->inputs[1]);
    const float *values = rows_of(r, o->inputs[2]);
    int64_t width = kv_width(&o->attention);
    for (int32_t n = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++, keys += width, values += width) {
            float *cached = cached_keys(r, &o->attention, sequence, sequence->position + i);
            memcpy(cached, keys, (size_t)width * sizeof *keys);
            memcpy(cached + width, values, (size_t)width * sizeof *values);
        }
    }
}

static int32_t seen_count(const attention_op *attention, int32_t position) {
    if (attention->indexer) return indexer_seen_count(attention->indexer, position);
    return attention->window ? (int32_t)min64(attention->window, position + 1) : position + 1;
}

static int32_t seen_position(const runner *r, const attention_op *attention, int32_t position,
                             int32_t i) {
    if (attention->indexer)
        return indexer_seen_position(attention->indexer, r->chosen_groups, position, i);
    return position + 1 - seen_count(attention, position) + i;
}

static void attend_head(const runner *r, const attention_op *attention,
                        const step_sequence *sequence, int32_t position, int32_t head,
                        const float *query, float *out) {
    int32_t size = attention->head_size;
    int64_t column = (int64_t)(head / (attention->heads / attention->kv_heads)) * size;
    int32_t seen = seen_count(attention, position);
    float *scores = r->scratch, scale = attention_scale_at(attention, position);
    float sink = attention->sinks ? attention->sinks[head] : -INFINITY, largest = sink;
    for (int32_t n = 0; n < seen; n++) {
        int32_t p = seen_position(r, attention, position, n);
        const float *key = cached_keys(r, attention, sequence, p) + column;
        scores[p] = reference_dot(query, key, size) * scale;
        if (attention->cap) scores[p] = attention->cap * tanhf(scores[p] / attention->cap);
        if (scores[p] > largest) largest = scores[p];
    }
    double total = expf(sink - largest);
    memset(out, 0, (size_t)size * sizeof *out);
    for (int32_t n = 0; n < seen; n++) {
        int32_t p = seen_position(r, attention, position, n);
        const float *value = cached_keys(r, attention, sequence, p) + kv_width(attention) + column;
        float share = expf(scores[p] - largest);
        total += share;
        for (int32_t i = 0; i < size; i++) out[i] += share * value[i];
    }
    for (int32_t i = 0; i < size; i++) out[i] /= (float)total;
}

void reference_attend(const runner *r, const step *s, value_id value) {
    const op *o = &r->plan->ops[value];
    const attention_op *attention = &o->attention;
    const float *queries = rows_of(r, o->inputs[0]);
    float *out = rows_of(r, value);
    /* All are cached first: a sequence may read blocks that another fills in this step. */
    if (!attention->borrows_cache) cache_step(r, o, s);
    if (attention->indexer) reference_cache_index(r, o, s);
    for (int32_t n = 0, row = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++, row++) {
            if (attention->indexer)
                reference_choose_groups(r, o, sequence, sequence->position + i, row);
            for (int32_t head = 0; head < attention->heads; head++) {
                attend_head(r, attention, sequence, sequence->position + i, head, queries, out);
                queries += attention->head_size;
                out += attention->head_size;
            }
        }
    }
}
