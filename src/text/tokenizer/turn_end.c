/* What ends the model's turn, learned from the chat template. A fine-tune is trained to write
 * that, but its files often still name only the base model's EOS. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "text/tokenizer/private.h"

#define REPLY CHAT_MARKER "1"
#define NEXT_MESSAGE CHAT_MARKER "2"

enum {
    LONGEST_SEAM = 1024, /* bytes between two messages */
    LONGEST_MARKER = 64,
};

static const char PROBE[] = "{\"add_generation_prompt\": false, \"messages\": ["
                            "{\"role\": \"user\", \"content\": \"Hello\"},"
                            "{\"role\": \"assistant\", \"content\": \"" REPLY "\"},"
                            "{\"role\": \"user\", \"content\": \"" NEXT_MESSAGE "\"}]}";

const char *tokenizer_turn_end(const lathe_tokenizer *tokenizer) { return tokenizer->turn_end; }

/* Of the marker, such as <|im_end|>, that the text starts with; or 0. Prose such as "User:" and
 * tags such as </p> may well be part of an answer. */
static size_t marker_length(const char *text) {
    size_t length = strcspn(text, "> \n") + 1;
    if (length > LONGEST_MARKER || text[length - 1] != '>') return 0;
    return tokenizer_looks_like_control(text, length) ? length : 0;
}

static bool is_blank(const lathe_tokenizer *tokenizer, lathe_token token) {
    size_t length = 0;
    const char *bytes = lathe_token_bytes(tokenizer, token, &length);
    return bytes && strspn(bytes, " \t\r\n") == length;
}

/* `seam` is what the template puts between a reply and the next message, and `tokens` its ids. */
static lathe_status learn(lathe_tokenizer *tokenizer, const char *seam, const buffer *tokens,
                          lathe_error *error) {
    const lathe_token *first = (const lathe_token *)tokens->data;
    size_t count = tokens->length / sizeof *first;
    for (size_t i = 0; i < count; i++)
        if (tokenizer_is_stop(tokenizer, first[i])) return LATHE_OK;
    for (; count > 0 && is_blank(tokenizer, *first); count--) first++;
    if (count == 0) return LATHE_OK;

    token_kind kind = tokenizer->words.entries[*first].kind;
    if (kind == TOKEN_CONTROL || kind == TOKEN_ADDED) {
        /* gpt-oss ends past turns with the token that also parts its reasoning from its answer. */
        if (strcmp(vocabulary_spelling(&tokenizer->words, *first), "<|end|>") != 0)
            tokenizer_mark_stop(tokenizer, *first);
        return LATHE_OK;
    }
    size_t length = marker_length(seam);
    if (length == 0) return LATHE_OK;
    tokenizer->turn_end = strndup(seam, length);
    return tokenizer->turn_end ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status read_seam(lathe_tokenizer *tokenizer, const char *prompt, lathe_error *error) {
    const char *seam = strstr(prompt, REPLY), *end = seam ? strstr(seam, NEXT_MESSAGE) : NULL;
    if (!end || end - seam > LONGEST_SEAM) return LATHE_OK;
    seam += strlen(REPLY);
    seam += strspn(seam, " \t\r\n");
    if (seam >= end) return LATHE_OK;
    buffer tokens = {0};
    text_piece text = {.text = seam, .length = (size_t)(end - seam)};
    lathe_status status = tokenizer_encode(
        tokenizer, text, LATHE_TOKENIZE_CONTROL | TOKENIZE_CONTINUATION, &tokens, error);
    if (status == LATHE_OK && tokens.failed) status = LATHE_ERROR_MEMORY;
    if (status == LATHE_OK) status = learn(tokenizer, seam, &tokens, error);
    buffer_free(&tokens);
    return status;
}

/* A template that is missing or fails is reported when a chat needs it. */
lathe_status tokenizer_learn_turn_end(lathe_tokenizer *tokenizer, lathe_error *error) {
    chat_rendering rendering;
    jinja_output output = {0};
    lathe_status status = chat_rendering_init(&rendering, &tokenizer->chat, NULL, PROBE, NULL);
    if (status == LATHE_OK) status = chat_render(&rendering, &output, NULL);
    if (status == LATHE_OK) status = read_seam(tokenizer, output.text, NULL);
    jinja_output_free(&output);
    chat_rendering_free(&rendering);
    return status == LATHE_ERROR_MEMORY ? FAIL_MEMORY(error) : LATHE_OK;
}
