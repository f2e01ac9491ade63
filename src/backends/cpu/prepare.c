/* Turns a plan into a runner: fuses ops, repacks weights and lays out memory. */
#include "backends/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/runner.h"
#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"

/* After the weights, so that pointers for prefetching stay inside the region. */
enum { WEIGHT_PADDING = 1 << 16 };

static void find_last_uses(runner *r) {
    const plan *p = r->plan;
    for (value_id i = 0; i < p->op_count; i++) {
        r->ops[i].last_use = i;
        for (int input = 0; input < p->ops[i].input_count; input++)
            r->ops[p->ops[i].inputs[input]].last_use = i;
    }
    r->ops[p->hidden].last_use = r->ops[p->logits].last_use = p->op_count;
}

/* Neighbouring products of one input run as one job, and a lone product takes in the addition that
 * follows it. */
static void fuse(runner *r) {
    const op *ops = r->plan->ops;
    for (value_id i = 1; i < r->plan->op_count; i++) {
        prepared_op *before = &r->ops[i - 1];
        bool joins = ops[i].kind == OP_LINEAR && ops[i - 1].kind == OP_LINEAR &&
                     ops[i].inputs[0] == ops[i - 1].inputs[0] &&
                     i - before->kernel < MAX_JOINED_PRODUCTS;
        before->is_absorbed = ops[i].kind == OP_ADD && ops[i].inputs[1] == i - 1 &&
                              ops[i].inputs[0] != i - 1 && before->matrix_count &&
                              before->kernel == i - 1 && before->last_use == i;
        r->ops[i].kernel = joins || before->is_absorbed ? before->kernel : i;
    }
}

static lathe_status describe_op(runner *r, value_id index, kv_type cache_type, lathe_error *error) {
    const op *o = &r->plan->ops[index];
    prepared_op *prepared = &r->ops[index];
    const weight *weights[COUNT_OF(prepared->matrices)];
    int count = 0;
    if (o->kind == OP_LINEAR) weights[count++] = &o->linear.matrix;
    if (o->kind == OP_GATED_FFN) {
        weights[count++] = &o->gated_ffn.gate;
        weights[count++] = &o->gated_ffn.up;
        weights[count++] = &o->gated_ffn.down;
    }
    prepared->matrix_count = count;
    for (int i = 0; i < count; i++)
        TRY(matrix_describe(weights[i], r->workspace.kernels, &prepared->matrices[i], error));
    if (o->kind != OP_ATTENTION) return LATHE_OK;
    if (o->attention.head_size > MAX_HEAD_SIZE)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "attention heads of %d columns are wider than the CPU's limit of %d",
                    o->attention.head_size, MAX_HEAD_SIZE);
    prepared->cache = cache_describe(o->attention.head_size, cache_type, r->workspace.kernels);
    r->block_bytes += prepared->cache.head_bytes * o->attention.kv_heads;
    r->last_attention = index;
    return LATHE_OK;
}

static lathe_status reserve(region *out, size_t bytes, bool huge, const char *purpose,
                            lathe_error *error) {
    *out = (region){region_reserve(bytes, huge), bytes};
    if (out->data) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY, "out of memory: cannot reserve %zu MB for %s",
                bytes >> 20, purpose);
}

static size_t aligned(size_t bytes) { return (size_t)round_up((int64_t)bytes, 64); }
static size_t matrix_bytes(const packed_matrix *m) { return aligned(m->panels * m->panel_bytes); }

static lathe_status repack_weights(runner *r, runner_info *info, lathe_error *error) {
    size_t total = 0;
    for (value_id i = 0; i < r->plan->op_count; i++)
        for (int m = 0; m < r->ops[i].matrix_count; m++)
            total += matrix_bytes(&r->ops[i].matrices[m]);
    /* The system would grant the region, and then kill the process part-way through filling it. */
    uint64_t available = memory_available();
    if (total > available)
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "the weights need %zu MB of memory and %zu MB is available: close other "
                    "programs, or use a smaller model or quantisation",
                    total >> 20, (size_t)(available >> 20));
    TRY(reserve(&r->weights, total + WEIGHT_PADDING, true, "the weights", error));
    uint8_t *next = r->weights.data;
    for (value_id i = 0; i < r->plan->op_count; i++)
        for (int m = 0; m < r->ops[i].matrix_count; m++) {
            packed_matrix *matrix = &r->ops[i].matrices[m];
            matrix->data = next;
            next += matrix_bytes(matrix);
            matrix_repack(matrix, r->workspace.pool);
        }
    info->weight_bytes = info->weight_bytes_per_step = total;
    return LATHE_OK;
}

/* Blocks are the outermost index, so memory is committed as blocks come into use. */
static lathe_status reserve_cache(runner *r, int64_t wanted, runner_info *info,
                                  lathe_error *error) {
    r->block_bytes = aligned(r->block_bytes + !r->block_bytes);
    info->block_bytes = r->block_bytes;
    info->blocks = min64(wanted, max64(1, (int64_t)(memory_available() / r->block_bytes)));
    TRY(reserve(&r->cache, info->blocks * r->block_bytes, true, "the KV cache", error));
    uint8_t *next = r->cache.data;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        if (r->plan->ops[i].kind != OP_ATTENTION) continue;
        layer_cache *cache = &r->ops[i].cache;
        cache->data = next;
        cache->block_bytes = r->block_bytes;
        next += cache->head_bytes * r->plan->ops[i].attention.kv_heads;
    }
    return LATHE_OK;
}

/* Gives each value the place of a dead one of the same width, or else a new place. Returns the
 * bytes needed. `holders` has room for an entry an op. */
