/* Running a template's tree. */
#pragma once

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

typedef struct variable {
    text name;
    value value;
    struct variable *older;
} variable;

/* Each pass of a loop, macro call and block that captures text has its own. An `if` has none. */
typedef struct scope {
    variable *newest;
    const struct scope *outer;
    size_t allocation_number; /* its place among the context's allocations */
} scope;

typedef enum flow { FLOW_NORMAL, FLOW_BREAK, FLOW_CONTINUE } flow;

/* ---- evaluate.c ---- */

value jinja_evaluate(context *c, const node *expression, const scope *s);
/* Applies a block's chain of filters, which may be NULL. */
value jinja_apply_filters(context *c, const node *filter, value input, const scope *s);
/* `caller` is the macro made of a call block's body, or NULL. */
value jinja_evaluate_call(context *c, const node *n, const value *caller, const scope *s);

/* ---- execute.c ---- */

scope *jinja_scope_new(context *c, const scope *outer);
void jinja_define(context *c, scope *s, text name, value v);
void jinja_assign(context *c, const node *target, value v, scope *s);
/* Runs a list of statements. */
flow jinja_execute(context *c, const node *first, scope *s);
value jinja_call_macro(context *c, value macro, const call *a);

/* ---- loop.c ---- */

flow jinja_run_loop(context *c, const node *n, value iterable, const scope *s, int64_t depth);
/* `loop.name`, or VALUE_MISSING. */
value jinja_loop_attribute(context *c, struct loop *l, text name);
/* `loop(items)` in a recursive loop. */
value jinja_call_loop(context *c, const struct loop *l, const call *a);
