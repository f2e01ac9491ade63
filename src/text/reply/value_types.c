#include "text/reply/value_types.h"

#include <ctype.h>
#include <json-c/json_pointer.h>
#include <string.h>

#include "base/common.h"

/* References may form a loop, or fan out, so a search is bounded. Past the bound anything goes. */
enum { WORK_FOR_SEARCH = 1000000, WORK_FOR_VISIT = 1000 }; /* in items of a list */

static const struct {
    const char *name;
    unsigned types;
} TYPE_NAMES[] = {{"string", TYPE_STRING},  {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN},
                  {"integer", TYPE_NUMBER}, {"number", TYPE_NUMBER}, {"array", TYPE_ARRAY},
                  {"object", TYPE_OBJECT}};

static const struct {
    const char *spelling, *json;
    unsigned type;
} WORDS[] = {{"true", "true", TYPE_BOOLEAN},   {"True", "true", TYPE_BOOLEAN},
             {"false", "false", TYPE_BOOLEAN}, {"False", "false", TYPE_BOOLEAN},
             {"null", "null", TYPE_NULL},      {"None", "null", TYPE_NULL}};

/* ---- What a schema allows ---- */

static unsigned types_named(json_object *name) {
    for (size_t i = 0; json_object_is_type(name, json_type_string) && i < COUNT_OF(TYPE_NAMES); i++)
        if (strcmp(json_object_get_string(name), TYPE_NAMES[i].name) == 0)
            return TYPE_NAMES[i].types;
    return TYPE_ANY;
}

static unsigned type_of(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: return TYPE_NULL;
    case json_type_boolean: return TYPE_BOOLEAN;
    case json_type_int:
    case json_type_double: return TYPE_NUMBER;
    case json_type_array: return TYPE_ARRAY;
    case json_type_object: return TYPE_OBJECT;
    default: return TYPE_STRING;
    }
}

static unsigned any_of(json_object *list, unsigned (*types_of)(json_object *)) {
    unsigned types = json_length(list) ? 0 : TYPE_ANY;
    for (size_t i = 0; i < json_length(list); i++)
        types |= types_of(json_object_array_get_idx(list, i));
    return types;
}

static unsigned types_stated(json_object *schema) {
    json_object *type = json_get(schema, "type"), *constant;
    unsigned types = json_length(type) ? any_of(type, types_named) : types_named(type);
    types &= any_of(json_get(schema, "enum"), type_of);
    if (json_object_object_get_ex(schema, "const", &constant)) types &= type_of(constant);
    return json_get_bool(schema, "nullable", false) ? types | TYPE_NULL : types;
}

typedef struct search {
    json_object *root;
    size_t work;
} search;

static unsigned types_allowed(search *s, json_object *schema, const char *key);

static bool may_visit(search *s, json_object *schema) {
    static const char *const LISTS[] = {"type", "enum", "allOf", "anyOf", "oneOf"};
    if (!json_object_is_type(schema, json_type_object) || s->work > WORK_FOR_SEARCH) return false;
    s->work += WORK_FOR_VISIT + strlen(json_get_string(schema, "$ref", ""));
    for (size_t i = 0; i < COUNT_OF(LISTS); i++) s->work += json_length(json_get(schema, LISTS[i]));
    return true;
}

/* A branch that says nothing of `key` gives way to one that does. */
static unsigned types_of_branches(search *s, json_object *branches, const char *key) {
    unsigned types = 0;
    for (size_t i = 0; i < json_length(branches); i++) {
        unsigned each = types_allowed(s, json_object_array_get_idx(branches, i), key);
        if (each != TYPE_ANY || !key) types |= each;
    }
    return types ? types : TYPE_ANY;
}

/* Of the schema's member `key` or, with none, of its own value. */
static unsigned types_allowed(search *s, json_object *schema, const char *key) {
    if (!may_visit(s, schema)) return TYPE_ANY;
    json_object *member = key ? json_get(json_get(schema, "properties"), key) : NULL;
    if (key && !member) member = json_get(schema, "additionalProperties");
    unsigned types = key ? types_allowed(s, member, NULL) : types_stated(schema);

    const char *reference = json_get_string(schema, "$ref", "");
    json_object *target, *all = json_get(schema, "allOf");
    if (*reference == '#' && json_pointer_get(s->root, reference + 1, &target) == 0)
        types &= types_allowed(s, target, key);
    for (size_t i = 0; i < json_length(all); i++)
        types &= types_allowed(s, json_object_array_get_idx(all, i), key);
    return types & types_of_branches(s, json_get(schema, "anyOf"), key) &
           types_of_branches(s, json_get(schema, "oneOf"), key);
}

