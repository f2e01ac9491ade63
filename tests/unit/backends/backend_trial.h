/* Runs the same steps on a back end and on the reference, and fails the test where they differ.
 *
 * On a dense plan the two run apart. On any other, the reference carries on from the back end's own
 * rows after comparing each value, so both choose experts by the same logits and no near-tie can
 * part them; an op that has no reason to round to 8 bits is then held to BOUND_FLOATS. */
#pragma once

#include "base/buffer.h"
#include "plan/backend.h"
#include "plan/random_plan.h"

enum { TRIAL_SEQUENCES = 12, TRIAL_TOKENS = 160, TRIAL_OUTPUTS = 40 };
/* Sequence i starts out in state i; the rest are for tests to use. */
enum { TRIAL_STATES = TRIAL_SEQUENCES + 3 };

/* How far any row of any value may be from the reference's, relative to the row's length. Float
 * weights leave only 16-bit rounding; int8 activations cost about 0.6% in each product, and an
 * int8 cache about as much again. A dropped term or a wrong index costs far more. */
#define BOUND_FLOATS 0.004F
#define BOUND_INT8 0.04F
/* Repacking loses nothing, so a looked-up row differs by one rounding at most. */
#define BOUND_EXACT 1e-6F

typedef struct trial_options {
    random_shape shape;
    kv_type kv_type;
    int32_t context;        /* 0 for 256 */
    int32_t threads;        /* 0 for 2 */
    uint64_t weight_memory; /* as in runner_options */
    void (*alter)(plan *p);
    bool unchecked; /* the reference is not run, for tests that compare a back end with itself */
} trial_options;

typedef struct trial {
    const backend *tested;
    plan *plan;
    runner *runner, *reference;
    runner *twin; /* is traced in place of an untraced runner that the reference must follow */
    runner_options limits;
    runner_info info;
    random_shape shape;
    float bound, table_bound, worst;
    uint64_t random;
    bool traced; /* starts true */
    int32_t table_length;
    int32_t *tables;        /* [TRIAL_SEQUENCES][table_length] of scattered blocks */
    int32_t *window_tables; /* likewise; -1 where a sequence has given its block back */
    int32_t *free_window_blocks, free_window_count; /* the last given back is taken first */
    int32_t positions[TRIAL_SEQUENCES];
    bool is_long[TRIAL_SEQUENCES];
    /* A sequence's next feed goes from the one to the other, and leaves them equal. */
    int32_t states[TRIAL_SEQUENCES], next_states[TRIAL_SEQUENCES];

    /* The next step, as trial_feed and trial_ask have built it. */
    step step;
    lathe_token tokens[TRIAL_TOKENS];
    step_sequence sequences[TRIAL_SEQUENCES];
    step_output outputs[TRIAL_OUTPUTS];

    /* What the tested back end returned for the last one. */
    step_result results[TRIAL_OUTPUTS];
    float *logits; /* [TRIAL_OUTPUTS][vocabulary] */
    float *hidden; /* [TRIAL_OUTPUTS][width] */

    buffer *seen;     /* [op_count]: the rows that the tested back end traced */
    buffer *expected; /* [op_count]: the reference's rows */
    float *bounds;    /* [op_count] */
    step_output reference_outputs[TRIAL_OUTPUTS];
    value_id last_traced;
} trial;

trial *trial_open(const backend *tested, const trial_options *options);
void trial_close(trial *t);

/* Adds a sequence's next `count` tokens, which depend only on sequence and position, to the step.
 * Returns the last one's row. */
int32_t trial_feed(trial *t, int32_t sequence, int32_t count);
/* Asks for a row's logits, hidden state and greedy token. The caller may change the request. */
step_output *trial_ask(trial *t, int32_t row);
/* Compares every traced value, the logits and the hidden states; and the results with what
 * sample_row makes of the tested back end's own logits. */
void trial_run(trial *t);
/* A step that feeds one sequence and asks about its last row. */
void trial_advance(trial *t, int32_t sequence, int32_t count);
/* Makes `child` continue from where `parent` stands. It shares the parent's whole blocks of the
 * full cache, and gets copies of all else. */
void trial_fork(trial *t, int32_t parent, int32_t child);
/* A random number from 0 to limit - 1. */
int32_t trial_below(trial *t, int32_t limit);
