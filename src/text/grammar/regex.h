/* Regular expressions, in the ECMAScript dialect that JSON Schema uses. */
#pragma once

#include "text/grammar/automaton.h"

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
} regex_kind;

typedef struct regex {
    regex_kind kind;
    character_set set; /* sorted, with no overlaps */
    LIST(const struct regex *) children;
    int32_t min, max;
} regex;

const regex *regex_parse(workspace *w, span pattern);

/* The texts that match as a whole or, with `anywhere`, in some part. */
const automaton *regex_compile(workspace *w, span pattern, bool anywhere);
