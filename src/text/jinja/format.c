/* Python's two ways to format a string: the % operator and str.format. */
#include "text/jinja/value.h"

#include <ctype.h>
#include <math.h>

enum { MAX_WIDTH = 100000000, MAX_DECIMALS = 1000 };

typedef struct layout {
    text fill;
    char align;    /* one of <>^=, or 0 for the type's own */
    char sign;     /* '+' or ' ' before a number that is not negative, or 0 */
    char grouping; /* ',' or '_' between thousands, or 0 */
    char type;
    bool alternate;
    int64_t width, precision; /* precision is negative if absent */
} layout;

typedef struct reader {
    text source;
    size_t at;
} reader;

/* Pays for the whole pattern, since flags and zeros may run on without writing anything. */
static reader start_reading(context *c, text pattern) {
    jinja_spend(c, (int64_t)pattern.length);
    return (reader){pattern, 0};
}

static char peek(const reader *r) { return r->at < r->source.length ? r->source.bytes[r->at] : 0; }
static bool is_one_of(char byte, const char *choices) { return byte && strchr(choices, byte); }

static char accept_one_of(reader *r, const char *choices) {
    if (!is_one_of(peek(r), choices)) return 0;
    return r->source.bytes[r->at++];
}

static text read_until(reader *r, const char *stops) {
    size_t start = r->at;
    while (r->at < r->source.length && !is_one_of(peek(r), stops)) r->at++;
    return text_part(r->source, start, r->at);
}

static int64_t read_count(context *c, reader *r) {
    int64_t count = 0;
    for (char digit; (digit = accept_one_of(r, "0123456789"));) {
        count = 10 * count + (digit - '0');
        if (count > MAX_WIDTH) jinja_fail(c, "a number in a format is too large");
    }
    return count;
}

static void write_padded(context *c, const layout *l, text prefix, text body, char own_align) {
    int64_t padding = l->width - (int64_t)prefix.length - jinja_character_count(c, body);
    char align = l->align ? l->align : own_align;
    int64_t before = align == '>' ? padding : align == '^' ? padding / 2 : 0;
    int64_t between = align == '=' ? padding : 0;
    jinja_write_repeated(c, l->fill, before);
    jinja_write(c, prefix);
    jinja_write_repeated(c, l->fill, between);
    jinja_write(c, body);
    jinja_write_repeated(c, l->fill, padding - before - between);
}

static void write_text(context *c, const layout *l, text t, char own_align) {
    if (l->precision >= 0) t = text_part(t, 0, jinja_character_offset(c, t, l->precision));
    write_padded(c, l, text_of(""), t, own_align);
}

static text grouped(context *c, text digits, const layout *l) {
    bool is_decimal = !is_one_of(l->type, "boxX");
    size_t whole = is_decimal ? strspn(digits.bytes, "0123456789") : digits.length;
    size_t begin = jinja_begin(c);
    for (size_t i = 0; i < digits.length; i++) {
        if (i > 0 && i < whole && (whole - i) % (is_decimal ? 3 : 4) == 0)
            jinja_write_character(c, l->grouping, ORIGIN_TEMPLATE);
        jinja_write(c, text_part(digits, i, i + 1));
    }
    return jinja_end(c, begin);
}

static void write_signed(context *c, const layout *l, bool is_negative, text digits) {
    char prefix[4] = {is_negative ? '-' : l->sign};
    if (l->alternate && is_one_of(l->type, "boxX")) {
        prefix[strlen(prefix)] = '0';
        prefix[strlen(prefix)] = l->type;
    }
    write_padded(c, l, text_of(prefix), l->grouping ? grouped(c, digits, l) : digits, '>');
}

static void write_integer(context *c, const layout *l, int64_t n) {
    unsigned base = l->type == 'b' ? 2 : l->type == 'o' ? 8 : is_one_of(l->type, "xX") ? 16 : 10;
    const char *alphabet = l->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    char digits[65] = {0}, *first = digits + 64;
    uint64_t magnitude = n < 0 ? -(uint64_t)n : (uint64_t)n;
    do *--first = alphabet[magnitude % base];
    while (magnitude /= base);
    size_t begin = jinja_begin(c);
    jinja_write_repeated(c, text_of("0"), l->precision - (int64_t)strlen(first));
    jinja_write_string(c, first);
    write_signed(c, l, n < 0, jinja_end(c, begin));
}

static text float_digits(context *c, const layout *l, double x) {
    if (l->precision > MAX_DECIMALS) jinja_fail(c, "a format's precision is too large");
    int precision = l->precision < 0 ? 6 : (int)l->precision;
    if (!l->type && l->precision < 0) return jinja_to_text(c, value_float(x));
    jinja_spend(c, precision + 32);
    size_t begin = jinja_begin(c);
    switch (tolower(l->type)) {
    case 'e':
        jinja_printf(c, ORIGIN_TEMPLATE, l->alternate ? "%#.*e" : "%.*e", precision, x);
        break;
    case 'f':
        jinja_printf(c, ORIGIN_TEMPLATE, l->alternate ? "%#.*f" : "%.*f", precision, x);
        break;
    case '%': jinja_printf(c, ORIGIN_TEMPLATE, "%.*f%%", precision, 100 * x); break;
    default: jinja_printf(c, ORIGIN_TEMPLATE, l->alternate ? "%#.*g" : "%.*g", precision, x);
    }
    text digits = jinja_end(c, begin);
    if (!l->type && !strpbrk(digits.bytes, ".en")) {
        jinja_printf(c, ORIGIN_TEMPLATE, "%s.0", digits.bytes);
        return jinja_end(c, begin);
    }
    return isupper(l->type) ? jinja_change_case(c, digits, CASE_UPPER) : digits;
}

