/* Statements, variables and macros. */
#include "text/jinja/interpreter.h"

scope *jinja_scope_new(context *c, const scope *outer) {
    scope *s = jinja_allocate(c, 1, sizeof *s);
    s->outer = outer;
    s->allocation_number = c->allocation_count;
    return s;
}

void jinja_define(context *c, scope *s, text name, value v) {
    variable *added = jinja_allocate(c, 1, sizeof *added);
    *added = (variable){name, v, s->newest};
    s->newest = added;
    /* A macro or loop kept in a namespace may still look into this scope after its pass. */
    if (s->allocation_number <= c->pinned_count) jinja_pin(c);
}

/* A namespace is the one way for a value to outlive the pass of a loop that made it. */
static void assign_attribute(context *c, const node *target, value v, const scope *s) {
    value owner = jinja_evaluate(c, target->subject, s);
    if (owner.kind != VALUE_NAMESPACE) jinja_fail(c, "only a namespace's attributes can be set");
    int64_t count = owner.dict->count;
    jinja_dict_set(c, owner.dict, value_string(target->name), v);
    bool holds_no_memory = v.kind == VALUE_NONE || is_number(v);
    if (!holds_no_memory || owner.dict->count > count) jinja_pin(c);
}

void jinja_assign(context *c, const node *target, value v, scope *s) {
    if (target->kind == NODE_NAME) {
        jinja_define(c, s, target->name, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        assign_attribute(c, target, v, s);
    } else {
        sequence items = jinja_iterate(c, v);
        int64_t used = 0;
        for (const node *part = target->items; part; part = part->next) {
            jinja_spend(c, 1);
            if (used == items.length) jinja_fail(c, "not enough values to unpack");
            jinja_assign(c, part, sequence_item(items, used++), s);
        }
        if (used < items.length) jinja_fail(c, "too many values to unpack");
    }
}

/* Moves the keyword argument of that name, if it is there, out of `keywords`. */
static value take_keyword(context *c, dict *keywords, text name) {
    for (int64_t i = 0; i < keywords->count; i++) {
        entry found = keywords->entries[i];
        if (!jinja_equal(c, found.key, value_string(name))) continue;
        keywords->count--;
        memmove(&keywords->entries[i], &keywords->entries[i + 1],
                (size_t)(keywords->count - i) * sizeof found);
        return found.value;
    }
    return (value){.kind = VALUE_MISSING};
}

static void bind_arguments(context *c, const node *macro, const call *a, scope *s) {
    dict *keywords = a->keywords ? a->keywords : jinja_dict_new(c);
    int64_t used = 0;
    for (const node *parameter = macro->items; parameter; parameter = parameter->next) {
        value v = used < a->positional.length ? sequence_item(a->positional, used++)
                                              : take_keyword(c, keywords, parameter->name);
        if (v.kind == VALUE_MISSING && parameter->operand)
            v = jinja_evaluate(c, parameter->operand, s);
        jinja_define(c, s, parameter->name, value_or(v, value_undefined(parameter->name, NULL)));
    }
    if (macro->uses & USES_CALLER) {
        text name = text_of("caller");
        jinja_define(c, s, name,
                     value_or(take_keyword(c, keywords, name), value_undefined(name, NULL)));
    }
    sequence extra = sequence_part(a->positional, used, a->positional.length - used);
    if (macro->uses & USES_VARARGS)
        jinja_define(c, s, text_of("varargs"), value_tuple(extra));
    else if (extra.length > 0)
        jinja_fail(c, "too many arguments for the macro '%.*s'", TEXT_ARGUMENTS(macro->name));
    if (macro->uses & USES_KWARGS)
        jinja_define(c, s, text_of("kwargs"), value_dict(keywords));
    else if (keywords->count > 0)
        jinja_fail(c, "the macro '%.*s' does not take the argument '%.*s'",
                   TEXT_ARGUMENTS(macro->name), TEXT_ARGUMENTS(keywords->entries[0].key.string));
}

value jinja_call_macro(context *c, value macro, const call *a) {
    size_t begin = jinja_begin(c), allocations = c->allocation_count;
    scope *s = jinja_scope_new(c, macro.macro.scope);
    bind_arguments(c, macro.macro.definition, a, s);
    jinja_execute(c, macro.macro.definition->body, s);
    jinja_release(c, allocations);
    return value_string(jinja_end(c, begin));
}

static value macro_of(const node *n, const scope *s) {
    return (value){.kind = VALUE_MACRO, .macro = {n, s}};
}

static flow execute_if(context *c, const node *n, scope *s) {
    for (const node *branch = n->items; branch; branch = branch->next)
        if (jinja_is_true(jinja_evaluate(c, branch->condition, s)))
            return jinja_execute(c, branch->body, s);
    return jinja_execute(c, n->otherwise, s);
}

static flow execute_capturing_block(context *c, const node *n, scope *s) {
    size_t begin = jinja_begin(c);
    scope *inner = jinja_scope_new(c, s);
    flow result = jinja_execute(c, n->body, inner);
    value captured = value_string(jinja_end(c, begin));
    if (result != FLOW_NORMAL) return result;
    captured = jinja_apply_filters(c, n->operand, captured, inner);
    if (n->kind == NODE_SET_BLOCK)
        jinja_assign(c, n->subject, captured, s);
    else
        jinja_write_value(c, captured);
    return FLOW_NORMAL;
}

static flow execute_with(context *c, const node *n, const scope *s) {
    scope *inner = jinja_scope_new(c, s);
    for (const node *item = n->items; item; item = item->next)
        jinja_assign(c, item->subject, jinja_evaluate(c, item->operand, s), inner);
    return jinja_execute(c, n->body, inner);
}

static flow execute_one(context *c, const node *n, scope *s) {
    switch (n->kind) {
    case NODE_IF: return execute_if(c, n, s);
    case NODE_FOR: return jinja_run_loop(c, n, jinja_evaluate(c, n->operand, s), s, 0);
    case NODE_SET_BLOCK:
    case NODE_FILTER_BLOCK: return execute_capturing_block(c, n, s);
    case NODE_WITH: return execute_with(c, n, s);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET: jinja_assign(c, n->subject, jinja_evaluate(c, n->operand, s), s); break;
    case NODE_MACRO: jinja_define(c, s, n->name, macro_of(n, s)); break;
    case NODE_CALL_BLOCK: {
        value caller = macro_of(n, s);
        jinja_write_value(c, jinja_evaluate_call(c, n->operand, &caller, s));
        break;
    }
    default: jinja_write_value(c, jinja_evaluate(c, n->operand, s));
    }
    return FLOW_NORMAL;
}

flow jinja_execute(context *c, const node *first, scope *s) {
    int outer_line = c->line;
    jinja_enter(c);
    flow result = FLOW_NORMAL;
    for (const node *n = first; n && result == FLOW_NORMAL; n = n->next) {
        c->line = n->line;
        result = execute_one(c, n, s);
    }
    jinja_leave(c);
    c->line = outer_line;
    return result;
}
