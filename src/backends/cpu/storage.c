/* A runner's memory: repacked weights, caches, and the activations of a step. */
#include <stdlib.h>

#include "backends/cpu/ngrams.h"
#include "backends/cpu/reading.h"
#include "backends/cpu/runner.h"
#include "backends/cpu/span_attention.h"
#include "backends/cpu/sparse_attention.h"
#include "base/error.h"
#include "base/memory.h"

/* After the weights, so that pointers for prefetching stay inside the region. */
enum { WEIGHT_PADDING = 1 << 16 };

static lathe_status reserve(region *out, size_t bytes, bool huge, const char *purpose,
                            lathe_error *error) {
    *out = (region){region_reserve(bytes, huge), bytes};
    if (out->data) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY, "out of memory: cannot reserve %zu MB for %s",
                bytes >> 20, purpose);
}

static bool can_take(const runner_options *options, uint64_t available, uint64_t bytes) {
    return bytes <= available && memory_take(options->host_memory, (int64_t)bytes);
}

static size_t aligned(size_t bytes) { return (size_t)round_up((int64_t)bytes, 64); }
static size_t matrix_bytes(const packed_matrix *m) { return aligned(m->panels * m->panel_bytes); }

static size_t op_weight_bytes(const prepared_op *prepared) {
    size_t total = 0;
    if (prepared->is_sharing) return 0;
    for (int m = 0; m < prepared->matrix_count; m++) total += matrix_bytes(&prepared->matrices[m]);
    return total;
}

/* Counts the weights, and returns the first op whose experts must stay in their file. If any must,
 * half the spare memory is left to the system, which keeps the busiest of them in its file cache.
 */
static value_id count_weights(const runner *r, uint64_t available, runner_info *info) {
    uint64_t resident = 0;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        const op *o = &r->plan->ops[i];
        size_t bytes = op_weight_bytes(&r->ops[i]);
        info->weight_bytes += bytes;
        if (i <= r->plan->logits)
            info->weight_bytes_per_step +=
                o->kind == OP_EXPERTS ? bytes / o->experts.count * o->experts.chosen : bytes;
        if (o->kind != OP_EXPERTS) resident += bytes;
    }
    value_id first_mapped = r->plan->op_count;
    if (info->weight_bytes <= available - available / 16) return first_mapped;
    uint64_t room = available > resident ? (available - resident) / 2 : 0, experts = 0;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        if (r->plan->ops[i].kind != OP_EXPERTS) continue;
        experts += op_weight_bytes(&r->ops[i]);
        if (experts <= room) continue;
        first_mapped = (value_id)min64(first_mapped, i);
        info->mapped_bytes += op_weight_bytes(&r->ops[i]);
    }
    return first_mapped;
}

static lathe_status repack_weights(runner *r, const runner_options *options, runner_info *info,
                                   lathe_error *error) {
    uint64_t available = options->weight_memory ? options->weight_memory
                                                : memory_room(options->host_memory, MEMORY_FIXED);
    value_id first_mapped = count_weights(r, available, info);
    size_t total = info->weight_bytes - info->mapped_bytes;
    /* The system would grant the region, and then kill the process part-way through filling it. */
    if (!can_take(options, available, total))
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "the weights need %zu MB of memory and %zu MB is available: close other "
                    "programs, or use a smaller model or quantisation",
                    total >> 20, (size_t)(available >> 20));
    if (options->only_counts) return LATHE_OK;
    TRY(reserve(&r->weights, total + WEIGHT_PADDING, true, "the weights", error));
    uint8_t *next = r->weights.data;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        prepared_op *prepared = &r->ops[i];
        if (!prepared->matrix_count) continue;
        if (prepared->is_sharing) {
            prepared->matrices->data = r->ops[plan_weight_owner(r->plan, i)].matrices->data;
            continue;
        }
        if (r->plan->ops[i].kind == OP_EXPERTS && i >= first_mapped) continue;
        for (int m = 0; m < prepared->matrix_count; m++) {
            prepared->matrices[m].data = next;
            next += matrix_bytes(&prepared->matrices[m]);
        }
        matrix_repack(&r->workspace, prepared->matrices, prepared->matrix_count);
    }
    reading_choose(r);
    return LATHE_OK;
}

