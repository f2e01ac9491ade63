/* The fields and their order are those of Ollama's template/template.go and api/types.go. */
#include "text/gotemplate/data.h"

#include <inttypes.h>

#include "base/common.h"

static const go_value NIL = {.kind = GO_NIL};

value go_data_member(context *c, value object, const char *key) {
    const value *found = object.kind == VALUE_DICT
                             ? jinja_dict_find(c, object.dict, value_string(text_of(key)))
                             : NULL;
    return found ? *found : value_none();
}

static text text_in(value v) { return v.kind == VALUE_STRING ? v.string : text_of(""); }

text go_data_text(context *c, value object, const char *key) {
    return text_in(go_data_member(c, object, key));
}

static sequence items_in(value v) { return v.kind == VALUE_LIST ? v.list : (sequence){0}; }

/* ---- Building values ---- */

typedef go_value converter(context *c, value v);

static go_value make_slice(context *c, value list, converter *convert, go_type type) {
    size_t count = (size_t)items_in(list).length;
    go_value *items = jinja_allocate(c, count, sizeof *items);
    jinja_enter(c);
    for (size_t i = 0; i < count; i++) items[i] = convert(c, sequence_item(list.list, (int64_t)i));
    jinja_leave(c);
    return (go_value){GO_SLICE, type, list.kind != VALUE_LIST, .count = count, .items = items};
}

static go_value make_map(context *c, value object, converter *convert, go_type type, bool sorts) {
    size_t count = object.kind == VALUE_DICT ? (size_t)object.dict->count : 0;
    entry *entries = jinja_allocate(c, count, sizeof *entries);
    if (count) memcpy(entries, object.dict->entries, count * sizeof *entries);
    if (sorts) jinja_sort(c, entries, (int64_t)count, false);
    go_member *members = jinja_allocate(c, count, sizeof *members);
    jinja_enter(c);
    for (size_t i = 0; i < count; i++)
        members[i] = (go_member){entries[i].key.string, .value = convert(c, entries[i].value)};
    jinja_leave(c);
    return (go_value){GO_MAP, type, object.kind != VALUE_DICT, .count = count, .members = members};
}

static go_value make_struct(context *c, go_type type, const go_member *fields, size_t count) {
    go_member *members =
        memcpy(jinja_allocate(c, count, sizeof *fields), fields, count * sizeof *fields);
    return (go_value){GO_STRUCT, type, .count = count, .members = members};
}

static go_member field(const char *name, const char *json_name, go_value v) {
    return (go_member){text_of(name), v, json_name};
}

static go_value as_string(context *c, value v) {
    (void)c;
    return go_string(text_in(v));
}

static go_value string_at(context *c, value object, const char *key) {
    return go_string(go_data_text(c, object, key));
}

/* Go reads every number of JSON as a float64. Digits that this would change are kept. */
static go_value as_number(context *c, value v) {
    if (v.kind == VALUE_FLOAT) return (go_value){GO_FLOAT, .real = v.real, .digits = v.digits};
    go_value number = {GO_FLOAT, .real = (double)v.integer};
    if (v.integer >= -(1LL << 53) && v.integer <= 1LL << 53) return number;
    size_t begin = jinja_begin(c);
    jinja_printf(c, ORIGIN_USER, "%" PRId64, v.integer);
    number.digits = jinja_end(c, begin).bytes;
    return number;
}

static go_value as_any(context *c, value v) {
    if (v.kind == VALUE_BOOLEAN) return go_bool(v.integer);
    if (is_number(v)) return as_number(c, v);
    if (v.kind == VALUE_STRING) return go_string(v.string);
    if (v.kind == VALUE_LIST) return make_slice(c, v, as_any, GO_PLAIN);
    return v.kind == VALUE_DICT ? make_map(c, v, as_any, GO_PLAIN, true) : NIL;
}

/* The next two are fields that JSON leaves out when they are empty. */

static go_member any_field(context *c, const char *name, value object, const char *key) {
    go_value v = as_any(c, go_data_member(c, object, key));
    return field(name, v.kind == GO_NIL ? NULL : key, v);
}

static go_member list_field(context *c, const char *name, value object, const char *key,
                            converter *convert) {
    go_value v = make_slice(c, go_data_member(c, object, key), convert, GO_PLAIN);
    return field(name, v.count ? key : NULL, v);
}

/* ---- Tools ---- */

static go_value as_property(context *c, value v) {
    value type = go_data_member(c, v, "type"), inner = go_data_member(c, v, "properties");
    go_value types =
        make_slice(c, type.kind == VALUE_STRING ? value_list(sequence_of(&type, 1)) : type,
                   as_string, GO_TYPE_NAMES);
    go_value description = string_at(c, v, "description");
    bool has_inner = inner.kind == VALUE_DICT;
    const go_member fields[] = {
        list_field(c, "AnyOf", v, "anyOf", as_property),
        field("Type", types.count ? "type" : NULL, types),
        any_field(c, "Items", v, "items"),
        field("Description", description.string.length ? "description" : NULL, description),
        list_field(c, "Enum", v, "enum", as_any),
        field("Properties", has_inner ? "properties" : NULL,
              has_inner ? make_map(c, inner, as_property, GO_PRINTS_JSON, false) : NIL),
        list_field(c, "Required", v, "required", as_string),
    };
    return make_struct(c, GO_PROPERTY, fields, COUNT_OF(fields));
}

