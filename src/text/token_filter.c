#include "text/token_filter.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "text/tokenizer/private.h"

struct token_filter {
    int32_t token_count, words; /* of 32 bits, in a mask */
    int32_t min_tokens;
    bool is_lasting;   /* it has rules that outlast min_tokens */
    buffer phrases;    /* lathe_token[]: for each bad word, a count and then that many tokens */
    uint32_t *allowed; /* [words] */
    uint32_t stops[];  /* [words], and then `allowed` */
};

static void add_token(uint32_t *set, lathe_token token) { set[token / 32] |= 1U << token % 32; }

bool token_filter_is_wanted(const lathe_request *request) {
    return request->min_tokens || request->stop_token_count || request->allowed_token_count ||
           request->bad_word_count;
}

static bool add_phrase(token_filter *f, const lathe_tokenizer *tokenizer, const char *text,
                       size_t length) {
    buffer tokens = {0};
    bool is_encoded =
        tokenizer_encode(tokenizer, (text_piece){.text = text, .length = length},
                         LATHE_TOKENIZE_CONTROL | TOKENIZE_CONTINUATION, &tokens, NULL) == LATHE_OK;
    lathe_token count = (lathe_token)(tokens.length / sizeof count);
    if (count > 0) {
        buffer_append(&f->phrases, &count, sizeof count);
        buffer_append(&f->phrases, tokens.data, tokens.length);
    }
    is_encoded &= !tokens.failed;
    buffer_free(&tokens);
    return is_encoded && !f->phrases.failed;
}

/* A word has other tokens after a space than at the start of a line. */
static bool add_bad_word(token_filter *f, const lathe_tokenizer *tokenizer, const char *word) {
    const char *bare = word + strspn(word, " ");
    if (!*bare) return add_phrase(f, tokenizer, word, strlen(word));
    buffer spaced = {0};
    buffer_printf(&spaced, " %s", bare);
    bool is_added = !spaced.failed && add_phrase(f, tokenizer, bare, strlen(bare)) &&
                    add_phrase(f, tokenizer, spaced.data, spaced.length);
    buffer_free(&spaced);
    return is_added;
}

token_filter *token_filter_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                  const lathe_request *request) {
    int32_t words = divide_up(token_count, 32);
    token_filter *f = calloc(1, sizeof *f + 2 * (size_t)words * sizeof *f->stops);
    if (!f) return NULL;
    f->token_count = token_count;
    f->words = words;
    f->min_tokens = request->min_tokens;
    f->is_lasting = request->allowed_token_count || request->bad_word_count;
    f->allowed = f->stops + words;
    for (lathe_token token = 0; token < token_count; token++) {
        if (!request->allowed_token_count) add_token(f->allowed, token);
        if (!request->ignore_stop_tokens && tokenizer_is_stop(tokenizer, token))
            add_token(f->stops, token);
    }
    for (size_t i = 0; i < request->allowed_token_count; i++)
        add_token(f->allowed, request->allowed_tokens[i]);
    for (size_t i = 0; i < request->stop_token_count; i++)
        add_token(f->stops, request->stop_tokens[i]);
    for (size_t i = 0; i < request->bad_word_count; i++) {
        if (add_bad_word(f, tokenizer, request->bad_words[i])) continue;
        token_filter_free(f);
        return NULL;
    }
    return f;
}

void token_filter_free(token_filter *f) {
    if (f) buffer_free(&f->phrases);
    free(f);
}

bool token_filter_stops_at(const token_filter *f, lathe_token token) {
    return token < f->token_count && (f->stops[token / 32] >> token % 32 & 1);
}

bool token_filter_is_active(const token_filter *f, int32_t reply_length) {
    return f->is_lasting || reply_length < f->min_tokens;
}

void token_filter_narrow(const token_filter *f, const lathe_token *reply, int32_t reply_length,
                         uint32_t *mask) {
    uint32_t too_soon = reply_length < f->min_tokens ? UINT32_MAX : 0;
    for (int32_t i = 0; i < f->words; i++) mask[i] &= f->allowed[i] & ~(f->stops[i] & too_soon);

    const lathe_token *phrases = (const lathe_token *)f->phrases.data;
    for (size_t at = 0; at < f->phrases.length / sizeof *phrases; at += 1 + (size_t)phrases[at]) {
        int32_t before = phrases[at] - 1; /* tokens that lead up to the one that is forbidden */
        const lathe_token *phrase = phrases + at + 1, last = phrase[before];
        if (before <= reply_length && last < f->token_count &&
            !memcmp(reply + reply_length - before, phrase, (size_t)before * sizeof *phrase))
            mask[last / 32] &= ~(1U << last % 32);
    }
}
