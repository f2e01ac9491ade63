#include "backends/cuda/arguments.h"

#include <assert.h>
#include <math.h>

#include "backends/cuda/load/placement.h"
#include "base/common.h"
#include "base/error.h"
#include "plan/routing.h"

static_assert((int)CUDA_BLOCK_TOKENS == KV_BLOCK_TOKENS, "a slab is one block");
static_assert((int)CUDA_TOP_LOGPROBS == MAX_TOP_LOGPROBS, "results have the same room");
static_assert((int)CUDA_MAX_TAPS == MAX_CONVOLUTION_TAPS, "every convolution has a kernel");

enum { SPLIT_BLOCKS_EACH = 4, SPLIT_COUNTERS_EACH = 8 }; /* multiprocessor */

/* ---- Limits ---- */

/* Of the query heads that one block of the attention kernel takes. */
static int32_t query_lines(const attention_op *a) {
    return a->head_size > CUDA_NARROW_HEAD ? CUDA_QUERY_LINES / 2 : CUDA_QUERY_LINES;
}

static bool takes_attention(const attention_op *a, lathe_error *reason) {
    if (a->indexer && a->indexer->head_size % 8 != 0) {
        error_set(reason, LATHE_ERROR_UNSUPPORTED,
                  "its indexer has heads of size %d, and CUDA takes multiples of 8",
                  a->indexer->head_size);
        return false;
    }
    if (a->head_size % 8 == 0 && a->head_size <= CUDA_MAX_HEAD_SIZE &&
        a->heads / a->kv_heads <= query_lines(a))
        return true;
    error_set(reason, LATHE_ERROR_UNSUPPORTED,
              "it has heads of size %d, %d to a KV head, and CUDA takes multiples of 8 up to %d, "
              "at most %d to a KV head",
              a->head_size, a->heads / a->kv_heads, CUDA_MAX_HEAD_SIZE, query_lines(a));
    return false;
}

static bool takes_count(const char *what, int32_t count, int32_t most, lathe_error *reason) {
    if (count <= most) return true;
    error_set(reason, LATHE_ERROR_UNSUPPORTED, "it has %d %s, and CUDA takes up to %d", count, what,
              most);
    return false;
}

static bool takes_experts(const experts_op *experts, lathe_error *reason) {
    if (route_follows_logits(experts) || experts->renormalise)
        return takes_count("experts", experts->count, CUDA_MAX_EXPERTS, reason) &&
               takes_count("experts for a token", experts->chosen, CUDA_MAX_CHOSEN, reason);
    error_set(reason, LATHE_ERROR_UNSUPPORTED,
              "its router has sigmoid scores or groups, and its shares are not renormalised");
    return false;
}

/* cuda_activation cannot state relu squared, and gives half of a plain product. */
static bool takes_activation(activation_kind kind, activation_kind made_up_for,
                             lathe_error *reason) {
    if (kind == made_up_for || (kind != ACTIVATION_IDENTITY && kind != ACTIVATION_RELU_SQUARED &&
                                kind != ACTIVATION_GELU_ERF))
        return true;
    error_set(reason, LATHE_ERROR_UNSUPPORTED, "CUDA has no kernel for its activation");
    return false;
}

static bool takes_ffn(const gated_ffn_op *ffn, lathe_error *reason) {
    return takes_activation(ffn->activation.kind,
                            ffn_has_gate(ffn) ? ACTIVATION_SILU : ACTIVATION_RELU_SQUARED, reason);
}

static bool takes_eights(const char *what, int32_t count, int32_t most, lathe_error *reason) {
    if (count % 8 == 0 && count <= most) return true;
    error_set(reason, LATHE_ERROR_UNSUPPORTED,
              "it has %d columns in %s, and CUDA takes multiples of 8 up to %d", count, what, most);
    return false;
}

