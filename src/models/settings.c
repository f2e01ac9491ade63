/* The settings that every decoder has, and the kinds of its layers. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/decoder.h"

enum { MAX_LAYERS = 1024 }; /* preparing a plan takes time in the square of its length */

decoder decoder_start(loader *l, model_traits *traits) {
    l->builder.layer = -1;
    return (decoder){.loader = l,
                     .traits = traits,
                     .activation = {.kind = ACTIVATION_SILU},
                     .ffn_norm = {"post_attention_layernorm", "ffn_norm"},
                     .epsilon_name = {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
                     .table_name = "embed_tokens",
                     .layers_name = "layers",
                     .pattern = {.period = 1},
                     .context_limit = MAX_CONTEXT};
}

int32_t decoder_count(decoder *d, const char *hugging_face, const char *gguf) {
    return loader_count(d->loader, loader_setting(d->loader, (names){hugging_face, gguf}),
                        REQUIRED);
}

static void refuse_other_activations(decoder *d) {
    loader *l = d->loader;
    bool is_gelu = d->activation.kind == ACTIVATION_GELU;
    setting named = loader_setting(l, (names){is_gelu ? "hidden_activation" : "hidden_act", NULL});
    const char *usual = is_gelu ? "gelu_pytorch_tanh" : "silu";
    const char *function = loader_text(l, named, usual);
    if (strcmp(function, usual) != 0 && strcmp(function, is_gelu ? "gelu_new" : "swish") != 0)
        loader_refuse(l, named, "that activation in this family");
}

static void refuse_both_directions(loader *l) {
    setting causal = loader_setting(l, (names){"is_causal", "attention.causal"});
    if (!loader_flag(l, causal, true)) loader_refuse(l, causal, "attention in both directions");
    setting both = loader_setting(l, (names){"use_bidirectional_attention", NULL});
    if (json_object_get_boolean(both.value) &&
        strcmp(json_object_get_string(both.value), "vision") != 0)
        loader_refuse(l, both, "attention in both directions");
}

static void refuse_other_mathematics(loader *l) {
    /* Each is off when absent, false or zero. */
    static const struct {
        names name;
        const char *feature;
    } switches[] = {
        {{"mlp_bias", NULL}, "feed-forward biases"},
        {{"attn_logit_softcapping", "attn_logit_softcapping"}, "capped attention scores"},
        {{NULL, "attention.clamp_kqv"}, "clamped attention"},
        {{NULL, "attention.max_alibi_bias"}, "ALiBi"},
        {{NULL, "attention.scale"}, "a custom attention scale"},
    };
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        setting s = loader_setting(l, switches[i].name);
        if (json_object_get_boolean(s.value) && !json_get(l->defaults, loader_name(l, s.name)))
            loader_refuse(l, s, switches[i].feature);
    }
}

/* A family lists the settings that may differ by layer in its defaults, as "per_layer_keys". */
static void refuse_other_layer_settings(loader *l) {
    setting layers = loader_setting(l, (names){"per_layer_config", NULL});
    if (!layers.value) return;
    if (!json_object_is_type(layers.value, json_type_object)) {
        loader_reject(l, layers, "an object");
        return;
    }
    const json_object *allowed = json_get(l->defaults, "per_layer_keys");
    json_object_iter layer, changed;
    json_object_object_foreachC(layers.value, layer) {
        if (!json_object_is_type(layer.val, json_type_object)) {
            loader_reject(l, layers, "an object of objects");
            return;
        }
        json_object_object_foreachC(layer.val, changed) {
            if (json_get(allowed, changed.key)) continue;
            loader_refuse(l, loader_member(layer.val, changed.key), "it in per_layer_config");
        }
    }
}

/* GGUF lists 0 for a layer without attention. The next that has some then stands in. */
static setting next_kv_heads(loader *l, setting kv_heads, int32_t layer) {
    setting own = loader_for_layer(l, kv_heads, layer);
    if (!l->is_gguf || own.value == kv_heads.value) return own;
    while (json_is_number(own.value) && json_object_get_double(own.value) == 0)
        own.value = json_object_array_get_idx(kv_heads.value, (size_t)++layer);
    return own;
}

void decoder_read_heads(decoder *d, setting kv_heads, setting head_size) {
    loader *l = d->loader;
    int32_t layer = (int32_t)max64(l->builder.layer, 0);
    setting heads = loader_setting(l, (names){"num_attention_heads", "attention.head_count"});
    attention_op a = {.heads = loader_count(l, heads, REQUIRED), .window = d->attention.window};
    a.kv_heads = loader_count(l, next_kv_heads(l, kv_heads, layer), a.heads);
    a.head_size = loader_count(l, head_size, d->traits->width / a.heads);
    if (a.heads > MAX_HEADS || a.heads % a.kv_heads != 0 || a.head_size < 2 ||
        a.head_size > MAX_HEAD_SIZE || a.head_size % 2 != 0) {
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "%s = %d and %s = %d, with heads of size %d, do not form a valid attention "
                    "layer; correct the settings, or download the model again",
                    heads.key, a.heads, kv_heads.key, a.kv_heads, a.head_size);
        a = (attention_op){.heads = 1, .kv_heads = 1, .head_size = 2};
    }
    a.scale = 1 / sqrtf((float)a.head_size);
    d->attention = a;
    if (layer > 0) return;
    d->traits->heads = a.heads;
    d->traits->kv_heads = a.kv_heads;
    d->traits->head_size = a.head_size;
}

