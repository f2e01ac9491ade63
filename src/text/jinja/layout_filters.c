/* Filters that lay text out in lines of a given width, as Python's textwrap and pprint do. */
#include "base/common.h"
#include "text/jinja/builtins.h"

#include <ctype.h>

static bool is_blank_at(text t, size_t at) { return isspace((uint8_t)t.bytes[at]); }

static bool is_letter_at(text t, size_t at) {
    return at < t.length && (isalpha((uint8_t)t.bytes[at]) || (uint8_t)t.bytes[at] >= 0x80);
}

/* The end of the run of blanks, or of the word, that `t` starts with. A word may end after a
 * hyphen that has two letters on each side. */
static size_t chunk_end(context *c, text t, bool break_on_hyphens) {
    size_t at = 1;
    for (; at < t.length && is_blank_at(t, at) == is_blank_at(t, 0); at++)
        if (break_on_hyphens && at >= 3 && t.bytes[at - 1] == '-' && is_letter_at(t, at - 3) &&
            is_letter_at(t, at - 2) && is_letter_at(t, at) && is_letter_at(t, at + 1))
            break;
    jinja_spend(c, (int64_t)at);
    return at;
}

typedef struct wrapping {
    int64_t width;
    bool break_long_words, break_on_hyphens;
} wrapping;

/* How many bytes of `t` go on its first line. */
static size_t line_end(context *c, text t, const wrapping *w) {
    size_t end = 0;
    for (int64_t used = 0; end < t.length;) {
        text rest = text_part(t, end, t.length);
        text chunk = text_part(rest, 0, chunk_end(c, rest, w->break_on_hyphens));
        int64_t width = jinja_character_count(c, chunk);
        if (width > w->width && w->break_long_words)
            return end + jinja_character_offset(c, chunk, w->width - used);
        if (used + width > w->width) return end > 0 ? end : chunk.length;
        used += width;
        end += chunk.length;
    }
    return end;
}

static value word_wrap(context *c, const call *a) {
    wrapping w = {
        .width = integer_or(c, a->parameters[0], 79),
        .break_long_words = jinja_is_true(value_or(a->parameters[1], value_boolean(true))),
        .break_on_hyphens = jinja_is_true(value_or(a->parameters[3], value_boolean(true))),
    };
    if (w.width < 1) jinja_fail(c, "'wordwrap' needs a positive width");
    value separator = is_given(a->parameters[2]) ? a->parameters[2] : value_string(text_of("\n"));
    value subject = value_string(jinja_require_string(c, a->subject));
    sequence paragraphs = jinja_call_string_method(c, "splitlines", subject, (sequence){0}).list;
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < paragraphs.length; i++) {
        if (i > 0) jinja_write_value(c, separator);
        bool is_first = true;
        for (text rest = sequence_item(paragraphs, i).string; rest.length > 0;) {
            size_t end = line_end(c, rest, &w);
            text line = jinja_strip(c, text_part(rest, 0, end), NULL, SIDE_RIGHT);
            rest = jinja_strip(c, text_part(rest, end, rest.length), NULL, SIDE_LEFT);
            if (line.length == 0) continue;
            if (!is_first) jinja_write_value(c, separator);
            jinja_write(c, line);
            is_first = false;
        }
    }
    return value_string(jinja_end(c, begin));
}

enum { PAGE_WIDTH = 80 };

static value with_sorted_keys(context *c, value v) {
    jinja_enter(c);
    if (v.kind == VALUE_DICT) {
        dict *sorted = jinja_dict_new(c);
        for (const entry *e = v.dict->entries; sorted->count < v.dict->count; e++)
            jinja_dict_add(c, sorted, e->key, with_sorted_keys(c, e->value));
        jinja_sort(c, sorted->entries, sorted->count, false);
        v.dict = sorted;
    } else if (v.kind == VALUE_LIST || v.kind == VALUE_TUPLE) {
        sequence items = {0};
        while (items.length < v.list.length)
            jinja_append(c, &items, with_sorted_keys(c, sequence_item(v.list, items.length)));
        v.list = items;
    }
    jinja_leave(c);
    return v;
}