bool arguments_support(const op *o, lathe_error *reason) {
    switch (o->kind) {
    case OP_ATTENTION: return takes_attention(&o->attention, reason);
    case OP_EXPERTS:
        return takes_ffn(o->experts.experts, reason) && takes_experts(&o->experts, reason);
    case OP_DELTA_RULE:
        return takes_count("columns in a recurrent key", o->delta_rule.key_size, CUDA_MAX_KEY_SIZE,
                           reason);
    case OP_HEAD_LINEAR:
        return takes_eights("a head", (int32_t)o->head_linear.matrices->columns, CUDA_MAX_HEAD_SIZE,
                            reason);
    case OP_LATENT_ATTENTION:
        return takes_eights("a latent", o->latent.latent_size, CUDA_MAX_LATENT_SIZE, reason) &&
               takes_eights("a rotary key", o->latent.rotary_size, CUDA_MAX_ROTARY_SIZE, reason);
    case OP_SCAN:
        return takes_count("numbers in a column's state", o->scan.state_size, CUDA_MAX_KEY_SIZE,
                           reason);
    case OP_GATED_FFN: return takes_ffn(&o->gated_ffn, reason);
    case OP_GATE: return takes_activation(o->gate.activation.kind, ACTIVATION_IDENTITY, reason);
    case OP_EMBED:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_NORM:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_SLICE:
    case OP_STREAMS: return true;
    case OP_CONVOLUTION: return takes_count("rows between two taps", o->convolution.gap, 0, reason);
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL: error_set(reason, LATHE_ERROR_UNSUPPORTED, "CUDA has no kernel for it"); break;
    case OP_NGRAMS:
        error_set(reason, LATHE_ERROR_UNSUPPORTED, "its table stays in the file");
        break;
    }
    return false;
}

/* ---- What all tasks use ---- */

static const op *op_of(const resident_plan *r, value_id value) { return &r->plan->ops[value]; }

/* The op, if it is of this kind and its reader has to compute it. */
static const op *absorbed(const resident_plan *r, value_id value, op_kind kind) {
    const op *o = op_of(r, value);
    return r->cut->fused.values[value].is_absorbed && o->kind == kind ? o : NULL;
}

/* The store knows a matrix by its address, so a draft head names the model's through this op. */
static const op *owner_of(const resident_plan *r, const op *o) {
    const op *owner = op_of(r, plan_weight_owner(r->plan, (value_id)(o - r->plan->ops)));
    return o->kind == OP_LINEAR && owner->linear.bias != o->linear.bias ? o : owner;
}

static const float *vector(resident_plan *r, const float *values, int64_t length) {
    return weight_store_vector(&r->weights, values, length);
}

static cuda_activation activation_of(activation a) {
    const float steepness = (float)-M_LOG2E;
    /* (1 + tanh(u)) / 2 is sigmoid(2 u). */
    const float gelu = steepness * 2 * sqrtf((float)M_2_PI);
    switch (a.kind) {
    case ACTIVATION_GELU: return (cuda_activation){INFINITY, 0, gelu, gelu * 0.044715F, false};
    case ACTIVATION_CLAMPED: return (cuda_activation){a.limit, 1, steepness * a.slope, 0, false};
    case ACTIVATION_IDENTITY: return (cuda_activation){INFINITY, 0, 0, 0, false}; /* halved */
    case ACTIVATION_RELU_SQUARED:
    case ACTIVATION_GELU_ERF:
    case ACTIVATION_SILU:
    case ACTIVATION_SIGMOID: break;
    }
    return (cuda_activation){INFINITY, 0, steepness, 0, a.kind == ACTIVATION_SIGMOID};
}

/* ---- Products ---- */

static void bind_operands(resident_plan *r, value_id value) {
    const value_facts *values = r->cut->fused.values;
    int32_t place = 0;
    for (value_id x = values[value].first_operand; x >= 0; x = values[x].next_operand) {
        const norm_op *norm = x == value ? &(norm_op){0} : &op_of(r, x)->norm;
        cuda_operand *operand = &r->cut->operands[x];
        *operand = working_operand(&r->work, &r->cut->fused, value, place++);
        operand->gains = vector(r, norm->gains, operand->width);
        operand->largest_gain = largest_magnitude(norm->gains, operand->width);
        operand->epsilon = norm->epsilon;
    }
}

/* -1 unless the op is a sum. */
static value_id addend_of(const resident_plan *r, const op *o) {
    return o->kind == OP_ADD ? o->inputs[!fusion_main_input(&r->cut->fused, o)] : -1;
}

