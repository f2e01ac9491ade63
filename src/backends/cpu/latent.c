/* Every head reads the same rows, so a tile is any run of a sequence's queries, numbered token by
 * token and then head by head. The cache lies as the product for scores wants it. The product for
 * values wants it the other way round, so a tile transposes each span that it reads.
 *
 * As in attention.c, spans are cut at fixed positions and folded in order, so the bits depend
 * neither on the tiles nor on which thread takes a span. */
#include "backends/cpu/latent.h"

#include <math.h>
#include <string.h>

#include "base/common.h"

enum {
    SPAN = STRIP_COLUMNS,
    SPAN_BLOCKS = SPAN / KV_BLOCK_TOKENS,
    /* A tile repays its transposing and stays in the second-level cache. Where that would leave
     * threads idle, it is cut into several. */
    TILE_QUERIES = 72,
    LEAST_TILE_QUERIES = 8,
    TILES_TO_FILL_A_THREAD = 4,
    BAND = 32, /* columns of transposed latents that lie together: a multiple of any panel */
    STRIP_FLOATS = sizeof(float_strip) / sizeof(float),
    MAX_PARTIALS_BYTES = 32 << 20,
};

typedef struct tile {
    int first_query, queries; /* among those of the whole step */
    int spans;
    int first_task; /* when spans are shared out */
} tile;

/* One query's softmax over part of the context, not yet divided by its total. */
typedef struct partial {
    _Alignas(64) float sums[MAX_LATENT_SIZE];
    float peak, total;
} partial;

typedef struct latent_scratch {
    float_strip queries[MAX_LATENT_SIZE / STRIP_COLUMNS][TILE_QUERIES];
    float_strip rotary_queries[TILE_QUERIES], scores[TILE_QUERIES], rotary_scores[TILE_QUERIES];
    /* The same, rounded for a cache of int16. */
    short_strip short_queries[MAX_LATENT_SIZE / STRIP_COLUMNS][TILE_QUERIES];
    short_strip short_rotary_queries[TILE_QUERIES], shares[TILE_QUERIES];
    partial running[TILE_QUERIES], next[TILE_QUERIES];
    _Alignas(64) uint8_t band[sizeof(uint16_t) * SPAN * BAND]; /* [position][column] */
} latent_scratch;

typedef struct latent_job {
    const workspace *workspace;
    latent_call call;
    tile *tiles;
    int tile_count, tile_queries;
    partial *partials; /* [task][tile_queries], when spans are shared out */
} latent_job;

/* ---- Memory ---- */

layer_cache latent_describe_cache(const latent_op *shape, kv_type type,
                                  const cpu_kernels *kernels) {
    layer_cache cache = {.element = cache_describe(shape->latent_size, type, kernels).element,
                         .value_columns = (int)round_up(shape->latent_size, BAND)};
    cache.head_size = cache.value_columns + shape->rotary_size;
    cache.scales_offset = element_bytes(cache.element) * KV_BLOCK_TOKENS * cache.head_size;
    size_t scale_bytes = cache.element != ELEMENT_F16 ? sizeof(float) * 2 * KV_BLOCK_TOKENS : 0;
    cache.head_bytes = (size_t)round_up((int64_t)(cache.scales_offset + scale_bytes), 64);
    return cache;
}

size_t latent_scratch_bytes(void) { return sizeof(latent_scratch); }

static size_t tile_bytes(int64_t tiles) { return round_up(tiles * (int64_t)sizeof(tile), 64); }

size_t latent_shared_bytes(const latent_op *shape, int threads, const runner_options *options) {
    int64_t queries = (int64_t)options->max_tokens * shape->heads;
    int64_t tasks = (int64_t)TILES_TO_FILL_A_THREAD * threads * divide_up(options->context, SPAN);
    return tile_bytes(queries / LEAST_TILE_QUERIES + options->max_sequences) +
           min64(tasks * TILE_QUERIES * (int64_t)sizeof(partial), MAX_PARTIALS_BYTES);
}

