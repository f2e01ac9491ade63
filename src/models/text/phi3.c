/* Phi-3, Phi-3.5 and Phi-4: Llama's layers, with Q, K and V in one tensor, and gate and up in
 * another. */
#include "models/decoder.h"

static value_id attention(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    int64_t q_rows = (int64_t)d->attention.heads * d->attention.head_size;
    int64_t kv_rows = (int64_t)d->attention.kv_heads * d->attention.head_size;
    weight all = decoder_matrix(d, (names){"self_attn.qkv_proj", "attn_qkv"}, q_rows + 2 * kv_rows,
                                d->traits->width);
    linear_op q = {.matrix = weight_pick_rows(all, 0, q_rows, 1)};
    linear_op k = {.matrix = weight_pick_rows(all, q_rows, kv_rows, 1)};
    linear_op v = {.matrix = weight_pick_rows(all, q_rows + kv_rows, kv_rows, 1)};
    projections p;
    p.q = plan_linear(builder, x, q);
    p.k = plan_linear(builder, x, k);
    p.v = plan_linear(builder, x, v);
    return decoder_from_heads(d, decoder_attend(d, p), BIAS_NONE);
}

static value_id feed_forward(decoder *d, value_id x) {
    int64_t width = d->traits->width, ffn_width = decoder_ffn_width(d);
    weight both = decoder_matrix(d, (names){"mlp.gate_up_proj", "ffn_up"}, 2 * ffn_width, width);
    gated_ffn_op ffn = {.gate = weight_pick_rows(both, 0, ffn_width, 1),
                        .up = weight_pick_rows(both, ffn_width, ffn_width, 1),
                        .activation = d->activation};
    ffn.down = decoder_matrix(d, (names){"mlp.down_proj", "ffn_down"}, width, ffn_width);
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

void phi3_build(decoder *d) {
    loader *l = d->loader;
    d->rotary_defaults.may_be_partial = true;
    decoder_read_settings(d, "{'rms_norm_eps': 1e-5}");
    /* Every layer has the window. The long-context models state one that their context never
     * fills. */
    setting window = loader_setting(l, (names){"sliding_window", "attention.sliding_window"});
    d->window = loader_count_or_zero(l, window);
    if (d->window > 0 && d->window < d->traits->context) d->pattern.period = 0;
    decoder_build(d, attention, feed_forward);
}
