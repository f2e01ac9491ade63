/* What each keyword of JSON Schema asks, from draft 4 to 2020-12. Any other is an annotation. */
#include <math.h>
#include <string.h>

#include "base/common.h"
#include "text/grammar/schema/condition.h"

/* Of a tuple, or of a constant array. It bounds the depth of the matcher's recursion. */
enum { MAX_TUPLE_ITEMS = 1000 };

/* One keyword of one schema. */
typedef struct reading {
    schema_reader *r;
    json_object *schema, *value;
    unsigned types; /* those that the keyword speaks of */
} reading;

static condition *unenforced(reading k, const char *reason) {
    return condition_unenforced(k.r, k.types, reason);
}

static bool has(reading k, const char *keyword) { return json_get(k.schema, keyword) != NULL; }
static bool is_keyword(reading k, const char *keyword) {
    return strcmp(k.r->keyword, keyword) == 0;
}
static bool is_array(json_object *value) { return json_object_is_type(value, json_type_array); }
static bool is_object(json_object *value) { return json_object_is_type(value, json_type_object); }
static bool is_string(json_object *value) { return json_object_is_type(value, json_type_string); }

static condition *subschema(reading k, json_object *schema, const char *key) {
    const site *here = k.r->where;
    return condition_of_schema(k.r, schema, (site){here, k.r->keyword, key, here->resource});
}

static condition *subschema_at(reading k, size_t index) {
    return subschema(k, json_object_array_get_idx(k.value, index),
                     workspace_print(k.r->w, "%zu", index));
}

static condition *sibling(reading k, const char *keyword) {
    const site *here = k.r->where;
    if (!has(k, keyword)) return k.r->always;
    return condition_of_schema(k.r, json_get(k.schema, keyword),
                               (site){here, keyword, NULL, here->resource});
}

static condition *both(reading k, condition *a, condition *b) {
    return condition_of_pair(k.r, CONDITION_ALL, a, b);
}

static condition *read_unsupported(reading k) { return unenforced(k, "it is not supported"); }

/* ---- Any type ---- */

static unsigned types_named(json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; is_string(name) && i < COUNT_OF(NAMES); i++)
        if (strcmp(json_object_get_string(name), NAMES[i].name) == 0) return NAMES[i].types;
    return 0;
}

static condition *read_type(reading k) {
    unsigned types = 0;
    for (size_t i = 0; i < (is_array(k.value) ? json_length(k.value) : 1); i++) {
        unsigned each =
            types_named(is_array(k.value) ? json_object_array_get_idx(k.value, i) : k.value);
        if (!each)
            return unenforced(k, "the types are null, boolean, integer, number, string, array "
                                 "and object");
        types |= each;
    }
    return condition_of_types(k.r, types);
}

static condition *one_of_values(reading k, value_list values);

static condition *equal_to(reading k, json_object *value) {
    return one_of_values(k, (value_list){&value, 1, 1});
}

static condition *equal_to_array(reading k, json_object *array) {
    int32_t count = (int32_t)json_length(array);
    if (count > MAX_TUPLE_ITEMS) return unenforced(k, "an array in it has over 1,000 items");
    condition_list parts = {0};
    LIST_ADD(k.r->w, parts, condition_of_types(k.r, TYPE_ARRAY));
    LIST_ADD(k.r->w, parts, condition_of_count(k.r, TYPE_ARRAY, count, count));
    for (int32_t i = 0; i < count; i++)
        LIST_ADD(k.r->w, parts,
                 condition_of_items(k.r, i, i, equal_to(k, json_object_array_get_idx(array, i))));
    return condition_of_list(k.r, CONDITION_ALL, parts);
}

static condition *equal_to_object(reading k, json_object *object) {
    workspace *w = k.r->w;
    condition_list parts = {0};
    LIST_ADD(w, parts, condition_of_types(k.r, TYPE_OBJECT));
    LIST_ADD(w, parts, condition_of_count(k.r, TYPE_OBJECT, 0, json_object_object_length(object)));
    json_object_object_foreach(object, name, member) {
        LIST_ADD(w, parts, condition_of_property(k.r, span_of(name), equal_to(k, member)));
        LIST_ADD(w, parts, condition_of_required(k.r, span_of(name)));
    }
    LIST_ADD(w, parts, condition_new(k.r, (condition){CONDITION_DECLARED, .types = TYPE_OBJECT}));
    return condition_of_list(k.r, CONDITION_ALL, parts);
}

