#include "server/fields.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "server/request_limits.h"

enum { UNREAD_LIST_LIMIT = 1024, UNREAD_KEY_LIMIT = 64 };

bool fields_admit_json(fields *f, const char *key, json_counts *seen, const char *text,
                       size_t length) {
    json_counts added = json_count(text, length);
    seen->objects += added.objects;
    seen->arrays += added.arrays;
    seen->commas += added.commas;
    seen->members += added.members;
    if (seen->members > LIMIT_JSON_MEMBERS)
        return field_fail(f, key, "is limited to %d members of objects", LIMIT_JSON_MEMBERS);
    size_t containers = seen->objects + seen->arrays;
    return (containers <= LIMIT_JSON_CONTAINERS && seen->commas < LIMIT_JSON_VALUES) ||
           field_fail(f, key, "is limited to %d values, and %d objects and arrays",
                      LIMIT_JSON_VALUES, LIMIT_JSON_CONTAINERS);
}

bool fields_parse(fields *body, const char *text, size_t length) {
    if (!fields_admit_json(body, "body", &(json_counts){0}, text, length)) return false;
    lathe_error error;
    if (json_parse_text(text, length, &body->object, &error) != LATHE_OK)
        return problem_from_error(body->problem, "body", &error);
    return json_object_is_type(body->object, json_type_object) ||
           field_fail(body, "body", "must be a JSON object");
}

bool field_fail(fields *f, const char *key, const char *format, ...) {
    char name[2 * FIELD_NAME_SIZE], reason[512];
    snprintf(name, sizeof name, "%s%s", f->path, key);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return problem_set(f->problem, STATUS_BAD_REQUEST, name, "%s", reason);
}

bool field_was_read(const fields *f, const char *key) {
    for (size_t i = 0; i < f->read_count; i++)
        if (!strcmp(f->read[i], key)) return true;
    return false;
}

json_object *field_any(fields *f, const char *key) {
    json_object *value = json_get(f->object, key);
    if (value && f->read_count < FIELDS_READ_LIMIT && !field_was_read(f, key))
        f->read[f->read_count++] = key;
    return value;
}

json_object *field_of_type(fields *f, const char *key, json_type type) {
    json_object *value = field_any(f, key);
    if (!value || json_object_is_type(value, type)) return value;
    field_fail(f, key, "must be of type %s, not %s", json_type_to_name(type),
               json_type_to_name(json_object_get_type(value)));
    return NULL;
}

void field_require(fields *f, const char *key) {
    if (!field_any(f, key)) field_fail(f, key, "is required");
}

bool field_bool(fields *f, const char *key, bool otherwise) {
    json_object *value = field_of_type(f, key, json_type_boolean);
    return value ? json_object_get_boolean(value) : otherwise;
}

static double read_number(fields *f, const char *key, double minimum, double maximum, bool whole) {
    json_object *value = field_any(f, key);
    if (!value) return NAN;
    double number = json_is_number(value) ? json_object_get_double(value) : NAN;
    if (number >= minimum && number <= maximum && (!whole || number == floor(number)))
        return number;
    field_fail(f, key, "must be %s from %.10g to %.10g", whole ? "an integer" : "a number", minimum,
               maximum);
    return NAN;
}

double field_number(fields *f, const char *key, double minimum, double maximum) {
    return read_number(f, key, minimum, maximum, false);
}

double field_integer(fields *f, const char *key, double minimum, double maximum) {
    return read_number(f, key, minimum, maximum, true);
}

int field_count(fields *f, const char *key, int minimum, int maximum, int otherwise) {
    double count = field_integer(f, key, minimum, maximum);
    return isnan(count) ? otherwise : (int)count;
}

const char *field_string(fields *f, const char *key, const char *otherwise) {
    json_object *value = field_of_type(f, key, json_type_string);
    if (!value) return otherwise;
    const char *string = json_object_get_string(value);
    if (strlen(string) == (size_t)json_object_get_string_len(value)) return string;
    field_fail(f, key, "must not hold a zero character");
    return otherwise;
}