unsigned value_types_of_parameter(json_object *parameters, const char *key) {
    unsigned types = types_allowed(&(search){.root = parameters}, parameters, key);
    return types ? types : TYPE_ANY;
}

/* ---- What a text is ---- */

unsigned value_types_starting(span text) {
    if (text.length == 0) return TYPE_ANY & ~(unsigned)TYPE_STRING;
    char first = text.data[0];
    if (first == '{') return TYPE_OBJECT;
    if (first == '[') return TYPE_ARRAY;
    if (first == '-' || isdigit((uint8_t)first)) return TYPE_NUMBER;
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        if (text.length <= strlen(WORDS[i].spelling) &&
            memcmp(text.data, WORDS[i].spelling, text.length) == 0)
            return WORDS[i].type;
    return 0;
}

/* json-c takes NaN, "1." and more that the callers' parsers would not, so JSON is checked here.
 * Each of these moves `text` past what it finds. */
static bool skip_one_of(span *text, const char *bytes) {
    if (text->length == 0 || !text->data[0] || !strchr(bytes, text->data[0])) return false;
    *text = span_from(*text, 1);
    return true;
}

static bool skip_run_of(span *text, const char *bytes) {
    size_t before = text->length;
    while (skip_one_of(text, bytes)) continue;
    return text->length < before;
}

static bool skip_sign(span *text, const char *sign) {
    skip_run_of(text, " \t\r\n");
    return skip_one_of(text, sign);
}

static bool skip_word(span *text, const char *word) {
    size_t length = strlen(word);
    if (text->length < length || memcmp(text->data, word, length) != 0) return false;
    *text = span_from(*text, length);
    return true;
}

static bool skip_number(span *text) {
    const char *digits = "0123456789";
    skip_one_of(text, "-");
    if (!skip_one_of(text, "0") && !skip_run_of(text, digits)) return false;
    if (skip_one_of(text, ".") && !skip_run_of(text, digits)) return false;
    if (!skip_one_of(text, "eE")) return true;
    skip_one_of(text, "+-");
    return skip_run_of(text, digits);
}

/* From just past the opening quote. */
static bool skip_string(span *text) {
    while (!skip_one_of(text, "\"")) {
        if (text->length == 0 || (uint8_t)text->data[0] < ' ') return false;
        if (skip_word(text, "\\u")) {
            for (int i = 0; i < 4; i++)
                if (!skip_one_of(text, "0123456789abcdefABCDEF")) return false;
        } else if (skip_one_of(text, "\\")) {
            if (!skip_one_of(text, "\"\\/bfnrt")) return false;
        } else {
            *text = span_from(*text, 1);
        }
    }
    return true;
}

static bool skip_value(span *text, int depth) {
    if (skip_sign(text, "\"")) return skip_string(text);
    bool is_object = skip_one_of(text, "{");
    if (!is_object && !skip_one_of(text, "["))
        return skip_word(text, "true") || skip_word(text, "false") || skip_word(text, "null") ||
               skip_number(text);
    const char *close = is_object ? "}" : "]";
    if (skip_sign(text, close)) return true;
    do {
        if (is_object && !(skip_sign(text, "\"") && skip_string(text) && skip_sign(text, ":")))
            return false;
        if (depth == JSON_MAX_DEPTH || !skip_value(text, depth + 1)) return false;
    } while (skip_sign(text, ","));
    return skip_sign(text, close);
}

bool value_append_typed(buffer *json, span text, unsigned types) {
    for (size_t i = 0; i < COUNT_OF(WORDS); i++) {
        span rest = text;
        if (!(types & WORDS[i].type) || !skip_word(&rest, WORDS[i].spelling) || rest.length)
            continue;
        buffer_append_string(json, WORDS[i].json);
        return true;
    }
    span rest = text;
    if (!(value_types_starting(text) & types) || !skip_value(&rest, 0) || rest.length) return false;
    buffer_append(json, text.data, text.length);
    return true;
}