static cuda_product bind_ffn_product(resident_plan *r, const gated_ffn_op *ffns, int32_t count,
                                     ffn_role side_0, ffn_role side_1) {
    stored_part stored = weight_store_ffns(&r->weights, ffns, count, side_0, side_1);
    return (cuda_product){.parts = {stored.part},
                          .part_count = 1,
                          .load = conveyor_end_load(&r->conveyor),
                          .reach = stored.reach[1],
                          .gate_reach = stored.reach[0]};
}

static cuda_product bind_linears(resident_plan *r, const task *t) {
    cuda_product product = {0};
    for (value_id value = t->first; value <= t->last; value++) {
        const linear_op *linear =
            &owner_of(r, value == t->last ? t->core : op_of(r, value))->linear;
        stored_part stored = weight_store_matrix(&r->weights, &linear->matrix, linear->bias);
        stored.part.out = resident_rows(r, value);
        product.parts[product.part_count++] = stored.part;
        product.reach = stored.reach[0];
    }
    product.load = conveyor_end_load(&r->conveyor);
    return product;
}

static feed_forward bind_ungated_ffns(resident_plan *r, const gated_ffn_op *ffns, int32_t count,
                                      int64_t rows, int64_t slots) {
    int32_t inner = (int32_t)ffns->up.rows;
    feed_forward f = {.gate = bind_ffn_product(r, ffns, count, FFN_UP, FFN_UP)};
    f.inner.values = f.gate.parts[0].out =
        working_scratch(&r->work, SCRATCH_GATES, rows * inner, sizeof(float));
    f.inner.activation = activation_of(ffns->activation);
    f.inner.is_relu_squared = ffns->activation.kind == ACTIVATION_RELU_SQUARED;
    f.widen.output = working_scratch_operand(&r->work, SCRATCH_ACTIVATED, slots, inner);
    f.narrow = bind_ffn_product(r, ffns, count, FFN_DOWN, FFN_DOWN);
    return f;
}

/* Of `count` feed-forwards. The inner values have that many rows as floats, and `slots` as an
 * operand. The caller says where `narrow` writes. */
static feed_forward bind_ffns(resident_plan *r, const gated_ffn_op *ffns, int32_t count,
                              int64_t rows, int64_t slots) {
    int32_t inner = (int32_t)ffns->up.rows;
    bool is_apart = ffns->gate.type != ffns->up.type;
    feed_forward f = {0};
    if (!ffn_has_gate(ffns)) return bind_ungated_ffns(r, ffns, count, rows, slots);
    if (is_apart) f.gate = bind_ffn_product(r, ffns, count, FFN_GATE, FFN_GATE);
    f.widen = bind_ffn_product(r, ffns, count, is_apart ? FFN_UP : FFN_GATE, FFN_UP);
    if (is_apart) {
        f.widen.gate_reach = f.gate.reach;
        f.widen.gates = f.gate.parts[0].out =
            working_scratch(&r->work, SCRATCH_GATES, rows * inner, sizeof(float));
    }
    f.widen.activation = activation_of(ffns->activation);
    f.widen.output = working_scratch_operand(&r->work, SCRATCH_ACTIVATED, slots, inner);
    f.widen.output.largest_gain = 1;
    f.widen.output.is_gated = true;
    f.narrow = bind_ffn_product(r, ffns, count, FFN_DOWN, FFN_DOWN);
    return f;
}

static cuda_grouping bind_grouping(resident_plan *r, const task *t, int32_t visits, int32_t tiles,
                                   int32_t slots) {
    working_memory *work = &r->work;
    const experts_op *settings = &t->core->experts;
    return (cuda_grouping){
        .router = {resident_rows(r, t->core->inputs[1]),
                   vector(r, settings->factors, settings->count),
                   largest_magnitude(settings->factors, settings->count), settings->count,
                   settings->chosen, settings->renormalise},
        .shares = working_scratch(work, SCRATCH_SHARES, visits, sizeof(float)),
        .experts = working_scratch(work, SCRATCH_EXPERTS, visits, sizeof(uint16_t)),
        .groups = {working_scratch(work, SCRATCH_TILE_COUNT, 1, sizeof(int32_t)),
                   working_scratch(work, SCRATCH_TILE_EXPERTS, tiles, sizeof(int32_t)),
                   working_scratch(work, SCRATCH_SLOT_VISITS, slots, sizeof(int32_t))},
        .gathered = working_scratch_operand(work, SCRATCH_INNER, slots,
                                            (int32_t)settings->experts->up.columns),
    };
}

