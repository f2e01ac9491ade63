/* From source to tokens to a tree. */
#pragma once

#include "text/jinja/value.h"

typedef enum token_kind {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_OUTPUT_BEGIN, /* {{ */
    TOKEN_BLOCK_BEGIN,  /* {% */
    TOKEN_TAG_END,      /* }} or %} */
    TOKEN_NAME,
    TOKEN_LITERAL,
    TOKEN_SYMBOL,
} token_kind;

typedef struct token {
    token_kind kind;
    int line;
    text spelling;
    value literal;
} token;

/* The last token is TOKEN_END. They point into a copy of the source that the context holds. */
const token *jinja_tokenize(context *c, text source);
/* Python's int(t, base) and float(t). False if `t` is not such a number. */
bool jinja_parse_integer(context *c, text t, int base, int64_t *result);
bool jinja_parse_float(context *c, text t, double *result);

/* Each kind is shown with the fields that it uses. */
typedef enum node_kind {
    NODE_LITERAL,         /* literal */
    NODE_NAME,            /* name */
    NODE_LIST,            /* [items] */
    NODE_TUPLE,           /* (items) */
    NODE_DICT,            /* {items}: a key, its value, a key... */
    NODE_ATTRIBUTE,       /* subject.name */
    NODE_ITEM,            /* subject[operand] */
    NODE_SLICE,           /* subject[items]: start, stop and step */
    NODE_CALL,            /* subject(items) */
    NODE_FILTER,          /* subject | name(items); in a block, the first one has no subject */
    NODE_TEST,            /* subject is name(items) */
    NODE_KEYWORD,         /* name=operand: an argument, or a parameter and its default, if any */
    NODE_SPREAD,          /* *operand */
    NODE_SPREAD_KEYWORDS, /* **operand */
    NODE_NOT,             /* not operand */
    NODE_SIGN,            /* op operand */
    NODE_AND,             /* subject and operand */
    NODE_OR,              /* subject or operand */
    NODE_BINARY,          /* subject op operand */
    NODE_COMPARISON,      /* subject, then items that each hold op and operand */
    NODE_CONDITIONAL,     /* subject if condition else otherwise */

    NODE_OUTPUT,       /* {{ operand }}, and plain text */
    NODE_IF,           /* items that each hold condition and body; else otherwise */
    NODE_FOR,          /* for subject in operand if condition: body; else otherwise */
    NODE_SET,          /* set subject = operand */
    NODE_SET_BLOCK,    /* set subject | operand: body */
    NODE_FILTER_BLOCK, /* filter operand: body */
    NODE_MACRO,        /* macro name(items): body */
    NODE_CALL_BLOCK,   /* call(items) operand: body */
    NODE_WITH,         /* with items, each a NODE_SET: body */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

/* A macro accepts a caller or extra arguments only if its body names them. */
enum { USES_CALLER = 1, USES_VARARGS = 2, USES_KWARGS = 4 };

typedef struct node {
    node_kind kind;
    int line;
    operation op;
    unsigned uses;
    bool is_recursive;
    text name;
    value literal;
    const struct builtin *builtin; /* of a filter or test; NULL if there is none of that name */
    struct node *subject, *operand, *condition, *items, *body, *otherwise;
    struct node *next; /* in a list of items or statements */
} node;

/* Returns the first statement, or NULL for an empty template. */
const node *jinja_parse(context *c, const token *tokens);
