#include "text/tokenizer/text_steps.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "text/jinja/jinja.h"
#include "text/tokenizer/character_map.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/vocabulary.h"
#include "text/utf8.h"

lathe_status text_steps_add(text_steps *list, text_step step, const char *text,
                            lathe_error *error) {
    if (list->count == TEXT_MAX_STEPS) {
        pattern_free(step.matcher);
        buffer_free(&step.map);
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "a normalizer or pre-tokenizer has more than %d steps", TEXT_MAX_STEPS);
    }
    step.text = strdup(text ? text : "");
    list->steps[list->count++] = step;
    if (!step.text) return FAIL_MEMORY(error);
    size_t length = strlen(step.text);
    if (utf8_valid_length(step.text, length) < length)
        return FAIL(error, LATHE_ERROR_FORMAT, "the text \"%.40s\" is not valid UTF-8", step.text);
    return LATHE_OK;
}

lathe_status text_steps_add_split(text_steps *list, const char *regex, split_behavior behavior,
                                  lathe_error *error) {
    text_step step = {.kind = TEXT_STEP_SPLIT, .behavior = behavior};
    TRY(pattern_compile(regex, false, &step.matcher, error));
    return text_steps_add(list, step, NULL, error);
}

lathe_status text_steps_add_spaces(text_steps *list, const char *replacement, lathe_error *error) {
    text_step step = {.kind = TEXT_STEP_REPLACE};
    TRY(pattern_compile(" ", true, &step.matcher, error));
    return text_steps_add(list, step, replacement, error);
}

lathe_status text_steps_add_metaspace(text_steps *list, const char *scheme, bool splits,
                                      lathe_error *error) {
    TRY(text_steps_add_spaces(list, SENTENCEPIECE_SPACE, error));
    text_step prefix = {.kind = TEXT_STEP_PREPEND,
                        .only_if_missing = true,
                        .only_first = strcmp(scheme, "first") == 0};
    if (strcmp(scheme, "never") != 0) TRY(text_steps_add(list, prefix, SENTENCEPIECE_SPACE, error));
    if (!splits) return LATHE_OK;
    return text_steps_add_split(list, SENTENCEPIECE_SPACE, SPLIT_MERGED_WITH_NEXT, error);
}

lathe_status text_steps_add_replacement(text_steps *list, const char *regex,
                                        const char *replacement, lathe_error *error) {
    text_step step = {.kind = TEXT_STEP_REPLACE};
    TRY(pattern_compile(regex, false, &step.matcher, error));
    return text_steps_add(list, step, replacement, error);
}

lathe_status text_steps_add_map(text_steps *list, buffer map, lathe_error *error) {
    TRY(text_steps_add(list, (text_step){.kind = TEXT_STEP_MAP, .map = map}, NULL, error));
    return character_map_check(&map, error);
}

const text_step *text_steps_find(const text_steps *list, text_step_kind kind) {
    for (int i = 0; i < list->count; i++)
        if (list->steps[i].kind == kind) return &list->steps[i];
    return NULL;
}

void text_steps_free(text_steps *list) {
    for (int i = 0; i < list->count; i++) {
        pattern_free(list->steps[i].matcher);
        free(list->steps[i].text);
        buffer_free(&list->steps[i].map);
    }
}

void text_store_free(text_store *store) {
    buffer_free(&store->text);
    buffer_free(&store->from_user);
}

bool text_touches_user(text_piece piece) {
    for (size_t i = 0; piece.from_user && i < piece.length; i++)
        if (piece.from_user[i]) return true;
    return false;
}

bool text_touches_result(text_piece piece) {
    return piece.from_user && memchr(piece.from_user, JINJA_FROM_RESULT, piece.length);
}

static void store_unchanged(text_store *store, text_piece piece) {
    buffer_append(&store->text, piece.text, piece.length);
    if (piece.from_user) buffer_append(&store->from_user, piece.from_user, piece.length);
}

/* The text that was just added to the store is a result's, or the user's, if any of `original` was.
 */
static void inherit_origin(text_store *store, text_piece original) {
    if (!original.from_user || store->text.failed) return;
    size_t added = store->text.length - store->from_user.length;
    char *marks = buffer_extend(&store->from_user, added);
    int origin = text_touches_result(original) ? JINJA_FROM_RESULT : text_touches_user(original);
    if (marks) memset(marks, origin, added);
}

/* ---- Unicode normal forms ---- */

