/* Filters, tests, methods and global functions. */
#pragma once

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4 };

typedef struct call {
    value subject; /* of a filter, test or method */
    sequence positional;
    dict *keywords; /* or NULL */
    /* Filled in by jinja_call_builtin. */
    value parameters[MAX_PARAMETERS]; /* in their declared order; VALUE_MISSING if not given */
    int variant;
} call;

/* A table of them ends with a NULL name. */
typedef struct builtin {
    const char *name;
    /* Names between spaces, the optional ones marked with '?'. NULL takes any arguments. */
    const char *parameters;
    value (*function)(context *c, const call *a);
    int variant; /* tells apart the entries that share a function */
} builtin;

extern const builtin jinja_text_filters[], jinja_layout_filters[], jinja_number_filters[],
    jinja_sequence_filters[];
extern const builtin jinja_tests[], jinja_globals[];
extern const builtin jinja_string_methods[], jinja_list_methods[], jinja_tuple_methods[],
    jinja_dict_methods[], jinja_loop_methods[], jinja_cycler_methods[];

/* NULL if there is none. */
const builtin *jinja_find_builtin(const builtin *table, text name);
const builtin *jinja_find_filter(text name);
value jinja_call_builtin(context *c, const builtin *b, call *a);
/* Calls the method of that name, which must exist, on a string. */
value jinja_call_string_method(context *c, const char *name, value subject, sequence positional);

static inline int64_t integer_or(context *c, value v, int64_t fallback) {
    return is_given(v) ? jinja_require_integer(c, v) : fallback;
}
