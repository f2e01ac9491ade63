/* A layer's routed experts, in each of the layouts that files keep them in. */
#pragma once

#include "models/decoder.h"

typedef struct expert_set {
    gated_ffn_op *experts; /* [count]; NULL after a failure */
    int32_t count, chosen;
    int64_t ffn_width;
    /* A family may change these before it reads the matrices. */
    int64_t width; /* of their inputs and outputs */
    bool is_ungated;
} expert_set;

/* Reads how many experts there are and how many a token uses, and makes room for them. */
expert_set experts_new(decoder *d, const char *chosen_key, int64_t ffn_width);
/* Finds their matrices, which Hugging Face's names put under `module`. */
void experts_read(decoder *d, const expert_set *set, const char *module);
/* The router's logits. */
value_id experts_route(decoder *d, value_id x, const expert_set *set, const char *module,
                       bias_rule bias);
/* An op whose shares add up to 1. */
experts_op experts_op_of(const expert_set *set);

enum { GATING_SOFTMAX = 1, GATING_SIGMOID = 2 }; /* GGUF's expert_gating_func */

/* What a family knows of its router without asking the settings. */
typedef struct router_rules {
    bool sigmoid_scores;
    bool renormalises; /* unless the settings say */
    bool has_groups;   /* if the settings state some */
    /* Hugging Face's whole name for them within a layer, if the model has them; or NULL. */
    const char *choice_biases;
} router_rules;

/* An op with the router that DeepSeek brought in: reads its groups, biases and factor. */
experts_op experts_read_router(decoder *d, const expert_set *set, router_rules rules);
