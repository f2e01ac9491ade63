/* The markup in which each family writes its reasoning and its tool calls.
 *
 * Unless noted, the strings are patterns: see markup.h. The parser and the constraint are both made
 * from them, so a new family is a table entry in formats.c. */
#pragma once

#include "text/chat/template.h"
#include "text/grammar/grammar.h"

enum { FORMAT_MAX_FORMS = 4 };

typedef struct reasoning_format {
    const char *open, *close; /* plain markup */
    const char
        *forced_close; /* plain markup: `close`, in the white space that the model is used to */
    int gap;           /* newlines between `close` and the answer */
    /* Harmony and Muse: a reply is a run of messages. `next_message` follows each `close`; an
     * answer, or an aside before a call, starts with a header. */
    const char *next_message, *answer_header, *aside_header;
} reasoning_format;

extern const reasoning_format THINK_TAGS;

/* opener head NAME middle ARGUMENTS (between NAME middle ARGUMENTS)... tail */
typedef struct call_form {
    /* Plain markup that commits the model to a call, wherever in the answer it stands. With none,
     * a call must start the answer, and is known by its head and a declared name. */
    const char *opener;
    const char *head, *middle;
    const char *between; /* NULL if a reply holds only one call */
    const char *tail;
    const char *echo; /* if set, the name comes again after `middle`, and then this */
} call_form;

typedef struct call_format {
    const char *name;
    const char *signs[3];              /* its templates hold them all; the later may be NULL */
    call_form forms[FORMAT_MAX_FORMS]; /* the spellings that its models use */
    const char *results;               /* the markers around a tool's result, or NULL */
    grammar_style arguments;
    /* With tagged arguments: what a model may leave of a value's closing tag, if anything. */
    const char *broken_close;
    const reasoning_format *reasoning; /* the family's own, or NULL */
} call_format;

/* Either may be NULL: the model has no such markup, or none that we know. */
typedef struct reply_format {
    const call_format *calls;
    const reasoning_format *reasoning;
} reply_format;

/* What the templates' source shows. */
reply_format reply_format_of(const chat_templates *chat);
/* Whether this token is part of the markup of reasoning, in any format. */
bool reply_format_is_reasoning_marker(const char *spelling, size_t length);
/* Puts the format of this name, or "none", in place of the detected one. */
lathe_status reply_format_override(reply_format *format, const char *name, lathe_error *error);

/* Visits each pattern of the format's calls and reasoning. Some are NULL. */
typedef void pattern_visitor(void *context, const char *markers);
void reply_format_visit(reply_format format, pattern_visitor *visit, void *context);
/* The same for every format, with the markers of results. */
void reply_formats_visit_all(pattern_visitor *visit, void *context);

static inline int call_form_count(const call_format *format) {
    int count = 0;
    while (format && count < FORMAT_MAX_FORMS && format->forms[count].head) count++;
    return count;
}
