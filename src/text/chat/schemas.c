#include "text/chat/schemas.h"

#include <ctype.h>
#include <json-c/json_pointer.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"

static const char *compact_text(json_object *value, size_t *length) {
    return json_object_to_json_string_length(value, JSON_C_TO_STRING_NOSLASHESCAPE, length);
}

/* ---- Definitions ---- */

/* References may fan out, so their copies may add only so many times a schema's own size. */
enum { MAX_GROWTH = 4, MAX_DEPTH = 64 };

typedef struct expansion {
    json_object *root;
    size_t bytes_left;
    json_object *open[MAX_DEPTH]; /* the schemas being copied, outermost first */
    int depth;
    bool has_references, is_partial;
    lathe_error *error;
} expansion;

static const char *const UNIONS[] = {"anyOf", "oneOf", "allOf"};

static bool is_one_of(const char *key, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(key, keys[i]) == 0) return true;
    return false;
}

/* Unlike json_edit_set, reads NULL as JSON's null. */
static lathe_status share(json_object *object, const char *key, json_object *value,
                          lathe_error *error) {
    if (value) return json_edit_set(object, key, json_object_get(value), error);
    return json_object_object_add(object, key, NULL) ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status expand_into(expansion *e, json_object *schema, json_object *out);

static lathe_status expand_member(expansion *e, const char *key, json_object *schema,
                                  json_object *out) {
    if (!json_object_is_type(schema, json_type_object)) return share(out, key, schema, e->error);
    json_object *copy = json_object_new_object();
    TRY(json_edit_set(out, key, copy, e->error));
    return expand_into(e, schema, copy);
}

static lathe_status expand_properties(expansion *e, json_object *properties, json_object *out) {
    if (!json_get_object(out, "properties"))
        TRY(json_edit_set(out, "properties", json_object_new_object(), e->error));
    json_object_object_foreach(properties, name, schema)
        TRY(expand_member(e, name, schema, json_get(out, "properties")));
    return LATHE_OK;
}

static bool is_null_type(json_object *schema) {
    return strcmp(json_get_string(schema, "type", ""), "null") == 0;
}

/* Pydantic and Zod wrap a reference in a union to describe it, or to make it optional. */
static json_object *only_branch(json_object *branches) {
    size_t count = json_length(branches);
    if (count == 0 || count > 2) return NULL;
    json_object *first = json_object_array_get_idx(branches, 0);
    json_object *second = json_object_array_get_idx(branches, 1);
    json_object *only = count == 1 || is_null_type(second) ? first
                        : is_null_type(first)              ? second
                                                           : NULL;
    return json_object_is_type(only, json_type_object) ? only : NULL;
}

static lathe_status expand_reference(expansion *e, const char *reference, json_object *out) {
    e->has_references = true;
    json_object *target = NULL;
    bool fits = *reference == '#' && json_pointer_get(e->root, reference + 1, &target) == 0 &&
                json_object_is_type(target, json_type_object) && e->bytes_left > 0;
    for (int i = 0; fits && i < e->depth; i++) fits = e->open[i] != target;
    size_t bytes = 0;
    if (fits && !compact_text(target, &bytes)) return FAIL_MEMORY(e->error);
    e->bytes_left -= bytes < e->bytes_left ? bytes : e->bytes_left;
    if (fits) return expand_into(e, target, out);
    e->is_partial = true;
    json_object *type = json_get(target, "type");
    return type ? share(out, "type", type, e->error) : LATHE_OK;
}

static lathe_status expand_keyword(expansion *e, const char *key, json_object *value,
                                   json_object *out) {
    static const char *const DROPPED[] = {"$ref", "$defs", "definitions"};
    if (is_one_of(key, DROPPED, COUNT_OF(DROPPED))) return LATHE_OK;
    if (is_one_of(key, UNIONS, COUNT_OF(UNIONS)) && only_branch(value)) {
        if (json_length(value) == 1) return LATHE_OK;
        return json_edit_set(out, "nullable", json_object_new_boolean(true), e->error);
    }
    if (strcmp(key, "properties") == 0 && json_object_is_type(value, json_type_object))
        return expand_properties(e, value, out);
    if (strcmp(key, "items") == 0 && !json_length(value)) return expand_member(e, key, value, out);
    /* Such templates print no other schemas within a schema. */
    size_t length;
    const char *text = compact_text(value, &length);
    if (!text) return FAIL_MEMORY(e->error);
    if (strstr(text, "\"$ref\":")) e->has_references = true;
    if (strstr(text, "\"$ref\":") || strstr(text, "\"properties\":")) e->is_partial = true;
    return share(out, key, value, e->error);
}

/* What the schema says itself goes over what it refers to. */
static lathe_status expand_into(expansion *e, json_object *schema, json_object *out) {
    if (e->depth == MAX_DEPTH) {
        e->has_references = e->is_partial = true;
        return LATHE_OK;
    }
    e->open[e->depth++] = schema;
    const char *reference = json_get_string(schema, "$ref", NULL);
    if (reference) TRY(expand_reference(e, reference, out));
    for (size_t i = 0; i < COUNT_OF(UNIONS); i++) {
        json_object *branch = only_branch(json_get(schema, UNIONS[i]));
        if (branch) TRY(expand_into(e, branch, out));
    }
    json_object_object_foreach(schema, key, value) TRY(expand_keyword(e, key, value, out));
    e->depth--;
    return LATHE_OK;
}

static lathe_status describe_parameters(json_object *function, lathe_error *error) {
    size_t length;
    const char *schema = compact_text(json_get(function, "parameters"), &length);
    const char *about = json_get_string(function, "description", "");
    buffer text = {0};
    if (schema)
        buffer_printf(&text, "%s%sIts parameters, as a JSON Schema: %s", about, *about ? " " : "",
                      schema);
    json_object *description = schema && !text.failed ? json_object_new_string(text.data) : NULL;
    buffer_free(&text);
    return json_edit_set(function, "description", description, error);
}

lathe_status chat_show_definitions(json_object *function, const template_capabilities *capabilities,
                                   lathe_error *error) {
    json_object *parameters = json_get_object(function, "parameters");
    if (!parameters || !capabilities->drops_definitions) return LATHE_OK;
    size_t bytes;
    json_object *copy = compact_text(parameters, &bytes) ? json_object_new_object() : NULL;
    if (!copy) return FAIL_MEMORY(error);
    expansion e = {.root = parameters, .bytes_left = MAX_GROWTH * bytes, .error = error};
    lathe_status status = expand_into(&e, parameters, copy);
    if (status == LATHE_OK && e.has_references) {
        if (e.is_partial || capabilities->drops_nested_fields)
            status = describe_parameters(function, error);
        if (status == LATHE_OK) status = share(function, "parameters", copy, error);
    }
    json_object_put(copy);
    return status;
}

/* ---- The answer's schema ---- */

/* What stays the same whether a schema is pasted as JSON, with any layout, or as Python or YAML. */
static void append_letters(buffer *letters, const char *text) {
    for (; *text; text++)
        if ((uint8_t)*text >= 0x80 || isalnum((uint8_t)*text))
            buffer_append(letters, &(char){(char)tolower((uint8_t)*text)}, 1);
}

static bool is_quoted(const char *schema, json_object *messages, bool *failed) {
    buffer sought = {0}, said = {0};
    append_letters(&sought, schema);
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        if (strcmp(json_get_string(message, "role", ""), "assistant") != 0)
            append_letters(&said, json_get_string(message, "content", ""));
    }
    bool found = sought.data && said.data && strstr(said.data, sought.data);
    *failed |= sought.failed || said.failed;
    buffer_free(&sought);
    buffer_free(&said);
    return found;
}

void chat_ask_for_schema(json_object *schema, json_object *messages, buffer *text) {
    if (!json_object_is_type(schema, json_type_object)) return;
    bool is_object = strcmp(json_get_string(schema, "type", ""), "object") == 0;
    if (json_object_object_length(schema) == is_object) return;
    size_t length;
    const char *json = compact_text(schema, &length);
    text->failed |= !json;
    if (!json || is_quoted(json, messages, &text->failed)) return;
    buffer_append_string(text, "Give your answer as JSON that follows this schema:\n");
    buffer_append(text, json, length);
}