const char *field_required_string(fields *f, const char *key) {
    field_require(f, key);
    return field_string(f, key, "");
}

bool field_is(fields *f, const char *key, const char *word) {
    json_object *value = field_any(f, key);
    return json_object_is_type(value, json_type_string) &&
           !strcmp(json_object_get_string(value), word);
}

size_t field_length(fields *f, const char *key) {
    return json_length(field_of_type(f, key, json_type_array));
}

static fields nested(const fields *parent, const char *name, json_object *object) {
    fields child = {.object = object, .problem = parent->problem, .ignored = parent->ignored};
    snprintf(child.path, sizeof child.path, "%.90s%.30s.", parent->path, name);
    return child;
}

fields field_object(fields *f, const char *key) {
    return nested(f, key, field_of_type(f, key, json_type_object));
}

fields field_element(fields *f, const char *key, size_t index) {
    char name[FIELD_NAME_SIZE];
    snprintf(name, sizeof name, "%s[%zu]", key, index);
    json_object *element = json_object_array_get_idx(field_any(f, key), index);
    if (json_object_is_type(element, json_type_object)) return nested(f, name, element);
    field_fail(f, name, "must be an object");
    return nested(f, name, NULL);
}

bool field_asks(fields *f, const char *key) {
    json_object *value = field_any(f, key);
    switch (json_object_get_type(value)) {
    case json_type_array: return json_length(value) > 0;
    case json_type_object: return json_object_object_length(value) > 0;
    default: return json_object_get_boolean(value);
    }
}

bool field_is_empty(fields *f, const char *key) {
    json_type type = json_object_get_type(field_any(f, key));
    bool has_length = type == json_type_string || type == json_type_array;
    return type == json_type_null || (has_length && !field_asks(f, key));
}

void field_refuse_any(fields *f, const char *key, const char *feature) {
    if (field_any(f, key))
        field_fail(f, key, "lathe does not support %s; leave this field out", feature);
}

void field_refuse(fields *f, const char *key, const char *feature) {
    if (field_asks(f, key)) field_refuse_any(f, key, feature);
}

void field_refuse_false(fields *f, const char *key, const char *feature) {
    if (!field_bool(f, key, true)) field_refuse_any(f, key, feature);
}

const char *field_choice(fields *f, const char *key, const char *choices) {
    if (!field_any(f, key)) return NULL;
    const char *word = json_get_string(f->object, key, "");
    for (const char *choice = choices; *choice; choice += strspn(choice, ", ")) {
        size_t length = strcspn(choice, ",");
        if (strlen(word) == length && !strncmp(word, choice, length)) return word;
        choice += length;
    }
    const char *given = json_object_to_json_string(field_any(f, key));
    field_fail(f, key, "%.64s is not supported; use one of: %s", given ? given : "it", choices);
    return NULL;
}

static bool is_in_list(const char *list, const char *name) {
    size_t length = strlen(name);
    for (const char *at = list; at && (at = strstr(at, name)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ',')) return true;
    return false;
}

void field_ignore(const fields *f, const char *key) {
    char name[FIELD_NAME_SIZE + UNREAD_KEY_LIMIT];
    size_t length = 0;
    for (const char *at = f->path; *at; at++)
        if (!isdigit((unsigned char)*at)) name[length++] = *at;
    for (size_t i = 0; key[i] && i < UNREAD_KEY_LIMIT; i++)
        name[length++] = isgraph((unsigned char)key[i]) ? key[i] : '?';
    name[length] = '\0';
    const char *listed = f->ignored->length > UNREAD_LIST_LIMIT ? "..." : name;
    if (length && !is_in_list(f->ignored->data, listed))
        buffer_printf(f->ignored, "%s%s", f->ignored->length ? ", " : "", listed);
}

void fields_list_unread(const fields *f) {
    if (!f->object) return;
    json_object_iter member;
    json_object_object_foreachC(f->object, member) {
        if (member.val && !field_was_read(f, member.key)) field_ignore(f, member.key);
    }
}