/* GGUF need not state it, and its tokenizer may be shorter than the padded table. */
static int32_t read_vocabulary(decoder *d) {
    if (!d->loader->is_gguf) return decoder_count(d, "vocab_size", NULL);
    const tensor *table = model_file_find_tensor(d->loader->source, "token_embd.weight");
    return table ? (int32_t)min64(max64(table->shape[0], 1), INT32_MAX) : 1;
}

void decoder_read_settings(decoder *d, const char *defaults) {
    loader *l = d->loader;
    model_traits *traits = d->traits;
    loader_set_defaults(l, defaults);
    if (!d->reads_own_activation) refuse_other_activations(d);
    if (!traits->is_encoder) refuse_both_directions(l);
    refuse_other_mathematics(l);
    refuse_other_layer_settings(l);
    traits->vocabulary = read_vocabulary(d);
    traits->width = decoder_count(d, "hidden_size", "embedding_length");
    setting layers = loader_setting(l, (names){"num_hidden_layers", "block_count"});
    traits->layers = loader_count(l, layers, REQUIRED);
    if (traits->layers > MAX_LAYERS) loader_refuse(l, layers, "more than 1024 layers");
    traits->context = decoder_count(d, "max_position_embeddings", "context_length");
    setting epsilon = loader_setting(l, d->epsilon_name);
    d->epsilon = (float)loader_positive(l, epsilon, l->is_gguf ? REQUIRED : 1e-6);
    decoder_read_heads(d,
                       loader_setting(l, (names){"num_key_value_heads", "attention.head_count_kv"}),
                       loader_setting(l, (names){"head_dim", "attention.key_length"}));
}

int32_t decoder_ffn_width(decoder *d) {
    loader *l = d->loader;
    setting width = loader_setting(l, (names){"intermediate_size", "feed_forward_length"});
    return loader_count(l, loader_for_layer(l, width, l->builder.layer), REQUIRED);
}

void decoder_skip_prediction_layers(decoder *d) {
    loader *l = d->loader;
    setting extra = loader_setting(l, (names){"num_nextn_predict_layers", "nextn_predict_layers"});
    if (!extra.value) extra = loader_setting(l, (names){"num_mtp_layers", NULL});
    extra.name = (names){0}; /* not noted, as a converted model lacks them */
    int32_t count = loader_count_or_zero(l, extra);
    if (count > 64 || (l->is_gguf && count >= d->traits->layers))
        loader_reject(l, extra, "a few of the layers");
    if (l->status != LATHE_OK) return;
    if (l->is_gguf) d->traits->layers -= count;
    for (int32_t layer = d->traits->layers; count > 0; count--, layer++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "%s.%d.", l->is_gguf ? "blk" : "model.layers", layer);
        loader_skip(l, prefix);
    }
}

/* ---- Kinds of layer ---- */

static setting window_setting(const loader *l) {
    return loader_setting(l, (names){"sliding_window", "attention.sliding_window"});
}

void decoder_read_window(decoder *d) {
    loader *l = d->loader;
    int32_t window = loader_count_or_zero(l, window_setting(l));
    setting list = loader_setting(l, (names){"layer_types", "attention.sliding_window_pattern"});
    /* Other converters do not say which layers have it. Until it is full, none differ. */
    if (l->is_gguf && !json_length(list.value)) {
        if (window) d->context_limit = (int32_t)min64(window, MAX_CONTEXT);
        return;
    }
    d->window = window;
    d->pattern = (layer_pattern){.list = list, .other_type = "sliding_attention"};
}

void decoder_read_qwen_windows(decoder *d) {
    loader *l = d->loader;
    decoder_read_window(d);
    if (!loader_flag(l, loader_setting(l, (names){"use_sliding_window", NULL}), l->is_gguf))
        d->window = 0;
    notes_flag(l, (names){"use_sliding_window", NULL}, d->window);
    notes_count(l, (names){"max_window_layers", NULL}, 0);
    d->pattern.leading =
        loader_count_or_zero(l, loader_setting(l, (names){"max_window_layers", NULL}));
}

void decoder_read_alternating_windows(decoder *d, int32_t period) {
    loader *l = d->loader;
    setting rule =
        loader_setting(l, (names){"sliding_window_pattern", "attention.sliding_window_pattern"});
    bool is_list = json_object_is_type(rule.value, json_type_array);
    d->window = loader_count_or_zero(l, window_setting(l));
    /* A GGUF without a window has only full layers. */
    if (l->is_gguf && !d->window) return;
    d->pattern = (layer_pattern){
        .list = l->is_gguf && is_list ? rule : loader_setting(l, (names){"layer_types", NULL}),
        .period = is_list ? period : loader_count(l, rule, period),
        .other_type = "sliding_attention"};
}

static bool is_full_layer(decoder *d, int32_t layer) {
    loader *l = d->loader;
    const layer_pattern *pattern = &d->pattern;
    if (!pattern->list.value)
        return layer < pattern->leading ||
               (pattern->period && (layer + !pattern->starts_full) % pattern->period == 0);
    setting type = loader_for_layer(l, pattern->list, layer);
    if (l->is_gguf) return !json_object_get_boolean(type.value);
    const char *name = loader_text(l, type, "");
    if (strcmp(name, "full_attention") == 0) return true;
    if (pattern->full_type && strcmp(name, pattern->full_type) == 0) return true;
    if (strcmp(name, pattern->other_type) != 0) loader_refuse(l, type, "that kind of layer");
    return false;
}

bool decoder_next_layer(decoder *d) {
    plan_builder *builder = &d->loader->builder;
    if (builder->failed || ++builder->layer == d->traits->layers) return false;
    d->is_full_layer = is_full_layer(d, builder->layer);
    d->attention.window = d->is_full_layer ? 0 : (int32_t)min64(d->window, MAX_CONTEXT);
    return !builder->failed;
}