static condition *listed(reading k, unsigned types, value_list values) {
    return both(k, condition_of_types(k.r, types),
                condition_new(k.r, (condition){CONDITION_LISTED, types, .values = values}));
}

static condition *one_of_values(reading k, value_list values) {
    workspace *w = k.r->w;
    condition_list ways = {0};
    value_list strings = {0}, numbers = {0};
    unsigned types = 0;
    for (uint32_t i = 0; i < values.count; i++) {
        json_object *value = values.items[i];
        switch (json_object_get_type(value)) {
        case json_type_null: types |= TYPE_NULL; break;
        case json_type_boolean:
            types |= json_object_get_boolean(value) ? TYPE_TRUE : TYPE_FALSE;
            break;
        case json_type_string: LIST_ADD(w, strings, value); break;
        case json_type_array: LIST_ADD(w, ways, equal_to_array(k, value)); break;
        case json_type_object: LIST_ADD(w, ways, equal_to_object(k, value)); break;
        default:
            if (!isfinite(number_value(value)) || number_is_clipped(value, 1) ||
                number_is_clipped(value, -1))
                return unenforced(k, "a number in it is too large");
            LIST_ADD(w, numbers, value);
        }
    }
    if (types) LIST_ADD(w, ways, condition_of_types(k.r, types));
    if (strings.count) LIST_ADD(w, ways, listed(k, TYPE_STRING, strings));
    if (numbers.count) LIST_ADD(w, ways, listed(k, TYPE_NUMBER, numbers));
    return condition_of_list(k.r, CONDITION_ANY, ways);
}

static condition *read_const(reading k) { return equal_to(k, k.value); }

static condition *read_enum(reading k) {
    if (!is_array(k.value)) return unenforced(k, "it must be an array");
    value_list values = {0};
    for (size_t i = 0; i < json_length(k.value); i++)
        LIST_ADD(k.r->w, values, json_object_array_get_idx(k.value, i));
    return one_of_values(k, values);
}

static condition *read_reference(reading k) {
    if (!is_string(k.value)) return unenforced(k, "it must be a string");
    return reference_follow(k.r, json_object_get_string(k.value));
}

static condition *read_branches(reading k) {
    if (!is_array(k.value)) return unenforced(k, "it must be an array");
    condition_list branches = {0};
    for (size_t i = 0; i < json_length(k.value); i++)
        LIST_ADD(k.r->w, branches, subschema_at(k, i));
    if (is_keyword(k, "allOf")) return condition_of_list(k.r, CONDITION_ALL, branches);
    bool is_exclusive = is_keyword(k, "oneOf") && k.r->rigour != RIGOUR_OUTLINE;
    return condition_of_list(k.r, is_exclusive ? CONDITION_ONE : CONDITION_ANY, branches);
}

static condition *read_not(reading k) { return condition_not(k.r, subschema(k, k.value, NULL)); }

static condition *read_if(reading k) {
    if (!has(k, "then") && !has(k, "else")) return k.r->always;
    condition *test = subschema(k, k.value, NULL);
    return condition_of_pair(k.r, CONDITION_ANY, both(k, test, sibling(k, "then")),
                             both(k, condition_not(k.r, test), sibling(k, "else")));
}

static condition *read_count(reading k) {
    double count = json_is_number(k.value) ? json_object_get_double(k.value) : -1;
    if (!(count >= 0) || count != floor(count))
        return unenforced(k, "it must be a whole number, 0 or more");
    if (strncmp(k.r->keyword, "max", 3) == 0)
        return condition_of_count(k.r, k.types, 0, (int32_t)fmin(count, UNLIMITED));
    if (count >= UNLIMITED) return unenforced(k, "it is too large");
    return condition_of_count(k.r, k.types, (int32_t)count, UNLIMITED);
}