static int64_t repr_width(context *c, value v) {
    size_t begin = jinja_begin(c), allocations = c->allocation_count;
    jinja_write_repr(c, v);
    int64_t width = jinja_character_count(c, jinja_end(c, begin));
    jinja_release(c, allocations);
    return width;
}

static void start_line(context *c, const char *ending, int64_t column) {
    jinja_write_as(c, text_of(ending), ORIGIN_USER);
    jinja_write_repeated(c, text_of(" "), column);
}

/* Cuts a line into pieces that fit, each ending after a word and its blanks. */
static void cut_line(context *c, text line, int64_t width, int64_t reserved, sequence *pieces) {
    size_t start = 0;
    for (size_t end = 0; end < line.length;) {
        size_t next = end;
        while (next < line.length && !is_blank_at(line, next)) next++;
        while (next < line.length && is_blank_at(line, next)) next++;
        int64_t available = width - (next == line.length ? reserved : 0);
        if (end > start && repr_width(c, value_string(text_part(line, start, next))) > available) {
            jinja_append(c, pieces, value_string(text_part(line, start, end)));
            start = end;
        }
        end = next;
    }
    jinja_append(c, pieces, value_string(text_part(line, start, line.length)));
}

static void write_long_string(context *c, value v, int64_t column, int64_t reserved) {
    bool is_outermost = column == 0;
    value keep_ends = value_boolean(true);
    sequence lines = jinja_call_string_method(c, "splitlines", v, sequence_of(&keep_ends, 1)).list;
    sequence pieces = {0};
    for (int64_t i = 0; i < lines.length; i++)
        cut_line(c, sequence_item(lines, i).string, PAGE_WIDTH - column - is_outermost,
                 i == lines.length - 1 ? reserved + is_outermost : 0, &pieces);
    bool is_bracketed = is_outermost && pieces.length > 1;
    if (is_bracketed) start_line(c, "(", 0);
    for (int64_t i = 0; i < pieces.length; i++) {
        if (i > 0) start_line(c, "\n", column + is_outermost);
        jinja_write_repr(c, sequence_item(pieces, i));
    }
    if (is_bracketed) start_line(c, ")", 0);
}

static void write_pretty(context *c, value v, int64_t column, int64_t reserved);

static void write_one_per_line(context *c, value v, int64_t column, int64_t reserved) {
    bool is_dict = v.kind == VALUE_DICT, is_list = v.kind == VALUE_LIST;
    int64_t count = jinja_length(c, v);
    const char *closer = is_dict ? "}" : is_list ? "]" : count == 1 ? ",)" : ")";
    start_line(c, is_dict ? "{" : is_list ? "[" : "(", 0);
    for (int64_t i = 0; i < count; i++) {
        if (i > 0) start_line(c, ",\n", column + 1);
        int64_t item_column = column + 1;
        if (is_dict) {
            jinja_write_repr(c, v.dict->entries[i].key);
            start_line(c, ": ", 0);
            item_column += repr_width(c, v.dict->entries[i].key) + 2;
        }
        write_pretty(c, is_dict ? v.dict->entries[i].value : sequence_item(v.list, i), item_column,
                     i == count - 1 ? reserved + (int64_t)strlen(closer) : 1);
    }
    start_line(c, closer, 0);
}

/* `reserved` is the width of what follows on the last line. */
static void write_pretty(context *c, value v, int64_t column, int64_t reserved) {
    jinja_enter(c);
    bool must_break = jinja_is_true(v) && repr_width(c, v) > PAGE_WIDTH - column - reserved;
    if (must_break && v.kind == VALUE_STRING)
        write_long_string(c, v, column, reserved);
    else if (must_break && (v.kind == VALUE_DICT || v.kind == VALUE_LIST || v.kind == VALUE_TUPLE))
        write_one_per_line(c, v, column, reserved);
    else
        jinja_write_repr(c, v);
    jinja_leave(c);
}

static value pretty_print(context *c, const call *a) {
    size_t begin = jinja_begin(c);
    write_pretty(c, with_sorted_keys(c, a->subject), 0, 0);
    return value_string(jinja_end(c, begin));
}

const builtin jinja_layout_filters[] = {
    {"wordwrap", "width? break_long_words? wrapstring? break_on_hyphens?", word_wrap, 0},
    {"pprint", "", pretty_print, 0},
    {0},
};
