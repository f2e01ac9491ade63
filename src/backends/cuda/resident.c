#include "backends/cuda/resident.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"

static_assert((int)CUDA_BLOCK_TOKENS == KV_BLOCK_TOKENS, "a slab is one block");
static_assert((int)CUDA_TOP_LOGPROBS == MAX_TOP_LOGPROBS, "results have the same room");

enum {
    /* Left free for graphs, for kernels that the driver loads late, and for the desktop. */
    RESERVE_BYTES = 256 << 20,
    SPLIT_BLOCKS_EACH = 4, /* multiprocessor */
};

/* ---- Working memory ---- */

/* The largest of any layer. */
typedef struct widths {
    int64_t projected[PROJECTIONS], query_lines, ffn, group;
} widths;

static widths measure_layers(const fused_plan *fused) {
    widths w = {{1, 1, 1}, 1, 1, 1};
    for (const layer_ops *l = fused->layers; l < fused->layers + fused->layer_count; l++) {
        const attention_op *a = &l->attention->attention;
        for (int i = 0; i < PROJECTIONS; i++)
            w.projected[i] = max64(w.projected[i], l->projections[i]->width);
        w.query_lines = max64(w.query_lines, a->heads * round_up(a->head_size, CUDA_FRAGMENT));
        w.ffn = max64(w.ffn, l->ffn->gated_ffn.up.rows);
        w.group = max64(w.group, a->heads / a->kv_heads);
    }
    return w;
}

/* Like the weights, only counted until they have their region. */
static void *take(resident_plan *r, int64_t count, size_t size) {
    size_t bytes = max64(count, 1) * size;
    if (!r->weights.region) {
        r->working_bytes += bytes;
        return NULL;
    }
    assert(r->buffer_count < MAX_WORKING_BUFFERS);
    return r->buffers[r->buffer_count++] = cuda_allocate(&r->device, bytes);
}

static void take_staging(resident_plan *r, int64_t rows, int64_t widest) {
    cuda_staged *staged = &r->work.staged;
    int64_t chunks = divide_up(widest, CUDA_CHUNK);
    staged->codes = take(r, CUDA_DOT_TOKENS * chunks, CUDA_CHUNK);
    staged->code_scales = take(r, CUDA_DOT_TOKENS * chunks, 4 * sizeof(float));
    staged->floats = take(r, CUDA_DOT_TOKENS * chunks, CUDA_CHUNK * sizeof(float));
    staged->halves = take(r, rows * chunks, CUDA_CHUNK * sizeof(uint16_t));
    staged->half_scales = take(r, rows, sizeof(float));
    cuda_split_space *split = &r->work.split;
    split->blocks = SPLIT_BLOCKS_EACH * r->device.multiprocessors;
    split->partials = take(r, split->blocks, CUDA_SPLIT_FLOATS * sizeof(float));
    split->arrivals = take(r, split->blocks, sizeof(uint32_t));
    if (split->arrivals) cuda_clear(&r->device, split->arrivals, split->blocks * sizeof(uint32_t));
}

static void take_working_memory(resident_plan *r, const runner_options *options) {
    working_memory *work = &r->work;
    widths w = measure_layers(&r->fused);
    int64_t tokens = options->max_tokens, outputs = options->max_outputs;
    int32_t width = r->fused.embed->width, vocabulary = r->fused.head->width;
    work->residual = take(r, tokens * width, sizeof(float));
    for (int i = 0; i < PROJECTIONS; i++)
        work->projected[i] = take(r, tokens * w.projected[i], sizeof(float));
    work->query_lines =
        take(r, tokens * w.query_lines + CUDA_FRAGMENT * CUDA_MAX_HEAD_SIZE, sizeof(uint16_t));
    work->attended = take(r, tokens * w.projected[QUERY], sizeof(float));
    work->gates = take(r, tokens * w.ffn, sizeof(float));
    work->ups = take(r, tokens * w.ffn, sizeof(float));
    work->hidden = take(r, outputs * round_up(width, CUDA_CHUNK), sizeof(float));
    work->logits = take(r, outputs * vocabulary, sizeof(float));
    work->results = take(r, outputs, sizeof(cuda_result));
    if (work->results) cuda_clear(&r->device, work->results, outputs * sizeof(cuda_result));
    take_staging(r, max64(tokens, outputs), max64(width, max64(w.ffn, w.projected[QUERY])));
    r->packet.vocabulary = vocabulary;
    r->packet.tile_rows = (int32_t)(CUDA_QUERY_LINES / w.group);
    r->packet.capacity = packet_capacity(options, vocabulary);
    r->packet.device = take(r, 1, r->packet.capacity);
}

