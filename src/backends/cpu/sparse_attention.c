/* Each token sees positions of its own, so the cache holds keys as rows, which a kernel reads
 * wherever they lie. Tokens go in waves, and each stage of a wave is shared out in spans: groups
 * are scored, the best are chosen, spans of those are attended to, and the partials are folded.
 * Spans depend on nothing but the token's position, so neither do the bits. */
#include "backends/cpu/sparse_attention.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"
#include "plan/indexer.h"

enum {
    SPAN = STRIP_COLUMNS,
    BUNDLE = 16, /* the most heads that read a row together */
    SPANS_SCORED_IN_A_TASK = 4,
    WAVE_BYTES = 8 << 20,
    MAX_WAVE_TOKENS = 64,
};

/* A layer's part of a block is [kv head] of keys[slot], values[slot] and, with 8 bits, their
 * scales. Then come the indexer's keys[slot] and its groups' keys, which always have 16 bits. Rows
 * are padded with zeros. */
typedef struct block_layout {
    int columns, index_columns;
    size_t row_bytes, values_offset, scales_offset, head_bytes;
    size_t index_row_bytes, index_offset, groups_offset, bytes;
} block_layout;

static int padded_columns(int size) { return (int)round_up(size, GATHERED_COLUMNS); }

static block_layout lay_out(const attention_op *shape, element_type element) {
    block_layout at = {padded_columns(shape->head_size), padded_columns(shape->indexer->head_size),
                       .row_bytes = padded_columns(shape->head_size) * element_bytes(element)};
    at.values_offset = KV_BLOCK_TOKENS * at.row_bytes;
    at.head_bytes = at.scales_offset = 2 * at.values_offset;
    if (element == ELEMENT_INT8) at.head_bytes += sizeof(float) * 2 * KV_BLOCK_TOKENS;
    at.index_row_bytes = at.index_columns * sizeof(uint16_t);
    at.index_offset = shape->kv_heads * at.head_bytes;
    at.groups_offset = at.index_offset + KV_BLOCK_TOKENS * at.index_row_bytes;
    at.bytes = at.groups_offset + KV_BLOCK_TOKENS / shape->indexer->group_size * at.index_row_bytes;
    return at;
}

layer_cache sparse_attention_describe_cache(const attention_op *shape, kv_type type) {
    element_type element = type == KV_Q8 ? ELEMENT_INT8 : ELEMENT_F16;
    int64_t share = divide_up((int64_t)lay_out(shape, element).bytes, shape->kv_heads);
    return (layer_cache){.element = element, .head_bytes = round_up(share, CACHE_LINE)};
}

/* Softmax over one span, not yet divided by its total. */
typedef struct partial {
    float peaks[BUNDLE], totals[BUNDLE];
    _Alignas(64) float sums[]; /* [head][columns] */
} partial;

typedef struct sparse_scratch {
    _Alignas(64) float queries[BUNDLE * MAX_HEAD_SIZE];
    float_strip scores[BUNDLE];
    const uint8_t *rows[SPAN];
    const float *scales[SPAN]; /* of each key; its value's is KV_BLOCK_TOKENS further on */
} sparse_scratch;

size_t sparse_attention_scratch_bytes(void) { return sizeof(sparse_scratch); }

/* What the shared memory holds for one token: partials[bundle][span], the groups' scores, and the
 * chosen groups. */
typedef struct token_layout {
    int bundles_per_head, bundles, spans, groups;
    size_t partial_bytes, scores_offset, chosen_offset, bytes;
} token_layout;

static token_layout lay_out_token(const attention_op *shape, int32_t last_position) {
    const indexer *x = shape->indexer;
    int sharers = shape->heads / shape->kv_heads;
    int64_t most_seen = min64(last_position + 1, ((int64_t)x->chosen + 1) * x->group_size);
    token_layout t = {.bundles_per_head = (int)divide_up(sharers, BUNDLE),
                      .spans = (int)divide_up(most_seen, SPAN),
                      .groups = indexer_whole_groups(x, last_position)};
    t.bundles = t.bundles_per_head * shape->kv_heads;
    int64_t heads = round_up(min64(sharers, BUNDLE), GATHERED_HEADS);
    t.partial_bytes = sizeof(partial) + sizeof(float) * heads * padded_columns(shape->head_size);
    t.scores_offset = t.partial_bytes * t.bundles * t.spans;
    t.chosen_offset = t.scores_offset + sizeof(float) * round_up(t.groups, SPAN);
    t.bytes = t.chosen_offset + sizeof(int32_t) * round_up(min64(t.groups, x->chosen), SPAN);
    return t;
}

