/* One conversion, and its stages:
 *
 *     model file -> family, taking notes -> output model -> types -> write -> check -> rename */
#pragma once

#include "base/json_build.h"
#include "convert/target.h"
#include "models/family.h"
#include "models/notes.h"

typedef struct conversion {
    lathe_convert_options options;
    const target *target;
    const struct type_mix *mix; /* NULL: each tensor keeps its type */

    model_file *source;
    plan *plan;
    model_traits traits;
    model_notes notes;
    lathe_tokenizer *tokenizer; /* NULL if the model has none */

    output_model model;
    bool failed; /* an allocation for the output model did */
} conversion;

/* Whether its plan ends with a vector or a score, and not with logits. */
static inline bool conversion_is_for_retrieval(const conversion *c) {
    return c->traits.is_encoder || c->traits.recipe.pair;
}

/* ---- For every stage, in conversion.c ---- */

void conversion_log(const conversion *c, bool is_warning, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Sets a key of config.json, or a GGUF key after its architecture's prefix. Takes over `value`. */
json_object *conversion_set(conversion *c, const char *key, json_object *value);
void conversion_unset(conversion *c, const char *key);
/* The source's setting of that name, or NULL. */
json_object *conversion_stated(const conversion *c, const char *key);
/* With the fewest digits that give this float back. */
json_object *conversion_real(double value);

/* ---- Tensors, in tensors.c. Each starts with the type of its source. ---- */

void conversion_build_tensors(conversion *c);
/* `parts` must last as long as the output model. The result is valid until the next tensor is
 * added, and NULL after a failure. */
output_tensor *conversion_add_tensor(conversion *c, const char *name, tensor_shape shape,
                                     const weight *parts, int32_t part_count);
/* Adds a tensor whose values the caller fills in; NULL after a failure. */
float *conversion_add_floats(conversion *c, const char *name, tensor_shape shape);

/* ---- Settings, in settings.c and rotary_settings.c ---- */

/* Each may use the tensors' names. */
void conversion_build_settings(conversion *c);
void conversion_build_rotary(conversion *c);

/* ---- What goes with the model, in usage.c: its tokenizer, sampling defaults and pooling ---- */

lathe_status conversion_build_usage(conversion *c, lathe_error *error);
/* Whether a model's folder may have this file, which is named from the folder. */
bool conversion_is_model_file(const char *name);

/* ---- Types, in types.c ---- */

lathe_status conversion_find_mix(conversion *c, lathe_error *error);
/* Chooses each tensor's type, says what was stored in place of what, and names it in the settings.
 */
void conversion_choose_types(conversion *c);

/* ---- N-gram embeddings, in ngrams.c ---- */

void conversion_add_ngram_tensors(conversion *c, const op *o);
/* After the stop ids have been set. */
void conversion_finish_ngram_settings(conversion *c);

/* ---- In nesting.c ---- */

/* Puts a finished text model inside a whole one, if transformers needs that of its family. */
void conversion_nest(conversion *c);

/* ---- In check.c ---- */

/* Reads what was written at `path`, and fails unless it does the source's mathematics. */
lathe_status conversion_check(const conversion *c, const char *path, lathe_error *error);
