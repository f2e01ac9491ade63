/* The ops that carry a state from token to token. */
#pragma once

#include "backends/cpu/workspace.h"

typedef struct recurrent_call {
    const op *op;
    const step *step;
    const row_place *places; /* [tokens] */
    uint8_t *states;         /* this op's part of state 0 */
    size_t state_stride;     /* from one state to the next, over all ops */
    const float *inputs[OP_MAX_INPUTS];
    float *out;
} recurrent_call;

size_t recurrent_state_bytes(const op *o, const cpu_kernels *kernels);
size_t delta_rule_shared_bytes(const delta_rule_op *rule, int tokens);

void convolution_run(const workspace *w, const recurrent_call *call);
void delta_rule_run(const workspace *w, const recurrent_call *call);
void scan_run(const workspace *w, const recurrent_call *call);
