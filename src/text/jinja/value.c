#include "text/jinja/value.h"

#include "base/common.h"
#include "text/jinja/interpreter.h"

const char *jinja_type_name(value v) {
    static const char *const NAMES[] = {
        [VALUE_MISSING] = "Undefined",   [VALUE_UNDEFINED] = "Undefined", [VALUE_NONE] = "NoneType",
        [VALUE_BOOLEAN] = "bool",        [VALUE_INTEGER] = "int",         [VALUE_FLOAT] = "float",
        [VALUE_STRING] = "str",          [VALUE_LIST] = "list",           [VALUE_TUPLE] = "tuple",
        [VALUE_RANGE] = "range",         [VALUE_GENERATOR] = "generator", [VALUE_DICT] = "dict",
        [VALUE_NAMESPACE] = "Namespace", [VALUE_LOOP] = "LoopContext",    [VALUE_CYCLER] = "Cycler",
        [VALUE_MACRO] = "Macro",         [VALUE_FUNCTION] = "function",
    };
    static const char *const VIEW_NAMES[] = {"dict_keys", "dict_values", "dict_items"};
    return v.kind == VALUE_VIEW ? VIEW_NAMES[v.view_kind] : NAMES[v.kind];
}

void jinja_require_defined(context *c, value v) {
    if (v.kind != VALUE_UNDEFINED) return;
    if (!v.undefined.owner) jinja_fail(c, "'%.*s' is undefined", TEXT_ARGUMENTS(v.undefined.name));
    jinja_fail(c, "the %s has no attribute or item '%.*s'", v.undefined.owner,
               TEXT_ARGUMENTS(v.undefined.name));
}

static _Noreturn void fail_type(context *c, const char *wanted, value v) {
    jinja_require_defined(c, v);
    jinja_fail(c, "expected %s, not %s", wanted, jinja_type_name(v));
}

int64_t jinja_require_integer(context *c, value v) {
    if (!is_integral(v)) fail_type(c, "an integer", v);
    return v.integer;
}

double jinja_require_number(context *c, value v) {
    if (!is_number(v)) fail_type(c, "a number", v);
    return v.kind == VALUE_FLOAT ? v.real : (double)v.integer;
}

text jinja_require_string(context *c, value v) {
    if (v.kind != VALUE_STRING) fail_type(c, "a string", v);
    return v.string;
}

bool jinja_is_true(value v) {
    switch (v.kind) {
    case VALUE_MISSING:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOLEAN:
    case VALUE_INTEGER: return v.integer != 0;
    case VALUE_FLOAT: return v.real != 0;
    case VALUE_STRING: return v.string.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW: return v.list.length > 0;
    case VALUE_DICT: return v.dict->count > 0;
    default: return true;
    }
}

static int64_t common_prefix(context *c, sequence a, sequence b) {
    jinja_enter(c);
    int64_t i = 0, length = min64(a.length, b.length);
    while (i < length && jinja_equal(c, sequence_item(a, i), sequence_item(b, i))) i++;
    jinja_leave(c);
    return i;
}

static bool dicts_equal(context *c, const dict *a, const dict *b) {
    if (a == b) return true;
    jinja_enter(c);
    bool equal = a->count == b->count;
    for (int64_t i = 0; equal && i < a->count; i++) {
        const value *other = jinja_dict_find(c, b, a->entries[i].key);
        equal = other && jinja_equal(c, a->entries[i].value, *other);
    }
    jinja_leave(c);
    return equal;
}

/* Views of keys and of items compare as sets. */
static bool views_equal(context *c, value a, value b) {
    jinja_enter(c);
    bool equal =
        a.view_kind != VIEW_VALUES && b.view_kind != VIEW_VALUES && a.list.length == b.list.length;
    for (int64_t i = 0; equal && i < a.list.length; i++)
        equal = jinja_operate(c, OP_IN, sequence_item(a.list, i), b).integer;
    jinja_leave(c);
    return equal;
}

bool jinja_equal(context *c, value a, value b) {
    jinja_spend(c, 1);
    if (is_integral(a) && is_integral(b)) return a.integer == b.integer;
    if (is_number(a) && is_number(b))
        return jinja_require_number(c, a) == jinja_require_number(c, b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case VALUE_STRING:
        if (a.string.length == b.string.length) jinja_spend_bytes(c, a.string.length);
        return text_equal(a.string, b.string);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
        return a.list.length == b.list.length && common_prefix(c, a.list, b.list) == a.list.length;
    case VALUE_VIEW: return views_equal(c, a, b);
    case VALUE_DICT: return dicts_equal(c, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_GENERATOR:
    case VALUE_CYCLER: return a.cursor == b.cursor;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition;
    case VALUE_FUNCTION: return a.function.builtin == b.function.builtin;
    default: return true;
    }
}

bool jinja_less(context *c, value a, value b) {
    if (is_integral(a) && is_integral(b)) return a.integer < b.integer;
    if (is_number(a) && is_number(b))
        return jinja_require_number(c, a) < jinja_require_number(c, b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        size_t shared = a.string.length < b.string.length ? a.string.length : b.string.length;
        jinja_spend_bytes(c, shared);
        int order = memcmp(a.string.bytes, b.string.bytes, shared);
        return order ? order < 0 : a.string.length < b.string.length;
    }
    if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE)) {
        int64_t same = common_prefix(c, a.list, b.list);
        if (same == min64(a.list.length, b.list.length)) return a.list.length < b.list.length;
        jinja_enter(c);
        bool less = jinja_less(c, sequence_item(a.list, same), sequence_item(b.list, same));
        jinja_leave(c);
        return less;
    }
    jinja_require_defined(c, a);
    jinja_require_defined(c, b);
    jinja_fail(c, "cannot order %s and %s", jinja_type_name(a), jinja_type_name(b));
}

