/* Muse Glimmer: a norm on both sides of each part of a layer, and a gate on attention's output.
 * Three layers of four have a window, and only those rotate. */
#include <string.h>

#include "base/common.h"
#include "models/decoder.h"

enum { PERIOD = 4 };

static const char defaults[] =
    "{'head_dim': 128, 'num_key_value_heads': 2, 'rms_norm_eps': 1e-5, 'sliding_window': 2048,"
    " 'final_logit_softcapping': 20, 'output_multiplier': 0.19611613513818404}";

static norm_op even_norm(decoder *d, int32_t group, float gain) {
    float *gains = plan_new_floats(&d->loader->builder, group);
    for (int32_t i = 0; gains && i < group; i++) gains[i] = gain;
    return (norm_op){gains, group, d->epsilon};
}

/* Only GGUF has gains for the heads: qk_scale_factor for each of a query's columns, and ones. */
static value_id norm_heads(decoder *d, value_id x, const char *part, const char *gain_key) {
    loader *l = d->loader;
    names name = {NULL, part}, gain_name = {gain_key, NULL};
    int32_t size = d->attention.head_size;
    if (!l->is_gguf) {
        double gain = gain_key ? loader_positive(l, loader_setting(l, gain_name), 3.87) : 1;
        norm_op norm = even_norm(d, size, (float)gain);
        decoder_imply_vector(d, part, norm.gains, size);
        return plan_norm(&l->builder, x, norm);
    }
    const float *gains = decoder_vector(d, name, ".weight", size);
    if (gains && gain_key) notes_json(l, gain_name, json_object_new_double(gains[0]));
    return plan_norm(&l->builder, x, (norm_op){gains, size, d->epsilon});
}

/* Where config.json does not list them, the full layers are counted from the last. */
static bool is_usually_full(const decoder *d) {
    return (d->traits->layers - 1 - d->loader->builder.layer) % PERIOD == 0;
}

/* transformers reads only whether an item of layer_rope_theta is zero. */
static bool rotates(decoder *d) {
    loader *l = d->loader;
    if (l->is_gguf) return !d->is_full_layer;
    setting bases = loader_setting(l, (names){"layer_rope_theta", NULL});
    if (!bases.value) return !is_usually_full(d);
    return json_object_get_double(loader_for_layer(l, bases, l->builder.layer).value) != 0;
}

static value_id attention(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    projections p = decoder_project(d, x, BIAS_OPTIONAL);
    value_id gate = decoder_linear(d, x, (names){"self_attn.gate_proj", "attn_gate"},
                                   (int64_t)d->attention.heads * d->attention.head_size,
                                   d->traits->width, BIAS_NONE);
    p.q = norm_heads(d, p.q, "attn_q_norm", "qk_scale_factor");
    p.k = norm_heads(d, p.k, "attn_k_norm", NULL);
    x = rotates(d) ? decoder_attend(d, p) : plan_attention(builder, p.q, p.k, p.v, d->attention);
    x = plan_gate(builder, gate, x, (activation){.kind = ACTIVATION_SIGMOID});
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

/* Adds a part's result, behind a norm with an epsilon of its own. */
static value_id join(decoder *d, value_id residual, value_id x, names norm) {
    loader *l = d->loader;
    float usual = d->epsilon;
    d->epsilon = (float)loader_positive(l, loader_setting(l, (names){"post_norm_eps", NULL}), 1e-8);
    x = decoder_norm(d, x, norm, d->traits->width);
    d->epsilon = usual;
    return plan_add(&l->builder, residual, x);
}

/* Unlike the layers' gains, these are stored as they are used. */
static value_id final_norm(decoder *d, value_id x) {
    int32_t width = d->traits->width;
    const float *gains = decoder_vector(d, (names){"norm", "output_norm"}, ".weight", width);
    return plan_norm(&d->loader->builder, x, (norm_op){gains, width, d->epsilon});
}

static void read_settings(decoder *d) {
    loader *l = d->loader;
    d->gain_offset = 1;
    d->rotary_defaults.adjacent_pairs = true;
    decoder_read_settings(d, defaults);
    decoder_read_alternating_windows(d, PERIOD);
    setting function = loader_setting(l, (names){"hidden_activation", NULL});
    if (strcmp(loader_text(l, function, "silu"), "silu") != 0)
        loader_refuse(l, function, "that activation in this family");
    setting sliding_base = loader_setting(l, (names){NULL, "rope.freq_base_swa"});
    setting base = loader_setting(l, (names){NULL, "rope.freq_base"});
    if (sliding_base.value && !json_object_equal(sliding_base.value, base.value))
        loader_refuse(l, sliding_base, "a second rotary base in this family");
    notes_text(l, (names){"model_type", NULL}, "muse_glimmer_text");
    if (l->notes) l->notes->whole_class = "MuseGlimmerForConditionalGeneration";
}

static void note_rotation(decoder *d) {
    loader *l = d->loader;
    if (!l->notes) return;
    double base = rotates(d) ? l->notes->rotaries[0].base : 0;
    notes_item(l, (names){"layer_rope_theta", NULL}, json_object_new_double(base));
}

void muse_glimmer_build(decoder *d) {
    loader *l = d->loader;
    read_settings(d);
    int32_t width = d->traits->width;
    value_id residual = decoder_embed(d);
    if (l->builder.failed) return;
    residual = plan_norm(&l->builder, residual, even_norm(d, width, 1));
    while (decoder_next_layer(d)) {
        if (!l->is_gguf && !d->pattern.list.value) {
            d->is_full_layer = is_usually_full(d);
            d->attention.window = d->is_full_layer ? 0 : (int32_t)min64(d->window, MAX_CONTEXT);
        }
        value_id x = decoder_norm(d, residual, (names){"input_layernorm", "attn_norm"}, width);
        residual = join(d, residual, attention(d, x),
                        (names){"post_attention_layernorm", "post_attention_norm"});
        note_rotation(d);
        x = decoder_norm(d, residual, (names){"pre_feedforward_layernorm", "ffn_norm"}, width);
        residual = join(d, residual, decoder_feed_forward(d, x),
                        (names){"post_feedforward_layernorm", "post_ffw_norm"});
    }
    value_id logits = decoder_finish_with(d, residual, final_norm);
    setting factor = loader_setting(l, (names){"output_multiplier", "logit_scale"});
    setting cap = loader_setting(l, (names){"final_logit_softcapping", "final_logit_softcapping"});
    scale_op scale = {.factor = (float)loader_positive(l, factor, REQUIRED)};
    if (json_object_get_boolean(cap.value)) scale.cap = (float)loader_positive(l, cap, REQUIRED);
    plan_scale(&l->builder, logits, scale);
}
