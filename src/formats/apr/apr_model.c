/* An APR file's settings and tensor names, put into the one spelling that its weights follow. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "formats/apr/apr_private.h"

enum { KEY_BYTES = 128, USUAL_CONTEXT = 4096 };
enum { HIDDEN_SIZE, LAYERS, HEADS, FFN_WIDTH, CONTEXT, ROTARY_BASE, EPSILON, HEAD_SIZE, EXPERTS };

const apr_setting APR_SETTINGS[] = {
    [HIDDEN_SIZE] = {{"hidden_size", "hidden_dim", "d_model", "n_embd"},
                     "hidden_size",
                     "embedding_length"},
    [LAYERS] = {{"num_layers", "num_hidden_layers", "n_layers", "n_layer"},
                "num_hidden_layers",
                "block_count"},
    [HEADS] = {{"num_heads", "num_attention_heads", "n_heads", "n_head"},
               "num_attention_heads",
               "attention.head_count"},
    [FFN_WIDTH] = {{"intermediate_size", "intermediate_dim", "ffn_dim", "n_inner"},
                   "intermediate_size",
                   "feed_forward_length"},
    [CONTEXT] = {{"max_position_embeddings", "context_length", "max_seq_len", "n_ctx"},
                 "max_position_embeddings",
                 "context_length"},
    [ROTARY_BASE] = {{"rope_theta"}, "rope_theta", "rope.freq_base"},
    [EPSILON] = {{"rms_norm_eps", "layer_norm_eps", "norm_eps"},
                 "rms_norm_eps",
                 "attention.layer_norm_rms_epsilon"},
    [HEAD_SIZE] = {{"head_dim"}, "head_dim", "attention.key_length"},
    [EXPERTS] = {{"num_experts"}, "num_experts", "expert_count"},
    {{"num_experts_per_tok"}, "num_experts_per_tok", "expert_used_count"},
    {{"moe_intermediate_size"}, "moe_intermediate_size", "expert_feed_forward_length"},
    {{"num_kv_heads", "num_key_value_heads", "n_kv_heads"},
     "num_key_value_heads",
     "attention.head_count_kv"},
    {{NULL}, NULL, NULL},
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_gguf(const apr_reader *r) { return r->source->format == FORMAT_GGUF; }

/* ---- Tensor names ---- */

typedef struct both_names {
    const char *hugging_face, *gguf;
} both_names;

static const both_names OUTER_TENSORS[] = {
    {"model.embed_tokens.", "token_embd."},
    {"model.norm.", "output_norm."},
    {"lm_head.", "output."},
    {"tok_embeddings.", "tok_embeddings."}, /* Meta's name for the first */
};

static const both_names LAYER_TENSORS[] = {
    {"input_layernorm.", "attn_norm."},    {"post_attention_layernorm.", "ffn_norm."},
    {"self_attn.q_proj.", "attn_q."},      {"self_attn.k_proj.", "attn_k."},
    {"self_attn.v_proj.", "attn_v."},      {"self_attn.o_proj.", "attn_output."},
    {"self_attn.q_norm.", "attn_q_norm."}, {"self_attn.k_norm.", "attn_k_norm."},
    {"mlp.gate_proj.", "ffn_gate."},       {"mlp.up_proj.", "ffn_up."},
    {"mlp.down_proj.", "ffn_down."},       {"mlp.gate.", "ffn_gate_inp."},
};

/* Early files lack this prefix. */
static const char *without_prefix(const char *name) {
    return name + (starts_with(name, "model.") ? strlen("model.") : 0);
}

/* If `name` starts with either of a pair, moves it past that and returns the pair. */
static const both_names *take_pair(const char **name, const both_names *pairs, size_t count) {
    for (const both_names *pair = pairs; pair < pairs + count; pair++) {
        const char *bare = without_prefix(pair->hugging_face);
        const char *found = starts_with(*name, bare)         ? bare
                            : starts_with(*name, pair->gguf) ? pair->gguf
                                                             : NULL;
        if (!found) continue;
        *name += strlen(found);
        return pair;
    }
    return NULL;
}

