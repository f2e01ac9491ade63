/* A query's context is cut into spans at fixed positions. Each span gives a partial result by
 * itself, and the partials are folded from first to last. So it makes no difference to the bits
 * whether one thread walks all the spans or, when queries are few, many threads take one each.
 *
 * A tile is a run of queries that share a key head, so each key is read once for all of them. */
#include "backends/cpu/attention.h"

#include <math.h>
#include <string.h>

#include "backends/cpu/span.h"
#include "base/common.h"

enum {
    /* With fewer tiles a thread than this, the spans are shared out too. */
    TILES_TO_FILL_A_THREAD = 4,
    /* For the shared spans' results. Work that would need more has enough tiles to go round. */
    MAX_PARTIALS_BYTES = 32 << 20,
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
    _Alignas(64) float sums[]; /* [query][value_columns] */
} partial;

typedef struct attention_scratch {
    span_scratch span;
    _Alignas(64) uint8_t partials[]; /* the running one, and one for the span in hand */
} attention_scratch;

typedef struct attention_job {
    const workspace *workspace;
    attention_call call;
    int group; /* query heads to a key head */
    tile *tiles;
    int tile_count;
    size_t partial_bytes; /* enough for the largest tile */
    uint8_t *partials;    /* [task], when spans are shared out */
} attention_job;

static size_t partial_bytes(int queries, int columns) {
    return sizeof(partial) + round_up((int64_t)sizeof(float) * queries * columns, 64);
}

static partial *partial_at(const attention_job *job, uint8_t *partials, int64_t index) {
    return (partial *)(partials + index * job->partial_bytes);
}

size_t attention_scratch_bytes(void) {
    return sizeof(attention_scratch) + 2 * partial_bytes(TILE_QUERIES, MAX_HEAD_SIZE);
}

static size_t tile_bytes(int64_t tiles) { return round_up(tiles * (int64_t)sizeof(tile), 64); }

