#include "text/reply/arguments.h"

#include <string.h>

#include "text/reply/value_types.h"

void arguments_start(arguments_reader *reader, const reply_rules *rules,
                     const reply_function *function) {
    arguments_free(reader);
    *reader = (arguments_reader){.markup = &rules->language->markup,
                                 .style = &rules->language->format.calls->arguments,
                                 .parameters = function->parameters,
                                 .as_json = rules->calls_as_json};
    if (!reader->style->before_key) reader->as_json = NULL; /* quotes tell a value's type */
    buffer_append_string(&reader->unmatched, function->name);
}

void arguments_free(arguments_reader *reader) {
    buffer_free(&reader->brackets);
    buffer_free(&reader->key);
    buffer_free(&reader->unmatched);
    grammar_matcher_free(reader->matcher);
}

static void append_escaped(buffer *json, span text) {
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
    for (const char *at = text.data; at < text.data + text.length; at++) {
        const char *special = *at ? strchr(SPECIAL, *at) : NULL;
        if (special)
            buffer_printf(json, "\\%c", LETTERS[special - SPECIAL]);
        else if ((uint8_t)*at < ' ')
            buffer_printf(json, "\\u%04x", *at);
        else if (!markup_is_control(*at))
            buffer_append(json, at, 1);
    }
}

static void append_key(buffer *json, span key) {
    buffer_append_string(json, "\"");
    append_escaped(json, key);
    buffer_append_string(json, "\":");
}

static void follow_brackets(arguments_reader *r, char byte) {
    if (byte == '{' || byte == '[') buffer_append(&r->brackets, &byte, 1);
    if ((byte != '}' && byte != ']') || r->brackets.length == 0) return;
    buffer_truncate(&r->brackets, r->brackets.length - 1);
    if (r->brackets.length == 0) r->place = ARGUMENTS_DONE;
}

/* Each of the functions below takes one step, and returns the bytes that it used. */

/* A string that stands unescaped, byte for byte, up to `ending`. */
static size_t read_raw_string(arguments_reader *r, const char *ending, span text, buffer *json) {
    match end = markup_find(r->markup, ending, text);
    append_escaped(json, (span){text.data, end.start});
    if (end.kind != MATCH_WHOLE) return end.start;
    buffer_append_string(json, "\"");
    r->place = BETWEEN_VALUES;
    return end.end;
}

/* ---- JSON itself ---- */

static size_t read_json(arguments_reader *r, span text, buffer *json) {
    char byte = text.data[0];
    markup_append_text(json, (span){text.data, 1});
    if (r->place == IN_STRING)
        r->place = byte == '\\' ? AFTER_BACKSLASH : byte == '"' ? BETWEEN_VALUES : IN_STRING;
    else if (r->place == AFTER_BACKSLASH || byte == '"')
        r->place = IN_STRING;
    else
        follow_brackets(r, byte);
    return 1;
}

/* ---- Bare keys, and strings between two marks ---- */

static match_kind starts_value(const arguments_reader *r, span text) {
    text = span_from(text, markup_space(text));
    if (text.length > 0 && (text.data[0] == '{' || text.data[0] == '[')) return MATCH_WHOLE;
    match quote = markup_match(r->markup, r->style->quote, text);
    if (quote.kind != MATCH_NONE) return quote.kind;
    /* A number or a word is a value only if no other colon follows it, as in "iso:8601:true". */
    for (size_t at = 0; at < text.length; at++) {
        if (text.data[at] == ':') return MATCH_NONE;
        if (text.data[at] == ',' || text.data[at] == '}')
            return value_types_starting((span){text.data, 1}) ? MATCH_WHOLE : MATCH_NONE;
    }
    return MATCH_PARTIAL;
}

/* A key may hold a colon, so it ends at the first that a value follows. One that this would misread
 * stands between marks, as a string. */