/* One file can mix the two styles, and so can one name. Writes nothing for a name in neither. */
static void respell(const char *name, bool as_gguf, buffer *out) {
    static const both_names layer = {"model.layers.", "blk."};
    name = without_prefix(name);
    const both_names *part = take_pair(&name, OUTER_TENSORS, COUNT_OF(OUTER_TENSORS));
    if (part == &OUTER_TENSORS[COUNT_OF(OUTER_TENSORS) - 1]) part = &OUTER_TENSORS[0];
    if (!part) {
        if (!take_pair(&name, &layer, 1)) return;
        int digits = (int)strspn(name, "0123456789.");
        buffer_printf(out, "%s%.*s", as_gguf ? layer.gguf : layer.hugging_face, digits, name);
        name += digits;
        part = take_pair(&name, LAYER_TENSORS, COUNT_OF(LAYER_TENSORS));
    }
    buffer_printf(out, "%s%s", !part ? "" : as_gguf ? part->gguf : part->hugging_face, name);
}

static lathe_status rename_tensors(apr_reader *r) {
    tensor *tensors = (tensor *)r->source->tensors.data;
    for (size_t i = 0; i < model_file_tensor_count(r->source); i++) {
        buffer name = {0};
        respell(tensors[i].name, is_gguf(r), &name);
        if (!name.data && !name.failed) continue;
        const char *kept = reader_keep(r->source, &name);
        if (!kept) return FAIL_MEMORY(r->error);
        tensors[i].name = kept;
    }
    return reader_index_tensors(r->source, r->path, r->error);
}

static const tensor *find(const apr_reader *r, const char *hugging_face, const char *gguf) {
    return model_file_find_tensor(r->source, is_gguf(r) ? gguf : hugging_face);
}

static bool has_name_with(const apr_reader *r, const char *part) {
    for (size_t i = 0; i < model_file_tensor_count(r->source); i++)
        if (strstr(model_file_tensor_at(r->source, i)->name, part)) return true;
    return false;
}

/* ---- A file that keeps its GGUF's settings ---- */

/* aprender keeps them as {"t": type, "v": value}, and refers to the tokenizer's arrays. */
static lathe_status read_typed_settings(apr_reader *r, json_object *settings) {
    json_object_object_foreach(settings, key, entry) TRY(apr_share(r, key, json_get(entry, "v")));
    return LATHE_OK;
}

/* lathe writes a copy of a tied head for the format's other readers, and needs none itself. */
static void drop_copied_head(apr_reader *r) {
    tensor *head = (tensor *)model_file_find_tensor(r->source, "output.weight");
    if (!head || !json_get_bool(r->metadata, "tied_embeddings", false)) return;
    buffer *tensors = &r->source->tensors;
    memmove(head, head + 1, (size_t)(tensors->data + tensors->length - (char *)(head + 1)));
    buffer_truncate(tensors, tensors->length - sizeof *head);
}

static lathe_status adapt_kept_settings(apr_reader *r, json_object *ours, json_object *typed) {
    r->has_gguf_settings = true;
    r->source->format = FORMAT_GGUF;
    if (!ours) {
        TRY(read_typed_settings(r, typed));
    } else {
        json_object_put(r->source->config);
        r->source->config = json_object_get(ours);
    }
    if (has_name_with(r, "layers.")) TRY(rename_tensors(r));
    if (ours) drop_copied_head(r);
    return LATHE_OK;
}

/* ---- A file with only APR's settings ---- */

/* NULL if absent, null or zero. */
static json_object *stated(const apr_reader *r, const apr_setting *setting) {
    for (size_t i = 0; i < 2 * COUNT_OF(setting->apr); i++) {
        const char *spelling = setting->apr[i % COUNT_OF(setting->apr)];
        char key[KEY_BYTES];
        if (!spelling) continue;
        snprintf(key, sizeof key, "%s%s", i < COUNT_OF(setting->apr) ? "" : "model.", spelling);
        json_object *value = json_get(r->metadata, key);
        if (value && !(json_is_number(value) && json_object_get_double(value) == 0)) return value;
    }
    return NULL;
}

typedef struct architecture {
    char text[KEY_BYTES / 2];
} architecture;

