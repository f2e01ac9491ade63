/* The tests that follow `is`. */
#include "text/jinja/builtins.h"

#define KIND(name) (1 << VALUE_##name)
enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT),
    /* Jinja asks only for a length and items, which a mapping and an undefined value have too. */
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static value is_of_kind(context *c, const call *a) {
    (void)c;
    bool is_large_integer =
        a->subject.kind == VALUE_FLOAT && a->subject.digits && !strpbrk(a->subject.digits, ".eE");
    return value_boolean(a->variant & (is_large_integer ? KIND(INTEGER) : 1 << a->subject.kind));
}

static value is_constant(context *c, const call *a) {
    (void)c;
    return value_boolean(a->subject.kind == VALUE_BOOLEAN && a->subject.integer == a->variant);
}

static value is_escaped(context *c, const call *a) {
    (void)c;
    return value_boolean(a->subject.is_markup);
}

static value has_remainder(context *c, const call *a) {
    value divisor = value_or(a->parameters[0], value_integer(2));
    value remainder = jinja_operate(c, OP_MODULO, a->subject, divisor);
    return value_boolean(jinja_equal(c, remainder, value_integer(a->variant)));
}

static value has_case(context *c, const call *a) {
    return value_boolean(jinja_has_case(c, jinja_to_text(c, a->subject), (letter_case)a->variant));
}

static value compares(context *c, const call *a) {
    return jinja_operate(c, (operation)a->variant, a->subject, a->parameters[0]);
}

static value is_same(context *c, const call *a) {
    value left = a->subject, right = a->parameters[0];
    if (left.kind != right.kind || left.kind == VALUE_UNDEFINED) return value_boolean(false);
    if (left.kind == VALUE_DICT) return value_boolean(left.dict == right.dict);
    bool is_apart = left.kind == VALUE_LIST && left.list.items != right.list.items;
    return value_boolean(!is_apart && jinja_equal(c, left, right));
}

static value names_builtin(context *c, const call *a) {
    text name = jinja_to_text(c, a->subject);
    return value_boolean(a->variant ? jinja_find_filter(name)
                                    : jinja_find_builtin(jinja_tests, name));
}

const builtin jinja_tests[] = {
    {"defined", "", is_of_kind, ~KIND(UNDEFINED)},
    {"undefined", "", is_of_kind, KIND(UNDEFINED)},
    {"none", "", is_of_kind, KIND(NONE)},
    {"boolean", "", is_of_kind, KIND(BOOLEAN)},
    {"integer", "", is_of_kind, KIND(INTEGER)},
    {"float", "", is_of_kind, KIND(FLOAT)},
    {"number", "", is_of_kind, NUMBERS},
    {"string", "", is_of_kind, KIND(STRING)},
    {"mapping", "", is_of_kind, KIND(DICT)},
    {"sequence", "", is_of_kind, SEQUENCES},
    {"iterable", "", is_of_kind, ITERABLES},
    {"callable", "", is_of_kind, CALLABLES},
    {"true", "", is_constant, true},
    {"false", "", is_constant, false},
    {"escaped", "", is_escaped, 0},
    {"odd", "", has_remainder, 1},
    {"even", "", has_remainder, 0},
    {"divisibleby", "num", has_remainder, 0},
    {"lower", "", has_case, CASE_LOWER},
    {"upper", "", has_case, CASE_UPPER},
    {"sameas", "other", is_same, 0},
    {"filter", "", names_builtin, true},
    {"test", "", names_builtin, false},
    {"in", "seq", compares, OP_IN},
    {"==", "other", compares, OP_EQUAL},
    {"eq", "other", compares, OP_EQUAL},
    {"equalto", "other", compares, OP_EQUAL},
    {"!=", "other", compares, OP_NOT_EQUAL},
    {"ne", "other", compares, OP_NOT_EQUAL},
    {"<", "other", compares, OP_LESS},
    {"lt", "other", compares, OP_LESS},
    {"lessthan", "other", compares, OP_LESS},
    {"<=", "other", compares, OP_LESS_EQUAL},
    {"le", "other", compares, OP_LESS_EQUAL},
    {">", "other", compares, OP_GREATER},
    {"gt", "other", compares, OP_GREATER},
    {"greaterthan", "other", compares, OP_GREATER},
    {">=", "other", compares, OP_GREATER_EQUAL},
    {"ge", "other", compares, OP_GREATER_EQUAL},
    {0},
};
