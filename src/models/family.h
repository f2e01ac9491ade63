/* From a model file to a plan, by the model's family. */
#pragma once

#include "base/sampling_settings.h"
#include "formats/model_file.h"
#include "plan/plan.h"

/* How the hidden states of a text's tokens become its embedding. */
typedef enum pooling { POOL_LAST, POOL_MEAN, POOL_FIRST } pooling;

enum { MAX_SUPPRESSED_TOKENS = 256 };

enum { MAX_PROMPTS = 64 };

/* How a reranker takes a query and a document. */
typedef enum pair_form {
    PAIR_NONE,
    PAIR_ONE_SEPARATOR,  /* [CLS] A [SEP] B [SEP] */
    PAIR_TWO_SEPARATORS, /* <s> A </s> </s> B </s> */
    PAIR_QUESTION,       /* Qwen3-Reranker's chat, whose answer is "yes" or "no" */
} pair_form;

/* What a model's makers say about embedding or scoring with it. The plan owns the texts. */
typedef struct model_recipe {
    pair_form pair;
    bool keeps_length;     /* of an embedding, which otherwise becomes 1 */
    bool skips_prompt;     /* when it pools */
    bool lowers_case;      /* before the tokenizer does anything */
    bool scores_by_logit;  /* and not by its sigmoid */
    int32_t longest_input; /* or 0 for the context */
    int32_t prompt_count;
    const char *prompt_names[MAX_PROMPTS], *prompts[MAX_PROMPTS];
    const char *default_prompt_name;
} model_recipe;

typedef struct model_traits {
    const char *family; /* static */
    int32_t vocabulary, width, layers, context;
    int32_t heads, kv_heads, head_size; /* of the first layer, where layers differ */
    enum pooling pooling;
    model_recipe recipe;
    bool is_encoder;
    int32_t output_width;    /* of an embedding; 1 for a reranker's score */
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
