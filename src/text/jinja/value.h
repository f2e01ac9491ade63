/* The values that a template computes with. They behave as Python's do. */
#pragma once

#include "text/jinja/unicode.h"

typedef enum value_kind {
    VALUE_MISSING, /* an optional argument that was not given; a template never sees it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* what dict.keys(), values() and items() return */
    VALUE_GENERATOR, /* what filters such as map return: always true, and read only once */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_CYCLER,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

typedef struct value value;

/* Item i is items[first + i * step], so a slice copies nothing. A range has no `items`, and its
 * item is that number itself. */
typedef struct sequence {
    const value *items;
    int64_t first, step, length;
    room *room; /* that the items lie in, or NULL */
} sequence;

typedef struct dict {
    struct entry *entries; /* [count], oldest first */
    int64_t count;
} dict;

typedef struct cursor {
    sequence items;
    int64_t position;
} cursor;

struct value {
    value_kind kind;
    bool is_markup;    /* a string marked `safe`, which escapes HTML in whatever is added to it */
    bool is_group;     /* a pair from `groupby`, whose items are also named grouper and list */
    uint8_t view_kind; /* VIEW_KEYS and its kin */
    union {
        int64_t integer; /* also of a boolean */
        struct {
            double real;
            const char *digits; /* of a number from JSON that `real` may have rounded, or NULL */
        };
        text string;
        sequence list;  /* list, tuple, range or view */
        dict *dict;     /* dict or namespace */
        cursor *cursor; /* generator or cycler */
        struct loop *loop;
        struct {
            const struct node *definition;
            const struct scope *scope;
        } macro;
        struct {
            const struct builtin *builtin;
            const value *subject; /* of a method, or NULL */
        } function;
        struct {
            text name;
            const char *owner; /* the type that lacks it, or NULL for a variable */
        } undefined;
    };
};
enum { VIEW_KEYS, VIEW_VALUES, VIEW_ITEMS };

typedef struct entry {
    value key, value;
} entry;

static inline value value_none(void) { return (value){.kind = VALUE_NONE}; }
static inline value value_boolean(bool b) { return (value){.kind = VALUE_BOOLEAN, .integer = b}; }
static inline value value_integer(int64_t n) {
    return (value){.kind = VALUE_INTEGER, .integer = n};
}
static inline value value_float(double x) { return (value){.kind = VALUE_FLOAT, .real = x}; }
static inline value value_string(text t) { return (value){.kind = VALUE_STRING, .string = t}; }
static inline value value_list(sequence s) { return (value){.kind = VALUE_LIST, .list = s}; }
static inline value value_tuple(sequence s) { return (value){.kind = VALUE_TUPLE, .list = s}; }
static inline value value_dict(dict *d) { return (value){.kind = VALUE_DICT, .dict = d}; }
static inline value value_undefined(text name, const char *owner) {
    return (value){.kind = VALUE_UNDEFINED, .undefined = {name, owner}};
}
/* A string that is markup if `model` is. */
static inline value value_string_like(value model, text t) {
    return (value){.kind = VALUE_STRING, .is_markup = model.is_markup, .string = t};
}

static inline bool is_integral(value v) {
    return v.kind == VALUE_BOOLEAN || v.kind == VALUE_INTEGER;
}
static inline bool is_number(value v) { return is_integral(v) || v.kind == VALUE_FLOAT; }
static inline bool is_indexed(value v) { return v.kind >= VALUE_LIST && v.kind <= VALUE_RANGE; }
static inline bool is_given(value v) { return v.kind != VALUE_MISSING && v.kind != VALUE_NONE; }
static inline value value_or(value v, value fallback) {
    return v.kind == VALUE_MISSING ? fallback : v;
}

static inline value sequence_item(sequence s, int64_t i) {
    int64_t position = s.first + i * s.step;
    return s.items ? s.items[position] : value_integer(position);
}
static inline sequence sequence_of(const value *items, int64_t length) {
    return (sequence){.items = items, .step = 1, .length = length};
}
static inline sequence sequence_part(sequence s, int64_t start, int64_t length) {
    return (sequence){s.items, s.first + start * s.step, s.step, length, s.room};
}
static inline sequence sequence_reversed(sequence s) {
    return (sequence){s.items, s.first + (s.length - 1) * s.step, -s.step, s.length, NULL};
}

/* ---- value.c ---- */

const char *jinja_type_name(value v);
/* Each fails unless the value is of that kind. */
void jinja_require_defined(context *c, value v);
int64_t jinja_require_integer(context *c, value v);
double jinja_require_number(context *c, value v);
text jinja_require_string(context *c, value v);

bool jinja_is_true(value v);
bool jinja_equal(context *c, value a, value b);
bool jinja_less(context *c, value a, value b);
int64_t jinja_length(context *c, value v);
bool jinja_is_iterable(value v);
/* What a loop over `v` would see. This uses a generator up. */
sequence jinja_iterate(context *c, value v);

/* Only for a sequence that started as {0} and has grown this way. */
void jinja_append(context *c, sequence *s, value item);
value jinja_pair(context *c, value first, value second);
value jinja_generator(context *c, sequence items);
dict *jinja_dict_new(context *c);
/* NULL if absent. `d` may be NULL. */
value *jinja_dict_find(context *c, const dict *d, value key);
void jinja_dict_set(context *c, dict *d, value key, value item);
/* For a key known to be new. */
void jinja_dict_add(context *c, dict *d, value key, value item);
sequence jinja_dict_view(context *c, const dict *d, int view_kind);
/* Stable. Each entry's key decides its place. */
void jinja_sort(context *c, entry *entries, int64_t count, bool reverse);

/* ---- operators.c ---- */

typedef enum operation {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_CONCATENATE,
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} operation;

value jinja_operate(context *c, operation op, value left, value right);
value jinja_negate(context *c, value v);
/* Truncates, and fails if the result does not fit. */
int64_t jinja_float_to_integer(context *c, double x);

/* ---- access.c ---- */

/* `v.name` prefers a method to an item; `v[key]` prefers the item. */
value jinja_attribute(context *c, value v, text name);
value jinja_item(context *c, value v, value key);
/* Only what Python's getattr would find, or VALUE_MISSING. */
value jinja_own_attribute(context *c, value v, text name);
value jinja_slice(context *c, value v, value start, value stop, value step);

/* ---- print.c ---- */

enum { SCIENTIFIC_BYTES = 32 };
/* Writes %e with the fewest decimals that read back as `x`, and returns how many. */
int jinja_shortest_scientific(context *c, double x, char scientific[SCIENTIFIC_BYTES]);

/* Python's str() and repr(). */
text jinja_to_text(context *c, value v);
void jinja_write_value(context *c, value v);
void jinja_write_repr(context *c, value v);
/* The escape filter. */
value jinja_to_markup(context *c, value v);

typedef struct json_style {
    bool ensure_ascii, sort_keys, is_indented;
    text indent, item_separator, key_separator;
} json_style;
void jinja_write_json(context *c, value v, const json_style *style);

/* ---- format.c ---- */

/* `pattern % arguments` and `pattern.format(*positional, **keywords)`. */
value jinja_format_percent(context *c, value pattern, value arguments);
text jinja_format_braces(context *c, text pattern, sequence positional, const dict *keywords);
