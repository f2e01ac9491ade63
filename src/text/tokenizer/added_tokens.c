#include "text/tokenizer/added_tokens.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "text/tokenizer/vocabulary.h"
#include "text/utf8.h"

static size_t count_of(const added_tokens *set) { return set->list.length / sizeof(added_token); }

lathe_status added_tokens_add(added_tokens *set, added_token entry, const char *text, size_t length,
                              lathe_error *error) {
    /* Part of a character must not match: it would leave invalid text on either side. */
    if (length == 0 || utf8_valid_length(text, length) < length) return LATHE_OK;
    entry.length = length;
    entry.text = malloc(length);
    added_token *slot = entry.text ? buffer_extend(&set->list, sizeof entry) : NULL;
    if (!slot) {
        free(entry.text);
        return FAIL_MEMORY(error);
    }
    memcpy(entry.text, text, length);
    *slot = entry;
    set->starts_a_token[(uint8_t)text[0]] = true;
    return LATHE_OK;
}

static int compare_entries(const void *a, const void *b) {
    const added_token *left = a, *right = b;
    int order = memcmp(left->text, right->text, min64(left->length, right->length));
    if (order != 0) return order;
    if (left->length != right->length) return left->length < right->length ? -1 : 1;
    return left->token - right->token;
}

void added_tokens_sort(added_tokens *set) {
    if (count_of(set) > 0)
        qsort(set->list.data, count_of(set), sizeof(added_token), compare_entries);
}

void added_tokens_free(added_tokens *set) {
    added_token *entries = (added_token *)set->list.data;
    for (size_t i = 0; i < count_of(set); i++) free(entries[i].text);
    buffer_free(&set->list);
}

static bool is_white_space(const char *text) {
    int32_t character = utf8_character(text);
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, digits and the underscore. */
static bool is_word_character(const char *text) {
    utf8proc_category_t category = utf8proc_category(utf8_character(text));
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC;
}

static bool may_match(const added_token *entry, text_piece piece, size_t start,
                      bool match_control) {
    size_t end = start + entry->length;
    if (entry->is_control && (!match_control || text_touches_user(text_slice(piece, start, end))))
        return false;
    if (entry->is_markup && text_touches_result(text_slice(piece, start, end))) return false;
    if (!entry->single_word) return true;
    return !(start > 0 && is_word_character(piece.text + utf8_previous(piece.text, start))) &&
           !(end < piece.length && is_word_character(piece.text + end));
}

/* The first of entries [low, high) whose byte at `depth` is at least `byte`. They agree before
 * `depth`, so one that ends there comes first. */
static size_t first_from(const added_token *entries, size_t low, size_t high, size_t depth,
                         int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (entries[middle].length <= depth || (uint8_t)entries[middle].text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Walks the sorted list as if it were a trie, narrowing the range one byte at a time. */
static const added_token *longest_at(const added_tokens *set, text_piece piece, size_t start,
                                     bool match_control) {
    const added_token *entries = (const added_token *)set->list.data, *longest = NULL;
    size_t low = 0, high = count_of(set);
    for (size_t depth = 0; start + depth < piece.length; depth++) {
        int byte = (uint8_t)piece.text[start + depth];
        low = first_from(entries, low, high, depth, byte);
        high = first_from(entries, low, high, depth, byte + 1);
        if (low == high) break;
        if (entries[low].length == depth + 1 &&
            may_match(&entries[low], piece, start, match_control))
            longest = &entries[low];
    }
    return longest;
}

const added_token *added_tokens_get(const added_tokens *set, const char *text, size_t length) {
    const added_token *entry =
        longest_at(set, (text_piece){.text = text, .length = length}, 0, true);
    return entry && entry->length == length ? entry : NULL;
}

void added_tokens_mark_markup(added_tokens *set, const char *text) {
    text_piece piece = {.text = text, .length = text ? strlen(text) : 0};
    for (const char *at = text; at && (at = strpbrk(at, "<[")); at++) {
        added_token *entry = (added_token *)longest_at(set, piece, (size_t)(at - text), true);
        if (entry) entry->is_markup = true;
    }
}

added_match added_tokens_find(const added_tokens *set, text_piece piece, size_t offset,
                              bool match_control) {
    const char *text = piece.text;
    for (size_t start = offset; start < piece.length; start++) {
        if (!set->starts_a_token[(uint8_t)text[start]]) continue;
        const added_token *entry = longest_at(set, piece, start, match_control);
        if (!entry) continue;
        size_t end = start + entry->length;
        while (entry->strip_left && start > offset &&
               is_white_space(text + utf8_previous(text, start)))
            start = utf8_previous(text, start);
        while (entry->strip_right && end < piece.length && is_white_space(text + end))
            end += utf8_length(text[end]);
        return (added_match){entry->token, start, end};
    }
    return (added_match){NO_TOKEN, piece.length, piece.length};
}