/* Makes the router read what this leaves. */
static cuda_choosing bind_choosing(resident_plan *r, const task *t, cuda_router *router) {
    const experts_op *settings = &t->core->experts;
    int64_t floats = (int64_t)working_rows(&r->work, t) * settings->count;
    cuda_choosing choosing = {.router = *router,
                              .biases = vector(r, settings->choice_biases, settings->count),
                              .groups = settings->groups,
                              .groups_chosen = settings->groups_chosen,
                              .sigmoid_scores = settings->sigmoid_scores};
    router->logits = choosing.out =
        working_scratch(&r->work, SCRATCH_CHOICES, floats, sizeof(float));
    return choosing;
}

static int32_t *router_flag_of(const resident_plan *r, const op *experts) {
    int32_t *flag = (int32_t *)r->packet.device;
    for (const op *o = r->plan->ops; flag && o < experts; o++) flag += o->kind == OP_EXPERTS;
    return flag;
}

static void route_product(cuda_product *product, cuda_role role, const cuda_grouping *grouping,
                          int32_t *has_logits) {
    product->role = role;
    product->router = grouping->router;
    product->groups = grouping->groups;
    product->has_logits = has_logits;
}

static feed_forward bind_experts(resident_plan *r, const task *t) {
    const experts_op *settings = &t->core->experts;
    int32_t count = settings->count, visits = working_rows(&r->work, t) * settings->chosen;
    int32_t tile = cuda_expert_tile_for(&r->device, visits, count);
    int32_t slots = cuda_most_expert_tiles(visits, count, tile) * tile;
    uint64_t before = r->weights.used;
    feed_forward f = bind_ffns(r, settings->experts, count, visits, slots);
    r->unread_bytes += (r->weights.used - before) / count * (count - settings->chosen);
    f.grouping = bind_grouping(r, t, visits, slots / CUDA_SMALLEST_TILE, slots);
    if (!route_follows_logits(settings)) f.choosing = bind_choosing(r, t, &f.grouping.router);
    int32_t *flag = router_flag_of(r, t->core);
    route_product(&f.gate, ROLE_TO_EXPERTS, &f.grouping, flag);
    route_product(&f.widen, ROLE_TO_EXPERTS, &f.grouping, flag);
    route_product(&f.narrow, ROLE_FROM_EXPERTS, &f.grouping, flag);
    f.narrow.parts[0].out =
        working_scratch(&r->work, SCRATCH_INNER, (int64_t)visits * t->core->width, sizeof(float));
    return f;
}

/* ---- Work on each row ---- */

static cuda_view slice_view(resident_plan *r, const op *o) {
    const float *rows = resident_rows(r, o->inputs[0]);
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
    cuda_view view = absorbed(r, gate, OP_SLICE) ? slice_view(r, o)
                                                 : whole_view(resident_rows(r, gate), o->width);
    if (o->width == 1) view.period = 0; /* every column then reads the one */
    return view;
}

static void bind_stage(resident_plan *r, const op *o, task_arguments *arguments) {
    cuda_rowwise *rowwise = &arguments->rowwise;
    switch (o->kind) {
    case OP_SCALE:
        rowwise->scales = true;
        rowwise->factor = o->scale.factor;
        rowwise->cap = o->scale.cap;
        break;
    case OP_ADD:
        arguments->addend = addend_of(r, o);
        rowwise->addend = resident_rows(r, arguments->addend);
        break;
    case OP_GATE:
        rowwise->gate = gate_view(r, o->inputs[0]);
        rowwise->activation = activation_of(o->gate.activation);
        if (o->gate.activation.kind != ACTIVATION_IDENTITY) break;
        rowwise->scales = true; /* fusion has left this stage free */
        rowwise->factor = 2;
        break;
    case OP_NORM:
        rowwise->gains = vector(r, o->norm.gains, o->norm.group);
        rowwise->group = o->norm.group;
        rowwise->epsilon = o->norm.epsilon;
        break;
    case OP_EMBED:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_ATTENTION:
    case OP_GATED_FFN:
    case OP_SELECT:
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_SLICE:
    case OP_EXPERTS:
    case OP_STREAMS:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_SCAN:
    case OP_DELTA_RULE: break;
    }
}

