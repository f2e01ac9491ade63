/* Patterns of markup, which are both matched against a reply and made into its grammar.
 *
 *     ~      any white space, or none
 *     (...)  is optional
 *     #      an id of nine letters and digits
 *     %      a number
 *
 * The spelling of a control token stands for that token, and all else for itself. "Plain markup"
 * has none of these signs.
 *
 * In the text of a reply, each control token that the format uses is one byte that UTF-8 never
 * holds. So a model that spells such a token out, say in a file that it writes, ends nothing. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

enum {
    MARKUP_FIRST_CONTROL = 0xF5,
    MARKUP_MAX_CONTROLS = 0x100 - MARKUP_FIRST_CONTROL,
    MARKUP_MAX_SPACE =
        256, /* bytes of white space that may be framing; more than a grammar allows */
};

/* The control tokens of one format, in one vocabulary. Starts as {0}. */
typedef struct markup {
    int count;
    lathe_token tokens[MARKUP_MAX_CONTROLS];
    const char *spellings[MARKUP_MAX_CONTROLS];
} markup;

typedef struct span {
    const char *data;
    size_t length;
} span;

static inline span span_from(span text, size_t start) {
    return (span){text.data + start, text.length - start};
}
static inline span span_of(const buffer *b) { return (span){b->data ? b->data : "", b->length}; }

static inline bool markup_is_control(char byte) { return (uint8_t)byte >= MARKUP_FIRST_CONTROL; }
static inline bool markup_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}
/* The white space that `text` starts with, up to MARKUP_MAX_SPACE. */
size_t markup_space(span text);

/* Adds the control tokens that `pattern`, which may be NULL, spells. */
void markup_learn(markup *m, const vocabulary *words, const char *pattern);
/* The byte that stands for the token, or 0 if it is not one of the format's control tokens. */
char markup_byte_of(const markup *m, lathe_token token);
/* text_decoder_push, but the format's control tokens give their bytes. */
void markup_decode(const markup *m, text_decoder *decoder, lathe_token token, buffer *text);
/* Appends the text with its control tokens spelled out, or with them left out. */
void markup_append_spelled(const markup *m, buffer *out, span text);
void markup_append_text(buffer *out, span text);

typedef enum match_kind {
    MATCH_NONE,
    MATCH_PARTIAL, /* the text ends too soon to tell */
    MATCH_WHOLE,
} match_kind;

typedef struct match {
    match_kind kind;
    size_t start, end;
} match;

/* At the start of `text`. */
match markup_match(const markup *m, const char *pattern, span text);
/* The first whole or partial match of plain markup. With none, `start` is the text's length. */
match markup_find(const markup *m, const char *plain, span text);

grammar_part markup_grammar(grammar_builder *builder, const char *pattern);
