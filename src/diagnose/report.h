/* Building the JSON reports of lathe_inspect and lathe_verify. */
#pragma once

#include <json-c/json.h>

#include "lathe.h"

/* Starts as {0}. A failed allocation sets `failed`, so a writer checks once, in report_finish. */
typedef struct report {
    bool failed;
} report;

/* Gives `value` to `parent`: to an object under `key`, or to an array if `key` is NULL. Returns it,
 * or NULL if either is NULL or memory ran out. */
json_object *report_add(report *r, json_object *parent, const char *key, json_object *value);
void report_integer(report *r, json_object *parent, const char *key, int64_t value);
void report_string(report *r, json_object *parent, const char *key, const char *value);
/* With a float's six digits; null if it is not finite. */
void report_number(report *r, json_object *object, const char *key, double value);
void report_null(report *r, json_object *object, const char *key);

/* Prints `root` and releases it. */
lathe_status report_finish(const report *r, json_object *root, char **json, lathe_error *error);
