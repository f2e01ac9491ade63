/* Filters over sequences and mappings. */
#include "base/common.h"
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

#include <ctype.h>

static const value NO_DEFAULT = {.kind = VALUE_MISSING};

static sequence items_of(context *c, const call *a) {
    sequence items = jinja_iterate(c, a->subject);
    jinja_spend(c, items.length);
    return items;
}

/* Takes the text before the next separator off `rest`. False after the last part. */
static bool take_part(context *c, text *rest, const char *separator, text *part) {
    size_t end = jinja_find(c, *rest, text_of(separator), 0);
    *part = text_part(*rest, 0, end == NOT_FOUND ? rest->length : end);
    if (end != NOT_FOUND) *rest = text_part(*rest, end + 1, rest->length);
    return end != NOT_FOUND;
}

/* Follows a path such as "function.arguments.0". With no path, the item itself. */
static value follow(context *c, value item, value path, value fallback) {
    if (!is_given(path)) return item;
    if (path.kind != VALUE_STRING) return jinja_item(c, item, path);
    for (bool more = true; more;) {
        text part;
        more = take_part(c, &path.string, ".", &part);
        int64_t index;
        bool is_index = part.length > 0 && isdigit((uint8_t)part.bytes[0]) &&
                        jinja_parse_integer(c, part, 10, &index);
        item = jinja_item(c, item, is_index ? value_integer(index) : value_string(part));
        if (item.kind == VALUE_UNDEFINED && is_given(fallback)) item = fallback;
    }
    return item;
}

static value comparable(context *c, value v, value case_sensitive) {
    if (v.kind != VALUE_STRING || jinja_is_true(case_sensitive)) return v;
    return value_string(jinja_change_case(c, v.string, CASE_LOWER));
}

static value length(context *c, const call *a) {
    return value_integer(jinja_length(c, a->subject));
}

static value to_list(context *c, const call *a) { return value_list(jinja_iterate(c, a->subject)); }

static value end_item(context *c, const call *a) {
    value v = a->subject;
    if (v.kind == VALUE_STRING) return jinja_item(c, v, value_integer(a->variant));
    sequence items = jinja_iterate(c, v);
    if (items.length == 0) return value_undefined(text_of(a->variant ? "-1" : "0"), "sequence");
    if (v.kind == VALUE_GENERATOR) v.cursor->position -= items.length - 1;
    return sequence_item(items, a->variant ? items.length - 1 : 0);
}

static value random_item(context *c, const call *a) {
    sequence items = jinja_iterate(c, a->subject);
    if (items.length == 0) return value_undefined(text_of("0"), "sequence");
    uint64_t nanoseconds = (uint64_t)(seconds_now() * 1e9);
    uint64_t mixed = (uint32_t)(nanoseconds ^ (nanoseconds >> 11));
    return sequence_item(items, (int64_t)(mixed % (uint64_t)items.length));
}

static value reverse(context *c, const call *a) {
    if (a->subject.kind == VALUE_STRING)
        return jinja_slice(c, a->subject, value_none(), value_none(), value_integer(-1));
    sequence reversed = sequence_reversed(jinja_iterate(c, a->subject));
    return a->subject.kind == VALUE_GENERATOR ? value_list(reversed) : jinja_generator(c, reversed);
}

static value join(context *c, const call *a) {
    text separator = jinja_to_text(c, value_or(a->parameters[0], value_string(text_of(""))));
    sequence items = items_of(c, a);
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < items.length; i++) {
        if (i > 0) jinja_write(c, separator);
        jinja_write_value(c, follow(c, sequence_item(items, i), a->parameters[1], NO_DEFAULT));
    }
    return value_string(jinja_end(c, begin));
}

static value sum(context *c, const call *a) {
    sequence items = items_of(c, a);
    value total = value_or(a->parameters[1], value_integer(0));
    for (int64_t i = 0; i < items.length; i++)
        total = jinja_operate(c, OP_ADD, total,
                              follow(c, sequence_item(items, i), a->parameters[0], NO_DEFAULT));
    return total;
}

/* Each item under the key that the `case_sensitive` and `attribute` arguments give it. */
static entry *keyed(context *c, sequence items, value case_sensitive, value path, value fallback) {
    entry *entries = jinja_allocate(c, (size_t)items.length, sizeof *entries);
    for (int64_t i = 0; i < items.length; i++) {
        value item = sequence_item(items, i);
        entries[i] = (entry){comparable(c, follow(c, item, path, fallback), case_sensitive), item};
    }
    return entries;
}

