/* Preparing the reference, and running its steps. */
#include "plan/reference/runner.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"
#include "plan/sampling.h"
#include "plan/totals.h"

/* ---- Steps ---- */

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    (void)error;
    const plan *p = r->plan;
    int32_t count = s->token_count;
    plan_pass pass = plan_pass_of(p, s->pass);
    for (value_id value = pass.first; value <= pass.logits; value++) {
        if (p->ops[value].kind == OP_SELECT) count = s->output_count;
        if (count == 0) break;
        reference_run_op(r, s, value, count);
        if (s->trace) s->trace(s->trace_context, value, rows_of(r, value), count);
    }
    r->step = s;
    return LATHE_OK;
}

static void copy_row(const runner *r, value_id value, int64_t row, float *out) {
    int32_t width = r->plan->ops[value].width;
    if (out) memcpy(out, rows_of(r, value) + row * width, (size_t)width * sizeof *out);
}

/* Masks may be written until now. */
static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    const plan *p = r->plan;
    const step *s = r->step;
    plan_pass pass = plan_pass_of(p, s->pass);
    int64_t vocabulary = p->ops[pass.logits].width;
    for (int32_t i = 0; i < s->output_count; i++) {
        const step_output *output = &s->outputs[i];
        copy_row(r, pass.hidden, i, output->hidden);
        copy_row(r, p->features, step_feature_row(p, s->outputs, i), output->features);
        sample_row(output, rows_of(r, pass.logits) + i * vocabulary, (int32_t)vocabulary,
                   r->scratch, &r->results[i]);
        results[i] = r->results[i];
    }
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    (void)error;
    memmove(block_at(r, kind, to), block_at(r, kind, from),
            (size_t)r->stores[kind].block_floats * sizeof(float));
    return LATHE_OK;
}

static void describe_fusion(const runner *r, value_id *kernel_of) {
    for (value_id value = 0; value < r->plan->op_count; value++) kernel_of[value] = value;
}

void reference_follow_routing(runner *r, const float *const *logits) { r->guiding_logits = logits; }

/* ---- Preparing ---- */

static bool supports(const op *o, lathe_error *reason) {
    (void)reason;
    switch (o->kind) {
    case OP_EMBED:
    case OP_ROWS:
    case OP_NORM:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_ATTENTION:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_EXPERTS:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_SCAN:
    case OP_DELTA_RULE: return true;
    }
    return false;
}

/* Returns how many slots it took. `busy_until` has room for one slot an op. */
static int32_t assign_slots(runner *r, value_id *busy_until) {
    int32_t slot_count = 0;
    for (value_id value = 0; value < r->plan->op_count; value++) {
        int32_t slot = 0;
        while (slot < slot_count && busy_until[slot] >= value) slot++;
        if (slot == slot_count) slot_count++;
        busy_until[slot] = r->plan->last_reads[value];
        r->slot_of[value] = slot;
    }
    return slot_count;
}

/* Sizes the slots. Returns the widest row of any op. */
static int64_t size_slots(runner *r, const runner_options *options) {
    const plan *p = r->plan;
    int64_t widest = 0;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        int64_t width = o->width;
        bool is_selected = plan_is_selected(p, (value_id)(o - p->ops));
        int64_t rows = is_selected ? options->max_outputs : options->max_tokens;
        op_weights weights = op_weights_of(o, 0);
        for (int32_t i = 0; i < weights.matrix_count; i++)
            width = max64(width, weights.matrices[i]->rows);
        r->slot_floats = max64(r->slot_floats, rows * width);
        widest = max64(widest, width);
    }
    return widest;
}

/* Gives each op that remembers something its part of a block or state. */
static void lay_out_blocks(runner *r, runner_info *info) {
    for (value_id value = 0; value < r->plan->op_count; value++) {
        const op *o = &r->plan->ops[value];
        op_cache cache = op_cache_of(o);
        store *kept = &r->stores[cache.kind];
        r->state_offsets[value] = kept->block_floats;
        if (cache.kv_heads && o->kind == OP_ATTENTION)
            r->cache_offsets[o->attention.cache_index] = kept->block_floats;
        kept->block_floats +=
            cache.state_floats + cache.index_values +
            (int64_t)KV_BLOCK_TOKENS * op_cache_copies(cache) * cache.kv_heads * cache.head_size;
    }
    info->block_bytes = (uint64_t)r->stores[CACHE_FULL].block_floats * sizeof(float);
    info->window_block_bytes = (uint64_t)r->stores[CACHE_WINDOW].block_floats * sizeof(float);
    info->state_bytes = (uint64_t)r->stores[CACHE_STATE].block_floats * sizeof(float);
}

