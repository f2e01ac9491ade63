/* A tokenizer as GGUF's keys. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_build.h"
#include "text/tokenizer/private.h"
#include "text/tokenizer/split_schemes.h"
#include "text/tokenizer/writers.h"

#define KEY(name) "tokenizer.ggml." name

const char TOKENIZER_PROBE[] =
    "It's HE'LL, they're camelCase HTTPServer 1234567 x9 3.14 \xc2\xbd (a+b)=c; `d`|~$ ...\n\n"
    "a/b:/\n/c  two   three\t\ttab \n \r\nend!\r\n\r\n_under -dash #1 .dot 2nd  42 "
    "caf\xc3\xa9 cafe\xcc\x81s \xe0\xa4\xb9\xe0\xa4\xbf\xe0\xa4\x82\xe0\xa4\xa6\xe0\xa5\x80 "
    "a\xe4\xb8\xad\xe6\x96\x87\xe3\x81\x8b\xed\x95\x9cz\xe3\x80\x82 \xf0\x9f\x99\x82!   ";

typedef struct writer {
    const lathe_tokenizer *tokenizer;
    const vocabulary *words;
    int32_t rows;
    json_object *settings;
    bool failed;
} writer;

static json_object *put(writer *w, const char *key, json_object *value) {
    return json_put(&w->failed, w->settings, key, value);
}

static lathe_status refuse(const char *what, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "GGUF's keys have no name for this tokenizer's %s; run the model as it is", what);
}

/* ---- Naming the way of splitting ---- */

typedef struct cuts {
    bool at[sizeof TOKENIZER_PROBE];
} cuts;

/* Cuts the piece from `start` to `end` on both sides of each match. */
static lathe_status cut_piece(const pattern *matcher, pattern_scratch *scratch, size_t start,
                              size_t end, cuts *made, lathe_error *error) {
    pattern_search search = {matcher, scratch, TOKENIZER_PROBE + start, end - start, false, 0, 0};
    do {
        TRY(pattern_next(&search, error));
        made->at[start + search.start] = made->at[start + search.end] = true;
    } while (search.found);
    return LATHE_OK;
}

/* Files spell one scheme in many ways, so schemes are compared by what they do. */
static lathe_status cut_probe(const text_steps *steps, pattern_scratch *scratch, cuts *made,
                              lathe_error *error) {
    *made = (cuts){{true}};
    made->at[sizeof TOKENIZER_PROBE - 1] = true;
    for (const text_step *step = steps->steps; step < steps->steps + steps->count; step++) {
        if (step->kind == TEXT_STEP_SPELL_BYTES) continue;
        bool isolates =
            step->behavior == SPLIT_ISOLATED || (step->behavior == SPLIT_REMOVED && step->invert);
        if (step->kind != TEXT_STEP_SPLIT || !isolates) return refuse("pre-tokenizer", error);
        cuts before = *made;
        for (size_t start = 0, end = 1; end < sizeof TOKENIZER_PROBE; end++) {
            if (!before.at[end]) continue;
            TRY(cut_piece(step->matcher, scratch, start, end, made, error));
            start = end;
        }
    }
    return LATHE_OK;
}

static lathe_status cut_by_scheme(const split_scheme *scheme, pattern_scratch *scratch, cuts *made,
                                  lathe_error *error) {
    text_steps steps = {0};
    lathe_status status = split_scheme_add_steps(scheme, &steps, error);
    if (status == LATHE_OK) status = cut_probe(&steps, scratch, made, error);
    text_steps_free(&steps);
    return status;
}

/* Taking whole words seldom changes their ids, so it only decides between equals. */
static lathe_status name_scheme(writer *w, pattern_scratch *scratch, lathe_error *error) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    const text_step *first = tokenizer->normalizer.steps;
    bool uses_nfc = tokenizer->normalizer.count == 1 && first->kind == TEXT_STEP_UNICODE &&
                    first->compose && !first->compatibility;
    if (tokenizer->normalizer.count && !uses_nfc) return refuse("normalizer", error);
    cuts wanted, made;
    TRY(cut_probe(&tokenizer->pre_tokenizer, scratch, &wanted, error));
    const split_scheme *chosen = NULL;
    for (const split_scheme *s = SPLIT_SCHEMES; s < SPLIT_SCHEMES + SPLIT_SCHEME_COUNT; s++) {
        TRY(cut_by_scheme(s, scratch, &made, error));
        if (memcmp(&made, &wanted, sizeof made) != 0 || uses_nfc != !!(s->traits & USES_NFC))
            continue;
        if (!chosen || tokenizer->model.ignore_merges == !!(s->traits & IGNORES_MERGES)) chosen = s;
    }
    if (!chosen) return refuse("pre-tokenizer", error);
    const char *name = chosen->names + 1;
    put(w, KEY("pre"), json_object_new_string_len(name, (int)strcspn(name, " ")));
    return LATHE_OK;
}

