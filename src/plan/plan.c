/* Plans and their builder, which share the list of owned vectors. */
#include "plan/builder.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "plan/lifetimes.h"
#include "plan/ngrams.h"

struct plan_storage {
    struct plan_storage *next;
    _Alignas(max_align_t) float values[];
};

static void free_storage(struct plan_storage *storage) {
    while (storage) {
        struct plan_storage *next = storage->next;
        free(storage);
        storage = next;
    }
}

void plan_free(plan *p) {
    if (!p) return;
    free_storage(p->storage);
    free(p->ops);
    free(p);
}

float *plan_new_floats(plan_builder *builder, int64_t count) {
    assert(count >= 0 && count <= INT32_MAX);
    struct plan_storage *added = calloc(1, sizeof *added + (size_t)count * sizeof(float));
    if (!added) {
        builder->failed = true;
        return NULL;
    }
    added->next = builder->storage;
    builder->storage = added;
    return added->values;
}

weight *plan_new_weights(plan_builder *builder, int32_t count) {
    return (weight *)plan_new_floats(builder, count * (int64_t)(sizeof(weight) / sizeof(float)));
}

gated_ffn_op *plan_new_experts(plan_builder *builder, int32_t count) {
    return (gated_ffn_op *)plan_new_floats(builder,
                                           count * (int64_t)(sizeof(gated_ffn_op) / sizeof(float)));
}

static int32_t op_count(const plan_builder *builder) {
    return (int32_t)(builder->ops.length / sizeof(op));
}

static int32_t width_of(const plan_builder *builder, value_id value) {
    if (builder->failed) return 0;
    assert(value >= 0 && value < op_count(builder));
    return ((const op *)builder->ops.data)[value].width;
}

static void assert_width(const plan_builder *builder, value_id value, int64_t width) {
    assert(builder->failed || width_of(builder, value) == width);
    (void)builder, (void)value, (void)width;
}

static value_id append(plan_builder *builder, op added) {
    value_id value = op_count(builder);
    added.layer = added.kind == OP_EMBED || builder->selected ? -1 : builder->layer;
    if (builder->rounds_matrices && added.kind == OP_LINEAR)
        added.linear.matrix.may_be_rounded = true;
    if (builder->rounds_matrices && added.kind == OP_GATED_FFN) {
        gated_ffn_op *ffn = &added.gated_ffn;
        ffn->gate.may_be_rounded = ffn->up.may_be_rounded = ffn->down.may_be_rounded = true;
    }
    buffer_append(&builder->ops, &added, sizeof added);
    builder->failed |= builder->ops.failed;
    return value;
}

static op unary(op_kind kind, value_id input, int64_t width) {
    return (op){.kind = kind, .width = (int32_t)width, .input_count = 1, .inputs = {input}};
}

value_id plan_embed(plan_builder *builder, weight table) {
    return append(builder,
                  (op){.kind = OP_EMBED, .width = (int32_t)table.columns, .embed = {table}});
}

value_id plan_rows(plan_builder *builder, int32_t width) {
    return append(builder, (op){.kind = OP_ROWS, .width = width});
}

value_id plan_norm(plan_builder *builder, value_id x, norm_op norm) {
    op added = unary(OP_NORM, x, width_of(builder, x));
    assert(added.width % norm.group == 0);
    added.norm = norm;
    return append(builder, added);
}

/* `x` with its columns in the order of the matrix's gathered rows. Neighbours that read one input,
 * as Q, K and V do, were usually given one order, and then share the op. */
static value_id in_column_order(plan_builder *builder, value_id x, const weight *matrix) {
    const int32_t *order = matrix->packing.column_order;
    if (!order || builder->failed) return x;
    int32_t width = width_of(builder, x);
    for (value_id earlier = x + 1; earlier < op_count(builder); earlier++) {
        const op *o = (const op *)builder->ops.data + earlier;
        if (o->kind == OP_SLICE && o->inputs[0] == x && o->slice.order &&
            memcmp(o->slice.order, order, width * sizeof *order) == 0)
            return earlier;
    }
    return plan_slice(builder, x, (slice_op){0, width, width, order});
}

value_id plan_linear(plan_builder *builder, value_id x, linear_op linear) {
    assert_width(builder, x, linear.matrix.columns);
    x = in_column_order(builder, x, &linear.matrix);
    op added = unary(OP_LINEAR, x, linear.matrix.rows);
    added.linear = linear;
    return append(builder, added);
}

value_id plan_rotary(plan_builder *builder, value_id x, rotary_op rotary) {
    op added = unary(OP_ROTARY, x, width_of(builder, x));
    assert(!builder->selected && (rotary.head_size - rotary.kept_columns) % 2 == 0 &&
           added.width % rotary.head_size == 0);
    added.rotary = rotary;
    return append(builder, added);
}

