/* Ids to text. */
#include <string.h>

#include "base/error.h"
#include "text/tokenizer/private.h"
#include "text/utf8.h"

#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

const char *lathe_token_bytes(const lathe_tokenizer *tokenizer, lathe_token token, size_t *length) {
    bool exists = tokenizer && vocabulary_has(&tokenizer->words, token);
    if (length) *length = exists ? tokenizer->words.entries[token].bytes_length : 0;
    return exists ? tokenizer->words.strings.data + tokenizer->words.entries[token].bytes : NULL;
}

/* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
static bool continues_character(const text_decoder *decoder, uint8_t byte) {
    uint8_t first = decoder->pending_count == 1 ? decoder->pending[0] : 0;
    uint8_t low = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    uint8_t high = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    return byte >= low && byte <= high;
}

static void push_byte(text_decoder *decoder, uint8_t byte, buffer *text) {
    if (decoder->pending_count > 0 && !continues_character(decoder, byte))
        text_decoder_flush(decoder, text);
    if (decoder->pending_count == 0 && byte >= 0x80 && (byte < 0xC2 || byte > 0xF4)) {
        buffer_append_string(text, REPLACEMENT_CHARACTER);
        return;
    }
    decoder->pending[decoder->pending_count++] = byte;
    if (decoder->pending_count < utf8_length((char)decoder->pending[0])) return;
    buffer_append(text, decoder->pending, decoder->pending_count);
    decoder->pending_count = 0;
}

static void push_token(text_decoder *decoder, lathe_token token, buffer *text) {
    size_t length;
    const char *bytes = lathe_token_bytes(decoder->tokenizer, token, &length);
    if (length == 0) return;
    size_t first = decoder->drop_leading_space && bytes[0] == ' ';
    decoder->drop_leading_space = false;
    for (size_t i = first; i < length; i++) push_byte(decoder, (uint8_t)bytes[i], text);
}

void text_decoder_push(text_decoder *decoder, lathe_token token, buffer *text) {
    if (decoder->spells_controls || !tokenizer_is_control(decoder->tokenizer, token))
        push_token(decoder, token, text);
}

void text_decoder_flush(text_decoder *decoder, buffer *text) {
    if (decoder->pending_count > 0) buffer_append_string(text, REPLACEMENT_CHARACTER);
    decoder->pending_count = 0;
}

static bool ends_with_text(const lathe_tokenizer *tokenizer, const lathe_token *tokens,
                           size_t count, const char *ending) {
    /* Spaces are skipped on both sides, since encoding adds one after a control token. */
    size_t left = strlen(ending);
    while (count > 0) {
        size_t length;
        const char *bytes = lathe_token_bytes(tokenizer, tokens[--count], &length);
        while (length > 0) {
            char byte = bytes[--length];
            if (byte == ' ') continue;
            while (left > 0 && ending[left - 1] == ' ') left--;
            if (left == 0) return true;
            if (byte != ending[--left]) return false;
        }
    }
    return left == 0;
}

static bool opens_new_text(const lathe_tokenizer *tokenizer, const lathe_token *prompt,
                           size_t count) {
    const char *opener = tokenizer->chat.reply_opener;
    if (opener && ends_with_text(tokenizer, prompt, count, opener)) return true;
    for (size_t i = 0; i < count; i++)
        if (!tokenizer_is_control(tokenizer, prompt[i])) return false;
    return true;
}

void text_decoder_start(text_decoder *decoder, const lathe_tokenizer *tokenizer,
                        const lathe_token *prompt, size_t prompt_count) {
    *decoder = (text_decoder){.tokenizer = tokenizer};
    decoder->drop_leading_space = tokenizer && tokenizer->has_leading_space &&
                                  opens_new_text(tokenizer, prompt, prompt_count);
}

lathe_status lathe_detokenize(const lathe_tokenizer *tokenizer, const lathe_token *tokens,
                              size_t count, char **text, size_t *length, lathe_error *error) {
    if (!tokenizer || (!tokens && count > 0) || !text)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_detokenize was given a NULL argument");
    *text = NULL;
    for (size_t i = 0; i < count; i++)
        if (!vocabulary_has(&tokenizer->words, tokens[i]))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "there is no token %d; ids run from 0 to %d",
                        tokens[i], tokenizer->words.count - 1);
    text_decoder decoder = {.tokenizer = tokenizer,
                            .drop_leading_space = tokenizer->has_leading_space};
    buffer out = {0};
    for (size_t i = 0; i < count; i++) push_token(&decoder, tokens[i], &out);
    text_decoder_flush(&decoder, &out);
    if (!buffer_extend(&out, 0)) {
        buffer_free(&out);
        return FAIL_MEMORY(error);
    }
    *text = out.data;
    if (length) *length = out.length;
    return LATHE_OK;
}