int64_t jinja_length(context *c, value v) {
    if (is_indexed(v) || v.kind == VALUE_VIEW) return v.list.length;
    switch (v.kind) {
    case VALUE_UNDEFINED: return 0;
    case VALUE_STRING: return jinja_character_count(c, v.string);
    case VALUE_DICT: return v.dict->count;
    case VALUE_LOOP: return jinja_loop_attribute(c, v.loop, text_of("length")).integer;
    default: jinja_fail(c, "%s has no length", jinja_type_name(v));
    }
}

bool jinja_is_iterable(value v) {
    return v.kind == VALUE_UNDEFINED || (v.kind >= VALUE_STRING && v.kind <= VALUE_DICT);
}

static sequence characters_of(context *c, text t) {
    int64_t count = jinja_character_count(c, t);
    value *items = jinja_allocate(c, (size_t)count, sizeof *items);
    size_t at = 0;
    for (int64_t i = 0; i < count; i++) {
        size_t start = at;
        jinja_next_character(t, &at);
        items[i] = value_string(text_part(t, start, at));
    }
    return sequence_of(items, count);
}

sequence jinja_iterate(context *c, value v) {
    if (!jinja_is_iterable(v)) jinja_fail(c, "%s is not iterable", jinja_type_name(v));
    switch (v.kind) {
    case VALUE_UNDEFINED: return (sequence){0};
    case VALUE_STRING: return characters_of(c, v.string);
    case VALUE_DICT: return jinja_dict_view(c, v.dict, VIEW_KEYS);
    case VALUE_GENERATOR: {
        cursor rest = *v.cursor;
        v.cursor->position = rest.items.length;
        return sequence_part(rest.items, rest.position, rest.items.length - rest.position);
    }
    default: return v.list;
    }
}

void jinja_append(context *c, sequence *s, value item) {
    value *items = jinja_grow(c, s->items, (size_t)s->length, sizeof *items);
    items[s->length] = item;
    *s = sequence_of(items, s->length + 1);
}

value jinja_pair(context *c, value first, value second) {
    value *items = jinja_allocate(c, 2, sizeof *items);
    items[0] = first;
    items[1] = second;
    return value_tuple(sequence_of(items, 2));
}

value jinja_generator(context *c, sequence items) {
    cursor *generator = jinja_allocate(c, 1, sizeof *generator);
    generator->items = items;
    return (value){.kind = VALUE_GENERATOR, .cursor = generator};
}

dict *jinja_dict_new(context *c) { return jinja_allocate(c, 1, sizeof(dict)); }

value *jinja_dict_find(context *c, const dict *d, value key) {
    for (int64_t i = 0; d && i < d->count; i++)
        if (jinja_equal(c, d->entries[i].key, key)) return &d->entries[i].value;
    return NULL;
}

void jinja_dict_add(context *c, dict *d, value key, value item) {
    d->entries = jinja_grow(c, d->entries, (size_t)d->count, sizeof *d->entries);
    d->entries[d->count++] = (entry){key, item};
}

void jinja_dict_set(context *c, dict *d, value key, value item) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        jinja_fail(c, "a %s cannot be a key", jinja_type_name(key));
    value *existing = jinja_dict_find(c, d, key);
    if (existing)
        *existing = item;
    else
        jinja_dict_add(c, d, key, item);
}

sequence jinja_dict_view(context *c, const dict *d, int view_kind) {
    value *items = jinja_allocate(c, (size_t)d->count, sizeof *items);
    for (int64_t i = 0; i < d->count; i++) {
        const entry *e = &d->entries[i];
        items[i] = view_kind == VIEW_KEYS     ? e->key
                   : view_kind == VIEW_VALUES ? e->value
                                              : jinja_pair(c, e->key, e->value);
    }
    return sequence_of(items, d->count);
}

/* Not qsort, which is unstable and may hold memory when a failed comparison jumps out of it. */
static void merge_sort(context *c, entry *entries, entry *scratch, int64_t count, bool reverse) {
    if (count < 2) return;
    int64_t half = count / 2;
    merge_sort(c, entries, scratch, half, reverse);
    merge_sort(c, entries + half, scratch, count - half, reverse);
    jinja_spend(c, count);
    memcpy(scratch, entries, (size_t)half * sizeof *entries);
    for (int64_t left = 0, right = half, out = 0; left < half; out++) {
        bool take_right =
            right < count && (reverse ? jinja_less(c, scratch[left].key, entries[right].key)
                                      : jinja_less(c, entries[right].key, scratch[left].key));
        entries[out] = take_right ? entries[right++] : scratch[left++];
    }
}

void jinja_sort(context *c, entry *entries, int64_t count, bool reverse) {
    merge_sort(c, entries, jinja_allocate(c, (size_t)count / 2, sizeof *entries), count, reverse);
}
