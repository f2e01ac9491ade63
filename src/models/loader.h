/* Checked reading of a checkpoint's settings and tensors, in either format.
 *
 * The first failure is kept, and later calls give harmless values, so that a family reads like its
 * mathematics and is checked once. */
#pragma once

#include "formats/checkpoint.h"
#include "plan/builder.h"

/* What each format calls a thing; NULL where it has no such thing. A GGUF setting is named without
 * its architecture's prefix. */
typedef struct names {
    const char *hugging_face;
    const char *gguf;
} names;

typedef struct loader {
    const checkpoint *source;
    bool is_gguf;
    const char *architecture; /* as the checkpoint spells it */
    bool *used;               /* [tensor count] */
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
} setting;

enum { REQUIRED = -1 }; /* in place of a default */

setting loader_setting(const loader *l, names name);
setting loader_member(const json_object *object, const char *key);

/* Each gives `otherwise` for an absent setting, and fails on one of the wrong kind. */
int32_t loader_count(loader *l, setting s, int32_t otherwise); /* at least 1 */
double loader_positive(loader *l, setting s, double otherwise);
bool loader_flag(loader *l, setting s, bool otherwise);
const char *loader_text(loader *l, setting s, const char *otherwise);

/* Fails because of the setting's value, which asks for `feature`. */
void loader_refuse(loader *l, setting s, const char *feature);

/* ---- Tensors ---- */

weight loader_matrix(loader *l, const char *name, int64_t rows, int64_t columns);
/* Decoded into floats that the plan owns; NULL after a failure. */
const float *loader_vector(loader *l, const char *name, int64_t length);
/* A tensor that no op reads means mathematics that the plan has left out. */
void loader_refuse_unused_tensors(loader *l);
