#include "backends/cpu/span.h"

#include <string.h>

#include "base/common.h"

enum { STRIP_FLOATS = sizeof(float_strip) / sizeof(float) };

static const float *key_scales(const span_view *view, int block) {
    return (const float *)(view->heads[block] + view->cache->scales_offset);
}

static const float *value_scales(const span_view *view, int block) {
    return key_scales(view, block) + KV_BLOCK_TOKENS;
}

/* ---- In floats ---- */

/* Multiplies each query's scores by an 8-bit cache's scales. */
static void apply_scales(const span_view *view, const float *(*scales_of)(const span_view *, int),
                         span_scratch *scratch) {
    for (int b = 0; view->cache->element == ELEMENT_INT8 && b < view->blocks; b++) {
        const float *restrict scales = scales_of(view, b);
        for (int i = 0; i < view->queries; i++) {
            float *restrict scores = scratch->scores[i].values + b * KV_BLOCK_TOKENS;
            for (int slot = 0; slot < KV_BLOCK_TOKENS; slot++) scores[slot] *= scales[slot];
        }
    }
}

static void score_floats(const span_view *view, span_scratch *scratch) {
    const layer_cache *cache = view->cache;
    size_t bytes = element_bytes(cache->element);
    for (int i = 0; i < view->queries; i++)
        memset(scratch->scores[i].values, 0, sizeof(float) * view->blocks * KV_BLOCK_TOKENS);
    for (int b = 0; b < view->blocks; b++) {
        const uint8_t *next =
            b + 1 < view->blocks ? view->heads[b + 1] : view->heads[0] + cache->values_offset;
        for (int first = 0; first < cache->head_size; first += STRIP_COLUMNS) {
            int columns = (int)min64(STRIP_COLUMNS, cache->head_size - first);
            size_t skipped = bytes * first * KV_BLOCK_TOKENS;
            for (int slot = 0; slot < KV_BLOCK_TOKENS; slot += view->kernels->panel_rows)
                view->kernels->multiply_floats[cache->element](&(float_product){
                    .weights = view->heads[b] + skipped + slot * bytes,
                    .column_stride = KV_BLOCK_TOKENS * bytes,
                    .columns = columns,
                    .ahead.from = next + skipped + slot * bytes * columns,
                    .x = scratch->queries[first / STRIP_COLUMNS]->values,
                    .tokens = view->queries,
                    .sums = scratch->scores->values + b * KV_BLOCK_TOKENS + slot,
                    .sums_stride = STRIP_FLOATS,
                });
        }
    }
    apply_scales(view, key_scales, scratch);
}

static void weigh_floats(const span_view *view, span_scratch *scratch, float *sums) {
    const layer_cache *cache = view->cache;
    size_t bytes = element_bytes(cache->element);
    apply_scales(view, value_scales, scratch);
    memset(sums, 0, sizeof(float) * view->queries * cache->value_columns);
    for (int b = 0; b < view->blocks; b++) {
        const uint8_t *next =
            b + 1 < view->blocks ? view->heads[b + 1] + cache->values_offset : view->later_heads[0];
        for (int column = 0; column < cache->value_columns; column += view->kernels->panel_rows)
            view->kernels->multiply_floats[cache->element](&(float_product){
                .weights = view->heads[b] + cache->values_offset + column * bytes,
                .column_stride = cache->value_columns * bytes,
                /* Later slots hold another sequence's leavings, which may not even be finite. */
                .columns = (int)min64(KV_BLOCK_TOKENS, view->positions - b * KV_BLOCK_TOKENS),
                .ahead.from = next + column * bytes * KV_BLOCK_TOKENS,
                .x = scratch->scores->values + b * KV_BLOCK_TOKENS,
                .tokens = view->queries,
                .sums = sums + column,
                .sums_stride = (size_t)cache->value_columns,
            });
    }
}

/* ---- In int16 ---- */

