/* Reading a request's JSON. A field that is absent or null gives the default; one of the wrong type
 * or out of range gives the default too, and sets the problem under the field's whole name. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "base/json_census.h"
#include "server/problem.h"

enum { FIELDS_READ_LIMIT = 96 };

/* One JSON object. */
typedef struct fields {
    json_object *object; /* NULL reads as empty */
    problem *problem;
    buffer *ignored;                     /* names of the request's fields that had no effect */
    char path[FIELD_NAME_SIZE];          /* "", or such as "messages[2]." */
    const char *read[FIELDS_READ_LIMIT]; /* keys asked for, to tell the caller of the others */
    size_t read_count;
} fields;

/* Adds JSON text to what has been `seen`, and fails if that passes the limits. */
bool fields_admit_json(fields *f, const char *key, json_counts *seen, const char *text,
                       size_t length);
/* Parses a request's body into body->object, which the caller releases either way. */
bool fields_parse(fields *body, const char *text, size_t length);

/* Sets the problem, a 400, and returns false. */
bool field_fail(fields *f, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

json_object *field_any(fields *f, const char *key);
json_object *field_of_type(fields *f, const char *key, json_type type);
/* Whether it is there, and has been asked for. */
bool field_was_read(const fields *f, const char *key);
void field_require(fields *f, const char *key);
bool field_bool(fields *f, const char *key, bool otherwise);
/* NAN when absent, since the default is often the model's. Bounds are inclusive. */
double field_number(fields *f, const char *key, double minimum, double maximum);
double field_integer(fields *f, const char *key, double minimum, double maximum);
int field_count(fields *f, const char *key, int minimum, int maximum, int otherwise);
/* A string with no zero byte in it. */
const char *field_string(fields *f, const char *key, const char *otherwise);

/* The same, for a field that must be there. "" if it is not. */
const char *field_required_string(fields *f, const char *key);
/* Whether the field is this very string. */
bool field_is(fields *f, const char *key, const char *word);
/* The length of an array; 0 if it is absent. */
size_t field_length(fields *f, const char *key);

fields field_object(fields *f, const char *key);
/* The object at `index` of the array at `key`. */
fields field_element(fields *f, const char *key, size_t index);

/* A field that is absent, false, zero or empty asks for nothing. */
bool field_asks(fields *f, const char *key);
/* Whether the field is absent, "" or []. */
bool field_is_empty(fields *f, const char *key);
/* Fails if the field asks for something. */
void field_refuse(fields *f, const char *key, const char *feature);
/* The same, for a feature that `false` asks for, and for one that any value does. */
void field_refuse_false(fields *f, const char *key, const char *feature);
void field_refuse_any(fields *f, const char *key, const char *feature);
/* Fails unless the field is absent or one of the words in `choices`, which has "a, b" as its form.
 * Returns the word, or NULL. */
const char *field_choice(fields *f, const char *key, const char *choices);

/* Tells the client that the field had no effect, though it was read. */
void field_ignore(const fields *f, const char *key);
/* Adds the fields that nobody read to f->ignored, in a form that is safe in a header. The items of
 * an array share one name, such as "messages[].name". */
void fields_list_unread(const fields *f);
