/* LFM2 and LFM2.5. Most layers mix tokens by a short convolution between two gates; the others have
 * attention. The feed-forward is dense or, after the first layers, routed experts. */
#include <math.h>

#include "base/json.h"
#include "models/experts.h"
#include "models/recurrent.h"

static const activation product = {.kind = ACTIVATION_IDENTITY};

/* C * convolution(B * x) */
static value_id short_convolution(decoder *d, value_id x) {
    loader *l = d->loader;
    int32_t width = d->traits->width;
    names filters = {"conv.conv", "shortconv.conv"};
    bool has_biases = recurrent_has_bias(d, "conv_bias", filters, false);
    enum { B, C, X };
    value_id pieces[PROJECTION_PIECES];
    recurrent_project(d, x, (names){"conv.in_proj", "shortconv.in_proj"}, has_biases,
                      (int32_t[]){width, width, width}, pieces);
    x = plan_gate(&l->builder, pieces[B], pieces[X], product);
    x = recurrent_convolve(d, x, width, filters,
                           loader_setting(l, (names){"conv_L_cache", "shortconv.l_cache"}),
                           has_biases, (convolution_op){.is_linear = true});
    x = plan_gate(&l->builder, pieces[C], x, product);
    return decoder_linear(d, x, (names){"conv.out_proj", "shortconv.out_proj"}, width, width,
                          has_biases ? BIAS_REQUIRED : BIAS_NONE);
}

static value_id attention(decoder *d, value_id x) {
    int32_t size = d->attention.head_size;
    projections p = decoder_project(d, x, BIAS_NONE);
    p.q = decoder_norm(d, p.q, (names){"self_attn.q_layernorm", "attn_q_norm"}, size);
    p.k = decoder_norm(d, p.k, (names){"self_attn.k_layernorm", "attn_k_norm"}, size);
    return decoder_linear(d, decoder_attend(d, p), (names){"self_attn.out_proj", "attn_output"},
                          d->traits->width, (int64_t)d->attention.heads * size, BIAS_NONE);
}

/* The first models list their attention layers by number. */
static bool attends(decoder *d) {
    loader *l = d->loader;
    if (l->is_gguf) return recurrent_gguf_layer_attends(d);
    setting numbers = loader_setting(l, (names){"full_attn_idxs", NULL});
    if (d->pattern.list.value || !numbers.value) return d->is_full_layer;
    if (!json_object_is_type(numbers.value, json_type_array)) loader_reject(l, numbers, "a list");
    for (size_t i = 0; i < json_length(numbers.value); i++)
        if (json_object_get_int(json_object_array_get_idx(numbers.value, i)) == l->builder.layer)
            return true;
    return false;
}

static value_id mix_tokens(decoder *d, value_id x) {
    bool is_attention = attends(d);
    recurrent_note_layer(d, is_attention);
    notes_item(d->loader, (names){"layer_types", NULL},
               json_object_new_string(is_attention ? "full_attention" : "conv"));
    return is_attention ? attention(d, x) : short_convolution(d, x);
}

/* ---- Feed-forward ---- */

static value_id dense(decoder *d, value_id x, int64_t ffn_width) {
    int32_t width = d->traits->width;
    gated_ffn_op ffn = {.activation = d->activation};
    ffn.gate = decoder_matrix(d, (names){"feed_forward.w1", "ffn_gate"}, ffn_width, width);
    ffn.up = decoder_matrix(d, (names){"feed_forward.w3", "ffn_up"}, ffn_width, width);
    ffn.down = decoder_matrix(d, (names){"feed_forward.w2", "ffn_down"}, width, ffn_width);
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

/* config.json states a width from which the real one is worked out, as the first Llama's did. */
static int64_t adjusted_width(decoder *d) {
    loader *l = d->loader;
    setting stated = loader_setting(l, (names){"block_ff_dim", NULL});
    double width = stated.value ? loader_count(l, stated, REQUIRED) : decoder_ffn_width(d);
    if (!loader_flag(l, loader_setting(l, (names){"block_auto_adjust_ff_dim", NULL}), !l->is_gguf))
        return (int64_t)width;
    width = floor(2 * width / 3);
    setting factor = loader_setting(l, (names){"block_ffn_dim_multiplier", NULL});
    if (factor.value) {
        double multiple =
            loader_count(l, loader_setting(l, (names){"block_multiple_of", NULL}), 256);
        width = multiple * ceil(floor(loader_positive(l, factor, 1) * width) / multiple);
    }
    return (int64_t)fmax(1, fmin(width, INT32_MAX));
}

static value_id adjusted_dense(decoder *d, value_id x) {
    int64_t width = adjusted_width(d);
    notes_count(d->loader, (names){"intermediate_size", "feed_forward_length"}, width);
    notes_flag(d->loader, (names){"block_auto_adjust_ff_dim", NULL}, false);
    return dense(d, x, width);
}

static value_id dense_or_mixture(decoder *d, value_id x) {
    loader *l = d->loader;
    int32_t dense_width = decoder_ffn_width(d);
    setting leading = loader_setting(l, (names){"num_dense_layers", "leading_dense_block_count"});
    if (l->builder.layer < loader_count_or_zero(l, leading)) return dense(d, x, dense_width);

    int32_t ffn_width = decoder_count(d, "moe_intermediate_size", "expert_feed_forward_length");
    expert_set set = experts_new(d, "num_experts_per_tok", ffn_width);
    experts_read(d, &set, "feed_forward.experts");
    notes_experts(l, EXPERTS_NUMBERED);
    value_id logits = experts_route(d, x, &set, "feed_forward.gate", BIAS_NONE);
    bool has_biases = recurrent_has_bias(d, "use_expert_bias", (names){NULL, "exp_probs_b"}, true);
    router_rules rules = {.sigmoid_scores = true,
                          .renormalises = true,
                          .choice_biases = has_biases ? "feed_forward.expert_bias" : NULL};
    return plan_experts(&l->builder, x, logits, experts_read_router(d, &set, rules));
}

/* ---- The whole model ---- */

/* Whatever its name suggests, it comes last. */
static value_id final_norm(decoder *d, value_id x) {
    return decoder_norm(d, x, (names){"embedding_norm", "token_embd_norm"}, d->traits->width);
}

static void build(decoder *d, layer_part *feed_forward) {
    loader *l = d->loader;
    d->epsilon_name.hugging_face = "norm_eps";
    decoder_read_settings(d, "{'norm_eps': 1e-5, 'rope_theta': 1e6, 'tie_word_embeddings': true, "
                             "'conv_L_cache': 3, 'block_ffn_dim_multiplier': 1, "
                             "'num_dense_layers': 2, 'num_experts_per_tok': 4}");
    setting window = loader_setting(l, (names){NULL, "attention.sliding_window"});
    if (loader_count_or_zero(l, window)) loader_refuse(l, window, "windows in this family");
    d->pattern.list = loader_setting(l, (names){"layer_types", NULL});
    d->pattern.other_type = "conv";

    int32_t width = d->traits->width;
    value_id residual = decoder_embed(d);
    while (decoder_next_layer(d)) {
        value_id x = decoder_norm(d, residual, (names){"operator_norm", "attn_norm"}, width);
        residual = plan_add(&l->builder, residual, mix_tokens(d, x));
        x = decoder_norm(d, residual, (names){"ffn_norm", "ffn_norm"}, width);
        residual = plan_add(&l->builder, residual, feed_forward(d, x));
    }
    decoder_finish_with(d, residual, final_norm);
}

void lfm2_build(decoder *d) { build(d, adjusted_dense); }

void lfm2_moe_build(decoder *d) { build(d, dense_or_mixture); }