static value extreme(context *c, const call *a) {
    sequence items = items_of(c, a);
    if (items.length == 0) return value_undefined(text_of("0"), "sequence");
    const entry *entries = keyed(c, items, a->parameters[0], a->parameters[1], NO_DEFAULT);
    const entry *best = entries;
    for (int64_t i = 1; i < items.length; i++)
        if (jinja_operate(c, (operation)a->variant, entries[i].key, best->key).integer)
            best = &entries[i];
    return best->value;
}

static value unique(context *c, const call *a) {
    sequence items = items_of(c, a);
    const entry *entries = keyed(c, items, a->parameters[0], a->parameters[1], NO_DEFAULT);
    dict seen = {0};
    for (int64_t i = 0; i < items.length; i++)
        if (!jinja_dict_find(c, &seen, entries[i].key))
            jinja_dict_add(c, &seen, entries[i].key, entries[i].value);
    return jinja_generator(c, jinja_dict_view(c, &seen, VIEW_VALUES));
}

static value sorted_values(context *c, entry *entries, int64_t count, value reversed) {
    jinja_sort(c, entries, count, jinja_is_true(reversed));
    return value_list(jinja_dict_view(c, &(dict){entries, count}, VIEW_VALUES));
}

/* `paths` may name several attributes between commas. */
static value sort_key(context *c, value item, value paths, value case_sensitive) {
    sequence keys = {0};
    for (bool more = true; more;) {
        value path = paths;
        more = paths.kind == VALUE_STRING && take_part(c, &paths.string, ",", &path.string);
        jinja_append(c, &keys, comparable(c, follow(c, item, path, NO_DEFAULT), case_sensitive));
    }
    return value_list(keys);
}

static value sort(context *c, const call *a) {
    sequence items = items_of(c, a);
    entry *entries = jinja_allocate(c, (size_t)items.length, sizeof *entries);
    for (int64_t i = 0; i < items.length; i++) {
        value item = sequence_item(items, i);
        entries[i] = (entry){sort_key(c, item, a->parameters[2], a->parameters[1]), item};
    }
    return sorted_values(c, entries, items.length, a->parameters[0]);
}

static sequence pairs_of(context *c, value v) {
    jinja_require_defined(c, v);
    if (v.kind != VALUE_DICT) jinja_fail(c, "expected a mapping, not %s", jinja_type_name(v));
    return jinja_dict_view(c, v.dict, VIEW_ITEMS);
}

static value pairs(context *c, const call *a) {
    bool is_undefined = a->subject.kind == VALUE_UNDEFINED;
    return jinja_generator(c, is_undefined ? (sequence){0} : pairs_of(c, a->subject));
}

static value dict_sort(context *c, const call *a) {
    sequence items = pairs_of(c, a->subject);
    text by = jinja_to_text(c, value_or(a->parameters[1], value_string(text_of("key"))));
    if (!text_is(by, "key") && !text_is(by, "value")) jinja_fail(c, "sort by 'key' or 'value'");
    value position = value_integer(text_is(by, "value"));
    return sorted_values(c, keyed(c, items, a->parameters[0], position, NO_DEFAULT), items.length,
                         a->parameters[2]);
}

static value group_by(context *c, const call *a) {
    sequence items = items_of(c, a), groups = {0};
    value path = a->parameters[0], fallback = a->parameters[1];
    entry *entries = keyed(c, items, a->parameters[2], path, fallback);
    sequence sorted = sorted_values(c, entries, items.length, value_boolean(false)).list;
    for (int64_t start = 0, end; start < items.length; start = end) {
        end = start + 1;
        while (end < items.length && jinja_equal(c, entries[start].key, entries[end].key)) end++;
        value group = jinja_pair(c, follow(c, entries[start].value, path, fallback),
                                 value_list(sequence_part(sorted, start, end - start)));
        group.is_group = true;
        jinja_append(c, &groups, group);
    }
    return value_list(groups);
}

static value padded(context *c, sequence items, value fill, int64_t count) {
    if (!is_given(fill) || count <= 0) return value_list(items);
    value padding =
        jinja_operate(c, OP_MULTIPLY, value_list(sequence_of(&fill, 1)), value_integer(count));
    return jinja_operate(c, OP_ADD, value_list(items), padding);
}

static int64_t positive_count(context *c, value v) {
    int64_t count = jinja_require_integer(c, v);
    if (count < 1) jinja_fail(c, "the count must be positive");
    return count;
}