static void write_number(context *c, const layout *l, value v) {
    if (l->type == 'c') {
        int64_t code = jinja_require_integer(c, v);
        size_t begin = jinja_begin(c);
        /* Numbers carry no origin, so one that becomes a letter is taken for the user's. */
        jinja_write_character(c, code < 0 || code > INT32_MAX ? -1 : (int32_t)code, ORIGIN_USER);
        write_text(c, l, jinja_end(c, begin), '>');
    } else if (is_one_of(l->type, "bdiuoxX") || (is_integral(v) && (!l->type || l->type == 'n'))) {
        write_integer(c, l, jinja_require_integer(c, v));
    } else if (!l->type || is_one_of(l->type, "eEfFgGn%")) {
        double x = jinja_require_number(c, v);
        write_signed(c, l, signbit(x) && !isnan(x), float_digits(c, l, fabs(x)));
    } else {
        jinja_fail(c, "unknown format type '%c' for a number", l->type);
    }
}

static text converted(context *c, value v, char conversion) {
    if (conversion == 's') return jinja_to_text(c, v);
    size_t begin = jinja_begin(c);
    jinja_write_repr(c, v);
    return jinja_end(c, begin);
}

/* ---- The % operator ---- */

static value next_argument(context *c, cursor *arguments) {
    if (arguments->position == arguments->items.length)
        jinja_fail(c, "not enough arguments for the format");
    return sequence_item(arguments->items, arguments->position++);
}

static int64_t read_percent_count(context *c, reader *r, cursor *arguments) {
    if (!accept_one_of(r, "*")) return read_count(c, r);
    int64_t count = jinja_require_integer(c, next_argument(c, arguments));
    if (count < -MAX_WIDTH || count > MAX_WIDTH) jinja_fail(c, "a number in a format is too large");
    return count;
}

static layout read_percent_layout(context *c, reader *r, cursor *arguments) {
    layout l = {.fill = text_of(" "), .precision = -1};
    bool zeros = false;
    for (char flag; (flag = accept_one_of(r, "-+ #0"));) {
        if (flag == '-') l.align = '<';
        if (flag == '+' || (flag == ' ' && !l.sign)) l.sign = flag;
        l.alternate |= flag == '#';
        zeros |= flag == '0';
    }
    l.width = read_percent_count(c, r, arguments);
    if (l.width < 0) {
        l.width = -l.width;
        l.align = '<';
    }
    if (accept_one_of(r, ".")) l.precision = read_percent_count(c, r, arguments);
    accept_one_of(r, "hlL");
    l.type = accept_one_of(r, "srcdiuoxXeEfFgG");
    if (!l.type) jinja_fail(c, "unsupported or incomplete %% format");
    if (zeros && !l.align && !is_one_of(l.type, "src")) {
        l.fill = text_of("0");
        l.align = '=';
    }
    return l;
}

static value read_named_argument(context *c, reader *r, value mapping) {
    text key = read_until(r, ")");
    if (!accept_one_of(r, ")") || mapping.kind != VALUE_DICT)
        jinja_fail(c, "%%(name) needs its closing bracket and a mapping");
    const value *found = jinja_dict_find(c, mapping.dict, value_string(key));
    if (!found) jinja_fail(c, "the format's key '%.*s' is missing", TEXT_ARGUMENTS(key));
    return *found;
}

static void write_percent_field(context *c, const layout *l, value v, bool escapes) {
    if (is_one_of(l->type, "sr") || (l->type == 'c' && v.kind == VALUE_STRING)) {
        text t = converted(c, v, l->type == 'r' ? 'r' : 's');
        write_text(c, l, escapes && !v.is_markup ? jinja_escape_html(c, t) : t, '>');
        return;
    }
    if (v.kind == VALUE_FLOAT && is_one_of(l->type, "diu"))
        v = value_integer(jinja_float_to_integer(c, v.real));
    write_number(c, l, v);
}

