/* The tokens that the files beside tokenizer.json add to it, by the rules of transformers'
 * `_from_pretrained` and `TokenizersBackend.__init__`. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/tokenizer/private.h"

/* transformers 4 writes the first, and 5 the second. */
static const char *const EXTRA_TOKEN_KEYS[] = {"additional_special_tokens", "extra_special_tokens"};

typedef struct additions {
    json_object *vocabulary; /* spelling -> id, of the model in tokenizer.json */
    json_object *pieces;     /* Unigram's list, until it is needed in `vocabulary` */
    json_object *added;      /* its list of added tokens */
    json_object *entries;    /* spelling -> entry of that list */
    json_object *specials; /* spelling -> the token as a setting gave it, in transformers' order */
    json_object *listed;   /* entries from the other files, with the ids that those state */
    int64_t next_id;
    chat_templates *chat;
} additions;

const char *tokenizer_setting_text(json_object *token) {
    return json_object_is_type(token, json_type_string) ? json_object_get_string(token)
                                                        : json_get_string(token, "content", NULL);
}

static int64_t id_of(const json_object *entry) { return json_get_integer(entry, "id", -1); }

/* An id that is out of range is refused when tokenizer.json is read. */
static void pass_id(additions *a, int64_t id) {
    a->next_id = max64(a->next_id, min64(id, VOCABULARY_MAX_TOKENS) + 1);
}

static lathe_status index_tokens(additions *a, lathe_error *error) {
    json_object_iter member;
    json_object_object_foreachC(a->vocabulary, member)
        pass_id(a, json_object_get_int64(member.val));
    pass_id(a, (int64_t)json_length(a->pieces) - 1);
    for (size_t i = 0; i < json_length(a->added); i++) {
        json_object *entry = json_object_array_get_idx(a->added, i);
        const char *text = json_get_string(entry, "content", NULL);
        if (text) TRY(json_edit_set(a->entries, text, json_object_get(entry), error));
        pass_id(a, id_of(entry));
    }
    return LATHE_OK;
}

static lathe_status index_pieces(additions *a, lathe_error *error) {
    for (size_t i = 0; i < json_length(a->pieces); i++) {
        json_object *pair = json_object_array_get_idx(a->pieces, i);
        const char *text =
            json_length(pair) ? tokenizer_setting_text(json_object_array_get_idx(pair, 0)) : NULL;
        if (text) TRY(json_edit_set(a->vocabulary, text, json_object_new_int64((int64_t)i), error));
    }
    a->pieces = NULL;
    return LATHE_OK;
}

/* A spelling keeps the id that it has, and a new one takes the next, whatever id its file states.
 * `flags` is the token's object in that file, if it has one. */
static lathe_status add_token(additions *a, const char *text, const json_object *flags,
                              bool is_special, lathe_error *error) {
    if (!text || !*text) return LATHE_OK;
    json_object *entry = json_get(a->entries, text);
    if (!entry) {
        TRY(index_pieces(a, error));
        int64_t id = json_get_integer(a->vocabulary, text, a->next_id);
        pass_id(a, id);
        entry = json_object_new_object();
        TRY(json_edit_append(a->added, entry, error));
        TRY(json_edit_set(a->entries, text, json_object_get(entry), error));
        TRY(json_edit_set(entry, "content", json_object_new_string(text), error));
        TRY(json_edit_set(entry, "id", json_object_new_int64(id), error));
    }
    const struct {
        const char *name;
        bool value;
    } settings[] = {{"special", is_special || json_get_bool(entry, "special", false)},
                    {"normalized", json_get_bool(flags, "normalized", !is_special)},
                    {"single_word", json_get_bool(flags, "single_word", false)},
                    {"lstrip", json_get_bool(flags, "lstrip", false)},
                    {"rstrip", json_get_bool(flags, "rstrip", false)}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        TRY(json_edit_set(entry, settings[i].name, json_object_new_boolean(settings[i].value),
                          error));
    return LATHE_OK;
}

/* ---- Tokens that settings call special ---- */

static lathe_status note_special(additions *a, json_object *token, lathe_error *error) {
    const char *text = tokenizer_setting_text(token);
    if (!text || json_get(a->specials, text)) return LATHE_OK;
    return json_edit_set(a->specials, text, json_object_get(token), error);
}

static bool is_usual_name(const char *key) {
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++)
        if (strcmp(key, NAMED_TOKEN_VARIABLES[name]) == 0) return true;
    return false;
}

/* Any setting such as "image_token" names one, as does each member of an object of extra tokens. */
static lathe_status note_named(additions *a, json_object *settings, bool takes_any_name,
                               lathe_error *error) {
    if (!json_object_is_type(settings, json_type_object)) return LATHE_OK;
    json_object_iter member;
    json_object_object_foreachC(settings, member) {
        const char *ending = strrchr(member.key, '_');
        const char *text = tokenizer_setting_text(member.val);
        bool names_token = takes_any_name || (ending && strcmp(ending, "_token") == 0);
        if (!text || !names_token || is_usual_name(member.key)) continue;
        TRY(note_special(a, member.val, error));
        TRY(chat_templates_name_own_token(a->chat, member.key, text, error));
    }
    return LATHE_OK;
}

static lathe_status note_extras(additions *a, const json_object *settings, lathe_error *error) {
    for (size_t key = 0; key < COUNT_OF(EXTRA_TOKEN_KEYS); key++) {
        json_object *extras = json_get(settings, EXTRA_TOKEN_KEYS[key]);
        TRY(note_named(a, extras, true, error));
        for (size_t i = 0; i < json_length(extras); i++)
            TRY(note_special(a, json_object_array_get_idx(extras, i), error));
    }
    return LATHE_OK;
}

