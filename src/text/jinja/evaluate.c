/* The values of expressions. */
#include "text/jinja/interpreter.h"

static const variable *find_variable(context *c, text name, const scope *s) {
    int64_t work = 0; /* in quarters of a step */
    const variable *v = NULL;
    for (; s && !v; s = s->outer, work++)
        for (v = s->newest; v; v = v->older) {
            work += 1 + (v->name.length == name.length ? (int64_t)name.length / 16 : 0);
            if (text_equal(v->name, name)) break;
        }
    jinja_spend(c, work / 4);
    return v;
}

static value look_up(context *c, text name, const scope *s) {
    const variable *v = find_variable(c, name, s);
    if (v) return v->value;
    const builtin *global = jinja_find_builtin(jinja_globals, name);
    if (!global) return value_undefined(name, NULL);
    return (value){.kind = VALUE_FUNCTION, .function = {.builtin = global}};
}

static sequence evaluate_items(context *c, const node *first, const scope *s) {
    sequence items = {0};
    for (const node *item = first; item; item = item->next)
        jinja_append(c, &items, jinja_evaluate(c, item, s));
    return items;
}

static value evaluate_dict(context *c, const node *n, const scope *s) {
    dict *d = jinja_dict_new(c);
    for (const node *item = n->items; item; item = item->next->next) {
        value key = jinja_evaluate(c, item, s);
        jinja_dict_set(c, d, key, jinja_evaluate(c, item->next, s));
    }
    return value_dict(d);
}

static void add_keyword(context *c, call *a, text name, value v) {
    if (!a->keywords) a->keywords = jinja_dict_new(c);
    if (jinja_dict_find(c, a->keywords, value_string(name)))
        jinja_fail(c, "the argument '%.*s' is given twice", TEXT_ARGUMENTS(name));
    jinja_dict_add(c, a->keywords, value_string(name), v);
}

static void add_argument(context *c, call *a, const node *argument, const scope *s) {
    if (argument->kind == NODE_KEYWORD) {
        add_keyword(c, a, argument->name, jinja_evaluate(c, argument->operand, s));
    } else if (argument->kind == NODE_SPREAD) {
        sequence items = jinja_iterate(c, jinja_evaluate(c, argument->operand, s));
        for (int64_t i = 0; i < items.length; i++)
            jinja_append(c, &a->positional, sequence_item(items, i));
    } else if (argument->kind == NODE_SPREAD_KEYWORDS) {
        value v = jinja_evaluate(c, argument->operand, s);
        if (v.kind != VALUE_DICT) jinja_fail(c, "** needs a mapping, not %s", jinja_type_name(v));
        for (int64_t i = 0; i < v.dict->count; i++)
            add_keyword(c, a, jinja_require_string(c, v.dict->entries[i].key),
                        v.dict->entries[i].value);
    } else {
        jinja_append(c, &a->positional, jinja_evaluate(c, argument, s));
    }
}

static void add_arguments(context *c, call *a, const node *n, const scope *s) {
    for (const node *argument = n->items; argument; argument = argument->next)
        add_argument(c, a, argument, s);
    c->line = n->line;
}

value jinja_evaluate_call(context *c, const node *n, const value *caller, const scope *s) {
    value callee = jinja_evaluate(c, n->subject, s);
    call a = {0};
    add_arguments(c, &a, n, s);
    if (caller) add_keyword(c, &a, text_of("caller"), *caller);
    jinja_require_defined(c, callee);
    if (callee.kind == VALUE_MACRO) return jinja_call_macro(c, callee, &a);
    if (callee.kind == VALUE_LOOP) return jinja_call_loop(c, callee.loop, &a);
    if (callee.kind != VALUE_FUNCTION) jinja_fail(c, "%s is not callable", jinja_type_name(callee));
    if (callee.function.subject) a.subject = *callee.function.subject;
    return jinja_call_builtin(c, callee.function.builtin, &a);
}

