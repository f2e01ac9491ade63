/* A plan as MLX runs it. */
#pragma once

#include "backends/mlx/lanes.h"
#include "backends/mlx/matrix.h"
#include "plan/backend.h"

enum { OP_CONSTANTS = 4 };

/* What an op needs beside its settings. */
typedef struct prepared_op {
    value_id kernel;    /* the op whose product also gives this one's value, or itself */
    bool is_modest;     /* as in `product` */
    const matrix *tied; /* an earlier op's table, in place of `in` */
    /* A table; or linear ops of one input; or a gate, and then `up` too unless their types differ
     */
    matrix in, up, down;
    int32_t first_row; /* of a linear op, in its kernel's matrix */
    mx_array *constants[OP_CONSTANTS];
    int32_t first_part; /* of an attention op's keys and then values, among its lanes' */
    mx_array **states;  /* [options.states] of a recurrent op. Equal states share an array. */
} prepared_op;

struct runner {
    const plan *plan;
    runner_options options;
    prepared_op *ops; /* [op_count] */
    lane_set caches[CACHE_STATE];
    value_id
        opening_ops; /* a step's first few layers, which may be started before it is asked for */
    bool runs_ahead;

    const step *step;  /* that is running */
    int32_t row_count; /* of the values being built: its tokens, and after OP_SELECT its outputs */
    mx_array **values; /* [op_count], each [rows, width] in any float type while it is alive */
    mx_array *tokens, *positions; /* [token_count] */
    mx_array *opening_end;        /* the last value of the opening ops */
    mx_array **pieces;            /* [2 * max_sequences + max_tokens], to be joined */
    lathe_token *sampled;         /* [max_outputs] by the last step */
    step_sequence *foreseen;      /* [max_sequences] */
    int32_t foreseen_count;       /* of those whose opening ops have been started unasked; or 0 */
    lathe_error failure;          /* of MLX in a step, after which the caches cannot be trusted */
};

/* No op after this one reads the value. */
static inline value_id last_reader(const runner *r, value_id value) {
    value_id last = r->plan->last_reads[value];
    return last == READ_BY_CALLER ? r->plan->logits : last;
}

/* Even after a failure, the runner must be given to runner_release. */
lathe_status runner_load(runner *r, runner_info *info, lathe_error *error);
void runner_release(runner *r);

/* ---- A step, in order. All are called inside mx_enter. ---- */

value_id forward_count_opening_ops(const plan *p);
/* Gives `s` its lanes and starts its opening ops, on `tokens` if those are not NULL. A failure
 * starts nothing. */
lathe_status forward_open(runner *r, const step *s, const mx_array *tokens, lathe_error *error);
/* Starts the other ops. It leaves the logits and the hidden states held. */
void forward_complete(runner *r, const step *s);
void forward_release(runner *r);

/* What the host reads of a step's outputs. Those that nobody asked for stay NULL. */
typedef enum reading {
    READ_LARGEST_LOGIT, /* [outputs], like the next three; NaN if the row holds any */
    READ_LARGEST_SCORE,
    READ_TOKEN,
    READ_TOTAL,      /* of e^(logit - largest) */
    READ_TOP_TOKENS, /* [outputs][the largest top_count] */
    READ_LOGITS,
    READ_HIDDEN,
    READINGS
} reading;

/* Starts sampling from the running step's logits. `held` starts zeroed. */
void sample_start(const runner *r, mx_array *held[READINGS]);
/* Waits for those arrays alone, and lets go of them. */
void sample_read(runner *r, const step *s, mx_array *held[READINGS], step_result *results);

/* ---- Ops with files of their own. Those that prepare are called inside mx_enter. ---- */

bool attention_prepare(runner *r, value_id value);
mx_array *attention_run(runner *r, value_id value);

mx_array *gate_run(activation how, mx_array *gate, mx_array *x, mx_type type);
mx_array *gated_ffn_run(const runner *r, value_id value);
mx_array *experts_run(const runner *r, value_id value);

void convolution_prepare(runner *r, value_id value);
mx_array *convolution_run(runner *r, value_id value);
void delta_rule_prepare(runner *r, value_id value);
mx_array *delta_rule_run(runner *r, value_id value);
void scan_prepare(runner *r, value_id value);
mx_array *scan_run(runner *r, value_id value);

static inline mx_array *input_of(const runner *r, value_id value, int input) {
    return r->values[r->plan->ops[value].inputs[input]];
}

static inline lathe_token known_token(const runner *r, lathe_token token) {
    return token >= 0 ? token : r->sampled[token_from_last_step(token)];
}
