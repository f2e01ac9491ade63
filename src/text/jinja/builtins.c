/* Finding and calling built-ins; the global functions; the methods of containers. */
#include "text/jinja/builtins.h"

#include "base/common.h"

#include <time.h>

const builtin *jinja_find_builtin(const builtin *table, text name) {
    for (; table->name && name.length > 0; table++)
        if (table->name[0] == name.bytes[0] && text_is(name, table->name)) return table;
    return NULL;
}

const builtin *jinja_find_filter(text name) {
    static const builtin *const TABLES[] = {jinja_text_filters, jinja_sequence_filters,
                                            jinja_number_filters, jinja_layout_filters, NULL};
    const builtin *found = NULL;
    for (size_t i = 0; TABLES[i] && !found; i++) found = jinja_find_builtin(TABLES[i], name);
    return found;
}

static void bind_parameters(context *c, const builtin *b, call *a) {
    int64_t count = 0, keywords_used = 0;
    for (const char *at = b->parameters; *at; count++) {
        text name = {.bytes = at, .length = strcspn(at, "? ")};
        const value *keyword = jinja_dict_find(c, a->keywords, value_string(name));
        if (count < a->positional.length) {
            a->parameters[count] = sequence_item(a->positional, count);
        } else if (keyword) {
            a->parameters[count] = *keyword;
            keywords_used++;
        } else if (at[name.length] != '?') {
            jinja_fail(c, "'%s' needs its argument '%.*s'", b->name, TEXT_ARGUMENTS(name));
        }
        at += name.length + strspn(at + name.length, "? ");
    }
    if (a->positional.length > count || (a->keywords && a->keywords->count > keywords_used))
        jinja_fail(c, "wrong arguments: '%s' takes (%s)", b->name, b->parameters);
}

value jinja_call_builtin(context *c, const builtin *b, call *a) {
    jinja_enter(c);
    a->variant = b->variant;
    if (b->parameters) bind_parameters(c, b, a);
    value result = b->function(c, a);
    jinja_leave(c);
    return result;
}

/* ---- Global functions ---- */

static value make_range(context *c, const call *a) {
    enum { MAX_RANGE = 100000 }; /* the sandbox's own */
    const int64_t largest = INT64_MAX / 8;
    bool has_start = a->positional.length > 1;
    int64_t start = has_start ? jinja_require_integer(c, a->parameters[0]) : 0;
    int64_t stop = jinja_require_integer(c, a->parameters[has_start]);
    int64_t step = integer_or(c, a->parameters[2], 1);
    if (step == 0) jinja_fail(c, "a range's step cannot be zero");
    if (max64(max64(start, stop), step) > largest || min64(min64(start, stop), step) < -largest)
        jinja_fail(c, "a range's bounds are too large");
    int64_t length = max64(0, (stop - start + step + (step > 0 ? -1 : 1)) / step);
    if (length > MAX_RANGE) jinja_fail(c, "a range goes past the limit of %d items", MAX_RANGE);
    return (value){.kind = VALUE_RANGE, .list = {.first = start, .step = step, .length = length}};
}

static void add_entries(context *c, dict *to, const dict *from) {
    for (int64_t i = 0; from && i < from->count; i++)
        jinja_dict_set(c, to, from->entries[i].key, from->entries[i].value);
}

static void add_pairs(context *c, dict *to, sequence pairs) {
    for (int64_t i = 0; i < pairs.length; i++) {
        sequence pair = jinja_iterate(c, sequence_item(pairs, i));
        if (pair.length != 2) jinja_fail(c, "a dict is made from pairs");
        jinja_dict_set(c, to, sequence_item(pair, 0), sequence_item(pair, 1));
    }
}

static value make_mapping(context *c, const call *a) {
    if (a->positional.length > 1) jinja_fail(c, "a mapping takes at most one unnamed argument");
    dict *d = jinja_dict_new(c);
    if (a->positional.length == 1) {
        value source = sequence_item(a->positional, 0);
        jinja_require_defined(c, source);
        if (source.kind == VALUE_DICT)
            add_entries(c, d, source.dict);
        else
            add_pairs(c, d, jinja_iterate(c, source));
    }
    add_entries(c, d, a->keywords);
    return (value){.kind = (value_kind)a->variant, .dict = d};
}

static value make_cycler(context *c, const call *a) {
    if (a->positional.length == 0) jinja_fail(c, "a cycler needs at least one item");
    value cycler = jinja_generator(c, a->positional);
    cycler.kind = VALUE_CYCLER;
    return cycler;
}

static value call_joiner(context *c, const call *a) {
    (void)c;
    cursor *state = a->subject.cursor;
    value separator = sequence_item(state->items, state->position);
    state->position = 1;
    return separator;
}

static value make_joiner(context *c, const call *a) {
    static const builtin JOINER = {"joiner", "", call_joiner, 0};
    value separator = value_or(a->parameters[0], value_string(text_of(", ")));
    value *state = jinja_allocate(c, 1, sizeof *state);
    *state = jinja_generator(c, jinja_pair(c, value_string(text_of("")), separator).list);
    return (value){.kind = VALUE_FUNCTION, .function = {&JOINER, state}};
}

