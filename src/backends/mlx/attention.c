/* Attention, a sequence at a time, over views of its lane. */
#include "backends/mlx/runner.h"
#include "base/common.h"

enum { POSITION_AXIS = 2 };

/* KV_Q8 is MLX's 8-bit affine layout here, over heads padded to whole groups. */
static int32_t cached_size(const runner *r, const attention_op *a) {
    return r->options.kv_type == KV_Q8 ? (int32_t)round_up(a->head_size, 32) : a->head_size;
}

static mx_layout cache_layout(const runner *r, const attention_op *a) {
    if (r->options.kv_type == KV_F16) return (mx_layout){.mode = MX_FLOATS};
    return (mx_layout){MX_AFFINE, 8, cached_size(r, a) % 64 ? 32 : 64};
}

static int parts_each(const runner *r) { return r->options.kv_type == KV_Q8 ? MX_PARTS : 1; }

static bool add_parts(runner *r, const attention_op *a) {
    lane_set *set = &r->caches[attention_cache_kind(a)];
    int32_t size = cached_size(r, a);
    if (r->options.kv_type == KV_F16) return lanes_add_part(set, MX_F16, a->kv_heads, size) >= 0;
    int32_t groups = size / cache_layout(r, a).group;
    bool is_added = true;
    for (int part = 0; part < MX_PARTS; part++)
        is_added &=
            lanes_add_part(set, part ? MX_F16 : MX_U32, a->kv_heads, part ? groups : size / 4) >= 0;
    return is_added;
}

bool attention_prepare(runner *r, value_id value) {
    const op *ops = r->plan->ops;
    const attention_op *a = &ops[value].attention;
    prepared_op *prepared = &r->ops[value];
    if (a->sinks)
        mx_hold(&prepared->constants[0],
                mx_cast(mx_copy_of(MX_F32, SHAPE(a->heads), a->sinks), MX_F16));
    value_id writer = plan_cache_writer(r->plan, a);
    prepared->first_part = a->borrows_cache ? r->ops[writer].first_part
                                            : r->caches[attention_cache_kind(a)].part_count;
    bool is_added = true;
    for (int half = 0; half < 2 && !a->borrows_cache; half++) is_added &= add_parts(r, a);
    return is_added;
}

/* [rows, heads * size] to [1, rows, heads, cached size] */
static mx_array *as_heads(const runner *r, const attention_op *a, mx_array *x) {
    x = mx_reshape(mx_cast(x, MX_F16), SHAPE(1, r->step->token_count, -1, a->head_size));
    return mx_pad_columns(x, cached_size(r, a) - a->head_size);
}

static void write_cache(const runner *r, const attention_op *a, mx_array *x, int32_t first_part) {
    mx_matrix new_rows = {.parts = {as_heads(r, a, x)}};
    if (r->options.kv_type == KV_Q8) new_rows = mx_quantise(new_rows.parts[0], cache_layout(r, a));
    for (int part = 0; part < parts_each(r); part++) {
        mx_array *by_head = mx_swap_axes(new_rows.parts[part], 1, POSITION_AXIS);
        for (int32_t i = 0, row = 0; i < r->step->sequence_count; i++) {
            const step_sequence *s = &r->step->sequences[i];
            const lane *l = r->caches[attention_cache_kind(a)].of_sequence[i];
            mx_array **cached = &l->arrays[first_part + part];
            mx_array *update = mx_slice(by_head, POSITION_AXIS, row, s->token_count);
            mx_hold(cached, mx_overwrite(*cached, update, POSITION_AXIS, lane_row(l, s->position)));
            mx_want(*cached);
            row += s->token_count;
        }
    }
}

