#include "backends/cuda/resident.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/arguments.h"
#include "backends/cuda/placement.h"
#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"

enum {
    /* Left free for graphs, for kernels that the driver loads late, and for the desktop. */
    RESERVE_BYTES = 256 << 20,
    CACHE_ALIGNMENT = 256,
};

/* ---- Choosing what stays on the host ---- */

/* What a placement asks of the GPU. */
typedef struct demand {
    uint64_t weights;
    uint64_t working; /* with the reserve, the windows and the states */
    uint64_t each[CACHE_KIND_COUNT];
} demand;

static uint64_t windows_and_states(const demand *d, const runner_options *options) {
    return options->window_blocks * d->each[CACHE_WINDOW] + options->states * d->each[CACHE_STATE];
}

static demand try_placement(resident_plan *r, const runner_options *options, placement tried) {
    placement_mark(r->fused.plan, tried, r->on_host);
    fusion_cut(&r->fused, r->on_host);
    working_place_values(&r->work, &r->fused);
    arguments_bind(r, options);
    demand d = {.weights = r->weights.used};
    for (int32_t i = 0; i < r->fused.task_count; i++)
        d.each[r->arguments[i].cache.kind] += r->arguments[i].cache.bytes;
    d.working = working_bytes(&r->work) + RESERVE_BYTES + windows_and_states(&d, options);
    return d;
}

/* Of the blocks that are wanted. One allocation cannot count on every free page. */
static int64_t affordable_blocks(const demand *d, const runner_options *options,
                                 uint64_t available) {
    if (d->weights + d->working > available) return 0;
    uint64_t spare = (available - d->weights - d->working) / 20 * 19;
    if (d->each[CACHE_FULL] == 0) return options->blocks;
    return min64(options->blocks, (int64_t)(spare / d->each[CACHE_FULL]));
}

/* Leaves `r` cut for the first placement that has room for `blocks`, if there is one. */
static bool find_placement(resident_plan *r, const runner_options *options, uint64_t available,
                           int64_t blocks, placement *found, demand *d) {
    bool may_move = options->host && !options->is_placed;
    *found = options->host && options->is_placed
                 ? placement_within(r->fused.plan, options->placement)
                 : (placement){0};
    do {
        *d = try_placement(r, options, *found);
        if (affordable_blocks(d, options, available) >= blocks) return true;
    } while (may_move && placement_advance(r->fused.plan, found));
    return false;
}

static lathe_status choose_placement(resident_plan *r, const runner_options *options,
                                     runner_info *info, lathe_error *error) {
    uint64_t available = cuda_free_bytes(&r->device);
    TRY(cuda_status(&r->device, error));
    int64_t needed = max64(min64(options->needed_blocks, options->blocks), 1);
    demand d;
    if (!find_placement(r, options, available, needed, &info->placement, &d) &&
        !find_placement(r, options, available, 1, &info->placement, &d))
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "%s has %.0f MB free, but %s needs %.0f MB for weights and %.0f MB to work in: "
                    "free some, or use %s or --device cpu",
                    r->device.name, (double)available / 1e6,
                    options->host && !options->is_placed ? "even one layer with the output head"
                                                         : "its part of the model",
                    (double)d.weights / 1e6, (double)(d.working + d.each[CACHE_FULL]) / 1e6,
                    options->is_placed ? "a larger --cpu-experts or --cpu-layers"
                                       : "a smaller model");
    info->blocks = affordable_blocks(&d, options, available);
    info->block_bytes = d.each[CACHE_FULL];
    info->window_block_bytes = d.each[CACHE_WINDOW];
    info->state_bytes = d.each[CACHE_STATE];
    info->weight_bytes = d.weights;
    info->weight_bytes_per_step = d.weights - r->unread_bytes;
    return LATHE_OK;
}

/* ---- Loading ---- */

