#include "text/tokenizer/wordpiece.h"

#include <string.h>

#include "base/common.h"
#include "text/utf8.h"

/* `*length` comes as that of the word's rest, and goes as that of the piece. */
static lathe_token longest_piece(const vocabulary *words, const char *rest, bool starts_word,
                                 size_t *length) {
    char spelling[sizeof WORDPIECE_INSIDE + VOCABULARY_MAX_TOKEN_BYTES];
    size_t lead = starts_word ? 0 : sizeof WORDPIECE_INSIDE - 1;
    size_t size = (size_t)min64((int64_t)*length, words->longest_spelling);
    memcpy(spelling, WORDPIECE_INSIDE, sizeof WORDPIECE_INSIDE);
    memcpy(spelling + lead, rest, size);
    for (; size > 0; size--) {
        if (size < *length && utf8_is_continuation(rest[size])) continue;
        lathe_token token = vocabulary_find_text(words, spelling, lead + size);
        if (token == NO_TOKEN) continue;
        *length = size;
        return token;
    }
    return NO_TOKEN;
}

void wordpiece_encode(const vocabulary *words, int64_t longest_word, lathe_token unknown,
                      const char *word, size_t length, buffer *tokens) {
    int64_t characters = 0;
    for (size_t i = 0; i < length; i++) characters += !utf8_is_continuation(word[i]);
    size_t before = tokens->length, at = 0;
    while (at < length && characters <= longest_word) {
        size_t size = length - at;
        lathe_token token = longest_piece(words, word + at, at == 0, &size);
        if (token == NO_TOKEN) break;
        buffer_append(tokens, &token, sizeof token);
        at += size;
    }
    if (at == length) return;
    buffer_truncate(tokens, before);
    buffer_append(tokens, &unknown, sizeof unknown);
}