/* One query against an 8-bit cache, which MLX's fused attention cannot read. */
static mx_array *attend_to_codes(const attention_op *a, mx_array *q, const mx_matrix *keys,
                                 const mx_matrix *values, int32_t seen, const mx_array *sinks) {
    int32_t group = a->heads / a->kv_heads;
    q = mx_binary(MX_MULTIPLY, q, mx_scalar(MX_F16, a->scale));
    mx_array *scores = mx_product(mx_reshape(q, SHAPE(1, a->kv_heads, group, -1)), keys);
    if (sinks) {
        mx_array *both[] = {scores, mx_reshape(sinks, SHAPE(1, a->kv_heads, group, 1))};
        scores = mx_join(both, 2, -1);
    }
    mx_array *shares = mx_slice(mx_unary(MX_ROW_SOFTMAX, scores), -1, 0, seen);
    return mx_reshape(mx_blend_rows(shares, values), SHAPE(1, a->heads, 1, -1));
}

/* For `count` queries from `position` on. */
static mx_array *attend(const runner *r, value_id value, const lane *l, mx_array *q,
                        int32_t position, int32_t count) {
    const attention_op *a = &r->plan->ops[value].attention;
    const prepared_op *prepared = &r->ops[value];
    int32_t first = a->window ? (int32_t)max64(position + 1 - a->window, 0) : 0;
    int32_t seen = position + count - first;
    mx_matrix keys = {.layout = cache_layout(r, a)}, values = keys;
    mx_array *const *cached = l->arrays + prepared->first_part;
    for (int part = 0; part < parts_each(r); part++) {
        keys.parts[part] = mx_slice(cached[part], POSITION_AXIS, lane_row(l, first), seen);
        values.parts[part] =
            mx_slice(cached[parts_each(r) + part], POSITION_AXIS, lane_row(l, first), seen);
    }
    const mx_array *sinks = prepared->constants[0];
    if (r->options.kv_type == KV_Q8 && count == 1)
        return attend_to_codes(a, q, &keys, &values, seen, sinks);
    return mx_attention(q, mx_dequantise(&keys, MX_F16), mx_dequantise(&values, MX_F16), a->scale,
                        a->window, sinks);
}

/* Metal's fused kernel takes many queries only for heads of these sizes. For others MLX forms all
 * the scores, so the queries are cut into runs that have no more than MOST_SCORES. */
static int32_t most_queries(const runner *r, const attention_op *a, const step_sequence *s) {
    enum { MOST_SCORES = 1 << 27 };
    static const int32_t fused_sizes[] = {64, 72, 80, 96, 128};
    for (size_t i = 0; i < COUNT_OF(fused_sizes); i++)
        if (cached_size(r, a) == fused_sizes[i]) return s->token_count;
    int64_t seen = (a->window ? min64(a->window, s->position) : s->position) + s->token_count;
    return (int32_t)max64(MOST_SCORES / (seen * a->heads), 1);
}

mx_array *attention_run(runner *r, value_id value) {
    const attention_op *a = &r->plan->ops[value].attention;
    if (!a->borrows_cache) {
        write_cache(r, a, input_of(r, value, 1), r->ops[value].first_part);
        write_cache(r, a, input_of(r, value, 2), r->ops[value].first_part + parts_each(r));
    }
    mx_array *q = mx_swap_axes(as_heads(r, a, input_of(r, value, 0)), 1, POSITION_AXIS);
    int32_t piece_count = 0, row = 0;
    for (int32_t i = 0; i < r->step->sequence_count; i++) {
        const step_sequence *s = &r->step->sequences[i];
        const lane *l = r->caches[attention_cache_kind(a)].of_sequence[i];
        for (int32_t done = 0, count; done < s->token_count; done += count, row += count) {
            count = (int32_t)min64(most_queries(r, a, s), s->token_count - done);
            mx_array *queries = mx_slice(q, POSITION_AXIS, row, count);
            mx_array *out = attend(r, value, l, queries, s->position + done, count);
            r->pieces[piece_count++] = mx_swap_axes(out, 1, POSITION_AXIS);
        }
    }
    mx_array *out = mx_slice(mx_join(r->pieces, piece_count, 1), -1, 0, a->head_size);
    return mx_reshape(out, SHAPE(row, -1));
}