static go_value as_parameters(context *c, value v) {
    go_value properties =
        make_map(c, go_data_member(c, v, "properties"), as_property, GO_PRINTS_JSON, true);
    go_value *absent = jinja_allocate(c, 1, sizeof *absent);
    *absent = as_property(c, value_none());
    properties.absent = absent;
    const go_member fields[] = {
        field("Type", "type", string_at(c, v, "type")),
        any_field(c, "Defs", v, "$defs"),
        any_field(c, "Items", v, "items"),
        list_field(c, "Required", v, "required", as_string),
        field("Properties", "properties", properties),
    };
    return make_struct(c, GO_PRINTS_JSON, fields, COUNT_OF(fields));
}

/* A function and its parameters print as JSON, as the library's templates expect. Some releases of
 * Ollama print them as Go structs. */
static go_value as_tool(context *c, value v) {
    value function = go_data_member(c, v, "function");
    const go_member inner[] = {
        field("Name", "name", string_at(c, function, "name")),
        field("Description", "description", string_at(c, function, "description")),
        field("Parameters", "parameters",
              as_parameters(c, go_data_member(c, function, "parameters"))),
    };
    const go_member fields[] = {
        field("Type", "type", string_at(c, v, "type")),
        any_field(c, "Items", v, "items"),
        field("Function", "function", make_struct(c, GO_PRINTS_JSON, inner, COUNT_OF(inner))),
    };
    return make_struct(c, GO_PRINTS_JSON, fields, COUNT_OF(fields));
}

go_value go_data_tools(context *c, value tools) {
    return make_slice(c, tools, as_tool, GO_PRINTS_JSON);
}

/* ---- Messages ---- */

static go_member plain_field(const char *name, go_value v) { return field(name, name, v); }

static go_value as_call(context *c, value v) {
    value function = go_data_member(c, v, "function");
    value index = go_data_member(c, function, "index");
    value arguments = go_data_member(c, function, "arguments");
    const go_member inner[] = {
        plain_field("Index", go_int(index.kind == VALUE_INTEGER ? index.integer : 0)),
        plain_field("Name", string_at(c, function, "name")),
        plain_field("Arguments", make_map(c, arguments, as_any, GO_PRINTS_JSON, true)),
    };
    const go_member fields[] = {
        plain_field("ID", string_at(c, v, "id")),
        plain_field("Function", make_struct(c, GO_PLAIN, inner, COUNT_OF(inner))),
    };
    return make_struct(c, GO_PLAIN, fields, COUNT_OF(fields));
}

static text role_at(context *c, sequence messages, int64_t i) {
    return go_data_text(c, sequence_item(messages, i), "role");
}

static text join_contents(context *c, sequence messages) {
    if (messages.length == 1) return go_data_text(c, sequence_item(messages, 0), "content");
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < messages.length; i++) {
        if (i > 0) go_write_mark(c, "\n\n");
        jinja_write(c, go_data_text(c, sequence_item(messages, i), "content"));
    }
    return jinja_end(c, begin);
}

/* Ollama keeps only the first message's calls; here none is lost. */
static go_value join_messages(context *c, sequence neighbours) {
    sequence calls = {0};
    for (int64_t i = 0; i < neighbours.length; i++) {
        sequence own = items_in(go_data_member(c, sequence_item(neighbours, i), "tool_calls"));
        for (int64_t k = 0; k < own.length; k++) jinja_append(c, &calls, sequence_item(own, k));
    }
    value first = sequence_item(neighbours, 0);
    const go_member fields[] = {
        plain_field("Role", string_at(c, first, "role")),
        plain_field("Content", go_string(join_contents(c, neighbours))),
        plain_field("Thinking", string_at(c, first, "reasoning_content")),
        plain_field("Images", (go_value){GO_SLICE, .is_nil = true, .count = 0}),
        plain_field("ToolCalls", make_slice(c, calls.length ? value_list(calls) : value_none(),
                                            as_call, GO_PLAIN)),
        plain_field("ToolName", string_at(c, first, "name")),
        plain_field("ToolCallID", string_at(c, first, "tool_call_id")),
    };
    return make_struct(c, GO_MESSAGE, fields, COUNT_OF(fields));
}

go_value go_data_messages(context *c, value messages) {
    sequence given = items_in(messages);
    go_value *items = jinja_allocate(c, (size_t)given.length, sizeof *items);
    size_t count = 0;
    for (int64_t first = 0, end; first < given.length; first = end) {
        text role = role_at(c, given, first);
        for (end = first + 1; end < given.length && !text_is(role, "tool"); end++)
            if (go_compare_texts(c, role, role_at(c, given, end)) != 0) break;
        items[count++] = join_messages(c, sequence_part(given, first, end - first));
    }
    return (go_value){GO_SLICE, .is_nil = count == 0, .count = count, .items = items};
}

text go_data_system(context *c, value messages) {
    sequence given = items_in(messages), chosen = {0};
    for (int64_t i = 0; i < given.length; i++)
        if (text_is(role_at(c, given, i), "system"))
            jinja_append(c, &chosen, sequence_item(given, i));
    return join_contents(c, chosen);
}
