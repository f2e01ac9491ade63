#include "text/grammar/schema/number.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"

bool number_is_clipped(const json_object *number, int sign) {
    const char *text = json_number_text((json_object *)number);
    return text && !text[strspn(text, "-0123456789")] && (text[0] == '-') == (sign < 0);
}

long double number_value(const json_object *number) {
    if (number_is_clipped(number, 1)) return (long double)UINT64_MAX;
    if (number_is_clipped(number, -1)) return (long double)INT64_MIN;
    if (!json_object_is_type(number, json_type_int)) return json_object_get_double(number);
    int64_t value = json_object_get_int64(number);
    return value == INT64_MAX ? (long double)json_object_get_uint64(number) : (long double)value;
}

/* ---- Bounds as digits ---- */

typedef struct decimal {
    bool exists, is_exclusive;
    int sign; /* -1, 0 or 1 */
    long double value;
    int whole, fraction; /* digits before the point, at least one; and after, to the last not 0 */
    char digits[400];
} decimal;

/* With the fewest digits that read back as the same double. */
static decimal decimal_of(long double value) {
    decimal d = {.exists = true, .sign = (value > 0) - (value < 0), .value = value};
    char text[sizeof d.digits];
    for (int places = 0;; places++) {
        snprintf(text, sizeof text, "%.*Lf", places, fabsl(value));
        if (value == floorl(value) || strtod(text, NULL) == (double)fabsl(value)) break;
    }
    d.whole = (int)strspn(text, "0123456789");
    for (const char *c = text; *c; c++)
        if (*c >= '0' && *c <= '9') d.digits[d.fraction++] = *c;
    d.fraction -= d.whole;
    return d;
}

span number_spelling(workspace *w, const json_object *number) {
    decimal d = decimal_of(number_value(number));
    workspace_spend(w, 200 * (int64_t)(d.fraction + 1));
    return span_of(workspace_print(w, "%s%.*s%s%s", d.sign < 0 ? "-" : "", d.whole, d.digits,
                                   d.fraction ? "." : "", d.digits + d.whole));
}

/* A reader rounds 0.99999999999999999 to 1, so an exclusive bound moves to the next double. */
static decimal decimal_of_bound(number_bound bound, bool is_integer, double inwards) {
    if (!bound.value) return (decimal){0};
    long double value = number_value(bound.value);
    double moved = nextafter((double)value, inwards);
    if (bound.is_exclusive && !is_integer && value != 0 && isfinite(moved))
        return decimal_of(moved);
    decimal d = decimal_of(value);
    d.is_exclusive = bound.is_exclusive;
    return d;
}

/* ---- The machine ---- */

typedef enum number_phase {
    BEFORE_DIGITS,
    IN_WHOLE,
    AFTER_POINT,
    IN_FRACTION,
    AFTER_E,
    AFTER_EXPONENT_SIGN,
    IN_EXPONENT,
} number_phase;

typedef struct number_state {
    uint32_t remainder; /* of the digits, by the divisor; later, the exponent */
    uint16_t digits;    /* read in this phase, counted as far as it matters */
    int8_t orders[2];   /* the digits read against those of each bound: -1, 0 or 1 */
    uint8_t phase;
    bool is_negative, is_nonzero;
    bool is_scaled_down; /* the exponent's sign */
    uint32_t may_scale;  /* the whole part is one digit, and not 0 */
} number_state;

typedef struct number_machine {
    decimal bounds[2]; /* low, high */
    bool is_integer;
    uint32_t divisor; /* multipleOf is divisor / 10^scale; 0 for none */
    int scale;
    int most_whole; /* digits before the point */
    int whole_matters, fraction_matters;
} number_machine;

static int8_t order_of(int a, int b) { return (int8_t)((a > b) - (a < b)); }

static void end_whole_part(const number_machine *m, number_state *s) {
    for (int i = 0; i < 2; i++)
        if (m->bounds[i].exists && s->digits != m->bounds[i].whole)
            s->orders[i] = order_of(s->digits, m->bounds[i].whole);
    s->digits = 0;
}

static bool take_digit(const number_machine *m, number_state *s, int digit) {
    bool in_whole = s->phase <= IN_WHOLE;
    if (s->phase == IN_WHOLE && (!s->is_nonzero || s->digits >= m->most_whole)) return false;
    for (int i = 0; i < 2; i++) {
        const decimal *bound = &m->bounds[i];
        int at = in_whole ? s->digits : bound->whole + s->digits;
        if (!bound->exists) continue;
        if (in_whole && at >= bound->whole)
            s->orders[i] = 1;
        else if (s->orders[i] == 0)
            s->orders[i] =
                order_of(digit, at < bound->whole + bound->fraction ? bound->digits[at] - '0' : 0);
    }
    if (m->divisor && (in_whole || s->digits < m->scale))
        s->remainder = (uint32_t)(((uint64_t)s->remainder * 10 + (uint64_t)digit) % m->divisor);
    else if (m->divisor && digit != 0)
        return false;
    if (in_whole)
        s->may_scale = s->phase == BEFORE_DIGITS && digit != 0 && !m->is_integer && !m->divisor;
    s->is_nonzero |= digit != 0;
    if (s->digits < (in_whole ? m->whole_matters : m->fraction_matters)) s->digits++;
    s->phase = in_whole ? IN_WHOLE : IN_FRACTION;
    return true;
}