/* An unknown name fails only if it is reached: templates guard those of other engines with `if`. */
static value apply_builtin(context *c, const node *n, value subject, const scope *s) {
    call a = {.subject = subject};
    add_arguments(c, &a, n, s);
    if (!n->builtin)
        jinja_fail(c, "no %s named '%.*s'", n->kind == NODE_TEST ? "test" : "filter",
                   TEXT_ARGUMENTS(n->name));
    return jinja_call_builtin(c, n->builtin, &a);
}

value jinja_apply_filters(context *c, const node *filter, value input, const scope *s) {
    if (!filter) return input;
    jinja_enter(c);
    value result = apply_builtin(c, filter, jinja_apply_filters(c, filter->subject, input, s), s);
    jinja_leave(c);
    return result;
}

static value evaluate_slice(context *c, const node *n, value subject, const scope *s) {
    value start = jinja_evaluate(c, n->items, s), stop = jinja_evaluate(c, n->items->next, s);
    return jinja_slice(c, subject, start, stop, jinja_evaluate(c, n->items->next->next, s));
}

static value evaluate_comparison(context *c, const node *n, value left, const scope *s) {
    for (const node *link = n->items; link; link = link->next) {
        value right = jinja_evaluate(c, link->operand, s);
        if (!jinja_operate(c, link->op, left, right).integer) return value_boolean(false);
        left = right;
    }
    return value_boolean(true);
}

/* The kinds that start by evaluating their subject. */
static value evaluate_on_subject(context *c, const node *n, const scope *s) {
    value subject = jinja_evaluate(c, n->subject, s);
    switch (n->kind) {
    case NODE_ATTRIBUTE: return jinja_attribute(c, subject, n->name);
    case NODE_ITEM: return jinja_item(c, subject, jinja_evaluate(c, n->operand, s));
    case NODE_SLICE: return evaluate_slice(c, n, subject, s);
    case NODE_AND: return jinja_is_true(subject) ? jinja_evaluate(c, n->operand, s) : subject;
    case NODE_OR: return jinja_is_true(subject) ? subject : jinja_evaluate(c, n->operand, s);
    case NODE_BINARY: return jinja_operate(c, n->op, subject, jinja_evaluate(c, n->operand, s));
    case NODE_COMPARISON: return evaluate_comparison(c, n, subject, s);
    default: return apply_builtin(c, n, subject, s);
    }
}

static value evaluate_sign(context *c, const node *n, const scope *s) {
    value operand = jinja_evaluate(c, n->operand, s);
    if (n->op == OP_SUBTRACT) return jinja_negate(c, operand);
    jinja_require_number(c, operand);
    return is_integral(operand) ? value_integer(operand.integer) : operand;
}

static value evaluate_kind(context *c, const node *n, const scope *s) {
    switch (n->kind) {
    case NODE_LITERAL: return n->literal;
    case NODE_NAME: return look_up(c, n->name, s);
    case NODE_LIST: return value_list(evaluate_items(c, n->items, s));
    case NODE_TUPLE: return value_tuple(evaluate_items(c, n->items, s));
    case NODE_DICT: return evaluate_dict(c, n, s);
    case NODE_CALL: return jinja_evaluate_call(c, n, NULL, s);
    case NODE_NOT: return value_boolean(!jinja_is_true(jinja_evaluate(c, n->operand, s)));
    case NODE_SIGN: return evaluate_sign(c, n, s);
    case NODE_CONDITIONAL: {
        bool holds = jinja_is_true(jinja_evaluate(c, n->condition, s));
        const node *chosen = holds ? n->subject : n->otherwise;
        return chosen ? jinja_evaluate(c, chosen, s) : value_undefined(text_of("else"), NULL);
    }
    default: return evaluate_on_subject(c, n, s);
    }
}

value jinja_evaluate(context *c, const node *expression, const scope *s) {
    int outer_line = c->line;
    c->line = expression->line;
    jinja_enter(c);
    value result = evaluate_kind(c, expression, s);
    jinja_leave(c);
    c->line = outer_line;
    return result;
}
