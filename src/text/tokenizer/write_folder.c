/* A tokenizer as the files of a Hugging Face folder. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_build.h"
#include "text/tokenizer/private.h"
#include "text/tokenizer/writers.h"
#include "text/utf8.h"

#define BYTE_LEVEL \
    "{'type': 'ByteLevel', 'add_prefix_space': false, 'trim_offsets': false, 'use_regex': false}"

typedef struct writer {
    const lathe_tokenizer *tokenizer;
    const vocabulary *words;
    bool failed;
} writer;

/* `json` may use single quotes. */
static json_object *put_json(writer *w, json_object *object, const char *key, const char *json) {
    return json_put(&w->failed, object, key, json_tokener_parse(json));
}

static json_object *push_json(writer *w, json_object *list, const char *json) {
    return json_push(&w->failed, list, json_tokener_parse(json));
}

static void put_text(writer *w, json_object *object, const char *key, const char *text) {
    if (text) json_put(&w->failed, object, key, json_object_new_string(text));
}

/* ---- The stages around the model ---- */

static void push_step(writer *w, json_object *list, const text_step *step) {
    json_object *part = NULL;
    switch (step->kind) {
    case TEXT_STEP_UNICODE: push_json(w, list, "{'type': 'NFC'}"); break;
    case TEXT_STEP_SPELL_BYTES: push_json(w, list, BYTE_LEVEL); break;
    case TEXT_STEP_PREPEND:
        put_text(w, push_json(w, list, "{'type': 'Prepend'}"), "prepend", step->text);
        break;
    case TEXT_STEP_REPLACE:
        part = push_json(w, list, "{'type': 'Replace', 'pattern': {'String': ' '}}");
        put_text(w, part, "content", step->text);
        break;
    case TEXT_STEP_BERT:
    case TEXT_STEP_MAP:
    case TEXT_STEP_SPLIT_WORDS: break; /* no BPE from GGUF has these */
    case TEXT_STEP_SPLIT:
        part = push_json(w, list, "{'type': 'Split', 'behavior': 'Isolated', 'invert': false}");
        put_text(w, put_json(w, part, "pattern", "{}"), "Regex", pattern_source(step->matcher));
        break;
    }
}

static void put_stage(writer *w, json_object *file, const char *key, const char *list_key,
                      const text_steps *steps) {
    if (!steps->count) {
        json_put_null(&w->failed, file, key);
        return;
    }
    json_object *list = put_json(w, put_json(w, file, key, "{'type': 'Sequence'}"), list_key, "[]");
    for (int i = 0; i < steps->count; i++) push_step(w, list, &steps->steps[i]);
}

static void put_decoder(writer *w, json_object *file) {
    if (w->words->alphabet == ALPHABET_BYTE_LEVEL) {
        put_json(w, file, "decoder", BYTE_LEVEL);
        return;
    }
    json_object *list = put_json(
        w, put_json(w, file, "decoder", "{'type': 'Sequence'}"), "decoders",
        "[{'type': 'Replace', 'pattern': {'String': '" SENTENCEPIECE_SPACE "'}, 'content': ' '},"
        " {'type': 'ByteFallback'}, {'type': 'Fuse'}]");
    if (w->tokenizer->has_leading_space)
        push_json(w, list, "{'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}");
}

static void push_frame(writer *w, json_object *list, json_object *specials,
                       const token_frame *frame) {
    for (size_t i = 0; i < frame->count; i++) {
        const char *spelling = vocabulary_spelling(w->words, frame->tokens[i]);
        json_object *item = push_json(w, list, "{'SpecialToken': {'type_id': 0}}");
        put_text(w, json_get(item, "SpecialToken"), "id", spelling);
        json_object *special = put_json(w, specials, spelling, "{}");
        put_text(w, special, "id", spelling);
        json_push(&w->failed, put_json(w, special, "ids", "[]"),
                  json_object_new_int(frame->tokens[i]));
        json_push(&w->failed, put_json(w, special, "tokens", "[]"),
                  json_object_new_string(spelling));
    }
}

static void put_post_processor(writer *w, json_object *file) {
    static const char *const texts[] = {"{'Sequence': {'id': 'A', 'type_id': 0}}",
                                        "{'Sequence': {'id': 'B', 'type_id': 0}}"};
    json_object *part = put_json(w, file, "post_processor", "{'type': 'TemplateProcessing'}");
    json_object *specials = put_json(w, part, "special_tokens", "{}");
    for (int count = 1; count <= 2; count++) {
        json_object *list = put_json(w, part, count == 1 ? "single" : "pair", "[]");
        for (int i = 0; i < count; i++) {
            push_frame(w, list, specials, &w->tokenizer->before);
            push_json(w, list, texts[i]);
            push_frame(w, list, specials, &w->tokenizer->after);
        }
    }
}

/* ---- The model ---- */

/* tokenizer.json names each token by its spelling, which must be text and its own. */
static bool is_listed(const writer *w, lathe_token token) {
    const token_entry *entry = &w->words->entries[token];
    if (entry->kind == TOKEN_UNUSED) return false;
    const char *spelling = vocabulary_spelling(w->words, token);
    return vocabulary_find_string(w->words, spelling) == token &&
           utf8_valid_length(spelling, entry->spelling_length) == entry->spelling_length;
}

