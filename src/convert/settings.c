/* The model's settings in the output's spelling: what the family noted, and what the plan shows. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "convert/conversion.h"

static void set_count(conversion *c, const char *key, int64_t count) {
    conversion_set(c, key, json_object_new_int64(count));
}

static void set_noted(conversion *c, const json_object *noted) {
    json_object_iter member;
    json_object_object_foreachC(noted, member) {
        bool is_real = json_object_is_type(member.val, json_type_double);
        conversion_set(c, member.key,
                       is_real ? conversion_real(json_object_get_double(member.val))
                               : json_object_get(member.val));
    }
}

/* ---- What the plan shows ---- */

typedef struct layers {
    int32_t count;
    bool *is_other;       /* [count] the layer has a window, or is recurrent */
    int32_t *kv_heads;    /* [count]; 0 where there is no attention */
    int32_t *ffn_widths;  /* [count]; 0 where there are only routed experts */
    int32_t other_count;  /* in `is_other` */
    attention_op usual;   /* a full layer's, if there is one */
    attention_op sliding; /* a sliding layer's, if there is one */
    latent_op latent;     /* if its attention is of that kind */
} layers;

static bool survey_layers(conversion *c, layers *all) {
    size_t count = (size_t)c->traits.layers;
    *all = (layers){.count = c->traits.layers,
                    .is_other = output_model_allocate(&c->model, count * sizeof(bool)),
                    .kv_heads = output_model_allocate(&c->model, count * sizeof(int32_t)),
                    .ffn_widths = output_model_allocate(&c->model, count * sizeof(int32_t))};
    if (!all->is_other || !all->kv_heads || !all->ffn_widths) return false;
    for (const op *o = c->plan->ops; o < c->plan->ops + c->plan->op_count; o++) {
        if (o->kind == OP_GATED_FFN) all->ffn_widths[o->layer] = (int32_t)o->gated_ffn.up.rows;
        if (o->kind == OP_DELTA_RULE || (o->kind == OP_ATTENTION && o->attention.window)) {
            all->is_other[o->layer] = true;
            all->other_count++;
        }
        if (o->kind == OP_LATENT_ATTENTION) all->latent = o->latent;
        if (o->kind != OP_ATTENTION) continue;
        all->kv_heads[o->layer] = o->attention.kv_heads;
        *(o->attention.window ? &all->sliding : &all->usual) = o->attention;
    }
    if (!all->usual.heads) all->usual = all->sliding;
    if (!all->sliding.heads) all->sliding = all->usual;
    return true;
}

/* N if the last of every N layers is full, and no other; or else 0. */
static int32_t period_of(const layers *all) {
    int32_t period = 1;
    while (period <= all->count && all->is_other[period - 1]) period++;
    for (int32_t i = 0; i < all->count; i++)
        if (all->is_other[i] == ((i + 1) % period == 0)) return 0;
    return period;
}

/* ---- GGUF ---- */

/* A list, unless the layers that have a value agree. */
static void set_by_layer(conversion *c, const char *key, const int32_t *values, int32_t count) {
    int32_t usual = 0;
    bool differs = false;
    for (int32_t i = 0; i < count; i++) {
        differs |= usual && values[i] && values[i] != usual;
        if (values[i]) usual = values[i];
    }
    if (!differs) {
        if (usual) set_count(c, key, usual);
        return;
    }
    json_object *list = conversion_set(c, key, json_object_new_array());
    for (int32_t i = 0; i < count; i++) json_push(&c->failed, list, json_object_new_int(values[i]));
}

static void list_other_layers(conversion *c, const char *key, const layers *all) {
    json_object *list = conversion_set(c, key, json_object_new_array());
    for (int32_t i = 0; i < all->count; i++)
        json_push(&c->failed, list, json_object_new_boolean(all->is_other[i]));
}

