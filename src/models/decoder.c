#include "models/decoder.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/rotary.h"

/* Far above any real model; they keep products of sizes within 32 bits. */
enum { MAX_HEADS = 1 << 12, MAX_HEAD_SIZE = 1 << 12, MAX_CONTEXT = 1 << 24 };

/* ---- Settings ---- */

static void refuse_other_mathematics(loader *l) {
    setting named = loader_setting(l, (names){"hidden_act", NULL});
    const char *function = loader_text(l, named, "silu");
    if (strcmp(function, "silu") != 0 && strcmp(function, "swish") != 0)
        loader_refuse(l, named, "that activation");
    setting causal = loader_setting(l, (names){"is_causal", "attention.causal"});
    if (!loader_flag(l, causal, true)) loader_refuse(l, causal, "attention in both directions");

    /* Each is off when absent, false or zero. */
    static const struct {
        names name;
        const char *feature;
    } switches[] = {
        {{"mlp_bias", NULL}, "feed-forward biases"},
        {{"use_bidirectional_attention", NULL}, "attention in both directions"},
        {{"num_local_experts", "expert_count"}, "mixtures of experts"},
        {{NULL, "attention.clamp_kqv"}, "clamped attention"},
        {{NULL, "attention.max_alibi_bias"}, "ALiBi"},
        {{NULL, "attention.scale"}, "a custom attention scale"},
    };
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        setting s = loader_setting(l, switches[i].name);
        if (json_object_get_boolean(s.value)) loader_refuse(l, s, switches[i].feature);
    }
}

static void read_heads(loader *l, model_traits *traits, int32_t head_size) {
    setting heads = loader_setting(l, (names){"num_attention_heads", "attention.head_count"});
    setting kv_heads = loader_setting(l, (names){"num_key_value_heads", "attention.head_count_kv"});
    setting key_size = loader_setting(l, (names){"head_dim", "attention.key_length"});
    traits->heads = loader_count(l, heads, REQUIRED);
    traits->kv_heads = loader_count(l, kv_heads, traits->heads);
    if (head_size == 0 || l->is_gguf) head_size = traits->width / traits->heads;
    traits->head_size = head_size = loader_count(l, key_size, head_size);
    if (traits->heads > MAX_HEADS || traits->heads % traits->kv_heads != 0 || head_size < 2 ||
        head_size > MAX_HEAD_SIZE || head_size % 2 != 0)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "%s = %d and %s = %d, with heads of size %d, do not form a valid attention "
                    "layer; correct the settings, or download the model again",
                    heads.key, traits->heads, kv_heads.key, traits->kv_heads, head_size);
}

/* GGUF need not state it, and its tokenizer may be shorter than the padded table. */
static int32_t read_vocabulary(loader *l) {
    if (!l->is_gguf)
        return loader_count(l, loader_setting(l, (names){"vocab_size", NULL}), REQUIRED);
    const tensor *table = checkpoint_find_tensor(l->source, "token_embd.weight");
    return table ? (int32_t)min64(max64(table->shape[0], 1), INT32_MAX) : 1;
}

static int32_t required_count(loader *l, const char *hugging_face, const char *gguf) {
    return loader_count(l, loader_setting(l, (names){hugging_face, gguf}), REQUIRED);
}

void decoder_read_settings(decoder *d, int32_t head_size) {
    loader *l = d->loader;
    model_traits *traits = d->traits;
    refuse_other_mathematics(l);
    traits->vocabulary = read_vocabulary(l);
    traits->width = required_count(l, "hidden_size", "embedding_length");
    traits->layers = required_count(l, "num_hidden_layers", "block_count");
    traits->context = required_count(l, "max_position_embeddings", "context_length");
    d->ffn_width = required_count(l, "intermediate_size", "feed_forward_length");
    setting epsilon =
        loader_setting(l, (names){"rms_norm_eps", "attention.layer_norm_rms_epsilon"});
    d->epsilon = (float)loader_positive(l, epsilon, l->is_gguf ? REQUIRED : 1e-6);
    read_heads(l, traits, head_size);
    if (l->status != LATHE_OK) return;
    d->rotary = rotary_read(l, traits->head_size, &traits->context);
    traits->context = (int32_t)min64(traits->context, MAX_CONTEXT);
    /* A model saved without its head, as embedding models are, has no "model." in its names. */
    d->prefix = checkpoint_find_tensor(l->source, "embed_tokens.weight") ? "" : "model.";
}

