#include "models/latent.h"

#include <math.h>

#include "base/common.h"

/* The two norms inside take this, whatever the model's others do. */
static const float INNER_EPSILON = 1e-6F;

/* A head's query and key are `plain` columns and then `rotary` ones. */
typedef struct latent_sizes {
    int32_t heads, plain, rotary, value;
    int32_t latent, query_rank; /* the last is 0 if the queries come from one matrix */
} latent_sizes;

static int32_t read_size(loader *l, setting s) {
    int32_t size = loader_count(l, s, REQUIRED);
    if (size > MAX_HEAD_SIZE) loader_reject(l, s, "at most 4096");
    return (int32_t)min64(size, MAX_HEAD_SIZE);
}

/* Files from before the matrices were split have a head's own sizes under the usual keys. */
static setting head_setting(const loader *l, const char *key, const char *older_key) {
    setting s = loader_setting(l, (names){NULL, key});
    return s.value ? s : loader_setting(l, (names){NULL, older_key});
}

static latent_sizes read_sizes(decoder *d) {
    loader *l = d->loader;
    latent_sizes s = {.heads = d->attention.heads};
    s.latent = read_size(l, loader_setting(l, (names){"kv_lora_rank", "attention.kv_lora_rank"}));
    s.query_rank =
        loader_count_or_zero(l, loader_setting(l, (names){"q_lora_rank", "attention.q_lora_rank"}));
    setting rotary = loader_setting(l, (names){"qk_rope_head_dim", "rope.dimension_count"});
    s.rotary = read_size(l, rotary);
    if (l->is_gguf) {
        s.plain = read_size(l, head_setting(l, "attention.key_length_mla", "attention.key_length"));
        s.plain -= s.rotary;
        s.value =
            read_size(l, head_setting(l, "attention.value_length_mla", "attention.value_length"));
    } else {
        s.plain = read_size(l, loader_setting(l, (names){"qk_nope_head_dim", NULL}));
        s.value = read_size(l, loader_setting(l, (names){"v_head_dim", NULL}));
    }
    if (s.plain < 1 || s.rotary % 2 != 0) loader_reject(l, rotary, "even, and less than a head");
    notes_count(l, (names){"qk_nope_head_dim", NULL}, s.plain);
    notes_count(l, (names){"qk_rope_head_dim", NULL}, s.rotary);
    notes_count(l, (names){NULL, "attention.key_length_mla"}, s.plain + s.rotary);
    notes_count(l, (names){"v_head_dim", "attention.value_length_mla"}, s.value);
    d->traits->kv_heads = 1;
    d->traits->head_size = s.plain + s.rotary;
    return s;
}

/* ---- The heads' matrices ---- */

typedef struct head_matrices {
    head_linear_op to_latent, to_values;
} head_matrices;

static weight read_stack(decoder *d, names part, int32_t heads, int32_t rows, int32_t columns) {
    weight all = loader_weight(d->loader, decoder_name(d, part, ".weight").text,
                               (tensor_shape){3, {heads, rows, columns}});
    loader_refuse_column_order(d->loader, &all, "latent attention");
    return all;
}

/* GGUF and mlx-lm keep the two apart. Others have one matrix from the latent to each head's key and
 * value, whose key rows serve here as columns. */
