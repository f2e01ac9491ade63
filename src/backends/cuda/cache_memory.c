#include "backends/cuda/cache_memory.h"

#include "backends/cuda/growing.h"
#include "base/common.h"

enum { CACHE_ALIGNMENT = 256 };

static bool grows(const resident_plan *r, const cache_part *part) {
    return r->growth.step && part->kind == CACHE_FULL && part->bytes;
}

/* Of the pages that hold a part's blocks, after that many steps. */
static size_t bytes_after(const cache_growth *g, const cache_part *part, int64_t steps) {
    int64_t blocks = min64(steps * g->step, g->most_blocks);
    return (size_t)round_up(blocks * (int64_t)part->bytes, (int64_t)g->page_bytes);
}

static size_t reserved_bytes(const cache_growth *g, const cache_part *part) {
    return bytes_after(g, part, divide_up(g->most_blocks, g->step));
}

/* Returns the bytes of those that do not grow. Before their memory is allocated, it only counts. */
static size_t place_whole_parts(resident_plan *r, const int64_t counts[CACHE_KIND_COUNT]) {
    size_t bytes = 0;
    for (cache_part *part = r->caches; part < r->caches + r->plan->op_count; part++) {
        if (grows(r, part)) continue;
        if (r->cache_memory) part->memory = r->cache_memory + bytes;
        bytes += round_up(counts[part->kind] * (int64_t)part->bytes, CACHE_ALIGNMENT);
    }
    return bytes;
}

void cache_memory_open(resident_plan *r, const runner_options *options, const runner_info *info) {
    r->growth.step = info->cache_step;
    r->growth.most_blocks = info->blocks;
    int64_t counts[CACHE_KIND_COUNT] = {info->blocks, options->window_blocks,
                                        options->states + r->spare_states};
    size_t bytes = place_whole_parts(r, counts);
    if (bytes) r->cache_memory = cuda_allocate(&r->device, bytes);
    place_whole_parts(r, counts);
    for (cache_part *part = r->caches; part < r->caches + r->plan->op_count; part++)
        if (grows(r, part))
            part->memory = cuda_reserve_addresses(&r->device, reserved_bytes(&r->growth, part));
}

/* Of the parts before `end`. A step may lie wholly in a page that an earlier one mapped. */
static void unmap_step(const resident_plan *r, int64_t index, const cache_part *end) {
    for (const cache_part *part = r->caches; part < end; part++) {
        if (!grows(r, part)) continue;
        size_t from = bytes_after(&r->growth, part, index);
        size_t to = bytes_after(&r->growth, part, index + 1);
        if (to > from) cuda_unmap(part->memory + from, to - from);
    }
}

/* In every layer, or in none. */
static bool map_step(const resident_plan *r, int64_t index) {
    for (const cache_part *part = r->caches; part < r->caches + r->plan->op_count; part++) {
        if (!grows(r, part)) continue;
        size_t from = bytes_after(&r->growth, part, index);
        size_t to = bytes_after(&r->growth, part, index + 1);
        if (to == from || cuda_map(part->memory + from, to - from)) continue;
        unmap_step(r, index, part);
        return false;
    }
    return true;
}

int64_t cache_memory_resize(resident_plan *r, int64_t blocks) {
    cache_growth *g = &r->growth;
    int64_t steps = divide_up(blocks, g->step);
    while (g->steps > steps) unmap_step(r, --g->steps, r->caches + r->plan->op_count);
    while (g->steps < steps && map_step(r, g->steps)) g->steps++;
    return min64(g->steps * g->step, g->most_blocks);
}

void cache_memory_free(resident_plan *r) {
    cuda_release(r->cache_memory);
    if (!r->growth.step) return;
    cache_memory_resize(r, 0);
    for (const cache_part *part = r->caches; part < r->caches + r->plan->op_count; part++)
        if (grows(r, part)) cuda_release_addresses(part->memory, reserved_bytes(&r->growth, part));
}