size_t sparse_attention_shared_bytes(const attention_op *shape, int32_t context) {
    int64_t each = (int64_t)lay_out_token(shape, context).bytes;
    return (size_t)max64(each, min64(WAVE_BYTES, MAX_WAVE_TOKENS * each));
}

typedef struct sparse_job {
    const workspace *workspace;
    attention_call call;
    const indexer *indexer;
    const float *index_queries, *index_keys;
    block_layout block;
    token_layout token;
    int first_row;     /* of the wave */
    int scoring_tasks; /* for each token */
} sparse_job;

static uint8_t *block_of(const sparse_job *job, const row_place *place, int32_t position) {
    const layer_cache *cache = job->call.cache;
    return cache->data + place->sequence->blocks[position / KV_BLOCK_TOKENS] * cache->block_bytes;
}

/* ---- Caching ---- */

static void write_halves(const sparse_job *job, const float *x, int size, uint8_t *row) {
    job->workspace->kernels->round_to_f16(x, size, (uint16_t *)row);
    memset((uint16_t *)row + size, 0, (padded_columns(size) - size) * sizeof(uint16_t));
}

static void write_row(const sparse_job *job, const float *x, uint8_t *row, float *scale) {
    int size = job->call.shape->head_size;
    if (job->call.cache->element == ELEMENT_F16) {
        write_halves(job, x, size, row);
        return;
    }
    *scale = cache_quantise(x, size, (int8_t *)row, 1);
    memset(row + size, 0, job->block.columns - size);
}

static void cache_row(void *context, int64_t row, int thread) {
    (void)thread;
    const sparse_job *job = context;
    const attention_call *call = &job->call;
    const block_layout *at = &job->block;
    const row_place *place = &call->places[row];
    uint8_t *block = block_of(job, place, place->position);
    int slot = place->position % KV_BLOCK_TOKENS, size = job->indexer->head_size;
    for (int head = 0; head < call->shape->kv_heads; head++) {
        size_t first = (row * call->shape->kv_heads + head) * call->shape->head_size;
        uint8_t *start = block + head * at->head_bytes, *key = start + slot * at->row_bytes;
        float *scales = (float *)(start + at->scales_offset) + slot;
        write_row(job, call->k + first, key, scales);
        write_row(job, call->v + first, key + at->values_offset, scales + KV_BLOCK_TOKENS);
    }
    write_halves(job, job->index_keys + row * size, size,
                 block + at->index_offset + slot * at->index_row_bytes);
}

/* If the row ends one. */
static void pool_group(void *context, int64_t row, int thread) {
    (void)thread;
    const sparse_job *job = context;
    const indexer *x = job->indexer;
    const block_layout *at = &job->block;
    const row_place *place = &job->call.places[row];
    int32_t first = place->position + 1 - x->group_size, slot = first % KV_BLOCK_TOKENS;
    if ((place->position + 1) % x->group_size != 0) return;
    uint8_t *block = block_of(job, place, first);
    const uint16_t *keys = (uint16_t *)(block + at->index_offset + slot * at->index_row_bytes);
    float sum[MAX_HEAD_SIZE] = {0};
    for (int member = 0; member < x->group_size; member++, keys += at->index_columns)
        for (int i = 0; i < x->head_size; i++) sum[i] += float_from_f16(keys[i]);
    indexer_pool(x, first, place->sequence->is_long, sum);
    write_halves(job, sum, x->head_size,
                 block + at->groups_offset + slot / x->group_size * at->index_row_bytes);
}

/* ---- Choosing ---- */

static uint8_t *memory_of(const sparse_job *job, int64_t token) {
    return job->workspace->shared + token * job->token.bytes;
}

static float *group_scores_of(const sparse_job *job, int64_t token) {
    return (float *)(memory_of(job, token) + job->token.scores_offset);
}

static int32_t *chosen_of(const sparse_job *job, int64_t token) {
    return (int32_t *)(memory_of(job, token) + job->token.chosen_offset);
}

/* Readies the scratch for q[heads][size], and for rows that the caller lists. */
static gathered_product load_queries(const sparse_job *job, const float *q, int heads, int size,
                                     float factor, sparse_scratch *scratch) {
    gathered_product p = {.element = ELEMENT_F16,
                          .rows = scratch->rows,
                          .columns = padded_columns(size),
                          .heads = (int)round_up(heads, GATHERED_HEADS),
                          .vectors = scratch->queries,
                          .scores = scratch->scores};
    if (p.columns > size || p.heads > heads)
        memset(p.vectors, 0, sizeof(float) * p.heads * p.columns);
    for (int64_t head = 0; head < heads; head++)
        job->workspace->kernels->scale((scale_op){.factor = factor}, q + head * size, size,
                                       p.vectors + head * p.columns);
    return p;
}