enum { CHARACTER_BITS = 21, POSITION_BITS = 35, MAX_DECOMPOSED = 18 };

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static uint64_t combining_class(int32_t character) {
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

/* Sorts each run of combining marks by class. utf8proc's own sort is quadratic in a long run. */
static void order_marks(int32_t *characters, size_t count, buffer *keys) {
    for (size_t start = 0; start < count; start++) {
        size_t length = 0;
        while (start + length < count && combining_class(characters[start + length]) > 0) length++;
        if (length < 2) continue;
        buffer_truncate(keys, 0);
        uint64_t *key = buffer_extend(keys, length * sizeof *key);
        if (!key) return;
        int32_t *marks = characters + start;
        for (size_t i = 0; i < length; i++)
            key[i] = (combining_class(marks[i]) << POSITION_BITS | i) << CHARACTER_BITS | marks[i];
        qsort(key, length, sizeof *key, compare_keys);
        for (size_t i = 0; i < length; i++) marks[i] = (int32_t)(key[i] % (1u << CHARACTER_BITS));
        start += length;
    }
}

static void decompose(int32_t character, utf8proc_option_t options, buffer *characters) {
    int32_t parts[MAX_DECOMPOSED];
    ptrdiff_t count = utf8proc_decompose_char(character, parts, MAX_DECOMPOSED, options, NULL);
    if (count > 0 && count <= MAX_DECOMPOSED)
        buffer_append(characters, parts, (size_t)count * sizeof *parts);
}

static void store_normal_form(text_store *store, const text_step *step, text_piece piece) {
    utf8proc_option_t options = UTF8PROC_STABLE | (step->compatibility ? UTF8PROC_COMPAT : 0) |
                                (step->compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE);
    buffer characters = {0}, keys = {0};
    for (size_t at = 0; at < piece.length; at += utf8_length(piece.text[at]))
        decompose(utf8_character(piece.text + at), options, &characters);
    size_t count = characters.length / sizeof(int32_t);
    order_marks((int32_t *)characters.data, count, &keys);
    if (characters.failed || keys.failed) {
        store->text.failed = true;
    } else if (count > 0) {
        /* In place; the zero byte after a buffer's data is the room that it asks for. */
        ptrdiff_t length = utf8proc_reencode((int32_t *)characters.data, (ptrdiff_t)count, options);
        if ((size_t)length == piece.length && memcmp(characters.data, piece.text, length) == 0) {
            store_unchanged(store, piece);
        } else {
            buffer_append(&store->text, characters.data, (size_t)length);
            inherit_origin(store, piece);
        }
    }
    buffer_free(&characters);
    buffer_free(&keys);
}

/* ASCII is in every normal form and never joins what comes before it, so only the other runs need
 * work, each with the one character that precedes it. */
static void normalize_unicode(text_store *store, const text_step *step, text_piece piece) {
    size_t done = 0;
    for (size_t at = 0; at < piece.length; at++) {
        if ((uint8_t)piece.text[at] < 0x80) continue;
        size_t start = at > done ? at - 1 : at;
        while (at < piece.length && (uint8_t)piece.text[at] >= 0x80) at++;
        store_unchanged(store, text_slice(piece, done, start));
        store_normal_form(store, step, text_slice(piece, start, at));
        done = at;
    }
    store_unchanged(store, text_slice(piece, done, piece.length));
}

/* ---- BERT's normaliser ---- */

typedef struct bert_writer {
    unsigned changes;
    buffer *text;
    buffer decomposed, keys; /* characters that wait to be put in order, and room for that */
} bert_writer;

static void write_decomposed(bert_writer *w) {
    int32_t *characters = (int32_t *)w->decomposed.data;
    size_t count = w->decomposed.length / sizeof *characters;
    if (count == 0) return;
    order_marks(characters, count, &w->keys);
    for (size_t i = 0; i < count; i++)
        if (!(character_traits(characters[i]) & CHARACTER_ACCENT))
            character_append(w->text, characters[i], w->changes & BERT_LOWERS_CASE);
    buffer_truncate(&w->decomposed, 0);
}

static void write_character(bert_writer *w, int32_t character, unsigned traits) {
    if ((w->changes & BERT_STRIPS_ACCENTS) && (traits & (CHARACTER_IN_NFD | CHARACTER_ACCENT))) {
        decompose(character, UTF8PROC_DECOMPOSE, &w->decomposed);
        return;
    }
    write_decomposed(w);
    character_append(w->text, character, w->changes & BERT_LOWERS_CASE);
}

static void normalize_for_bert(buffer *text, unsigned changes, text_piece piece) {
    bert_writer w = {.changes = changes, .text = text};
    for (size_t at = 0; at < piece.length; at += utf8_length(piece.text[at])) {
        int32_t character = utf8_character(piece.text + at);
        unsigned traits = character_traits(character);
        if ((changes & BERT_CLEANS) && (traits & CHARACTER_UNCLEAN)) continue;
        bool is_space = (changes & BERT_CLEANS) && (traits & CHARACTER_SPACE);
        bool stands_alone = (changes & BERT_SPACES_CHINESE) && (traits & CHARACTER_CHINESE);
        if (is_space || stands_alone) write_character(&w, ' ', 0);
        if (!is_space) write_character(&w, character, traits);
        if (stands_alone) write_character(&w, ' ', 0);
    }
    write_decomposed(&w);
    text->failed |= w.decomposed.failed || w.keys.failed;
    buffer_free(&w.decomposed);
    buffer_free(&w.keys);
}

/* ---- The other rewrites ---- */

static lathe_status replace_matches(text_store *store, const text_step *step, text_piece piece,
                                    pattern_scratch *scratch, size_t most_bytes,
                                    lathe_error *error) {
    pattern_search search = {
        .compiled = step->matcher, .scratch = scratch, .text = piece.text, .length = piece.length};
    while (store->text.length <= most_bytes && !store->text.failed) {
        size_t done = search.end;
        TRY(pattern_next(&search, error));
        store_unchanged(store, text_slice(piece, done, search.start));
        if (!search.found) break;
        buffer_append_string(&store->text, step->text);
        inherit_origin(store, text_slice(piece, search.start, search.end));
    }
    return LATHE_OK;
}

static bool needs_prefix(const text_step *step, text_piece piece) {
    size_t length = strlen(step->text);
    bool has_prefix = piece.length >= length && memcmp(piece.text, step->text, length) == 0;
    return (piece.is_first || !step->only_first) && !(has_prefix && step->only_if_missing);
}

lathe_status text_step_rewrite(const text_step *step, text_piece *piece, text_store *store,
                               pattern_scratch *scratch, size_t *growth_left, lathe_error *error) {
    if (piece->length == 0) return LATHE_OK;
    size_t most_bytes = (size_t)min64((int64_t)(piece->length + *growth_left), TEXT_MAX_BYTES);
    buffer_truncate(&store->text, 0);
    buffer_truncate(&store->from_user, 0);
    switch (step->kind) {
    case TEXT_STEP_UNICODE: normalize_unicode(store, step, *piece); break;
    case TEXT_STEP_REPLACE:
        TRY(replace_matches(store, step, *piece, scratch, most_bytes, error));
        break;
    case TEXT_STEP_PREPEND:
        if (needs_prefix(step, *piece)) buffer_append_string(&store->text, step->text);
        inherit_origin(store, text_slice(*piece, 0, 0));
        store_unchanged(store, *piece);
        break;
    case TEXT_STEP_SPELL_BYTES:
        vocabulary_spell_bytes(piece->text, piece->length, &store->text);
        inherit_origin(store, *piece);
        break;
    case TEXT_STEP_BERT:
        normalize_for_bert(&store->text, step->changes, *piece);
        inherit_origin(store, *piece);
        break;
    case TEXT_STEP_MAP:
        character_map_apply(&step->map, piece->text, piece->length, most_bytes, &store->text);
        inherit_origin(store, *piece);
        break;
    case TEXT_STEP_SPLIT:
    case TEXT_STEP_SPLIT_WORDS: return LATHE_OK;
    }
    if (store->text.failed || store->from_user.failed) return FAIL_MEMORY(error);
    if (store->text.length > TEXT_MAX_BYTES)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the normalised text is longer than 1 GiB");
    if (store->text.length > most_bytes)
        return FAIL(
            error, LATHE_ERROR_FORMAT,
            "the tokenizer's rules make this text over 64 times longer; its file is faulty");
    if (store->text.length > piece->length) *growth_left -= store->text.length - piece->length;
    piece->text = store->text.data;
    piece->length = store->text.length;
    if (piece->from_user) piece->from_user = store->from_user.data;
    return LATHE_OK;
}