static lathe_status prepare_host(resident_plan *r, const runner_options *options, runner_info *info,
                                 lathe_error *error) {
    if (!memchr(r->on_host, true, (size_t)r->fused.plan->op_count)) return LATHE_OK;
    runner_options shared = *options;
    shared.own_ops = r->on_host;
    shared.blocks = info->blocks;
    runner_info host;
    r->host = options->host;
    lathe_status status = r->host->prepare(r->fused.plan, &shared, &r->host_runner, &host, error);
    if (status != LATHE_OK) {
        error_prefix(error, "for the part of the model that stays on the CPU");
        return status;
    }
    snprintf(info->device, sizeof info->device, "cuda (%.56s) + %.29s", r->device.name,
             host.device);
    info->threads = host.threads;
    /* The host's cache grows as it is used, and must leave the rest of the machine some memory. */
    int64_t affordable = (int64_t)(memory_available() / 4 * 3 / host.block_bytes);
    info->blocks = min64(host.blocks, max64(affordable, max64(options->needed_blocks, 1)));
    info->block_bytes += host.block_bytes;
    info->window_block_bytes += host.window_block_bytes;
    info->state_bytes += host.state_bytes;
    info->weight_bytes += host.weight_bytes;
    info->weight_bytes_per_step += host.weight_bytes_per_step;
    info->host_weight_bytes = host.weight_bytes;
    info->mapped_bytes = host.mapped_bytes;
    return LATHE_OK;
}

/* Returns the bytes of them all. Before r->caches is allocated, it only counts. */
static size_t place_caches(resident_plan *r, const int64_t counts[CACHE_KIND_COUNT]) {
    size_t bytes = 0;
    for (int32_t i = 0; i < r->fused.task_count; i++) {
        cache_part *part = &r->arguments[i].cache;
        if (r->caches) part->memory = r->caches + bytes;
        bytes += round_up(counts[part->kind] * (int64_t)part->bytes, CACHE_ALIGNMENT);
    }
    return bytes;
}

lathe_status resident_load(resident_plan *r, const plan *p, const runner_options *options,
                           runner_info *info, lathe_error *error) {
    TRY(cuda_open(&r->device, error));
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) TRY(arguments_check(o, error));
    TRY(fusion_open(&r->fused, p, error));
    TRY(working_open(&r->work, p, options, &r->device, error));
    r->operands = calloc((size_t)p->op_count, sizeof *r->operands);
    r->arguments = calloc((size_t)p->op_count, sizeof *r->arguments);
    r->on_host = calloc((size_t)p->op_count, sizeof *r->on_host);
    if (!r->operands || !r->arguments || !r->on_host) return FAIL_MEMORY(error);
    *info = (runner_info){.threads = 1};
    snprintf(info->device, sizeof info->device, "cuda (%s)", r->device.name);
    r->weights.device = &r->device;
    TRY(choose_placement(r, options, info, error));
    TRY(prepare_host(r, options, info, error));

    working_allocate(&r->work, &r->device);
    TRY(weight_store_open(&r->weights, options->threads, error));
    arguments_bind(r, options);
    weight_store_close(&r->weights);
    r->packet.host = cuda_allocate_pinned(&r->device, r->packet.capacity);
    int64_t counts[CACHE_KIND_COUNT] = {info->blocks, options->window_blocks, options->states};
    size_t cache_bytes = place_caches(r, counts);
    if (cache_bytes) r->caches = cuda_allocate(&r->device, cache_bytes);
    place_caches(r, counts);
    arguments_bind_caches(r);
    return cuda_wait(&r->device, error);
}

void resident_free(resident_plan *r) {
    if (r->host_runner) r->host->free(r->host_runner);
    weight_store_close(&r->weights);
    working_free(&r->work);
    cuda_release(r->weights.region);
    cuda_release(r->caches);
    cuda_release_pinned(r->packet.host);
    cuda_close(&r->device);
    fusion_free(&r->fused);
    free(r->operands);
    free(r->arguments);
    free(r->on_host);
}
