/* A step: the one unit of work. Any number of sequences, each with one or many new tokens. */
#pragma once

#include "lathe.h"
#include "plan/adapter.h"

/* Keys and values are cached in blocks of this many positions. One block id stands for the same
 * positions in every layer of its cache_kind, and one state id for a sequence's state in every
 * recurrent op. Each kind has its own ids. The engine hands them out; the back end owns the
 * storage. */
enum { KV_BLOCK_TOKENS = 32, MAX_TOP_LOGPROBS = 20 };

typedef struct step_sequence {
    int32_t token_count;   /* its rows follow those of the sequence before it */
    int32_t position;      /* of its first new token; all earlier ones are in the cache */
    const int32_t *blocks; /* blocks[p / KV_BLOCK_TOKENS] holds position p, new ones included */
    /* The same for sliding layers. Entries wholly before position + 1 - plan.window are not read.
     */
    const int32_t *window_blocks;
    /* Recurrent ops start from state_from, or from zeros at position 0, and end in state_to. If the
     * two differ the first is left as it was, and other sequences may start from it too. */
    int32_t state_from, state_to;
    /* They also leave the state after each of the `kept_count` tokens before the last, oldest
     * first, so that draft tokens can be taken back. The first may replace state_from. Only for a
     * runner that `keeps_states`. */
    const int32_t *kept_states;
    int32_t kept_count;
    /* It takes LongRoPE's long frequencies, as all that is in its blocks did. */
    bool is_long;
    const adapter *adapter; /* or NULL; likewise. Only for a back end that `runs_adapters` */
    int32_t second_start, unpooled_count; /* as in lathe_input */
} step_sequence;

/* No op needs to know of kept states: a back end runs it over pieces 0 to kept_count in turn. Each
 * is a sequence of its own, whose rows follow those of the piece before. */
static inline step_sequence step_sequence_piece(const step_sequence *whole, int32_t index) {
    int32_t leading = whole->token_count - whole->kept_count;
    step_sequence piece = *whole;
    piece.kept_count = 0;
    piece.token_count = index == 0 ? leading : 1;
    if (index > 0) piece.position += leading + index - 1;
    if (index > 0) piece.state_from = whole->kept_states[index - 1];
    if (index < whole->kept_count) piece.state_to = whole->kept_states[index];
    return piece;
}

/* Of a sequence with `length` tokens in all, whether or not they have been run yet. */
static inline bool is_long_sequence(int32_t original_context, int32_t length) {
    return original_context > 0 && length > original_context;
}

/* logit = (logit > 0 ? logit / penalty : logit * penalty) + bias */
typedef struct logit_adjustment {
    lathe_token token;
    float penalty;
    float bias;
} logit_adjustment;

/* Applied in this order; plan/sampling.h is the definition. */
typedef struct sampling {
    const logit_adjustment *adjustments; /* at most one for a token */
    int32_t adjustment_count;
    bool temperature_last;   /* it then comes after top-p and min-p */
    const uint32_t *allowed; /* bit t % 32 of word t / 32 allows token t; NULL allows all */
    float temperature;       /* 0 is greedy: the lowest token among the largest logits */
    int32_t top_k;           /* 0 is off */
    float top_p;             /* 1 is off */
    float min_p;             /* 0 is off */
    uint64_t draw;           /* random bits: a hash of seed, choice and position */
} sampling;

/* What the step returns about one of its rows. */
typedef struct step_output {
    int32_t row;
    bool sample;
    /* Log-probabilities are those of the raw logits. */
    bool want_logprob; /* of the sampled token or, without `sample`, of `target` */
    sampling sampling;
    lathe_token target;
    int32_t top_count;
    float *logits;   /* [vocabulary] to fill, or NULL */
    float *hidden;   /* [width] to fill, or NULL */
    float *features; /* the same for plan.features, in the model's pass */
} step_output;

typedef struct step_result {
    bool not_finite; /* the row held NaN or no usable logit: the other fields mean nothing */
    lathe_token token;
    float logprob;
    lathe_logprob top[MAX_TOP_LOGPROBS];
} step_result;

/* The row of plan.features that belongs to output `index`. */
static inline int32_t step_feature_row(const plan *p, const step_output *outputs, int32_t index) {
    return plan_is_selected(p, p->features) ? index : outputs[index].row;
}

/* As an input token: whatever output `index` of the step before sampled. */
static inline lathe_token token_from_last_step(int32_t index) { return -1 - index; }

typedef struct step {
    const lathe_token *tokens; /* [token_count] */
    int32_t token_count;
    const step_sequence *sequences;
    int32_t sequence_count;
    const step_output *outputs; /* in rising order of row; two may name one row; may be empty */
    int32_t output_count;
    pass_kind pass;
    /* [token_count][width] for OP_ROWS. In a draft pass, NULL takes each row's features from the
     * step before, which was the model's pass over as many rows, without leaving the device. */
    const float *rows;
    /* If set, is shown each value that the back end computes whole, as rows[count][width], in the
     * plan's order. Values that fusion never forms are skipped, but never a router's logits. For
     * `verify`: it may be slow, but changes no result. */
    void (*trace)(void *context, value_id value, const float *rows, int32_t count);
    void *trace_context;
    /* Each sequence has one token and samples the next, and has the blocks for that one too. The
     * next step is likely to run just those tokens, so a back end may start on it unasked. Until
     * that step is submitted, every state id still gives what this one left. */
    bool goes_on;
    /* In a draft pass, if not 0: a back end may save time by taking the logits from this token on
     * to be minus infinity. */
    int32_t shortlist;
} step;

/* The adapter of the step's token `index` or, if `is_selected`, of that output's token. */
static inline const adapter *step_adapter_at(const step *s, bool is_selected, int32_t index) {
    const step_sequence *sequence = s->sequences;
    for (int32_t row = is_selected ? s->outputs[index].row : index; row >= sequence->token_count;)
        row -= sequence++->token_count;
    return sequence->adapter;
}

static inline bool step_has_adapters(const step *s) {
    for (int32_t i = 0; s->pass == PASS_MODEL && i < s->sequence_count; i++)
        if (s->sequences[i].adapter) return true;
    return false;
}
