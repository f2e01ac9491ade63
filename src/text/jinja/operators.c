/* Arithmetic, comparison and membership. */
#include "text/jinja/value.h"

#include <math.h>
#include <stdlib.h>

static _Noreturn void fail_overflow(context *c) {
    jinja_fail(c, "an integer does not fit in 64 bits");
}

int64_t jinja_float_to_integer(context *c, double x) {
    if (!(x >= -0x1p63 && x < 0x1p63)) fail_overflow(c);
    return (int64_t)x;
}

static int64_t integer_power(context *c, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent > 0; exponent /= 2) {
        if ((exponent & 1) && __builtin_mul_overflow(result, base, &result)) fail_overflow(c);
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) fail_overflow(c);
    }
    return result;
}

/* Python rounds a quotient down, so a remainder has the divisor's sign. */
static int64_t integer_arithmetic(context *c, operation op, int64_t a, int64_t b) {
    int64_t result;
    bool overflowed;
    switch (op) {
    case OP_ADD: overflowed = __builtin_add_overflow(a, b, &result); break;
    case OP_SUBTRACT: overflowed = __builtin_sub_overflow(a, b, &result); break;
    case OP_MULTIPLY: overflowed = __builtin_mul_overflow(a, b, &result); break;
    case OP_POWER: return integer_power(c, a, b);
    default:
        if (b == 0) jinja_fail(c, "division by zero");
        if (b == -1) return op == OP_MODULO ? 0 : integer_arithmetic(c, OP_SUBTRACT, 0, a);
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        return op == OP_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflowed) fail_overflow(c);
    return result;
}

static double float_arithmetic(context *c, operation op, double a, double b) {
    if (op == OP_ADD) return a + b;
    if (op == OP_SUBTRACT) return a - b;
    if (op == OP_MULTIPLY) return a * b;
    if (op == OP_POWER ? a == 0 && b < 0 : b == 0) jinja_fail(c, "division by zero");
    if (op == OP_POWER) return pow(a, b);
    if (op == OP_DIVIDE) return a / b;
    int a_exponent = 0, b_exponent = 0;
    if (isfinite(a) && isfinite(b)) frexp(a, &a_exponent), frexp(b, &b_exponent);
    jinja_spend(c, abs(a_exponent - b_exponent) / 4); /* fmod divides a bit at a time */
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return copysign(op == OP_MODULO ? remainder : round((a - remainder) / b),
                    op == OP_MODULO ? b : a / b);
}

static run run_of(sequence s) {
    return (run){s.room ? s.items + s.first : NULL, (size_t)s.length * sizeof(value), s.room};
}

static void copy_items(context *c, value *to, sequence from) {
    if (to == run_of(from).start) return;
    jinja_spend(c, from.length);
    for (int64_t i = 0; i < from.length; i++) to[i] = sequence_item(from, i);
}

static sequence concatenate_items(context *c, sequence left, sequence right) {
    room *r;
    value *items = (value *)jinja_place(c, run_of(left), run_of(right), 1, &r);
    copy_items(c, items, left);
    copy_items(c, items + left.length, right);
    return (sequence){.items = items, .step = 1, .length = left.length + right.length, .room = r};
}

static bool is_repeatable(value v) {
    return v.kind == VALUE_STRING || v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

static value add_sequences(context *c, value left, value right) {
    if (left.kind != VALUE_STRING) {
        left.list = concatenate_items(c, left.list, right.list);
        return left;
    }
    if (left.is_markup || right.is_markup) {
        left = jinja_to_markup(c, left);
        right = jinja_to_markup(c, right);
    }
    return value_string_like(left, jinja_concatenate(c, left.string, right.string));
}

static value repeat(context *c, value v, int64_t count) {
    if (v.kind == VALUE_STRING) {
        size_t begin = jinja_begin(c);
        jinja_write_repeated(c, v.string, count);
        return value_string_like(v, jinja_end(c, begin));
    }
    if (count < 0 || v.list.length == 0) count = 0;
    value *items = jinja_allocate(c, (size_t)count, (size_t)v.list.length * sizeof *items);
    for (int64_t i = 0; i < count; i++) copy_items(c, items + i * v.list.length, v.list);
    v.list = sequence_of(items, count * v.list.length);
    return v;
}

static value arithmetic(context *c, operation op, value left, value right) {
    if (is_integral(left) && is_integral(right) && op != OP_DIVIDE &&
        !(op == OP_POWER && right.integer < 0))
        return value_integer(integer_arithmetic(c, op, left.integer, right.integer));
    if (is_number(left) && is_number(right))
        return value_float(
            float_arithmetic(c, op, jinja_require_number(c, left), jinja_require_number(c, right)));
    if (op == OP_ADD && left.kind == right.kind && is_repeatable(left))
        return add_sequences(c, left, right);
    if (op == OP_MULTIPLY && is_repeatable(left) && is_integral(right))
        return repeat(c, left, right.integer);
    if (op == OP_MULTIPLY && is_repeatable(right) && is_integral(left))
        return repeat(c, right, left.integer);
    if (op == OP_MODULO && left.kind == VALUE_STRING) return jinja_format_percent(c, left, right);
    jinja_require_defined(c, left);
    jinja_require_defined(c, right);
    static const char *const SYMBOLS[] = {"+", "-", "*", "/", "//", "%", "**"};
    jinja_fail(c, "cannot compute %s %s %s", jinja_type_name(left), SYMBOLS[op],
               jinja_type_name(right));
}

static bool contains(context *c, value container, value wanted) {
    if (container.kind == VALUE_STRING)
        return jinja_find(c, container.string, jinja_require_string(c, wanted), 0) != NOT_FOUND;
    if (container.kind == VALUE_DICT) return jinja_dict_find(c, container.dict, wanted) != NULL;
    sequence items = jinja_iterate(c, container);
    for (int64_t i = 0; i < items.length; i++) {
        if (!jinja_equal(c, sequence_item(items, i), wanted)) continue;
        if (container.kind == VALUE_GENERATOR) container.cursor->position -= items.length - i - 1;
        return true;
    }
    return false;
}

static bool compare(context *c, operation op, value left, value right) {
    switch (op) {
    case OP_EQUAL: return jinja_equal(c, left, right);
    case OP_NOT_EQUAL: return !jinja_equal(c, left, right);
    case OP_LESS: return jinja_less(c, left, right);
    case OP_LESS_EQUAL: return jinja_less(c, left, right) || jinja_equal(c, left, right);
    case OP_GREATER: return jinja_less(c, right, left);
    case OP_GREATER_EQUAL: return jinja_less(c, right, left) || jinja_equal(c, left, right);
    case OP_IN: return contains(c, right, left);
    default: return !contains(c, right, left);
    }
}

value jinja_operate(context *c, operation op, value left, value right) {
    if (op < OP_CONCATENATE) return arithmetic(c, op, left, right);
    if (op > OP_CONCATENATE) return value_boolean(compare(c, op, left, right));
    return value_string(jinja_concatenate(c, jinja_to_text(c, left), jinja_to_text(c, right)));
}

value jinja_negate(context *c, value v) {
    if (is_integral(v)) return value_integer(integer_arithmetic(c, OP_SUBTRACT, 0, v.integer));
    return value_float(-jinja_require_number(c, v));
}
