/* What decoders share: a table of embeddings, layers on a residual stream, a norm and a head.
 * A family reads its settings, and writes its layers from the parts here. */
#pragma once

#include "models/family.h"
#include "models/loader.h"
#include "models/notes.h"
#include "models/registry.h"
#include "models/rotary.h"

/* Which layers attend to the whole context. The others have a window, or are recurrent. */
typedef struct layer_pattern {
    setting list;           /* says it for each layer. Without one, these are full: */
    int32_t leading;        /* the first so many layers, */
    int32_t period;         /* and the last of every so many */
    const char *other_type; /* config.json's word for the others */
    const char *full_type;  /* another word for a full layer; or NULL */
    bool starts_full;       /* it is the first of every `period` that is full */
} layer_pattern;

typedef struct decoder {
    loader *loader;
    model_traits *traits;
    const char *prefix; /* of Hugging Face tensor names */

    /* Llama's ways at first. A family changes these before it reads the settings. */
    activation activation;
    float gain_offset;      /* added to each gain in safetensors; GGUF holds the sum */
    bool gains_have_offset; /* already, in this folder */
    bool reads_own_activation;
    names ffn_norm, epsilon_name;
    const char *table_name;       /* of the embeddings, in Hugging Face's files */
    const char *layers_name;      /* likewise */
    const float *distance_biases; /* as in span_attention_op */
    rotary_defaults rotary_defaults;
    int32_t rotary_shift; /* as in rotary_op */
    bool has_query_gates; /* the queries' matrix has as many rows again */

    float epsilon;
    layer_pattern pattern;
    int32_t window;        /* of the layers that are not full; 0 for none */
    int32_t context_limit; /* whatever the settings claim */

    /* Of the current layer. */
    bool is_full_layer;
    attention_op attention;

    rotary_op rotaries[2]; /* the usual one and the sliding layers', each read at its first use */
    weight table;
    value_id hidden;
} decoder;

/* A family's one entry point: adds the whole plan, or fails the loader. */
typedef void family_function(decoder *d);
#define DECLARE_FAMILY(hugging_face, gguf, build) family_function build;
FAMILIES(DECLARE_FAMILY)

/* Adds every op, or fails the loader. Returns the final hidden state. */
typedef value_id plan_writer(loader *l, void *context);
/* Readies a loader that has its `source` and `error`, has `write` use it, and finishes the plan. */
lathe_status family_write_plan(loader *l, plan_writer *write, void *context, plan **out);

/* ---- Settings, in settings.c ---- */

/* Far above any real model; they keep products of sizes within 32 bits. */
enum { MAX_HEADS = 1 << 12, MAX_HEAD_SIZE = 1 << 12, MAX_CONTEXT = 1 << 24 };

decoder decoder_start(loader *l, model_traits *traits);
/* Reads the sizes. `defaults` are the family's, as loader_set_defaults takes them. Settings that
 * would change the mathematics are refused, unless the family has a default for them. */
void decoder_read_settings(decoder *d, const char *defaults);
int32_t decoder_count(decoder *d, const char *hugging_face, const char *gguf); /* required */
/* Reads the shape of the heads again, for a layer that has its own. */
void decoder_read_heads(decoder *d, setting kv_heads, setting head_size);
int32_t decoder_ffn_width(decoder *d); /* of the current layer */
/* Those that predict further tokens follow the model's own, and GGUF counts them among those. */
void decoder_skip_prediction_layers(decoder *d);

/* The three ways in which families say where windows are. In the first, every layer has one. */
void decoder_read_window(decoder *d);
void decoder_read_qwen_windows(decoder *d);
/* Unless the settings say otherwise, the last of every `period` layers is full. */
void decoder_read_alternating_windows(decoder *d, int32_t period);

/* Moves to the first layer or the next. False after the last one, or after a failure. */
bool decoder_next_layer(decoder *d);

/* ---- The whole model ---- */

