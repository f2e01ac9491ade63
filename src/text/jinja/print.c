/* Values as text: Python's str, repr and json.dumps.
 *
 * The brackets and quotes around data count as the user's, since the user chose the data's shape.
 */
#include "text/jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void write_mark(context *c, const char *mark) {
    jinja_write_as(c, text_of(mark), ORIGIN_USER);
}

int jinja_shortest_scientific(context *c, double x, char scientific[SCIENTIFIC_BYTES]) {
    for (int decimals = 0;; decimals++) {
        jinja_spend(c, 32);
        snprintf(scientific, SCIENTIFIC_BYTES, "%.*e", decimals, x);
        if (decimals == 16 || strtod(scientific, NULL) == x) return decimals;
    }
}

static void write_float(context *c, double x) {
    char scientific[SCIENTIFIC_BYTES];
    int decimals = jinja_shortest_scientific(c, x, scientific);
    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        jinja_write_string(c, scientific);
    else
        jinja_printf(c, ORIGIN_TEMPLATE, "%.*f", decimals > exponent ? decimals - exponent : 1, x);
}

static void write_number(context *c, value v, const char *not_a_number, const char *infinity) {
    if (v.kind != VALUE_FLOAT)
        jinja_printf(c, ORIGIN_TEMPLATE, "%" PRId64, v.integer);
    else if (v.digits)
        jinja_write_string(c, v.digits);
    else if (isnan(v.real))
        jinja_write_string(c, not_a_number);
    else if (isinf(v.real))
        jinja_printf(c, ORIGIN_TEMPLATE, "%s%s", v.real < 0 ? "-" : "", infinity);
    else
        write_float(c, v.real);
}

typedef enum quoting { QUOTE_PYTHON, QUOTE_JSON, QUOTE_JSON_ASCII } quoting;

static bool needs_escape(int32_t character, quoting style) {
    if (character < ' ' || character == '\\') return true;
    if (character < 0x7F || style == QUOTE_JSON) return false;
    return style == QUOTE_JSON_ASCII || !jinja_is_printable(character);
}