static void set_gguf_windows(conversion *c, const layers *all) {
    static const char pattern[] = "attention.sliding_window_pattern";
    conversion_unset(c, "attention.sliding_window");
    conversion_unset(c, pattern);
    if (!c->plan->window) return;
    set_count(c, "attention.sliding_window", c->plan->window);
    /* llama.cpp takes a list where sliding layers have heads of their own, and else a period. */
    bool has_own_heads = json_get(c->notes.gguf, "attention.key_length_swa");
    if (has_own_heads) {
        set_count(c, "attention.key_length_swa", all->sliding.head_size);
        set_count(c, "attention.value_length_swa", all->sliding.head_size);
    }
    bool has_period = json_get(c->notes.gguf, pattern) && period_of(all);
    if (has_period && !has_own_heads)
        set_count(c, pattern, period_of(all));
    else
        list_other_layers(c, pattern, all);
    if (!json_get(c->notes.gguf, pattern) && strcmp(c->target->extension, ".gguf") == 0)
        conversion_log(c, true,
                       "llama.cpp ignores this family's window, so its answers will differ beyond "
                       "%d tokens",
                       c->plan->window);
}

/* GGUF's usual keys describe the cache: one head, whose values are most of its keys. */
static void set_gguf_latent(conversion *c, const latent_op *latent) {
    set_count(c, "attention.head_count_kv", 1);
    set_count(c, "attention.key_length", latent->latent_size + latent->rotary_size);
    set_count(c, "attention.value_length", latent->latent_size);
}

static void set_gguf_layers(conversion *c, const layers *all) {
    set_by_layer(c, "attention.head_count_kv", all->kv_heads, all->count);
    if (json_get(c->notes.gguf, "feed_forward_length") &&
        !json_get(c->notes.gguf, "expert_shared_feed_forward_length"))
        set_by_layer(c, "feed_forward_length", all->ffn_widths, all->count);
    if (all->latent.heads) set_gguf_latent(c, &all->latent);
    set_gguf_windows(c, all);
    if (c->plan->is_recurrent && period_of(all))
        set_count(c, "full_attention_interval", period_of(all));
    else if (c->plan->is_recurrent)
        list_other_layers(c, "attention.recurrent_layers", all);
}

/* llama.cpp needs these, though the tensors show them. */
static void set_gguf_retrieval(conversion *c) {
    if (c->traits.recipe.pair == PAIR_QUESTION) {
        json_object *labels =
            conversion_set(c, "classifier.output_labels", json_object_new_array());
        json_push(&c->failed, labels, json_object_new_string("yes"));
        json_push(&c->failed, labels, json_object_new_string("no"));
    }
    if (!c->traits.is_encoder) return;
    conversion_set(c, "attention.causal", json_object_new_boolean(false));
    set_count(c, "attention.key_length", c->traits.head_size);
    set_count(c, "attention.value_length", c->traits.head_size);
    for (const op *o = c->plan->ops; o < c->plan->ops + c->plan->op_count; o++)
        if (o->kind == OP_POSITIONS && o->positions.types)
            json_put(&c->failed, c->model.settings, "tokenizer.ggml.token_type_count",
                     json_object_new_int(o->positions.type_count));
}

static void respell_for_gguf(conversion *c, const layers *all) {
    json_put(&c->failed, c->model.settings, "general.architecture",
             json_object_new_string(c->notes.architecture.gguf));
    json_put(&c->failed, c->model.settings, "general.type", json_object_new_string("model"));
    set_noted(c, c->notes.gguf);
    conversion_unset(c, "attention.causal");
    set_count(c, "vocab_size", c->traits.vocabulary);
    set_count(c, "attention.key_length", all->usual.head_size);
    set_count(c, "attention.value_length", all->usual.head_size);
    if (!c->traits.is_encoder && (!c->notes.lists_own_layers || !c->plan->is_recurrent))
        set_gguf_layers(c, all);
    set_gguf_retrieval(c);
    conversion_build_rotary(c);
}

/* All but the keys that describe the layout of the file that was read. */
static void copy_gguf(conversion *c) {
    json_object_iter member;
    json_object_object_foreachC(model_file_config(c->source), member) {
        if (member.val && strncmp(member.key, "split.", strlen("split.")) != 0 &&
            strcmp(member.key, "general.alignment") != 0)
            json_put(&c->failed, c->model.settings, member.key, json_object_get(member.val));
    }
    /* APR's JSON may spell a float as an integer, which llama.cpp would refuse. */
    const json_object *base = conversion_stated(c, "rope.freq_base");
    if (json_object_is_type(base, json_type_int))
        conversion_set(c, "rope.freq_base", conversion_real(json_object_get_double(base)));
}

