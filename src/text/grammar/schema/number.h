/* The JSON numbers within bounds, as an automaton over their digits. */
#pragma once

#include "base/json.h"
#include "text/grammar/automata/automaton.h"

typedef struct number_bound {
    json_object *value; /* finite; NULL for no bound */
    bool is_exclusive;
} number_bound;

typedef struct number_limits {
    number_bound low, high;
    json_object *multiple_of; /* above zero, or NULL */
    bool is_integer;
} number_limits;

/* Exact for 64-bit integers, where long double is wide enough. */
long double number_value(const json_object *number);
/* Whether it is an integer of this sign past 64 bits. Its value is then the nearest that fits,
 * which as a bound allows less, where the nearest double might allow more. */
bool number_is_clipped(const json_object *number, int sign);

/* With no exponent, and the fewest digits that read back as the same value. */
span number_spelling(workspace *w, const json_object *number);

const automaton *number_compile(workspace *w, const number_limits *limits);
