/* Writing a plan, one op at a time.
 *
 * Each call appends an op and returns its value. Callers check sizes that come from a file before
 * they get here; widths that do not fit together are a bug, and assert. After a failed allocation
 * calls do nothing, and plan_finish reports it. */
#pragma once

#include "base/buffer.h"
#include "lathe.h"
#include "plan/plan.h"

/* Starts as {0}. Ends with plan_finish or plan_abandon. */
typedef struct plan_builder {
    int32_t layer; /* set by the caller; labels the ops added next, but for embed and select */
    int32_t cache_count;
    int32_t window;
    bool is_recurrent;
    bool rounds_matrices; /* set by the caller: those added next `may_be_rounded` */
    bool selected;
    bool failed;
    plan_pass model;   /* once a head's pass has begun */
    value_id features; /* likewise */
    buffer ops;        /* op[] */
    struct plan_storage *storage;
} plan_builder;

/* `count` zeroed floats that the plan will own, for gains, biases and frequencies; or NULL. */
float *plan_new_floats(plan_builder *builder, int64_t count);
/* The same for matrices, and for experts. */
weight *plan_new_weights(plan_builder *builder, int32_t count);
gated_ffn_op *plan_new_experts(plan_builder *builder, int32_t count);

value_id plan_embed(plan_builder *builder, weight table);
/* Must be the first op of its pass. */
value_id plan_rows(plan_builder *builder, int32_t width);
value_id plan_norm(plan_builder *builder, value_id x, norm_op norm);
/* This and plan_gated_ffn add the ops that a matrix with a column order needs. */
value_id plan_linear(plan_builder *builder, value_id x, linear_op linear);
value_id plan_rotary(plan_builder *builder, value_id x, rotary_op rotary);
/* Fills in attention.cache_index. */
value_id plan_attention(plan_builder *builder, value_id q, value_id k, value_id v,
                        attention_op attention);
/* Attends to the keys and values that `lender`, an earlier attention op, has cached. */
value_id plan_borrowed_attention(plan_builder *builder, value_id q, value_id lender);
/* Without a gate, `down` may not have a column order. */
value_id plan_head_linear(plan_builder *builder, value_id x, head_linear_op linear);
typedef struct latent_inputs {
    value_id q, rotary_q, latent, rotary_key;
} latent_inputs;
value_id plan_latent_attention(plan_builder *builder, latent_inputs inputs, latent_op latent);
/* Makes the attention op that was added last a sparse one. The plan must own `x`. */
void plan_add_indexer(plan_builder *builder, const indexer *x, value_id queries, value_id keys);
value_id plan_gated_ffn(plan_builder *builder, value_id x, gated_ffn_op ffn);
value_id plan_add(plan_builder *builder, value_id a, value_id b);
value_id plan_select(plan_builder *builder, value_id x);
value_id plan_scale(plan_builder *builder, value_id x, scale_op scale);
value_id plan_gate(plan_builder *builder, value_id gate, value_id x, activation kind);
value_id plan_slice(plan_builder *builder, value_id x, slice_op slice);
/* Of up to OP_MAX_INPUTS values. */
value_id plan_concat(plan_builder *builder, const value_id *parts, int32_t count);
value_id plan_experts(plan_builder *builder, value_id x, value_id logits, experts_op experts);
/* `inputs` are as many as the work takes. */
value_id plan_streams(plan_builder *builder, streams_op streams, const value_id *inputs);
value_id plan_ngrams(plan_builder *builder, ngram_op ngrams);
value_id plan_convolution(plan_builder *builder, value_id x, convolution_op convolution);
value_id plan_delta_rule(plan_builder *builder, value_id qkv, value_id a, value_id b,
                         delta_rule_op rule);
value_id plan_scan(plan_builder *builder, value_id xbc, value_id dt, value_id z, scan_op scan);
value_id plan_layer_norm(plan_builder *builder, value_id x, layer_norm_op norm);
value_id plan_positions(plan_builder *builder, value_id x, positions_op tables);
value_id plan_span_attention(plan_builder *builder, value_id q, value_id k, value_id v,
                             span_attention_op attention);
value_id plan_pool(plan_builder *builder, value_id x, pool_op pool);

/* ---- A model with a draft head: a second plan, which the model's own must outlive ---- */

/* Starts an empty builder with the model's ops before `select`. Their values stay the same. */
void plan_copy_layers(plan_builder *builder, const plan *model);
/* After any ops that make `features`, adds the rest of the model's. Later ops are the head's pass.
 * With `features` of -1, the head takes the model's hidden state. */
void plan_begin_head(plan_builder *builder, const plan *model, value_id features);
/* Attends, with heads and a window of its own, to a cache of the model's pass. */
value_id plan_attention_to(plan_builder *builder, value_id q, value_id lender, attention_op own);

/* The last op added gives the logits. Empties the builder, whether or not it succeeds. */
lathe_status plan_finish(plan_builder *builder, value_id hidden, plan **out, lathe_error *error);
void plan_abandon(plan_builder *builder);
