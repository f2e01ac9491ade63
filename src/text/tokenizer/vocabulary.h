/* The tokens of a model, by id and by spelling. */
#pragma once

#include "base/buffer.h"
#include "lathe.h"

enum { VOCABULARY_MAX_TOKENS = 1 << 22, VOCABULARY_MAX_TOKEN_BYTES = 4096, NO_TOKEN = -1 };

typedef enum token_kind {
    TOKEN_UNUSED,  /* a gap in the ids, or padding */
    TOKEN_NORMAL,  /* made by merging */
    TOKEN_BYTE,    /* <0x0A> and its kin, for characters that have no token */
    TOKEN_ADDED,   /* matched whole in any text, as <think> is */
    TOKEN_CONTROL, /* matched whole, but never in a user's text */
} token_kind;

/* How the file spells its tokens. */
typedef enum token_alphabet {
    ALPHABET_BYTE_LEVEL,    /* each byte as one printable character, as in GPT-2 */
    ALPHABET_SENTENCEPIECE, /* as text, with U+2581 for a space */
    ALPHABET_WORDPIECE,     /* as text, with ## before any piece but a word's first */
} token_alphabet;

#define SENTENCEPIECE_SPACE "\xE2\x96\x81"
#define WORDPIECE_INSIDE "##"

typedef struct token_entry {
    uint32_t spelling, bytes; /* offsets in `strings`: as in the file, and as in a text */
    uint16_t spelling_length, bytes_length;
    uint8_t kind; /* token_kind */
    bool is_stop;
} token_entry;

typedef struct vocabulary {
    token_alphabet alphabet;
    int32_t count;
    int32_t longest_spelling; /* in bytes */
    token_entry *entries;     /* [count] */
    buffer strings;           /* each ends with a zero byte */
    lathe_token *slots;       /* [slot_mask + 1]: an open-addressed table of ids, by spelling */
    size_t slot_mask;
} vocabulary;

/* Makes `count` unused tokens. */
lathe_status vocabulary_init(vocabulary *words, size_t count, token_alphabet alphabet,
                             lathe_error *error);
void vocabulary_free(vocabulary *words);
/* `token` is below the count. Of tokens that share a spelling, the first one set is found. */
lathe_status vocabulary_set(vocabulary *words, lathe_token token, const char *spelling,
                            size_t length, token_kind kind, lathe_error *error);

/* Both give NO_TOKEN if there is none. */
lathe_token vocabulary_find(const vocabulary *words, const char *spelling, size_t length);
lathe_token vocabulary_find_string(const vocabulary *words, const char *spelling);
/* The same, but never a token that text may not stand for: a control, or padding. */
lathe_token vocabulary_find_text(const vocabulary *words, const char *spelling, size_t length);

static inline bool vocabulary_has(const vocabulary *words, int64_t token) {
    return token >= 0 && token < words->count;
}
static inline const char *vocabulary_spelling(const vocabulary *words, lathe_token token) {
    return words->strings.data + words->entries[token].spelling;
}

/* Appends the byte-level spelling of `bytes`. */
void vocabulary_spell_bytes(const char *bytes, size_t length, buffer *spelling);
