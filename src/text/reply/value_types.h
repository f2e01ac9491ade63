/* The JSON type of a parameter that a model wrote without quotes. */
#pragma once

#include "text/reply/markup.h"

enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_NUMBER = 8,
    TYPE_ARRAY = 16,
    TYPE_OBJECT = 32,
    TYPE_ANY = 63,
};

/* The types that a function's schema, which may be NULL, allows for its parameter `key`. */
unsigned value_types_of_parameter(json_object *parameters, const char *key);

/* The types, beside a string, of the values that may start with `text`. */
unsigned value_types_starting(span text);

/* If the text is exactly one JSON value, or Python's True, False or None, and of one of `types`,
 * appends it as JSON. */
bool value_append_typed(buffer *json, span text, unsigned types);
