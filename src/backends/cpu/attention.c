/* A query's context is cut into spans at fixed positions. Each span gives a partial result by
 * itself, and the partials are folded from first to last. So it makes no difference to the bits
 * whether one thread walks all the spans or, when queries are few, many threads take one each.
 *
 * A tile is a run of queries that share a key head, so each key is read once for all of them. */
#include "backends/cpu/attention.h"

#include <math.h>
#include <string.h>

#include "base/common.h"

enum {
    SPAN = STRIP_COLUMNS,
    TILE_QUERIES = 24,
    STRIP_FLOATS = sizeof(float_strip) / sizeof(float),
    /* With fewer tiles a thread than this, the spans are shared out too. */
    TILES_TO_FILL_A_THREAD = 4,
};

/* A sequence's queries on one key head are numbered token by token, and then head by head. */
typedef struct tile {
    int first_row; /* of the sequence, in the step */
    int kv_head;
    int first_query, queries;
    int first_task; /* when spans are shared out */
} tile;

/* Softmax over part of the context, not yet divided by its total. */
typedef struct partial {
    float peaks[TILE_QUERIES], totals[TILE_QUERIES];
    _Alignas(64) float sums[TILE_QUERIES * MAX_HEAD_SIZE]; /* [query][value_columns] */
} partial;

typedef struct attention_scratch {
    float_strip queries[TILE_QUERIES], scores[TILE_QUERIES];
    partial span, running;
} attention_scratch;

typedef struct attention_job {
    const workspace *workspace;
    attention_call call;
    int group; /* query heads to a key head */
    tile *tiles;
    int tile_count;
    partial *partials; /* [task], when spans are shared out */
} attention_job;

size_t attention_scratch_bytes(void) { return sizeof(attention_scratch); }

static size_t tile_bytes(int64_t tiles) { return round_up(tiles * (int64_t)sizeof(tile), 64); }

size_t attention_shared_bytes(const attention_op *shape, int threads,
                              const runner_options *options) {
    int64_t tiles = (int64_t)options->max_tokens * shape->heads / TILE_QUERIES +
                    (int64_t)options->max_sequences * shape->kv_heads;
    return tile_bytes(tiles) +
           sizeof(partial) * TILES_TO_FILL_A_THREAD * threads * divide_up(options->context, SPAN);
}

static const row_place *place_of(const attention_job *job, const tile *t, int query) {
    return &job->call.places[t->first_row + (t->first_query + query) / job->group];
}

/* Of a query in q, and of its result in out. */
static size_t offset_of(const attention_job *job, const tile *t, int query) {
    int index = t->first_query + query;
    size_t row = (size_t)t->first_row + index / job->group;
    size_t head = (size_t)t->kv_head * job->group + index % job->group;
    return (row * job->call.shape->heads + head) * job->call.shape->head_size;
}

static int span_count(const attention_job *job, const tile *t) {
    return place_of(job, t, t->queries - 1)->position / SPAN + 1;
}

static void load_queries(const attention_job *job, const tile *t, attention_scratch *scratch) {
    int size = job->call.shape->head_size;
    for (int i = 0; i < t->queries; i++) {
        float *query = scratch->queries[i].values;
        memcpy(query, job->call.q + offset_of(job, t, i), size * sizeof *query);
        job->workspace->kernels->blend(query, job->call.shape->scale, query, 0, size);
    }
}

/* The cached heads that a tile sees of one span. */
typedef struct span_view {
    int positions, blocks;
    const uint8_t *heads[SPAN / KV_BLOCK_TOKENS];
    const uint8_t *next_keys; /* to prefetch */
} span_view;

static span_view view_span(const attention_job *job, const tile *t, int span) {
    const row_place *last = place_of(job, t, t->queries - 1);
    const int32_t *blocks = last->blocks + span * (SPAN / KV_BLOCK_TOKENS);
    int remaining = last->position + 1 - span * SPAN;
    span_view view = {.positions = (int)min64(SPAN, remaining)};
    view.blocks = (int)divide_up(view.positions, KV_BLOCK_TOKENS);
    for (int b = 0; b < view.blocks; b++)
        view.heads[b] = cache_head(job->call.cache, blocks[b], t->kv_head);
    view.next_keys =
        cache_head(job->call.cache, blocks[remaining > SPAN ? view.blocks : 0], t->kv_head);
    return view;
}

