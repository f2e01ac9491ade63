/* Changing JSON values with every allocation checked. Each call takes over `value`, even on
 * failure, and reads NULL as an allocation that failed. */
#pragma once

#include <json-c/json.h>

#include "base/error.h"

static inline lathe_status json_edit_set(json_object *object, const char *key, json_object *value,
                                         lathe_error *error) {
    if (value && json_object_object_add(object, key, value) == 0) return LATHE_OK;
    json_object_put(value);
    return FAIL_MEMORY(error);
}

static inline lathe_status json_edit_append(json_object *array, json_object *value,
                                            lathe_error *error) {
    if (value && json_object_array_add(array, value) == 0) return LATHE_OK;
    json_object_put(value);
    return FAIL_MEMORY(error);
}
