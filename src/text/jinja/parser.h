/* What the parsers of expressions and of statements share. */
#pragma once

#include "text/jinja/syntax.h"

typedef struct parser {
    context *c;
    const token *token; /* the next one */
    unsigned uses;      /* special names seen since the enclosing macro began */
    bool in_loop;
} parser;

/* A word is a name or a symbol. */
bool jinja_at(const parser *p, const char *word);
bool jinja_accept(parser *p, const char *word);
void jinja_expect(parser *p, const char *word);
text jinja_expect_name(parser *p);
_Noreturn void jinja_fail_expecting(parser *p, const char *wanted);

node *jinja_node(parser *p, node_kind kind);
/* Puts `item` at the end of a list, and returns the new end. */
static inline node **append_node(node **end, node *item) {
    *end = item;
    return &item->next;
}

node *jinja_parse_expression(parser *p);
/* An expression without `if` and `else` at its top. */
node *jinja_parse_or(parser *p);
node *jinja_parse_primary(parser *p);
/* One item, or several between commas with no brackets. */
node *jinja_parse_tuple(parser *p, node *(*parse_item)(parser *));
/* Starts at a filter's name and takes the whole chain. */
node *jinja_parse_filters(parser *p, node *subject);