/* ---- Tokens and merges ---- */

static const bpe_merge *merges_end(const bpe_model *model) {
    return (const bpe_merge *)(model->merges.data + model->merges.length);
}

/* llama.cpp reads Gemma 4's reasoning and calls from its text, so these must be spelled out. */
static bool is_visible_marker(const char *spelling) {
    static const char *const markers[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                          "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                          "<|\"|>"};
    for (size_t i = 0; i < COUNT_OF(markers); i++)
        if (strcmp(spelling, markers[i]) == 0) return true;
    return false;
}

static int type_of(const writer *w, lathe_token token) {
    const char *spelling = vocabulary_spelling(w->words, token);
    switch ((token_kind)w->words->entries[token].kind) {
    case TOKEN_NORMAL: return GGUF_NORMAL;
    case TOKEN_BYTE: return GGUF_BYTE;
    case TOKEN_ADDED: return GGUF_USER_DEFINED;
    case TOKEN_CONTROL:
        if (token == w->tokenizer->model.unknown) return GGUF_UNKNOWN;
        return is_visible_marker(spelling) ? GGUF_USER_DEFINED : GGUF_CONTROL;
    default: return GGUF_UNUSED;
    }
}

/* `scores` is NULL unless the model has them. */
static void put_tokens(writer *w, const float *scores) {
    json_object *tokens = put(w, KEY("tokens"), json_object_new_array());
    json_object *types = put(w, KEY("token_type"), json_object_new_array());
    for (lathe_token token = 0; token < w->rows && !w->failed; token++) {
        char padding[32];
        const char *spelling = padding;
        int length = token < w->words->count ? w->words->entries[token].spelling_length : 0;
        int type = length ? type_of(w, token) : GGUF_UNUSED;
        if (length)
            spelling = vocabulary_spelling(w->words, token);
        else
            length = snprintf(padding, sizeof padding, "[PAD%d]", token);
        /* GGUF marks the pieces that start a word, where WordPiece marks the others. */
        char marked[sizeof SENTENCEPIECE_SPACE + VOCABULARY_MAX_TOKEN_BYTES];
        if (w->words->alphabet == ALPHABET_WORDPIECE &&
            (type == GGUF_NORMAL || type == GGUF_USER_DEFINED)) {
            size_t lead =
                strstr(spelling, WORDPIECE_INSIDE) == spelling ? strlen(WORDPIECE_INSIDE) : 0;
            length = snprintf(marked, sizeof marked, "%s%s", lead ? "" : SENTENCEPIECE_SPACE,
                              spelling + lead);
            spelling = marked;
        }
        /* Gemma's runs of spaces are reached by merging, which scores do only for normal tokens. */
        if (scores && type == GGUF_USER_DEFINED && strstr(spelling, SENTENCEPIECE_SPACE))
            type = GGUF_NORMAL;
        json_push(&w->failed, tokens, json_object_new_string_len(spelling, length));
        json_push(&w->failed, types, json_object_new_int(type));
    }
    json_object *list = scores ? put(w, KEY("scores"), json_object_new_array()) : NULL;
    for (lathe_token token = 0; list && token < w->rows; token++)
        json_push(&w->failed, list, json_object_new_double(scores[token]));
}

static void put_merges(writer *w) {
    const bpe_model *model = &w->tokenizer->model;
    json_object *list = put(w, KEY("merges"), json_object_new_array());
    buffer line = {0};
    for (const bpe_merge *m = (const bpe_merge *)model->merges.data; m < merges_end(model); m++) {
        if (max64(max64(m->left, m->right), m->result) >= w->rows) continue;
        buffer_truncate(&line, 0);
        buffer_printf(&line, "%s %s", vocabulary_spelling(w->words, m->left),
                      vocabulary_spelling(w->words, m->right));
        json_push(&w->failed, list, line.failed ? NULL : json_object_new_string(line.data));
    }
    buffer_free(&line);
}

/* The list of merges was made from SentencePiece's scores, and a token's first merge gives its
 * place among them. */
static void put_scored_tokens(writer *w) {
    size_t count;
    bpe_merge *merges = bpe_sorted_merges(&w->tokenizer->model, &count);
    float *scores = malloc((size_t)w->rows * sizeof *scores);
    if (merges && scores) {
        for (lathe_token token = 0; token < w->rows; token++) scores[token] = -(float)count;
        for (size_t i = count; i-- > 0;)
            if (merges[i].result < w->rows) scores[merges[i].result] = -(float)i;
        put_tokens(w, scores);
    } else {
        w->failed = true;
    }
    free(scores);
    free(merges);
}

