/* Values as Go's fmt package prints them. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "text/gotemplate/value.h"
#include "text/jinja/value.h"

enum { MAX_WIDTH = 1000000 }; /* as in Go */

/* One % directive. */
typedef struct directive {
    char verb;
    bool pads_right, pads_zeros, shows_plus;
    int width, precision; /* -1 if not given */
} directive;

static const directive PLAIN = {.verb = 'v', .width = -1, .precision = -1};

static void write_with(context *c, const directive *d, go_value v);

text go_shortest_float(context *c, double x, int low, int high) {
    char scientific[SCIENTIFIC_BYTES];
    int decimals = jinja_shortest_scientific(c, x, scientific);
    char *mark = strchr(scientific, 'e');
    int exponent = mark ? (int)strtol(mark + 1, NULL, 10) : high + 1;
    size_t begin = jinja_begin(c);
    if (!mark || exponent < low || exponent > high) {
        go_write_mark(c, scientific);
    } else if (decimals >= exponent) {
        jinja_printf(c, ORIGIN_USER, "%.*f", decimals - exponent, x);
    } else { /* the same digits and then zeros, where %f would go on to the exact value */
        for (const char *at = scientific; at < mark; at++)
            if (*at != '.') jinja_write_character(c, *at, ORIGIN_USER);
        jinja_printf(c, ORIGIN_USER, "%0*d", exponent - decimals, 0);
    }
    return jinja_end(c, begin);
}

static void write_padded(context *c, const directive *d, text t, bool is_number) {
    int64_t spare = d->width > 0 ? d->width - jinja_character_count(c, t) : 0;
    bool pads_zeros = d->pads_zeros && !d->pads_right;
    size_t sign = is_number && pads_zeros && t.length && strchr("+-", t.bytes[0]);
    jinja_write(c, text_part(t, 0, sign));
    if (!d->pads_right) jinja_write_repeated(c, text_of(pads_zeros ? "0" : " "), spare);
    jinja_write(c, text_part(t, sign, t.length));
    if (d->pads_right) jinja_write_repeated(c, text_of(" "), spare);
}

