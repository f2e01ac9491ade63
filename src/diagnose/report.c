#include "diagnose/report.h"

#include <math.h>
#include <string.h>

#include "base/json_build.h"

json_object *report_add(report *r, json_object *parent, const char *key, json_object *value) {
    return key ? json_put(&r->failed, parent, key, value) : json_push(&r->failed, parent, value);
}

void report_integer(report *r, json_object *parent, const char *key, int64_t value) {
    report_add(r, parent, key, json_object_new_int64(value));
}

void report_string(report *r, json_object *parent, const char *key, const char *value) {
    report_add(r, parent, key, json_object_new_string(value));
}

void report_null(report *r, json_object *object, const char *key) {
    json_put_null(&r->failed, object, key);
}

void report_number(report *r, json_object *object, const char *key, double value) {
    if (!isfinite(value)) {
        report_null(r, object, key);
        return;
    }
    json_object *number = report_add(r, object, key, json_object_new_double(value));
    if (number) json_object_set_serializer(number, json_object_double_to_json_string, "%.6g", NULL);
}

lathe_status report_finish(const report *r, json_object *root, char **json, lathe_error *error) {
    const char *text =
        r->failed ? NULL : json_object_to_json_string_ext(root, JSON_C_TO_STRING_NOSLASHESCAPE);
    *json = text ? strdup(text) : NULL;
    json_object_put(root);
    return *json ? LATHE_OK : FAIL_MEMORY(error);
}
