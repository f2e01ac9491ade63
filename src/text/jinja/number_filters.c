/* Filters that make or change numbers. */
#include "base/common.h"
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

#include <math.h>
#include <stdlib.h>

static bool read_float(context *c, value v, double *result) {
    jinja_require_defined(c, v);
    if (v.kind == VALUE_STRING) return jinja_parse_float(c, v.string, result);
    if (is_number(v)) *result = jinja_require_number(c, v);
    return is_number(v);
}

static value to_float(context *c, const call *a) {
    double x;
    if (read_float(c, a->subject, &x)) return value_float(x);
    return value_or(a->parameters[0], value_float(0));
}

static value to_integer(context *c, const call *a) {
    value v = a->subject;
    int64_t n, base = integer_or(c, a->parameters[1], 10);
    double x;
    if (is_integral(v)) return value_integer(v.integer);
    bool is_base = base == 0 || (base >= 2 && base <= 36);
    if (v.kind == VALUE_STRING && is_base && jinja_parse_integer(c, v.string, (int)base, &n))
        return value_integer(n);
    if (read_float(c, v, &x) && isfinite(x)) return value_integer(jinja_float_to_integer(c, x));
    return value_or(a->parameters[0], value_integer(0));
}

static value absolute(context *c, const call *a) {
    if (!is_integral(a->subject)) return value_float(fabs(jinja_require_number(c, a->subject)));
    return a->subject.integer < 0 ? jinja_negate(c, a->subject) : value_integer(a->subject.integer);
}

/* Ties go to the even digit, judged on the exact binary value, which is what printf does. */
static double round_decimal(context *c, double x, int digits) {
    if (digits < 0) return nearbyint(x / pow(10, -digits)) * pow(10, -digits);
    size_t begin = jinja_begin(c);
    jinja_printf(c, ORIGIN_TEMPLATE, "%.*f", digits, x);
    return strtod(jinja_end(c, begin).bytes, NULL);
}

static value round_number(context *c, const call *a) {
    double x = jinja_require_number(c, a->subject);
    int digits = (int)max64(-300, min64(300, integer_or(c, a->parameters[0], 0)));
    text method = jinja_to_text(c, value_or(a->parameters[1], value_string(text_of("common"))));
    double scale = pow(10, digits);
    /* Python's ceil and floor give integers, which have no negative zero. */
    if (text_is(method, "ceil")) return value_float((ceil(x * scale) + 0.0) / scale);
    if (text_is(method, "floor")) return value_float((floor(x * scale) + 0.0) / scale);
    if (!text_is(method, "common")) jinja_fail(c, "'round' takes common, ceil or floor");
    if (!is_integral(a->subject)) return value_float(round_decimal(c, x, digits));
    if (digits >= 0) return value_integer(a->subject.integer);
    return value_integer(jinja_float_to_integer(c, round_decimal(c, x, digits)));
}

static value file_size(context *c, const call *a) {
    double size;
    if (!read_float(c, a->subject, &size)) jinja_fail(c, "'filesizeformat' needs a number");
    bool is_binary = jinja_is_true(a->parameters[0]);
    double base = is_binary ? 1024 : 1000;
    size_t begin = jinja_begin(c);
    if (size < base) {
        jinja_printf(c, ORIGIN_TEMPLATE, "%.0f Byte%s", trunc(size), size == 1 ? "" : "s");
    } else {
        const char *prefix = is_binary ? "KMGTPEZY" : "kMGTPEZY";
        double unit = base * base;
        for (; size >= unit && prefix[1]; prefix++) unit *= base;
        jinja_printf(c, ORIGIN_TEMPLATE, "%.1f %c%s", base * size / unit, *prefix,
                     is_binary ? "iB" : "B");
    }
    return value_string(jinja_end(c, begin));
}

const builtin jinja_number_filters[] = {
    {"int", "default? base?", to_integer, 0},
    {"float", "default?", to_float, 0},
    {"abs", "", absolute, 0},
    {"round", "precision? method?", round_number, 0},
    {"filesizeformat", "binary?", file_size, 0},
    {0},
};
