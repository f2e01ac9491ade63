/* Gates, the gated feed-forward, and routed experts. */
#include <math.h>

#include "backends/mlx/runner.h"

/* ---- Gates ---- */

/* A formula's inputs. The result takes the type of GATE_LIKE. */
enum { GATE_GATE, GATE_X, GATE_LIKE, GATE_LIMIT, GATE_SLOPE };

static mx_array *times(const mx_array *a, const mx_array *b) {
    return mx_binary(MX_MULTIPLY, a, b);
}

static mx_array *plus(const mx_array *a, float constant) {
    return mx_binary(MX_ADD, a, mx_scalar(MX_F32, constant));
}

static mx_array *gated(mx_array *const *in, const mx_array *factor, const mx_array *x) {
    return mx_cast(times(factor, x), mx_type_of(in[GATE_LIKE]));
}

static mx_array *silu_gate(mx_array *const *in) {
    mx_array *g = mx_cast(in[GATE_GATE], MX_F32);
    return gated(in, times(g, mx_unary(MX_SIGMOID, g)), in[GATE_X]);
}

/* (1 + tanh(y)) / 2 is sigmoid(2 y). */
static mx_array *gelu_gate(mx_array *const *in) {
    mx_array *g = mx_cast(in[GATE_GATE], MX_F32);
    mx_array *cubic = times(g, plus(times(times(g, g), mx_scalar(MX_F32, 0.044715F)), 1));
    mx_array *share = mx_unary(MX_SIGMOID, times(cubic, mx_scalar(MX_F32, sqrtf(8 / (float)M_PI))));
    return gated(in, times(g, share), in[GATE_X]);
}

static mx_array *sigmoid_gate(mx_array *const *in) {
    return gated(in, mx_unary(MX_SIGMOID, mx_cast(in[GATE_GATE], MX_F32)), in[GATE_X]);
}

static mx_array *clamped_gate(mx_array *const *in) {
    mx_array *g = mx_binary(MX_MIN, in[GATE_GATE], in[GATE_LIMIT]);
    mx_array *x = mx_binary(MX_MAX, mx_binary(MX_MIN, in[GATE_X], in[GATE_LIMIT]),
                            mx_unary(MX_NEGATE, in[GATE_LIMIT]));
    return gated(in, times(g, mx_unary(MX_SIGMOID, times(g, in[GATE_SLOPE]))), plus(x, 1));
}

static mx_array *identity_gate(mx_array *const *in) {
    return gated(in, mx_cast(in[GATE_GATE], MX_F32), in[GATE_X]);
}

static mx_array *relu_squared_gate(mx_array *const *in) {
    mx_array *g = mx_binary(MX_MAX, mx_cast(in[GATE_GATE], MX_F32), mx_scalar(MX_F32, 0));
    return gated(in, times(g, g), in[GATE_X]);
}

mx_array *gate_run(activation how, mx_array *gate, mx_array *x, mx_type type) {
    mx_array *like = mx_scalar(type, 0);
    switch (how.kind) {
    case ACTIVATION_SILU: return FUSED(silu_gate, gate, x, like);
    case ACTIVATION_GELU: return FUSED(gelu_gate, gate, x, like);
    case ACTIVATION_SIGMOID: return FUSED(sigmoid_gate, gate, x, like);
    case ACTIVATION_IDENTITY: return FUSED(identity_gate, gate, x, like);
    case ACTIVATION_RELU_SQUARED: return FUSED(relu_squared_gate, gate, x, like);
    case ACTIVATION_GELU_ERF: return NULL; /* only encoders have it, and they are refused */
    case ACTIVATION_CLAMPED:
    default:
        return FUSED(clamped_gate, gate, x, like, mx_scalar(MX_F32, how.limit),
                     mx_scalar(MX_F32, how.slope));
    }
}

/* ---- Feed-forward ---- */

static mx_array *feed_forward(const prepared_op *prepared, const gated_ffn_op *ffn, product p) {
    int32_t width = (int32_t)ffn->up.rows;
    mx_array *both = matrix_multiply(&prepared->in, p);
    mx_array *up = !ffn_has_gate(ffn)  ? mx_scalar(MX_F32, 1)
                   : prepared->up.rows ? matrix_multiply(&prepared->up, p)
                                       : mx_slice(both, -1, width, width);
    /* What lies between the products has no bound, and passes 65504 in some models. */
    mx_type type = prepared->down.type == MX_BF16 ? MX_BF16 : MX_F32;
    p.x = gate_run(ffn->activation, mx_slice(both, -1, 0, width), up, type);
    p.is_modest = false;
    return matrix_multiply(&prepared->down, p);
}

