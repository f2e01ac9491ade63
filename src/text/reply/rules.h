/* What a request asks of its replies: how they are parsed, and what they must match. */
#pragma once

#include "text/reply/formats.h"
#include "text/reply/markup.h"

/* What all of one model's replies share. Any thread may use it. */
typedef struct reply_language {
    const lathe_tokenizer *tokenizer;
    int32_t token_count; /* bits in a mask */
    reply_format format;
    bool reasoning_is_assumed; /* the template shows none, but a fine-tune may use think tags */
    bool calls_are_assumed; /* it shows none, so they are those of chat/written_tools.h, if any */
    markup markup;
    grammar_cache *grammars;
    lathe_token *forced_close; /* [forced_count]: ends the reasoning */
    size_t forced_count;
} reply_language;

/* `format_name` is NULL for the format that the chat template shows. Call reply_language_free
 * whether or not this succeeds. */
lathe_status reply_language_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                   const char *format_name, reply_language **out,
                                   lathe_error *error);
void reply_language_free(reply_language *language);

/* Where the prompt leaves off. */
typedef enum reply_opening {
    OPENS_AT_START,
    OPENS_IN_REASONING,
    OPENS_AFTER_REASONING,
    OPENS_IN_ANSWER, /* the caller wrote the start of the reply, or there is no conversation */
} reply_opening;

typedef struct reply_function {
    const char *name;
    json_object *parameters; /* may be NULL */
    bool is_strict;
} reply_function;

enum { REASONING_UNLIMITED = INT32_MAX };

/* Not changed once made. A request's choices share it. */
typedef struct reply_rules {
    const reply_language *language;
    reply_opening opening;
    bool has_begun_reasoning;          /* the caller wrote its start */
    const reasoning_format *reasoning; /* NULL if none is looked for */
    int32_t reasoning_budget;          /* 0 if reasoning is off */
    int gap;                           /* newlines after the reasoning that are not the answer's */

    json_object *tools;        /* which `functions` point into */
    reply_function *functions; /* [function_count]: those that may be called */
    size_t function_count;
    bool only_one_call;
    /* With LATHE_TOOLS_NONE, tokens that would open a call. */
    lathe_token banned[FORMAT_MAX_FORMS];
    int banned_count;

    bool has_fixed_answer; /* a schema or a pattern, inside which markup is only text */
    grammar *whole;        /* the reply from its first token, or NULL if it is free until a call */
    grammar *answer;       /* a pattern by itself, if the request has stop strings; or NULL */
    grammar *calls;        /* from the opening of the first call, or NULL without functions */
    /* A name, then its arguments as JSON. It tells 12 from "12" where strings have no quotes, and
     * an untagged call from an answer. */
    grammar *calls_as_json;
} reply_rules;

/* Checks the request's fields from `chat` on, and compiles its grammars. `*out` is NULL for a
 * request that wants only plain text. */
lathe_status reply_rules_create(const reply_language *language, const lathe_request *request,
                                reply_rules **out, lathe_error *error);
void reply_rules_free(reply_rules *rules);

/* NULL if no such function may be called. */
const reply_function *reply_rules_find(const reply_rules *rules, span name);
/* The pattern `lead`, then the name of such a function. The match starts and ends with the name. */
match reply_rules_match_name(const reply_rules *rules, const char *lead, span text);

/* A regex and a grammar both say what every byte of the answer may be. */
static inline bool request_has_pattern(const lathe_request *request) {
    return request->regex || request->grammar;
}
