#include "backends/cpu/cache.h"

#include <math.h>

#include "base/common.h"

layer_cache cache_describe(int head_size, kv_type type, const cpu_kernels *kernels) {
    layer_cache cache = {
        .element = type == KV_Q8 ? ELEMENT_INT8 : ELEMENT_F16,
        .head_size = head_size,
        .value_columns = (int)round_up(head_size, kernels->panel_rows),
    };
    size_t column_bytes = KV_BLOCK_TOKENS * element_bytes(cache.element);
    cache.values_offset = column_bytes * head_size;
    cache.scales_offset = cache.values_offset + column_bytes * cache.value_columns;
    cache.head_bytes = cache.scales_offset;
    if (type == KV_Q8) cache.head_bytes += sizeof(float) * 2 * KV_BLOCK_TOKENS;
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

void cache_write(const layer_cache *cache, const cpu_kernels *kernels, uint8_t *head, int slot,
                 const float *key, const float *value) {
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
