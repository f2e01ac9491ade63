#include "server/api/extensions.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "server/api/sampler_order.h"

/* ---- Refused ---- */

typedef struct feature_switch {
    const char *key, *feature;
} feature_switch;

/* These two tables are off when false, zero or empty. */
static const feature_switch OTHER_SWITCHES[] = {
    /* vLLM */
    {"use_beam_search", "beam search"},
    {"watermarking", "watermarks"},
    {"truncate_prompt_tokens", "cutting a prompt"},
    {"prompt_embeds", "embeddings as a prompt"},
    {"documents", "documents here, only in \"chat_template_kwargs\""},
    {"chat_template", "a template in a request, only the server's --chat-template"},
    {"logits_processors", "plug-in samplers"},
    {"vllm_xargs", "plug-in samplers"},
    {"repetition_detection", "ending a reply that repeats itself"},
    {"kv_transfer_params", "prefill on another server"},
    {"guided_whitespace_pattern", "a choice of white space in JSON"},
    {"logprob_token_ids", "log-probabilities of chosen tokens"},
    {"return_tokens_as_token_ids", "token ids in a reply"},
    {"return_token_ids", "token ids in a reply"},
    {"return_prompt_text", "the prompt in a reply, only /tokenize and /detokenize"},
    /* SGLang, and OpenRouter */
    {"lora_path", "a choice of adapters here"},
    {"custom_logit_processor", "plug-in samplers"},
    {"stop_regex", "ending a reply at a pattern"},
    {"top_a", "top-a sampling"},
};

static const feature_switch LLAMA_SERVER_SWITCHES[] = {
    {"n_indent", "ending a reply by its indentation"},
    {"n_probs", "this form of \"logprobs\""},
    {"post_sampling_probs", "probabilities after sampling"},
    {"return_tokens", "token ids in a reply"},
    {"response_fields", "a choice of a reply's fields"},
    {"preserved_tokens", "a choice of control tokens, only \"skip_special_tokens\""},
    {"lora", "a choice of adapters here"},
};

/* llama-server's, which are off between two values, inclusive. */
static const struct {
    const char *key;
    double lowest, highest;
    const char *feature;
} DIALS[] = {
    {"adaptive_target", -INFINITY, -0x1p-149, "adaptive sampling"},
    {"t_max_predict_ms", -INFINITY, 0, "a time limit"},
};

/* One that the route has read is one that it obeys. */
static void refuse_switches(fields *f, const feature_switch *switches, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!field_was_read(f, switches[i].key))
            field_refuse(f, switches[i].key, switches[i].feature);
}

/* Ollama and llama-server pass over what they do not know, so front ends send them every setting.
 */
static void refuse_unsupported(fields *f, sampling_defaults api) {
    if (api == DEFAULTS_OLLAMA) return;
    if (api != DEFAULTS_LLAMA_SERVER) refuse_switches(f, OTHER_SWITCHES, COUNT_OF(OTHER_SWITCHES));
    refuse_switches(f, LLAMA_SERVER_SWITCHES, COUNT_OF(LLAMA_SERVER_SWITCHES));
    for (size_t i = 0; i < COUNT_OF(DIALS); i++) {
        if (field_was_read(f, DIALS[i].key)) continue;
        double value = field_number(f, DIALS[i].key, -INFINITY, INFINITY);
        if (value < DIALS[i].lowest || value > DIALS[i].highest)
            field_refuse_any(f, DIALS[i].key, DIALS[i].feature);
    }
    field_choice(f, "reasoning_format", "auto, deepseek");
    field_refuse_false(f, "separate_reasoning", "reasoning inside the answer");
}

/* ---- Obeyed ---- */

static void add_bias(task *t, fields *f, lathe_token token, double bias) {
    buffer_append(&t->biases, &(lathe_logit_bias){token, (float)bias}, sizeof(lathe_logit_bias));
    if (t->biases.failed) problem_out_of_memory(f->problem);
}