static void bind_rowwise(resident_plan *r, const task *t, task_arguments *arguments) {
    const op *o = op_of(r, t->last);
    cuda_rowwise *rowwise = &arguments->rowwise;
    *rowwise = (cuda_rowwise){.out = resident_rows(r, t->last), .width = o->width};
    for (; o != t->core; o = op_of(r, o->inputs[fusion_main_input(&r->cut->fused, o)]))
        bind_stage(r, o, arguments);
    bind_stage(r, o, arguments);
    if (o->kind == OP_EXPERTS) {
        arguments->feed_forward = bind_experts(r, t);
        rowwise->source = whole_view(arguments->feed_forward.narrow.parts[0].out, o->width);
        rowwise->shares = arguments->feed_forward.grouping.shares;
        rowwise->mixed = o->experts.chosen;
    } else if (o->kind == OP_SLICE) {
        rowwise->source = slice_view(r, o);
    } else {
        value_id x = o->inputs[fusion_main_input(&r->cut->fused, o)];
        rowwise->source = whole_view(resident_rows(r, x), o->width);
    }
}

static cuda_concat bind_concat(resident_plan *r, const task *t) {
    cuda_concat concat = {.out = resident_rows(r, t->last), .width = t->core->width};
    for (int32_t i = 0; i < t->core->input_count; i++) {
        concat.parts[i] = resident_rows(r, t->core->inputs[i]);
        concat.widths[i] = op_of(r, t->core->inputs[i])->width;
    }
    return concat;
}

static cuda_turn bind_turn(resident_plan *r, const rotary_op *rotary) {
    int32_t pairs = (rotary->head_size - rotary->kept_columns) / 2;
    return (cuda_turn){vector(r, rotary->frequencies, pairs),
                       vector(r, rotary->long_frequencies, pairs), pairs, rotary->magnitude,
                       rotary->adjacent_pairs};
}

static cuda_rotation bind_rotation(resident_plan *r, const task *t) {
    return (cuda_rotation){.values = resident_rows(r, t->core->inputs[0]),
                           .out = resident_rows(r, t->last),
                           .turn = bind_turn(r, &t->core->rotary),
                           .head_size = t->core->rotary.head_size,
                           .shift = t->core->rotary.shift,
                           .width = t->core->width};
}

static cuda_streams bind_streams(resident_plan *r, const task *t) {
    static const cuda_streams_work works[] = {[STREAMS_NORM] = CUDA_STREAMS_NORM,
                                              [STREAMS_MIX] = CUDA_STREAMS_MIX,
                                              [STREAMS_ADD] = CUDA_STREAMS_ADD,
                                              [STREAMS_MATCH] = CUDA_STREAMS_MATCH};
    const streams_op *s = &t->core->streams;
    cuda_streams job = {.work = works[s->work],
                        .gains = vector(r, s->gains, (int64_t)s->count * s->size),
                        .epsilon = s->epsilon,
                        .out = resident_rows(r, t->last),
                        .streams = s->count,
                        .size = s->size};
    for (int32_t i = 0; i < t->core->input_count; i++)
        job.inputs[i] = resident_rows(r, t->core->inputs[i]);
    return job;
}

/* ---- Ops that remember ---- */

static void *claim_cache(resident_plan *r, const op *o, cache_kind kind, size_t bytes) {
    cache_part *part = &r->caches[o - r->plan->ops];
    part->kind = kind;
    part->bytes = bytes;
    return part->memory;
}

static void limit_tiles(resident_plan *r, cache_kind kind, int32_t most_rows) {
    int32_t *tile_rows = &r->packet.tile_rows[kind];
    if (*tile_rows == 0 || most_rows < *tile_rows) *tile_rows = most_rows;
}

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
    heads.values = resident_rows(r, x);
    return heads;
}