static void write_escape(context *c, int32_t character, quoting style, uint8_t origin) {
    static const char LETTERS[128] = {['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't', ['\b'] = 'b',
                                      ['\f'] = 'f', ['\\'] = '\\', ['"'] = '"',  ['\''] = '\''};
    bool is_json_only = character == '\b' || character == '\f';
    if (character < 128 && LETTERS[character] && !(is_json_only && style == QUOTE_PYTHON))
        jinja_printf(c, origin, "\\%c", LETTERS[character]);
    else if (character < 0x100 && style == QUOTE_PYTHON)
        jinja_printf(c, origin, "\\x%02x", character);
    else if (character < 0x10000)
        jinja_printf(c, origin, "\\u%04x", character);
    else if (style == QUOTE_PYTHON)
        jinja_printf(c, origin, "\\U%08x", character);
    else
        jinja_printf(c, origin, "\\u%04x\\u%04x", 0xD800 + ((character - 0x10000) >> 10),
                     0xDC00 + (character & 0x3FF));
}

static void write_quoted(context *c, text t, quoting style) {
    jinja_spend(c, (int64_t)t.length / 2);
    bool is_double = style != QUOTE_PYTHON ||
                     (memchr(t.bytes, '\'', t.length) && !memchr(t.bytes, '"', t.length));
    const char *quote = is_double ? "\"" : "'";
    write_mark(c, quote);
    size_t copied = 0;
    for (size_t at = 0; at < t.length;) {
        size_t start = at;
        int32_t character = jinja_next_character(t, &at);
        if (character != *quote && !needs_escape(character, style)) continue;
        jinja_write(c, text_part(t, copied, start));
        write_escape(c, character, style, text_origin(t, start));
        copied = at;
    }
    jinja_write(c, text_part(t, copied, t.length));
    write_mark(c, quote);
}

static void write_items(context *c, sequence s, const char *open, const char *close) {
    write_mark(c, open);
    for (int64_t i = 0; i < s.length; i++) {
        if (i > 0) write_mark(c, ", ");
        jinja_write_repr(c, sequence_item(s, i));
    }
    write_mark(c, close);
}

static void write_entries(context *c, const dict *d, const char *open, const char *close) {
    write_mark(c, open);
    for (int64_t i = 0; i < d->count; i++) {
        if (i > 0) write_mark(c, ", ");
        jinja_write_repr(c, d->entries[i].key);
        write_mark(c, ": ");
        jinja_write_repr(c, d->entries[i].value);
    }
    write_mark(c, close);
}

static void write_range(context *c, sequence s) {
    jinja_printf(c, ORIGIN_TEMPLATE, "range(%" PRId64 ", %" PRId64, s.first,
                 s.first + s.length * s.step);
    if (s.step != 1) jinja_printf(c, ORIGIN_TEMPLATE, ", %" PRId64, s.step);
    jinja_write_string(c, ")");
}

void jinja_write_repr(context *c, value v) {
    jinja_enter(c);
    switch (v.kind) {
    case VALUE_MISSING:
    case VALUE_UNDEFINED: jinja_write_string(c, "Undefined"); break;
    case VALUE_NONE: jinja_write_string(c, "None"); break;
    case VALUE_BOOLEAN: jinja_write_string(c, v.integer ? "True" : "False"); break;
    case VALUE_INTEGER:
    case VALUE_FLOAT: write_number(c, v, "nan", "inf"); break;
    case VALUE_STRING:
        if (v.is_markup) write_mark(c, "Markup(");
        write_quoted(c, v.string, QUOTE_PYTHON);
        if (v.is_markup) write_mark(c, ")");
        break;
    case VALUE_LIST: write_items(c, v.list, "[", "]"); break;
    case VALUE_TUPLE: write_items(c, v.list, "(", v.list.length == 1 ? ",)" : ")"); break;
    case VALUE_RANGE: write_range(c, v.list); break;
    case VALUE_VIEW:
        write_mark(c, jinja_type_name(v));
        write_items(c, v.list, "([", "])");
        break;
    case VALUE_DICT: write_entries(c, v.dict, "{", "}"); break;
    case VALUE_NAMESPACE: write_entries(c, v.dict, "<Namespace {", "}>"); break;
    default: jinja_printf(c, ORIGIN_USER, "<%s>", jinja_type_name(v));
    }
    jinja_leave(c);
}

void jinja_write_value(context *c, value v) {
    if (v.kind == VALUE_STRING)
        jinja_write(c, v.string);
    else if (v.kind != VALUE_UNDEFINED)
        jinja_write_repr(c, v);
}

text jinja_to_text(context *c, value v) {
    if (v.kind == VALUE_STRING) return v.string;
    size_t begin = jinja_begin(c);
    jinja_write_value(c, v);
    return jinja_end(c, begin);
}

value jinja_to_markup(context *c, value v) {
    if (v.is_markup) return v;
    value escaped = value_string(jinja_escape_html(c, jinja_to_text(c, v)));
    escaped.is_markup = true;
    return escaped;
}

static void write_json(context *c, value v, const json_style *style, int level);

static void start_json_line(context *c, const json_style *style, int level) {
    if (!style->is_indented) return;
    write_mark(c, "\n");
    if (style->indent.length == 0) return;
    for (int i = 0; i < level; i++) jinja_write_as(c, style->indent, ORIGIN_USER);
}

static void start_json_item(context *c, const json_style *style, int level, int64_t index) {
    if (index > 0) jinja_write_as(c, style->item_separator, ORIGIN_USER);
    start_json_line(c, style, level);
}

static void write_json_array(context *c, sequence s, const json_style *style, int level) {
    write_mark(c, "[");
    for (int64_t i = 0; i < s.length; i++) {
        start_json_item(c, style, level + 1, i);
        write_json(c, sequence_item(s, i), style, level + 1);
    }
    if (s.length > 0) start_json_line(c, style, level);
    write_mark(c, "]");
}

static void write_json_object(context *c, const dict *d, const json_style *style, int level) {
    entry *entries = d->entries;
    if (style->sort_keys && d->count > 1) {
        entries = jinja_allocate(c, (size_t)d->count, sizeof *entries);
        memcpy(entries, d->entries, (size_t)d->count * sizeof *entries);
        jinja_sort(c, entries, d->count, false);
    }
    write_mark(c, "{");
    for (int64_t i = 0; i < d->count; i++) {
        value key = entries[i].key;
        if (key.kind > VALUE_STRING) jinja_fail(c, "a %s is no JSON key", jinja_type_name(key));
        start_json_item(c, style, level + 1, i);
        if (key.kind != VALUE_STRING) write_mark(c, "\"");
        write_json(c, key, style, level);
        if (key.kind != VALUE_STRING) write_mark(c, "\"");
        jinja_write_as(c, style->key_separator, ORIGIN_USER);
        write_json(c, entries[i].value, style, level + 1);
    }
    if (d->count > 0) start_json_line(c, style, level);
    write_mark(c, "}");
}

static void write_json(context *c, value v, const json_style *style, int level) {
    jinja_enter(c);
    switch (v.kind) {
    case VALUE_NONE: jinja_write_string(c, "null"); break;
    case VALUE_BOOLEAN: jinja_write_string(c, v.integer ? "true" : "false"); break;
    case VALUE_INTEGER:
    case VALUE_FLOAT: write_number(c, v, "NaN", "Infinity"); break;
    case VALUE_STRING:
        write_quoted(c, v.string, style->ensure_ascii ? QUOTE_JSON_ASCII : QUOTE_JSON);
        break;
    case VALUE_LIST:
    case VALUE_TUPLE: write_json_array(c, v.list, style, level); break;
    case VALUE_DICT: write_json_object(c, v.dict, style, level); break;
    default:
        jinja_require_defined(c, v);
        jinja_fail(c, "a %s cannot be written as JSON", jinja_type_name(v));
    }
    jinja_leave(c);
}

void jinja_write_json(context *c, value v, const json_style *style) { write_json(c, v, style, 0); }
