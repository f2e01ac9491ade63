/* One layer's share of the key and value cache.
 *
 * Within a block, a head's keys are [column][position] and its values [position][column], so both
 * halves of attention are the plain float product of kernels.h. Where int16 is faster, a 16-bit
 * cache holds that instead of f16. A head of integers ends with a float scale for each key, and
 * then one for each value. */
#pragma once

#include "backends/cpu/kernels.h"
#include "plan/backend.h"

enum { MAX_HEAD_SIZE = 2 * STRIP_COLUMNS };

typedef struct layer_cache {
    uint8_t *data;      /* this layer's part of block 0 */
    size_t block_bytes; /* from one block to the next, over all layers */
    element_type element;
    int head_size;
    int value_columns; /* the head size, padded to whole panels */
    size_t values_offset, scales_offset, head_bytes;
} layer_cache;

/* Fills in everything but `data` and `block_bytes`. */
layer_cache cache_describe(int head_size, kv_type type, const cpu_kernels *kernels);

static inline uint8_t *cache_head(const layer_cache *cache, int32_t block, int head) {
    return cache->data + block * cache->block_bytes + head * cache->head_bytes;
}

/* Where an int16 code lies among a head's keys, [panel of slots][pair of columns][slot][2]... */
static inline size_t cache_key_offset(const layer_cache *cache, size_t rows, int slot, int column) {
    size_t pair = slot / rows * divide_up(cache->head_size, 2) + column / 2;
    return 4 * (pair * rows + slot % rows) + column % 2 * 2;
}

/* ...and among its values, [panel of columns][pair of slots][column][2]. */
static inline size_t cache_value_offset(size_t rows, int slot, int column) {
    size_t pair = column / rows * (KV_BLOCK_TOKENS / 2) + slot / 2;
    return 4 * (pair * rows + column % rows) + slot % 2 * 2;
}

/* Stores one position's key and value in a head that cache_head gave. */
void cache_write(const layer_cache *cache, const cpu_kernels *kernels, uint8_t *head, int slot,
                 const float *key, const float *value);

/* Writes 8-bit codes `stride` apart. Returns their scale, which is not finite if any of `x` is not.
 */
float cache_quantise(const float *x, int count, int8_t *out, size_t stride);