static bool step(void *context, void *state, int32_t c) {
    const number_machine *m = context;
    number_state *s = state;
    bool is_digit = c >= '0' && c <= '9';
    if (is_digit && s->phase < AFTER_E) return take_digit(m, s, c - '0');
    if (is_digit && s->digits < 2) {
        s->remainder = s->remainder * 10 + (uint32_t)(c - '0');
        s->digits++;
        s->phase = IN_EXPONENT;
    } else if (c == '-' && s->phase == BEFORE_DIGITS && !s->is_negative) {
        s->is_negative = true;
    } else if (c == '.' && s->phase == IN_WHOLE && !m->is_integer) {
        end_whole_part(m, s);
        s->phase = AFTER_POINT;
    } else if ((c == 'e' || c == 'E') && s->may_scale && s->phase != AFTER_POINT) {
        *s = (number_state){.phase = AFTER_E, .is_negative = s->is_negative};
    } else if ((c == '-' || c == '+') && s->phase == AFTER_E) {
        s->is_scaled_down = c == '-';
        s->phase = AFTER_EXPONENT_SIGN;
    } else {
        return false;
    }
    return true;
}

/* `side` is 0 for the low bound and 1 for the high; `order` is the number's against it. */
static bool is_inside(const decimal *bound, int side, int order) {
    return !bound->exists || (order == 0 ? !bound->is_exclusive : (order < 0) == side);
}

/* An exponent is allowed where any digits before it would be in bounds. */
static bool decade_is_inside(const number_machine *m, const number_state *s) {
    int exponent = s->is_scaled_down ? -(int)s->remainder : (int)s->remainder;
    for (int i = 0; i < 4; i++) {
        double edge = (s->is_negative ? -1 : 1) * pow(10, exponent + (i >= 2));
        const decimal *bound = &m->bounds[i % 2];
        if (!is_inside(bound, i % 2, (edge > bound->value) - (edge < bound->value))) return false;
    }
    return true;
}

static bool accepts(void *context, const void *state) {
    const number_machine *m = context;
    number_state s = *(const number_state *)state;
    if (s.phase == IN_EXPONENT) return decade_is_inside(m, &s);
    if (s.phase != IN_WHOLE && s.phase != IN_FRACTION) return false;
    /* With -0, a minus sign would be allowed where it can lead to nothing else. */
    if (s.is_negative && !s.is_nonzero) return false;
    if (s.phase == IN_WHOLE) end_whole_part(m, &s);
    int sign = s.is_negative ? -1 : s.is_nonzero;
    for (int i = 0; i < 2; i++) {
        const decimal *bound = &m->bounds[i];
        int size_order = s.orders[i] == 0 && s.digits < bound->fraction ? -1 : s.orders[i];
        int order = sign == bound->sign ? sign * size_order : order_of(sign, bound->sign);
        if (!is_inside(bound, i, order)) return false;
    }
    uint64_t remainder = s.remainder;
    for (int i = s.digits; m->divisor && i < m->scale; i++) remainder = remainder * 10 % m->divisor;
    return remainder == 0;
}

const automaton *number_compile(workspace *w, const number_limits *limits) {
    number_machine m = {
        .bounds = {decimal_of_bound(limits->low, limits->is_integer, INFINITY),
                   decimal_of_bound(limits->high, limits->is_integer, -INFINITY)},
        .is_integer = limits->is_integer,
        .most_whole = INT_MAX,
    };
    m.whole_matters = (int)max64(m.bounds[0].whole, m.bounds[1].whole) + 1;
    if (limits->multiple_of) {
        decimal unit = decimal_of(number_value(limits->multiple_of));
        unsigned long long divisor = strtoull(unit.digits, NULL, 10);
        if (divisor > UINT32_MAX) workspace_fail(w, "it has too many digits");
        m.divisor = (uint32_t)divisor;
        m.scale = unit.fraction;
        /* A reader makes a double of what has a point, and rounding would spoil a multiple. */
        m.is_integer |= m.scale == 0;
        if (!m.is_integer) {
            m.most_whole = DBL_DIG - m.scale;
            m.whole_matters = (int)max64(m.whole_matters, m.most_whole);
        }
    }
    m.fraction_matters = (int)max64(m.scale, max64(m.bounds[0].fraction, m.bounds[1].fraction));
    workspace_spend(w, 1000 * (int64_t)m.fraction_matters); /* decimal_of's printing */
    span characters = {"0123456789+-.eE", 15};
    number_state start = {0};
    return automaton_explore(w,
                             &(machine){alphabet_of_words(w, &characters, 1), &start, sizeof start,
                                        &m, step, accepts, .has_no_literals = true});
}
