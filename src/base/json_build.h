/* Building large JSON values. A failed allocation sets `*failed`, so a writer checks once, at the
 * end. Each call takes over `value`, and returns it for filling in, or NULL. */
#pragma once

#include "base/json_edit.h"

static inline json_object *json_put(bool *failed, json_object *object, const char *key,
                                    json_object *value) {
    if (object && json_edit_set(object, key, value, NULL) == LATHE_OK) return value;
    if (!object) json_object_put(value);
    *failed = true;
    return NULL;
}

static inline json_object *json_push(bool *failed, json_object *array, json_object *value) {
    if (array && json_edit_append(array, value, NULL) == LATHE_OK) return value;
    if (!array) json_object_put(value);
    *failed = true;
    return NULL;
}

static inline void json_put_null(bool *failed, json_object *object, const char *key) {
    if (!object || json_object_object_add(object, key, NULL) != 0) *failed = true;
}

/* Shares every member of `from`, which may be NULL. */
static inline void json_put_all(bool *failed, json_object *object, const json_object *from) {
    if (!json_object_is_type(from, json_type_object)) return;
    json_object_iter member;
    json_object_object_foreachC(from, member) {
        if (member.val)
            json_put(failed, object, member.key, json_object_get(member.val));
        else
            json_put_null(failed, object, member.key);
    }
}