void decoder_limit_to_window(decoder *d, int32_t otherwise) {
    loader *l = d->loader;
    setting window = loader_setting(l, (names){"sliding_window", "attention.sliding_window"});
    /* Null and zero turn the window off; only an absent setting takes the default. */
    bool stated = json_object_object_get_ex(checkpoint_config(l->source), window.key, NULL);
    if (stated ? !json_object_get_boolean(window.value) : l->is_gguf) return;
    d->traits->context = (int32_t)min64(d->traits->context, loader_count(l, window, otherwise));
}

void decoder_limit_to_layer_windows(decoder *d) {
    loader *l = d->loader;
    json_object *config = checkpoint_config(l->source);
    json_object *types = json_get_array(config, "layer_types");
    bool any = !types && json_get_integer(config, "max_window_layers", 28) < d->traits->layers;
    for (size_t i = 0; i < json_length(types); i++) {
        setting type = {"layer_types", json_object_array_get_idx(types, i)};
        const char *name = loader_text(l, type, "");
        if (strcmp(name, "sliding_attention") == 0)
            any = true;
        else if (strcmp(name, "full_attention") != 0)
            loader_refuse(l, type, "that kind of layer");
    }
    bool enabled = loader_flag(l, loader_setting(l, (names){"use_sliding_window", NULL}), false);
    if (l->is_gguf || (enabled && any)) decoder_limit_to_window(d, 4096);
}

/* ---- Parts ---- */

typedef struct tensor_name {
    char text[96];
} tensor_name;

/* In the current layer, if there is one. */
static tensor_name name_of(const decoder *d, names part, const char *kind) {
    const loader *l = d->loader;
    tensor_name name;
    const char *prefix = l->is_gguf ? "" : d->prefix;
    if (l->builder.layer < 0)
        snprintf(name.text, sizeof name.text, "%s%s.%s", prefix, loader_name(l, part), kind);
    else
        snprintf(name.text, sizeof name.text, "%s%s.%d.%s.%s", prefix,
                 l->is_gguf ? "blk" : "layers", l->builder.layer, loader_name(l, part), kind);
    return name;
}

static weight matrix(decoder *d, names part, int64_t rows, int64_t columns) {
    return loader_matrix(d->loader, name_of(d, part, "weight").text, rows, columns);
}

static value_id linear(decoder *d, value_id x, names part, int64_t rows, int64_t columns,
                       bias_rule bias) {
    loader *l = d->loader;
    linear_op settings = {.matrix = matrix(d, part, rows, columns)};
    tensor_name bias_name = name_of(d, part, "bias");
    bool stated = l->is_gguf
                      ? checkpoint_find_tensor(l->source, bias_name.text) != NULL
                      : loader_flag(l, loader_setting(l, (names){"attention_bias", NULL}), false);
    if (bias == BIAS_REQUIRED || (bias == BIAS_OPTIONAL && stated))
        settings.bias = loader_vector(l, bias_name.text, rows);
    return plan_linear(&l->builder, x, settings);
}

value_id decoder_norm(decoder *d, value_id x, names name, int32_t group) {
    const float *gains = loader_vector(d->loader, name_of(d, name, "weight").text, group);
    return plan_norm(&d->loader->builder, x, (norm_op){gains, group, d->epsilon});
}

