#include "backends/cuda/resident.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/arguments.h"
#include "backends/cuda/cache_memory.h"
#include "backends/cuda/load/break_even.h"
#include "backends/cuda/load/fitting.h"
#include "base/common.h"
#include "base/error.h"

static lathe_status prepare_host(resident_plan *r, const runner_options *options, runner_info *info,
                                 lathe_error *error) {
    if (!memchr(r->usual.on_host, true, (size_t)r->plan->op_count)) return LATHE_OK;
    runner_options shared = *options;
    shared.own_ops = r->usual.on_host;
    shared.blocks = info->blocks;
    shared.cache_step_bytes = 0;
    runner_info host;
    r->host = options->host;
    lathe_status status = r->host->prepare(r->plan, &shared, &r->host_runner, &host, error);
    if (status != LATHE_OK) {
        error_prefix(error, "for the part of the model that stays on the CPU");
        return status;
    }
    snprintf(info->device, sizeof info->device, "cuda (%.56s) + %.29s", r->device.name,
             host.device);
    info->threads = host.threads;
    info->blocks = host.blocks;
    info->block_bytes += host.block_bytes;
    info->window_block_bytes += host.window_block_bytes;
    info->state_bytes += host.state_bytes;
    info->weight_bytes += host.weight_bytes;
    info->weight_bytes_per_step += host.weight_bytes_per_step;
    info->host_weight_bytes = host.weight_bytes;
    info->mapped_bytes = host.mapped_bytes;
    return LATHE_OK;
}

/* Before it is filled, which may prove needless. */
static void decide_on_conveyor(resident_plan *r) {
    if (!r->conveyor.pinned) return;
    conveyor_open_docks(&r->conveyor);
    if (r->device.failure) return;
    r->conveys_from = cuda_tuned(&r->device, "convey_from", 0);
    if (!r->conveys_from) r->conveys_from = break_even_tokens(r);
}

static void drop_conveyor(resident_plan *r, const runner_options *options) {
    conveyor *c = &r->conveyor;
    int64_t pinned = c->pinned ? (int64_t)c->ends[c->count] : 0;
    conveyor_free(c);
    memory_take(options->host_memory, -pinned);
}

static lathe_status open_cut(plan_cut *cut, const plan *p, lathe_error *error) {
    cut->on_host = calloc((size_t)p->op_count, sizeof *cut->on_host);
    cut->arguments = calloc((size_t)p->op_count, sizeof *cut->arguments);
    cut->operands = calloc((size_t)p->op_count, sizeof *cut->operands);
    if (!cut->on_host || !cut->arguments || !cut->operands) return FAIL_MEMORY(error);
    return fusion_open(&cut->fused, p, error);
}

static void free_cut(plan_cut *cut) {
    fusion_free(&cut->fused);
    free(cut->on_host);
    free(cut->arguments);
    free(cut->operands);
}

static lathe_status open_parts(resident_plan *r, const runner_options *options,
                               lathe_error *error) {
    const plan *p = r->plan;
    TRY(open_cut(&r->usual, p, error));
    TRY(open_cut(&r->conveyed, p, error));
    TRY(working_open(&r->work, p, options, &r->device, error));
    TRY(conveyor_open(&r->conveyor, &r->device, MATRICES_IN_AN_OP * p->op_count, error));
    r->weights.device = &r->device;
    r->weights.residents = calloc((size_t)p->op_count, MATRICES_IN_AN_OP * sizeof(resident_matrix));
    r->caches = calloc((size_t)p->op_count, sizeof *r->caches);
    return r->weights.residents && r->caches ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status resident_load(resident_plan *r, const plan *p, const runner_options *options,
                           runner_info *info, lathe_error *error) {
    r->plan = p;
    r->gpu_memory = options->gpu_memory;
    TRY(cuda_open(&r->device, error));
    TRY(open_parts(r, options, error));
    *info = (runner_info){.threads = 1, .exact_tokens = CUDA_FEW_ROWS, .keeps_states = true};
    snprintf(info->device, sizeof info->device, "cuda (%s)", r->device.name);
    TRY(fitting_choose(r, options, info, error));
    TRY(prepare_host(r, options, info, error));
    TRY(fitting_take(r, options, info, error));
    if (options->only_counts) return LATHE_OK;
    decide_on_conveyor(r);
    info->conveys_from = r->conveys_from;

    working_allocate(&r->work, &r->device);
    cache_memory_open(r, options, info);
    TRY(weight_store_open(&r->weights, options->threads, error));
    arguments_bind(r, &r->usual, options);
    if (r->conveys_from)
        arguments_bind(r, &r->conveyed, options);
    else
        drop_conveyor(r, options);
    weight_store_close(&r->weights);
    r->packet.host = cuda_allocate_pinned(&r->device, r->packet.capacity);
    return cuda_wait(&r->device, error);
}

void resident_free(resident_plan *r) {
    if (r->host_runner) r->host->free(r->host_runner);
    conveyor_free(&r->conveyor);
    weight_store_close(&r->weights);
    working_free(&r->work);
    cuda_release(r->weights.region);
    cuda_release(r->adapter_scratch);
    cache_memory_free(r);
    cuda_release_pinned(r->packet.host);
    cuda_close(&r->device);
    free_cut(&r->usual);
    free_cut(&r->conveyed);
    free(r->weights.residents);
    free(r->caches);
}
