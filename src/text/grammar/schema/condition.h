/* A JSON schema as a formula of simple conditions.
 *
 * A schema is read only when it is first needed, so references may form cycles and an unused
 * definition costs nothing. */
#pragma once

#include "text/grammar/compiler.h"
#include "text/grammar/schema/number.h"

/* Sets of JSON types. */
enum {
    TYPE_NULL = 1,
    TYPE_TRUE = 2,
    TYPE_FALSE = 4,
    TYPE_INTEGER = 8,
    TYPE_FRACTION = 16,
    TYPE_STRING = 32,
    TYPE_ARRAY = 64,
    TYPE_OBJECT = 128,
    TYPE_BOOLEAN = TYPE_TRUE | TYPE_FALSE,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 255,
};

typedef enum condition_kind {
    /* condition_open turns these two into CONDITION_ALL. */
    CONDITION_UNREAD, /* `json`, a schema */
    CONDITION_NOT,    /* of `opposite` */
    /* Of `children`. */
    CONDITION_ALL,
    CONDITION_ANY,
    CONDITION_ONE,
    CONDITION_TYPES, /* the value has one of `types` */
    /* Each of the rest holds for any value that has none of its `types`. */
    CONDITION_LISTED,     /* it is among `values`: strings, or numbers */
    CONDITION_COUNT,      /* its characters, items or members are within `range` */
    CONDITION_MINIMUM,    /* `bound` */
    CONDITION_MAXIMUM,    /* `bound` */
    CONDITION_MULTIPLE,   /* of `json` */
    CONDITION_PATTERN,    /* `language` has it */
    CONDITION_FORMAT,     /* the same, but it lacks some valid strings; `json` names it */
    CONDITION_ITEMS,      /* those whose index is within `range` meet `child` */
    CONDITION_UNIQUE,     /* no two items are equal */
    CONDITION_PROPERTY,   /* the member `name`, if present, meets `child` */
    CONDITION_REQUIRED,   /* the member `name` is present */
    CONDITION_DECLARED,   /* always holds; it notes that the object lists its properties */
    CONDITION_KEYS,       /* members named in `language` (NULL: all), not in `json`, meet `child` */
    CONDITION_NAMES,      /* every member's name meets `child` */
    CONDITION_BREACH,     /* it breaks `child`, in a way that depends on the rest of its shape */
    CONDITION_UNENFORCED, /* for `reason` */
} condition_kind;

/* Where a schema stands in its document. */
typedef struct site {
    const struct site *parent;
    const char *step, *key; /* its JSON pointer adds these to the parent's; `key` may be NULL */
    json_object *resource;  /* the schema that "#" means here */
} site;

typedef struct condition condition;
typedef LIST(condition *) condition_list;
typedef LIST(json_object *) value_list;

struct condition {
    condition_kind kind;
    unsigned types;
    uint32_t id; /* counts up as they are made */
    const site *where;
    const char *keyword;
    condition *opposite, *child;
    json_object *json;
    union {
        condition_list children;
        value_list values;
        count_range range;
        number_bound bound;
        const automaton *language;
        span name;
        const char *reason;
    };
};

typedef enum rigour {
    RIGOUR_EXACT,   /* what cannot be enforced is an error */
    RIGOUR_LENIENT, /* it is left out */
    RIGOUR_OUTLINE, /* so is everything but types, structure and listed values */
} rigour;

typedef struct schema_reader {
    compiler *c;
    workspace *w;
    json_object *root;
    rigour rigour;
    condition *always, *never;
    key_table schemas; /* by address, each with its condition */
    uint32_t condition_count;
    const site *where; /* these two go into each new condition */
    const char *keyword;
    const condition *narrowed; /* the first that could be broken in only some of the valid ways */
} schema_reader;

/* Gives the condition of the whole document. */
condition *schema_reader_start(schema_reader *r, compiler *c, json_object *root, rigour level);

condition *condition_new(schema_reader *r, condition made);
condition *condition_of_schema(schema_reader *r, json_object *schema, site where);
condition *condition_of_types(schema_reader *r, unsigned types);
condition *condition_of_list(schema_reader *r, condition_kind kind, condition_list children);
condition *condition_of_pair(schema_reader *r, condition_kind kind, condition *a, condition *b);
condition *condition_of_count(schema_reader *r, unsigned types, int32_t min, int32_t max);
condition *condition_of_items(schema_reader *r, int32_t first, int32_t last, condition *child);
condition *condition_of_property(schema_reader *r, span name, condition *child);
condition *condition_of_required(schema_reader *r, span name);
condition *condition_unenforced(schema_reader *r, unsigned types, const char *reason);
condition *condition_not(schema_reader *r, condition *negated);
/* The first item that a CONDITION_ITEMS covers is there, and breaks it. */
condition *condition_first_item_breaks(schema_reader *r, const condition *items);

/* Gives an equivalent that is neither CONDITION_UNREAD nor CONDITION_NOT. */
condition *condition_open(schema_reader *r, condition *closed);
/* The spellings of a CONDITION_LISTED's values, sorted. Strings are not quoted or escaped. */
span_list condition_words(schema_reader *r, const condition *listed);
/* Fails, naming the keyword and its place. Short of RIGOUR_EXACT it does nothing. */
void condition_refuse(schema_reader *r, const condition *culprit, const char *reason);

/* Why a condition cannot be broken in every way. */
#define REASON_NEGATED                                                                         \
    "it stands under \"not\", \"if\" or a \"oneOf\" whose branches overlap; \"anyOf\" has no " \
    "such limit"

static inline span span_of_json(json_object *string) {
    return (span){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

/* keywords.c: what an object's keywords ask, at `r->where`. */
condition_list keywords_read(schema_reader *r, json_object *schema);
/* reference.c: the schema that a $ref at `r->where` leads to. */
condition *reference_follow(schema_reader *r, const char *reference);
/* formats.c: a pattern that matches as a whole, or NULL for an unknown format. */
const char *format_pattern(const char *name);
/* A character that every string of the format has, or 0. */
char format_mark(const char *name);
