/* Turns a plan into a runner: chooses its kernels and fuses its ops. */
#include "backends/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/runner.h"
#include "backends/cpu/sparse_attention.h"
#include "base/error.h"
#include "base/memory.h"

static int32_t widest_head(const op *o) {
    if (o->kind == OP_SPAN_ATTENTION) return o->span_attention.head_size;
    const attention_op *a = &o->attention;
    return (int32_t)max64(a->head_size, a->indexer ? a->indexer->head_size : 0);
}

static bool cpu_supports(const op *o, lathe_error *reason) {
    switch (o->kind) {
    case OP_ATTENTION:
    case OP_SPAN_ATTENTION:
        if (widest_head(o) <= MAX_HEAD_SIZE) return true;
        error_set(reason, LATHE_ERROR_UNSUPPORTED,
                  "attention heads of %d columns are wider than the CPU's limit of %d",
                  widest_head(o), MAX_HEAD_SIZE);
        break;
    case OP_LATENT_ATTENTION:
        if (o->latent.latent_size <= MAX_LATENT_SIZE && o->latent.rotary_size <= MAX_ROTARY_SIZE)
            return true;
        error_set(
            reason, LATHE_ERROR_UNSUPPORTED,
            "it has latents of %d columns and rotary keys of %d, and the CPU takes up to %d and %d",
            o->latent.latent_size, o->latent.rotary_size, MAX_LATENT_SIZE, MAX_ROTARY_SIZE);
        break;
    case OP_EMBED:
    case OP_ROWS:
    case OP_NORM:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_HEAD_LINEAR:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_EXPERTS:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_POOL:
    case OP_SCAN:
    case OP_DELTA_RULE: return true;
    }
    return false;
}

/* Neighbouring products of one input run as one job, and a lone product takes in the addition that
 * follows it. */
static void fuse(runner *r) {
    const op *ops = r->plan->ops;
    for (value_id i = 1; i < r->plan->op_count; i++) {
        prepared_op *before = &r->ops[i - 1];
        r->ops[i].kernel = i;
        if (before->is_foreign || r->ops[i].is_foreign) continue;
        bool joins = ops[i].kind == OP_LINEAR && ops[i - 1].kind == OP_LINEAR &&
                     ops[i].inputs[0] == ops[i - 1].inputs[0] &&
                     i - before->kernel < MAX_JOINED_PRODUCTS;
        bool is_product = ops[i - 1].kind == OP_LINEAR || ops[i - 1].kind == OP_GATED_FFN;
        before->is_absorbed = ops[i].kind == OP_ADD && ops[i].inputs[1] == i - 1 &&
                              ops[i].inputs[0] != i - 1 && is_product && before->kernel == i - 1 &&
                              r->plan->last_reads[i - 1] == i;
        if (joins || before->is_absorbed) r->ops[i].kernel = before->kernel;
    }
}

static lathe_status describe_matrices(const op *o, const cpu_kernels *kernels, prepared_op *out,
                                      lathe_error *error) {
    op_weights weights = op_weights_of(o, 0);
    if (!weights.matrix_count) return LATHE_OK;
    out->matrix_count = weights.sets * weights.matrix_count;
    packed_matrix *next = out->matrices = calloc(out->matrix_count, sizeof *out->matrices);
    if (!next) return FAIL_MEMORY(error);
    for (int32_t set = 0; set < weights.sets; set++)
        for (int32_t i = 0; i < weights.matrix_count; i++)
            TRY(matrix_describe(op_weights_of(o, set).matrices[i], kernels, next++, error));
    return LATHE_OK;
}

static lathe_status describe_op(runner *r, value_id index, kv_type cache_type, lathe_error *error) {
    const op *o = &r->plan->ops[index];
    const cpu_kernels *kernels = r->workspace.kernels;
    prepared_op *prepared = &r->ops[index];
    op_cache kept = op_cache_of(o);
    if (o->kind == OP_ATTENTION && o->attention.indexer)
        prepared->cache = sparse_attention_describe_cache(&o->attention, cache_type);
    else if (o->kind == OP_ATTENTION)
        prepared->cache = cache_describe(o->attention.head_size, cache_type, kernels);
    if (o->kind == OP_LATENT_ATTENTION)
        prepared->cache = latent_describe_cache(&o->latent, cache_type, kernels);
    r->block_bytes[kept.kind] += prepared->cache.head_bytes * kept.kv_heads;
    if (kept.state_floats) {
        prepared->state_offset = r->block_bytes[CACHE_STATE];
        r->block_bytes[CACHE_STATE] += recurrent_state_bytes(o, kernels);
    }
    if (op_reads_sequence(o)) r->last_placed[index > r->plan->logits] = index;
    value_id owner = plan_weight_owner(r->plan, index);
    prepared->is_sharing = owner != index && !r->ops[owner].is_foreign;
    return describe_matrices(o, kernels, prepared, error);
}