value_id plan_attention(plan_builder *builder, value_id q, value_id k, value_id v,
                        attention_op attention) {
    assert(!builder->selected && attention.heads % attention.kv_heads == 0);
    assert_width(builder, q, attention.heads * attention.head_size);
    assert_width(builder, k, attention.kv_heads * attention.head_size);
    assert_width(builder, v, attention.kv_heads * attention.head_size);
    attention.cache_index = builder->cache_count++;
    if (attention.window > builder->window) builder->window = attention.window;
    return append(builder, (op){.kind = OP_ATTENTION,
                                .width = attention.heads * attention.head_size,
                                .input_count = 3,
                                .inputs = {q, k, v},
                                .attention = attention});
}

value_id plan_borrowed_attention(plan_builder *builder, value_id q, value_id lender) {
    if (builder->failed) return 0;
    assert_width(builder, q, width_of(builder, lender));
    const op *source = (const op *)builder->ops.data + lender;
    assert(!builder->selected && source->kind == OP_ATTENTION);
    op added = unary(OP_ATTENTION, q, source->width);
    added.attention = source->attention;
    added.attention.borrows_cache = true;
    return append(builder, added);
}

value_id plan_head_linear(plan_builder *builder, value_id x, head_linear_op linear) {
    if (builder->failed) return 0;
    assert_width(builder, x, linear.heads * linear.matrices->columns);
    op added = unary(OP_HEAD_LINEAR, x, linear.heads * linear.matrices->rows);
    added.head_linear = linear;
    return append(builder, added);
}

value_id plan_latent_attention(plan_builder *builder, latent_inputs inputs, latent_op latent) {
    assert(!builder->selected);
    assert_width(builder, inputs.q, latent.heads * latent.latent_size);
    assert_width(builder, inputs.rotary_q, latent.heads * latent.rotary_size);
    assert_width(builder, inputs.latent, latent.latent_size);
    assert_width(builder, inputs.rotary_key, latent.rotary_size);
    return append(builder,
                  (op){.kind = OP_LATENT_ATTENTION,
                       .width = latent.heads * latent.latent_size,
                       .input_count = 4,
                       .inputs = {inputs.q, inputs.rotary_q, inputs.latent, inputs.rotary_key},
                       .latent = latent});
}

void plan_add_indexer(plan_builder *builder, const indexer *x, value_id queries, value_id keys) {
    if (builder->failed) return;
    op *o = (op *)builder->ops.data + op_count(builder) - 1;
    assert(o->kind == OP_ATTENTION && o->input_count == 3 && !o->attention.window);
    assert_width(builder, queries, (int64_t)x->heads * x->head_size);
    assert_width(builder, keys, x->head_size);
    o->attention.indexer = x;
    o->inputs[o->input_count++] = queries;
    o->inputs[o->input_count++] = keys;
}

value_id plan_gated_ffn(plan_builder *builder, value_id x, gated_ffn_op ffn) {
    bool is_gated = ffn_has_gate(&ffn);
    if (is_gated) assert_width(builder, x, ffn.gate.columns);
    assert_width(builder, x, ffn.up.columns);
    assert((!is_gated || ffn.gate.rows == ffn.up.rows) && ffn.down.columns == ffn.up.rows);
    if (!is_gated) {
        assert(builder->failed || !ffn.down.packing.column_order);
        x = in_column_order(builder, x, &ffn.up);
    } else if (ffn.gate.packing.column_order || ffn.up.packing.column_order ||
               ffn.down.packing.column_order) {
        value_id gate = plan_linear(builder, x, (linear_op){ffn.gate, ffn.gate_bias});
        value_id up = plan_linear(builder, x, (linear_op){ffn.up, ffn.up_bias});
        return plan_linear(builder, plan_gate(builder, gate, up, ffn.activation),
                           (linear_op){ffn.down, ffn.down_bias});
    }
    op added = unary(OP_GATED_FFN, x, ffn.down.rows);
    added.gated_ffn = ffn;
    return append(builder, added);
}

value_id plan_add(plan_builder *builder, value_id a, value_id b) {
    int32_t width = width_of(builder, a);
    assert_width(builder, b, width);
    return append(builder,
                  (op){.kind = OP_ADD, .width = width, .input_count = 2, .inputs = {a, b}});
}

value_id plan_layer_norm(plan_builder *builder, value_id x, layer_norm_op norm) {
    op added = unary(OP_LAYER_NORM, x, width_of(builder, x));
    added.layer_norm = norm;
    return append(builder, added);
}

value_id plan_positions(plan_builder *builder, value_id x, positions_op tables) {
    op added = unary(OP_POSITIONS, x, width_of(builder, x));
    added.positions = tables;
    return append(builder, added);
}