projections decoder_project(decoder *d, value_id x, bias_rule bias) {
    const model_traits *t = d->traits;
    int32_t q_width = t->heads * t->head_size, kv_width = t->kv_heads * t->head_size;
    projections p;
    p.q = linear(d, x, (names){"self_attn.q_proj", "attn_q"}, q_width, t->width, bias);
    p.k = linear(d, x, (names){"self_attn.k_proj", "attn_k"}, kv_width, t->width, bias);
    p.v = linear(d, x, (names){"self_attn.v_proj", "attn_v"}, kv_width, t->width, bias);
    return p;
}

value_id decoder_attend(decoder *d, projections p, bias_rule bias) {
    const model_traits *t = d->traits;
    plan_builder *builder = &d->loader->builder;
    p.q = plan_rotary(builder, p.q, d->rotary);
    p.k = plan_rotary(builder, p.k, d->rotary);
    attention_op attention = {.heads = t->heads,
                              .kv_heads = t->kv_heads,
                              .head_size = t->head_size,
                              .scale = 1 / sqrtf((float)t->head_size)};
    value_id x = plan_attention(builder, p.q, p.k, p.v, attention);
    return linear(d, x, (names){"self_attn.o_proj", "attn_output"}, t->width,
                  t->heads * t->head_size, bias);
}

static value_id feed_forward(decoder *d, value_id x) {
    int32_t width = d->traits->width;
    gated_ffn_op ffn;
    ffn.gate = matrix(d, (names){"mlp.gate_proj", "ffn_gate"}, d->ffn_width, width);
    ffn.up = matrix(d, (names){"mlp.up_proj", "ffn_up"}, d->ffn_width, width);
    ffn.down = matrix(d, (names){"mlp.down_proj", "ffn_down"}, width, d->ffn_width);
    return plan_gated_ffn(&d->loader->builder, x, ffn);
}

/* Whether one matrix may serve as table and head. GGUF ties them by leaving the head out. */
static bool has_tied_head(loader *l) {
    return loader_flag(l, loader_setting(l, (names){"tie_word_embeddings", NULL}), l->is_gguf);
}

/* safetensors stores tied tensors once, and its own save_model keeps the head's name. */
static weight embedding_table(decoder *d) {
    static const char head[] = "lm_head.weight";
    loader *l = d->loader;
    tensor_name name = name_of(d, (names){"embed_tokens", "token_embd"}, "weight");
    bool is_under_head = !checkpoint_find_tensor(l->source, name.text) &&
                         checkpoint_find_tensor(l->source, head) && has_tied_head(l);
    return loader_matrix(l, is_under_head ? head : name.text, d->traits->vocabulary,
                         d->traits->width);
}

static weight output_head(decoder *d, weight table) {
    loader *l = d->loader;
    const char *name = loader_name(l, (names){"lm_head.weight", "output.weight"});
    if (!checkpoint_find_tensor(l->source, name)) {
        if (has_tied_head(l)) return table;
        d->traits->lacks_head = !*d->prefix;
        if (d->traits->lacks_head) return table;
    }
    return loader_matrix(l, name, table.rows, table.columns);
}

void decoder_build(decoder *d, value_id (*attention)(decoder *d, value_id x)) {
    loader *l = d->loader;
    if (l->status != LATHE_OK) return;
    plan_builder *builder = &l->builder;
    int32_t width = d->traits->width;

    builder->layer = -1;
    weight table = embedding_table(d);
    value_id residual = plan_embed(builder, table);
    for (int32_t layer = 0; layer < d->traits->layers && !builder->failed; layer++) {
        builder->layer = layer;
        value_id x = decoder_norm(d, residual, (names){"input_layernorm", "attn_norm"}, width);
        residual = plan_add(builder, residual, attention(d, x));
        x = decoder_norm(d, residual, (names){"post_attention_layernorm", "ffn_norm"}, width);
        residual = plan_add(builder, residual, feed_forward(d, x));
    }
    builder->layer = -1;
    d->hidden =
        decoder_norm(d, plan_select(builder, residual), (names){"norm", "output_norm"}, width);
    plan_linear(builder, d->hidden, (linear_op){.matrix = output_head(d, table)});
}
