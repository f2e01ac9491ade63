#include "backends/cuda/arguments.h"

#include <assert.h>

#include "backends/cuda/placement.h"
#include "base/common.h"
#include "base/error.h"

static_assert((int)CUDA_BLOCK_TOKENS == KV_BLOCK_TOKENS, "a slab is one block");
static_assert((int)CUDA_TOP_LOGPROBS == MAX_TOP_LOGPROBS, "results have the same room");
static_assert((int)CUDA_MAX_TAPS == MAX_CONVOLUTION_TAPS, "every convolution has a kernel");

enum { SPLIT_BLOCKS_EACH = 4 /* multiprocessor */ };

/* ---- Limits ---- */

/* Of the query heads that one block of the attention kernel takes. */
static int32_t query_lines(const attention_op *a) {
    return a->head_size > CUDA_NARROW_HEAD ? CUDA_QUERY_LINES / 2 : CUDA_QUERY_LINES;
}

static lathe_status check_attention(const op *o, lathe_error *error) {
    const attention_op *a = &o->attention;
    if (a->head_size % 8 == 0 && a->head_size <= CUDA_MAX_HEAD_SIZE &&
        a->heads / a->kv_heads <= query_lines(a))
        return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "attention in layer %d has heads of size %d, %d to a KV head; CUDA takes multiples "
                "of 8 up to %d, at most %d to a KV head: use --device cpu",
                o->layer, a->head_size, a->heads / a->kv_heads, CUDA_MAX_HEAD_SIZE, query_lines(a));
}

static lathe_status check_count(const op *o, const char *what, int32_t count, int32_t most,
                                lathe_error *error) {
    if (count <= most) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "layer %d has %d %s, and CUDA takes up to %d: use --device cpu", o->layer, count,
                what, most);
}

lathe_status arguments_check(const op *o, lathe_error *error) {
    switch (o->kind) {
    case OP_ATTENTION: return check_attention(o, error);
    case OP_EXPERTS: return check_count(o, "experts", o->experts.count, CUDA_MAX_EXPERTS, error);
    case OP_DELTA_RULE:
        return check_count(o, "columns in a recurrent key", o->delta_rule.key_size,
                           CUDA_MAX_KEY_SIZE, error);
    default: return LATHE_OK;
    }
}

/* ---- What all tasks use ---- */

static const op *op_of(const resident_plan *r, value_id value) {
    return &r->fused.plan->ops[value];
}

/* The op, if it is of this kind and its reader has to compute it. */
static const op *absorbed(const resident_plan *r, value_id value, op_kind kind) {
    const op *o = op_of(r, value);
    return r->fused.values[value].is_absorbed && o->kind == kind ? o : NULL;
}

static float *rows_of(const resident_plan *r, value_id value) {
    return working_value(&r->work, value);
}

static const float *vector(resident_plan *r, const float *values, int64_t length) {
    return weight_store_vector(&r->weights, values, length);
}

static cuda_activation activation_of(activation a) {
    static const cuda_gating kinds[] = {[ACTIVATION_SILU] = GATING_SILU,
                                        [ACTIVATION_GELU] = GATING_GELU,
                                        [ACTIVATION_SIGMOID] = GATING_SIGMOID,
                                        [ACTIVATION_CLAMPED] = GATING_CLAMPED};
    return (cuda_activation){kinds[a.kind], a.limit, a.slope};
}

/* ---- Products ---- */

/* For an input that has `each` rows for every row of the task. */
static void claim_staging(resident_plan *r, const task *t, int64_t each, int64_t width) {
    working_memory *work = &r->work;
    int64_t chunks = each * divide_up(width, CUDA_CHUNK), rows = working_rows(work, t);
    int64_t dot_chunks = CUDA_DOT_TOKENS * chunks;
    r->products.split = r->split;
    r->products.staged = (cuda_staged){
        working_scratch(work, SCRATCH_CODES, dot_chunks, CUDA_CHUNK),
        working_scratch(work, SCRATCH_CODE_SCALES, dot_chunks, 4 * sizeof(float)),
        working_scratch(work, SCRATCH_FLOATS, dot_chunks, CUDA_CHUNK * sizeof(float)),
        working_scratch(work, SCRATCH_HALVES, rows * chunks, CUDA_CHUNK * sizeof(uint16_t)),
        working_scratch(work, SCRATCH_FACTORS, rows * each, sizeof(float)),
    };
}

