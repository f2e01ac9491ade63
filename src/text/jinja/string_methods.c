/* The methods of Python's str. */
#include "base/common.h"
#include "text/jinja/builtins.h"

value jinja_call_string_method(context *c, const char *name, value subject, sequence positional) {
    call a = {.subject = subject, .positional = positional};
    return jinja_call_builtin(c, jinja_find_builtin(jinja_string_methods, text_of(name)), &a);
}

static value part_of(const call *a, size_t start, size_t end) {
    return value_string_like(a->subject, text_part(a->subject.string, start, end));
}

static value change_case(context *c, const call *a) {
    text changed = jinja_change_case(c, a->subject.string, (letter_case)a->variant);
    return value_string_like(a->subject, changed);
}

static value strip(context *c, const call *a) {
    bool has_characters = is_given(a->parameters[0]);
    text characters = has_characters ? jinja_require_string(c, a->parameters[0]) : text_of("");
    text rest = jinja_strip(c, a->subject.string, has_characters ? &characters : NULL, a->variant);
    return value_string_like(a->subject, rest);
}

/* The part of the subject between the `start` and `end` arguments. */
static text searched_part(context *c, const call *a) {
    return jinja_slice(c, a->subject, a->parameters[1], a->parameters[2], value_none()).string;
}

static bool has_affix(context *c, text t, text affix, int side) {
    if (affix.length > t.length) return false;
    jinja_spend_bytes(c, affix.length);
    size_t start = side == SIDE_LEFT ? 0 : t.length - affix.length;
    return text_equal(text_part(t, start, start + affix.length), affix);
}

static value starts_or_ends_with(context *c, const call *a) {
    text t = searched_part(c, a);
    const value *wanted = &a->parameters[0];
    sequence affixes = wanted->kind == VALUE_TUPLE ? wanted->list : sequence_of(wanted, 1);
    for (int64_t i = 0; i < affixes.length; i++) {
        jinja_spend(c, 1);
        if (has_affix(c, t, jinja_require_string(c, sequence_item(affixes, i)), a->variant))
            return value_boolean(true);
    }
    return value_boolean(false);
}

static value remove_affix(context *c, const call *a) {
    text t = a->subject.string, affix = jinja_require_string(c, a->parameters[0]);
    if (!has_affix(c, t, affix, a->variant)) return a->subject;
    return a->variant == SIDE_LEFT ? part_of(a, affix.length, t.length)
                                   : part_of(a, 0, t.length - affix.length);
}

enum { MUST_FIND = 4 };

static value find(context *c, const call *a) {
    text t = searched_part(c, a), wanted = jinja_require_string(c, a->parameters[0]);
    size_t at =
        a->variant & SIDE_LEFT ? jinja_find(c, t, wanted, 0) : jinja_find_last(c, t, wanted);
    if (at == NOT_FOUND && (a->variant & MUST_FIND)) jinja_fail(c, "substring not found");
    if (at == NOT_FOUND) return value_integer(-1);
    size_t skipped = (size_t)(t.bytes - a->subject.string.bytes);
    return value_integer(jinja_character_count(c, text_part(a->subject.string, 0, skipped + at)));
}

static value count_matches(context *c, const call *a) {
    text t = searched_part(c, a), wanted = jinja_require_string(c, a->parameters[0]);
    if (wanted.length == 0) return value_integer(jinja_character_count(c, t) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_find(c, t, wanted, at)) != NOT_FOUND; at += wanted.length)
        count++;
    return value_integer(count);
}

static value replace(context *c, const call *a) {
    text old = jinja_require_string(c, a->parameters[0]);
    text replacement = jinja_require_string(c, a->parameters[1]);
    if (a->subject.is_markup) replacement = jinja_to_markup(c, a->parameters[1]).string;
    int64_t count = integer_or(c, a->parameters[2], -1);
    return value_string_like(a->subject,
                             jinja_replace(c, a->subject.string, old, replacement, count));
}

typedef struct cut {
    text before, separator, after;
} cut;

/* Finds the first separator from one side. With no `separator`, one white-space character. */
static bool cut_at(context *c, text t, const text *separator, int side, cut *result) {
    size_t start = NOT_FOUND, end = 0;
    if (separator) {
        if (separator->length == 0) jinja_fail(c, "the separator is empty");
        start =
            side == SIDE_LEFT ? jinja_find(c, t, *separator, 0) : jinja_find_last(c, t, *separator);
        end = start + separator->length;
    }
    size_t last = side == SIDE_LEFT ? t.length : 0;
    for (size_t at = t.length - last; !separator && start == NOT_FOUND && at != last;) {
        jinja_spend(c, 1);
        size_t from = at;
        if (!jinja_is_space(
                (side == SIDE_LEFT ? jinja_next_character : jinja_previous_character)(t, &at)))
            continue;
        start = side == SIDE_LEFT ? from : at;
        end = side == SIDE_LEFT ? at : from;
    }
    if (start == NOT_FOUND) return false;
    *result = (cut){text_part(t, 0, start), text_part(t, start, end), text_part(t, end, t.length)};
    return true;
}