/* A span's values are asked for while its keys are read, and the next one's keys after that. */
static void score_shorts(const span_view *view, span_scratch *scratch) {
    const layer_cache *cache = view->cache;
    int rows = view->kernels->panel_rows;
    for (int b = 0; b < view->blocks; b++)
        for (int slot = 0; slot < KV_BLOCK_TOKENS; slot += rows)
            for (int first = 0; first < cache->head_size; first += STRIP_COLUMNS) {
                const uint8_t *keys = view->heads[b] + cache_key_offset(cache, rows, slot, first);
                view->kernels->multiply_shorts(&(short_product){
                    .pieces = &(short_piece){keys, .ahead.from = keys + cache->values_offset},
                    .piece_count = 1,
                    .pairs = (int)divide_up(min64(STRIP_COLUMNS, cache->head_size - first), 2),
                    .row_scales = key_scales(view, b) + slot,
                    .x = scratch->short_queries[first / STRIP_COLUMNS],
                    .tokens = view->queries,
                    .sums = scratch->scores->values + b * KV_BLOCK_TOKENS + slot,
                    .sums_stride = STRIP_FLOATS,
                    .adds = first > 0,
                });
            }
}

static void weigh_shorts(const span_view *view, span_scratch *scratch, float *sums) {
    const layer_cache *cache = view->cache;
    int rows = view->kernels->panel_rows, padded = view->blocks * KV_BLOCK_TOKENS;
    _Alignas(64) float factors[SPAN];
    for (int b = 0; b < view->blocks; b++) {
        memcpy(factors + b * KV_BLOCK_TOKENS, value_scales(view, b),
               KV_BLOCK_TOKENS * sizeof(float));
        for (size_t at = cache->scales_offset; at < cache->head_bytes; at += CACHE_LINE)
            prefetch(view->later_heads[b], at);
    }
    /* Later slots hold another sequence's leavings, which may not even be finite. */
    memset(factors + view->positions, 0, (padded - view->positions) * sizeof(float));
    for (int i = 0; i < view->queries; i++)
        view->kernels->round_shares(scratch->scores[i].values, factors, padded,
                                    &scratch->shares[i]);
    for (int column = 0; column < cache->value_columns; column += rows) {
        short_piece pieces[SPAN / KV_BLOCK_TOKENS];
        size_t at = cache_value_offset(rows, 0, column);
        for (int b = 0; b < view->blocks; b++)
            pieces[b] = (short_piece){view->heads[b] + cache->values_offset + at,
                                      .ahead.from = view->later_heads[b] + at};
        view->kernels->multiply_shorts(&(short_product){
            .pieces = pieces,
            .piece_count = view->blocks,
            .pairs = KV_BLOCK_TOKENS / 2,
            .x = scratch->shares,
            .tokens = view->queries,
            .sums = sums + column,
            .sums_stride = (size_t)cache->value_columns,
        });
    }
}

/* ---- Either ---- */

void span_load_query(const layer_cache *cache, const cpu_kernels *kernels, const float *q,
                     float factor, int query, span_scratch *scratch) {
    for (int strip = 0, first = 0; first < cache->head_size; strip++, first += STRIP_COLUMNS) {
        int columns = (int)min64(STRIP_COLUMNS, cache->head_size - first);
        short_strip *rounded = &scratch->short_queries[strip][query];
        if (cache->element == ELEMENT_INT16)
            rounded->scale =
                factor * kernels->round_to_shorts(KEY_LIMITS, q + first, columns, rounded->codes);
        else
            kernels->scale((scale_op){.factor = factor}, q + first, columns,
                           scratch->queries[strip][query].values);
    }
}

void span_score(const span_view *view, span_scratch *scratch) {
    (view->cache->element == ELEMENT_INT16 ? score_shorts : score_floats)(view, scratch);
}

void span_weigh(const span_view *view, span_scratch *scratch, float *sums) {
    (view->cache->element == ELEMENT_INT16 ? weigh_shorts : weigh_floats)(view, scratch, sums);
}
