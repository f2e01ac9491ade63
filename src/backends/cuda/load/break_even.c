#include "backends/cuda/load/break_even.h"

#include <math.h>
#include <stdlib.h>

#include "backends/cuda/load/placement.h"
#include "base/common.h"
#include "plan/random_weights.h"

enum { TIMINGS = 2 };

/* -1 if there is none. */
static value_id conveyed_feed_forward(const resident_plan *r) {
    value_id value = r->plan->op_count - 1;
    for (; value >= 0; value--) {
        op_kind kind = r->plan->ops[value].kind;
        bool is_conveyed = r->usual.on_host[value] && !r->conveyed.on_host[value];
        if (is_conveyed && (kind == OP_GATED_FFN || kind == OP_EXPERTS)) break;
    }
    return value;
}

/* Random inputs spread the tokens over the experts, as a prompt does. */
static void fill_inputs(resident_plan *r, const op *o, int32_t rows) {
    uint64_t state = 1;
    for (int32_t i = 0; i < o->input_count; i++) {
        float *values = r->host->value_rows(r->host_runner, o->inputs[i]);
        for (int64_t at = 0; at < (int64_t)rows * r->plan->ops[o->inputs[i]].width; at++)
            values[at] = (float)(int16_t)random_plan_bits(&state) / INT16_MAX;
    }
}

static double seconds_on_host(resident_plan *r, value_id value, const step *s) {
    double least = INFINITY;
    for (int i = 0; i < TIMINGS; i++) {
        fill_inputs(r, &r->plan->ops[value], s->token_count);
        double start = seconds_now();
        r->host->run_ops(r->host_runner, s, value, value + 1);
        least = fmin(least, seconds_now() - start);
    }
    return least;
}

int32_t break_even_tokens(resident_plan *r) {
    value_id value = conveyed_feed_forward(r);
    lathe_token *tokens = calloc((size_t)r->work.max_tokens, sizeof *tokens);
    int32_t found = 0;
    if (value >= 0 && tokens) {
        double link = conveyor_seconds_for(&r->conveyor, placement_op_bytes(&r->plan->ops[value]));
        for (int32_t count = CUDA_SMALLEST_TILE; !found && count <= r->work.max_tokens;
             count *= 2) {
            step s = {tokens, count, &(step_sequence){.token_count = count}, .sequence_count = 1};
            if (seconds_on_host(r, value, &s) > link) found = count;
        }
    }
    free(tokens);
    return found;
}
