/* Finding the tokens that are matched whole, before the text around them is split into words. */
#pragma once

#include "text/tokenizer/text_steps.h"

typedef struct added_token {
    lathe_token token;
    bool is_control;
    bool is_markup;   /* such as <tool_call>, which files leave unmarked so that it shows */
    bool single_word; /* not inside a longer word */
    bool strip_left, strip_right; /* it swallows the white space on that side */
    char *text;
    size_t length;
} added_token;

/* Starts as {0}. */
typedef struct added_tokens {
    buffer list; /* added_token[], in the order of their texts once sorted */
    bool starts_a_token[256];
} added_tokens;

/* Copies `text` to entry.text. Call added_tokens_sort after the last one. */
lathe_status added_tokens_add(added_tokens *set, added_token entry, const char *text, size_t length,
                              lathe_error *error);
void added_tokens_sort(added_tokens *set);
/* Marks the tags, in <> or [], that `text` spells. It may be NULL. The set is sorted. */
void added_tokens_mark_markup(added_tokens *set, const char *text);
void added_tokens_free(added_tokens *set);

/* The entry with exactly this text, or NULL. */
const added_token *added_tokens_get(const added_tokens *set, const char *text, size_t length);

typedef struct added_match {
    lathe_token token; /* NO_TOKEN, with both offsets at the piece's end, if there is none */
    size_t start, end;
} added_match;

/* The leftmost match from `offset` on, and the longest there. A control token is found only if
 * `match_control` is set and the user wrote none of it; markup, only if none of it
 * is from a tool's result. */
added_match added_tokens_find(const added_tokens *set, text_piece piece, size_t offset,
                              bool match_control);