/* Makes room for its lines in the attention's slabs. */
static cuda_indexer bind_indexer(resident_plan *r, const op *o, cuda_attention *attention) {
    const indexer *x = o->attention.indexer;
    int32_t lines = KV_BLOCK_TOKENS + KV_BLOCK_TOKENS / x->group_size;
    cuda_indexer bound = {
        .queries = resident_rows(r, o->inputs[3]),
        .keys = resident_rows(r, o->inputs[4]),
        .gains = vector(r, x->norm.gains, x->head_size),
        .epsilon = x->norm.epsilon,
        .heads = x->heads,
        .head_size = x->head_size,
        .group_size = x->group_size,
        .most_groups = (int32_t)divide_up(attention->context, x->group_size),
        .lines_offset = attention->cache.slab_bytes,
        .lines_in_slab = (int32_t)divide_up(lines, attention->kv_heads),
    };
    bound.turn = bind_turn(r, &x->rotary);
    bound.chosen = (int32_t)min64(x->chosen, bound.most_groups);
    bound.spans = (int32_t)divide_up((int64_t)(bound.chosen + 1) * x->group_size, CUDA_SPARSE_SPAN);
    attention->cache.slab_bytes += bound.lines_in_slab * x->head_size * (int32_t)sizeof(uint16_t);

    int64_t rows = min64(r->work.max_tokens, CUDA_SPARSE_WAVE);
    int64_t partials = (int64_t)attention->heads * bound.spans * (2 + attention->head_size);
    bound.scores =
        working_scratch(&r->work, SCRATCH_GATES,
                        rows * (bound.most_groups + bound.chosen + partials), sizeof(float));
    if (!bound.scores) return bound;
    bound.partials = bound.scores + rows * bound.most_groups;
    bound.choices = (int32_t *)(bound.partials + rows * partials);
    return bound;
}

static void bind_attention(resident_plan *r, const task *t, const runner_options *options,
                           task_arguments *arguments) {
    const attention_op *a = &t->core->attention;
    kv_type type = options->kv_type;
    int32_t line_bytes = type == KV_Q8 ? a->head_size + (int32_t)sizeof(float) : 2 * a->head_size;
    int64_t lines = (int64_t)r->work.max_tokens * a->heads;
    cuda_attention *attention = &arguments->attention;
    *attention = (cuda_attention){
        .sources = {bind_heads(r, t->core->inputs[0])},
        .cache = {.slab_bytes = 2 * KV_BLOCK_TOKENS * line_bytes, .quantised = type == KV_Q8},
        .heads = a->heads,
        .kv_heads = a->kv_heads,
        .head_size = a->head_size,
        .context = options->context,
        .window = a->window,
        .scale = a->scale,
        .cap = a->cap,
        .growth = a->growth,
        .growth_period = a->growth_period,
        .query_lines = working_scratch(&r->work, SCRATCH_INNER, lines,
                                       round_up(a->head_size, CUDA_FRAGMENT) * sizeof(uint16_t)),
        .out = resident_rows(r, t->last),
    };
    attention->sinks = vector(r, a->sinks, a->heads);
    limit_tiles(r, attention_cache_kind(a), query_lines(a) / (a->heads / a->kv_heads));
    if (a->borrows_cache) {
        attention->cache.slabs = r->caches[plan_cache_writer(r->plan, a)].memory;
        return;
    }
    for (int i = 1; i < 3; i++) attention->sources[i] = bind_heads(r, t->core->inputs[i]);
    if (a->indexer) arguments->indexer = bind_indexer(r, t->core, attention);
    attention->cache.slabs = claim_cache(r, t->core, attention_cache_kind(a),
                                         (size_t)a->kv_heads * attention->cache.slab_bytes);
}

static cuda_head_linear bind_head_linear(resident_plan *r, const task *t) {
    const head_linear_op *linear = &t->core->head_linear;
    return (cuda_head_linear){.matrices = weight_store_heads(&r->weights, linear),
                              .x = resident_rows(r, t->core->inputs[0]),
                              .out = resident_rows(r, t->last),
                              .heads = linear->heads,
                              .rows = (int32_t)linear->matrices->rows,
                              .columns = (int32_t)linear->matrices->columns};
}