/* A latent, or a rotary key, into that slot's columns from `first` on. Returns its scale. */
static float cache_part(const latent_job *job, const float *x, int size, int first, uint8_t *block,
                        int slot) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    int64_t at = (int64_t)first * KV_BLOCK_TOKENS + slot;
    if (cache->element == ELEMENT_INT8)
        return cache_quantise(x, size, (int8_t *)block + at, KV_BLOCK_TOKENS);
    uint16_t codes[MAX_LATENT_SIZE];
    if (cache->element == ELEMENT_F16) {
        kernels->round_to_f16(x, size, codes);
        for (int64_t i = 0; i < size; i++) ((uint16_t *)block)[at + i * KV_BLOCK_TOKENS] = codes[i];
        return 1;
    }
    /* A latent is both a key and a value. */
    short_limits limits =
        first ? KEY_LIMITS : (short_limits){KEY_LIMITS.length, .peak = VALUE_LIMITS.peak};
    float scale = kernels->round_to_shorts(limits, x, size, (int16_t *)codes);
    uint8_t *to = block + cache_key_offset(cache, kernels->panel_rows, slot, first);
    for (int i = 0; i < size; i += 2, to += 4 * (size_t)kernels->panel_rows)
        memcpy(to, codes + i, 4);
    return scale;
}

static void cache_row(void *context, int64_t row, int thread) {
    (void)thread;
    const latent_job *job = context;
    const latent_call *call = &job->call;
    row_place place = call->places[row];
    uint8_t *block =
        cache_head(call->cache, place.sequence->blocks[place.position / KV_BLOCK_TOKENS], 0);
    int slot = place.position % KV_BLOCK_TOKENS;
    int size = call->shape->latent_size, rotary_size = call->shape->rotary_size;
    float scale = cache_part(job, call->latents + row * size, size, 0, block, slot);
    float rotary_scale = cache_part(job, call->rotary_keys + row * rotary_size, rotary_size,
                                    call->cache->value_columns, block, slot);
    if (call->cache->element == ELEMENT_F16) return;
    float *scales = (float *)(block + call->cache->scales_offset);
    scales[slot] = scale;
    scales[KV_BLOCK_TOKENS + slot] = rotary_scale;
}

/* ---- Transposing ---- */

typedef uint8_t line __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