static void put_flag(writer *w, const char *key, bool value) {
    put(w, key, json_object_new_boolean(value));
}

static bool is_only_step(const text_steps *steps, text_step_kind kind) {
    return steps->count == 1 && steps->steps[0].kind == kind;
}

static lathe_status put_wordpiece(writer *w, lathe_error *error) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    unsigned changes = tokenizer->normalizer.steps[0].changes;
    if (!is_only_step(&tokenizer->normalizer, TEXT_STEP_BERT) || !(changes & BERT_CLEANS))
        return refuse("normalizer", error);
    if (!is_only_step(&tokenizer->pre_tokenizer, TEXT_STEP_SPLIT_WORDS))
        return refuse("pre-tokenizer", error);
    put(w, KEY("model"), json_object_new_string("bert"));
    put_flag(w, KEY("normalizer.lowercase"), changes & BERT_LOWERS_CASE);
    put_flag(w, KEY("normalizer.strip_accents"), changes & BERT_STRIPS_ACCENTS);
    if (!(changes & BERT_SPACES_CHINESE)) put_flag(w, GGUF_JOINS_CHINESE, true);
    put_tokens(w, NULL);
    return LATHE_OK;
}

static size_t count_tokens(writer *w, const char *text) {
    buffer ids = {0};
    text_piece piece = {.text = text, .length = strlen(text)};
    w->failed |= tokenizer_encode(w->tokenizer, piece, 0, &ids, NULL) == LATHE_ERROR_MEMORY;
    size_t count = ids.length / sizeof(lathe_token);
    buffer_free(&ids);
    return count;
}

static lathe_status put_unigram(writer *w, lathe_error *error) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    if (text_steps_find(&tokenizer->normalizer, TEXT_STEP_UNICODE))
        return refuse("normalizer", error);
    put(w, KEY("model"), json_object_new_string("t5"));
    put_flag(w, KEY("add_space_prefix"),
             text_steps_find(&tokenizer->pre_tokenizer, TEXT_STEP_PREPEND));
    /* Files spell the rules for spaces in many ways, so they are known by what they do. */
    bool removes_spaces = count_tokens(w, "a   a") == count_tokens(w, "a a");
    put_flag(w, KEY("remove_extra_whitespaces"), removes_spaces);
    if (removes_spaces && count_tokens(w, "a ") > count_tokens(w, "a"))
        put_flag(w, GGUF_KEEPS_END_SPACES, true);
    const text_step *step = text_steps_find(&tokenizer->normalizer, TEXT_STEP_MAP);
    json_object *bytes = step ? put(w, KEY("precompiled_charsmap"), json_object_new_array()) : NULL;
    for (size_t i = 0; bytes && i < step->map.length; i++)
        json_push(&w->failed, bytes, json_object_new_int((uint8_t)step->map.data[i]));
    float *scores = calloc((size_t)w->rows, sizeof *scores);
    if (!scores) return FAIL_MEMORY(error);
    for (lathe_token token = 0; token < min64(w->rows, w->words->count); token++)
        scores[token] = (float)tokenizer->unigram.scores[token];
    put_tokens(w, scores);
    free(scores);
    return LATHE_OK;
}

static lathe_status put_model(writer *w, lathe_error *error) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    if (tokenizer->kind == TOKENIZER_WORDPIECE) return put_wordpiece(w, error);
    if (text_steps_find(&tokenizer->normalizer, TEXT_STEP_BERT)) return refuse("normalizer", error);
    if (tokenizer->kind == TOKENIZER_UNIGRAM) return put_unigram(w, error);
    if (text_steps_find(&tokenizer->normalizer, TEXT_STEP_MAP)) return refuse("normalizer", error);
    if (w->words->alphabet == ALPHABET_BYTE_LEVEL) {
        put(w, KEY("model"), json_object_new_string("gpt2"));
        pattern_scratch *scratch = pattern_scratch_new();
        lathe_status status = scratch ? name_scheme(w, scratch, error) : FAIL_MEMORY(error);
        pattern_scratch_free(scratch);
        TRY(status);
    } else {
        if (text_steps_find(&tokenizer->normalizer, TEXT_STEP_UNICODE))
            return refuse("normalizer", error);
        bool adds_space = text_steps_find(&tokenizer->normalizer, TEXT_STEP_PREPEND) ||
                          text_steps_find(&tokenizer->pre_tokenizer, TEXT_STEP_PREPEND);
        const char *architecture = json_get_string(w->settings, "general.architecture", "");
        bool lists_merges = !adds_space && strcmp(architecture, "gemma4") == 0;
        put(w, KEY("model"), json_object_new_string(lists_merges ? "gemma4" : "llama"));
        put(w, KEY("add_space_prefix"), json_object_new_boolean(adds_space));
        if (!lists_merges) {
            put_scored_tokens(w);
            return LATHE_OK;
        }
    }
    put_tokens(w, NULL);
    put_merges(w);
    return LATHE_OK;
}