/* ---- Weights ---- */

static cuda_input normalised_residual(resident_plan *r, const op *norm) {
    return (cuda_input){.values = r->work.residual,
                        .gains = weight_store_vector(&r->weights, norm->norm.gains, norm->width),
                        .epsilon = norm->norm.epsilon,
                        .width = norm->width};
}

static void add_part(resident_plan *r, cuda_product *product, const weight *matrix,
                     const float *bias, float *out) {
    cuda_part *part = &product->parts[product->part_count++];
    part->matrix = weight_store_matrix(&r->weights, matrix);
    part->bias = weight_store_vector(&r->weights, bias, matrix->rows);
    part->out = out;
}

static cuda_heads place_heads(resident_plan *r, const layer_ops *ops, int which) {
    const op *norm = ops->head_norms[which], *rotary = ops->rotaries[which];
    int32_t size = ops->attention->attention.head_size;
    cuda_heads heads = {.values = r->work.projected[which]};
    if (norm) {
        heads.gains = weight_store_vector(&r->weights, norm->norm.gains, size);
        heads.epsilon = norm->norm.epsilon;
    }
    if (rotary) {
        heads.frequencies = weight_store_vector(&r->weights, rotary->rotary.frequencies, size / 2);
        heads.magnitude = rotary->rotary.magnitude;
        heads.adjacent_pairs = rotary->rotary.adjacent_pairs;
    }
    return heads;
}

static cuda_attention place_attention(resident_plan *r, const layer_ops *ops, kv_type type) {
    const attention_op *a = &ops->attention->attention;
    int32_t line_bytes = type == KV_Q8 ? a->head_size + (int32_t)sizeof(float) : 2 * a->head_size;
    return (cuda_attention){
        .queries = place_heads(r, ops, QUERY),
        .keys = place_heads(r, ops, KEY),
        .values = place_heads(r, ops, VALUE),
        .cache = {.slab_bytes = 2 * KV_BLOCK_TOKENS * line_bytes, .quantised = type == KV_Q8},
        .heads = a->heads,
        .kv_heads = a->kv_heads,
        .head_size = a->head_size,
        .scale = a->scale,
        .query_lines = r->work.query_lines,
        .out = r->work.attended,
    };
}

static resident_layer place_layer(resident_plan *r, const layer_ops *ops, kv_type type) {
    const working_memory *work = &r->work;
    const gated_ffn_op *ffn = &ops->ffn->gated_ffn;
    const linear_op *output = &ops->output->linear;
    resident_layer layer = {
        .project.input = normalised_residual(r, ops->norm),
        .attention = place_attention(r, ops, type),
        .output = {{.values = work->attended, .width = ops->attention->width}, .accumulate = true},
        .widen.input = normalised_residual(r, ops->ffn_norm),
        .narrow = {{.values = work->gates, .up = work->ups, .width = (int32_t)ffn->up.rows},
                   .accumulate = true},
    };
    for (int i = 0; i < PROJECTIONS; i++) {
        const linear_op *linear = &ops->projections[i]->linear;
        add_part(r, &layer.project, &linear->matrix, linear->bias, work->projected[i]);
    }
    add_part(r, &layer.output, &output->matrix, output->bias, work->residual);
    add_part(r, &layer.widen, &ffn->gate, NULL, work->gates);
    add_part(r, &layer.widen, &ffn->up, NULL, work->ups);
    add_part(r, &layer.narrow, &ffn->down, NULL, work->residual);
    return layer;
}

