/* Splits a reply, as it arrives, into reasoning, an answer and calls, which come in that order. */
#pragma once

#include "text/reply/arguments.h"
#include "text/reply/prose.h"
#include "text/reply/rules.h"
#include "text/reply/untagged.h"

typedef struct call_piece {
    lathe_event_kind kind; /* CALL_START, ARGUMENTS or CALL_END */
    int32_t call;
    size_t start, length; /* in `call_text` */
} call_piece;

/* What has become certain. The reader empties it with reply_output_clear. */
typedef struct reply_output {
    buffer reasoning, answer;
    buffer call_pieces; /* call_piece[] */
    buffer call_text;
} reply_output;

void reply_output_clear(reply_output *output);

typedef enum parser_place {
    AT_START, /* where reasoning, a header or a call may open */
    IN_REASONING,
    AFTER_CLOSE, /* of the reasoning, or of an aside */
    IN_ASIDE,
    IN_ANSWER,
    BEFORE_NAME, /* this and the rest are within the calls */
    BEFORE_ARGUMENTS,
    IN_ARGUMENTS,
    AFTER_CALLS,
} parser_place;

/* What a stop token would do to a tagged value that lacks its closing tag. The matcher does not
 * know that the value may be over, and allows none. */
typedef enum stop_effect {
    STOP_IS_THE_MATCHERS,
    STOP_ENDS_CALLS,
    STOP_ENDS_VALUE, /* the call lacks more, such as a required argument, so the reply goes on */
} stop_effect;

typedef struct reply_parser {
    const reply_rules *rules;
    const markup *markup;
    parser_place place;
    buffer pending;  /* text that is not yet used, in the form that markup.h describes */
    span unfinished; /* the start of a character, which the last token brought after that */
    bool has_reasoned, reasoning_has_text;
    int gap_left;
    /* Reasoning, or code that is not yet closed, from a call's opening on. It is a call if nothing
     * else follows, so it waits. */
    buffer buried;
    prose prose; /* of the answer so far */
    untagged_scan untagged;

    const call_form *form;
    int32_t call_count;
    arguments_reader arguments;
    /* Set when a call opens or is mended, having accepted all the text since. The caller takes it
     * over, and must from then on add only text that it accepts. */
    grammar_matcher *call_matcher;
    buffer calls_so_far; /* with tagged arguments: the text used, and the closing tags it lacked */
    size_t tried_until;  /* in that text: no closing tag can be supplied sooner */
    stop_effect stop;

    reply_output output;
    bool failed; /* memory ran out */
} reply_parser;

void reply_parser_init(reply_parser *parser, const reply_rules *rules);
void reply_parser_free(reply_parser *parser);

/* Call after appending to `pending`. */
void reply_parser_advance(reply_parser *parser);
/* Call for a stop token whose effect is STOP_ENDS_VALUE. */
void reply_parser_end_value(reply_parser *parser);
/* Gives up what was held back. `is_complete`: the model ended the reply itself. */
void reply_parser_finish(reply_parser *parser, bool is_complete);

/* Whether the parser would surely be in the same part of the reply, if `text` were pending. */
bool reply_parser_would_stay(const reply_parser *parser, span text);