static void score_rows(const sparse_job *job, const gathered_product *p, sparse_scratch *scratch) {
    for (int i = p->count; i % GATHERED_ROWS != 0; i++) scratch->rows[i] = scratch->rows[0];
    job->workspace->kernels->score_gathered(p);
}

static void list_groups(const sparse_job *job, const row_place *place, int first, int count,
                        const uint8_t **rows) {
    int size = job->indexer->group_size, in_block = KV_BLOCK_TOKENS / size;
    for (int i = 0; i < count;) {
        const uint8_t *keys = block_of(job, place, (first + i) * size) + job->block.groups_offset;
        for (int slot = 0; slot < in_block && i < count; slot++)
            rows[i++] = keys + slot * job->block.index_row_bytes;
    }
}

static void add_positive(float *restrict totals, const float *restrict scores) {
    for (int i = 0; i < SPAN; i++) totals[i] += scores[i] > 0 ? scores[i] : 0;
}

static void score_groups(void *context, int64_t task, int thread) {
    const sparse_job *job = context;
    const indexer *x = job->indexer;
    int64_t token = task / job->scoring_tasks, row = job->first_row + token;
    const row_place *place = &job->call.places[row];
    int groups = indexer_whole_groups(x, place->position);
    int start = (int)(task % job->scoring_tasks) * SPANS_SCORED_IN_A_TASK * SPAN;
    int end = (int)min64(groups, start + SPANS_SCORED_IN_A_TASK * SPAN);
    if (groups <= x->chosen || start >= end) return;
    sparse_scratch *scratch = workspace_scratch(job->workspace, thread);
    float *totals = group_scores_of(job, token);
    memset(totals + start, 0, sizeof *totals * round_up(end - start, SPAN));
    for (int head = 0; head < x->heads; head += BUNDLE) {
        int heads = (int)min64(BUNDLE, x->heads - head);
        const float *q = job->index_queries + (row * x->heads + head) * x->head_size;
        gathered_product p = load_queries(job, q, heads, x->head_size, 1, scratch);
        for (int first = start; first < end; first += SPAN) {
            p.count = (int)min64(SPAN, end - first);
            list_groups(job, place, first, p.count, scratch->rows);
            score_rows(job, &p, scratch);
            for (int i = 0; i < heads; i++) add_positive(totals + first, p.scores[i].values);
        }
    }
}

static void choose_groups(void *context, int64_t token, int thread) {
    (void)thread;
    const sparse_job *job = context;
    int32_t position = job->call.places[job->first_row + token].position;
    int32_t groups = indexer_whole_groups(job->indexer, position);
    if (groups > job->indexer->chosen)
        indexer_choose(job->indexer, group_scores_of(job, token), groups, chosen_of(job, token));
}

/* ---- Attending ---- */

/* Query heads of one token that share a key head. */
typedef struct bundle {
    int64_t token; /* within the wave */
    const row_place *place;
    int kv_head, heads;
    size_t offset; /* of the first in q, and in out */
    int seen;      /* positions */
    uint8_t *partials;
} bundle;

static bundle bundle_at(const sparse_job *job, int64_t index) {
    const attention_op *shape = job->call.shape;
    const token_layout *t = &job->token;
    int within = (int)(index % t->bundles), sharers = shape->heads / shape->kv_heads;
    int first = within % t->bundles_per_head * BUNDLE;
    bundle b = {.token = index / t->bundles,
                .kv_head = within / t->bundles_per_head,
                .heads = (int)min64(BUNDLE, sharers - first)};
    int64_t row = job->first_row + b.token;
    b.place = &job->call.places[row];
    b.offset = (row * shape->heads + (int64_t)b.kv_head * sharers + first) * shape->head_size;
    b.seen = indexer_seen_count(job->indexer, b.place->position);
    b.partials = memory_of(job, b.token) + t->partial_bytes * t->spans * within;
    return b;
}

static partial *partial_of(const sparse_job *job, const bundle *b, int span) {
    return (partial *)(b->partials + span * job->token.partial_bytes);
}

/* A span starts where a group does, and a group lies in one block. */
static void list_keys(const sparse_job *job, const bundle *b, int first, int count,
                      sparse_scratch *scratch) {
    const block_layout *at = &job->block;
    for (int i = 0; i < count;) {
        int32_t position = indexer_seen_position(job->indexer, chosen_of(job, b->token),
                                                 b->place->position, first + i);
        const uint8_t *head = block_of(job, b->place, position) + b->kv_head * at->head_bytes;
        int end = (int)min64(count, i + job->indexer->group_size);
        for (int slot = position % KV_BLOCK_TOKENS; i < end; i++, slot++) {
            scratch->rows[i] = head + slot * at->row_bytes;
            scratch->scales[i] = (const float *)(head + at->scales_offset) + slot;
        }
    }
}

