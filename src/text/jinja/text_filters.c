/* Filters that turn a value into text, or change text. */
#include "text/jinja/builtins.h"

#include <ctype.h>

static value as_string(context *c, value v) { return value_string_like(v, jinja_to_text(c, v)); }
static value to_string(context *c, const call *a) { return as_string(c, a->subject); }

static value change_case(context *c, const call *a) {
    text changed = jinja_change_case(c, jinja_to_text(c, a->subject), (letter_case)a->variant);
    return value_string_like(a->subject, changed);
}

static value trim(context *c, const call *a) {
    value characters = value_or(a->parameters[0], value_none());
    return jinja_call_string_method(c, "strip", as_string(c, a->subject),
                                    sequence_of(&characters, 1));
}

static value replace(context *c, const call *a) {
    return value_string(
        jinja_replace(c, jinja_to_text(c, a->subject), jinja_to_text(c, a->parameters[0]),
                      jinja_to_text(c, a->parameters[1]), integer_or(c, a->parameters[2], -1)));
}

static value format(context *c, const call *a) {
    if (a->keywords && a->positional.length > 0)
        jinja_fail(c, "'format' takes named or unnamed arguments, not both");
    value arguments = a->keywords ? value_dict(a->keywords) : value_tuple(a->positional);
    return jinja_format_percent(c, as_string(c, a->subject), arguments);
}

static value default_value(context *c, const call *a) {
    (void)c;
    bool is_replaced = a->subject.kind == VALUE_UNDEFINED ||
                       (jinja_is_true(a->parameters[1]) && !jinja_is_true(a->subject));
    return is_replaced ? value_or(a->parameters[0], value_string(text_of(""))) : a->subject;
}

static value attribute(context *c, const call *a) {
    jinja_require_defined(c, a->subject);
    text name = jinja_require_string(c, a->parameters[0]);
    return value_or(jinja_own_attribute(c, a->subject, name),
                    value_undefined(name, jinja_type_name(a->subject)));
}

/* A string as it is, or that many spaces. */
static text indentation(context *c, value width) {
    if (width.kind == VALUE_STRING) return width.string;
    return jinja_operate(c, OP_MULTIPLY, value_string(text_of(" ")), width).string;
}

static value to_json(context *c, const call *a) {
    value indent = a->parameters[1], separators = a->parameters[2];
    json_style style = {
        .ensure_ascii = jinja_is_true(a->parameters[0]),
        .sort_keys = jinja_is_true(a->parameters[3]),
        .is_indented = is_given(indent),
        .item_separator = text_of(is_given(indent) ? "," : ", "),
        .key_separator = text_of(": "),
    };
    if (style.is_indented) style.indent = indentation(c, indent);
    if (is_given(separators)) {
        sequence pair = jinja_iterate(c, separators);
        if (pair.length != 2) jinja_fail(c, "'separators' must be a pair");
        style.item_separator = jinja_require_string(c, sequence_item(pair, 0));
        style.key_separator = jinja_require_string(c, sequence_item(pair, 1));
    }
    size_t begin = jinja_begin(c);
    jinja_write_json(c, a->subject, &style);
    return value_string(jinja_end(c, begin));
}

static value indent(context *c, const call *a) {
    text prefix = indentation(c, value_or(a->parameters[0], value_integer(4)));
    text ended = jinja_concatenate(c, jinja_require_string(c, a->subject), text_of("\n"));
    sequence lines =
        jinja_call_string_method(c, "splitlines", value_string(ended), (sequence){0}).list;
    size_t begin = jinja_begin(c);
    if (jinja_is_true(a->parameters[1])) jinja_write(c, prefix);
    for (int64_t i = 0; i < lines.length; i++) {
        text line = sequence_item(lines, i).string;
        if (i > 0) jinja_write_as(c, text_of("\n"), line.origins ? line.origins[-1] : 0);
        if (i > 0 && (line.length > 0 || jinja_is_true(a->parameters[2]))) jinja_write(c, prefix);
        jinja_write(c, line);
    }
    return value_string_like(a->subject, jinja_end(c, begin));
}

static value center(context *c, const call *a) {
    value width = value_or(a->parameters[0], value_integer(80));
    return jinja_call_string_method(c, "center", as_string(c, a->subject), sequence_of(&width, 1));
}

static value truncate_text(context *c, const call *a) {
    int64_t length = integer_or(c, a->parameters[0], 255);
    text end = jinja_require_string(c, value_or(a->parameters[2], value_string(text_of("..."))));
    int64_t leeway = integer_or(c, a->parameters[3], 5), end_length = jinja_character_count(c, end);
    if (length < end_length || leeway < 0) jinja_fail(c, "'truncate' got too small a length");
    if (jinja_length(c, a->subject) - length <= leeway) return a->subject;
    text t = jinja_require_string(c, a->subject);
    t = text_part(t, 0, jinja_character_offset(c, t, length - end_length));
    size_t space =
        jinja_is_true(a->parameters[1]) ? NOT_FOUND : jinja_find_last(c, t, text_of(" "));
    if (space != NOT_FOUND) t = text_part(t, 0, space);
    return value_string(jinja_concatenate(c, t, end));
}

