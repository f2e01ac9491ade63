/* Parsing JSON, and reading typed members, over json-c. */
#pragma once

#include <json-c/json.h>

#include "lathe.h"

enum { JSON_MAX_DEPTH = 256 };

/* Parses one whole value in UTF-8, after any byte-order mark. `text` need not be zero-ended. The
 * caller releases `*out` with json_object_put; JSON's null is NULL. Bad text fails with
 * LATHE_ERROR_FORMAT and a message that gives the line and column. */
lathe_status json_parse_text(const char *text, size_t length, json_object **out,
                             lathe_error *error);

/* Each gives NULL or `otherwise` when `object` is not an object (NULL included), or when the member
 * is absent, null or of another type. Results belong to `object`. */
json_object *json_get(const json_object *object, const char *key);
json_object *json_get_object(const json_object *object, const char *key);
json_object *json_get_array(const json_object *object, const char *key);
const char *json_get_string(const json_object *object, const char *key, const char *otherwise);
int64_t json_get_integer(const json_object *object, const char *key, int64_t otherwise);
double json_get_number(const json_object *object, const char *key, double otherwise);
bool json_get_bool(const json_object *object, const char *key, bool otherwise);

bool json_is_number(const json_object *value);
/* How a parsed number was written, if it has a point, an exponent or more than 64 bits; else NULL.
 * All of those are of type double, and are printed as they were written. */
const char *json_number_text(json_object *value);
/* 0 for anything that is not an array. */
size_t json_length(const json_object *array);
