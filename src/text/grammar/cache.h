/* The inside of a compiled grammar, for its matchers. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/grammar/lru.h"
#include "text/grammar/rules.h"
#include "text/grammar/token_index.h"

struct grammar {
    stored shared;
    rule_set rules;
    arena memory; /* all that the rules point at */
    const token_index *tokens;
    workspace_gate *gate; /* the cache's, which counts its bytes */
    lru *lru; /* the cache's, which also holds the masks that its grammars have in common */
};