static void add_text_bias(task *t, fields *f, const char *text, double bias) {
    if (strlen(text) > LIMIT_BIAS_TEXT_BYTES ||
        t->text_biases.length == LIMIT_BIAS_TEXTS * sizeof(text_bias))
        field_fail(f, "logit_bias", "is limited to %d texts, of %d bytes each", LIMIT_BIAS_TEXTS,
                   LIMIT_BIAS_TEXT_BYTES);
    buffer_append(&t->text_biases, &(text_bias){text, (float)bias}, sizeof(text_bias));
    if (t->text_biases.failed) problem_out_of_memory(f->problem);
}

/* llama-server's, for which false bans the token. NAN if it is no bias. */
static double bias_of(json_object *value) {
    if (json_is_number(value)) return json_object_get_double(value);
    bool is_ban = json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
    return is_ban ? -INFINITY : NAN;
}

/* llama-server's form: [[token or text, bias]]. */
static void read_bias_pairs(task *t, fields *f, json_object *pairs) {
    for (size_t i = 0; i < json_length(pairs) && !f->problem->status; i++) {
        json_object *pair = json_object_array_get_idx(pairs, i);
        json_object *id = json_length(pair) == 2 ? json_object_array_get_idx(pair, 0) : NULL;
        double bias = bias_of(id ? json_object_array_get_idx(pair, 1) : NULL);
        bool is_text = json_object_is_type(id, json_type_string);
        bool is_id = json_object_is_type(id, json_type_int) && json_object_get_int(id) >= 0;
        if (isnan(bias) || !(is_text || is_id))
            field_fail(f, "logit_bias",
                       "item %zu must be a token id or a text, and a number or false", i);
        else if (is_text)
            add_text_bias(t, f, json_object_get_string(id), bias);
        else
            add_bias(t, f, json_object_get_int(id), bias);
    }
}

static void read_logit_bias(task *t, fields *f) {
    if (field_is_empty(f, "logit_bias")) return;
    if (json_get_array(f->object, "logit_bias")) {
        read_bias_pairs(t, f, field_any(f, "logit_bias"));
        return;
    }
    /* Open WebUI sends its setting as it was typed, and Ollama passes over it. */
    if (t->api == DEFAULTS_OLLAMA && json_get_string(f->object, "logit_bias", NULL)) {
        field_ignore(f, "logit_bias");
        return;
    }
    fields biases = field_object(f, "logit_bias");
    if (!biases.object) return;
    bool is_lenient = t->api == DEFAULTS_LLAMA_SERVER;
    json_object_iter member;
    json_object_object_foreachC(biases.object, member) {
        if (f->problem->status) return;
        char *end;
        long token = strtol(member.key, &end, 10);
        double bias = is_lenient ? bias_of(member.val) : NAN;
        if (isnan(bias)) bias = field_number(&biases, member.key, -100, 100);
        bool is_text = end == member.key || *end;
        if (is_text ? !is_lenient : token < 0 || token > INT32_MAX)
            field_fail(f, "logit_bias", "the key \"%.40s\" is not a token id", member.key);
        else if (!isnan(bias) && is_text)
            add_text_bias(t, f, member.key, bias);
        else if (!isnan(bias))
            add_bias(t, f, (lathe_token)token, bias);
    }
}

static void read_token_ids(fields *f, const char *key, buffer *tokens) {
    json_object *ids = field_of_type(f, key, json_type_array);
    for (size_t i = 0; i < json_length(ids) && !f->problem->status; i++) {
        json_object *id = json_object_array_get_idx(ids, i);
        lathe_token token = json_object_is_type(id, json_type_int) ? json_object_get_int(id) : -1;
        if (token < 0) field_fail(f, key, "item %zu is not a token id", i);
        buffer_append(tokens, &token, sizeof token);
    }
    if (tokens->failed) problem_out_of_memory(f->problem);
}