value_id plan_pool(plan_builder *builder, value_id x, pool_op pool) {
    op added = unary(OP_POOL, x, width_of(builder, x));
    added.pool = pool;
    return append(builder, added);
}

value_id plan_span_attention(plan_builder *builder, value_id q, value_id k, value_id v,
                             span_attention_op attention) {
    assert(!builder->selected && attention.heads % attention.kv_heads == 0);
    assert_width(builder, q, attention.heads * attention.head_size);
    assert_width(builder, k, attention.kv_heads * attention.head_size);
    assert_width(builder, v, attention.kv_heads * attention.head_size);
    return append(builder, (op){.kind = OP_SPAN_ATTENTION,
                                .width = attention.heads * attention.head_size,
                                .input_count = 3,
                                .inputs = {q, k, v},
                                .span_attention = attention});
}

value_id plan_select(plan_builder *builder, value_id x) {
    assert(!builder->selected);
    builder->selected = true;
    return append(builder, unary(OP_SELECT, x, width_of(builder, x)));
}

value_id plan_scale(plan_builder *builder, value_id x, scale_op scale) {
    op added = unary(OP_SCALE, x, width_of(builder, x));
    added.scale = scale;
    return append(builder, added);
}

value_id plan_gate(plan_builder *builder, value_id gate, value_id x, activation kind) {
    int32_t width = width_of(builder, x);
    if (width_of(builder, gate) != 1) assert_width(builder, gate, width);
    return append(builder, (op){.kind = OP_GATE,
                                .width = width,
                                .input_count = 2,
                                .inputs = {gate, x},
                                .gate = {kind}});
}

value_id plan_slice(plan_builder *builder, value_id x, slice_op slice) {
    assert(slice.order || slice.first + slice.count <= slice.period);
    assert(width_of(builder, x) % slice.period == 0);
    op added = unary(OP_SLICE, x, width_of(builder, x) / slice.period * slice.count);
    added.slice = slice;
    return append(builder, added);
}

value_id plan_concat(plan_builder *builder, const value_id *parts, int32_t count) {
    assert(count <= OP_MAX_INPUTS);
    op added = {.kind = OP_CONCAT, .input_count = count};
    for (int32_t i = 0; i < count; i++) {
        added.inputs[i] = parts[i];
        added.width += width_of(builder, parts[i]);
    }
    return append(builder, added);
}

value_id plan_experts(plan_builder *builder, value_id x, value_id logits, experts_op experts) {
    if (builder->failed) return 0;
    assert(experts.chosen <= experts.count && experts.chosen <= MAX_CHOSEN_EXPERTS);
    assert_width(builder, x, experts.experts->up.columns);
    assert_width(builder, logits, experts.count);
    return append(builder, (op){.kind = OP_EXPERTS,
                                .width = (int32_t)experts.experts->down.rows,
                                .input_count = 2,
                                .inputs = {x, logits},
                                .experts = experts});
}

value_id plan_streams(plan_builder *builder, streams_op streams, const value_id *inputs) {
    int32_t size = streams.size, all = streams.count * size;
    const int32_t widths[][3] = {[STREAMS_NORM] = {all},
                                 [STREAMS_MIX] = {all, all},
                                 [STREAMS_ADD] = {all, size, streams.count},
                                 [STREAMS_MATCH] = {all, all, size}};
    op added = {
        .kind = OP_STREAMS, .width = streams.work == STREAMS_MIX ? size : all, .streams = streams};
    for (int i = 0; i < 3 && widths[streams.work][i]; i++) {
        assert_width(builder, inputs[i], widths[streams.work][i]);
        added.inputs[added.input_count++] = inputs[i];
    }
    return append(builder, added);
}

value_id plan_ngrams(plan_builder *builder, ngram_op ngrams) {
    assert(!builder->selected && ngrams.order <= MAX_NGRAM_ORDER &&
           ngram_heads(&ngrams) <= MAX_NGRAM_HEADS);
    builder->is_recurrent = true;
    int32_t width = ngram_heads(&ngrams) * (int32_t)ngrams.shards->columns;
    return append(builder, (op){.kind = OP_NGRAMS, .width = width, .ngrams = ngrams});
}

value_id plan_convolution(plan_builder *builder, value_id x, convolution_op convolution) {
    assert(!builder->selected && convolution.taps >= 2 && convolution.taps <= MAX_CONVOLUTION_TAPS);
    op added = unary(OP_CONVOLUTION, x, width_of(builder, x));
    added.convolution = convolution;
    builder->is_recurrent = true;
    return append(builder, added);
}

