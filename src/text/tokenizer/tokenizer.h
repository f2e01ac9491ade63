/* What the rest of the library needs of a tokenizer, beyond the "Text" section of lathe.h. */
#pragma once

#include "base/buffer.h"
#include "formats/model_file.h"
#include "lathe.h"

/* Keeps nothing of `source`. `template_override` is Jinja source, or NULL for the model's own.
 * The result is immutable; free it with lathe_tokenizer_free. A model that has no tokenizer at all
 * gives LATHE_ERROR_NOT_FOUND. */
lathe_status tokenizer_load(const model_file *source, const char *template_override,
                            lathe_tokenizer **out, lathe_error *error);
/* With the model's own templates, whatever its Modelfile says: what a converter writes. */
lathe_status tokenizer_load_own(const model_file *source, lathe_tokenizer **out,
                                lathe_error *error);
/* Checks that it would load, but for the merges, which are most of the work. */
lathe_status tokenizer_survey(const model_file *source, const char *template_override,
                              bool *has_template, lathe_error *error);

/* One more than the highest id. A model may have more logits: those ids decode to nothing. */
int32_t tokenizer_size(const lathe_tokenizer *tokenizer);

/* Whether the token ends a reply. Any id may be asked about. */
bool tokenizer_is_stop(const lathe_tokenizer *tokenizer, lathe_token token);
/* The marker that ends a reply, where it has no token and the model spells it out; or NULL. */
const char *tokenizer_turn_end(const lathe_tokenizer *tokenizer);
/* Whether only a template can write it. Any id may be asked about. */
bool tokenizer_is_control(const lathe_tokenizer *tokenizer, lathe_token token);

/* Turns a reply into text, token by token. It owns nothing, and may be copied. */
typedef struct text_decoder {
    const lathe_tokenizer *tokenizer;
    bool drop_leading_space;
    bool spells_controls;
    uint8_t pending_count;
    uint8_t pending[4]; /* the start of a character that the next token may complete */
} text_decoder;

/* SentencePiece puts a space before each text. The prompt tells whether the reply opens a new text,
 * as in a chat, and loses that space, or continues the prompt and keeps it. */
void text_decoder_start(text_decoder *decoder, const lathe_tokenizer *tokenizer,
                        const lathe_token *prompt, size_t prompt_count);
/* Appends whole characters only. Invalid bytes become U+FFFD; control tokens give no text,
 * unless the decoder spells them. */
void text_decoder_push(text_decoder *decoder, lathe_token token, buffer *text);
/* At the end of a reply: an unfinished character becomes U+FFFD. */
void text_decoder_flush(text_decoder *decoder, buffer *text);