static value split(context *c, const call *a) {
    bool by_space = !is_given(a->parameters[0]), from_left = a->variant == SIDE_LEFT;
    text separator = by_space ? text_of("") : jinja_require_string(c, a->parameters[0]);
    int64_t most = integer_or(c, a->parameters[1], -1);
    sequence parts = {0};
    text rest = a->subject.string;
    for (cut found;; rest = from_left ? found.after : found.before) {
        if (by_space) rest = jinja_strip(c, rest, NULL, a->variant);
        if (parts.length == most) break;
        if (!cut_at(c, rest, by_space ? NULL : &separator, a->variant, &found)) break;
        text part = from_left ? found.before : found.after;
        jinja_append(c, &parts, value_string_like(a->subject, part));
    }
    if (!by_space || rest.length > 0) jinja_append(c, &parts, value_string_like(a->subject, rest));
    return value_list(from_left ? parts : sequence_reversed(parts));
}

static value partition(context *c, const call *a) {
    text t = a->subject.string, separator = jinja_require_string(c, a->parameters[0]);
    text empty = text_of("");
    cut found = a->variant == SIDE_LEFT ? (cut){t, empty, empty} : (cut){empty, empty, t};
    cut_at(c, t, &separator, a->variant, &found);
    sequence parts = {0};
    jinja_append(c, &parts, value_string_like(a->subject, found.before));
    jinja_append(c, &parts, value_string_like(a->subject, found.separator));
    jinja_append(c, &parts, value_string_like(a->subject, found.after));
    return value_tuple(parts);
}

static bool ends_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

static value split_lines(context *c, const call *a) {
    text t = a->subject.string;
    jinja_spend(c, (int64_t)t.length / 2);
    sequence lines = {0};
    size_t start = 0;
    for (size_t at = 0; at < t.length;) {
        size_t end = at;
        int32_t character = jinja_next_character(t, &at);
        if (!ends_line(character)) continue;
        if (character == '\r' && at < t.length && t.bytes[at] == '\n') at++;
        jinja_append(c, &lines, part_of(a, start, jinja_is_true(a->parameters[0]) ? at : end));
        start = at;
    }
    if (start < t.length) jinja_append(c, &lines, part_of(a, start, t.length));
    return value_list(lines);
}

static value join(context *c, const call *a) {
    sequence items = jinja_iterate(c, a->parameters[0]);
    jinja_spend(c, items.length);
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < items.length; i++) {
        value item = sequence_item(items, i);
        if (i > 0) jinja_write(c, a->subject.string);
        jinja_write(
            c, jinja_require_string(c, a->subject.is_markup ? jinja_to_markup(c, item) : item));
    }
    return value_string_like(a->subject, jinja_end(c, begin));
}

/* The variant is the side that gets the padding. */
static value justify(context *c, const call *a) {
    int64_t width = max64(0, jinja_require_integer(c, a->parameters[0]));
    text fill = jinja_require_string(c, value_or(a->parameters[1], value_string(text_of(" "))));
    if (jinja_character_count(c, fill) != 1) jinja_fail(c, "the fill must be one character");
    int64_t padding = max64(0, width - jinja_character_count(c, a->subject.string));
    int64_t before = a->variant == SIDE_LEFT    ? padding
                     : a->variant == SIDE_RIGHT ? 0
                                                : padding / 2 + (padding & width & 1);
    size_t begin = jinja_begin(c);
    jinja_write_repeated(c, fill, before);
    jinja_write(c, a->subject.string);
    jinja_write_repeated(c, fill, padding - before);
    return value_string_like(a->subject, jinja_end(c, begin));
}

static value zero_fill(context *c, const call *a) {
    text t = a->subject.string;
    int64_t width = max64(0, jinja_require_integer(c, a->parameters[0]));
    size_t sign = t.length > 0 && (t.bytes[0] == '-' || t.bytes[0] == '+');
    size_t begin = jinja_begin(c);
    jinja_write(c, text_part(t, 0, sign));
    jinja_write_repeated(c, text_of("0"), width - jinja_character_count(c, t));
    jinja_write(c, text_part(t, sign, t.length));
    return value_string_like(a->subject, jinja_end(c, begin));
}

static value expand_tabs(context *c, const call *a) {
    text t = a->subject.string;
    int64_t size = integer_or(c, a->parameters[0], 8), column = 0;
    jinja_spend(c, (int64_t)t.length);
    size_t begin = jinja_begin(c);
    for (size_t at = 0; at < t.length;) {
        size_t start = at;
        int32_t character = jinja_next_character(t, &at);
        int64_t width = character != '\t' ? 1 : size > 0 ? size - column % size : 0;
        jinja_write_repeated(c, character == '\t' ? text_of(" ") : text_part(t, start, at), width);
        column = character == '\n' || character == '\r' ? 0 : column + width;
    }
    return value_string_like(a->subject, jinja_end(c, begin));
}