static architecture stated_architecture(const apr_reader *r) {
    static const char *const keys[] = {"hf_model_type", "architecture", "model.architecture",
                                       "model_type"};
    architecture name = {""};
    for (size_t i = 0; i < COUNT_OF(keys) && !*name.text; i++)
        snprintf(name.text, sizeof name.text, "%s", json_get_string(r->metadata, keys[i], ""));
    for (char *letter = name.text; *letter; letter++) *letter = (char)tolower((uint8_t)*letter);
    return name;
}

static bool is_llama_like(const char *name) {
    return !strcmp(name, "llama") || !strcmp(name, "mistral") || !strcmp(name, "mixtral");
}

/* A Llama's query and key rows have another order in GGUF. rope_type 0 should mean that order, but
 * aprender also writes it over Hugging Face's rows, so the file's origin decides. */
static bool follows_gguf(const apr_reader *r, const char *name) {
    if (is_llama_like(name) && json_get_integer(r->metadata, "rope_type", 0) == 2) return false;
    return !strcmp(json_get_string(r->metadata, "original_format", ""), "gguf") ||
           has_name_with(r, ".0.attn_q") || has_name_with(r, "_exps.");
}

static const char *family_name(const apr_reader *r, const char *name) {
    bool has_experts = stated(r, &APR_SETTINGS[EXPERTS]);
    if (is_llama_like(name)) return !is_gguf(r) && has_experts ? "mixtral" : "llama";
    if (!strcmp(name, "qwen3moe") || !strcmp(name, "qwen3_moe") ||
        (!strcmp(name, "qwen3") && has_experts))
        return is_gguf(r) ? "qwen3moe" : "qwen3_moe";
    return name;
}

static lathe_status supply_setting(apr_reader *r, const char *family, const apr_setting *setting,
                                   json_object *value) {
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s.%s", family, setting->gguf);
    return apr_supply(r, is_gguf(r) ? key : setting->hugging_face, value);
}

/* What the format's own engine assumes. */
static lathe_status supply_defaults(apr_reader *r, const char *family) {
    bool is_qwen = starts_with(family, "qwen");
    TRY(supply_setting(r, family, &APR_SETTINGS[CONTEXT], json_object_new_int(USUAL_CONTEXT)));
    TRY(supply_setting(r, family, &APR_SETTINGS[ROTARY_BASE],
                       json_object_new_double(is_qwen ? 1e6 : 1e4)));
    TRY(supply_setting(r, family, &APR_SETTINGS[EPSILON],
                       json_object_new_double(is_qwen ? 1e-6 : 1e-5)));
    const tensor *queries =
        find(r, "model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight");
    int64_t heads = json_object_get_int64(stated(r, &APR_SETTINGS[HEADS]));
    if (!queries || heads < 1) return LATHE_OK;
    return supply_setting(r, family, &APR_SETTINGS[HEAD_SIZE],
                          json_object_new_int64(queries->shape[0] / heads));
}

/* What GGUF leaves its tensors to say, config.json states. */
static lathe_status supply_from_tensors(apr_reader *r, const char *family) {
    const tensor *table = model_file_find_tensor(r->source, "model.embed_tokens.weight");
    TRY(apr_supply(r, "vocab_size", json_object_new_int64(table ? table->shape[0] : 1)));
    bool is_tied = !model_file_find_tensor(r->source, "lm_head.weight");
    TRY(apr_supply(r, "tie_word_embeddings", json_object_new_boolean(is_tied)));
    TRY(apr_supply(r, "attention_bias", json_object_new_boolean(has_name_with(r, "q_proj.bias"))));
    if (strcmp(family, "qwen3_moe") != 0) return LATHE_OK;
    return apr_supply(r, "norm_topk_prob", json_object_new_boolean(true));
}

/* Only the same model's config.json is of use, and a folder of downloads may hold any. */
static lathe_status adopt_config_file(apr_reader *r) {
    json_object *file;
    TRY(model_file_read_json(r->source, "config.json", &file, r->error));
    const json_object *text = json_get(file, "text_config") ? json_get(file, "text_config") : file;
    bool matches = json_get_string(file, "model_type", NULL);
    for (int i = HIDDEN_SIZE; i <= HEADS; i++) {
        int64_t own = json_object_get_int64(stated(r, &APR_SETTINGS[i]));
        matches &= json_get_integer(text, APR_SETTINGS[i].hugging_face, -1) == own;
    }
    json_object_put(matches ? r->source->config : file);
    if (!matches) return LATHE_OK;
    json_object_object_del(file, "quantization_config");
    r->source->config = file;
    r->needs_folder = true;
    return LATHE_OK;
}