static value raise_exception(context *c, const call *a) {
    text message = jinja_to_text(c, a->parameters[0]);
    jinja_fail(c, "%.*s", TEXT_ARGUMENTS(message));
}

static value strftime_now(context *c, const call *a) {
    text pattern = jinja_require_string(c, a->parameters[0]);
    jinja_spend(c, 32 + (int64_t)pattern.length);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    /* Python adds %f, and its datetime.now() has no time zone to print. */
    size_t begin = jinja_begin(c);
    for (size_t at = 0; at < pattern.length; at++) {
        char code = pattern.bytes[at] == '%' && at + 1 < pattern.length ? pattern.bytes[at + 1] : 0;
        if (code == 'f')
            jinja_printf(c, ORIGIN_TEMPLATE, "%06ld", now.tv_nsec / 1000);
        else if (code != 'z' && code != 'Z')
            jinja_write(c, text_part(pattern, at, at + 1 + (code != 0)));
        at += code != 0;
    }
    pattern = jinja_end(c, begin);
    uint8_t origin = ORIGIN_TEMPLATE;
    for (size_t at = 0; at < pattern.length; at++)
        if (text_origin(pattern, at) > origin) origin = text_origin(pattern, at);
    size_t capacity = 64 * (pattern.length + 1);
    char *bytes = jinja_allocate(c, capacity, 1);
    text result = {.bytes = bytes, .length = strftime(bytes, capacity, pattern.bytes, &local)};
    jinja_write_as(c, result, origin);
    return value_string(jinja_end(c, begin));
}

const builtin jinja_globals[] = {
    {"range", "start stop? step?", make_range, 0},
    {"dict", NULL, make_mapping, VALUE_DICT},
    {"namespace", NULL, make_mapping, VALUE_NAMESPACE},
    {"cycler", NULL, make_cycler, 0},
    {"joiner", "sep?", make_joiner, 0},
    {"raise_exception", "message", raise_exception, 0},
    {"strftime_now", "format", strftime_now, 0},
    {0},
};

/* ---- Methods of containers ---- */

/* Nothing can change a list or dict, so it serves as its own copy. */
static value copy(context *c, const call *a) {
    (void)c;
    return a->subject;
}

static value count_items(context *c, const call *a) {
    int64_t count = 0;
    for (int64_t i = 0; i < a->subject.list.length; i++)
        count += jinja_equal(c, sequence_item(a->subject.list, i), a->parameters[0]);
    return value_integer(count);
}

static value index_of_item(context *c, const call *a) {
    value all = {.kind = VALUE_RANGE, .list = {.step = 1, .length = a->subject.list.length}};
    sequence indexes = jinja_slice(c, all, a->parameters[1], a->parameters[2], value_none()).list;
    for (int64_t i = indexes.first; i < indexes.first + indexes.length; i++)
        if (jinja_equal(c, sequence_item(a->subject.list, i), a->parameters[0]))
            return value_integer(i);
    jinja_fail(c, "index() did not find the item");
}

const builtin jinja_tuple_methods[] = {
    {"count", "value", count_items, 0},
    {"index", "value start? stop?", index_of_item, 0},
    {0},
};

const builtin jinja_list_methods[] = {
    {"count", "value", count_items, 0},
    {"index", "value start? stop?", index_of_item, 0},
    {"copy", "", copy, 0},
    {0},
};

static value dict_get(context *c, const call *a) {
    const value *found = jinja_dict_find(c, a->subject.dict, a->parameters[0]);
    return found ? *found : value_or(a->parameters[1], value_none());
}

static value dict_view(context *c, const call *a) {
    sequence items = jinja_dict_view(c, a->subject.dict, a->variant);
    return (value){.kind = VALUE_VIEW, .view_kind = (uint8_t)a->variant, .list = items};
}

static value dict_from_keys(context *c, const call *a) {
    sequence keys = jinja_iterate(c, a->parameters[0]);
    dict *d = jinja_dict_new(c);
    for (int64_t i = 0; i < keys.length; i++)
        jinja_dict_set(c, d, sequence_item(keys, i), value_or(a->parameters[1], value_none()));
    return value_dict(d);
}

const builtin jinja_dict_methods[] = {
    {"get", "key default?", dict_get, 0},
    {"items", "", dict_view, VIEW_ITEMS},
    {"keys", "", dict_view, VIEW_KEYS},
    {"values", "", dict_view, VIEW_VALUES},
    {"copy", "", copy, 0},
    {"fromkeys", "iterable value?", dict_from_keys, 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};

static value move_cycler(context *c, const call *a) {
    (void)c;
    cursor *state = a->subject.cursor;
    value current = sequence_item(state->items, state->position);
    state->position = a->variant ? (state->position + 1) % state->items.length : 0;
    return a->variant ? current : value_none();
}

const builtin jinja_cycler_methods[] = {
    {"next", "", move_cycler, true},
    {"reset", "", move_cycler, false},
    {0},
};
