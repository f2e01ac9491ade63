/* The `for` statement and its `loop` variable. */
#include "base/common.h"
#include "text/jinja/interpreter.h"

/* A loop's condition is tested as late as possible, since the body may change what it reads. */
typedef struct loop {
    const node *statement;
    const scope *outer;
    sequence candidates;
    int64_t tested;    /* candidates whose fate is known */
    int64_t *accepted; /* [accepted_count] indexes of candidates; NULL if there is no condition */
    int64_t accepted_count;
    int64_t index, depth;
    value last_seen; /* by loop.changed */
} loop;

static bool has_item(context *c, loop *l, int64_t index) {
    while (index >= l->accepted_count && l->tested < l->candidates.length) {
        size_t allocations = c->allocation_count;
        int64_t candidate = l->tested++;
        scope *s = jinja_scope_new(c, l->outer);
        jinja_assign(c, l->statement->subject, sequence_item(l->candidates, candidate), s);
        if (jinja_is_true(jinja_evaluate(c, l->statement->condition, s)))
            l->accepted[l->accepted_count++] = candidate;
        jinja_release(c, allocations);
    }
    return index >= 0 && index < l->accepted_count;
}

static value item_at(const loop *l, int64_t index) {
    return sequence_item(l->candidates, l->accepted ? l->accepted[index] : index);
}

static int64_t item_count(context *c, loop *l) {
    has_item(c, l, INT64_MAX);
    return l->accepted_count;
}

static loop *loop_new(context *c, const node *n, sequence items, const scope *s, int64_t depth) {
    loop *l = jinja_allocate(c, 1, sizeof *l);
    *l = (loop){.statement = n, .outer = s, .candidates = items, .depth = depth};
    if (n->condition)
        l->accepted = jinja_allocate(c, (size_t)items.length, sizeof *l->accepted);
    else
        l->tested = l->accepted_count = items.length;
    return l;
}

flow jinja_run_loop(context *c, const node *n, value iterable, const scope *s, int64_t depth) {
    loop *l = loop_new(c, n, jinja_iterate(c, iterable), s, depth);
    scope *shared = jinja_scope_new(c, s);
    jinja_define(c, shared, text_of("loop"), (value){.kind = VALUE_LOOP, .loop = l});
    /* As in Jinja, `else` runs unless some pass reached the end of the body. */
    bool finished_a_pass = false;
    flow result = FLOW_NORMAL;
    for (int64_t i = 0; result != FLOW_BREAK && has_item(c, l, i); i++) {
        size_t allocations = c->allocation_count;
        l->index = i;
        scope *pass = jinja_scope_new(c, shared);
        jinja_assign(c, n->subject, item_at(l, i), pass);
        result = jinja_execute(c, n->body, pass);
        finished_a_pass |= result == FLOW_NORMAL;
        jinja_release(c, allocations);
    }
    return finished_a_pass ? FLOW_NORMAL : jinja_execute(c, n->otherwise, jinja_scope_new(c, s));
}

value jinja_loop_attribute(context *c, loop *l, text name) {
    if (text_is(name, "index0")) return value_integer(l->index);
    if (text_is(name, "index")) return value_integer(l->index + 1);
    if (text_is(name, "first")) return value_boolean(l->index == 0);
    if (text_is(name, "last")) return value_boolean(!has_item(c, l, l->index + 1));
    if (text_is(name, "length")) return value_integer(item_count(c, l));
    if (text_is(name, "revindex")) return value_integer(item_count(c, l) - l->index);
    if (text_is(name, "revindex0")) return value_integer(item_count(c, l) - l->index - 1);
    if (text_is(name, "depth0")) return value_integer(l->depth);
    if (text_is(name, "depth")) return value_integer(l->depth + 1);
    int offset = text_is(name, "nextitem") - text_is(name, "previtem");
    if (offset && has_item(c, l, l->index + offset)) return item_at(l, l->index + offset);
    return (value){.kind = VALUE_MISSING};
}

value jinja_call_loop(context *c, const loop *l, const call *a) {
    if (!l->statement->is_recursive || a->positional.length != 1)
        jinja_fail(c, "loop() takes one argument, in a loop marked 'recursive'");
    size_t begin = jinja_begin(c);
    jinja_run_loop(c, l->statement, sequence_item(a->positional, 0), l->outer, l->depth + 1);
    return value_string(jinja_end(c, begin));
}

static value cycle(context *c, const call *a) {
    if (a->positional.length == 0) jinja_fail(c, "loop.cycle() needs at least one item");
    return sequence_item(a->positional, a->subject.loop->index % a->positional.length);
}

static value changed(context *c, const call *a) {
    loop *l = a->subject.loop;
    if (jinja_equal(c, l->last_seen, value_tuple(a->positional))) return value_boolean(false);
    l->last_seen = value_tuple(a->positional);
    jinja_pin(c);
    return value_boolean(true);
}

const builtin jinja_loop_methods[] = {
    {"cycle", NULL, cycle, 0},
    {"changed", NULL, changed, 0},
    {0},
};
