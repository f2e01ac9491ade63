#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"

/* The byte-level alphabet keeps the printable bytes of Latin-1, and moves the rest, in order, to
 * U+0100 and up: 0..32, then 127..160, then the soft hyphen. */
enum { FIRST_MOVED = 0x100, MOVED_DELETE = 0x121, MOVED_SOFT_HYPHEN = 0x143, SOFT_HYPHEN = 173 };

static int character_of_byte(int byte) {
    if (byte <= ' ') return FIRST_MOVED + byte;
    if (byte >= 127 && byte <= 160) return MOVED_DELETE + byte - 127;
    return byte == SOFT_HYPHEN ? MOVED_SOFT_HYPHEN : byte;
}

/* -1 for a character outside the alphabet. */
static int byte_of_character(int character) {
    if (character < FIRST_MOVED) return character_of_byte(character) == character ? character : -1;
    if (character < MOVED_DELETE) return character - FIRST_MOVED;
    if (character < MOVED_SOFT_HYPHEN) return character - MOVED_DELETE + 127;
    return character == MOVED_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}

void vocabulary_spell_bytes(const char *bytes, size_t length, buffer *spelling) {
    char *out = buffer_extend(spelling, 2 * length);
    if (!out) return;
    for (size_t i = 0; i < length; i++) {
        int character = character_of_byte((uint8_t)bytes[i]);
        if (character < 0x80) {
            *out++ = (char)character;
        } else {
            *out++ = (char)(0xC0 | character >> 6);
            *out++ = (char)(0x80 | (character & 0x3F));
        }
    }
    buffer_truncate(spelling, (size_t)(out - spelling->data));
}

/* A spelling that strays from the alphabet stands for itself. */
static size_t read_byte_level(const char *spelling, size_t length, char *bytes) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) {
        int character = (uint8_t)spelling[i];
        if (character >= 0x80) {
            bool is_two_bytes = (character & 0xE0) == 0xC0 && i + 1 < length;
            character = is_two_bytes ? (character & 0x1F) << 6 | (spelling[++i] & 0x3F) : 0;
        }
        int byte = byte_of_character(character);
        if (byte < 0) {
            memcpy(bytes, spelling, length);
            return length;
        }
        bytes[count++] = (char)byte;
    }
    return count;
}

static size_t read_sentencepiece(const char *spelling, size_t length, char *bytes) {
    const size_t space_length = sizeof SENTENCEPIECE_SPACE - 1;
    size_t count = 0;
    for (size_t i = 0; i < length;) {
        bool is_space = length - i >= space_length &&
                        memcmp(spelling + i, SENTENCEPIECE_SPACE, space_length) == 0;
        bytes[count++] = is_space ? ' ' : spelling[i];
        i += is_space ? space_length : 1;
    }
    return count;
}

/* A word follows a space, but for the marks that end a clause. */
static size_t read_wordpiece(const char *spelling, size_t length, char *bytes) {
    const size_t lead = sizeof WORDPIECE_INSIDE - 1;
    bool is_inside = length >= lead && memcmp(spelling, WORDPIECE_INSIDE, lead) == 0;
    size_t skipped = is_inside ? lead : 0, added = !is_inside && !strchr(".?!,", spelling[0]);
    bytes[0] = ' ';
    memcpy(bytes + added, spelling + skipped, length - skipped);
    return added + length - skipped;
}

/* The byte that a spelling such as <0x0A> names, or -1. */
static int named_byte(const char *spelling, size_t length) {
    if (length != 6 || memcmp(spelling, "<0x", 3) != 0 || spelling[5] != '>') return -1;
    if (strspn(spelling + 3, "0123456789ABCDEF") != 2) return -1;
    return (int)strtol(spelling + 3, NULL, 16);
}

static size_t read_spelling(token_alphabet alphabet, token_kind kind, const char *spelling,
                            size_t length, char *bytes) {
    if (kind == TOKEN_BYTE) {
        bytes[0] = (char)named_byte(spelling, length);
        return 1;
    }
    if (kind == TOKEN_UNUSED) return 0;
    if (alphabet == ALPHABET_WORDPIECE) return read_wordpiece(spelling, length, bytes);
    if (alphabet == ALPHABET_SENTENCEPIECE && kind != TOKEN_CONTROL)
        return read_sentencepiece(spelling, length, bytes);
    if (kind == TOKEN_NORMAL) return read_byte_level(spelling, length, bytes);
    memcpy(bytes, spelling, length);
    return length;
}