/* Takes a layer's normalised input to what joins the residual. */
typedef value_id layer_part(decoder *d, value_id x);

/* A layer of these two parts, each behind a norm. */
value_id decoder_layer(decoder *d, value_id residual, layer_part *attention,
                       layer_part *feed_forward);
/* Adds every op of a model whose layers are all such. */
void decoder_build(decoder *d, layer_part *attention, layer_part *feed_forward);

/* Any other model begins with the first of these and ends with the second, which gives logits. */
value_id decoder_embed(decoder *d);
value_id decoder_finish(decoder *d, value_id residual);
weight decoder_output_head(decoder *d);
/* decoder_finish, with something else in the place of the usual final norm. */
value_id decoder_finish_with(decoder *d, value_id residual, layer_part *final_norm);

/* ---- Parts of the current layer, or of the model outside its layers ---- */

typedef struct tensor_name {
    char text[128];
} tensor_name;

tensor_name decoder_name(const decoder *d, names part, const char *ending);
bool decoder_has(const decoder *d, names part, const char *ending);
weight decoder_matrix(decoder *d, names part, int64_t rows, int64_t columns);
float *decoder_vector(decoder *d, names part, const char *ending, int64_t length);
/* Gains that GGUF stores under this name, and that config.json only implies. */
void decoder_imply_vector(decoder *d, const char *gguf, const float *values, int64_t length);

/* Where a file may keep a matrix instead: from row `first` of a tensor that has `rows` in all. */
typedef struct fused_place {
    names tensor;
    int64_t first, rows;
} fused_place;

/* From `place` if the file has that tensor, and otherwise under its own name. */
weight decoder_matrix_within(decoder *d, fused_place place, names part, int64_t rows,
                             int64_t columns);

/* BIAS_OPTIONAL follows config.json's attention_bias or, in GGUF, the tensor's presence. */
typedef enum bias_rule { BIAS_NONE, BIAS_OPTIONAL, BIAS_REQUIRED } bias_rule;

value_id decoder_linear(decoder *d, value_id x, names part, int64_t rows, int64_t columns,
                        bias_rule bias);
/* A norm's, as they are used. */
const float *decoder_gains(decoder *d, names part, int32_t count);
/* Over each `group` columns. */
value_id decoder_norm(decoder *d, value_id x, names part, int32_t group);

#define QUERY_NAMES ((names){"self_attn.q_proj", "attn_q"})
#define KEY_NAMES ((names){"self_attn.k_proj", "attn_k"})
#define VALUE_NAMES ((names){"self_attn.v_proj", "attn_v"})
#define QUERY_NORM_NAMES ((names){"self_attn.q_norm", "attn_q_norm"})
#define KEY_NORM_NAMES ((names){"self_attn.k_norm", "attn_k_norm"})

typedef struct projections {
    value_id q, k, v;
} projections;

/* From the model's width to so many heads. GGUF may have queries, keys and values in one tensor. */
value_id decoder_to_heads(decoder *d, value_id x, names part, int32_t heads, bias_rule bias);
projections decoder_project(decoder *d, value_id x, bias_rule bias);
/* Normalises each head's query and key. */
projections decoder_norm_heads(decoder *d, projections p);
value_id decoder_rotate(decoder *d, value_id x);
/* Rotates q and k, and attends. */
value_id decoder_attend(decoder *d, projections p);
/* For an encoder, whose window lies half on each side. */
value_id decoder_attend_both_ways(decoder *d, projections p);
/* From the heads back to the model's width. */
value_id decoder_from_heads(decoder *d, value_id x, bias_rule bias);

/* `module` holds the three matrices in Hugging Face's names, and ends each of GGUF's. */
value_id decoder_gated_ffn(decoder *d, value_id x, names module, int64_t ffn_width);
value_id decoder_ungated_ffn(decoder *d, value_id x, names module, int64_t ffn_width);
layer_part decoder_feed_forward;
