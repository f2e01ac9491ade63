/* Conditions multiplied out: a value meets them if it has one of their shapes. */
#pragma once

#include "text/grammar/schema/condition.h"

/* One of `types`, meeting every one of `conditions`, none of which is a formula. */
typedef struct shape {
    unsigned types;
    condition_list conditions;
} shape;
typedef LIST(shape) shape_list;

/* The shapes of the values that meet all the conditions. They may overlap, or have no value. */
shape_list shapes_of(schema_reader *r, condition_list conditions);

/* narrowing.c: a condition under which a value of the shape breaks `kept`. */
condition *narrow_breach(schema_reader *r, const condition *kept, const shape *s);

/* ---- form.c: what a shape asks of each type ---- */

/* A string's characters, or a number's spelling. */
typedef struct text_form {
    const automaton *language;
    count_range length;
    bool is_listed; /* then it is one of `words`, which all meet the above */
    span_list words;
} text_form;

text_form form_of_string(schema_reader *r, const shape *s);
text_form form_of_number(schema_reader *r, const shape *s);
bool text_form_has(workspace *w, const text_form *form, span text);

typedef struct array_form {
    count_range count;
    int32_t tuple;           /* from this index on, all items are alike */
    const condition *unique; /* or NULL */
} array_form;

array_form form_of_array(const shape *s);
condition_list form_of_item(schema_reader *r, const shape *s, int32_t index);

typedef struct member_form {
    span name;
    bool is_required;
    condition_list value;
} member_form;

typedef struct object_form {
    LIST(member_form) members;
    key_table member_names;
    count_range count;
    const condition *fewest;    /* the one that set `count.min`, or NULL */
    condition_list keys, names; /* each CONDITION_KEYS, and the child of each CONDITION_NAMES */
    bool is_declared;
} object_form;

object_form form_of_object(schema_reader *r, const shape *s);
/* Whether a CONDITION_KEYS applies to this name, which is zero-ended. */
bool keys_cover(schema_reader *r, const condition *keys, span name);
/* Finds the member, or adds it as optional. `name` is zero-ended. */
member_form *object_form_member(schema_reader *r, object_form *form, span name);