/* ---- Numbers and strings ---- */

static condition *read_bound(reading k) {
    bool is_low = is_keyword(k, "minimum") || is_keyword(k, "exclusiveMinimum");
    bool is_exclusive = !is_keyword(k, "minimum") && !is_keyword(k, "maximum");
    /* In draft 4, "exclusiveMinimum" is a flag on "minimum". */
    if (is_exclusive && json_object_is_type(k.value, json_type_boolean)) return k.r->always;
    is_exclusive |=
        json_get_bool(k.schema, is_low ? "exclusiveMinimum" : "exclusiveMaximum", false);
    if (!json_is_number(k.value)) return unenforced(k, "it must be a number");
    if (number_value(k.value) == (is_low ? -INFINITY : INFINITY)) return k.r->always;
    if (!isfinite(number_value(k.value)) || number_is_clipped(k.value, is_low ? 1 : -1))
        return unenforced(k, "it is too large");
    return condition_new(k.r, (condition){is_low ? CONDITION_MINIMUM : CONDITION_MAXIMUM,
                                          TYPE_NUMBER, .bound = {k.value, is_exclusive}});
}

static condition *read_multiple(reading k) {
    if (!json_is_number(k.value) || !isfinite(number_value(k.value)) || number_value(k.value) <= 0)
        return unenforced(k, "it must be a number above 0");
    return condition_new(k.r, (condition){CONDITION_MULTIPLE, TYPE_NUMBER, .json = k.value});
}

static condition *read_pattern(reading k) {
    if (!is_string(k.value)) return unenforced(k, "it must be a string");
    const counted_text *text = compiler_try_counted_regex(k.r->c, span_of_json(k.value), true);
    if (!text) return unenforced(k, k.r->w->failure.message);
    return both(
        k,
        condition_new(k.r, (condition){CONDITION_PATTERN, TYPE_STRING, .language = text->language}),
        condition_of_count(k.r, TYPE_STRING, text->length.min, text->length.max));
}

static condition *read_format(reading k) {
    enum { MAX_HOSTNAME_LENGTH = 253 };
    if (!is_string(k.value)) return unenforced(k, "it must be a string");
    const char *name = json_object_get_string(k.value), *pattern = format_pattern(name);
    /* An unknown format is an annotation. Zod defines "time" by a pattern, with no offset. */
    if (!pattern || (has(k, "pattern") && strcmp(name, "time") == 0)) return k.r->always;
    condition *format =
        condition_new(k.r, (condition){CONDITION_FORMAT, TYPE_STRING, .json = k.value,
                                       .language = compiler_regex(k.r->c, pattern)});
    if (!strstr(name, "hostname")) return format;
    return both(k, format, condition_of_count(k.r, TYPE_STRING, 0, MAX_HOSTNAME_LENGTH));
}

/* ---- Arrays ---- */

static condition *read_tuple(reading k) {
    if (!is_array(k.value)) return unenforced(k, "it must be an array");
    if (json_length(k.value) > MAX_TUPLE_ITEMS) return unenforced(k, "it has over 1,000 items");
    condition_list items = {0};
    for (int32_t i = 0; i < (int32_t)json_length(k.value); i++)
        LIST_ADD(k.r->w, items, condition_of_items(k.r, i, i, subschema_at(k, (size_t)i)));
    return condition_of_list(k.r, CONDITION_ALL, items);
}

static condition *items_after_tuple(reading k) {
    json_object *tuple = json_get(k.schema, has(k, "prefixItems") ? "prefixItems" : "items");
    if (json_length(tuple) > MAX_TUPLE_ITEMS) return k.r->always; /* the tuple is refused */
    return condition_of_items(k.r, (int32_t)json_length(tuple), UNLIMITED,
                              subschema(k, k.value, NULL));
}

static condition *read_items(reading k) {
    return is_array(k.value) ? read_tuple(k) : items_after_tuple(k);
}

static condition *read_additional_items(reading k) {
    return json_get_array(k.schema, "items") ? items_after_tuple(k) : k.r->always;
}