static void claim_panel(resident_plan *r, const task *t, const cuda_product *product) {
    if (!r->products.blas || t->is_selected) return;
    for (int32_t i = 0; i < product->part_count; i++)
        r->products.panel = working_scratch(
            &r->work, SCRATCH_PANEL, 1, cuda_panel_bytes(&r->device, &product->parts[i].matrix));
}

static cuda_input bind_input(resident_plan *r, const task *t) {
    value_id x = t->core->inputs[0];
    const op *norm = absorbed(r, x, OP_NORM);
    cuda_input input = {.values = rows_of(r, norm ? norm->inputs[0] : x),
                        .width = op_of(r, x)->width};
    if (norm) {
        input.gains = vector(r, norm->norm.gains, norm->width);
        input.epsilon = norm->norm.epsilon;
    }
    claim_staging(r, t, 1, input.width);
    return input;
}

/* NULL unless the task is a sum that has absorbed its product. */
static const float *addend_of(const resident_plan *r, const task *t) {
    const op *last = op_of(r, t->last);
    if (last->kind != OP_ADD) return NULL;
    return rows_of(r, last->inputs[!fusion_main_input(&r->fused, last)]);
}

static cuda_product bind_linears(resident_plan *r, const task *t) {
    cuda_product product = {.input = bind_input(r, t), .addend = addend_of(r, t)};
    for (value_id value = t->first; value <= t->last; value++) {
        const linear_op *linear = &(value == t->last ? t->core : op_of(r, value))->linear;
        cuda_part *part = &product.parts[product.part_count++];
        part->matrix = weight_store_matrix(&r->weights, &linear->matrix);
        part->bias = vector(r, linear->bias, linear->matrix.rows);
        part->out = rows_of(r, value);
    }
    claim_panel(r, t, &product);
    return product;
}

/* Of `count` feed-forwards, each row visits `each`. The caller says where `narrow` writes. */
static void bind_ffns(resident_plan *r, const task *t, const gated_ffn_op *ffns, int32_t count,
                      int64_t each, cuda_product *widen, cuda_product *narrow) {
    int64_t inner = ffns->up.rows, floats = working_rows(&r->work, t) * each * inner;
    float *gates = working_scratch(&r->work, SCRATCH_GATES, floats, sizeof(float));
    float *ups = working_scratch(&r->work, SCRATCH_UPS, floats, sizeof(float));
    *widen = (cuda_product){.input = bind_input(r, t), .part_count = 2};
    *narrow = (cuda_product){{gates, ups, activation_of(ffns->activation), .width = (int32_t)inner},
                             .part_count = 1};
    claim_staging(r, t, each, inner);

    uint64_t before = r->weights.used;
    widen->parts[0] = weight_store_ffns(&r->weights, ffns, count, FFN_GATE);
    widen->parts[1] = weight_store_ffns(&r->weights, ffns, count, FFN_UP);
    narrow->parts[0] = weight_store_ffns(&r->weights, ffns, count, FFN_DOWN);
    r->unread_bytes += (r->weights.used - before) / count * (count - each);
    widen->parts[0].out = gates;
    widen->parts[1].out = ups;
}

static void bind_feed_forward(resident_plan *r, const task *t, cuda_product products[2]) {
    bind_ffns(r, t, &t->core->gated_ffn, 1, 1, &products[0], &products[1]);
    products[1].parts[0].out = rows_of(r, t->last);
    products[1].addend = addend_of(r, t);
    claim_panel(r, t, &products[0]);
    claim_panel(r, t, &products[1]);
}

static cuda_experts bind_experts(resident_plan *r, const task *t) {
    working_memory *work = &r->work;
    const experts_op *settings = &t->core->experts;
    int32_t visits = working_rows(work, t) * settings->chosen;
    int32_t tiles = cuda_most_expert_tiles(visits, settings->count, CUDA_SMALLEST_TILE);
    cuda_experts experts = {
        .logits = rows_of(r, t->core->inputs[1]),
        .factors = vector(r, settings->factors, settings->count),
        .shares = working_scratch(work, SCRATCH_SHARES, visits, sizeof(float)),
        .visits = {.experts = working_scratch(work, SCRATCH_EXPERTS, visits, sizeof(int32_t)),
                   .order = working_scratch(work, SCRATCH_ORDER, visits, sizeof(int32_t)),
                   .tiles = working_scratch(work, SCRATCH_EXPERT_TILES, tiles,
                                            sizeof(cuda_expert_tile))},
        .expert_count = settings->count,
        .chosen = settings->chosen,
        .renormalise = settings->renormalise,
    };
    bind_ffns(r, t, settings->experts, settings->count, settings->chosen, &experts.widen,
              &experts.narrow);
    experts.narrow.parts[0].out =
        working_scratch(work, SCRATCH_INNER, (int64_t)visits * t->core->width, sizeof(float));
    return experts;
}

