/* An APR file's tokenizer, in GGUF's spelling. One that aprender made from safetensors has only the
 * vocabulary and the merges: the rest is recognised from the vocabulary, or read from beside it. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/apr/apr_private.h"

#define KEY(name) "tokenizer.ggml." name

const apr_key APR_PLAIN_KEYS[] = {
    {"name", "general.name"},
    {"description", "general.description"},
    {"author", "general.author"},
    {"license", "general.license"},
    {"chat_template", "tokenizer.chat_template"},
    {"tokenizer.model", KEY("model")},
    {"tokenizer.pre_type", KEY("pre")},
    {"tokenizer.bos_token_id", KEY("bos_token_id")},
    {"tokenizer.eos_token_id", KEY("eos_token_id")},
    {"tokenizer.padding_token_id", KEY("padding_token_id")},
    {"tokenizer.add_bos_token", KEY("add_bos_token")},
    {NULL, NULL},
};

bool apr_has_token(const apr_reader *r, const char *spelling) {
    const metadata_array *tokens = &r->arrays[APR_VOCABULARY];
    for (size_t i = 0; i < tokens->count; i++)
        if (reader_view_is(tokens->strings[i], spelling)) return true;
    return false;
}

static bool is_listed(string_view word, const char *const *list, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (reader_view_is(word, list[i])) return true;
    return false;
}

/* ---- The kind of tokenizer ---- */

/* GGUF's name for the kind, or NULL. */
static const char *find_model(const apr_reader *r) {
    const char *model = json_get_string(r->metadata, "tokenizer.model", NULL);
    /* From safetensors, aprender writes "BPE" for both kinds. GGUF's names are in lower case. */
    if (model && islower((uint8_t)*model) && strcmp(model, "bpe") != 0) return model;
    if (apr_has_token(r, "<0x0A>")) return "llama";
    return apr_has_token(r, "\xc4\xa0") ? "gpt2" : NULL; /* a space, as byte-level BPE spells it */
}

/* GGUF's name for the way that a byte-level tokenizer splits text, or NULL. */
static const char *find_splitting(const apr_reader *r) {
    static const struct {
        const char *name, *token;
        size_t least, most; /* tokens */
    } known[] = {
        {"qwen2", "<|im_start|>", 151646, 152064},
        {"llama-bpe", "<|begin_of_text|>", 128256, 128256},
        {"tekken", "[INST]", 131072, 131072},
        {"smollm", "<jupyter_start>", 49152, 49152},
        {"gpt-2", "<|endoftext|>", 50257, 50257},
    };
    const char *stated = json_get_string(r->metadata, "tokenizer.pre_type", NULL);
    if (stated) return stated;
    size_t count = r->arrays[APR_VOCABULARY].count;
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (count >= known[i].least && count <= known[i].most && apr_has_token(r, known[i].token))
            return known[i].name;
    return NULL;
}

/* ---- Token types ---- */

enum { GGUF_NORMAL = 1, GGUF_UNKNOWN, GGUF_CONTROL, GGUF_USER_DEFINED, GGUF_UNUSED, GGUF_BYTE };

/* Text is split between letters and closing brackets, so merges never make such a token. */
static bool is_tag(string_view token) {
    if (token.length < 3) return false;
    char first = token.data[0], last = token.data[token.length - 1];
    if (!(first == '<' && last == '>') && !(first == '[' && last == ']')) return false;
    for (size_t i = 0; i < token.length; i++)
        if ((uint8_t)token.data[i] < 0x80 && isalpha(token.data[i])) return true;
    return false;
}

static int32_t guess_type(string_view token, bool is_first) {
    static const char *const shown[] = {"<think>",      "</think>",        "<tool_call>",
                                        "</tool_call>", "<tool_response>", "</tool_response>"};
    if (token.length == 6 && memcmp(token.data, "<0x", 3) == 0) return GGUF_BYTE;
    if (!is_tag(token)) return GGUF_NORMAL;
    /* Ids without a token are filled with these. */
    if (reader_view_is(token, "<unk>")) return is_first ? GGUF_UNKNOWN : GGUF_UNUSED;
    if (token.length > 5 && memcmp(token.data, "[PAD", 4) == 0) return GGUF_UNUSED;
    return is_listed(token, shown, COUNT_OF(shown)) ? GGUF_USER_DEFINED : GGUF_CONTROL;
}

static lathe_status guess_types(apr_reader *r, bool is_byte_level) {
    const metadata_array *tokens = &r->arrays[APR_VOCABULARY];
    int32_t *types = reader_allocate(r->source, tokens->count * sizeof *types);
    if (!types) return FAIL_MEMORY(r->error);
    for (size_t i = 0; i < tokens->count; i++) types[i] = guess_type(tokens->strings[i], i == 0);
    /* Byte-level tokenizers add their tokens at either end. Qwen has a plain <s> in between. */
    size_t first = 0, end = is_byte_level ? tokens->count : 0;
    while (first < end && types[first] != GGUF_NORMAL) first++;
    while (first < end && types[end - 1] != GGUF_NORMAL) end--;
    for (size_t i = first; i < end; i++) types[i] = GGUF_NORMAL;
    r->arrays[APR_TOKEN_TYPES] = (metadata_array){.count = tokens->count, .integers = types};
    return LATHE_OK;
}

/* ---- SentencePiece's scores ---- */