static condition *read_unique(reading k) {
    if (!json_object_is_type(k.value, json_type_boolean))
        return unenforced(k, "it must be true or false");
    if (!json_object_get_boolean(k.value)) return k.r->always;
    return condition_new(k.r, (condition){CONDITION_UNIQUE, .types = TYPE_ARRAY});
}

/* ---- Objects ---- */

static condition *read_properties(reading k) {
    if (!is_object(k.value)) return unenforced(k, "it must be an object");
    /* Many tools write this for a parameter that takes any object. */
    if (k.r->rigour != RIGOUR_EXACT && k.schema != k.r->root &&
        json_object_object_length(k.value) == 0)
        return k.r->always;
    condition_list each = {0};
    json_object_object_foreach(k.value, name, schema) {
        LIST_ADD(k.r->w, each,
                 condition_of_property(k.r, span_of(name), subschema(k, schema, name)));
    }
    LIST_ADD(k.r->w, each,
             condition_new(k.r, (condition){CONDITION_DECLARED, .types = TYPE_OBJECT}));
    return condition_of_list(k.r, CONDITION_ALL, each);
}

static condition *read_required(reading k) {
    if (!is_array(k.value)) return unenforced(k, "it must be an array of strings");
    condition_list each = {0};
    for (size_t i = 0; i < json_length(k.value); i++) {
        json_object *name = json_object_array_get_idx(k.value, i);
        if (!is_string(name)) return unenforced(k, "it must be an array of strings");
        LIST_ADD(k.r->w, each, condition_of_required(k.r, span_of_json(name)));
    }
    return condition_of_list(k.r, CONDITION_ALL, each);
}

static condition *keys_in(reading k, const automaton *language, json_object *declared,
                          condition *child) {
    return condition_new(k.r, (condition){CONDITION_KEYS, TYPE_OBJECT, .child = child,
                                          .json = declared, .language = language});
}

/* With a pattern unknown, so are the members that it covers: any must be let in. */
static condition *unknown_keys(reading k) {
    return both(k, unenforced(k, k.r->w->failure.message), keys_in(k, NULL, NULL, k.r->always));
}

static condition *read_pattern_properties(reading k) {
    if (!is_object(k.value)) return unenforced(k, "it must be an object");
    condition_list each = {0};
    json_object_object_foreach(k.value, pattern, schema) {
        const automaton *names = compiler_try_regex(k.r->c, span_of(pattern), true);
        LIST_ADD(k.r->w, each,
                 names ? keys_in(k, names, NULL, subschema(k, schema, pattern)) : unknown_keys(k));
    }
    return condition_of_list(k.r, CONDITION_ALL, each);
}

static condition *read_additional_properties(reading k) {
    const automaton *others = NULL;
    json_object *patterns = json_get_object(k.schema, "patternProperties");
    if (patterns) {
        if (k.r->rigour == RIGOUR_OUTLINE) return keys_in(k, NULL, NULL, k.r->always);
        others = compiler_any_text(k.r->c);
        json_object_object_foreach(patterns, pattern, schema) {
            (void)schema;
            const automaton *names = compiler_try_regex(k.r->c, span_of(pattern), true);
            if (!names) return unknown_keys(k);
            others = compiler_subtract(k.r->c, others, names);
        }
    }
    return keys_in(k, others, json_get(k.schema, "properties"), subschema(k, k.value, NULL));
}

static condition *read_names(reading k) {
    return condition_new(
        k.r, (condition){CONDITION_NAMES, TYPE_OBJECT, .child = subschema(k, k.value, NULL)});
}

static condition *read_dependencies(reading k) {
    if (!is_object(k.value)) return unenforced(k, "it must be an object");
    schema_reader *r = k.r;
    condition_list each = {0};
    json_object_object_foreach(k.value, name, needs) {
        condition *absent = condition_of_property(r, span_of(name), r->never);
        condition *met = is_array(needs) ? read_required((reading){r, k.schema, needs, k.types})
                                         : subschema(k, needs, name);
        condition *present = both(k, condition_not(r, absent), met);
        LIST_ADD(r->w, each, condition_of_pair(r, CONDITION_ANY, absent, present));
    }
    return condition_of_list(r, CONDITION_ALL, each);
}