static bool is_ascii(int32_t character) { return character < 0x80; }

enum { ALL_SPACE, ALL_ALPHA, ALL_DECIMAL, ALL_NUMERIC, ALL_ALNUM, ALL_ASCII, ALL_PRINTABLE };

static value all_characters(context *c, const call *a) {
    static bool (*const CLASSES[])(int32_t) = {
        jinja_is_space,        jinja_is_alpha, jinja_is_decimal,  jinja_is_numeric,
        jinja_is_alphanumeric, is_ascii,       jinja_is_printable};
    text t = a->subject.string;
    for (size_t at = 0; at < t.length;) {
        jinja_spend(c, 1);
        if (!CLASSES[a->variant](jinja_next_character(t, &at))) return value_boolean(false);
    }
    return value_boolean(t.length > 0 || a->variant >= ALL_ASCII);
}

static value has_case(context *c, const call *a) {
    return value_boolean(jinja_has_case(c, a->subject.string, (letter_case)a->variant));
}

static value is_title(context *c, const call *a) {
    text t = a->subject.string;
    return value_boolean(text_equal(t, jinja_change_case(c, t, CASE_TITLE)) &&
                         !text_equal(t, jinja_change_case(c, t, CASE_LOWER)));
}

static value format(context *c, const call *a) {
    return value_string(jinja_format_braces(c, a->subject.string, a->positional, a->keywords));
}

static value format_map(context *c, const call *a) {
    if (a->parameters[0].kind != VALUE_DICT) jinja_fail(c, "format_map() needs a mapping");
    return value_string(
        jinja_format_braces(c, a->subject.string, (sequence){0}, a->parameters[0].dict));
}

const builtin jinja_string_methods[] = {
    {"startswith", "prefix start? end?", starts_or_ends_with, SIDE_LEFT},
    {"endswith", "suffix start? end?", starts_or_ends_with, SIDE_RIGHT},
    {"strip", "chars?", strip, SIDE_BOTH},
    {"lstrip", "chars?", strip, SIDE_LEFT},
    {"rstrip", "chars?", strip, SIDE_RIGHT},
    {"split", "sep? maxsplit?", split, SIDE_LEFT},
    {"rsplit", "sep? maxsplit?", split, SIDE_RIGHT},
    {"splitlines", "keepends?", split_lines, 0},
    {"partition", "sep", partition, SIDE_LEFT},
    {"rpartition", "sep", partition, SIDE_RIGHT},
    {"removeprefix", "prefix", remove_affix, SIDE_LEFT},
    {"removesuffix", "suffix", remove_affix, SIDE_RIGHT},
    {"replace", "old new count?", replace, 0},
    {"join", "iterable", join, 0},
    {"format", NULL, format, 0},
    {"format_map", "mapping", format_map, 0},
    {"find", "sub start? end?", find, SIDE_LEFT},
    {"rfind", "sub start? end?", find, SIDE_RIGHT},
    {"index", "sub start? end?", find, SIDE_LEFT | MUST_FIND},
    {"rindex", "sub start? end?", find, SIDE_RIGHT | MUST_FIND},
    {"count", "sub start? end?", count_matches, 0},
    {"lower", "", change_case, CASE_LOWER},
    {"upper", "", change_case, CASE_UPPER},
    {"capitalize", "", change_case, CASE_CAPITALIZE},
    {"title", "", change_case, CASE_TITLE},
    {"swapcase", "", change_case, CASE_SWAP},
    {"casefold", "", change_case, CASE_FOLD},
    {"ljust", "width fillchar?", justify, SIDE_RIGHT},
    {"rjust", "width fillchar?", justify, SIDE_LEFT},
    {"center", "width fillchar?", justify, SIDE_BOTH},
    {"zfill", "width", zero_fill, 0},
    {"expandtabs", "tabsize?", expand_tabs, 0},
    {"isspace", "", all_characters, ALL_SPACE},
    {"isalpha", "", all_characters, ALL_ALPHA},
    {"isdigit", "", all_characters, ALL_DECIMAL},
    {"isdecimal", "", all_characters, ALL_DECIMAL},
    {"isnumeric", "", all_characters, ALL_NUMERIC},
    {"isalnum", "", all_characters, ALL_ALNUM},
    {"isascii", "", all_characters, ALL_ASCII},
    {"isprintable", "", all_characters, ALL_PRINTABLE},
    {"islower", "", has_case, CASE_LOWER},
    {"isupper", "", has_case, CASE_UPPER},
    {"istitle", "", is_title, 0},
    {0},
};
