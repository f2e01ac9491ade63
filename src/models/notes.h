/* What a family knows of the other format, written down as it reads a model, for `lathe convert`.
 *
 * A setting or tensor that is read under both of its names is noted with no help from the family.
 * Nothing is noted unless the loader has notes. */
#pragma once

#include "models/rotary.h"

typedef struct noted_tensor {
    /* As the formats usually spell it, without any prefix for towers. NULL where one lacks it. */
    names name;
    int32_t layer;
    tensor_shape shape;
    tensor_shape other_shape; /* of floats, in the format that was not read; rank 0 if the same */
    weight stored;
    const float *floats; /* the plan's copy, if it keeps one */
    bool is_gain;        /* the decoder's gain_offset applies to it */
    float added;         /* to each gain in this file */
} noted_tensor;

typedef struct noted_rotary {
    const json_object *scaling; /* config.json's group of settings, or NULL */
    const char *type;           /* of the scaling, in either format's word */
    double base;
    rotary_op op; /* its head_size is 0 if no layer has this rotation */
} noted_rotary;

/* How Hugging Face's files of a family keep a layer's experts. */
typedef enum expert_layout {
    EXPERTS_APART,       /* N.gate_proj, N.up_proj and N.down_proj */
    EXPERTS_NUMBERED,    /* N.w1, N.w3 and N.w2 */
    EXPERTS_FUSED,       /* gate_up_proj and down_proj, each a stack */
    EXPERTS_ALTERNATING, /* the same, with gate and up rows alternating, and floats transposed */
    EXPERTS_AS_LINEARS,  /* as EXPERTS_FUSED, named input_linear and output_linear */
} expert_layout;

/* Starts as {0}. It points into the plan and the model file. */
typedef struct model_notes {
    bool is_gguf;            /* the spelling that was read */
    names architecture;      /* in both */
    const char *model_class; /* static; NULL where transformers' name follows from model_type */
    const char *whole_class; /* static; where only a class with towers gives the model a head */
    /* The settings that were read, and the family's defaults for them. */
    json_object *stated, *defaults;
    /* The settings that both formats have, in each one's spelling. Rotary ones are in `rotaries`.
     */
    json_object *hugging_face, *gguf;
    /* The sampling settings that the model states, likewise. */
    json_object *hugging_face_sampling, *gguf_sampling;
    bool states_pooling;

    json_object *spellings; /* a tensor's two names, by the one that is read */
    buffer tensors;         /* noted_tensor[], in the order of reading */
    float gain_offset;
    rotary_defaults rotary_defaults;
    noted_rotary rotaries[2]; /* the usual one and the sliding layers' */
    bool groups_value_heads;  /* of recurrent layers, in GGUF as in Hugging Face's files */
    bool lists_own_layers;    /* the family has noted each layer's kind, heads and width */
    const char *table_name;   /* static; the decoder's */
    expert_layout expert_layout;
    const char *expert_module; /* static */
} model_notes;

void notes_start(loader *l);
void notes_free(model_notes *notes);

/* For a family: a setting that one format states, and the other only implies. */
void notes_count(loader *l, names name, int64_t value);
void notes_flag(loader *l, names name, bool value);
void notes_text(loader *l, names name, const char *value);
/* These two take over `value`. The second adds it to the end of a list. */
void notes_json(loader *l, names name, json_object *value);
void notes_item(loader *l, names name, json_object *value);
void notes_experts(loader *l, expert_layout layout);
void notes_class(loader *l, const char *name); /* without "ForCausalLM" */

/* ---- For the loader and the decoder ---- */

/* Takes over `value`. Of a setting that differs by layer, the first value is kept. */
void notes_setting(loader *l, setting s, json_object *value);
void notes_sampling(loader *l, names name, double value);
void notes_spelling(loader *l, const char *read_as, names name);
void notes_tensor(loader *l, const char *read_as, tensor_shape shape, weight stored);
void notes_implied_vector(loader *l, const char *gguf, const float *values, int64_t length);
/* Puts a piece of the tensor that was noted last in its place. */
void notes_piece(loader *l, names name, tensor_shape shape, weight piece);
/* The tensor that was noted last, or NULL if there are no notes or the loader has failed. */
noted_tensor *notes_last_tensor(const loader *l);
