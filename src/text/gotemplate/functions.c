/* The functions of text/template, and the four that Ollama adds. */
#include <inttypes.h>
#include <time.h>

#include "base/common.h"
#include "text/gotemplate/syntax.h"

#define ANY SIZE_MAX

/* ---- Comparison ---- */

static bool is_basic(go_value v) { return v.kind >= GO_BOOL && v.kind <= GO_STRING; }

static _Noreturn void fail_comparison(context *c, go_value a, go_value b) {
    jinja_fail(c, "cannot compare %s with %s", go_type_name(a), go_type_name(b));
}

static bool are_equal(context *c, go_value a, go_value b) {
    if (go_is_absent(a) || go_is_absent(b))
        return (go_is_absent(a) || a.is_nil) && (go_is_absent(b) || b.is_nil);
    if (a.kind != b.kind) fail_comparison(c, a, b);
    if (a.kind == GO_STRING) return go_compare_texts(c, a.string, b.string) == 0;
    if (is_basic(a)) return a.kind == GO_FLOAT ? a.real == b.real : a.integer == b.integer;
    if (a.is_nil || b.is_nil) return a.is_nil == b.is_nil;
    if (a.type != GO_MESSAGE || b.type != GO_MESSAGE) fail_comparison(c, a, b);
    return a.members == b.members;
}

static int order_of(context *c, const go_value *pair) {
    go_value a = pair[0], b = pair[1];
    if (a.kind != b.kind || !is_basic(a) || a.kind == GO_BOOL) fail_comparison(c, a, b);
    if (a.kind == GO_STRING) return go_compare_texts(c, a.string, b.string);
    if (a.kind == GO_FLOAT) return (a.real > b.real) - (a.real < b.real);
    return (a.integer > b.integer) - (a.integer < b.integer);
}

static go_value call_eq(context *c, const go_value *arguments, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (are_equal(c, arguments[0], arguments[i])) return go_bool(true);
    return go_bool(false);
}

/* A function with a fixed number of arguments, which is one expression. */
#define FIXED(name, result)                                                     \
    static go_value name(context *c, const go_value *arguments, size_t count) { \
        (void)c, (void)arguments, (void)count;                                  \
        return result;                                                          \
    }

FIXED(call_ne, go_bool(!are_equal(c, arguments[0], arguments[1])))
FIXED(call_lt, go_bool(order_of(c, arguments) < 0))
FIXED(call_le, go_bool(order_of(c, arguments) <= 0))
FIXED(call_gt, go_bool(order_of(c, arguments) > 0))
FIXED(call_ge, go_bool(order_of(c, arguments) >= 0))
FIXED(call_not, go_bool(!go_is_true(arguments[0])))

/* ---- Collections. A string is one of bytes. ---- */

static size_t length_of(context *c, go_value v) {
    if (v.kind == GO_STRING) return v.string.length;
    if (v.kind != GO_SLICE && v.kind != GO_MAP) jinja_fail(c, "%s has no length", go_type_name(v));
    return v.count;
}

FIXED(call_len, go_int((int64_t)length_of(c, arguments[0])))

static size_t index_below(context *c, go_value index, size_t limit) {
    if (index.kind != GO_INT) jinja_fail(c, "an index must be an int, not %s", go_type_name(index));
    if (index.integer < 0 || (uint64_t)index.integer >= limit)
        jinja_fail(c, "index %" PRId64 " is out of range", index.integer);
    return (size_t)index.integer;
}

static go_value call_index(context *c, const go_value *arguments, size_t count) {
    go_value v = arguments[0];
    if (go_is_absent(v)) jinja_fail(c, "cannot index nil");
    for (const go_value *key = arguments + 1; key < arguments + count; key++) {
        if (v.kind == GO_MAP && key->kind == GO_STRING)
            v = go_map_item(c, v, key->string);
        else if (v.kind == GO_SLICE)
            v = v.items[index_below(c, *key, v.count)];
        else if (v.kind == GO_STRING)
            v = go_int((uint8_t)v.string.bytes[index_below(c, *key, v.string.length)]);
        else
            jinja_fail(c, "cannot index %s with %s", go_type_name(v), go_type_name(*key));
    }
    return v;
}

static go_value call_slice(context *c, const go_value *arguments, size_t count) {
    go_value v = arguments[0];
    if (v.kind != GO_SLICE && (v.kind != GO_STRING || count == 4))
        jinja_fail(c, "cannot slice %s with %zu indexes", go_type_name(v), count - 1);
    size_t end = length_of(c, v);
    for (size_t i = count - 1; i >= 2; i--) end = index_below(c, arguments[i], end + 1);
    size_t start = count > 1 ? index_below(c, arguments[1], end + 1) : 0;
    if (v.kind == GO_STRING) return go_string(text_part(v.string, start, end));
    if (start) v.items += start;
    v.count = end - start;
    return v;
}

/* ---- Text ---- */

static go_value call_print(context *c, const go_value *arguments, size_t count) {
    if (count == 2 && arguments[0].kind == GO_STRING && arguments[1].kind == GO_STRING)
        return go_string(jinja_concatenate(c, arguments[0].string, arguments[1].string));
    size_t begin = jinja_begin(c);
    go_write_values(c, arguments, count);
    return go_string(jinja_end(c, begin));
}