/* `ranks` gives each merge's place in the list, by the token that it makes. */
static lathe_status rank_merges(apr_reader *r, json_object *ranks, buffer *word) {
    const metadata_array *merges = &r->arrays[APR_MERGES];
    for (size_t i = merges->count; i-- > 0;) {
        string_view merge = merges->strings[i];
        buffer_truncate(word, 0);
        buffer_append(word, "", 0);
        for (size_t at = 0; at < merge.length; at++)
            if (merge.data[at] != ' ') buffer_append(word, merge.data + at, 1);
        json_object *rank = word->failed ? NULL : json_object_new_int64((int64_t)i);
        if (rank && json_object_object_add(ranks, word->data, rank) == 0) continue;
        json_object_put(rank);
        return FAIL_MEMORY(r->error);
    }
    return LATHE_OK;
}

/* tokenizer.json lists its merges in the order of their results' scores. */
static lathe_status score_by_merges(apr_reader *r) {
    const metadata_array *tokens = &r->arrays[APR_VOCABULARY];
    float *scores = reader_allocate(r->source, tokens->count * sizeof *scores);
    json_object *ranks = json_object_new_object();
    buffer word = {0};
    lathe_status status = scores && ranks ? rank_merges(r, ranks, &word) : FAIL_MEMORY(r->error);
    for (size_t i = 0; status == LATHE_OK && i < tokens->count; i++) {
        buffer_truncate(&word, 0);
        buffer_append(&word, tokens->strings[i].data, tokens->strings[i].length);
        if (word.failed)
            status = FAIL_MEMORY(r->error);
        else
            scores[i] = -(float)json_get_integer(ranks, word.data, INT32_MAX);
    }
    json_object_put(ranks);
    buffer_free(&word);
    r->arrays[APR_SCORES] = (metadata_array){.count = tokens->count, .floats = scores};
    return status;
}

/* ---- The chat template ---- */

static const char CHATML_TEMPLATE[] =
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

static const char LLAMA3_TEMPLATE[] =
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}";

static lathe_status supply_template(apr_reader *r, const char *template) {
    if (!template) return LATHE_OK;
    return apr_supply(r, "tokenizer.chat_template", json_object_new_string(template));
}

static lathe_status read_template_files(apr_reader *r) {
    char *text;
    TRY(model_file_read_text(r->source, "chat_template.jinja", &text, NULL, r->error));
    lathe_status status = supply_template(r, text);
    free(text);
    TRY(status);
    json_object *file;
    TRY(model_file_read_json(r->source, "tokenizer_config.json", &file, r->error));
    status = supply_template(r, json_get_string(file, "chat_template", NULL));
    json_object_put(file);
    return status;
}

/* The format's own engine also falls back on the markup that the vocabulary has. */
static lathe_status find_template(apr_reader *r) {
    TRY(supply_template(r, json_get_string(r->metadata, "tokenizer.chat_template", NULL)));
    if (json_get(r->source->config, "tokenizer.chat_template")) return LATHE_OK;
    TRY(read_template_files(r));
    if (apr_has_token(r, "<|im_start|>")) return supply_template(r, CHATML_TEMPLATE);
    return supply_template(r, apr_has_token(r, "<|start_header_id|>") ? LLAMA3_TEMPLATE : NULL);
}

/* ---- The whole tokenizer ---- */

static lathe_status add_array(apr_reader *r, const char *key, metadata_array array) {
    named_array added = {key, array};
    buffer_append(&r->source->arrays, &added, sizeof added);
    return r->source->arrays.failed ? FAIL_MEMORY(r->error) : LATHE_OK;
}

static lathe_status add_arrays(apr_reader *r) {
    for (int i = 0; i < APR_ARRAY_COUNT; i++)
        if (r->arrays[i].count || r->arrays[i].strings)
            TRY(add_array(r, APR_ARRAYS[i].gguf, r->arrays[i]));
    return LATHE_OK;
}

/* The GGUF reader gives these as arrays, and not among the settings. */
static lathe_status move_id_lists(apr_reader *r) {
    static const char *const keys[] = {KEY("suppress_tokens"), KEY("eos_token_ids")};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_object *list = json_get_array(r->source->config, keys[i]);
        if (!list) continue;
        size_t count = json_length(list);
        int32_t *ids = reader_allocate(r->source, count * sizeof *ids);
        if (!ids) return FAIL_MEMORY(r->error);
        for (size_t at = 0; at < count; at++)
            ids[at] = json_object_get_int(json_object_array_get_idx(list, at));
        TRY(add_array(r, keys[i], (metadata_array){.count = count, .integers = ids}));
        json_object_object_del(r->source->config, keys[i]);
    }
    return LATHE_OK;
}

lathe_status apr_adapt_tokenizer(apr_reader *r) {
    if (r->has_gguf_settings) {
        TRY(move_id_lists(r));
        return add_arrays(r);
    }
    const char *model = r->arrays[APR_VOCABULARY].count ? find_model(r) : NULL;
    bool is_byte_level = model && strcmp(model, "gpt2") == 0;
    const char *splitting = is_byte_level ? find_splitting(r) : NULL;
    if (!model || (is_byte_level && !splitting)) {
        r->needs_folder = true; /* for its tokenizer.json */
        return LATHE_OK;
    }
    TRY(apr_supply(r, KEY("model"), json_object_new_string(model)));
    if (splitting) TRY(apr_supply(r, KEY("pre"), json_object_new_string(splitting)));
    for (const apr_key *key = APR_PLAIN_KEYS; key->apr; key++)
        TRY(apr_share(r, key->gguf, json_get(r->metadata, key->apr)));
    if (!r->arrays[APR_TOKEN_TYPES].count) TRY(guess_types(r, is_byte_level));
    if (!is_byte_level && !r->arrays[APR_SCORES].count && r->arrays[APR_MERGES].count)
        TRY(score_by_merges(r));
    TRY(find_template(r));
    return add_arrays(r);
}