size_t attention_shared_bytes(const attention_op *shape, const layer_cache *cache, int threads,
                              const runner_options *options) {
    int64_t tiles = (int64_t)options->max_tokens * shape->heads / TILE_QUERIES +
                    (int64_t)options->max_sequences * shape->kv_heads;
    int64_t spans = (int64_t)TILES_TO_FILL_A_THREAD * threads * divide_up(options->context, SPAN);
    int64_t partials = spans * (int64_t)partial_bytes(TILE_QUERIES, cache->value_columns);
    return tile_bytes(tiles) + min64(partials, MAX_PARTIALS_BYTES);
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

static const int32_t *blocks_of(const attention_job *job, const row_place *place) {
    return job->call.shape->window ? place->sequence->window_blocks : place->sequence->blocks;
}

static int first_visible(const attention_job *job, const tile *t, int query) {
    int window = job->call.shape->window;
    return window ? (int)max64(0, place_of(job, t, query)->position + 1 - window) : 0;
}

static int first_span(const attention_job *job, const tile *t) {
    return first_visible(job, t, 0) / SPAN;
}

static int span_count(const attention_job *job, const tile *t) {
    return place_of(job, t, t->queries - 1)->position / SPAN + 1 - first_span(job, t);
}

static bool sees_span(const attention_job *job, const tile *t, int query, int span) {
    return first_visible(job, t, query) / SPAN <= span &&
           span <= place_of(job, t, query)->position / SPAN;
}

static void load_queries(const attention_job *job, const tile *t, attention_scratch *scratch) {
    const attention_op *shape = job->call.shape;
    for (int i = 0; i < t->queries; i++)
        span_load_query(
            job->call.cache, job->workspace->kernels, job->call.q + offset_of(job, t, i),
            attention_scale_at(shape, place_of(job, t, i)->position), i, &scratch->span);
}

static span_view view_span(const attention_job *job, const tile *t, int span) {
    const row_place *last = place_of(job, t, t->queries - 1);
    int first_block = (int)max64(span * SPAN, first_visible(job, t, 0)) / KV_BLOCK_TOKENS;
    const int32_t *blocks = blocks_of(job, last) + first_block;
    int last_block = last->position / KV_BLOCK_TOKENS - first_block;
    span_view view = {job->call.cache, job->workspace->kernels, t->queries,
                      .start = first_block * KV_BLOCK_TOKENS};
    view.positions = (int)min64((span + 1) * SPAN, last->position + 1) - view.start;
    view.blocks = (int)divide_up(view.positions, KV_BLOCK_TOKENS);
    for (int b = 0; b < view.blocks; b++) {
        view.heads[b] = cache_head(view.cache, blocks[b], t->kv_head);
        view.later_heads[b] =
            cache_head(view.cache, blocks[min64(view.blocks + b, last_block)], t->kv_head);
    }
    return view;
}

static void attend_span(const attention_job *job, const tile *t, int span,
                        attention_scratch *scratch, partial *out) {
    span_view view = view_span(job, t, span);
    int padded = view.blocks * KV_BLOCK_TOKENS;
    float cap = job->call.shape->cap;
    span_score(&view, &scratch->span);
    for (int i = 0; i < t->queries; i++) {
        if (!sees_span(job, t, i, span)) { /* fold_span skips it too */
            memset(scratch->span.scores[i].values, 0, padded * sizeof(float));
            continue;
        }
        int from = first_visible(job, t, i) - view.start,
            end = place_of(job, t, i)->position + 1 - view.start;
        float *scores = scratch->span.scores[i].values;
        if (cap) view.kernels->scale((scale_op){1, cap}, scores, padded, scores);
        for (int hidden = 0; hidden < from; hidden++) scores[hidden] = -INFINITY;
        for (int hidden = end; hidden < padded; hidden++) scores[hidden] = -INFINITY;
        out->totals[i] = view.kernels->exponentiate(scores, padded, &out->peaks[i]);
    }
    span_weigh(&view, &scratch->span, out->sums);
}

/* A sink is a score whose value is zero. */
static partial *start_folding(const attention_job *job, const tile *t, attention_scratch *scratch) {
    partial *running = partial_at(job, scratch->partials, 0);
    const float *sinks = job->call.shape->sinks;
    for (int i = 0; i < t->queries; i++) {
        int head = t->kv_head * job->group + (t->first_query + i) % job->group;
        running->peaks[i] = sinks ? sinks[head] : -INFINITY;
        running->totals[i] = sinks ? 1 : 0;
    }
    memset(running->sums, 0, sizeof(float) * t->queries * job->call.cache->value_columns);
    return running;
}

static void fold_span(const attention_job *job, const tile *t, int span, const partial *next,
                      partial *running) {
    int columns = job->call.cache->value_columns;
    for (int i = 0; i < t->queries; i++) {
        if (!sees_span(job, t, i, span)) continue;
        bool rises = next->peaks[i] > running->peaks[i];
        float shrink = expf(-fabsf(next->peaks[i] - running->peaks[i]));
        float old_factor = rises ? shrink : 1, new_factor = rises ? 1 : shrink;
        if (rises) running->peaks[i] = next->peaks[i];
        running->totals[i] = running->totals[i] * old_factor + next->totals[i] * new_factor;
        job->workspace->kernels->blend(running->sums + i * columns, old_factor,
                                       next->sums + i * columns, new_factor, columns);
    }
}

static void write_results(const attention_job *job, const tile *t, const partial *whole) {
    for (int i = 0; i < t->queries; i++)
        job->workspace->kernels->scale((scale_op){.factor = 1 / whole->totals[i]},
                                       whole->sums + i * job->call.cache->value_columns,
                                       job->call.shape->head_size,
                                       job->call.out + offset_of(job, t, i));
}

static void run_whole_tile(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const tile *t = &job->tiles[task];
    attention_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    partial *running = start_folding(job, t, scratch),
            *next = partial_at(job, scratch->partials, 1);
    for (int i = 0, span = first_span(job, t); i < span_count(job, t); i++, span++) {
        attend_span(job, t, span, scratch, next);
        fold_span(job, t, span, next, running);
    }
    write_results(job, t, running);
}

static void run_one_span(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const tile *t = &job->tiles[job->tile_count - 1];
    while (t->first_task > task) t--;
    attention_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    attend_span(job, t, first_span(job, t) + (int)task - t->first_task, scratch,
                partial_at(job, job->partials, task));
}

static void fold_tile(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    const tile *t = &job->tiles[task];
    partial *running = start_folding(job, t, workspace_scratch(job->workspace, thread));
    for (int i = 0, span = first_span(job, t); i < span_count(job, t); i++, span++)
        fold_span(job, t, span, partial_at(job, job->partials, t->first_task + i), running);
    write_results(job, t, running);
}

static void cache_row(void *context, int64_t row, int thread) {
    (void)thread;
    const attention_job *job = context;
    const attention_call *call = &job->call;
    row_place place = call->places[row];
    int32_t block = blocks_of(job, &place)[place.position / KV_BLOCK_TOKENS];
    for (int head = 0; head < call->shape->kv_heads; head++) {
        size_t at = (row * call->shape->kv_heads + head) * call->shape->head_size;
        cache_write(call->cache, job->workspace->kernels, cache_head(call->cache, block, head),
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
                size_t bytes = partial_bytes(t->queries, job->call.cache->value_columns);
                if (bytes > job->partial_bytes) job->partial_bytes = bytes;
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
    if (call->k)
        workspace_for_rows(w, call->step->token_count, 2 * shape->kv_heads * shape->head_size,
                           cache_row, &job);
    int spans = list_tiles(&job);
    if (job.tile_count >= TILES_TO_FILL_A_THREAD * w->threads || spans == job.tile_count ||
        spans * job.partial_bytes > MAX_PARTIALS_BYTES) {
        thread_pool_run(w->pool, job.tile_count, run_whole_tile, &job);
        return;
    }
    job.partials = w->shared + tile_bytes(job.tile_count);
    thread_pool_run(w->pool, spans, run_one_span, &job);
    thread_pool_run(w->pool, job.tile_count, fold_tile, &job);
}