static size_t read_bare_key(arguments_reader *r, span text, buffer *json) {
    if (markup_is_space(text.data[0])) return 1;
    match_kind quote = markup_match(r->markup, r->style->quote, text).kind;
    if (quote == MATCH_PARTIAL) return 0;
    if (quote == MATCH_WHOLE || text.data[0] == '}') {
        r->place = BETWEEN_VALUES;
        return 0;
    }
    for (size_t at = 0; at < text.length; at++) {
        if (text.data[at] != ':') continue;
        match_kind value = starts_value(r, span_from(text, at + 1));
        if (value == MATCH_PARTIAL) break;
        if (value == MATCH_NONE) continue;
        append_key(json, (span){text.data, at});
        r->place = BETWEEN_VALUES;
        return at + 1;
    }
    return 0;
}

static size_t read_marked(arguments_reader *r, span text, buffer *json) {
    if (r->place == IN_STRING) return read_raw_string(r, r->style->quote, text, json);
    if (r->place == IN_KEY) return read_bare_key(r, text, json);
    match quote = markup_match(r->markup, r->style->quote, text);
    match none = markup_match(r->markup, "None", text);
    if (quote.kind == MATCH_PARTIAL || none.kind == MATCH_PARTIAL) return 0;
    if (quote.kind == MATCH_WHOLE) r->place = IN_STRING;
    if (quote.kind == MATCH_WHOLE || none.kind == MATCH_WHOLE) {
        buffer_append_string(json, quote.kind == MATCH_WHOLE ? "\"" : "null");
        return quote.end + none.end;
    }
    char byte = text.data[0];
    markup_append_text(json, (span){text.data, 1});
    follow_brackets(r, byte);
    bool in_object = r->brackets.length > 0 && r->brackets.data[r->brackets.length - 1] == '{';
    if (in_object && (byte == '{' || byte == ',')) r->place = IN_KEY;
    return 1;
}

/* ---- A call in Python ---- */

static size_t read_python_string(arguments_reader *r, span text, buffer *json) {
    char byte = text.data[0];
    if (r->place == AFTER_BACKSLASH) {
        buffer_printf(json, "%s%c", byte == '\'' ? "" : "\\", byte);
        r->place = IN_STRING;
    } else if (byte == '\\') {
        r->place = AFTER_BACKSLASH;
    } else if (byte == r->quote) {
        buffer_append_string(json, "\"");
        r->place = BETWEEN_VALUES;
    } else {
        append_escaped(json, (span){text.data, 1});
    }
    return 1;
}

static size_t read_keyword(arguments_reader *r, span text, buffer *json) {
    if (markup_is_space(text.data[0])) return 1;
    bool is_bare = !strchr("\"')", text.data[0]);
    const char *end = is_bare ? memchr(text.data, '=', text.length) : NULL;
    if (!is_bare || end) r->place = BETWEEN_VALUES;
    if (!end) return 0;
    append_key(json, (span){text.data, (size_t)(end - text.data)});
    return (size_t)(end - text.data) + 1;
}

static size_t read_python(arguments_reader *r, span text, buffer *json) {
    static const char PYTHON[] = "()='TF", JSON[] = "{}:\"tf";
    if (r->place == IN_KEY) return read_keyword(r, text, json);
    if (r->place != BETWEEN_VALUES) return read_python_string(r, text, json);
    match none = markup_match(r->markup, "None", text);
    if (none.kind == MATCH_WHOLE) buffer_append_string(json, "null");
    if (none.kind != MATCH_NONE) return none.end;
    const char *other = memchr(PYTHON, text.data[0], sizeof PYTHON - 1);
    const char *byte = other ? &JSON[other - PYTHON] : text.data;
    markup_append_text(json, (span){byte, 1});
    follow_brackets(r, *byte);
    if (*byte == '"') {
        r->quote = text.data[0];
        r->place = IN_STRING;
    } else if (r->brackets.length == 1 && (*byte == '{' || *byte == ',')) {
        r->place = IN_KEY;
    }
    return 1;
}

/* ---- Tagged parameters ---- */

static size_t read_tag(arguments_reader *r, span text, buffer *json) {
    match tag = markup_match(r->markup, r->style->before_key, text);
    if (tag.kind == MATCH_PARTIAL) return 0;
    if (tag.kind == MATCH_NONE) {
        buffer_append_string(json, r->has_members ? "}" : "{}");
        r->place = ARGUMENTS_DONE;
        return 0;
    }
    buffer_append_string(json, r->has_members ? "," : "{");
    r->has_members = true;
    r->place = IN_KEY;
    return tag.end;
}

