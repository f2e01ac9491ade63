/* The values that a Go template computes with. */
#pragma once

#include "text/jinja/unicode.h"

typedef enum go_kind {
    GO_NO_VALUE, /* what a pipeline makes of nil: any field of it is again no value */
    GO_NIL,
    GO_BOOL,
    GO_INT,
    GO_FLOAT,
    GO_STRING,
    GO_SLICE,
    GO_MAP,
    GO_STRUCT,
} go_kind;

/* Those of Ollama's types that behave in a way of their own. */
typedef enum go_type {
    GO_PLAIN,
    GO_PRINTS_JSON, /* tools, their parts, and a call's arguments */
    GO_TYPE_NAMES,  /* a property's types, which print bare if there is one */
    GO_PROPERTY,
    GO_MESSAGE, /* a pointer, and so the one struct that can be compared */
} go_type;

typedef struct go_value {
    go_kind kind;
    go_type type;
    bool is_nil; /* of a slice or a map, which is then empty, but null in JSON */
    union {
        int64_t integer; /* also of a bool */
        struct {
            double real;
            const char *digits; /* of an integer from JSON that a double would change, or NULL */
        };
        text string;
        struct {
            size_t count;
            const struct go_value *items;    /* [count], of a slice */
            const struct go_member *members; /* [count], of a map or a struct */
            const struct go_value *absent;   /* what a map gives for a key it lacks; NULL for nil */
        };
    };
} go_value;

typedef struct go_member {
    text name;
    go_value value;
    const char *json_name; /* of a struct's field; NULL if its JSON leaves it out */
} go_member;

static inline go_value go_bool(bool b) { return (go_value){.kind = GO_BOOL, .integer = b}; }
static inline go_value go_int(int64_t n) { return (go_value){.kind = GO_INT, .integer = n}; }
static inline go_value go_string(text t) { return (go_value){.kind = GO_STRING, .string = t}; }
static inline bool go_is_absent(go_value v) { return v.kind == GO_NO_VALUE || v.kind == GO_NIL; }

/* ---- value.c ---- */

const char *go_type_name(go_value v);
bool go_is_true(go_value v);
int go_compare_texts(context *c, text a, text b);
/* A map's item or a struct's field, or NULL. */
const go_value *go_find_member(context *c, go_value v, text name);
/* `v.name`, which may be a method. */
go_value go_field(context *c, go_value v, text name);
go_value go_map_item(context *c, go_value map, text key);
/* Ollama's name in TypeScript for a property's type. */
text go_typescript_type(context *c, go_value property);

/* ---- print.c ---- */

/* fmt's %v, Sprint and Sprintf. */
void go_write_value(context *c, go_value v);
void go_write_values(context *c, const go_value *values, size_t count);
void go_write_formatted(context *c, text pattern, const go_value *values, size_t count);
/* The fewest digits that give `x` back, with an exponent unless that is from `low` to `high`. */
text go_shortest_float(context *c, double x, int low, int high);

/* ---- json.c ---- */

/* As encoding/json writes it. */
void go_write_json(context *c, go_value v);

/* The brackets and quotes around data count as the user's, who chose the data's shape. */
static inline void go_write_mark(context *c, const char *mark) {
    jinja_write_as(c, text_of(mark), ORIGIN_USER);
}

/* As jinja_next_character, but a byte that is not UTF-8, as `slice` can leave, gives -1. */
int32_t go_next_character(text t, size_t *at);