static lathe_status note_specials(additions *a, const tokenizer_files *files, lathe_error *error) {
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++)
        TRY(note_special(a, tokenizer_named_setting(files, name), error));
    TRY(note_named(a, files->special_tokens, false, error));
    TRY(note_named(a, files->config, false, error));
    TRY(note_extras(a, files->config, error));
    return note_extras(a, files->special_tokens, error);
}

/* Those that are added tokens already stay as they are. */
static lathe_status add_specials(additions *a, lathe_error *error) {
    json_object_iter member;
    json_object_object_foreachC(a->specials, member) {
        if (!json_get(a->entries, member.key))
            TRY(add_token(a, member.key, member.val, true, error));
    }
    return LATHE_OK;
}

/* ---- Tokens that are listed with ids ---- */

/* "added_tokens_decoder" is id -> token, and overrules the flags in tokenizer.json. */
static lathe_status list_decoder(additions *a, json_object *decoder, lathe_error *error) {
    if (!decoder) return LATHE_OK;
    json_object_iter member;
    json_object_object_foreachC(decoder, member) {
        if (!json_object_is_type(member.val, json_type_object)) continue;
        TRY(json_edit_set(member.val, "id", json_object_new_int64(strtoll(member.key, NULL, 10)),
                          error));
        TRY(json_edit_append(a->listed, json_object_get(member.val), error));
    }
    return LATHE_OK;
}

/* added_tokens.json is spelling -> id, and gives way to tokenizer.json. */
static lathe_status list_added_file(additions *a, json_object *ids, lathe_error *error) {
    if (!json_object_is_type(ids, json_type_object)) return LATHE_OK;
    json_object_iter member;
    json_object_object_foreachC(ids, member) {
        if (!json_is_number(member.val))
            return FAIL(error, LATHE_ERROR_FORMAT,
                        "added_tokens.json: the id of \"%.60s\" is not a number; correct it",
                        member.key);
        if (json_get(a->entries, member.key)) continue;
        json_object *entry = json_object_new_object();
        bool is_special = json_get(a->specials, member.key) != NULL;
        TRY(json_edit_append(a->listed, entry, error));
        TRY(json_edit_set(entry, "content", json_object_new_string(member.key), error));
        TRY(json_edit_set(entry, "id", json_object_get(member.val), error));
        TRY(json_edit_set(entry, "special", json_object_new_boolean(is_special), error));
    }
    return LATHE_OK;
}

static int compare_ids(const void *a, const void *b) {
    int64_t first = id_of(*(json_object *const *)a), second = id_of(*(json_object *const *)b);
    return (first > second) - (first < second);
}

static lathe_status add_listed(additions *a, lathe_error *error) {
    json_object_array_sort(a->listed, compare_ids);
    for (size_t i = 0; i < json_length(a->listed); i++) {
        json_object *entry = json_object_array_get_idx(a->listed, i);
        TRY(add_token(a, tokenizer_setting_text(entry), entry,
                      json_get_bool(entry, "special", false), error));
    }
    return LATHE_OK;
}

/* ---- All of them ---- */

json_object *tokenizer_named_setting(const tokenizer_files *files, named_token_kind name) {
    json_object *token = json_get(files->special_tokens, NAMED_TOKEN_VARIABLES[name]);
    return token ? token : json_get(files->config, NAMED_TOKEN_VARIABLES[name]);
}

static lathe_status merge(additions *a, const tokenizer_files *files, lathe_error *error) {
    if (!a->vocabulary || !a->entries || !a->specials || !a->listed) return FAIL_MEMORY(error);
    if (!a->added) {
        a->added = json_object_new_array();
        TRY(json_edit_set(files->tokenizer, "added_tokens", a->added, error));
    }
    TRY(index_tokens(a, error));
    TRY(note_specials(a, files, error));
    TRY(list_decoder(a, json_get_object(files->config, "added_tokens_decoder"), error));
    TRY(list_added_file(a, files->added_tokens, error));
    TRY(add_listed(a, error));
    TRY(add_specials(a, error));
    /* Unlike transformers, even one that was added as text: a message must not end its own turn. */
    const char *eos = tokenizer_setting_text(tokenizer_named_setting(files, NAMED_EOS));
    json_object *entry = eos ? json_get(a->entries, eos) : NULL;
    if (!entry || json_get_bool(entry, "special", false)) return LATHE_OK;
    return json_edit_set(entry, "special", json_object_new_boolean(true), error);
}

lathe_status tokenizer_merge_additions(const tokenizer_files *files, chat_templates *chat,
                                       lathe_error *error) {
    json_object *model = json_get(files->tokenizer, "model");
    json_object *ids = json_get_object(model, "vocab"), *pieces = json_get_array(model, "vocab");
    if (!ids && !pieces) return LATHE_OK; /* reading tokenizer.json will say what is wrong */
    additions a = {.vocabulary = ids ? json_object_get(ids) : json_object_new_object(),
                   .pieces = pieces,
                   .chat = chat,
                   .added = json_get_array(files->tokenizer, "added_tokens"),
                   .entries = json_object_new_object(),
                   .specials = json_object_new_object(),
                   .listed = json_object_new_array()};
    lathe_status status = merge(&a, files, error);
    json_object_put(a.vocabulary);
    json_object_put(a.entries);
    json_object_put(a.specials);
    json_object_put(a.listed);
    return status;
}