/* ---- Tokens with a role ---- */

static void put_id(writer *w, const char *key, lathe_token token) {
    if (token != NO_TOKEN && token < w->rows) put(w, key, json_object_new_int(token));
}

/* llama.cpp has two keys for further stop ids, and finds the usual ones by their spelling. The
 * whole list goes under Ollama's key. */
static void put_stops(writer *w, lathe_token eos) {
    static const char *const keys[] = {KEY("eot_token_id"), KEY("eom_token_id")};
    json_object *list = put(w, KEY("eos_token_ids"), json_object_new_array());
    size_t keys_used = 0;
    for (lathe_token token = 0; token < min64(w->words->count, w->rows); token++) {
        if (!w->words->entries[token].is_stop) continue;
        json_push(&w->failed, list, json_object_new_int(token));
        if (eos == NO_TOKEN) eos = token;
        if (token != eos && keys_used < COUNT_OF(keys) &&
            !tokenizer_is_usual_stop(vocabulary_spelling(w->words, token)))
            put_id(w, keys[keys_used++], token);
    }
    put_id(w, KEY("eos_token_id"), eos);
    if (json_length(list) < 2) json_object_object_del(w->settings, KEY("eos_token_ids"));
}

static void put_roles(writer *w) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    lathe_token bos = tokenizer_named_token(tokenizer, NAMED_BOS);
    lathe_token eos = tokenizer_named_token(tokenizer, NAMED_EOS);
    lathe_token unknown = tokenizer_named_token(tokenizer, NAMED_UNKNOWN);
    put_id(w, KEY("bos_token_id"), tokenizer->before.count ? tokenizer->before.tokens[0] : bos);
    put_stops(w, tokenizer->after.count ? tokenizer->after.tokens[0] : eos);
    put_id(w, KEY("unknown_token_id"), unknown == NO_TOKEN ? tokenizer->model.unknown : unknown);
    put_id(w, KEY("padding_token_id"), tokenizer_named_token(tokenizer, NAMED_PADDING));
    bool ends_with_separator = tokenizer->kind == TOKENIZER_WORDPIECE && tokenizer->after.count;
    put_id(w, KEY("seperator_token_id"),
           ends_with_separator ? tokenizer->after.tokens[0]
                               : tokenizer_named_token(tokenizer, NAMED_SEPARATOR));
    put_id(w, KEY("mask_token_id"), tokenizer_named_token(tokenizer, NAMED_MASK));
    put(w, KEY("add_bos_token"), json_object_new_boolean(tokenizer->before.count > 0));
    put(w, KEY("add_eos_token"), json_object_new_boolean(tokenizer->after.count > 0));
}

static void put_own_tokens(writer *w) {
    const chat_templates *chat = &w->tokenizer->chat;
    for (int i = 0; i < chat->own_token_count; i++) {
        buffer key = {0};
        buffer_printf(&key, GGUF_OWN_TOKEN_PREFIX "%s", chat->own_tokens[i].variable);
        w->failed |= key.failed;
        if (!key.failed) put(w, key.data, json_object_new_string(chat->own_tokens[i].spelling));
        buffer_free(&key);
    }
}

static void put_templates(writer *w) {
    const chat_templates *chat = &w->tokenizer->chat;
    if (chat->usual.source)
        put(w, "tokenizer.chat_template", json_object_new_string(chat->usual.source));
    if (!chat->with_tools.source) return;
    put(w, "tokenizer.chat_template.tool_use", json_object_new_string(chat->with_tools.source));
    json_push(&w->failed, put(w, "tokenizer.chat_templates", json_object_new_array()),
              json_object_new_string("tool_use"));
}

lathe_status tokenizer_write_gguf(const lathe_tokenizer *tokenizer, int32_t rows,
                                  json_object *settings, lathe_error *error) {
    writer w = {tokenizer, &tokenizer->words, rows, settings, false};
    TRY(put_model(&w, error));
    put_roles(&w);
    put_own_tokens(&w);
    put_templates(&w);
    return w.failed ? FAIL_MEMORY(error) : LATHE_OK;
}