static size_t read_tagged_key(arguments_reader *r, span text, buffer *json) {
    match end = markup_find(r->markup, r->style->after_key, text);
    if (end.kind != MATCH_WHOLE) return 0;
    buffer_truncate(&r->key, 0);
    buffer_append(&r->key, text.data, end.start);
    append_key(json, span_of(&r->key));
    r->types = value_types_of_parameter(r->parameters, span_of(&r->key).data);
    r->place = IN_VALUE;
    return end.end;
}

static bool takes(grammar_matcher *matcher, span text) {
    return grammar_matcher_accept_markup(matcher, text.data, text.length);
}

/* Whether the schema refuses this JSON as the value of the member in hand. */
static bool is_refused(arguments_reader *r, span value) {
    if (!r->matcher) r->matcher = grammar_matcher_create(r->as_json, false);
    r->unmatched.failed |= !r->matcher;
    if (!r->matcher || !takes(r->matcher, span_of(&r->unmatched))) return false;
    buffer_truncate(&r->unmatched, 0);
    if (!takes(r->matcher, value)) return true;
    bool is_whole = takes(r->matcher, (span){",", 1}) || takes(r->matcher, (span){"}", 1});
    grammar_matcher_roll_back(r->matcher, is_whole ? 2 : 1);
    return !is_whole;
}

/* Appends the value as JSON, unless it is to be read as a string. */
static bool append_typed(arguments_reader *r, span value, buffer *json) {
    size_t start = json->length;
    if (!value_append_typed(json, value, r->types)) return false;
    if (!(r->types & TYPE_STRING) || !is_refused(r, span_from(span_of(json), start))) return true;
    buffer_truncate(json, start);
    return false;
}

/* A value is held back until it ends, unless it can only be a string. */
static size_t read_tagged_value(arguments_reader *r, span text, buffer *json) {
    const char *ending = r->style->after_value;
    for (size_t from = 0;;) {
        match end = markup_find(r->markup, ending, span_from(text, from));
        span value = {text.data, from + end.start};
        unsigned types = value_types_starting(value) & r->types;
        if (types && end.kind != MATCH_WHOLE) return 0;
        if (types && append_typed(r, value, json)) {
            r->place = BETWEEN_VALUES;
            return from + end.end;
        }
        /* An array or object goes on, if the tag stood in one of its own strings. */
        if ((r->types & TYPE_STRING) || (types != TYPE_ARRAY && types != TYPE_OBJECT)) break;
        from = value.length + 1;
    }
    buffer_append_string(json, "\"");
    r->place = IN_STRING;
    return 0;
}

static size_t read_tagged(arguments_reader *r, span text, buffer *json) {
    switch (r->place) {
    case IN_KEY: return read_tagged_key(r, text, json);
    case IN_VALUE: return read_tagged_value(r, text, json);
    case IN_STRING: return read_raw_string(r, r->style->after_value, text, json);
    default: return read_tag(r, text, json);
    }
}

bool arguments_may_be_in_tagged_string(const arguments_reader *reader) {
    return reader->style->before_key &&
           (reader->place == IN_STRING ||
            (reader->place == IN_VALUE && reader->types & TYPE_STRING));
}

size_t arguments_read(arguments_reader *reader, span text, buffer *json) {
    size_t used = 0;
    while (used < text.length && reader->place != ARGUMENTS_DONE) {
        arguments_place before = reader->place;
        span rest = span_from(text, used);
        size_t written = json->length;
        size_t step = reader->style->before_key  ? read_tagged(reader, rest, json)
                      : reader->style->quote     ? read_marked(reader, rest, json)
                      : reader->style->is_python ? read_python(reader, rest, json)
                                                 : read_json(reader, rest, json);
        if (reader->as_json && json->length > written)
            buffer_append(&reader->unmatched, json->data + written, json->length - written);
        if (step == 0 && reader->place == before) break;
        used += step;
        if (reader->place == IN_VALUE) break;
    }
    json->failed |= reader->matcher && grammar_matcher_is_out_of_memory(reader->matcher);
    json->failed |= reader->brackets.failed || reader->key.failed || reader->unmatched.failed;
    return used;
}