value jinja_format_percent(context *c, value pattern, value arguments) {
    cursor rest = {arguments.kind == VALUE_TUPLE ? arguments.list : sequence_of(&arguments, 1), 0};
    reader r = start_reading(c, pattern.string);
    size_t begin = jinja_begin(c);
    for (;;) {
        jinja_write(c, read_until(&r, "%"));
        if (!accept_one_of(&r, "%")) break;
        if (accept_one_of(&r, "%")) {
            jinja_write(c, text_part(r.source, r.at - 1, r.at));
            continue;
        }
        value v = {.kind = VALUE_MISSING};
        if (accept_one_of(&r, "(")) v = read_named_argument(c, &r, arguments);
        layout l = read_percent_layout(c, &r, &rest);
        if (v.kind == VALUE_MISSING) v = next_argument(c, &rest);
        write_percent_field(c, &l, v, pattern.is_markup);
    }
    bool may_be_unused = arguments.kind == VALUE_DICT || arguments.kind == VALUE_LIST ||
                         arguments.kind == VALUE_UNDEFINED;
    if (rest.position < rest.items.length && !may_be_unused)
        jinja_fail(c, "too many arguments for the format");
    return value_string_like(pattern, jinja_end(c, begin));
}

/* ---- str.format ---- */

static layout read_brace_layout(context *c, text specification, bool for_number) {
    layout l = {.fill = text_of(" "), .precision = -1};
    reader r = {specification, 0};
    if (specification.length > 0) jinja_next_character(specification, &r.at);
    bool has_fill = is_one_of(peek(&r), "<>^=");
    if (has_fill)
        l.fill = text_part(specification, 0, r.at);
    else
        r.at = 0;
    l.align = accept_one_of(&r, "<>^=");
    l.sign = accept_one_of(&r, "+- ");
    if (l.sign == '-') l.sign = 0;
    l.alternate = accept_one_of(&r, "#");
    if (accept_one_of(&r, "0") && !has_fill) {
        l.fill = text_of("0");
        if (!l.align && for_number) l.align = '=';
    }
    l.width = read_count(c, &r);
    l.grouping = accept_one_of(&r, ",_");
    if (accept_one_of(&r, ".")) l.precision = read_count(c, &r);
    l.type = accept_one_of(&r, for_number ? "bcdeEfFgGnoxX%" : "s");
    if (r.at < specification.length)
        jinja_fail(c, "invalid format specification '%.*s'", TEXT_ARGUMENTS(specification));
    return l;
}

/* An index if it is all digits, and otherwise a name. */
static value read_key(context *c, reader *r, const char *stops) {
    reader key = {read_until(r, stops), 0};
    int64_t index = read_count(c, &key);
    return key.at > 0 && key.at == key.source.length ? value_integer(index)
                                                     : value_string(key.source);
}

static value read_field(context *c, reader *r, cursor *positional, const dict *keywords) {
    value key = read_key(c, r, ".[!:}"), v;
    if (key.kind == VALUE_INTEGER) {
        if (key.integer >= positional->items.length)
            jinja_fail(c, "not enough arguments for the format");
        v = sequence_item(positional->items, key.integer);
    } else if (key.string.length == 0) {
        v = next_argument(c, positional);
    } else {
        const value *found = jinja_dict_find(c, keywords, key);
        if (!found) jinja_fail(c, "the format's key '%.*s' is missing", TEXT_ARGUMENTS(key.string));
        v = *found;
    }
    for (char mark; (mark = accept_one_of(r, ".["));) {
        v = mark == '.' ? jinja_attribute(c, v, read_until(r, ".[!:}"))
                        : jinja_item(c, v, read_key(c, r, "]"));
        accept_one_of(r, "]");
    }
    if (!accept_one_of(r, "!")) return v;
    char conversion = accept_one_of(r, "sr");
    if (!conversion) jinja_fail(c, "a format's conversion must be !s or !r");
    return value_string(converted(c, v, conversion));
}

/* Starts after the opening brace. The specification may hold fields of its own. */
static void write_brace_field(context *c, reader *r, cursor *positional, const dict *keywords) {
    jinja_enter(c);
    value v = read_field(c, r, positional, keywords);
    size_t begin = jinja_begin(c);
    for (bool more = accept_one_of(r, ":"); more;) {
        jinja_write(c, read_until(r, "{}"));
        more = accept_one_of(r, "{");
        if (more) write_brace_field(c, r, positional, keywords);
    }
    if (!accept_one_of(r, "}")) jinja_fail(c, "a format lacks its closing brace");
    text specification = jinja_end(c, begin);
    layout l = read_brace_layout(c, specification, is_number(v));
    if (specification.length == 0)
        jinja_write_value(c, v);
    else if (is_number(v))
        write_number(c, &l, v);
    else
        write_text(c, &l, jinja_require_string(c, v), '<');
    jinja_leave(c);
}

text jinja_format_braces(context *c, text pattern, sequence positional, const dict *keywords) {
    cursor arguments = {positional, 0};
    reader r = start_reading(c, pattern);
    size_t begin = jinja_begin(c);
    for (;;) {
        jinja_write(c, read_until(&r, "{}"));
        char brace = accept_one_of(&r, "{}");
        if (!brace) return jinja_end(c, begin);
        if (accept_one_of(&r, brace == '{' ? "{" : "}"))
            jinja_write(c, text_part(pattern, r.at - 1, r.at));
        else if (brace == '{')
            write_brace_field(c, &r, &arguments, keywords);
        else
            jinja_fail(c, "a format has a single '}'");
    }
}