/* strconv.Quote. */
static void write_quoted(context *c, text t) {
    static const char LETTERS[128] = {
        ['\a'] = 'a', ['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
        ['\t'] = 't', ['\v'] = 'v', ['"'] = '"',  ['\\'] = '\\'};
    go_write_mark(c, "\"");
    for (size_t at = 0; at < t.length;) {
        size_t start = at;
        int32_t character = go_next_character(t, &at);
        uint8_t origin = text_origin(t, start);
        if (character >= 0 && character < 128 && LETTERS[character])
            jinja_printf(c, origin, "\\%c", LETTERS[character]);
        else if (character < ' ' || character == 0x7F)
            jinja_printf(c, origin, "\\x%02x", (uint8_t)t.bytes[start]);
        else if (jinja_is_printable(character))
            jinja_write(c, text_part(t, start, at));
        else
            jinja_printf(c, origin, character < 0x10000 ? "\\u%04x" : "\\U%08x", character);
    }
    go_write_mark(c, "\"");
}

/* Each of these three is false, and writes nothing, if the verb does not suit the value. */

static bool write_text(context *c, const directive *d, text t) {
    if (d->precision >= 0) t = text_part(t, 0, jinja_character_offset(c, t, d->precision));
    if (d->verb == 'v' || d->verb == 's')
        jinja_write(c, t);
    else if (d->verb == 'q')
        write_quoted(c, t);
    else if (d->verb == 'x')
        for (size_t i = 0; i < t.length; i++)
            jinja_printf(c, text_origin(t, i), "%02x", (uint8_t)t.bytes[i]);
    return strchr("vsqx", d->verb);
}

static bool write_integer(context *c, const directive *d, int64_t n) {
    if (d->verb == 'c') {
        bool is_character = n >= 0 && n <= 0x10FFFF && (n < 0xD800 || n > 0xDFFF);
        jinja_write_character(c, is_character ? (int32_t)n : 0xFFFD, ORIGIN_USER);
        return true;
    }
    if (d->verb == 'q') jinja_fail(c, "printf's %%q is not supported for an int");
    if (!strchr("vdx", d->verb)) return false;
    /* As in Jinja, a template may number its control tokens. */
    jinja_printf(c, ORIGIN_TEMPLATE, d->verb == 'x' ? "%s%.*" PRIx64 : "%s%.*" PRIu64,
                 n < 0           ? "-"
                 : d->shows_plus ? "+"
                                 : "",
                 d->precision, n < 0 ? -(uint64_t)n : (uint64_t)n);
    return true;
}

static bool write_float(context *c, const directive *d, go_value v) {
    if (d->verb == 'x') jinja_fail(c, "printf's %%x is not supported for a float64");
    if (!strchr("vgfe", d->verb)) return false;
    if (d->shows_plus && !signbit(v.real)) go_write_mark(c, "+");
    if (d->verb == 'f' || d->verb == 'e')
        jinja_printf(c, ORIGIN_USER, d->verb == 'f' ? "%.*f" : "%.*e", d->precision, v.real);
    else if (d->precision >= 0)
        jinja_printf(c, ORIGIN_USER, "%.*g", d->precision, v.real);
    else if (v.digits)
        go_write_mark(c, v.digits);
    else
        jinja_write(c, go_shortest_float(c, v.real, -4, 5));
    return true;
}

static void write_typed(context *c, go_value v) {
    if (!go_is_absent(v)) jinja_printf(c, ORIGIN_USER, "%s=", go_type_name(v));
    go_write_value(c, v);
}

static void write_scalar(context *c, const directive *d, go_value v) {
    size_t begin = jinja_begin(c);
    bool suits = d->verb == 'v' || (v.kind == GO_BOOL && d->verb == 't');
    if (v.kind == GO_STRING)
        suits = write_text(c, d, v.string);
    else if (v.kind == GO_INT)
        suits = write_integer(c, d, v.integer);
    else if (v.kind == GO_FLOAT)
        suits = write_float(c, d, v);
    else if (suits)
        go_write_mark(c, go_is_absent(v) ? "<nil>" : v.integer ? "true" : "false");
    if (!suits) {
        jinja_printf(c, ORIGIN_USER, "%%!%c(", d->verb);
        write_typed(c, v);
        go_write_mark(c, ")");
    } else if (d->width > 0) {
        write_padded(c, d, jinja_end(c, begin), v.kind != GO_STRING);
    }
}

/* The directive applies to each item. */
static void write_collection(context *c, const directive *d, go_value v) {
    go_write_mark(c, v.kind == GO_SLICE ? "[" : v.kind == GO_MAP ? "map[" : "{");
    for (size_t i = 0; i < v.count; i++) {
        if (i > 0) go_write_mark(c, " ");
        if (v.kind == GO_MAP) {
            write_with(c, d, go_string(v.members[i].name));
            go_write_mark(c, ":");
        }
        go_value item = v.kind == GO_SLICE ? v.items[i] : v.members[i].value;
        write_with(c, go_is_absent(item) ? &PLAIN : d, item);
    }
    go_write_mark(c, v.kind == GO_STRUCT ? "}" : "]");
}

/* What the type's String method gives. */
static text own_text(context *c, go_value v) {
    size_t begin = jinja_begin(c);
    v.is_nil &= v.kind == GO_SLICE;
    if (v.type == GO_PRINTS_JSON)
        go_write_json(c, v);
    else if (v.count == 1)
        go_write_value(c, v.items[0]);
    else if (v.count > 1)
        write_collection(c, &PLAIN, v);
    return jinja_end(c, begin);
}

static void write_with(context *c, const directive *d, go_value v) {
    jinja_enter(c);
    if ((v.type == GO_PRINTS_JSON || v.type == GO_TYPE_NAMES) && strchr("vsqx", d->verb))
        write_scalar(c, d, go_string(own_text(c, v)));
    else if (v.kind >= GO_SLICE)
        write_collection(c, d, v);
    else
        write_scalar(c, d, v);
    jinja_leave(c);
}

void go_write_value(context *c, go_value v) { write_with(c, &PLAIN, v); }

void go_write_values(context *c, const go_value *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && values[i].kind != GO_STRING && values[i - 1].kind != GO_STRING)
            jinja_write_string(c, " ");
        go_write_value(c, values[i]);
    }
}

