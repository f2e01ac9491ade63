#include "text/gotemplate/value.h"

#include <utf8proc.h>

#include "base/common.h"

const char *go_type_name(go_value v) {
    static const char *const NAMES[] = {
        [GO_NO_VALUE] = "nil", [GO_NIL] = "nil",       [GO_BOOL] = "bool",
        [GO_INT] = "int",      [GO_FLOAT] = "float64", [GO_STRING] = "string",
        [GO_SLICE] = "slice",  [GO_MAP] = "map",       [GO_STRUCT] = "struct"};
    return NAMES[v.kind];
}

bool go_is_true(go_value v) {
    switch (v.kind) {
    case GO_NO_VALUE:
    case GO_NIL: return false;
    case GO_BOOL:
    case GO_INT: return v.integer != 0;
    case GO_FLOAT: return v.real != 0;
    case GO_STRING: return v.string.length > 0;
    case GO_SLICE:
    case GO_MAP: return v.count > 0;
    case GO_STRUCT: break;
    }
    return true;
}

int32_t go_next_character(text t, size_t *at) {
    int32_t character;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)t.bytes + *at,
                                             (utf8proc_ssize_t)(t.length - *at), &character);
    *at += size > 0 ? (size_t)size : 1;
    return size > 0 ? character : -1;
}

int go_compare_texts(context *c, text a, text b) {
    size_t shared = a.length < b.length ? a.length : b.length;
    jinja_spend_bytes(c, shared);
    int order = memcmp(a.bytes, b.bytes, shared);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

const go_value *go_find_member(context *c, go_value v, text name) {
    for (size_t i = 0; i < v.count; i++)
        if (go_compare_texts(c, v.members[i].name, name) == 0) return &v.members[i].value;
    return NULL;
}

go_value go_map_item(context *c, go_value map, text key) {
    const go_value *item = go_find_member(c, map, key);
    return item ? *item : map.absent ? *map.absent : (go_value){.kind = GO_NIL};
}

static const char *typescript_name(text json_type) {
    static const char *const NAMES[][2] = {{"string", "string"},
                                           {"number", "number"},
                                           {"integer", "number"},
                                           {"array", "any[]"},
                                           {"object", "Record<string, any>"},
                                           {"boolean", "boolean"},
                                           {"null", "null"}};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (text_is(json_type, NAMES[i][0])) return NAMES[i][1];
    return "any";
}

text go_typescript_type(context *c, go_value property) {
    if (property.type != GO_PROPERTY) return text_of("any");
    go_value choices = go_field(c, property, text_of("AnyOf"));
    if (!choices.count) choices = go_field(c, property, text_of("Type"));
    if (!choices.count) return text_of("any");
    jinja_enter(c);
    size_t begin = jinja_begin(c);
    for (size_t i = 0; i < choices.count; i++) {
        go_value choice = choices.items[i];
        if (i > 0) go_write_mark(c, " | ");
        if (choice.kind == GO_STRING)
            go_write_mark(c, typescript_name(choice.string));
        else
            jinja_write(c, go_typescript_type(c, choice));
    }
    jinja_leave(c);
    return jinja_end(c, begin);
}

go_value go_field(context *c, go_value v, text name) {
    if (v.kind == GO_NO_VALUE) return v;
    if (v.type == GO_PROPERTY && text_is(name, "ToTypeScriptType"))
        return go_string(go_typescript_type(c, v));
    if ((v.type == GO_PRINTS_JSON || v.type == GO_TYPE_NAMES) && text_is(name, "String")) {
        size_t begin = jinja_begin(c);
        go_write_value(c, v);
        return go_string(jinja_end(c, begin));
    }
    if (v.kind == GO_MAP) return go_map_item(c, v, name);
    const go_value *field = v.kind == GO_STRUCT ? go_find_member(c, v, name) : NULL;
    if (!field) jinja_fail(c, "this %s has no field %.*s", go_type_name(v), TEXT_ARGUMENTS(name));
    return *field;
}