static product first_product(const runner *r, value_id value) {
    value_id x = r->plan->ops[value].inputs[0];
    return (product){.x = r->values[x], .is_modest = r->ops[x].is_modest};
}

mx_array *gated_ffn_run(const runner *r, value_id value) {
    return feed_forward(&r->ops[value], &r->plan->ops[value].gated_ffn, first_product(r, value));
}

/* ---- Experts ---- */

/* From this many choices in a step, they are sorted, so that each expert is read once. */
enum { FEWEST_SORTED = 64 };

static mx_array *best_first(mx_array *merits) {
    return mx_unary(MX_ROW_ARGSORT, mx_unary(MX_NEGATE, merits));
}

/* As route_merits. */
static mx_array *merits_of(const runner *r, value_id value, mx_array *logits) {
    const experts_op *experts = &r->plan->ops[value].experts;
    mx_array *merits = experts->sigmoid_scores ? mx_unary(MX_SIGMOID, logits) : logits;
    if (experts->choice_biases) merits = mx_binary(MX_ADD, merits, r->ops[value].constants[1]);
    if (!experts->groups) return merits;
    int32_t size = experts->count / experts->groups, counted = experts->sigmoid_scores ? 2 : 1;
    merits = mx_reshape(merits, SHAPE(-1, experts->groups, size));
    mx_array *best = mx_slice(mx_unary(MX_ROW_SORT, merits), -1, size - counted, counted);
    mx_array *ranks = mx_unary(MX_ROW_ARGSORT, best_first(mx_sum(best, 2)));
    mx_array *is_out = mx_binary(MX_AT_LEAST, mx_reshape(ranks, SHAPE(-1, experts->groups, 1)),
                                 mx_scalar(MX_U32, (float)experts->groups_chosen));
    return mx_reshape(mx_where(is_out, mx_scalar(MX_F32, -INFINITY), merits),
                      SHAPE(-1, experts->count));
}

/* [rows, chosen] */
static mx_array *shares_of(const runner *r, value_id value, mx_array *logits, mx_array *chosen) {
    const experts_op *experts = &r->plan->ops[value].experts;
    mx_array *shares = NULL;
    if (experts->sigmoid_scores) {
        shares = mx_unary(MX_SIGMOID, mx_take_columns(logits, chosen));
        if (experts->renormalise)
            shares = mx_binary(MX_DIVIDE, shares, plus(mx_unary(MX_ROW_SUM, shares), 1e-20F));
    } else if (experts->renormalise) {
        shares = mx_unary(MX_ROW_SOFTMAX, mx_take_columns(logits, chosen));
    } else {
        shares = mx_take_columns(mx_unary(MX_ROW_SOFTMAX, logits), chosen);
    }
    if (!experts->factors) return shares;
    return times(shares, mx_take_rows(r->ops[value].constants[0], chosen));
}

static mx_array *weighted(mx_array *const *in) { return times(in[0], in[1]); }

mx_array *experts_run(const runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    int32_t each = o->experts.chosen, rows = r->row_count;
    mx_array *logits = mx_cast(input_of(r, value, 1), MX_F32);
    mx_array *chosen = mx_slice(best_first(merits_of(r, value, logits)), -1, 0, each);
    product p = first_product(r, value);
    p.is_sorted = rows * each >= FEWEST_SORTED;
    mx_array *order = NULL;
    if (p.is_sorted) {
        mx_array *flat = mx_reshape(chosen, SHAPE(-1));
        order = mx_unary(MX_ROW_ARGSORT, flat);
        p.chosen = mx_take_rows(flat, order);
        p.x = mx_take_rows(mx_reshape(p.x, SHAPE(rows, 1, -1)),
                           mx_binary(MX_FLOOR_DIVIDE, order, mx_scalar(MX_U32, (float)each)));
    } else {
        p.chosen = chosen;
        p.x = mx_reshape(p.x, SHAPE(rows, 1, 1, -1));
    }
    mx_array *y = feed_forward(&r->ops[value], o->experts.experts, p);
    if (p.is_sorted) y = mx_take_rows(y, mx_unary(MX_ROW_ARGSORT, order));
    mx_array *shares = mx_reshape(shares_of(r, value, logits, chosen), SHAPE(rows, each, 1));
    return mx_sum(FUSED(weighted, mx_reshape(y, SHAPE(rows, each, -1)), shares), 1);
}