/* ---- printf ---- */

typedef struct formatter {
    context *c;
    text pattern;
    size_t at;
    const go_value *values, *end; /* those not yet used */
} formatter;

static bool take(formatter *f, char wanted) {
    bool found = f->at < f->pattern.length && f->pattern.bytes[f->at] == wanted;
    f->at += found;
    return found;
}

/* Digits, or * for the next value. */
static int read_count(formatter *f, int otherwise) {
    size_t start = f->at;
    int64_t count = 0;
    if (take(f, '*')) {
        if (f->values == f->end || f->values->kind != GO_INT)
            jinja_fail(f->c, "printf's * needs an int");
        count = f->values++->integer;
    } else {
        for (; f->at < f->pattern.length && count <= MAX_WIDTH; f->at++) {
            char digit = f->pattern.bytes[f->at];
            if (digit < '0' || digit > '9') break;
            count = 10 * count + digit - '0';
        }
    }
    if (count > MAX_WIDTH || count < -MAX_WIDTH)
        jinja_fail(f->c, "printf's widths go up to %d", MAX_WIDTH);
    return f->at > start ? (int)count : otherwise;
}

static directive read_directive(formatter *f) {
    directive d = PLAIN;
    for (size_t before = SIZE_MAX; before != f->at;) {
        before = f->at;
        d.pads_right |= take(f, '-');
        d.pads_zeros |= take(f, '0');
        d.shows_plus |= take(f, '+');
    }
    d.width = read_count(f, 0);
    d.pads_right |= d.width < 0;
    d.width = abs(d.width);
    if (take(f, '.')) d.precision = read_count(f, 0);
    if (f->at == f->pattern.length) jinja_fail(f->c, "printf's format ends inside a directive");
    d.verb = f->pattern.bytes[f->at++];
    if (!d.verb || !strchr("%vsqxdctfeg", d.verb) || (d.verb == 'v' && d.shows_plus))
        jinja_fail(f->c, "printf supports only %%v, %%s, %%q, %%x, %%d, %%c, %%t, %%f, %%e and "
                         "%%g, with the flags -, + and 0");
    return d;
}

void go_write_formatted(context *c, text pattern, const go_value *values, size_t count) {
    formatter f = {c, pattern, 0, values, values + count};
    while (f.at < pattern.length) {
        const char *percent = memchr(pattern.bytes + f.at, '%', pattern.length - f.at);
        size_t end = percent ? (size_t)(percent - pattern.bytes) : pattern.length;
        jinja_write(c, text_part(pattern, f.at, end));
        if (!percent) break;
        f.at = end + 1;
        directive d = read_directive(&f);
        jinja_spend_bytes(c, 4 * (f.at - end));
        if (d.verb == '%')
            jinja_write(c, text_part(pattern, end, end + 1));
        else if (f.values == f.end)
            jinja_printf(c, ORIGIN_USER, "%%!%c(MISSING)", d.verb);
        else
            write_with(c, &d, *f.values++);
    }
    for (const go_value *extra = f.values; extra < f.end; extra++) {
        go_write_mark(c, extra == f.values ? "%!(EXTRA " : ", ");
        write_typed(c, *extra);
    }
    if (f.values < f.end) go_write_mark(c, ")");
}