static cuda_latent bind_latent(resident_plan *r, const task *t, kv_type type) {
    const op *o = t->core;
    int32_t width = op_cache_of(o).head_size;
    int32_t row_bytes = type == KV_Q8 ? width + 2 * (int32_t)sizeof(float) : 2 * width;
    int32_t slab_bytes = KV_BLOCK_TOKENS * row_bytes;
    int64_t floats = cuda_latent_partial_floats(&r->device, o->latent.heads, o->latent.latent_size);
    limit_tiles(r, CACHE_FULL, CUDA_LATENT_TILE_ROWS);
    return (cuda_latent){
        .q = resident_rows(r, o->inputs[0]),
        .rotary_q = resident_rows(r, o->inputs[1]),
        .latents = resident_rows(r, o->inputs[2]),
        .rotary_keys = resident_rows(r, o->inputs[3]),
        .cache = {claim_cache(r, o, CACHE_FULL, (size_t)slab_bytes), slab_bytes, type == KV_Q8},
        .heads = o->latent.heads,
        .latent_size = o->latent.latent_size,
        .rotary_size = o->latent.rotary_size,
        .scale = o->latent.scale,
        .partials = working_scratch(&r->work, SCRATCH_INNER, floats, sizeof(float)),
        .out = resident_rows(r, t->last),
    };
}

static void bind_convolution(resident_plan *r, const task *t, task_arguments *arguments) {
    const op *o = t->core;
    arguments->convolution = (cuda_convolution){
        .values = resident_rows(r, o->inputs[0]),
        .filters = vector(r, o->convolution.filters, (int64_t)o->convolution.taps * o->width),
        .out = resident_rows(r, t->last),
        .width = o->width,
        .taps = o->convolution.taps,
        .is_linear = o->convolution.is_linear,
    };
    arguments->convolution.bias = vector(r, o->convolution.bias, o->width);
    arguments->convolution.recurrence.states =
        claim_cache(r, o, CACHE_STATE, op_state_floats(o) * sizeof(float));
    r->packet.tile_rows[CACHE_STATE] = CUDA_RUN_TOKENS;
}