/* Llama 3.1 and later keep Llama 3's rotary base, and differ from it in their context and their
 * markers. Their scaling differs by size and fine-tune, so it cannot be supplied. */
static bool has_lost_llama3_scaling(const apr_reader *r, const char *name) {
    enum { LLAMA3_BASE = 500000, LLAMA3_CONTEXT = 8192 };
    if (!is_llama_like(name) || model_file_find_tensor(r->source, "rope_freqs.weight"))
        return false;
    const json_object *base = stated(r, &APR_SETTINGS[ROTARY_BASE]);
    if (base && json_object_get_double(base) != LLAMA3_BASE) return false;
    if (apr_has_token(r, "<|python_tag|>")) return true;
    return base && json_object_get_int64(stated(r, &APR_SETTINGS[CONTEXT])) > LLAMA3_CONTEXT;
}

/* Any fault waits until the weights are asked for, since the tokenizer is of use without them. */
static void check_settings(apr_reader *r, const char *name) {
    static const char *const need_more[] = {
        "gemma",      "gpt_oss",  "gpt-oss",    "qwen3_5",   "qwen35", "phi3",      "granite",
        "ministral3", "mistral3", "qwen3_next", "qwen3next", "lfm2",   "nemotron_h"};
    lathe_error *reason = &r->source->weights_error;
    const char *missing = *name ? NULL : "architecture";
    for (int i = HIDDEN_SIZE; i <= FFN_WIDTH && !missing; i++)
        if (!stated(r, &APR_SETTINGS[i]) && !(i == FFN_WIDTH && stated(r, &APR_SETTINGS[EXPERTS])))
            missing = APR_SETTINGS[i].apr[0];
    if (missing)
        error_set(reason, LATHE_ERROR_FORMAT,
                  "%s lacks %s in its metadata, so it is not a language model that lathe can run",
                  r->path, missing);
    const char *remedy = is_gguf(r) ? "" : "put its config.json beside it, or ";
    if (has_lost_llama3_scaling(r, name))
        error_set(reason, LATHE_ERROR_UNSUPPORTED,
                  "%s lacks the rotary scaling (rope_scaling) that Llama 3.1 and later need, since "
                  "APR has no key for it; %smake the file with `lathe convert`",
                  r->path, remedy);
    for (size_t i = 0; i < COUNT_OF(need_more); i++)
        if (starts_with(name, need_more[i]))
            error_set(reason, LATHE_ERROR_UNSUPPORTED,
                      "%s lacks settings that a %s model needs, since APR has no keys for them; "
                      "%smake the file with `lathe convert`",
                      r->path, name, remedy);
}

static lathe_status adapt_apr_settings(apr_reader *r) {
    architecture name = stated_architecture(r);
    r->source->format = follows_gguf(r, name.text) ? FORMAT_GGUF : FORMAT_HUGGING_FACE;
    TRY(rename_tensors(r));
    if (!is_gguf(r)) TRY(adopt_config_file(r));
    if (r->needs_folder) return LATHE_OK;
    check_settings(r, name.text);
    const char *family = family_name(r, name.text);
    TRY(apr_supply(r, is_gguf(r) ? "general.architecture" : "model_type",
                   json_object_new_string(family)));
    for (const apr_setting *setting = APR_SETTINGS; setting->gguf; setting++)
        if (stated(r, setting))
            TRY(supply_setting(r, family, setting, json_object_get(stated(r, setting))));
    TRY(supply_defaults(r, family));
    return is_gguf(r) ? LATHE_OK : supply_from_tensors(r, family);
}

lathe_status apr_adapt_model(apr_reader *r) {
    r->source->config = json_object_new_object();
    if (!r->source->config) return FAIL_MEMORY(r->error);
    json_object *ours = json_get_object(r->metadata, APR_GGUF_SETTINGS);
    json_object *typed = json_get_object(r->metadata, "gguf.kv");
    return ours || typed ? adapt_kept_settings(r, ours, typed) : adapt_apr_settings(r);
}
