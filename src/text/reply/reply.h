/* One reply, token by token: which tokens may come next, and what those that came say. */
#pragma once

#include "text/reply/parser.h"
#include "text/tokenizer/tokenizer.h"

typedef struct reply {
    reply_parser parser; /* its `output` is the caller's to read and clear */
    text_decoder decoder;
    grammar_matcher *matcher;     /* NULL while the text is free */
    grammar_matcher *sent_answer; /* follows the rules' `answer` through what has been sent */
    int32_t reasoning_tokens;
    size_t forced; /* tokens of the language's `forced_close` that have been taken */
    buffer lookahead;
} reply;

/* `decoder` has been started on the prompt. NULL if memory ran out. */
reply *reply_create(const reply_rules *rules, const text_decoder *decoder);
void reply_free(reply *r);

/* Whether this stop token would end only a value, in a call that is not yet whole. */
bool reply_overrules_stop(const reply *r, lathe_token token);
/* Takes a token that the mask allowed. */
lathe_status reply_push(reply *r, lathe_token token, lathe_error *error);
/* Gives up what was held back. `is_complete`: the model ended the reply itself. */
lathe_status reply_finish(reply *r, bool is_complete, lathe_error *error);
/* Whether a call has opened, so that the answer is over. */
bool reply_is_calling(const reply *r);
/* Whether there are calls, and the last is whole. */
bool reply_has_calls(const reply *r);

/* A request's stops end a reply only where its schema or regex is met. This is for control tokens.
 */
bool reply_may_stop_here(const reply *r);
/* For stop strings: whether any could apply, and whether the answer may end with `unsent`. */
bool reply_heeds_stop_strings(const reply *r);
bool reply_may_stop_after(reply *r, span unsent);
void reply_note_sent(reply *r, span text);

/* Whether the next token has a mask. If so, then so has each one after drafts that fit. */
bool reply_is_masked(const reply *r);
/* How many of the drafts are allowed, and leave the next mask known without parsing them, and
 * quick to make. */
int32_t reply_fit_drafts(reply *r, const lathe_token *drafts, int32_t count);
/* Writes the mask for the token after `count` drafts that fit. The reply is left as it was. */
lathe_status reply_mask(reply *r, const lathe_token *drafts, int32_t count, uint32_t *allowed,
                        lathe_error *error);
/* The last thing done to that mask: holds literal text to the tokenizer's own split. */
lathe_status reply_drop_fragments(reply *r, const lathe_token *drafts, int32_t count,
                                  uint32_t *allowed, lathe_error *error);
/* Writes up to `limit` tokens, each of which the grammar would leave alone in its mask. */
int32_t reply_forced_tokens(reply *r, lathe_token *tokens, int32_t limit);
