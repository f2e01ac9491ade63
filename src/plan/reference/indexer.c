/* An indexer's cache follows its layer's keys and values in a block: keys[slot][head_size], and
 * then the same for each group. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "plan/indexer.h"
#include "plan/reference/runner.h"

static float *index_of(const runner *r, const attention_op *attention,
                       const step_sequence *sequence, int32_t position) {
    return block_at(r, CACHE_FULL, sequence->blocks[position / KV_BLOCK_TOKENS]) +
           r->cache_offsets[attention->cache_index] + kv_width(attention) * 2 * KV_BLOCK_TOKENS;
}

static float *key_at(const runner *r, const attention_op *attention, const step_sequence *sequence,
                     int32_t position) {
    return index_of(r, attention, sequence, position) +
           (int64_t)(position % KV_BLOCK_TOKENS) * attention->indexer->head_size;
}

/* Of the group that holds this position. */
static float *group_key_at(const runner *r, const attention_op *attention,
                           const step_sequence *sequence, int32_t position) {
    const indexer *x = attention->indexer;
    int64_t slot = KV_BLOCK_TOKENS + position % KV_BLOCK_TOKENS / x->group_size;
    return index_of(r, attention, sequence, position) + slot * x->head_size;
}

static void pool(const runner *r, const attention_op *attention, const step_sequence *sequence,
                 int32_t first) {
    const indexer *x = attention->indexer;
    float *sum = group_key_at(r, attention, sequence, first);
    memset(sum, 0, (size_t)x->head_size * sizeof *sum);
    for (int32_t position = first; position < first + x->group_size; position++)
        for (int32_t i = 0; i < x->head_size; i++)
            sum[i] += key_at(r, attention, sequence, position)[i];
    indexer_pool(x, first, sequence->is_long, sum);
    /* As every device does. Otherwise `verify` would see near ties fall the other way. */
    for (int32_t i = 0; i < x->head_size; i++) sum[i] = float_from_f16(f16_from_float(sum[i]));
}

void reference_cache_index(const runner *r, const op *o, const step *s) {
    const indexer *x = o->attention.indexer;
    const float *keys = rows_of(r, o->inputs[4]);
    for (const step_sequence *q = s->sequences; q < s->sequences + s->sequence_count; q++)
        for (int32_t at = q->position; at < q->position + q->token_count; at++) {
            memcpy(key_at(r, &o->attention, q, at), keys, (size_t)x->head_size * sizeof *keys);
            keys += x->head_size;
            if ((at + 1) % x->group_size == 0) pool(r, &o->attention, q, at + 1 - x->group_size);
        }
}

void reference_choose_groups(const runner *r, const op *o, const step_sequence *sequence,
                             int32_t position, int64_t row) {
    const indexer *x = o->attention.indexer;
    const float *queries = rows_of(r, o->inputs[3]) + row * x->heads * x->head_size;
    int32_t groups = indexer_whole_groups(x, position);
    if (groups <= x->chosen) return;
    for (int32_t group = 0; group < groups; group++) {
        const float *key = group_key_at(r, &o->attention, sequence, group * x->group_size);
        r->scratch[group] = 0;
        for (int64_t head = 0; head < x->heads; head++)
            r->scratch[group] +=
                fmaxf(0, reference_dot(queries + head * x->head_size, key, x->head_size));
    }
    indexer_choose(x, r->scratch, groups, r->chosen_groups);
}