static void bind_delta_rule(resident_plan *r, const task *t, task_arguments *arguments) {
    const delta_rule_op *settings = &t->core->delta_rule;
    cuda_delta_rule *rule = &arguments->delta_rule;
    *rule = (cuda_delta_rule){
        .qkv = resident_rows(r, t->core->inputs[0]),
        .a = resident_rows(r, t->core->inputs[1]),
        .b = resident_rows(r, t->core->inputs[2]),
        .out = resident_rows(r, t->last),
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
    rule->recurrence.states = claim_cache(r, t->core, CACHE_STATE, floats * sizeof(float));
    r->packet.tile_rows[CACHE_STATE] = CUDA_RUN_TOKENS;
}

static void bind_scan(resident_plan *r, const task *t, task_arguments *arguments) {
    const op *o = t->core;
    cuda_scan *scan = &arguments->scan;
    *scan = (cuda_scan){
        .xbc = resident_rows(r, o->inputs[0]),
        .dt = resident_rows(r, o->inputs[1]),
        .z = resident_rows(r, o->inputs[2]),
        .out = resident_rows(r, t->last),
        .heads = o->scan.heads,
        .head_size = o->scan.head_size,
        .groups = o->scan.groups,
        .state_size = o->scan.state_size,
        .norm_group = o->scan.norm_group,
        .epsilon = o->scan.epsilon,
    };
    scan->decay_rates = vector(r, o->scan.decay_rates, scan->heads);
    scan->step_biases = vector(r, o->scan.step_biases, scan->heads);
    scan->skips = vector(r, o->scan.skips, scan->heads);
    scan->gains = vector(r, o->scan.gains, o->width);
    scan->recurrence.states = claim_cache(r, o, CACHE_STATE, op_state_floats(o) * sizeof(float));
    r->packet.tile_rows[CACHE_STATE] = CUDA_RUN_TOKENS;
}

/* ---- The whole plan ---- */

/* Once the products have theirs, since a table that is also the output head is stored once. */
static void bind_table(resident_plan *r, const weight *table, cuda_embedding *embedding) {
    value_id head = placement_tied_head(r->plan, table);
    uint64_t before = r->weights.used;
    if (head >= 0 && !r->usual.on_host[head]) {
        int32_t index = r->cut->fused.values[head].task;
        int64_t part = max64(head - r->cut->fused.tasks[index].first, 0);
        embedding->table = r->cut->arguments[index].product.parts[part].matrix;
    } else {
        embedding->table = weight_store_matrix(&r->weights, table, NULL).part.matrix;
    }
    embedding->remainders = weight_store_remainders(&r->weights, table);
    r->unread_bytes += r->weights.used - before;
}

static void bind_task(resident_plan *r, const task *t, const runner_options *options,
                      task_arguments *arguments) {
    int32_t rows = working_rows(&r->work, t);
    arguments->addend = addend_of(r, op_of(r, t->last));
    uint64_t stored = r->weights.used, unread = r->unread_bytes;
    switch (t->core->kind) {
    case OP_EMBED:
        arguments->embedding = (cuda_embedding){
            .last_samples = r->samples, .out = resident_rows(r, t->last), .width = t->core->width};
        break;
    case OP_ROWS: break; /* they are in place before the pass starts */
    case OP_CONCAT: arguments->concat = bind_concat(r, t); break;
    case OP_LINEAR: arguments->product = bind_linears(r, t); break;
    case OP_GATED_FFN:
        arguments->feed_forward = bind_ffns(r, &t->core->gated_ffn, 1, rows, rows);
        break;
    case OP_ROTARY: arguments->rotation = bind_rotation(r, t); break;
    case OP_ATTENTION: bind_attention(r, t, options, arguments); break;
    case OP_STREAMS: arguments->streams = bind_streams(r, t); break;
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_NGRAMS: break;
    case OP_CONVOLUTION: bind_convolution(r, t, arguments); break;
    case OP_DELTA_RULE: bind_delta_rule(r, t, arguments); break;
    case OP_SCAN: bind_scan(r, t, arguments); break;
    case OP_HEAD_LINEAR: arguments->head_linear = bind_head_linear(r, t); break;
    case OP_LATENT_ATTENTION: arguments->latent = bind_latent(r, t, options->kv_type); break;
    case OP_NORM:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_SLICE:
    case OP_EXPERTS: bind_rowwise(r, t, arguments); break;
    }
    if (t->first > r->plan->logits) r->unread_bytes = unread + r->weights.used - stored;
}

static void start_afresh(resident_plan *r, const runner_options *options) {
    working_memory *work = &r->work;
    r->weights.used = r->unread_bytes = 0;
    r->weights.resident_count = 0;
    conveyor_rewind(&r->conveyor);
    for (value_id value = 0; value < r->plan->op_count; value++) r->caches[value].bytes = 0;
    r->packet = packet_for(r->plan, options);
    r->packet.device = working_scratch(work, SCRATCH_PACKET, 1, r->packet.capacity);
    r->samples = working_scratch(work, SCRATCH_SAMPLES, work->max_outputs, sizeof *r->samples);
    r->stretches =
        working_scratch(work, SCRATCH_STRETCHES,
                        work->max_outputs * divide_up(r->packet.vocabulary, CUDA_STRETCH_TOKENS),
                        sizeof *r->stretches);
    int32_t floats = SPLIT_BLOCKS_EACH * r->device.multiprocessors * CUDA_SPLIT_FLOATS;
    int32_t counters = SPLIT_COUNTERS_EACH * r->device.multiprocessors;
    r->split = (cuda_split_space){
        working_scratch(work, SCRATCH_PARTIALS, floats, sizeof(float)),
        working_scratch(work, SCRATCH_ARRIVALS, counters, sizeof(uint32_t)), floats, counters};
}

void arguments_bind(resident_plan *r, plan_cut *cut, const runner_options *options) {
    const task *tasks = cut->fused.tasks;
    r->cut = cut;
    r->weights.conveyor = cut == &r->conveyed ? &r->conveyor : NULL;
    if (cut == &r->usual) start_afresh(r, options);
    for (value_id value = 0; value < r->plan->op_count; value++) bind_operands(r, value);
    for (int32_t i = 0; i < r->cut->fused.task_count; i++)
        if (tasks[i].core) bind_task(r, &tasks[i], options, &r->cut->arguments[i]);
    for (int32_t i = 0; i < r->cut->fused.task_count; i++)
        if (tasks[i].core && tasks[i].core->kind == OP_EMBED)
            bind_table(r, &owner_of(r, tasks[i].core)->embed.table,
                       &r->cut->arguments[i].embedding);
}
