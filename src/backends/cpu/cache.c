#include "backends/cpu/cache.h"

#include <math.h>
#include <string.h>

#include "base/common.h"

layer_cache cache_describe(int head_size, kv_type type, const cpu_kernels *kernels) {
    layer_cache cache = {
        .element = type == KV_Q8              ? ELEMENT_INT8
                   : kernels->multiply_shorts ? ELEMENT_INT16
                                              : ELEMENT_F16,
        .head_size = head_size,
        .value_columns = (int)round_up(head_size, kernels->panel_rows),
    };
    size_t column_bytes = KV_BLOCK_TOKENS * element_bytes(cache.element);
    cache.values_offset = column_bytes * round_up(head_size, 2);
    cache.scales_offset = cache.values_offset + column_bytes * cache.value_columns;
    cache.head_bytes = cache.scales_offset;
    if (cache.element != ELEMENT_F16) cache.head_bytes += sizeof(float) * 2 * KV_BLOCK_TOKENS;
    return cache;
}

float cache_quantise(const float *x, int count, int8_t *out, size_t stride) {
    float peak = 0;
    for (int i = 0; i < count; i++)
        if (fabsf(x[i]) > peak || isnan(x[i])) peak = fabsf(x[i]);
    bool usable = isfinite(peak) && peak > 1e-30F;
    float inverse = usable ? 127 / peak : 0;
    for (int i = 0; i < count; i++) out[i * stride] = (int8_t)(usable ? rintf(x[i] * inverse) : 0);
    return peak / 127;
}

static void write_shorts(const layer_cache *cache, const cpu_kernels *kernels, uint8_t *head,
                         int slot, const float *key, const float *value) {
    float *scales = (float *)(head + cache->scales_offset);
    int size = cache->head_size, rows = kernels->panel_rows;
    int16_t codes[MAX_HEAD_SIZE];
    scales[slot] = kernels->round_to_shorts(KEY_LIMITS, key, size, codes);
    uint8_t *to = head + cache_key_offset(cache, rows, slot, 0);
    for (int i = 0; i < size; i += 2, to += 4 * rows) memcpy(to, codes + i, 4);
    scales[KV_BLOCK_TOKENS + slot] = kernels->round_to_shorts(VALUE_LIMITS, value, size, codes);
    for (int first = 0; first < size; first += rows) {
        to = head + cache->values_offset + cache_value_offset(rows, slot, first);
        for (int i = first; i < min64(size, first + rows); i++, to += 4) memcpy(to, codes + i, 2);
    }
}

void cache_write(const layer_cache *cache, const cpu_kernels *kernels, uint8_t *head, int slot,
                 const float *key, const float *value) {
    if (cache->element == ELEMENT_INT16) {
        write_shorts(cache, kernels, head, slot, key, value);
        return;
    }
    int size = cache->head_size;
    size_t value_start = (size_t)slot * cache->value_columns;
    if (cache->element == ELEMENT_INT8) {
        float *scales = (float *)(head + cache->scales_offset);
        int8_t *values = (int8_t *)(head + cache->values_offset);
        scales[slot] = cache_quantise(key, size, (int8_t *)head + slot, KV_BLOCK_TOKENS);
        scales[KV_BLOCK_TOKENS + slot] = cache_quantise(value, size, values + value_start, 1);
        return;
    }
    uint16_t rounded[MAX_HEAD_SIZE];
    kernels->round_to_f16(key, size, rounded);
    for (int i = 0; i < size; i++) ((uint16_t *)head)[i * KV_BLOCK_TOKENS + slot] = rounded[i];
    kernels->round_to_f16(value, size, (uint16_t *)(head + cache->values_offset) + value_start);
}