/* ---- Work on each row ---- */

static cuda_view slice_view(resident_plan *r, const op *o) {
    const float *rows = rows_of(r, o->inputs[0]);
    /* Uploading only copies, and these are as wide as floats. */
    const int32_t *order =
        (const int32_t *)vector(r, (const float *)o->slice.order, o->slice.count);
    return (cuda_view){rows ? rows + o->slice.first : NULL, op_of(r, o->inputs[0])->width,
                       o->slice.count, o->slice.period, order};
}

static cuda_view whole_view(const float *rows, int32_t width) {
    return (cuda_view){rows, width, width, width, NULL};
}

static cuda_view gate_view(resident_plan *r, value_id gate) {
    const op *o = op_of(r, gate);
    cuda_view view =
        absorbed(r, gate, OP_SLICE) ? slice_view(r, o) : whole_view(rows_of(r, gate), o->width);
    if (o->width == 1) view.period = 0; /* every column then reads the one */
    return view;
}

static void bind_stage(resident_plan *r, const op *o, cuda_rowwise *rowwise) {
    if (o->kind == OP_SCALE) {
        rowwise->scales = true;
        rowwise->factor = o->scale.factor;
        rowwise->cap = o->scale.cap;
    } else if (o->kind == OP_ADD) {
        rowwise->addend = rows_of(r, o->inputs[!fusion_main_input(&r->fused, o)]);
    } else if (o->kind == OP_GATE) {
        rowwise->gate = gate_view(r, o->inputs[0]);
        rowwise->activation = activation_of(o->gate.activation);
    } else if (o->kind == OP_NORM) {
        rowwise->gains = vector(r, o->norm.gains, o->norm.group);
        rowwise->group = o->norm.group;
        rowwise->epsilon = o->norm.epsilon;
    }
}

static void bind_rowwise(resident_plan *r, const task *t, task_arguments *arguments) {
    const op *o = op_of(r, t->last);
    cuda_rowwise *rowwise = &arguments->rowwise;
    *rowwise = (cuda_rowwise){.out = rows_of(r, t->last), .width = o->width};
    for (; o != t->core; o = op_of(r, o->inputs[fusion_main_input(&r->fused, o)]))
        bind_stage(r, o, rowwise);
    bind_stage(r, o, rowwise);
    if (o->kind == OP_EXPERTS) {
        arguments->experts = bind_experts(r, t);
        rowwise->source = whole_view(arguments->experts.narrow.parts[0].out, o->width);
        rowwise->shares = arguments->experts.shares;
        rowwise->mixed = o->experts.chosen;
    } else if (o->kind == OP_SLICE) {
        rowwise->source = slice_view(r, o);
    } else {
        value_id x = o->inputs[fusion_main_input(&r->fused, o)];
        rowwise->source = whole_view(rows_of(r, x), o->width);
    }
}

static cuda_turn bind_turn(resident_plan *r, const rotary_op *rotary) {
    int32_t pairs = (rotary->head_size - rotary->kept_columns) / 2;
    return (cuda_turn){vector(r, rotary->frequencies, pairs), pairs, rotary->magnitude,
                       rotary->adjacent_pairs};
}

static cuda_rotation bind_rotation(resident_plan *r, const task *t) {
    return (cuda_rotation){.values = rows_of(r, t->core->inputs[0]),
                           .out = rows_of(r, t->last),
                           .turn = bind_turn(r, &t->core->rotary),
                           .head_size = t->core->rotary.head_size,
                           .width = t->core->width};
}

/* ---- Ops that remember ---- */