/* ---- config.json ---- */

/* qwen3_5_moe gives Qwen3_5MoeForCausalLM. */
static void set_model_type(conversion *c) {
    const char *family = c->notes.architecture.hugging_face;
    buffer name = {0};
    if (c->notes.model_class) buffer_append_string(&name, c->notes.model_class);
    for (const char *at = family; *at && !c->notes.model_class; at++) {
        if (*at == '_' && !isdigit((unsigned char)at[1])) continue;
        buffer_printf(&name, "%c", at == family || at[-1] == '_' ? toupper(*at) : *at);
    }
    buffer_append_string(&name, "ForCausalLM");
    json_push(&c->failed, conversion_set(c, "architectures", json_object_new_array()),
              name.failed ? NULL : json_object_new_string(name.data));
    buffer_free(&name);
    const char *type = json_get_string(c->notes.hugging_face, "model_type", family);
    conversion_set(c, "model_type", json_object_new_string(type));
}

static void set_hugging_face_latent(conversion *c, const latent_op *latent) {
    conversion_unset(c, "head_dim");
    set_count(c, "num_key_value_heads", latent->heads);
    if (json_get_integer(c->model.settings, "q_lora_rank", 0) == 0) /* null, not its default */
        c->failed |= json_object_object_add(c->model.settings, "q_lora_rank", NULL) != 0;
}

static void respell_for_hugging_face(conversion *c, const layers *all) {
    set_noted(c, c->notes.hugging_face);
    conversion_unset(c, "is_causal");
    conversion_unset(c, "sliding_window_pattern");
    conversion_unset(c, "full_attention_interval");
    set_count(c, "vocab_size", c->traits.vocabulary);
    set_count(c, "num_hidden_layers", all->count);
    int64_t context = json_get_integer(c->notes.hugging_face, "max_position_embeddings", INT32_MAX);
    set_count(c, "max_position_embeddings", min64(context, c->traits.context));
    set_count(c, "head_dim", all->sliding.head_size);
    set_count(c, "num_key_value_heads", all->sliding.kv_heads);
    if (all->latent.heads) set_hugging_face_latent(c, &all->latent);

    conversion_unset(c, "sliding_window");
    if (c->plan->window)
        set_count(c, "sliding_window", c->plan->window);
    else if (strcmp(c->notes.architecture.hugging_face, "mistral") == 0) /* null, not its default */
        c->failed |= json_object_object_add(c->model.settings, "sliding_window", NULL) != 0;
    /* Where every layer is alike, only families that alternate need to be told. */
    bool alternates = json_get(c->notes.gguf, "attention.sliding_window_pattern") ||
                      json_get(c->notes.gguf, "full_attention_interval") ||
                      c->notes.rotary_defaults.differs_by_layer;
    if (!c->notes.lists_own_layers && (alternates || all->other_count % all->count != 0)) {
        const char *other = c->plan->is_recurrent ? "linear_attention" : "sliding_attention";
        json_object *list = conversion_set(c, "layer_types", json_object_new_array());
        for (int32_t i = 0; i < all->count; i++)
            json_push(&c->failed, list,
                      json_object_new_string(all->is_other[i] ? other : "full_attention"));
    }
    conversion_build_rotary(c);
}

static void build_config(conversion *c, const layers *all) {
    set_model_type(c);
    if (c->notes.is_gguf) {
        respell_for_hugging_face(c, all);
    } else {
        json_put_all(&c->failed, c->model.settings, c->notes.stated);
        set_model_type(c);
        conversion_unset(c, "quantization_config");
        conversion_unset(c, "quantization");
        conversion_unset(c, "auto_map"); /* it names code that is not copied */
    }
    bool is_tied = !output_model_find_tensor(&c->model, "lm_head.weight");
    conversion_set(c, "tie_word_embeddings", json_object_new_boolean(is_tied));
}

void conversion_build_settings(conversion *c) {
    layers all;
    c->model.settings = json_object_new_object();
    if (!c->model.settings || !survey_layers(c, &all))
        c->failed = true;
    else if (!c->target->has_gguf_names)
        build_config(c, &all);
    else if (c->notes.is_gguf)
        copy_gguf(c);
    else
        respell_for_gguf(c, &all);
}