static void score_keys(const attention_job *job, const span_view *view, int queries,
                       attention_scratch *scratch) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    size_t bytes = element_bytes(cache->element);
    for (int i = 0; i < queries; i++)
        memset(scratch->scores[i].values, 0, sizeof(float) * view->blocks * KV_BLOCK_TOKENS);
    for (int b = 0; b < view->blocks; b++) {
        const uint8_t *next =
            b + 1 < view->blocks ? view->heads[b + 1] : view->heads[0] + cache->values_offset;
        for (int slot = 0; slot < KV_BLOCK_TOKENS; slot += kernels->panel_rows)
            kernels->multiply_floats[cache->element](&(float_product){
                .weights = view->heads[b] + slot * bytes,
                .column_stride = KV_BLOCK_TOKENS * bytes,
                .columns = cache->head_size,
                .upcoming = next + slot * bytes * cache->head_size,
                .x = scratch->queries->values,
                .tokens = queries,
                .sums = scratch->scores->values + b * KV_BLOCK_TOKENS + slot,
                .sums_stride = STRIP_FLOATS,
            });
    }
}

static void weigh_values(const attention_job *job, const span_view *view, int queries,
                         const attention_scratch *scratch, partial *out) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    size_t bytes = element_bytes(cache->element);
    memset(out->sums, 0, sizeof(float) * queries * cache->value_columns);
    for (int b = 0; b < view->blocks; b++) {
        const uint8_t *next =
            b + 1 < view->blocks ? view->heads[b + 1] + cache->values_offset : view->next_keys;
        for (int column = 0; column < cache->value_columns; column += kernels->panel_rows)
            kernels->multiply_floats[cache->element](&(float_product){
                .weights = view->heads[b] + cache->values_offset + column * bytes,
                .column_stride = cache->value_columns * bytes,
                /* Later slots hold another sequence's leavings, which may not even be finite. */
                .columns = (int)min64(KV_BLOCK_TOKENS, view->positions - b * KV_BLOCK_TOKENS),
                .upcoming = next + column * bytes * KV_BLOCK_TOKENS,
                .x = scratch->scores->values + b * KV_BLOCK_TOKENS,
                .tokens = queries,
                .sums = out->sums + column,
                .sums_stride = (size_t)cache->value_columns,
            });
    }
}

/* `first_scale` is 0 for an 8-bit cache's key scales, and KV_BLOCK_TOKENS for its value scales. */
static void apply_scales(const layer_cache *cache, const span_view *view, int first_scale,
                         float *restrict scores) {
    if (cache->element != ELEMENT_INT8) return;
    for (int b = 0; b < view->blocks; b++, scores += KV_BLOCK_TOKENS) {
        const float *scales = (const float *)(view->heads[b] + cache->scales_offset) + first_scale;
        for (int slot = 0; slot < KV_BLOCK_TOKENS; slot++) scores[slot] *= scales[slot];
    }
}

static void attend_span(const attention_job *job, const tile *t, int span,
                        attention_scratch *scratch, partial *out) {
    span_view view = view_span(job, t, span);
    int padded = view.blocks * KV_BLOCK_TOKENS;
    score_keys(job, &view, t->queries, scratch);
    for (int i = 0; i < t->queries; i++) {
        int visible = place_of(job, t, i)->position + 1 - span * SPAN;
        if (visible <= 0) continue; /* fold_span skips it too */
        float *scores = scratch->scores[i].values;
        apply_scales(job->call.cache, &view, 0, scores);
        for (int hidden = visible; hidden < padded; hidden++) scores[hidden] = -INFINITY;
        out->totals[i] = job->workspace->kernels->exponentiate(scores, padded, &out->peaks[i]);
        apply_scales(job->call.cache, &view, KV_BLOCK_TOKENS, scores);
    }
    weigh_values(job, &view, t->queries, scratch, out);
}