/* The slot that holds the spelling, or else the empty one where it belongs. */
static size_t find_slot(const vocabulary *words, const char *spelling, size_t length) {
    size_t slot = XXH3_64bits(spelling, length) & words->slot_mask;
    for (; words->slots[slot] != NO_TOKEN; slot = (slot + 1) & words->slot_mask) {
        lathe_token token = words->slots[slot];
        if (words->entries[token].spelling_length == length &&
            memcmp(vocabulary_spelling(words, token), spelling, length) == 0)
            break;
    }
    return slot;
}

lathe_token vocabulary_find(const vocabulary *words, const char *spelling, size_t length) {
    if (length == 0 || length > VOCABULARY_MAX_TOKEN_BYTES) return NO_TOKEN;
    return words->slots[find_slot(words, spelling, length)];
}

lathe_token vocabulary_find_string(const vocabulary *words, const char *spelling) {
    return vocabulary_find(words, spelling, strlen(spelling));
}

lathe_token vocabulary_find_text(const vocabulary *words, const char *spelling, size_t length) {
    lathe_token token = vocabulary_find(words, spelling, length);
    token_kind kind = token == NO_TOKEN ? TOKEN_UNUSED : words->entries[token].kind;
    return kind == TOKEN_UNUSED || kind == TOKEN_CONTROL ? NO_TOKEN : token;
}

static uint32_t store_string(buffer *strings, const char *string, size_t length) {
    uint32_t offset = (uint32_t)strings->length;
    char *copy = buffer_extend(strings, length + 1);
    if (copy) {
        memcpy(copy, string, length);
        copy[length] = '\0';
    }
    return offset;
}

lathe_status vocabulary_set(vocabulary *words, lathe_token token, const char *spelling,
                            size_t length, token_kind kind, lathe_error *error) {
    if (length > VOCABULARY_MAX_TOKEN_BYTES)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "token %d has %zu bytes; the limit is %d",
                    token, length, VOCABULARY_MAX_TOKEN_BYTES);
    if (words->strings.length > INT32_MAX)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "the vocabulary is larger than 2 GiB");
    token_entry *entry = &words->entries[token];
    bool is_set = entry->spelling_length > 0;
    if (is_set && (entry->spelling_length != length ||
                   memcmp(vocabulary_spelling(words, token), spelling, length) != 0))
        return FAIL(error, LATHE_ERROR_FORMAT, "two different tokens have the id %d", token);
    if (length == 0) return LATHE_OK;
    if (kind == TOKEN_BYTE && named_byte(spelling, length) < 0) kind = TOKEN_NORMAL;

    char bytes[VOCABULARY_MAX_TOKEN_BYTES + 1];
    size_t bytes_length = read_spelling(words->alphabet, kind, spelling, length, bytes);
    bool is_literal = bytes_length == length && memcmp(bytes, spelling, length) == 0;
    if ((int32_t)length > words->longest_spelling) words->longest_spelling = (int32_t)length;
    entry->kind = kind;
    entry->spelling_length = (uint16_t)length;
    entry->bytes_length = (uint16_t)bytes_length;
    if (!is_set) entry->spelling = store_string(&words->strings, spelling, length);
    if (words->strings.failed) return FAIL_MEMORY(error);
    size_t slot = find_slot(words, spelling, length);
    if (words->slots[slot] == NO_TOKEN) words->slots[slot] = token;
    entry->bytes =
        is_literal ? entry->spelling : store_string(&words->strings, bytes, bytes_length);
    return words->strings.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status vocabulary_init(vocabulary *words, size_t count, token_alphabet alphabet,
                             lathe_error *error) {
    if (count == 0) return FAIL(error, LATHE_ERROR_FORMAT, "the vocabulary is empty");
    if (count > VOCABULARY_MAX_TOKENS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "the vocabulary has %zu ids; the limit is %d",
                    count, VOCABULARY_MAX_TOKENS);
    size_t slot_count = 4;
    while (slot_count < 2 * count) slot_count *= 2;
    *words =
        (vocabulary){.alphabet = alphabet, .count = (int32_t)count, .slot_mask = slot_count - 1};
    words->entries = calloc(count, sizeof *words->entries);
    words->slots = malloc(slot_count * sizeof *words->slots);
    store_string(&words->strings, "", 0); /* what the unused tokens point to */
    if (!words->entries || !words->slots || words->strings.failed) return FAIL_MEMORY(error);
    for (size_t i = 0; i < slot_count; i++) words->slots[i] = NO_TOKEN;
    return LATHE_OK;
}

void vocabulary_free(vocabulary *words) {
    free(words->entries);
    free(words->slots);
    buffer_free(&words->strings);
}
