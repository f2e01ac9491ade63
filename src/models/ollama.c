#include "models/ollama.h"

#include <string.h>

#include "base/common.h"
#include "base/json.h"

static const tensor_alias usual_aliases[] = {
    {"ssm_dt.bias", "ssm_dt"},
    {"ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"},
    {"token_embd_norm.weight", "output_norm.weight"}, /* LFM2's last norm */
    {"ffn_latent_down.weight", "ffn_latent_in.weight"},
    {"ffn_latent_up.weight", "ffn_latent_out.weight"},
    {NULL, NULL},
};

static const tensor_alias gpt_oss_aliases[] = {
    {"attn_output.weight", "attn_out.weight"},
    {"attn_output.bias", "attn_out.bias"},
    {"attn_sinks.weight", "attn_sinks"},
    {"post_attention_norm.weight", "ffn_norm.weight"},
    {NULL, NULL},
};

static setting stated(const loader *l, const char *key) {
    return loader_setting(l, (names){NULL, key});
}

/* Takes over `value`. */
static void replace(loader *l, const char *key, json_object *value) {
    if (value && json_object_object_add(l->settings, stated(l, key).key, value) == 0) return;
    json_object_put(value);
    loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
}

static void supply(loader *l, const char *key, json_object *value) {
    if (stated(l, key).value)
        json_object_put(value);
    else
        replace(l, key, value);
}

static void rename_setting(loader *l, const char *old_key, const char *key) {
    json_object *value = stated(l, old_key).value;
    if (value) supply(l, key, json_object_get(value));
}

static void drop_setting(loader *l, const char *key) {
    json_object_object_del(l->settings, stated(l, key).key);
}

static bool is(const loader *l, const char *architecture) {
    return strcmp(l->architecture, architecture) == 0;
}

static void rename_architecture(loader *l, const char *name) {
    const char *old = l->architecture;
    size_t length = strlen(old);
    l->architecture = name;
    json_object_object_foreach(model_file_config(l->source), key, value) {
        if (value && strncmp(key, old, length) == 0 && key[length] == '.')
            replace(l, key + length + 1, json_object_get(value));
    }
}

/* Of the first tensor whose name has this ending: the size of its rows; or 0. */
static int64_t columns_of(const loader *l, const char *ending) {
    for (size_t i = 0; i < model_file_tensor_count(l->source); i++) {
        const tensor *t = model_file_tensor_at(l->source, i);
        const char *rest = strstr(t->name, ending);
        if (rest && t->rank && strcmp(rest, ending) == 0 && strncmp(t->name, "blk.", 4) == 0)
            return t->shape[t->rank - 1];
    }
    return 0;
}

/* Its engine takes widths from the tensors, so its files need not state them. */
static void supply_width(loader *l, const char *key, const char *ending) {
    int64_t width = stated(l, key).value ? 0 : columns_of(l, ending);
    if (width) replace(l, key, json_object_new_int64(width));
}

static void adapt_gpt_oss(loader *l) {
    rename_architecture(l, "gpt-oss");
    l->aliases = gpt_oss_aliases;
    supply(l, "rope.scaling.type", json_object_new_string("yarn"));
}

static void adapt_gemma3(loader *l) {
    static const char epsilon[] = "attention.layer_norm_rms_epsilon";
    bool is_ollamas = !stated(l, epsilon).value || stated(l, "mm.tokens_per_image").value ||
                      stated(l, "rope.local.freq_base").value;
    if (!is_ollamas) return;
    supply(l, epsilon, json_object_new_double(1e-6));
    rename_setting(l, "rope.global.freq_base", "rope.freq_base");
    rename_setting(l, "rope.local.freq_base", "rope.freq_base_swa");
    /* The sizes that have the long context reach it by linear scaling. */
    int64_t context = json_object_get_int64(stated(l, "context_length").value);
    if (context >= 131072) supply(l, "rope.scaling.factor", json_object_new_double(8));
    /* The 1B file, known by its depth, states a cap that the model never had. */
    if (json_object_get_int64(stated(l, "block_count").value) == 26 &&
        json_object_get_int64(stated(l, "attention.sliding_window").value) < context)
        drop_setting(l, "final_logit_softcapping");
}

static void adapt_rotary(loader *l) {
    const char *type = json_object_get_string(stated(l, "rope.scaling.type").value);
    if (type && !*type) drop_setting(l, "rope.scaling.type");
    rename_setting(l, "rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast");
    rename_setting(l, "rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow");
}

static void adapt_mistral3(loader *l) {
    rename_setting(l, "rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
    rename_setting(l, "rope.scaling_beta", "attention.temperature_scale");
}

/* It lists the key heads of each layer, with 0 for a recurrent one. */
static void adapt_qwen3_5(loader *l) {
    static const char key[] = "attention.head_count_kv";
    const json_object *list = stated(l, key).value;
    int64_t most = 0;
    for (size_t i = 0; i < json_length(list); i++)
        most = max64(most, json_object_get_int64(json_object_array_get_idx(list, i)));
    if (most) replace(l, key, json_object_new_int64(most));
}

/* A head's own sizes are under the usual keys, whatever the others say. */
static void adapt_glm4_moe_lite(loader *l) {
    rename_architecture(l, "deepseek2");
    drop_setting(l, "attention.key_length_mla");
    drop_setting(l, "attention.value_length_mla");
}

/* Some files state config.json's width, from before it is adjusted. */
static void adapt_lfm2(loader *l) {
    drop_setting(l, "feed_forward_length");
    supply_width(l, "feed_forward_length", ".ffn_down.weight");
}

void ollama_adapt(loader *l) {
    l->aliases = usual_aliases;
    if (is(l, "gptoss")) adapt_gpt_oss(l);
    if (is(l, "gemma3")) adapt_gemma3(l);
    if (is(l, "glm4moelite")) adapt_glm4_moe_lite(l);
    if (is(l, "mistral3")) adapt_mistral3(l);
    if (is(l, "nemotron_h_omni")) rename_architecture(l, "nemotron_h");
    if (is(l, "qwen25vl")) rename_architecture(l, "qwen2vl");
    if (is(l, "qwen35") || is(l, "qwen35moe") || is(l, "qwen3next")) adapt_qwen3_5(l);
    if (is(l, "lfm2") && loader_has(l, "output_norm.weight")) adapt_lfm2(l);
    adapt_rotary(l);
    supply_width(l, "moe_latent_size", ".ffn_latent_out.weight");
    supply_width(l, "expert_feed_forward_length", ".ffn_down_exps.weight");
    supply_width(l, "expert_shared_feed_forward_length", ".ffn_down_shexp.weight");
}