static float *take(float **next, int64_t floats) {
    *next += floats;
    return *next - floats;
}

static bool reserve_floats(runner *r, int32_t slot_count, const runner_options *options,
                           runner_info *info) {
    enum { INNER_SLOTS = 4 };
    int64_t widest = size_slots(r, options);
    int64_t scratch_floats = max64(2 * widest, options->context);
    lay_out_blocks(r, info);
    uint64_t available = memory_available();
    uint64_t promised =
        options->window_blocks * info->window_block_bytes + options->states * info->state_bytes;
    /* Most slots are barely touched, but the widest op fills at least one. */
    if (promised + r->slot_floats * sizeof(float) > available) return false;
    info->blocks =
        min64(options->blocks, (int64_t)((available - promised) / (info->block_bytes + 1)));
    int64_t floats =
        (slot_count + INNER_SLOTS) * r->slot_floats + scratch_floats + widest + options->context;
    r->region_bytes = (size_t)floats * sizeof(float) + promised + info->blocks * info->block_bytes;
    float *next = region_reserve(r->region_bytes, false);
    if (!next) return false;
    r->slots = take(&next, slot_count * r->slot_floats);
    r->gates = take(&next, r->slot_floats);
    r->ups = take(&next, r->slot_floats);
    r->expert_inputs = take(&next, r->slot_floats);
    r->expert_outputs = take(&next, r->slot_floats);
    r->scratch = take(&next, scratch_floats);
    r->chosen_groups = (int32_t *)take(&next, options->context);
    r->gathered = (uint8_t *)take(&next, widest);
    int64_t counts[CACHE_KIND_COUNT] = {info->blocks, options->window_blocks, options->states};
    for (cache_kind kind = 0; kind < CACHE_KIND_COUNT; kind++)
        r->stores[kind].blocks = take(&next, counts[kind] * r->stores[kind].block_floats);
    return true;
}

static void free_runner(runner *r) {
    if (!r) return;
    region_free(r->slots, r->region_bytes);
    free(r->slot_of);
    free(r->cache_offsets);
    free(r->state_offsets);
    free(r->routes);
    free(r->results);
    free(r);
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    *out = NULL;
    TRY(backend_check_ops(&reference_backend, p, NULL, error));
    plan_totals totals = plan_totals_of(p);
    *info = (runner_info){.device = "reference",
                          .threads = 1,
                          .keeps_states = true,
                          .weight_bytes = totals.all.bytes,
                          .weight_bytes_per_step = totals.multiplied.bytes};
    runner *r = calloc(1, sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    r->plan = p;
    r->slot_of = calloc((size_t)p->op_count, sizeof *r->slot_of);
    r->cache_offsets = calloc((size_t)p->cache_count + 1, sizeof *r->cache_offsets);
    r->state_offsets = calloc((size_t)p->op_count, sizeof *r->state_offsets);
    r->routes = calloc((size_t)max64(options->max_tokens, options->max_outputs), sizeof *r->routes);
    r->results = calloc((size_t)options->max_outputs + 1, sizeof *r->results);
    value_id *busy_until = calloc((size_t)p->op_count, sizeof *busy_until);
    bool ready = r->slot_of && r->cache_offsets && r->state_offsets && r->routes && r->results &&
                 busy_until && reserve_floats(r, assign_slots(r, busy_until), options, info);
    free(busy_until);
    if (!ready) {
        free_runner(r);
        return FAIL_MEMORY(error);
    }
    *out = r;
    return LATHE_OK;
}

const backend reference_backend = {
    .name = "reference",
    .supports = supports,
    .runs_adapters = true,
    .prepare = prepare,
    .free = free_runner,
    .submit = submit,
    .wait = wait_for_step,
    .copy_block = copy_block,
    .describe_fusion = describe_fusion,
};