value_id plan_delta_rule(plan_builder *builder, value_id qkv, value_id a, value_id b,
                         delta_rule_op rule) {
    int32_t width = rule.value_heads * rule.value_size;
    assert(!builder->selected && rule.value_heads % rule.key_heads == 0);
    assert_width(builder, qkv, 2 * rule.key_heads * rule.key_size + width);
    assert_width(builder, a, rule.value_heads);
    assert_width(builder, b, rule.value_heads);
    builder->is_recurrent = true;
    return append(builder, (op){.kind = OP_DELTA_RULE,
                                .width = width,
                                .input_count = 3,
                                .inputs = {qkv, a, b},
                                .delta_rule = rule});
}

value_id plan_scan(plan_builder *builder, value_id xbc, value_id dt, value_id z, scan_op scan) {
    int32_t width = scan.heads * scan.head_size;
    assert(!builder->selected && scan.heads % scan.groups == 0 && width % scan.norm_group == 0);
    assert_width(builder, xbc, scan_input_width(&scan));
    assert_width(builder, dt, scan.heads);
    assert_width(builder, z, width);
    builder->is_recurrent = true;
    return append(builder, (op){.kind = OP_SCAN,
                                .width = width,
                                .input_count = 3,
                                .inputs = {xbc, dt, z},
                                .scan = scan});
}

void plan_copy_layers(plan_builder *builder, const plan *model) {
    builder->cache_count = model->cache_count;
    builder->window = model->window;
    builder->is_recurrent = model->is_recurrent;
    buffer_append(&builder->ops, model->ops, (size_t)model->select * sizeof(op));
    builder->failed |= builder->ops.failed;
}

void plan_begin_head(plan_builder *builder, const plan *model, value_id features) {
    int32_t shift = op_count(builder) - model->select;
    builder->selected = true;
    for (value_id value = model->select; value <= model->logits; value++) {
        op moved = model->ops[value];
        for (int32_t i = 0; i < moved.input_count; i++)
            if (moved.inputs[i] >= model->select) moved.inputs[i] += shift;
        append(builder, moved);
    }
    builder->selected = false;
    builder->model =
        (plan_pass){0, model->select + shift, model->hidden + shift, model->logits + shift};
    builder->features = features < 0 ? builder->model.hidden : features;
}

value_id plan_attention_to(plan_builder *builder, value_id q, value_id lender, attention_op own) {
    if (builder->failed) return 0;
    const attention_op *lent = &((const op *)builder->ops.data)[lender].attention;
    assert(own.kv_heads == lent->kv_heads && own.head_size == lent->head_size);
    assert(own.window <= lent->window && !own.window == !lent->window);
    assert_width(builder, q, own.heads * own.head_size);
    op added = unary(OP_ATTENTION, q, width_of(builder, q));
    added.attention = own;
    added.attention.cache_index = lent->cache_index;
    added.attention.borrows_cache = true;
    return append(builder, added);
}

/* What was taken for the model's pass is the head's. */
static void part_passes(plan *p, const plan_builder *builder) {
    plan_pass model = builder->model;
    p->draft = (plan_pass){model.logits + 1, p->select, p->hidden, p->logits};
    p->select = model.select;
    p->hidden = model.hidden;
    p->logits = model.logits;
    p->features = builder->features;
}

static int32_t in_plan_order(const void *context, value_id reader, value_id value) {
    (void)context, (void)value;
    return reader;
}

lathe_status plan_finish(plan_builder *builder, value_id hidden, plan **out, lathe_error *error) {
    assert(builder->selected);
    static_assert(sizeof(value_id) == sizeof(float), "they take the same room");
    value_id *last_reads = (value_id *)plan_new_floats(builder, op_count(builder));
    *out = builder->failed ? NULL : malloc(sizeof **out);
    if (!*out) {
        plan_abandon(builder);
        return FAIL_MEMORY(error);
    }
    **out = (plan){.ops = (op *)builder->ops.data,
                   .op_count = op_count(builder),
                   .cache_count = builder->cache_count,
                   .window = builder->window,
                   .is_recurrent = builder->is_recurrent,
                   .hidden = hidden,
                   .logits = op_count(builder) - 1,
                   .last_reads = last_reads,
                   .storage = builder->storage};
    for (value_id value = 0; value < (*out)->op_count; value++) {
        last_reads[value] = value;
        if ((*out)->ops[value].kind == OP_SELECT) (*out)->select = value;
    }
    if (builder->model.logits) part_passes(*out, builder);
    plan_find_lifetimes(*out, in_plan_order, NULL, last_reads);
    for (const op *o = (*out)->ops; o < (*out)->ops + (*out)->op_count; o++)
        if (o->kind == OP_ROTARY && o->rotary.long_frequencies)
            (*out)->original_context = o->rotary.original_context;
    *builder = (plan_builder){0};
    return LATHE_OK;
}

void plan_abandon(plan_builder *builder) {
    free_storage(builder->storage);
    buffer_free(&builder->ops);
    *builder = (plan_builder){0};
}