static lathe_status build(runner *r, const runner_options *options, runner_info *info,
                          lathe_error *error) {
    workspace *w = &r->workspace;
    r->ops = calloc(r->plan->op_count, sizeof *r->ops);
    if (!r->ops) return FAIL_MEMORY(error);
    TRY(cpu_kernels_choose(&w->kernels, error));
    w->threads = options->threads > 0 ? options->threads : thread_count_default();
    TRY(thread_pool_create(w->threads, &w->pool, error));
    *info = (runner_info){.threads = w->threads, .keeps_states = true};
    snprintf(info->device, sizeof info->device, "cpu (%s)", w->kernels->name);

    for (value_id i = 0; i < r->plan->op_count; i++) {
        r->ops[i].is_foreign = options->own_ops && !options->own_ops[i];
        if (!r->ops[i].is_foreign) TRY(describe_op(r, i, options->kv_type, error));
    }
    fuse(r);
    return cpu_build_storage(r, options, info, error);
}

static void cpu_free(runner *r) {
    if (!r) return;
    thread_pool_free(r->workspace.pool);
    region_free(r->weights.data, r->weights.bytes);
    for (int kind = 0; kind < CACHE_KIND_COUNT; kind++)
        region_free(r->caches[kind].data, r->caches[kind].bytes);
    region_free(r->activations.data, r->activations.bytes);
    for (value_id i = 0; r->ops && i < r->plan->op_count; i++) free(r->ops[i].matrices);
    free(r->ops);
    free(r);
}

static lathe_status cpu_prepare(const plan *p, const runner_options *options, runner **out,
                                runner_info *info, lathe_error *error) {
    TRY(backend_check_ops(&cpu_backend, p, options->own_ops, error));
    runner *r = calloc(1, sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    r->plan = p;
    lathe_status status = build(r, options, info, error);
    if (status == LATHE_OK)
        *out = r;
    else
        cpu_free(r);
    return status;
}

static lathe_status cpu_copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                                   lathe_error *error) {
    (void)error;
    size_t bytes = r->block_bytes[kind];
    memmove(r->caches[kind].data + to * bytes, r->caches[kind].data + from * bytes, bytes);
    return LATHE_OK;
}

static lathe_status cpu_export_block(runner *r, cache_kind kind, int32_t id, void *bytes,
                                     lathe_error *error) {
    (void)error;
    memcpy(bytes, r->caches[kind].data + id * r->block_bytes[kind], r->block_bytes[kind]);
    return LATHE_OK;
}

static lathe_status cpu_import_block(runner *r, cache_kind kind, int32_t id, const void *bytes,
                                     lathe_error *error) {
    (void)error;
    memcpy(r->caches[kind].data + id * r->block_bytes[kind], bytes, r->block_bytes[kind]);
    return LATHE_OK;
}

/* The system commits a page when it is first written. */
static int64_t cpu_resize_cache(runner *r, int64_t blocks) {
    const region *cache = &r->caches[CACHE_FULL];
    region_trim(cache->data, cache->bytes, blocks * r->block_bytes[CACHE_FULL]);
    return blocks;
}

static void cpu_describe_fusion(const runner *r, value_id *kernel_of) {
    for (value_id i = 0; i < r->plan->op_count; i++) kernel_of[i] = r->ops[i].kernel;
}

const backend cpu_backend = {
    .name = "cpu",
    .supports = cpu_supports,
    .prepare = cpu_prepare,
    .free = cpu_free,
    .submit = cpu_submit,
    .wait = cpu_wait,
    .copy_block = cpu_copy_block,
    .export_block = cpu_export_block,
    .import_block = cpu_import_block,
    .resize_cache = cpu_resize_cache,
    .describe_fusion = cpu_describe_fusion,
    .runs_adapters = true,
    .value_rows = cpu_value_rows,
    .run_ops = cpu_run_ops,
};
