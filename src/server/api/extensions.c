#include "server/api/extensions.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"

/* ---- Refused ---- */

/* Off when false, zero or empty. */
static const struct {
    const char *key, *feature;
} SWITCHES[] = {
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
    /* llama-server */
    {"mirostat", "Mirostat sampling"},
    {"dry_multiplier", "the DRY penalty"},
    {"xtc_probability", "XTC sampling"},
    {"samplers", "a choice of samplers or their order"},
    {"n_indent", "ending a reply by its indentation"},
    {"n_probs", "this form of \"logprobs\""},
    {"post_sampling_probs", "probabilities after sampling"},
    {"return_tokens", "token ids in a reply"},
    {"response_fields", "a choice of a reply's fields"},
    {"preserved_tokens", "a choice of control tokens, only \"skip_special_tokens\""},
    {"lora", "a choice of adapters here"},
    /* SGLang, and OpenRouter */
    {"lora_path", "a choice of adapters here"},
    {"custom_logit_processor", "plug-in samplers"},
    {"stop_regex", "ending a reply at a pattern"},
    {"top_a", "top-a sampling"},
};

/* Off between two values, inclusive. */
static const struct {
    const char *key;
    double lowest, highest;
    const char *feature;
} DIALS[] = {
    {"typical_p", 1, INFINITY, "typical sampling"},
    {"tfs_z", 1, INFINITY, "tail-free sampling"},
    {"top_n_sigma", -INFINITY, 0, "top-n-sigma sampling"},
    {"dynatemp_range", -INFINITY, 0, "dynamic temperature"},
    {"adaptive_target", -INFINITY, -0x1p-149, "adaptive sampling"},
    {"min_keep", -INFINITY, 1, "a least number of candidates"},
    {"t_max_predict_ms", -INFINITY, 0, "a time limit"},
};

static void refuse_unsupported(fields *f) {
    for (size_t i = 0; i < COUNT_OF(SWITCHES); i++)
        field_refuse(f, SWITCHES[i].key, SWITCHES[i].feature);
    for (size_t i = 0; i < COUNT_OF(DIALS); i++) {
        double value = field_number(f, DIALS[i].key, -INFINITY, INFINITY);
        if (value < DIALS[i].lowest || value > DIALS[i].highest)
            field_refuse_any(f, DIALS[i].key, DIALS[i].feature);
    }
    field_choice(f, "reasoning_format", "auto, deepseek");
    field_refuse_false(f, "separate_reasoning", "reasoning inside the answer");
}

/* ---- Obeyed ---- */

static void read_logit_bias(task *t, fields *f) {
    if (field_is_empty(f, "logit_bias")) return;
    fields biases = field_object(f, "logit_bias");
    if (!biases.object) return;
    json_object_iter member;
    json_object_object_foreachC(biases.object, member) {
        char *end;
        long token = strtol(member.key, &end, 10);
        double bias = field_number(&biases, member.key, -100, 100);
        if (end == member.key || *end || token < 0 || token > INT32_MAX)
            field_fail(f, "logit_bias", "the key \"%.40s\" is not a token id", member.key);
        else if (!isnan(bias))
            buffer_append(&t->biases, &(lathe_logit_bias){(lathe_token)token, (float)bias},
                          sizeof(lathe_logit_bias));
    }
    if (t->biases.failed) problem_out_of_memory(f->problem);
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

static void read_bad_words(task *t, fields *f) {
    json_object *words = field_of_type(f, "bad_words", json_type_array);
    for (size_t i = 0; i < json_length(words) && !f->problem->status; i++) {
        json_object *word = json_object_array_get_idx(words, i);
        const char *text =
            json_object_is_type(word, json_type_string) ? json_object_get_string(word) : NULL;
        if (!text || strlen(text) != (size_t)json_object_get_string_len(word))
            field_fail(f, "bad_words", "must hold strings, with no zero character");
        buffer_append(&t->bad_words, (const void *)&text, sizeof text);
    }
    if (t->bad_words.failed) problem_out_of_memory(f->problem);
}

void extensions_read(task *t, fields *f) {
    refuse_unsupported(f);
    read_logit_bias(t, f);
    read_bad_words(t, f);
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

void extensions_read_embedding(task *t, fields *body) {
    t->unframed = !field_bool(body, "add_special_tokens", true);
    field_refuse(body, "truncate_prompt_tokens", "cutting a prompt");
    field_choice(body, "embed_dtype", "float32");
    field_choice(body, "endianness", "native, little");
    const char *unscaled = "embeddings that are not of unit length";
    field_refuse_false(body, "normalize", unscaled);
    field_refuse_false(body, "use_activation", unscaled);
    if (field_count(body, "embd_normalize", -1, INT32_MAX, 2) != 2) /* the Euclidean norm */
        field_refuse_any(body, "embd_normalize", unscaled);
}
