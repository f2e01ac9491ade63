/* A grammar's tree. It is a regular expression's, so that any part of it can become an automaton,
 * with one more kind of leaf: REGEX_CALL, which stands for a named rule or for tokens. */
#pragma once

#include "text/grammar/automata/regex.h"
#include "text/grammar/compiler.h"

/* Each REGEX_CALL is the start of one of these, which all uses of a name share. Its one child is
 * the definition. Tokens have no child, and their rule is made as they are read. */
typedef struct symbol {
    regex call;
    span name;
    const char *first_use; /* in the source */
    rule_id made;
    bool is_made, may_be_empty;
    /* For translate.c's search. */
    uint32_t search, continuation;
    bool is_entered, is_irregular;
} symbol;

typedef struct gbnf_syntax {
    LIST(symbol *) symbols; /* the named ones */
    symbol *root;
} gbnf_syntax;

gbnf_syntax gbnf_parse(compiler *c, const char *source);
