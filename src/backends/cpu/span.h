/* The two products of attention, for a tile of queries and one span of their context. */
#pragma once

#include "backends/cpu/cache.h"
#include "plan/step.h"

enum { SPAN = STRIP_COLUMNS, TILE_QUERIES = 24, HEAD_STRIPS = MAX_HEAD_SIZE / STRIP_COLUMNS };

/* The cached heads that a tile sees of one span. */
typedef struct span_view {
    const layer_cache *cache;
    const cpu_kernels *kernels;
    int queries;
    int start; /* the position that opens its first block */
    int positions, blocks;
    const uint8_t *heads[SPAN / KV_BLOCK_TOKENS];
    const uint8_t *later_heads[SPAN / KV_BLOCK_TOKENS]; /* the next span's, to prefetch */
} span_view;

typedef struct span_scratch {
    float_strip queries[HEAD_STRIPS][TILE_QUERIES], scores[TILE_QUERIES];
    /* The same, rounded for a cache of int16. */
    short_strip short_queries[HEAD_STRIPS][TILE_QUERIES], shares[TILE_QUERIES];
} span_scratch;

/* Takes q[head_size] times `factor` as that query of the tile. */
void span_load_query(const layer_cache *cache, const cpu_kernels *kernels, const float *q,
                     float factor, int query, span_scratch *scratch);

/* scores[query][position] = query . key, in whole blocks. Slots past `positions` give anything. */
void span_score(const span_view *view, span_scratch *scratch);

/* sums[query][value_columns] = scores[query] . values. Scores past `positions` must be zero. */
void span_weigh(const span_view *view, span_scratch *scratch, float *sums);