/* `which` is 0 for an 8-bit cache's key scales, and KV_BLOCK_TOKENS for its value scales. */
static void apply_scales(const gathered_product *p, const sparse_scratch *scratch, int which,
                         float *scores) {
    if (p->element != ELEMENT_INT8) return;
    for (int i = 0; i < p->count; i++) scores[i] *= scratch->scales[i][which];
}

static void attend_span(void *context, int64_t task, int thread) {
    const sparse_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    const attention_op *shape = job->call.shape;
    bundle b = bundle_at(job, task / job->token.spans);
    int span = (int)(task % job->token.spans);
    if (span * SPAN >= b.seen) return;
    sparse_scratch *scratch = workspace_scratch(job->workspace, thread);
    gathered_product p =
        load_queries(job, job->call.q + b.offset, b.heads, shape->head_size, shape->scale, scratch);
    p.element = job->call.cache->element;
    p.values_offset = job->block.values_offset;
    p.count = (int)min64(SPAN, b.seen - span * SPAN);
    list_keys(job, &b, span * SPAN, p.count, scratch);
    score_rows(job, &p, scratch);
    partial *out = partial_of(job, &b, span);
    int padded = (int)round_up(p.count, kernels->panel_rows);
    for (int head = 0; head < b.heads; head++) {
        float *scores = p.scores[head].values;
        apply_scales(&p, scratch, 0, scores);
        for (int hidden = p.count; hidden < padded; hidden++) scores[hidden] = -INFINITY;
        out->totals[head] = kernels->exponentiate(scores, padded, &out->peaks[head]);
        apply_scales(&p, scratch, KV_BLOCK_TOKENS, scores);
    }
    p.vectors = out->sums;
    kernels->weigh_gathered(&p);
}

static void fold_bundle(void *context, int64_t task, int thread) {
    (void)thread;
    const sparse_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    bundle b = bundle_at(job, task);
    int spans = (int)divide_up(b.seen, SPAN), size = job->call.shape->head_size;
    for (int64_t head = 0; head < b.heads; head++) {
        float peak = -INFINITY, total = 0, *out = job->call.out + b.offset + head * size;
        for (int span = 0; span < spans; span++)
            peak = fmaxf(peak, partial_of(job, &b, span)->peaks[head]);
        memset(out, 0, size * sizeof *out);
        for (int span = 0; span < spans; span++) {
            const partial *next = partial_of(job, &b, span);
            float factor = expf(next->peaks[head] - peak);
            total += next->totals[head] * factor;
            kernels->blend(out, 1, next->sums + head * job->block.columns, factor, size);
        }
        kernels->scale((scale_op){.factor = 1 / total}, out, size, out);
    }
}

/* Lays out the next wave, and returns how many tokens it has. */
static int plan_wave(sparse_job *job) {
    int most = (int)min64(MAX_WAVE_TOKENS, job->call.step->token_count - job->first_row);
    int32_t last_position = 0;
    for (int i = 0; i < most; i++)
        last_position =
            (int32_t)max64(last_position, job->call.places[job->first_row + i].position);
    job->token = lay_out_token(job->call.shape, last_position);
    job->scoring_tasks = (int)divide_up(job->token.groups, (int64_t)SPANS_SCORED_IN_A_TASK * SPAN);
    return (int)min64(most, max64(1, WAVE_BYTES / (int64_t)job->token.bytes));
}

void sparse_attention_run(const workspace *w, const attention_call *call, const float *queries,
                          const float *keys) {
    const attention_op *shape = call->shape;
    int rows = call->step->token_count;
    sparse_job job = {w,       *call, shape->indexer,
                      queries, keys,  .block = lay_out(shape, call->cache->element)};
    workspace_for_rows(w, rows, 2 * (int64_t)shape->kv_heads * shape->head_size, cache_row, &job);
    workspace_for_rows(w, rows, job.indexer->head_size, pool_group, &job);
    while (job.first_row < rows) {
        int64_t tokens = plan_wave(&job), bundles = tokens * job.token.bundles;
        if (job.token.groups > job.indexer->chosen) {
            thread_pool_run(w->pool, tokens * job.scoring_tasks, score_groups, &job);
            thread_pool_run(w->pool, tokens, choose_groups, &job);
        }
        thread_pool_run(w->pool, bundles * job.token.spans, attend_span, &job);
        thread_pool_run(w->pool, bundles, fold_bundle, &job);
        job.first_row += (int)tokens;
    }
}
