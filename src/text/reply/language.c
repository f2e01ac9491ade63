/* A model's reply format, in terms of its vocabulary. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "text/reply/rules.h"
#include "text/tokenizer/private.h"

static void learn_markers(void *context, const char *markers) {
    reply_language *language = context;
    markup_learn(&language->markup, &language->tokenizer->words, markers);
}

static lathe_status learn_forced_close(reply_language *language, const reasoning_format *r,
                                       lathe_error *error) {
    buffer tokens = {0};
    text_piece text = {.text = r->forced_close, .length = strlen(r->forced_close)};
    lathe_status status = tokenizer_encode(
        language->tokenizer, text, LATHE_TOKENIZE_CONTROL | TOKENIZE_CONTINUATION, &tokens, error);
    return tokenizer_hand_over(status, &tokens, &language->forced_close, &language->forced_count,
                               error);
}

lathe_status reply_language_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                   const char *format_name, reply_language **out,
                                   lathe_error *error) {
    reply_language *language = *out = malloc(sizeof *language);
    if (!language) return FAIL_MEMORY(error);
    *language = (reply_language){.tokenizer = tokenizer,
                                 .token_count = token_count,
                                 .format = reply_format_of(&tokenizer->chat)};
    reply_format *format = &language->format;
    if (format_name) TRY(reply_format_override(format, format_name, error));
    bool is_plain = format_name && strcmp(format_name, "none") == 0;
    language->reasoning_is_assumed =
        !format->reasoning && !is_plain && lathe_chat_template(tokenizer);
    if (language->reasoning_is_assumed) format->reasoning = &THINK_TAGS;
    language->calls_are_assumed = !format->calls && !is_plain && lathe_chat_template(tokenizer);
    if (language->calls_are_assumed) TRY(reply_format_override(format, "qwen", error));
    reply_format_visit(*format, learn_markers, language);
    if (format->reasoning) TRY(learn_forced_close(language, format->reasoning, error));
    return grammar_cache_create(tokenizer, token_count, GRAMMAR_CACHE_DEFAULT_BYTES,
                                &language->grammars, error);
}

void reply_language_free(reply_language *language) {
    if (!language) return;
    if (language->grammars) grammar_cache_free(language->grammars);
    free(language->forced_close);
    free(language);
}
