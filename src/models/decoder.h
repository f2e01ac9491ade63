/* What dense decoders share: layers of attention and a gated feed-forward, each behind a norm.
 * A family reads its settings, and writes its attention from the parts here. */
#pragma once

#include "models/family.h"
#include "models/loader.h"

typedef struct decoder {
    loader *loader;
    model_traits *traits;
    const char *prefix; /* of Hugging Face tensor names */
    int32_t ffn_width;
    float epsilon;
    rotary_op rotary;
    value_id hidden;
} decoder;

/* A family's one entry point: adds the whole plan, or fails the loader. */
typedef void family_function(decoder *d);
family_function llama_build, mistral_build, qwen2_build, qwen3_build;

/* Reads the sizes and the rotary settings. `head_size` is the family's default in config.json, or
 * 0 to divide the width among the heads. */
void decoder_read_settings(decoder *d, int32_t head_size);
/* Attention within a window equals full attention until the window is full, so stop there. */
void decoder_limit_to_window(decoder *d, int32_t otherwise);
/* The same, for a family whose config.json says which layers have a window. */
void decoder_limit_to_layer_windows(decoder *d);

/* Adds every op. `attention` takes a layer's normalised input to what joins the residual. */
void decoder_build(decoder *d, value_id (*attention)(decoder *d, value_id x));

/* ---- Parts of the current layer ---- */

/* BIAS_OPTIONAL follows config.json's attention_bias or, in GGUF, the tensor's presence. */
typedef enum bias_rule { BIAS_NONE, BIAS_OPTIONAL, BIAS_REQUIRED } bias_rule;

typedef struct projections {
    value_id q, k, v;
} projections;

projections decoder_project(decoder *d, value_id x, bias_rule bias);
/* Over each `group` columns. */
value_id decoder_norm(decoder *d, value_id x, names name, int32_t group);
/* Rotates q and k, attends, and projects back to the model's width. */
value_id decoder_attend(decoder *d, projections p, bias_rule bias);
