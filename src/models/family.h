/* From a model file to a plan, by the model's family. */
#pragma once

#include "base/sampling_settings.h"
#include "formats/model_file.h"
#include "plan/plan.h"

/* How the hidden states of a text's tokens become its embedding. */
typedef enum pooling { POOL_LAST, POOL_MEAN, POOL_FIRST } pooling;

enum { MAX_SUPPRESSED_TOKENS = 256 };

typedef struct model_traits {
    const char *family; /* static */
    int32_t vocabulary, width, layers, context;
    int32_t heads, kv_heads, head_size; /* of the first layer, where layers differ */
    enum pooling pooling;
    bool lacks_head;         /* it was saved for embeddings alone, and its logits mean nothing */
    sampling_layer sampling; /* what the model's makers recommend */
    /* Never to be generated, such as the markers of an image. */
    lathe_token suppressed[MAX_SUPPRESSED_TOKENS];
    int32_t suppressed_count;
    /* Tensors that a trainer left beside the model's. The name points into the model file. */
    int32_t leftover_count;
    const char *first_leftover;
} model_traits;

/* Checks every tensor against the configuration. The plan points into `source`, which must outlive
 * it. Of the weights, only vectors (gains and biases) are read. `context` is the longest sequence
 * that will be run, or 0 for the model's own; some rotary scalings limit it. */
lathe_status family_build_plan(const model_file *source, int32_t context, plan **out,
                               model_traits *traits, lathe_error *error);

/* The same, filling in `notes`, which the caller frees either way. */
struct model_notes;
lathe_status family_build_noted_plan(const model_file *source, plan **out, model_traits *traits,
                                     struct model_notes *notes, lathe_error *error);

/* Whether a tensor of this name plays no part in text, as those of a vision tower do not. */
bool family_is_other_part(const char *name);