static void place_layer_caches(runner *r) {
    size_t offsets[CACHE_KIND_COUNT] = {0};
    const op *ops = r->plan->ops;
    for (value_id i = 0; i < r->plan->op_count; i++) {
        if (r->ops[i].is_foreign) continue;
        layer_cache *cache = &r->ops[i].cache;
        if (ops[i].kind == OP_ATTENTION && ops[i].attention.borrows_cache)
            *cache = r->ops[plan_cache_writer(r->plan, &ops[i].attention)].cache;
        op_cache kept = op_cache_of(&ops[i]);
        if (!kept.kv_heads) continue;
        cache->data = r->caches[kept.kind].data + offsets[kept.kind];
        cache->block_bytes = r->block_bytes[kept.kind];
        offsets[kept.kind] += cache->head_bytes * kept.kv_heads;
    }
}

/* Blocks are the outermost index, so memory is committed as blocks come into use. */
static lathe_status reserve_caches(runner *r, const runner_options *options, runner_info *info,
                                   lathe_error *error) {
    size_t *bytes = r->block_bytes;
    info->block_bytes = bytes[CACHE_FULL] = aligned(bytes[CACHE_FULL] + !bytes[CACHE_FULL]);
    info->window_block_bytes = bytes[CACHE_WINDOW] = aligned(bytes[CACHE_WINDOW]);
    info->state_bytes = bytes[CACHE_STATE];
    uint64_t windows = options->window_blocks * bytes[CACHE_WINDOW];
    uint64_t states = options->states * bytes[CACHE_STATE];
    uint64_t available = memory_room(options->host_memory, MEMORY_FIXED);
    if (!can_take(options, available, windows + states))
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "sliding windows and recurrent states need %zu MB of memory and %zu MB is "
                    "available: allow fewer requests at once, or fewer checkpoints",
                    (size_t)((windows + states) >> 20), (size_t)(available >> 20));
    runner_info_grow(info, options, bytes[CACHE_FULL]);
    uint64_t room =
        !options->host_memory
            ? available - windows - states
            : memory_room(options->host_memory, info->cache_step ? MEMORY_SHARED : MEMORY_FIXED);
    int64_t affordable = (int64_t)(room / bytes[CACHE_FULL]);
    /* A GPU asks for all that it could hold itself, but the rest of the machine needs some. */
    if (options->own_ops)
        affordable = min64(affordable, max64(affordable / 4 * 3, options->needed_blocks));
    info->blocks = min64(options->blocks, max64(1, affordable));
    if (!info->cache_step && !can_take(options, room, info->blocks * bytes[CACHE_FULL]))
        return FAIL(error, LATHE_ERROR_MEMORY, "the weights leave no memory for the KV cache");
    TRY(reserve(&r->caches[CACHE_FULL], info->blocks * bytes[CACHE_FULL], true, "the KV cache",
                error));
    TRY(reserve(&r->caches[CACHE_WINDOW], windows, true, "sliding windows", error));
    TRY(reserve(&r->caches[CACHE_STATE], states, true, "recurrent states", error));
    place_layer_caches(r);
    return LATHE_OK;
}