/* Enforced where no other schema has a say, as it then means "additional". */
static condition *read_unevaluated(reading k) {
    static const char *const OTHERS[] = {"$ref", "allOf",    "anyOf",           "oneOf",
                                         "if",   "contains", "dependentSchemas"};
    bool has_rest = k.types == TYPE_ARRAY
                        ? has(k, json_get_array(k.schema, "items") ? "additionalItems" : "items")
                        : has(k, "additionalProperties");
    if (has_rest) return k.r->always;
    for (size_t i = 0; i < COUNT_OF(OTHERS); i++)
        if (has(k, OTHERS[i]) && subschema(k, k.value, NULL) != k.r->always)
            return unenforced(k, workspace_print(k.r->w, "it stands beside \"%s\"", OTHERS[i]));
    return k.types == TYPE_ARRAY ? items_after_tuple(k) : read_additional_properties(k);
}

/* ---- The table. Its order is that of an object's members: inherited ones come first ---- */

static const struct {
    const char *name;
    condition *(*read)(reading);
    unsigned types;
    bool is_in_outline;
} KEYWORDS[] = {
    {"type", read_type, TYPE_ANY, true},
    {"const", read_const, TYPE_ANY, true},
    {"enum", read_enum, TYPE_ANY, true},
    {"$ref", read_reference, TYPE_ANY, true},
    {"$dynamicRef", read_unsupported, TYPE_ANY, false},
    {"$recursiveRef", read_unsupported, TYPE_ANY, false},
    {"allOf", read_branches, TYPE_ANY, true},
    {"anyOf", read_branches, TYPE_ANY, true},
    {"oneOf", read_branches, TYPE_ANY, true},
    {"not", read_not, TYPE_ANY, false},
    {"if", read_if, TYPE_ANY, false},
    {"minimum", read_bound, TYPE_NUMBER, false},
    {"maximum", read_bound, TYPE_NUMBER, false},
    {"exclusiveMinimum", read_bound, TYPE_NUMBER, false},
    {"exclusiveMaximum", read_bound, TYPE_NUMBER, false},
    {"multipleOf", read_multiple, TYPE_NUMBER, false},
    {"minLength", read_count, TYPE_STRING, false},
    {"maxLength", read_count, TYPE_STRING, false},
    {"pattern", read_pattern, TYPE_STRING, false},
    {"format", read_format, TYPE_STRING, false},
    {"prefixItems", read_tuple, TYPE_ARRAY, true},
    {"items", read_items, TYPE_ARRAY, true},
    {"additionalItems", read_additional_items, TYPE_ARRAY, true},
    {"unevaluatedItems", read_unevaluated, TYPE_ARRAY, false},
    {"minItems", read_count, TYPE_ARRAY, false},
    {"maxItems", read_count, TYPE_ARRAY, false},
    {"uniqueItems", read_unique, TYPE_ARRAY, false},
    {"contains", read_unsupported, TYPE_ARRAY, false},
    {"properties", read_properties, TYPE_OBJECT, true},
    {"required", read_required, TYPE_OBJECT, true},
    {"patternProperties", read_pattern_properties, TYPE_OBJECT, false},
    {"additionalProperties", read_additional_properties, TYPE_OBJECT, true},
    {"unevaluatedProperties", read_unevaluated, TYPE_OBJECT, false},
    {"propertyNames", read_names, TYPE_OBJECT, false},
    {"minProperties", read_count, TYPE_OBJECT, false},
    {"maxProperties", read_count, TYPE_OBJECT, false},
    {"dependencies", read_dependencies, TYPE_OBJECT, false},
    {"dependentRequired", read_dependencies, TYPE_OBJECT, false},
    {"dependentSchemas", read_dependencies, TYPE_OBJECT, false},
};

/* ---- What was meant for a schema, and is none ---- */