static cuda_heads bind_heads(resident_plan *r, value_id x) {
    cuda_heads heads = {0};
    const op *rotary = absorbed(r, x, OP_ROTARY);
    if (rotary) {
        heads.turn = bind_turn(r, &rotary->rotary);
        x = rotary->inputs[0];
    }
    const op *norm = absorbed(r, x, OP_NORM);
    if (norm) {
        heads.gains = vector(r, norm->norm.gains, norm->norm.group);
        heads.epsilon = norm->norm.epsilon;
        x = norm->inputs[0];
    }
    heads.values = rows_of(r, x);
    return heads;
}

static void bind_attention(resident_plan *r, const task *t, const runner_options *options,
                           task_arguments *arguments) {
    const attention_op *a = &t->core->attention;
    kv_type type = options->kv_type;
    int32_t line_bytes = type == KV_Q8 ? a->head_size + (int32_t)sizeof(float) : 2 * a->head_size;
    int64_t lines = (int64_t)r->work.max_tokens * a->heads;
    cuda_attention *attention = &arguments->attention;
    *attention = (cuda_attention){
        .queries = bind_heads(r, t->core->inputs[0]),
        .cache = {.slab_bytes = 2 * KV_BLOCK_TOKENS * line_bytes, .quantised = type == KV_Q8},
        .heads = a->heads,
        .kv_heads = a->kv_heads,
        .head_size = a->head_size,
        .context = options->context,
        .window = a->window,
        .scale = a->scale,
        .query_lines = working_scratch(&r->work, SCRATCH_INNER, lines,
                                       round_up(a->head_size, CUDA_FRAGMENT) * sizeof(uint16_t)),
        .out = rows_of(r, t->last),
    };
    attention->sinks = vector(r, a->sinks, a->heads);
    int32_t *tile_rows = &r->packet.tile_rows[attention_cache_kind(a)];
    int32_t most_rows = query_lines(a) / (a->heads / a->kv_heads);
    if (*tile_rows == 0 || most_rows < *tile_rows) *tile_rows = most_rows;
    if (a->borrows_cache) return;
    attention->keys = bind_heads(r, t->core->inputs[1]);
    attention->values = bind_heads(r, t->core->inputs[2]);
    arguments->cache = (cache_part){.kind = attention_cache_kind(a),
                                    .bytes = (size_t)a->kv_heads * attention->cache.slab_bytes};
}

static void bind_convolution(resident_plan *r, const task *t, task_arguments *arguments) {
    const op *o = t->core;
    arguments->convolution = (cuda_convolution){
        .values = rows_of(r, o->inputs[0]),
        .filters = vector(r, o->convolution.filters, (int64_t)o->convolution.taps * o->width),
        .out = rows_of(r, t->last),
        .width = o->width,
        .taps = o->convolution.taps,
    };
    arguments->cache =
        (cache_part){.kind = CACHE_STATE, .bytes = op_state_floats(o) * sizeof(float)};
    r->packet.tile_rows[CACHE_STATE] = CUDA_RUN_TOKENS;
}

static void bind_delta_rule(resident_plan *r, const task *t, task_arguments *arguments) {
    const delta_rule_op *settings = &t->core->delta_rule;
    cuda_delta_rule *rule = &arguments->delta_rule;
    *rule = (cuda_delta_rule){
        .qkv = rows_of(r, t->core->inputs[0]),
        .a = rows_of(r, t->core->inputs[1]),
        .b = rows_of(r, t->core->inputs[2]),
        .out = rows_of(r, t->last),
        .key_heads = settings->key_heads,
        .value_heads = settings->value_heads,
        .key_size = settings->key_size,
        .value_size = settings->value_size,
        .tiled_heads = settings->tiled_heads,
    };
    rule->decay_rates = vector(r, settings->decay_rates, rule->value_heads);
    rule->step_biases = vector(r, settings->step_biases, rule->value_heads);
    static_assert(2 * CUDA_LONG_SEQUENCE <= CUDA_RUN_TOKENS, "long runs average that many tokens");
    int64_t summaries = (int64_t)r->work.max_tokens / CUDA_LONG_SEQUENCE * rule->value_heads;
    size_t summary_bytes = cuda_summary_bytes(rule->key_size);
    if (summary_bytes)
        rule->summaries = working_scratch(&r->work, SCRATCH_INNER, summaries, summary_bytes);
    int64_t floats = rule->value_heads * round_up(rule->value_size, CUDA_FRAGMENT) *
                     round_up(rule->key_size, CUDA_FRAGMENT);
    arguments->cache = (cache_part){.kind = CACHE_STATE, .bytes = floats * sizeof(float)};
    r->packet.tile_rows[CACHE_STATE] = CUDA_RUN_TOKENS;
}