static size_t place_values(runner *r, int rows, int outputs, value_id *holders) {
    size_t total = 0;
    int places = 0;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        if (r->ops[i].is_absorbed) continue;
        int32_t width = r->plan->ops[i].width;
        int place = 0;
        while (place < places && (r->plan->ops[holders[place]].width != width ||
                                  r->ops[holders[place]].last_use >= r->ops[i].kernel))
            place++;
        if (place < places) {
            r->ops[i].offset = r->ops[holders[place]].offset;
        } else {
            r->ops[i].offset = total;
            total += aligned(sizeof(float) * width * (i == r->plan->logits ? outputs : rows));
            places++;
        }
        holders[place] = i;
    }
    return total;
}

static void grow(size_t *bytes, size_t needed) {
    if (needed > *bytes) *bytes = aligned(needed);
}

static void *take(uint8_t **next, size_t bytes) {
    *next += bytes;
    return *next - bytes;
}

static lathe_status reserve_activations(runner *r, const runner_options *options,
                                        lathe_error *error) {
    const plan *p = r->plan;
    workspace *w = &r->workspace;
    int rows = (int)max64(options->max_tokens, options->max_outputs);
    value_id *holders = malloc(p->op_count * sizeof *holders);
    if (!holders) return FAIL_MEMORY(error);
    size_t values = place_values(r, rows, options->max_outputs, holders);
    free(holders);

    size_t inner = 0, turns = 0;
    grow(&w->scratch_bytes, product_scratch_bytes(rows));
    grow(&w->scratch_bytes, attention_scratch_bytes());
    grow(&w->scratch_bytes, 2 * sizeof(float) * p->ops[p->logits].width); /* for sampling */
    for (value_id i = 0; i < p->op_count; i++) {
        const op *o = &p->ops[i];
        if (i != p->logits) grow(&inner, sizeof(float) * rows * o->width);
        if (o->kind == OP_GATED_FFN) grow(&inner, sizeof(float) * rows * o->gated_ffn.up.rows);
        if (o->kind == OP_ROTARY) grow(&turns, sizeof(float) * rows * o->rotary.head_size);
        if (o->kind == OP_ATTENTION)
            grow(&w->shared_bytes, attention_shared_bytes(&o->attention, w->threads, options));
        for (int m = 0; m < r->ops[i].matrix_count; m++)
            grow(&w->shared_bytes,
                 product_shared_bytes(rows, r->ops[i].matrices[m].source->columns));
    }
    size_t scratch = w->threads * w->scratch_bytes;
    size_t places = aligned(rows * sizeof *r->places), tokens = aligned(rows * sizeof *r->tokens);
    size_t results = options->max_outputs * sizeof *r->results;
    TRY(reserve(&r->activations,
                scratch + w->shared_bytes + values + inner + turns + places + tokens + results,
                true, "activations", error));
    uint8_t *next = r->activations.data;
    r->places = take(&next, places);
    r->tokens = take(&next, tokens);
    r->turns = take(&next, turns);
    w->scratch = take(&next, scratch);
    w->shared = take(&next, w->shared_bytes);
    r->inner = take(&next, inner);
    r->values = take(&next, values);
    r->results = take(&next, results);
    return LATHE_OK;
}

static lathe_status build(runner *r, const runner_options *options, runner_info *info,
                          lathe_error *error) {
    workspace *w = &r->workspace;
    r->ops = calloc(r->plan->op_count, sizeof *r->ops);
    if (!r->ops) return FAIL_MEMORY(error);
    TRY(cpu_kernels_choose(&w->kernels, error));
    w->threads = options->threads > 0 ? options->threads : thread_count_default();
    TRY(thread_pool_create(w->threads, &w->pool, error));
    *info = (runner_info){.threads = w->threads};
    snprintf(info->device, sizeof info->device, "cpu (%s)", w->kernels->name);

    for (value_id i = 0; i < r->plan->op_count; i++)
        TRY(describe_op(r, i, options->kv_type, error));
    find_last_uses(r);
    fuse(r);
    TRY(reserve_activations(r, options, error));
    TRY(repack_weights(r, info, error));
    return reserve_cache(r, options->blocks, info, error);
}

static void cpu_free(runner *r) {
    if (!r) return;
    thread_pool_free(r->workspace.pool);
    region_free(r->weights.data, r->weights.bytes);
    region_free(r->cache.data, r->cache.bytes);
    region_free(r->activations.data, r->activations.bytes);
    free(r->ops);
    free(r);
}

static lathe_status cpu_prepare(const plan *p, const runner_options *options, runner **out,
                                runner_info *info, lathe_error *error) {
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

/* The step ran on the caller's thread, within cpu_submit. */
static lathe_status cpu_wait(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    for (int32_t i = 0; i < r->result_count; i++) results[i] = r->results[i];
    return LATHE_OK;
}

static lathe_status cpu_copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                                   lathe_error *error) {
    (void)kind;
    (void)error;
    memmove(r->cache.data + to * r->block_bytes, r->cache.data + from * r->block_bytes,
            r->block_bytes);
    return LATHE_OK;
}

static void cpu_describe_fusion(const runner *r, value_id *kernel_of) {
    for (value_id i = 0; i < r->plan->op_count; i++) kernel_of[i] = r->ops[i].kernel;
}

const backend cpu_backend = {
    .name = "cpu",
    .prepare = cpu_prepare,
    .free = cpu_free,
    .submit = cpu_submit,
    .wait = cpu_wait,
    .copy_block = cpu_copy_block,
    .describe_fusion = cpu_describe_fusion,
};