static value batch(context *c, const call *a) {
    sequence items = items_of(c, a), rows = {0};
    int64_t size = positive_count(c, a->parameters[0]);
    for (int64_t start = 0; start < items.length;) {
        sequence row = sequence_part(items, start, min64(size, items.length - start));
        jinja_append(c, &rows, padded(c, row, a->parameters[1], size - row.length));
        start += row.length;
    }
    return jinja_generator(c, rows);
}

static value columns(context *c, const call *a) {
    sequence items = items_of(c, a), result = {0};
    int64_t count = positive_count(c, a->parameters[0]);
    for (int64_t i = 0, start = 0; i < count; i++) {
        bool is_longer = i < items.length % count;
        sequence column = sequence_part(items, start, items.length / count + is_longer);
        jinja_append(c, &result, padded(c, column, a->parameters[1], !is_longer));
        start += column.length;
    }
    return jinja_generator(c, result);
}

/* Applies the filter or test that argument number `index` names, with the arguments after it. */
static value apply_named(context *c, const call *a, int64_t index, bool is_test, value item) {
    text name = jinja_require_string(c, sequence_item(a->positional, index));
    const builtin *b = is_test ? jinja_find_builtin(jinja_tests, name) : jinja_find_filter(name);
    if (!b) jinja_fail(c, "no %s named '%.*s'", is_test ? "test" : "filter", TEXT_ARGUMENTS(name));
    sequence rest = sequence_part(a->positional, index + 1, a->positional.length - index - 1);
    call inner = {.subject = item, .positional = rest, .keywords = a->keywords};
    return jinja_call_builtin(c, b, &inner);
}

static value map(context *c, const call *a) {
    sequence items = jinja_is_true(a->subject) ? items_of(c, a) : (sequence){0}, result = {0};
    const value *path = jinja_dict_find(c, a->keywords, value_string(text_of("attribute")));
    const value *fallback = jinja_dict_find(c, a->keywords, value_string(text_of("default")));
    for (int64_t i = 0; i < items.length; i++) {
        value item = sequence_item(items, i);
        if (a->positional.length > 0)
            item = apply_named(c, a, 0, false, item);
        else if (path)
            item = follow(c, item, *path, fallback ? *fallback : NO_DEFAULT);
        else
            jinja_fail(c, "'map' needs a filter or an attribute");
        jinja_append(c, &result, item);
    }
    return jinja_generator(c, result);
}

enum { KEEP_PASSING = 1, BY_ATTRIBUTE = 2 };

static value select_items(context *c, const call *a) {
    sequence items = jinja_is_true(a->subject) ? items_of(c, a) : (sequence){0}, result = {0};
    int64_t test_index = (a->variant & BY_ATTRIBUTE) != 0;
    if (a->positional.length < test_index) jinja_fail(c, "the attribute's name is missing");
    for (int64_t i = 0; i < items.length; i++) {
        value item = sequence_item(items, i), tested = item;
        if (test_index) tested = follow(c, item, sequence_item(a->positional, 0), NO_DEFAULT);
        if (a->positional.length > test_index) tested = apply_named(c, a, test_index, true, tested);
        if (jinja_is_true(tested) == (a->variant & KEEP_PASSING)) jinja_append(c, &result, item);
    }
    return jinja_generator(c, result);
}

const builtin jinja_sequence_filters[] = {
    {"length", "", length, 0},
    {"count", "", length, 0},
    {"list", "", to_list, 0},
    {"items", "", pairs, 0},
    {"first", "", end_item, 0},
    {"last", "", end_item, -1},
    {"random", "", random_item, 0},
    {"reverse", "", reverse, 0},
    {"join", "d? attribute?", join, 0},
    {"sum", "attribute? start?", sum, 0},
    {"min", "case_sensitive? attribute?", extreme, OP_LESS},
    {"max", "case_sensitive? attribute?", extreme, OP_GREATER},
    {"unique", "case_sensitive? attribute?", unique, 0},
    {"sort", "reverse? case_sensitive? attribute?", sort, 0},
    {"dictsort", "case_sensitive? by? reverse?", dict_sort, 0},
    {"groupby", "attribute default? case_sensitive?", group_by, 0},
    {"batch", "linecount fill_with?", batch, 0},
    {"slice", "slices fill_with?", columns, 0},
    {"map", NULL, map, 0},
    {"select", NULL, select_items, KEEP_PASSING},
    {"reject", NULL, select_items, 0},
    {"selectattr", NULL, select_items, BY_ATTRIBUTE | KEEP_PASSING},
    {"rejectattr", NULL, select_items, BY_ATTRIBUTE},
    {0},
};
