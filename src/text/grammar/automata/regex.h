/* Regular expressions, in the ECMAScript dialect that JSON Schema uses. */
#pragma once

#include "text/grammar/automata/text_rule.h"

enum { REGEX_UNBOUNDED = -1 };

typedef enum regex_kind {
    REGEX_SET,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
    REGEX_REPEAT,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
    REGEX_START,
    REGEX_END,
    REGEX_CALL, /* its child, which may lead back to it, but only as the child's last step */
} regex_kind;

typedef struct regex {
    regex_kind kind;
    character_set set; /* sorted, with no overlaps */
    LIST(struct regex *) children;
    int32_t min, max;
} regex;

regex *regex_new(workspace *w, regex_kind kind);
/* The ranges may come in any order, and overlap. */
regex *regex_of_set(workspace *w, character_set set, bool inverted);
regex *regex_parse(workspace *w, span pattern);

/* The texts that match as a whole or, with `anywhere`, in some part. */
const automaton *regex_compile(workspace *w, const regex *tree, bool anywhere);

/* Where a repeat's bounds amount to bounds on the text's length, as in ^[a-z]\w{2,300}$, takes them
 * out of the tree and gives those. Counting needs no state, and so no mask, for each length. */
count_range regex_take_length(regex *tree, bool anywhere);
