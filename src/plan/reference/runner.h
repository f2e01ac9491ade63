/* What the reference's files share. */
#pragma once

#include "plan/reference.h"

/* All blocks of one cache_kind. */
typedef struct store {
    float *blocks; /* [block count][block_floats] */
    int64_t block_floats;
} store;

struct runner {
    const plan *plan;
    int32_t *slot_of;       /* [op_count]; values that are never alive together share a slot */
    int64_t *cache_offsets; /* [cache_count] of each cache's part of a block */
    int64_t *state_offsets; /* [op_count] of any other op's part of a state or block */
    int64_t slot_floats;
    size_t region_bytes;
    float *slots;       /* [slot count][slot_floats]; starts the one region that holds all these */
    float *gates, *ups; /* [slot_floats] each: the inside of a feed-forward op */
    float *expert_inputs, *expert_outputs; /* [slot_floats] each */
    float *scratch;         /* a decoded weight row, a head's attention scores, or sampling's */
    uint8_t *gathered;      /* a weight row that its file does not hold in one piece */
    int32_t *chosen_groups; /* by an indexer, for the query in hand */
    /* A cache's part of a block is [KV_BLOCK_TOKENS][key, value][kv width]. */
    store stores[CACHE_KIND_COUNT];
    route *routes; /* [rows] of an experts op */
    const float *const *guiding_logits;
    const step *step;     /* from submit to wait */
    step_result *results; /* [max_outputs] of the latest step */
};

static inline float *rows_of(const runner *r, value_id value) {
    return r->slots + r->slot_of[value] * r->slot_floats;
}

static inline float *block_at(const runner *r, cache_kind kind, int32_t id) {
    return r->stores[kind].blocks + id * r->stores[kind].block_floats;
}

static inline int64_t kv_width(const attention_op *attention) {
    return (int64_t)attention->kv_heads * attention->head_size;
}

float reference_dot(const float *a, const float *b, int64_t length);

/* Each writes the op's value. `count` is its number of rows. */
void reference_run_op(const runner *r, const step *s, value_id value, int64_t count);
void reference_attend(const runner *r, const step *s, value_id value);
void reference_attend_latents(const runner *r, const step *s, value_id value);
void reference_attend_spans(const runner *r, const step *s, value_id value);
void reference_normalise_layer(const runner *r, value_id value, int64_t count);
void reference_work_on_texts(const runner *r, const step *s, value_id value);
void reference_recur(const runner *r, const step *s, value_id value);
void reference_work_on_streams(const runner *r, value_id value, int64_t count);

/* One row of an n-gram embedding. `is_first` in its sequence, it ignores what `state` holds. */
void reference_embed_ngrams(const runner *r, const step *s, const op *o, int64_t row, float *state,
                            bool is_first, float *out);

/* For attention with an indexer. The second fills in `chosen_groups`. */
void reference_cache_index(const runner *r, const op *o, const step *s);
void reference_choose_groups(const runner *r, const op *o, const step_sequence *sequence,
                             int32_t position, int64_t row);