static uint8_t *slabs_of(const resident_plan *r, int32_t cache_index) {
    const task *lender = r->fused.tasks;
    while (!lender->core || lender->core->kind != OP_ATTENTION ||
           lender->core->attention.cache_index != cache_index)
        lender++;
    return r->arguments[lender - r->fused.tasks].cache.memory;
}

void arguments_bind_caches(resident_plan *r) {
    for (int32_t i = 0; i < r->fused.task_count; i++) {
        const op *core = r->fused.tasks[i].core;
        task_arguments *arguments = &r->arguments[i];
        if (!core) continue;
        if (core->kind == OP_ATTENTION)
            arguments->attention.cache.slabs = slabs_of(r, core->attention.cache_index);
        if (core->kind == OP_CONVOLUTION)
            arguments->convolution.recurrence.states = (float *)arguments->cache.memory;
        if (core->kind == OP_DELTA_RULE)
            arguments->delta_rule.recurrence.states = (float *)arguments->cache.memory;
    }
}

/* ---- The whole plan ---- */

/* Once the products have theirs, since a table that is also the output head is stored once. */
static cuda_matrix bind_table(resident_plan *r, const weight *table) {
    value_id head = placement_tied_head(r->fused.plan, table);
    if (head >= 0 && !r->on_host[head]) {
        int32_t index = r->fused.values[head].task;
        int64_t part = max64(head - r->fused.tasks[index].first, 0);
        return r->arguments[index].products[0].parts[part].matrix;
    }
    uint64_t before = r->weights.used;
    cuda_matrix matrix = weight_store_matrix(&r->weights, table);
    r->unread_bytes += r->weights.used - before;
    return matrix;
}

static void bind_task(resident_plan *r, const task *t, const runner_options *options,
                      task_arguments *arguments) {
    switch (t->core->kind) {
    case OP_EMBED:
        arguments->embedding = (cuda_embedding){
            .last_results = r->results, .out = rows_of(r, t->last), .width = t->core->width};
        break;
    case OP_LINEAR: arguments->products[0] = bind_linears(r, t); break;
    case OP_GATED_FFN: bind_feed_forward(r, t, arguments->products); break;
    case OP_ROTARY: arguments->rotation = bind_rotation(r, t); break;
    case OP_ATTENTION: bind_attention(r, t, options, arguments); break;
    case OP_CONVOLUTION: bind_convolution(r, t, arguments); break;
    case OP_DELTA_RULE: bind_delta_rule(r, t, arguments); break;
    default: bind_rowwise(r, t, arguments);
    }
}

void arguments_bind(resident_plan *r, const runner_options *options) {
    working_memory *work = &r->work;
    const task *tasks = r->fused.tasks;
    r->weights.used = r->unread_bytes = 0;
    r->packet = packet_for(r->fused.plan, options);
    r->packet.device = working_scratch(work, SCRATCH_PACKET, 1, r->packet.capacity);
    r->results = working_scratch(work, SCRATCH_RESULTS, work->max_outputs, sizeof *r->results);
    r->stretches =
        working_scratch(work, SCRATCH_STRETCHES,
                        work->max_outputs * divide_up(r->packet.vocabulary, CUDA_STRETCH_TOKENS),
                        sizeof *r->stretches);
    int32_t blocks = SPLIT_BLOCKS_EACH * r->device.multiprocessors;
    r->split = (cuda_split_space){
        working_scratch(work, SCRATCH_PARTIALS, blocks, CUDA_SPLIT_FLOATS * sizeof(float)),
        working_scratch(work, SCRATCH_ARRIVALS, blocks, sizeof(uint32_t)), blocks};
    for (int32_t i = 0; i < r->fused.task_count; i++) {
        r->arguments[i].cache = (cache_part){0};
        if (tasks[i].core) bind_task(r, &tasks[i], options, &r->arguments[i]);
    }
    for (int32_t i = 0; i < r->fused.task_count; i++)
        if (tasks[i].core && tasks[i].core->kind == OP_EMBED)
            r->arguments[i].embedding.table = bind_table(r, &tasks[i].core->embed.table);
}
