#include "text/tokenizer/character_map.h"

#include <string.h>

#include "base/error.h"
#include "text/utf8.h"

enum { UNIT_BYTES = 4, HAS_LEAF = 1 << 8, IS_WIDE_OFFSET = 1 << 9 };
#define IS_LEAF 0x80000000u

static uint32_t word_at(const buffer *map, size_t index) {
    uint32_t word;
    memcpy(&word, map->data + index * UNIT_BYTES, sizeof word);
    return word;
}

static size_t replacements_start(const buffer *map) { return UNIT_BYTES + (size_t)word_at(map, 0); }

lathe_status character_map_check(const buffer *map, lathe_error *error) {
    if (map->failed) return FAIL_MEMORY(error);
    size_t start = map->length < UNIT_BYTES ? SIZE_MAX : replacements_start(map);
    if (start > map->length || start % UNIT_BYTES != 0 ||
        utf8_valid_length(map->data + start, map->length - start) < map->length - start)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "precompiled_charsmap is damaged; download or convert the model again");
    return LATHE_OK;
}

/* Past the trie's end lies a unit that matches no byte. */
static uint32_t unit_at(const buffer *map, size_t index) {
    return index < word_at(map, 0) / UNIT_BYTES ? word_at(map, 1 + index) : UINT32_MAX;
}

static uint32_t children_of(uint32_t unit) { return unit >> 10 << (unit & IS_WIDE_OFFSET ? 8 : 0); }

/* The replacement for the shortest key that `text` starts with, or NULL. */
static const char *find_replacement(const buffer *map, const char *text, size_t length) {
    size_t node = children_of(unit_at(map, 0));
    for (size_t i = 0; i < length && text[i]; i++) {
        node ^= (uint8_t)text[i];
        uint32_t unit = unit_at(map, node);
        if ((unit & (IS_LEAF | 0xFF)) != (uint8_t)text[i]) return NULL;
        node ^= children_of(unit);
        if (!(unit & HAS_LEAF)) continue;
        size_t at = replacements_start(map) + (unit_at(map, node) & ~IS_LEAF);
        return at < map->length && !utf8_is_continuation(map->data[at]) ? map->data + at : NULL;
    }
    return NULL;
}

static size_t grapheme_length(const char *text, size_t length) {
    if (length > 1 && (uint8_t)(text[0] | text[1]) < 0x80 && text[0] != '\r') return 1;
    int32_t state = 0, last = utf8_character(text);
    size_t end = utf8_length(text[0]);
    for (; end < length; end += utf8_length(text[end])) {
        int32_t next = utf8_character(text + end);
        if (utf8proc_grapheme_break_stateful(last, next, &state)) break;
        last = next;
    }
    return end;
}

/* As `tokenizers` does, and SentencePiece does not: a short grapheme is replaced whole if any key
 * starts it, and any other a character at a time. */
void character_map_apply(const buffer *map, const char *text, size_t length, size_t most_bytes,
                         buffer *out) {
    enum { SHORT_GRAPHEME_BYTES = 5 };
    for (size_t at = 0, end = 0; at < length && out->length <= most_bytes;) {
        const char *replacement = NULL;
        size_t taken = 0;
        if (at == end) {
            taken = grapheme_length(text + at, length - at);
            end = at + taken;
            if (taken <= SHORT_GRAPHEME_BYTES)
                replacement = find_replacement(map, text + at, taken);
        }
        if (!replacement && taken != utf8_length(text[at])) {
            taken = utf8_length(text[at]);
            replacement = find_replacement(map, text + at, taken);
        }
        if (replacement)
            buffer_append_string(out, replacement);
        else
            buffer_append(out, text + at, taken);
        at += taken;
    }
}
