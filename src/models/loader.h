/* Checked reading of a model file's settings and tensors, in either format.
 *
 * The first failure is kept, and later calls give harmless values, so that a family reads like its
 * mathematics and is checked once. */
#pragma once

#include "formats/model_file.h"
#include "plan/builder.h"

/* What each format calls a thing; NULL where it has no such thing. A GGUF setting is named without
 * its architecture's prefix. */
typedef struct names {
    const char *hugging_face;
    const char *gguf;
} names;

/* Another ending that a tensor's name may have. */
typedef struct tensor_alias {
    const char *usual, *other;
} tensor_alias;

typedef struct loader {
    const model_file *source;
    bool is_gguf;
    const char *architecture; /* as the model file spells it */
    json_object *settings;    /* owned; of the text model, where a model file has other parts too */
    json_object *defaults;    /* owned; or NULL */
    const tensor_alias *aliases; /* ends with NULLs; or NULL */
    bool *used;                  /* [tensor count] */
    struct model_notes *notes;   /* or NULL */
    int32_t context;             /* that the model is opened with; 0 for its own */
    plan_builder builder;
    lathe_status status;
    lathe_error *error;
} loader;

void loader_fail(loader *l, lathe_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static inline const char *loader_name(const loader *l, names name) {
    return l->is_gguf ? name.gguf : name.hugging_face;
}

/* ---- Settings ---- */

typedef struct setting {
    char key[96];
    json_object *value; /* NULL if absent or null */
    names name;         /* if it was asked for by them */
} setting;

const char *loader_settings_place(const loader *l); /* for messages */

enum { REQUIRED = -1 }; /* in place of a default */

/* What the family assumes for keys that are absent, as a JSON object that may use single quotes. */
void loader_set_defaults(loader *l, const char *json);

setting loader_setting(const loader *l, names name);
setting loader_member(const json_object *object, const char *key);
/* Of a setting that may be a list, with an item for each layer. */
setting loader_for_layer(loader *l, setting s, int32_t layer);

/* Each gives `otherwise` for an absent setting, and fails on one of the wrong kind. */
int32_t loader_count(loader *l, setting s, int32_t otherwise); /* at least 1 */
int32_t loader_count_or_zero(loader *l, setting s);
double loader_positive(loader *l, setting s, double otherwise);
bool loader_flag(loader *l, setting s, bool otherwise);
const char *loader_text(loader *l, setting s, const char *otherwise);

/* Fails because the setting is absent, or is not what `expected` describes. */
void loader_reject(loader *l, setting s, const char *expected);
/* Fails because of the setting's value, which asks for `feature`. */
void loader_refuse(loader *l, setting s, const char *feature);

/* ---- Tensors ---- */

typedef struct tensor_shape {
    int rank;
    int64_t sizes[TENSOR_MAX_RANK]; /* outermost first */
} tensor_shape;

const tensor *loader_find(const loader *l, const char *name); /* or NULL */
bool loader_has(const loader *l, const char *name);

/* The last size gives the columns, and the others together the rows. */
weight loader_weight(loader *l, const char *name, tensor_shape shape);
weight loader_matrix(loader *l, const char *name, int64_t rows, int64_t columns);
/* Decoded into floats that the plan owns; NULL after a failure. */
float *loader_floats(loader *l, const char *name, tensor_shape shape);
float *loader_vector(loader *l, const char *name, int64_t length);
/* For a weight in a role where the plan cannot rearrange the columns of its input. */
void loader_refuse_column_order(loader *l, const weight *w, const char *role);

/* Lets the tensors whose names start with `prefix` go unread. */
void loader_skip(loader *l, const char *prefix);