/* Interleaves the elements, of one byte or two, of a and b. */
static inline __attribute__((always_inline)) void zip(line a, line b, size_t bytes, line out[2]) {
    out[0] = bytes == 1 ? PICK(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
                        : PICK(a, b, 0, 1, 16, 17, 2, 3, 18, 19, 4, 5, 20, 21, 6, 7, 22, 23);
    out[1] = bytes == 1 ? PICK(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                        : PICK(a, b, 8, 9, 24, 25, 10, 11, 26, 27, 12, 13, 28, 29, 14, 15, 30, 31);
}

/* A square whose side is a line. Each round of zips moves one bit of the row's index to the
 * column's. */
static inline __attribute__((always_inline)) void transpose_square(const uint8_t *from,
                                                                   size_t bytes, uint8_t *to) {
    size_t side = sizeof(line) / bytes, rounds = bytes == 1 ? 4 : 3;
    line rows[2][sizeof(line)];
#pragma GCC unroll 16
    for (size_t i = 0; i < side; i++) memcpy(&rows[0][i], from + i * BAND * bytes, sizeof(line));
#pragma GCC unroll 4
    for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 8
        for (size_t i = 0; i < side / 2; i++)
            zip(rows[round % 2][i], rows[round % 2][side / 2 + i], bytes,
                &rows[1 - round % 2][2 * i]);
#pragma GCC unroll 16
    for (size_t i = 0; i < side; i++)
        memcpy(to + i * BAND * bytes, &rows[rounds % 2][i], sizeof(line));
}

/* From [column][position] to [position][column], for one band of one block. */
static void transpose_band(const uint8_t *from, size_t bytes, uint8_t *to) {
    _Static_assert((int)BAND == KV_BLOCK_TOKENS, "it is square");
    size_t side = sizeof(line) / bytes;
    for (size_t down = 0; down < BAND; down += side)
        for (size_t across = 0; across < BAND; across += side) {
            if (bytes == 1)
                transpose_square(from + down * BAND + across, 1, to + across * BAND + down);
            else
                transpose_square(from + 2 * (down * BAND + across), 2,
                                 to + 2 * (across * BAND + down));
        }
}

/* The same for int16, whose columns lie in pairs, as its slots then must: from [pair of columns]
 * [slot][2] to [pair of slots][column][2], for a square that is a panel wide. */
static void transpose_pairs(const uint8_t *from, size_t rows, uint8_t *to) {
    size_t stride = 4 * rows;
    for (size_t column = 0; column < rows; column += 4)
        for (size_t slot = 0; slot < rows; slot += 4) {
            halves a, b;
            memcpy(&a, from + column / 2 * stride + 4 * slot, sizeof a);
            memcpy(&b, from + (column / 2 + 1) * stride + 4 * slot, sizeof b);
            a = PICK(a, a, 0, 2, 1, 3, 4, 6, 5, 7);
            b = PICK(b, b, 0, 2, 1, 3, 4, 6, 5, 7);
            halves low = PICK(a, b, 0, 1, 2, 3, 8, 9, 10, 11);
            halves high = PICK(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
            memcpy(to + slot / 2 * stride + 4 * column, &low, sizeof low);
            memcpy(to + (slot / 2 + 1) * stride + 4 * column, &high, sizeof high);
        }
}

/* ---- One span ---- */

static const row_place *place_of(const latent_job *job, const tile *t, int query) {
    return &job->call.places[(t->first_query + query) / job->call.shape->heads];
}

/* Of the span's positions; 0 or less if the query lies before it. */
static int visible_count(const latent_job *job, const tile *t, int query, int span) {
    return (int)min64(SPAN, place_of(job, t, query)->position + 1 - span * SPAN);
}

static void load_strip(const latent_job *job, const float *q, int columns, float_strip *floats,
                       short_strip *shorts) {
    const cpu_kernels *kernels = job->workspace->kernels;
    float scale = job->call.shape->scale;
    if (job->call.cache->element == ELEMENT_INT16)
        shorts->scale = scale * kernels->round_to_shorts(KEY_LIMITS, q, columns, shorts->codes);
    else
        kernels->scale((scale_op){.factor = scale}, q, columns, floats->values);
}

static void load_queries(const latent_job *job, const tile *t, latent_scratch *scratch) {
    int size = job->call.shape->latent_size, rotary_size = job->call.shape->rotary_size;
    for (int64_t i = 0, query = t->first_query; i < t->queries; i++, query++) {
        for (int strip = 0, first = 0; first < size; strip++, first += STRIP_COLUMNS)
            load_strip(job, job->call.q + query * size + first,
                       (int)min64(STRIP_COLUMNS, size - first), &scratch->queries[strip][i],
                       &scratch->short_queries[strip][i]);
        load_strip(job, job->call.rotary_q + query * rotary_size, rotary_size,
                   &scratch->rotary_queries[i], &scratch->short_rotary_queries[i]);
    }
}

/* What the last of some queries sees of a span. */
typedef struct span_view {
    int queries, positions, block_count;
    const uint8_t *blocks[SPAN_BLOCKS + 1]; /* the one after the last is to prefetch */
} span_view;

static span_view view_span(const latent_job *job, const tile *t, int span) {
    const row_place *last = place_of(job, t, t->queries - 1);
    span_view view = {t->queries, .positions = visible_count(job, t, t->queries - 1, span)};
    view.block_count = (int)divide_up(view.positions, KV_BLOCK_TOKENS);
    for (int b = 0; b <= SPAN_BLOCKS; b++) {
        int64_t index = min64(span * SPAN_BLOCKS + b, last->position / KV_BLOCK_TOKENS);
        view.blocks[b] = cache_head(job->call.cache, last->sequence->blocks[index], 0);
    }
    return view;
}

/* ---- Its two products in floats ---- */

/* Adds the products of `queries` and that many of block b's columns, from `first` on. */
static void score_columns(const latent_job *job, const span_view *view, int b, int first,
                          int columns, const float_strip *queries, float_strip *scores) {
    const cpu_kernels *kernels = job->workspace->kernels;
    element_type element = job->call.cache->element;
    size_t bytes = element_bytes(element), skipped = bytes * first * KV_BLOCK_TOKENS;
    for (int slot = 0; slot < KV_BLOCK_TOKENS; slot += kernels->panel_rows)
        kernels->multiply_floats[element](&(float_product){
            .weights = view->blocks[b] + skipped + slot * bytes,
            .column_stride = KV_BLOCK_TOKENS * bytes,
            .columns = columns,
            .ahead.from = view->blocks[b + 1] + skipped + slot * bytes * columns,
            .x = queries->values,
            .tokens = view->queries,
            .sums = &scores->values[b * KV_BLOCK_TOKENS + slot],
            .sums_stride = STRIP_FLOATS,
        });
}

static void score_floats(const latent_job *job, const span_view *view, latent_scratch *scratch) {
    const latent_op *shape = job->call.shape;
    bool has_scales = job->call.cache->element == ELEMENT_INT8;
    float_strip *rotary_scores = has_scales ? scratch->rotary_scores : scratch->scores;
    size_t bytes = sizeof(float) * view->block_count * KV_BLOCK_TOKENS;
    for (int i = 0; i < view->queries; i++) {
        memset(scratch->scores[i].values, 0, bytes);
        if (has_scales) memset(rotary_scores[i].values, 0, bytes);
    }
    for (int b = 0; b < view->block_count; b++) {
        for (int first = 0; first < shape->latent_size; first += STRIP_COLUMNS)
            score_columns(job, view, b, first,
                          (int)min64(STRIP_COLUMNS, shape->latent_size - first),
                          scratch->queries[first / STRIP_COLUMNS], scratch->scores);
        score_columns(job, view, b, job->call.cache->value_columns, shape->rotary_size,
                      scratch->rotary_queries, rotary_scores);
    }
}

/* Multiplies by an 8-bit cache's scales for latents, and then adds any scaled `rotary_scores`. */
static void apply_scales(const layer_cache *cache, const span_view *view, float *restrict scores,
                         const float *restrict rotary_scores) {
    for (int64_t b = 0; cache->element == ELEMENT_INT8 && b < view->block_count; b++) {
        const float *scales = (const float *)(view->blocks[b] + cache->scales_offset);
        int64_t at = b * KV_BLOCK_TOKENS;
        for (int slot = 0; slot < KV_BLOCK_TOKENS; slot++) scores[at + slot] *= scales[slot];
        if (!rotary_scores) continue;
        for (int slot = 0; slot < KV_BLOCK_TOKENS; slot++)
            scores[at + slot] += rotary_scores[at + slot] * scales[KV_BLOCK_TOKENS + slot];
    }
}

static void weigh_floats(const latent_job *job, const span_view *view, latent_scratch *scratch,
                         partial *out) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    size_t bytes = element_bytes(cache->element), square = bytes * BAND * KV_BLOCK_TOKENS;
    for (int i = 0; i < view->queries; i++)
        memset(out[i].sums, 0, sizeof(float) * cache->value_columns);
    for (int first = 0; first < cache->value_columns; first += BAND) {
        for (int b = 0; b < view->block_count; b++)
            transpose_band(view->blocks[b] + first / BAND * square, bytes,
                           scratch->band + b * square);
        for (int column = 0; column < BAND; column += kernels->panel_rows)
            kernels->multiply_floats[cache->element](&(float_product){
                .weights = scratch->band + column * bytes,
                .column_stride = BAND * bytes,
                /* Later slots hold another sequence's leavings, which may not even be finite. */
                .columns = view->positions,
                .ahead.from = scratch->band,
                .x = scratch->scores->values,
                .tokens = view->queries,
                .sums = out->sums + first + column,
                .sums_stride = sizeof *out / sizeof(float),
            });
    }
}

/* ---- And in int16 ---- */

static void score_shorts(const latent_job *job, const span_view *view, latent_scratch *scratch) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    int size = job->call.shape->latent_size, strips = (int)divide_up(size, STRIP_COLUMNS);
    for (int strip = 0; strip <= strips; strip++) {
        bool is_rotary = strip == strips;
        int first = is_rotary ? cache->value_columns : strip * STRIP_COLUMNS;
        int columns =
            is_rotary ? job->call.shape->rotary_size : (int)min64(STRIP_COLUMNS, size - first);
        for (int at = 0; at < view->block_count * KV_BLOCK_TOKENS; at += kernels->panel_rows) {
            int b = at / KV_BLOCK_TOKENS, slot = at % KV_BLOCK_TOKENS;
            size_t offset = cache_key_offset(cache, kernels->panel_rows, slot, first);
            const float *scales = (const float *)(view->blocks[b] + cache->scales_offset);
            kernels->multiply_shorts(&(short_product){
                .pieces = &(short_piece){view->blocks[b] + offset,
                                         .ahead.from = view->blocks[b + 1] + offset},
                .piece_count = 1,
                .pairs = (int)divide_up(columns, 2),
                .row_scales = &scales[is_rotary * KV_BLOCK_TOKENS + slot],
                .x = is_rotary ? scratch->short_rotary_queries : scratch->short_queries[strip],
                .tokens = view->queries,
                .sums = scratch->scores->values + at,
                .sums_stride = STRIP_FLOATS,
                .adds = strip > 0,
            });
        }
    }
}

static void weigh_shorts(const latent_job *job, const span_view *view, latent_scratch *scratch,
                         partial *out) {
    const layer_cache *cache = job->call.cache;
    const cpu_kernels *kernels = job->workspace->kernels;
    int rows = kernels->panel_rows, padded = view->block_count * KV_BLOCK_TOKENS;
    _Alignas(64) float factors[SPAN] = {0}; /* later slots' scales may not be finite */
    for (int at = 0; at < view->positions; at += KV_BLOCK_TOKENS)
        memcpy(factors + at, view->blocks[at / KV_BLOCK_TOKENS] + cache->scales_offset,
               sizeof(float) * min64(KV_BLOCK_TOKENS, view->positions - at));
    for (int i = 0; i < view->queries; i++)
        kernels->round_shares(scratch->scores[i].values, factors, padded, &scratch->shares[i]);
    for (int column = 0; column < cache->value_columns; column += rows) {
        for (int at = 0; at < padded; at += rows)
            transpose_pairs(view->blocks[at / KV_BLOCK_TOKENS] +
                                cache_key_offset(cache, rows, at % KV_BLOCK_TOKENS, column),
                            rows, scratch->band + sizeof(int16_t) * at * rows);
        kernels->multiply_shorts(&(short_product){
            .pieces = &(short_piece){scratch->band, .ahead.from = scratch->band},
            .piece_count = 1,
            .pairs = padded / 2,
            .x = scratch->shares,
            .tokens = view->queries,
            .sums = out->sums + column,
            .sums_stride = sizeof *out / sizeof(float),
        });
    }
}

/* ---- Tiles ---- */

static void attend_span(const latent_job *job, const tile *t, int span, latent_scratch *scratch,
                        partial *out) {
    span_view view = view_span(job, t, span);
    int padded = view.block_count * KV_BLOCK_TOKENS;
    bool is_short = job->call.cache->element == ELEMENT_INT16;
    (is_short ? score_shorts : score_floats)(job, &view, scratch);
    for (int i = 0; i < t->queries; i++) {
        int end = visible_count(job, t, i, span);
        if (end <= 0) continue; /* fold_span skips it too */
        float *scores = scratch->scores[i].values;
        apply_scales(job->call.cache, &view, scores, scratch->rotary_scores[i].values);
        while (end < padded) scores[end++] = -INFINITY;
        out[i].total = job->workspace->kernels->exponentiate(scores, padded, &out[i].peak);
        apply_scales(job->call.cache, &view, scores, NULL);
    }
    (is_short ? weigh_shorts : weigh_floats)(job, &view, scratch, out);
}

static void fold_span(const latent_job *job, const tile *t, int span, const partial *next,
                      partial *running) {
    for (int i = 0; i < t->queries; i++, next++, running++) {
        if (visible_count(job, t, i, span) <= 0) continue;
        float peak = fmaxf(running->peak, next->peak);
        float kept = expf(running->peak - peak), added = expf(next->peak - peak);
        running->peak = peak;
        running->total = running->total * kept + next->total * added;
        job->workspace->kernels->blend(running->sums, kept, next->sums, added,
                                       job->call.shape->latent_size);
    }
}

static void write_results(const latent_job *job, const tile *t, const partial *whole) {
    int64_t size = job->call.shape->latent_size;
    for (int i = 0; i < t->queries; i++)
        job->workspace->kernels->scale((scale_op){.factor = 1 / whole[i].total}, whole[i].sums,
                                       size, job->call.out + (t->first_query + i) * size);
}

static void run_whole_tile(void *context, int64_t task, int thread) {
    const latent_job *job = context;
    const tile *t = &job->tiles[task];
    latent_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    attend_span(job, t, 0, scratch, scratch->running);
    for (int span = 1; span < t->spans; span++) {
        attend_span(job, t, span, scratch, scratch->next);
        fold_span(job, t, span, scratch->next, scratch->running);
    }
    write_results(job, t, scratch->running);
}

static void run_one_span(void *context, int64_t task, int thread) {
    const latent_job *job = context;
    const tile *t = job->tiles;
    while (task >= t->first_task + t->spans) t++;
    latent_scratch *scratch = workspace_scratch(job->workspace, thread);
    load_queries(job, t, scratch);
    attend_span(job, t, (int)task - t->first_task, scratch,
                job->partials + task * job->tile_queries);
}

static void fold_tile(void *context, int64_t task, int thread) {
    (void)thread;
    const latent_job *job = context;
    const tile *t = &job->tiles[task];
    partial *running = job->partials + (int64_t)t->first_task * job->tile_queries;
    for (int span = 1; span < t->spans; span++)
        fold_span(job, t, span, running + (int64_t)span * job->tile_queries, running);
    write_results(job, t, running);
}

/* Of at most `most` queries each. Returns the number of spans in them all. */
static int list_tiles(latent_job *job, int most) {
    const step *s = job->call.step;
    int spans = 0;
    job->tile_count = job->tile_queries = 0;
    for (int i = 0, first = 0; i < s->sequence_count; i++) {
        int end = first + s->sequences[i].token_count * job->call.shape->heads;
        while (first < end) {
            tile *t = &job->tiles[job->tile_count++];
            *t = (tile){first, (int)min64(most, end - first), .first_task = spans};
            t->spans = place_of(job, t, t->queries - 1)->position / SPAN + 1;
            job->tile_queries = (int)max64(job->tile_queries, t->queries);
            spans += t->spans;
            first += t->queries;
        }
    }
    return spans;
}

void latent_run(const workspace *w, const latent_call *call) {
    latent_job job = {.workspace = w, .call = *call, .tiles = (tile *)w->shared};
    workspace_for_rows(w, call->step->token_count, 2 * (int64_t)call->cache->head_size, cache_row,
                       &job);
    int spans = list_tiles(&job, TILE_QUERIES);
    while (spans < w->threads && job.tile_queries > LEAST_TILE_QUERIES)
        spans = list_tiles(&job, (int)max64(divide_up(job.tile_queries, 2), LEAST_TILE_QUERIES));
    if (job.tile_count >= TILES_TO_FILL_A_THREAD * w->threads || spans == job.tile_count ||
        sizeof(partial) * spans * job.tile_queries > MAX_PARTIALS_BYTES) {
        thread_pool_run(w->pool, job.tile_count, run_whole_tile, &job);
        return;
    }
    job.partials = (partial *)(w->shared + tile_bytes(job.tile_count));
    thread_pool_run(w->pool, spans, run_one_span, &job);
    thread_pool_run(w->pool, job.tile_count, fold_tile, &job);
}