static head_matrices read_head_matrices(decoder *d, latent_sizes s) {
    loader *l = d->loader;
    names key_name = {"self_attn.embed_q", "attn_k_b"};
    bool is_split = decoder_has(d, key_name, ".weight");
    weight keys, values;
    if (is_split) {
        keys = read_stack(d, key_name, s.heads, s.latent, s.plain);
        values =
            read_stack(d, (names){"self_attn.unembed_out", "attn_v_b"}, s.heads, s.value, s.latent);
    } else {
        keys = values = decoder_matrix(d, (names){"self_attn.kv_b_proj", "attn_kv_b"},
                                       (int64_t)s.heads * (s.plain + s.value), s.latent);
        loader_refuse_column_order(l, &keys, "latent attention");
    }
    weight *all = plan_new_weights(&l->builder, 3 * s.heads);
    if (l->builder.failed) return (head_matrices){0};
    weight *to_latent = all, *to_values = all + s.heads, *key_rows = to_values + s.heads;
    for (int64_t head = 0; head < s.heads; head++) {
        if (is_split) {
            to_latent[head] = weight_pick_rows(keys, head * s.latent, s.latent, 1);
            to_values[head] = weight_pick_rows(values, head * s.value, s.value, 1);
        } else {
            int64_t first = head * (s.plain + s.value);
            key_rows[head] = weight_pick_rows(keys, first, s.plain, 1);
            to_latent[head] = weight_transpose(&key_rows[head]);
            to_values[head] = weight_pick_rows(values, first + s.plain, s.value, 1);
        }
    }
    return (head_matrices){{to_latent, s.heads}, {to_values, s.heads}};
}

/* ---- Ops ---- */

static value_id inner_norm(decoder *d, value_id x, names part, int32_t width) {
    float usual = d->epsilon;
    d->epsilon = INNER_EPSILON;
    x = decoder_norm(d, x, part, width);
    d->epsilon = usual;
    return x;
}

static value_id rotate(decoder *d, value_id x, int32_t size) {
    loader *l = d->loader;
    rotary_op *rotary = &d->rotaries[0];
    if (!rotary->head_size) {
        *rotary = rotary_read(l, d->rotary_defaults, false, size, &d->traits->context);
        rotary->adjacent_pairs =
            loader_flag(l, loader_setting(l, (names){"rope_interleave", NULL}), true);
    }
    return plan_rotary(&l->builder, x, *rotary);
}

static value_id slice(decoder *d, value_id x, int32_t first, int32_t count, int32_t period) {
    return plan_slice(&d->loader->builder, x, (slice_op){first, count, period, NULL});
}

value_id latent_attention(decoder *d, value_id x) {
    loader *l = d->loader;
    plan_builder *builder = &l->builder;
    latent_sizes s = read_sizes(d);
    if (builder->failed) return x;
    int32_t width = d->traits->width, head = s.plain + s.rotary, row = s.latent + s.rotary;

    value_id kv = decoder_linear(d, x, (names){"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                                 row, width, BIAS_OPTIONAL);
    names query_name = QUERY_NAMES;
    if (s.query_rank) {
        x = decoder_linear(d, x, (names){"self_attn.q_a_proj", "attn_q_a"}, s.query_rank, width,
                           BIAS_OPTIONAL);
        x = inner_norm(d, x, (names){"self_attn.q_a_layernorm", "attn_q_a_norm"}, s.query_rank);
        query_name = (names){"self_attn.q_b_proj", "attn_q_b"};
    }
    value_id q = decoder_linear(d, x, query_name, (int64_t)s.heads * head,
                                s.query_rank ? s.query_rank : width, BIAS_NONE);
    head_matrices matrices = read_head_matrices(d, s);

    latent_inputs inputs;
    inputs.q = plan_head_linear(builder, slice(d, q, 0, s.plain, head), matrices.to_latent);
    inputs.rotary_q = rotate(d, slice(d, q, s.plain, s.rotary, head), s.rotary);
    inputs.latent = inner_norm(d, slice(d, kv, 0, s.latent, row),
                               (names){"self_attn.kv_a_layernorm", "attn_kv_a_norm"}, s.latent);
    inputs.rotary_key = rotate(d, slice(d, kv, s.latent, s.rotary, row), s.rotary);
    float scale = (float)(rotary_score_gain(l, d->rotary_defaults) / sqrt(head));
    x = plan_latent_attention(builder, inputs, (latent_op){s.heads, s.latent, s.rotary, scale});
    x = plan_head_linear(builder, x, matrices.to_values);
    return decoder_linear(d, x, (names){"self_attn.o_proj", "attn_output"}, width,
                          (int64_t)s.heads * s.value, BIAS_OPTIONAL);
}