/* `strings` is a list of const char *. */
static void read_strings(fields *f, const char *key, buffer *strings) {
    json_object *words = field_of_type(f, key, json_type_array);
    for (size_t i = 0; i < json_length(words) && !f->problem->status; i++) {
        json_object *word = json_object_array_get_idx(words, i);
        const char *text =
            json_object_is_type(word, json_type_string) ? json_object_get_string(word) : NULL;
        if (!text || strlen(text) != (size_t)json_object_get_string_len(word))
            field_fail(f, key, "must hold strings, with no zero character");
        buffer_append(strings, (const void *)&text, sizeof text);
    }
    if (strings->failed) problem_out_of_memory(f->problem);
}

void extensions_read(task *t, fields *f) {
    refuse_unsupported(f, t->api);
    sampler_order_read(t, f);
    read_logit_bias(t, f);
    read_strings(f, "bad_words", &t->bad_words);
    /* Presets send these whether or not DRY is on, some as one string of JSON. */
    if (t->sampling.values[SAMPLING_DRY_MULTIPLIER] > 0)
        read_strings(f, "dry_sequence_breakers", &t->dry_breakers);
    read_token_ids(f, "stop_token_ids", &t->stop_tokens);
    read_token_ids(f, "allowed_token_ids", &t->allowed_tokens);
    if (field_any(f, "allowed_token_ids") && !t->allowed_tokens.length)
        field_fail(f, "allowed_token_ids", "must not be empty");
    t->min_tokens = field_count(f, "min_tokens", 0, INT32_MAX,
                                field_count(f, "min_new_tokens", 0, INT32_MAX, 0));
    t->ignore_stop_tokens = field_bool(f, "ignore_eos", false);
    t->include_stop =
        field_bool(f, "include_stop_str_in_output", field_bool(f, "no_stop_trim", false));
    if (field_any(f, "skip_special_tokens"))
        t->control_text = field_bool(f, "skip_special_tokens", true) ? LATHE_CONTROL_TEXT_NONE
                                                                     : LATHE_CONTROL_TEXT_ALL;
}

void extensions_read_recipe(task *t, fields *body) {
    t->prompt_name = field_string(body, "prompt_name", NULL);
    t->instruction = field_string(body, "instruction", NULL);
    int kept = field_count(body, "truncate_prompt_tokens", -1, INT32_MAX, 0); /* vLLM's */
    t->truncate = field_bool(body, "truncate", t->truncate || kept);
    t->most_input_tokens = kept > 0 ? kept : 0;
    field_choice(body, "truncation_side", "right");
    field_choice(body, "truncation_direction", "right, Right");
    size_t count = task_prompt_count(t), repeated = (size_t)json_object_get_string_len(t->query);
    if (t->instruction) repeated += strlen(t->instruction);
    if (repeated * count > LIMIT_REPEATED_BYTES)
        field_fail(body, t->query ? "query" : "instruction",
                   "would be repeated for %zu texts, and the limit is %d bytes in all; send fewer",
                   count, LIMIT_REPEATED_BYTES);
    bool is_bare = t->unframed;
    for (size_t i = 0; i < count; i++) is_bare |= json_length(task_prompts(t)[i]) > 0;
    if (is_bare && (t->prompt_name || t->instruction || t->most_input_tokens))
        field_fail(body,
                   t->prompt_name   ? "prompt_name"
                   : t->instruction ? "instruction"
                                    : "truncate_prompt_tokens",
                   "cannot be used with token ids, or without special tokens");
}

void extensions_read_embedding(task *t, fields *body) {
    t->unframed = !field_bool(body, "add_special_tokens", true);
    extensions_read_recipe(t, body);
    field_choice(body, "embed_dtype", "float32");
    field_choice(body, "endianness", "native, little");
    const char *unscaled = "embeddings that are not of unit length";
    field_refuse_false(body, "normalize", unscaled);
    field_refuse_false(body, "use_activation", unscaled);
    if (field_count(body, "embd_normalize", -1, INT32_MAX, 2) != 2) /* the Euclidean norm */
        field_refuse_any(body, "embd_normalize", unscaled);
}