static void fold_span(const attention_job *job, const tile *t, int span, const partial *next,
                      partial *running) {
    int columns = job->call.cache->value_columns;
    for (int i = 0; i < t->queries; i++) {
        if (place_of(job, t, i)->position < span * SPAN) continue;
        bool rises = next->peaks[i] > running->peaks[i];
        float shrink = expf(-fabsf(next->peaks[i] - running->peaks[i]));
        float old_factor = rises ? shrink : 1, new_factor = rises ? 1 : shrink;
        if (rises) running->peaks[i] = next->peaks[i];
        running->totals[i] = running->totals[i] * old_factor + next->totals[i] * new_factor;
        job->workspace->kernels->blend(running->sums + i * columns, old_factor,
                                       next->sums + i * columns, new_factor, columns);
    }
}

static void write_results(const attention_job *job, const tile *t, partial *whole) {
    int size = job->call.shape->head_size;
    for (int i = 0; i < t->queries; i++) {
        float *sums = whole->sums + i * job->call.cache->value_columns;
        job->workspace->kernels->blend(sums, 1 / whole->totals[i], sums, 0, size);
        memcpy(job->call.out + offset_of(job, t, i), sums, size * sizeof *sums);
    }
}

static void run_whole_tile(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const tile *t = &job->tiles[task];
    attention_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    attend_span(job, t, 0, scratch, &scratch->running);
    for (int span = 1; span < span_count(job, t); span++) {
        attend_span(job, t, span, scratch, &scratch->span);
        fold_span(job, t, span, &scratch->span, &scratch->running);
    }
    write_results(job, t, &scratch->running);
}

static void run_one_span(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const tile *t = &job->tiles[job->tile_count - 1];
    while (t->first_task > task) t--;
    attention_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    attend_span(job, t, (int)task - t->first_task, scratch, &job->partials[task]);
}

static void fold_tile(void *context, int64_t task, int thread) {
    (void)thread;
    const attention_job *job = context;
    const tile *t = &job->tiles[task];
    partial *partials = job->partials + t->first_task;
    for (int span = 1; span < span_count(job, t); span++)
        fold_span(job, t, span, &partials[span], partials);
    write_results(job, t, partials);
}

static void cache_row(void *context, int64_t row, int thread) {
    (void)thread;
    const attention_job *job = context;
    const attention_call *call = &job->call;
    row_place place = call->places[row];
    for (int head = 0; head < call->shape->kv_heads; head++) {
        size_t at = (row * call->shape->kv_heads + head) * call->shape->head_size;
        cache_write(call->cache, job->workspace->kernels,
                    cache_head(call->cache, place.blocks[place.position / KV_BLOCK_TOKENS], head),
                    place.position % KV_BLOCK_TOKENS, call->k + at, call->v + at);
    }
}

/* Returns the number of spans in all tiles. */
static int list_tiles(attention_job *job) {
    const step *s = job->call.step;
    int spans = 0;
    for (int head = 0; head < job->call.shape->kv_heads; head++)
        for (int i = 0, row = 0; i < s->sequence_count; row += s->sequences[i++].token_count) {
            int queries = s->sequences[i].token_count * job->group;
            for (int first = 0; first < queries; first += TILE_QUERIES) {
                tile *t = &job->tiles[job->tile_count++];
                *t = (tile){row, head, first, (int)min64(TILE_QUERIES, queries - first), spans};
                spans += span_count(job, t);
            }
        }
    return spans;
}

void attention_run(const workspace *w, const attention_call *call) {
    const attention_op *shape = call->shape;
    attention_job job = {.workspace = w,
                         .call = *call,
                         .group = shape->heads / shape->kv_heads,
                         .tiles = (tile *)w->shared};
    workspace_for_rows(w, call->step->token_count, 2 * shape->kv_heads * shape->head_size,
                       cache_row, &job);
    int spans = list_tiles(&job);
    if (job.tile_count >= TILES_TO_FILL_A_THREAD * w->threads || spans == job.tile_count) {
        thread_pool_run(w->pool, job.tile_count, run_whole_tile, &job);
        return;
    }
    job.partials = (partial *)(w->shared + tile_bytes(job.tile_count));
    thread_pool_run(w->pool, spans, run_one_span, &job);
    thread_pool_run(w->pool, job.tile_count, fold_tile, &job);
}