static bool is_annotation(const char *key) {
    static const char *const NAMES[] = {
        "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
        "contentEncoding", "contentMediaType", "contentSchema", "definitions", "id",
        /* These count only beside another keyword. */
        "then", "else", "minContains", "maxContains",
        /* OpenAPI's. */
        "nullable", "example", "discriminator", "xml", "externalDocs"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strcmp(key, NAMES[i]) == 0) return true;
    return key[0] == '$' || strncmp(key, "x-", 2) == 0;
}

static bool is_in_table(const char *key) {
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++)
        if (strcmp(key, KEYWORDS[i].name) == 0) return true;
    return false;
}

/* Unknown keys are annotations, by the standard. But where nothing else asks for anything, they are
 * an example of the value, a wrapper round the schema or a slip. Returns the key to blame. */
static const char *find_stray_key(const schema_reader *r, json_object *schema) {
    /* Whoever names a draft is writing a schema, and means other keys for other readers. */
    if (schema != r->root && json_get(r->root, "$schema")) return NULL;
    const char *stray = NULL, *stray_object = NULL, *definitions = NULL;
    bool is_annotated = false, is_typed = false;
    json_object_object_foreach(schema, key, value) {
        if (is_in_table(key)) {
            if (!value && strcmp(key, "const") != 0) continue;
            if (strcmp(key, "type") != 0) return NULL;
            is_typed = true;
        } else if (is_annotation(key) && !(schema == r->root && types_named(value))) {
            is_annotated = true;
            if (strcmp(key, "$defs") == 0 || strcmp(key, "definitions") == 0) definitions = key;
        } else if (value) {
            stray = stray ? stray : key;
            if (!stray_object && is_object(value)) stray_object = key;
        }
    }
    if (is_typed)
        return strcmp(json_get_string(schema, "type", ""), "object") == 0 ? stray_object : NULL;
    if (stray_object) return stray_object;
    if (schema != r->root) return is_annotated ? NULL : stray;
    return stray ? stray : definitions;
}

static condition *refuse_stray_key(schema_reader *r, json_object *schema, const char *key) {
    json_object *value = json_get(schema, key);
    const char *reason = "it is no rule of JSON Schema. Describe an object as {\"type\": "
                         "\"object\", \"properties\": {\"name\": {\"type\": \"string\"}}}";
    if (is_annotation(key) && is_object(value))
        reason = "nothing uses these definitions. Name one in a \"$ref\" beside them";
    else if (json_get(value, "properties") || json_get(value, "schema") || strstr(key, "schema"))
        reason = "it is no rule of JSON Schema. Give the schema inside it, with no wrapper";
    r->keyword = key;
    return condition_unenforced(r, TYPE_ANY, reason);
}

condition_list keywords_read(schema_reader *r, json_object *schema) {
    condition_list conditions = {0};
    workspace_spend(r->w, 4 * COUNT_OF(KEYWORDS));
    const char *stray = r->rigour == RIGOUR_EXACT ? find_stray_key(r, schema) : NULL;
    if (stray) LIST_ADD(r->w, conditions, refuse_stray_key(r, schema, stray));
    for (size_t i = 0; i < COUNT_OF(KEYWORDS); i++) {
        reading k = {.r = r, .schema = schema, .types = KEYWORDS[i].types};
        if (!json_object_object_get_ex(schema, KEYWORDS[i].name, &k.value)) continue;
        /* Some clients write null for each keyword that they do not use. */
        if (!k.value && KEYWORDS[i].read != read_const) continue;
        if (r->rigour == RIGOUR_OUTLINE && !KEYWORDS[i].is_in_outline) continue;
        r->keyword = KEYWORDS[i].name;
        condition *read = KEYWORDS[i].read(k);
        if (read != r->always) LIST_ADD(r->w, conditions, read);
    }
    if (!json_get_bool(schema, "nullable", false)) return conditions;
    condition_list nullable = {0}; /* OpenAPI's keyword */
    LIST_ADD(r->w, nullable,
             condition_of_pair(r, CONDITION_ANY, condition_of_list(r, CONDITION_ALL, conditions),
                               condition_of_types(r, TYPE_NULL)));
    return nullable;
}