static void place_everything(resident_plan *r, const runner_options *options, runner_info *info) {
    take_working_memory(r, options);
    info->block_bytes = 0;
    for (int32_t i = 0; i < r->fused.layer_count; i++) {
        r->layers[i] = place_layer(r, &r->fused.layers[i], options->kv_type);
        info->block_bytes += resident_block_bytes(&r->layers[i]);
    }
    const linear_op *head = &r->fused.head->linear;
    r->head = (cuda_product){.input = normalised_residual(r, r->fused.norm)};
    add_part(r, &r->head, &head->matrix, head->bias, r->work.logits);
    info->weight_bytes_per_step = r->weights.used;

    const weight *table = &r->fused.embed->embed.table;
    bool tied = table->data == head->matrix.data && table->type == head->matrix.type &&
                table->rows == head->matrix.rows;
    r->embedding = (cuda_embedding){.table = tied ? r->head.parts[0].matrix
                                                  : weight_store_matrix(&r->weights, table),
                                    .last_results = r->work.results,
                                    .out = r->work.residual,
                                    .width = r->fused.embed->width};
    info->weight_bytes = r->weights.used;
}

/* ---- Loading ---- */

static lathe_status check_fit(resident_plan *r, const runner_info *info, lathe_error *error) {
    const weight *refused = r->weights.refused;
    if (refused)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "CUDA has no kernel for %s, the type of %s: use --device cpu",
                    block_info_of(refused->type)->name, refused->name);
    uint64_t available = cuda_free_bytes(&r->device);
    uint64_t other_bytes = r->working_bytes + RESERVE_BYTES + info->block_bytes;
    TRY(cuda_status(&r->device, error));
    if (info->weight_bytes + other_bytes <= available) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY,
                "%s has %.0f MB free, but the model needs %.0f MB for weights and %.0f MB to work "
                "in: free some, or use a smaller model or --device cpu",
                r->device.name, (double)available / 1e6, (double)info->weight_bytes / 1e6,
                (double)other_bytes / 1e6);
}

static void allocate_cache(resident_plan *r, int64_t wanted, runner_info *info) {
    int64_t spare = (int64_t)cuda_free_bytes(&r->device) - RESERVE_BYTES;
    /* One allocation cannot count on every free page. */
    int64_t affordable = spare / 20 * 19 / max64((int64_t)info->block_bytes, 1);
    info->blocks = max64(min64(wanted, affordable), 1);
    r->cache = cuda_allocate(&r->device, info->blocks * info->block_bytes);
    uint8_t *next = r->cache;
    for (int32_t i = 0; next && i < r->fused.layer_count; i++) {
        r->layers[i].attention.cache.slabs = next;
        next += info->blocks * resident_block_bytes(&r->layers[i]);
    }
}

lathe_status resident_load(resident_plan *r, const plan *p, const runner_options *options,
                           runner_info *info, lathe_error *error) {
    TRY(cuda_open(&r->device, error));
    TRY(fusion_match(p, &r->fused, error));
    r->layers = calloc((size_t)r->fused.layer_count + 1, sizeof *r->layers);
    if (!r->layers) return FAIL_MEMORY(error);
    *info = (runner_info){.threads = 1};
    snprintf(info->device, sizeof info->device, "cuda (%s)", r->device.name);

    r->weights.device = &r->device;
    place_everything(r, options, info);
    TRY(check_fit(r, info, error));
    TRY(weight_store_open(&r->weights, options->threads, error));
    place_everything(r, options, info);
    weight_store_close(&r->weights);
    r->packet.host = cuda_allocate_pinned(&r->device, r->packet.capacity);
    allocate_cache(r, options->blocks, info);
    return cuda_wait(&r->device, error);
}

void resident_free(resident_plan *r) {
    weight_store_close(&r->weights);
    for (int32_t i = 0; i < r->buffer_count; i++) cuda_release(r->buffers[i]);
    cuda_release(r->weights.region);
    cuda_release(r->cache);
    cuda_release_pinned(r->packet.host);
    cuda_close(&r->device);
    free(r->fused.layers);
    free(r->layers);
}
