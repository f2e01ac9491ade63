/* Gemma 1 to 3. The first has Llama's layers; the others a norm on both sides of each part. Gemma 2
 * has every other layer within a window, and caps its attention scores. Gemma 3 has five of six,
 * and normalises its heads. */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "models/text/gemma.h"

/* The files with a vision tower leave out whatever equals these. */
static const char gemma3_defaults[] =
    "{'vocab_size': 262208, 'hidden_size': 2304, 'intermediate_size': 9216,"
    " 'num_hidden_layers': 26, 'num_attention_heads': 8, 'num_key_value_heads': 4,"
    " 'head_dim': 256, 'max_position_embeddings': 131072, 'tie_word_embeddings': true,"
    " 'query_pre_attn_scalar': 256, 'sliding_window': 4096, 'rope_theta': 1e6,"
    " 'rope.freq_base': 1e6}";

static const char gemma2_defaults[] =
    "{'head_dim': 256, 'tie_word_embeddings': true, 'query_pre_attn_scalar': 256,"
    " 'sliding_window': 4096, 'attention.sliding_window': 4096, 'attn_logit_softcapping': 50,"
    " 'final_logit_softcapping': 30}";

void gemma_read_settings(decoder *d, const char *defaults) {
    d->activation.kind = ACTIVATION_GELU;
    d->rotary_defaults.differs_by_layer = true;
    decoder_read_settings(d, defaults);
    decoder_read_alternating_windows(d, 6);
}

/* The factor has the precision of the weights. Gemma is published in BF16, which is therefore what
 * a quantised table or a GGUF in F16 was made from. */
value_id gemma_scale_embeddings(decoder *d, value_id x, const weight *table, int32_t width) {
    float factor = sqrtf((float)width);
    if (table->type == TYPE_F16 && !d->loader->is_gguf)
        factor = float_from_f16(f16_from_float(factor));
    else if (table->type != TYPE_F32)
        factor = float_from_bf16(bf16_from_float(factor));
    return plan_scale(&d->loader->builder, x, (scale_op){.factor = factor});
}

value_id gemma_norm(decoder *d, value_id x, const char *hugging_face, const char *gguf) {
    return decoder_norm(d, x, (names){hugging_face, gguf}, d->traits->width);
}

void gemma_finish(decoder *d, value_id residual) {
    loader *l = d->loader;
    value_id logits = decoder_finish(d, residual);
    setting cap = loader_setting(l, (names){"final_logit_softcapping", "final_logit_softcapping"});
    if (json_object_get_boolean(cap.value) && !d->traits->is_encoder)
        plan_scale(&l->builder, logits, (scale_op){1, (float)loader_positive(l, cap, REQUIRED)});
}

/* GGUF lacks the setting. It is the head size, except in the 27B model, known by its depth. */
static double score_divisor(decoder *d, int32_t layers_of_27b) {
    loader *l = d->loader;
    const model_traits *t = d->traits;
    double usual = t->layers == layers_of_27b ? (double)t->width / t->heads : t->head_size;
    names name = {"query_pre_attn_scalar", NULL};
    double square = loader_positive(l, loader_setting(l, name), usual);
    notes_count(l, name, llround(square));
    return sqrt(square);
}

static void build(decoder *d, bool norms_heads) {
    plan_builder *builder = &d->loader->builder;
    value_id residual = decoder_embed(d);
    residual = gemma_scale_embeddings(d, residual, &d->table, d->traits->width);
    while (decoder_next_layer(d)) {
        value_id x = gemma_norm(d, residual, "input_layernorm", "attn_norm");
        projections p = decoder_project(d, x, BIAS_OPTIONAL);
        x = decoder_attend(d, norms_heads ? decoder_norm_heads(d, p) : p);
        x = decoder_from_heads(d, x, BIAS_OPTIONAL);
        x = gemma_norm(d, x, "post_attention_layernorm", "post_attention_norm");
        residual = plan_add(builder, residual, x);

        x = gemma_norm(d, residual, "pre_feedforward_layernorm", "ffn_norm");
        x = gemma_norm(d, decoder_feed_forward(d, x), "post_feedforward_layernorm",
                       "post_ffw_norm");
        residual = plan_add(builder, residual, x);
    }
    gemma_finish(d, residual);
}

static value_id plain_attention(decoder *d, value_id x) {
    x = decoder_attend(d, decoder_project(d, x, BIAS_OPTIONAL));
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

void gemma_build(decoder *d) {
    loader *l = d->loader;
    d->gain_offset = 1;
    d->activation.kind = ACTIVATION_GELU;
    decoder_read_settings(d, "{'head_dim': 256, 'tie_word_embeddings': true}");
    /* Its published "gelu" means the usual approximation. */
    setting named = loader_setting(l, (names){"hidden_act", NULL});
    const char *function = loader_text(l, named, "gelu");
    if (strcmp(function, "gelu") != 0 && strcmp(function, "gelu_pytorch_tanh") != 0)
        loader_refuse(l, named, "that activation in this family");
    value_id residual = decoder_embed(d);
    residual = gemma_scale_embeddings(d, residual, &d->table, d->traits->width);
    while (decoder_next_layer(d))
        residual = decoder_layer(d, residual, plain_attention, decoder_feed_forward);
    decoder_finish(d, residual);
}

void gemma2_build(decoder *d) {
    loader *l = d->loader;
    d->gain_offset = 1;
    d->activation.kind = ACTIVATION_GELU;
    decoder_read_settings(d, gemma2_defaults);
    decoder_read_alternating_windows(d, 2);
    d->attention.scale = (float)(1 / score_divisor(d, 46));
    setting cap = loader_setting(l, (names){"attn_logit_softcapping", "attn_logit_softcapping"});
    if (json_object_get_boolean(cap.value))
        d->attention.cap = (float)loader_positive(l, cap, REQUIRED);
    build(d, false);
}

/* EmbeddingGemma. Ollama's first files call it gemma3, and are known by their dense layers. */
static bool attends_both_ways(const loader *l) {
    if (l->is_gguf)
        return strcmp(l->architecture, "gemma-embedding") == 0 || loader_has(l, "dense.0.weight");
    const json_object *flag = loader_setting(l, (names){"use_bidirectional_attention", NULL}).value;
    return json_object_is_type(flag, json_type_boolean) && json_object_get_boolean(flag);
}

void gemma3_build(decoder *d) {
    d->traits->is_encoder = d->loader->builder.rounds_matrices = attends_both_ways(d->loader);
    if (d->traits->is_encoder && d->loader->notes)
        d->loader->notes->architecture.gguf = "gemma-embedding";
    d->gain_offset = 1;
    notes_text(d->loader, (names){"model_type", NULL}, "gemma3_text");
    gemma_read_settings(d, gemma3_defaults);
    d->attention.scale = (float)(1 / score_divisor(d, 62));
    build(d, true);
}