static void put_tokens(writer *w, json_object *ids, json_object *added) {
    for (lathe_token token = 0; token < w->words->count && !w->failed; token++) {
        if (!is_listed(w, token)) continue;
        const char *spelling = vocabulary_spelling(w->words, token);
        token_kind kind = w->words->entries[token].kind;
        json_put(&w->failed, ids, spelling, json_object_new_int(token));
        if (kind != TOKEN_ADDED && kind != TOKEN_CONTROL) continue;
        json_object *item = push_json(w, added, "{}");
        json_put(&w->failed, item, "id", json_object_new_int(token));
        put_text(w, item, "content", spelling);
        static const char *const flags[] = {"single_word", "lstrip", "normalized"};
        for (size_t i = 0; i < COUNT_OF(flags); i++)
            json_put(&w->failed, item, flags[i], json_object_new_boolean(false));
        const added_token *entry =
            added_tokens_get(&w->tokenizer->raw_tokens, spelling, strlen(spelling));
        json_put(&w->failed, item, "rstrip", json_object_new_boolean(entry && entry->strip_right));
        json_put(&w->failed, item, "special", json_object_new_boolean(kind == TOKEN_CONTROL));
    }
}

static void put_merges(writer *w, json_object *list) {
    size_t count;
    bpe_merge *merges = bpe_sorted_merges(&w->tokenizer->model, &count);
    if (!merges) w->failed = true;
    for (size_t i = 0; i < count && !w->failed; i++) {
        lathe_token sides[] = {merges[i].left, merges[i].right};
        if (!is_listed(w, sides[0]) || !is_listed(w, sides[1]) || !is_listed(w, merges[i].result))
            continue;
        json_object *pair = json_push(&w->failed, list, json_object_new_array_ext(2));
        for (int side = 0; side < 2; side++)
            json_push(&w->failed, pair,
                      json_object_new_string(vocabulary_spelling(w->words, sides[side])));
    }
    free(merges);
}

static void put_pipeline(writer *w, json_object *file) {
    const lathe_tokenizer *tokenizer = w->tokenizer;
    json_object *added = put_json(w, file, "added_tokens", "[]");
    put_stage(w, file, "normalizer", "normalizers", &tokenizer->normalizer);
    put_stage(w, file, "pre_tokenizer", "pretokenizers", &tokenizer->pre_tokenizer);
    put_post_processor(w, file);
    put_decoder(w, file);
    json_object *model = put_json(w, file, "model", "{'type': 'BPE'}");
    const bpe_model *bpe = &tokenizer->model;
    if (bpe->unknown != NO_TOKEN)
        put_text(w, model, "unk_token", vocabulary_spelling(w->words, bpe->unknown));
    json_put(&w->failed, model, "fuse_unk", json_object_new_boolean(bpe->fuse_unknown));
    json_put(&w->failed, model, "byte_fallback",
             json_object_new_boolean(w->words->alphabet == ALPHABET_SENTENCEPIECE));
    json_put(&w->failed, model, "ignore_merges", json_object_new_boolean(bpe->ignore_merges));
    put_tokens(w, put_json(w, model, "vocab", "{}"), added);
    put_merges(w, put_json(w, model, "merges", "[]"));
}

/* ---- The files ---- */

lathe_status tokenizer_write_folder(const lathe_tokenizer *tokenizer, json_object *files,
                                    lathe_error *error) {
    if (tokenizer->kind != TOKENIZER_BPE)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "a WordPiece or Unigram tokenizer from GGUF can be written only as GGUF");
    writer w = {tokenizer, &tokenizer->words, false};
    const chat_templates *chat = &tokenizer->chat;
    put_pipeline(&w, put_json(&w, files, "tokenizer.json",
                              "{'version': '1.0', 'truncation': null, 'padding': null}"));
    json_object *config = put_json(&w, files, "tokenizer_config.json",
                                   "{'tokenizer_class': 'PreTrainedTokenizerFast',"
                                   " 'clean_up_tokenization_spaces': false}");
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++)
        put_text(&w, config, NAMED_TOKEN_VARIABLES[name], chat->named_tokens[name]);
    json_object *own =
        chat->own_token_count ? put_json(&w, config, "extra_special_tokens", "{}") : NULL;
    for (int i = 0; i < chat->own_token_count; i++)
        put_text(&w, own, chat->own_tokens[i].variable, chat->own_tokens[i].spelling);
    put_text(&w, files, "chat_template.jinja", chat->usual.source);
    put_text(&w, files, "additional_chat_templates/tool_use.jinja", chat->with_tools.source);
    return w.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

/* Null, since a family's own default would name some other token. */
static void put_id(writer *w, json_object *settings, const char *key, lathe_token token) {
    if (token == NO_TOKEN)
        json_put_null(&w->failed, settings, key);
    else
        json_put(&w->failed, settings, key, json_object_new_int(token));
}

lathe_status tokenizer_write_ids(const lathe_tokenizer *tokenizer, json_object *settings,
                                 lathe_error *error) {
    writer w = {tokenizer, &tokenizer->words, false};
    lathe_token eos = tokenizer_named_token(tokenizer, NAMED_EOS);
    put_id(&w, settings, "bos_token_id", tokenizer_named_token(tokenizer, NAMED_BOS));
    put_id(&w, settings, "pad_token_id", tokenizer_named_token(tokenizer, NAMED_PADDING));
    json_object *stops = put_json(&w, settings, "eos_token_id", "[]");
    if (eos != NO_TOKEN) json_push(&w.failed, stops, json_object_new_int(eos));
    for (lathe_token token = 0; token < w.words->count; token++)
        if (w.words->entries[token].is_stop && token != eos)
            json_push(&w.failed, stops, json_object_new_int(token));
    if (json_length(stops) == (eos != NO_TOKEN)) put_id(&w, settings, "eos_token_id", eos);
    return w.failed ? FAIL_MEMORY(error) : LATHE_OK;
}