static go_value call_println(context *c, const go_value *arguments, size_t count) {
    size_t begin = jinja_begin(c);
    for (size_t i = 0; i < count; i++) {
        if (i > 0) jinja_write_string(c, " ");
        go_write_value(c, arguments[i]);
    }
    jinja_write_string(c, "\n");
    return go_string(jinja_end(c, begin));
}

static go_value call_printf(context *c, const go_value *arguments, size_t count) {
    if (arguments[0].kind != GO_STRING)
        jinja_fail(c, "printf's format must be a string, not %s", go_type_name(arguments[0]));
    size_t begin = jinja_begin(c);
    go_write_formatted(c, arguments[0].string, arguments + 1, count - 1);
    return go_string(jinja_end(c, begin));
}

/* Writes what stands for the character, which `spelled` spells; or returns false to keep it. */
typedef bool escaper(context *c, int32_t character, text spelled);

static go_value escape(context *c, const go_value *arguments, size_t count, escaper *write) {
    text t = call_print(c, arguments, count).string;
    size_t begin = jinja_begin(c);
    for (size_t at = 0; at < t.length;) {
        size_t start = at;
        int32_t character = go_next_character(t, &at);
        if (!write(c, character, text_part(t, start, at))) jinja_write(c, text_part(t, start, at));
    }
    return go_string(jinja_end(c, begin));
}

static bool escape_html(context *c, int32_t character, text spelled) {
    static const char *const ENTITIES[128] = {
        [0] = "\xEF\xBF\xBD", ['"'] = "&#34;", ['\''] = "&#39;",
        ['&'] = "&amp;",      ['<'] = "&lt;",  ['>'] = "&gt;"};
    if (character < 0 || character >= 128 || !ENTITIES[character]) return false;
    jinja_write_as(c, text_of(ENTITIES[character]), text_origin(spelled, 0));
    return true;
}

static bool escape_js(context *c, int32_t character, text spelled) {
    bool is_quoting = character == '\\' || character == '\'' || character == '"';
    bool is_plain = character < 0x80 ? character >= ' ' && !strchr("<>&=", character)
                                     : jinja_is_printable(character);
    if (!is_quoting && (is_plain || character < 0)) return false;
    jinja_printf(c, text_origin(spelled, 0), is_quoting ? "\\%c" : "\\u%04X", character);
    return true;
}

static bool escape_query(context *c, int32_t character, text spelled) {
    if (character > 0 && character < 0x80 &&
        (jinja_is_alphanumeric(character) || strchr("-_.~", character)))
        return false;
    for (size_t i = 0; i < spelled.length; i++)
        jinja_printf(c, text_origin(spelled, i), character == ' ' ? "+" : "%%%02X",
                     (uint8_t)spelled.bytes[i]);
    return true;
}

FIXED(call_html, escape(c, arguments, count, escape_html))
FIXED(call_js, escape(c, arguments, count, escape_js))
FIXED(call_urlquery, escape(c, arguments, count, escape_query))

/* ---- Ollama's ---- */

static go_value json_of(context *c, go_value v) {
    size_t begin = jinja_begin(c);
    go_write_json(c, v);
    return go_string(jinja_end(c, begin));
}

static go_value date_of(context *c, int days_ago) {
    time_t now = time(NULL);
    struct tm day = {0};
    localtime_r(&now, &day);
    day.tm_mday -= days_ago;
    day.tm_hour = 12; /* clear of any change of the clocks */
    mktime(&day);
    jinja_spend(c, 256);
    size_t begin = jinja_begin(c);
    jinja_printf(c, ORIGIN_TEMPLATE, "%04d-%02d-%02d", day.tm_year + 1900, day.tm_mon + 1,
                 day.tm_mday);
    return go_string(jinja_end(c, begin));
}

FIXED(call_json, json_of(c, arguments[0]))
FIXED(call_current_date, date_of(c, 0))
FIXED(call_yesterday_date, date_of(c, 1))
FIXED(call_typescript_type, go_string(go_typescript_type(c, arguments[0])))

static const go_function FUNCTIONS[] = {
    {"and", 1, ANY, NULL},
    {"or", 1, ANY, NULL},
    {"not", 1, 1, call_not},
    {"eq", 2, ANY, call_eq},
    {"ne", 2, 2, call_ne},
    {"lt", 2, 2, call_lt},
    {"le", 2, 2, call_le},
    {"gt", 2, 2, call_gt},
    {"ge", 2, 2, call_ge},
    {"len", 1, 1, call_len},
    {"index", 1, ANY, call_index},
    {"slice", 1, 4, call_slice},
    {"print", 0, ANY, call_print},
    {"println", 0, ANY, call_println},
    {"printf", 1, ANY, call_printf},
    {"html", 0, ANY, call_html},
    {"js", 0, ANY, call_js},
    {"urlquery", 0, ANY, call_urlquery},
    {"json", 1, 1, call_json},
    {"currentDate", 0, ANY, call_current_date},
    {"yesterdayDate", 0, ANY, call_yesterday_date},
    {"toTypeScriptType", 1, 1, call_typescript_type},
};

const go_function *go_find_function(text name) {
    for (size_t i = 0; i < COUNT_OF(FUNCTIONS); i++)
        if (text_is(name, FUNCTIONS[i].name)) return &FUNCTIONS[i];
    return NULL;
}