static value count_words(context *c, const call *a) {
    text t = jinja_to_text(c, a->subject);
    jinja_spend(c, (int64_t)t.length);
    int64_t count = 0;
    bool was_in_word = false;
    for (size_t at = 0; at < t.length;) {
        int32_t character = jinja_next_character(t, &at);
        bool is_in_word = character == '_' || jinja_is_alphanumeric(character);
        count += is_in_word && !was_in_word;
        was_in_word = is_in_word;
    }
    return value_integer(count);
}

static value mark_safe(context *c, const call *a) {
    value markup = as_string(c, a->subject);
    markup.is_markup = true;
    return markup;
}

static value escape(context *c, const call *a) {
    value subject = a->subject;
    if (a->variant) subject.is_markup = false;
    return jinja_to_markup(c, subject);
}

static void write_url_quoted(context *c, value v, bool in_query) {
    text t = jinja_to_text(c, v);
    for (size_t i = 0; i < t.length; i++) {
        uint8_t byte = (uint8_t)t.bytes[i];
        if (isalnum(byte) || (byte && strchr(in_query ? "_.-~" : "_.-~/", byte)))
            jinja_write(c, text_part(t, i, i + 1));
        else if (byte == ' ' && in_query)
            jinja_write_character(c, '+', text_origin(t, i));
        else
            jinja_printf(c, text_origin(t, i), "%%%02X", byte);
    }
}

static value url_encode(context *c, const call *a) {
    value v = a->subject;
    size_t begin = jinja_begin(c);
    if (v.kind == VALUE_STRING || !jinja_is_iterable(v)) {
        write_url_quoted(c, v, false);
        return value_string(jinja_end(c, begin));
    }
    sequence pairs =
        v.kind == VALUE_DICT ? jinja_dict_view(c, v.dict, VIEW_ITEMS) : jinja_iterate(c, v);
    for (int64_t i = 0; i < pairs.length; i++) {
        sequence pair = jinja_iterate(c, sequence_item(pairs, i));
        if (pair.length != 2) jinja_fail(c, "'urlencode' needs pairs");
        if (i > 0) jinja_write_string(c, "&");
        write_url_quoted(c, sequence_item(pair, 0), true);
        jinja_write_string(c, "=");
        write_url_quoted(c, sequence_item(pair, 1), true);
    }
    return value_string(jinja_end(c, begin));
}

static value xml_attributes(context *c, const call *a) {
    if (a->subject.kind != VALUE_DICT) jinja_fail(c, "'xmlattr' needs a mapping");
    jinja_spend(c, a->subject.dict->count);
    bool needs_space = jinja_is_true(value_or(a->parameters[0], value_boolean(true)));
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < a->subject.dict->count; i++) {
        const entry *e = &a->subject.dict->entries[i];
        if (e->value.kind == VALUE_NONE || e->value.kind == VALUE_UNDEFINED) continue;
        if (needs_space) jinja_write_string(c, " ");
        jinja_write(c, jinja_to_markup(c, e->key).string);
        jinja_write_string(c, "=\"");
        jinja_write(c, jinja_to_markup(c, e->value).string);
        jinja_write_string(c, "\"");
        needs_space = true;
    }
    return value_string(jinja_end(c, begin));
}

const builtin jinja_text_filters[] = {
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", to_json, 0},
    {"string", "", to_string, 0},
    {"trim", "chars?", trim, 0},
    {"default", "default_value? boolean?", default_value, 0},
    {"d", "default_value? boolean?", default_value, 0},
    {"attr", "name", attribute, 0},
    {"lower", "", change_case, CASE_LOWER},
    {"upper", "", change_case, CASE_UPPER},
    {"capitalize", "", change_case, CASE_CAPITALIZE},
    {"title", "", change_case, CASE_TITLE_WORDS},
    {"replace", "old new count?", replace, 0},
    {"format", NULL, format, 0},
    {"indent", "width? first? blank?", indent, 0},
    {"center", "width?", center, 0},
    {"truncate", "length? killwords? end? leeway?", truncate_text, 0},
    {"wordcount", "", count_words, 0},
    {"safe", "", mark_safe, 0},
    {"escape", "", escape, false},
    {"e", "", escape, false},
    {"forceescape", "", escape, true},
    {"urlencode", "", url_encode, 0},
    {"xmlattr", "autospace?", xml_attributes, 0},
    {0},
};