/* A selected value's place has fewer rows, or is taken to. */
static bool can_replace(const runner *r, value_id value, value_id holder) {
    const plan *p = r->plan;
    return p->ops[holder].width == p->ops[value].width &&
           p->last_reads[holder] < r->ops[value].kernel &&
           (plan_is_selected(p, value) || !plan_is_selected(p, holder));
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
        while (place < places && !can_replace(r, i, holders[place])) place++;
        if (place < places) {
            r->ops[i].offset = r->ops[holders[place]].offset;
        } else {
            r->ops[i].offset = total;
            total +=
                aligned(sizeof(float) * width * (plan_is_selected(r->plan, i) ? outputs : rows));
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

    size_t inner = 0, turns = 0, repacking = 0;
    grow(&w->scratch_bytes, product_scratch_bytes(rows));
    grow(&w->scratch_bytes, attention_scratch_bytes());
    grow(&w->scratch_bytes, 2 * sizeof(float) * p->ops[p->logits].width); /* for sampling */
    for (value_id i = 0; i < p->op_count; i++) {
        const op *o = &p->ops[i];
        const prepared_op *prepared = &r->ops[i];
        if (prepared->is_foreign) continue;
        if (!plan_is_selected(p, i)) grow(&inner, sizeof(float) * rows * o->width);
        switch (o->kind) {
        case OP_GATED_FFN: grow(&inner, sizeof(float) * rows * o->gated_ffn.up.rows); break;
        case OP_ROTARY: grow(&turns, sizeof(float) * rows * o->rotary.head_size); break;
        case OP_ATTENTION:
            if (o->attention.indexer) {
                grow(&w->scratch_bytes, sparse_attention_scratch_bytes());
                grow(&w->shared_bytes,
                     sparse_attention_shared_bytes(&o->attention, options->context));
                break;
            }
            grow(&w->shared_bytes,
                 attention_shared_bytes(&o->attention, &prepared->cache, w->threads, options));
            break;
        case OP_SPAN_ATTENTION:
            grow(&w->scratch_bytes,
                 span_attention_scratch_bytes(&o->span_attention, w->kernels, rows));
            break;
        case OP_NGRAMS:
            grow(&w->scratch_bytes, weight_row_bytes(o->ngrams.shards));
            grow(&w->shared_bytes, ngrams_shared_bytes(&o->ngrams, rows));
            break;
        case OP_DELTA_RULE:
            grow(&w->shared_bytes, delta_rule_shared_bytes(&o->delta_rule, rows));
            break;
        case OP_HEAD_LINEAR:
            grow(&w->scratch_bytes, head_linear_scratch_bytes(prepared->matrices));
            break;
        case OP_LATENT_ATTENTION:
            grow(&w->scratch_bytes, latent_scratch_bytes());
            grow(&w->shared_bytes, latent_shared_bytes(&o->latent, w->threads, options));
            break;
        case OP_EXPERTS: {
            experts_call call = {.op = &o->experts, .matrices = prepared->matrices, .tokens = rows};
            grow(&inner, sizeof(float) * rows * o->experts.chosen * o->experts.experts->up.rows);
            grow(&w->scratch_bytes, experts_scratch_bytes(&call));
            grow(&w->shared_bytes, experts_shared_bytes(&call));
            break;
        }
        case OP_EMBED:
        case OP_ROWS:
        case OP_NORM:
        case OP_LINEAR:
        case OP_ADD:
        case OP_SELECT:
        case OP_SCALE:
        case OP_GATE:
        case OP_SLICE:
        case OP_CONCAT:
        case OP_LAYER_NORM:
        case OP_POSITIONS:
        case OP_POOL:
        case OP_SCAN:
        case OP_STREAMS:
        case OP_CONVOLUTION: break;
        }
        for (int m = 0; m < prepared->matrix_count; m++) {
            const packed_matrix *matrix = &prepared->matrices[m];
            grow(&w->shared_bytes, strips_bytes(rows, matrix->source->columns, EVERY_FORM));
            grow(&repacking, matrix_scratch_bytes(matrix));
        }
    }
    w->scratch_bytes += repacking;
    size_t scratch = w->threads * w->scratch_bytes;
    size_t places = aligned(rows * sizeof *r->places), tokens = aligned(rows * sizeof *r->tokens);
    size_t shrunk = MAX_JOINED_PRODUCTS * low_rank_strips(rows) * sizeof *r->shrunk;
    size_t adapted = aligned(rows * sizeof *r->adapted);
    size_t results = options->max_outputs * sizeof *r->results;
    size_t total = scratch + w->shared_bytes + values + inner + turns + places + tokens + shrunk +
                   adapted + results;
    /* The system would grant the region, and then kill the process during a long prompt. */
    uint64_t available = memory_room(options->host_memory, MEMORY_FIXED);
    if (!can_take(options, available, total))
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "a step of %d tokens needs %zu MB of memory and %zu MB is available: close "
                    "other programs, or use a model with narrower layers",
                    rows, total >> 20, (size_t)(available >> 20));
    TRY(reserve(&r->activations, total, true, "activations", error));
    uint8_t *next = r->activations.data;
    r->places = take(&next, places);
    r->tokens = take(&next, tokens);
    r->shrunk = take(&next, shrunk);
    r->adapted = take(&next, adapted);
    r->turns = take(&next, turns);
    w->scratch = take(&next, scratch);
    w->shared = take(&next, w->shared_bytes);
    r->inner = take(&next, inner);
    r->values = take(&next, values);
    r->results = take(&next, results);
    return LATHE_OK;
}

lathe_status cpu_build_storage(runner *r, const runner_options *options, runner_info *info,
                               lathe_error *error) {
    TRY(reserve_activations(r, options, error));
    TRY(repack_weights(r, options, info, error));
    return reserve_caches(r, options, info, error);
}
