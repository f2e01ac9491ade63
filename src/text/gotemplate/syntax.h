/* A Go template's tokens and tree. */
#pragma once

#include "text/gotemplate/go_template.h"
#include "text/gotemplate/value.h"

typedef enum go_token_kind {
    GO_TOKEN_END,
    GO_TOKEN_TEXT,
    GO_TOKEN_OPEN,  /* {{ */
    GO_TOKEN_CLOSE, /* }} */
    GO_TOKEN_WORD,
    GO_TOKEN_FIELD, /* spelled without its dot */
    GO_TOKEN_VARIABLE,
    GO_TOKEN_CONSTANT,
    GO_TOKEN_SIGN, /* . | ( ) , = := */
} go_token_kind;

typedef struct go_token {
    go_token_kind kind;
    int line;
    bool follows_space;
    text spelling;
    go_value constant;
} go_token;

/* Ends with GO_TOKEN_END. Comments and trimmed white space are gone. */
const go_token *go_tokenize(context *c, text source);

typedef enum go_term_kind {
    GO_TERM_CONSTANT,
    GO_TERM_DOT,
    GO_TERM_VARIABLE,
    GO_TERM_FUNCTION,
    GO_TERM_PIPELINE, /* in parentheses */
} go_term_kind;

/* An operand, and the fields taken from it: `.A.B` is the dot with two. */
typedef struct go_term {
    go_term_kind kind;
    const go_token *token;
    const struct go_function *function;
    const struct go_pipeline *pipeline;
    const go_token *fields; /* [field_count] */
    size_t field_count;
    const struct go_term *next; /* in its command */
} go_term;

typedef struct go_command {
    const go_term *terms;
    const struct go_command *next;
} go_command;

typedef struct go_pipeline {
    const go_token *variables[2]; /* [variable_count], which it declares or assigns */
    int variable_count;
    bool assigns;
    const go_command *commands;
} go_pipeline;

typedef enum go_node_kind {
    GO_NODE_TEXT,
    GO_NODE_ACTION,
    GO_NODE_IF,
    GO_NODE_WITH,
    GO_NODE_RANGE,
    GO_NODE_BREAK,
    GO_NODE_CONTINUE,
    GO_NODE_TEMPLATE,
} go_node_kind;

typedef struct go_node {
    go_node_kind kind;
    const go_token *token; /* its first; tokens lie in the source's order */
    text name;             /* of the template that it calls */
    const go_pipeline *pipeline;
    const struct go_node *body, *otherwise, *next;
} go_node;

typedef struct go_definition {
    text name;
    const go_node *body;
    struct go_definition *next;
} go_definition;

typedef struct go_tree {
    const go_node *body;
    go_definition *definitions;
    go_template_traits traits;
    const go_token *response; /* the first .Response that an action of `body` prints, or NULL */
} go_tree;

/* ---- parse.c ---- */

go_tree *go_parse(context *c, const go_token *tokens);
/* NULL if there is none of that name. */
go_definition *go_find_definition(context *c, const go_tree *tree, text name);

/* ---- survey.c ---- */

/* Fills in `traits` and `response`. */
void go_survey(context *c, go_tree *tree);

/* ---- execute.c ---- */

/* Writes the template's output. If `last` is not NULL, the body is cut off after that token. */
void go_execute(context *c, const go_tree *tree, go_value data, const go_token *last);

/* ---- functions.c ---- */

typedef struct go_function {
    const char *name;
    size_t fewest, most; /* arguments */
    /* NULL for `and` and `or`, which do not evaluate all of theirs. */
    go_value (*call)(context *c, const go_value *arguments, size_t count);
} go_function;

const go_function *go_find_function(text name); /* or NULL */
