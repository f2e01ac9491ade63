/* These ops go token by token, so it makes no difference where a prompt is cut. */
#include "backends/cpu/recurrent.h"

#include <math.h>
#include <string.h>

#include "base/common.h"

typedef struct recurrent_job {
    const workspace *workspace;
    recurrent_call call;
} recurrent_job;

static float *state_of(const recurrent_call *call, int32_t id) {
    return (float *)(call->states + id * call->state_stride);
}

static int64_t first_row_of(const recurrent_call *call, const step_sequence *sequence) {
    int64_t row = 0;
    for (const step_sequence *s = call->step->sequences; s < sequence; s++) row += s->token_count;
    return row;
}

/* Of `count` floats from `first` on. A new sequence gets zeros, where its state will end. */
static const float *starting_state(const recurrent_call *call, const step_sequence *sequence,
                                   int64_t first, int64_t count) {
    if (sequence->position > 0) return state_of(call, sequence->state_from) + first;
    return memset(state_of(call, sequence->state_to) + first, 0, count * sizeof(float));
}

/* A head's state is cut into slabs of columns, each of which a whole prompt passes through while it
 * stays in the first-level cache. */
static int slab_columns(const cpu_kernels *kernels) { return 2 * kernels->panel_rows; }

static int64_t head_floats(const delta_rule_op *rule, const cpu_kernels *kernels) {
    return rule->key_size * round_up(rule->value_size, slab_columns(kernels));
}

static int64_t scan_head_floats(const scan_op *scan, const cpu_kernels *kernels) {
    return scan->state_size * round_up(scan->head_size, kernels->panel_rows);
}

size_t recurrent_state_bytes(const op *o, const cpu_kernels *kernels) {
    int64_t floats = o->kind == OP_DELTA_RULE
                         ? o->delta_rule.value_heads * head_floats(&o->delta_rule, kernels)
                         : op_state_floats(o);
    if (o->kind == OP_SCAN) floats = o->scan.heads * scan_head_floats(&o->scan, kernels);
    return round_up(floats * (int64_t)sizeof(float), 64);
}

/* ---- Convolution ---- */

/* The input `back` tokens before `row`; NULL before the sequence began. */
static const float *earlier_input(const recurrent_call *call, int64_t row, int back) {
    row_place place = call->places[row];
    int64_t width = call->op->width, index = place.position - place.sequence->position - back;
    if (index >= 0) return call->inputs[0] + (row - back) * width;
    if (place.position < back) return NULL;
    return state_of(call, place.sequence->state_from) +
           (convolution_history(&call->op->convolution) + index) * width;
}

static void convolve_row(void *context, int64_t row, int thread) {
    (void)thread;
    const recurrent_job *job = context;
    const op *o = job->call.op;
    const float *rows[MAX_CONVOLUTION_TAPS];
    for (int tap = 0; tap < o->convolution.taps; tap++)
        rows[tap] = earlier_input(&job->call, row,
                                  (o->convolution.taps - 1 - tap) * (o->convolution.gap + 1));
    job->workspace->kernels->convolve(&o->convolution, rows, o->width,
                                      job->call.out + row * o->width);
}

void convolution_run(const workspace *w, const recurrent_call *call) {
    const step *s = call->step;
    int64_t width = call->op->width;
    workspace_for_rows(w, s->token_count, width, convolve_row, &(recurrent_job){w, *call});
    int kept = convolution_history(&call->op->convolution);
    for (int32_t i = 0, last_row = -1; i < s->sequence_count; i++) {
        last_row += s->sequences[i].token_count;
        float *state = state_of(call, s->sequences[i].state_to);
        for (int slot = 0; slot < kept; slot++) {
            const float *input = earlier_input(call, last_row, kept - 1 - slot);
            if (input) memcpy(state + slot * width, input, width * sizeof *state);
        }
    }
}

/* ---- The delta rule ---- */

/* The shared memory is [key head][token] of: the scaled query, the unit key, and their product. */
static int64_t pair_floats(const delta_rule_op *rule) { return 2 * (int64_t)rule->key_size + 16; }

size_t delta_rule_shared_bytes(const delta_rule_op *rule, int tokens) {
    return sizeof(float) * pair_floats(rule) * rule->key_heads * tokens;
}

static float *pair_of(const recurrent_job *job, int key_head, int64_t row) {
    return (float *)job->workspace->shared +
           ((int64_t)key_head * job->call.step->token_count + row) *
               pair_floats(&job->call.op->delta_rule);
}

static int64_t input_width(const delta_rule_op *rule) {
    return 2 * (int64_t)rule->key_heads * rule->key_size +
           (int64_t)rule->value_heads * rule->value_size;
}

static void prepare_pairs(void *context, int64_t row, int thread) {
    (void)thread;
    const recurrent_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    const delta_rule_op *rule = &job->call.op->delta_rule;
    int size = rule->key_size;
    for (int head = 0; head < rule->key_heads; head++) {
        const float *q = job->call.inputs[0] + row * input_width(rule) + (int64_t)head * size;
        const float *k = q + (int64_t)rule->key_heads * size;
        float q_factor = 1 / (sqrtf(kernels->dot(q, q, size) + 1e-6F) * sqrtf((float)size));
        float k_factor = 1 / sqrtf(kernels->dot(k, k, size) + 1e-6F);
        float *query = pair_of(job, head, row), *key = query + size;
        kernels->scale((scale_op){.factor = q_factor}, q, size, query);
        kernels->scale((scale_op){.factor = k_factor}, k, size, key);
        key[size] = kernels->dot(query, key, size);
    }
}

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static void run_head(void *context, int64_t task, int thread) {
    const recurrent_job *job = context;
    const recurrent_call *call = &job->call;
    const cpu_kernels *kernels = job->workspace->kernels;
    const delta_rule_op *rule = &call->op->delta_rule;
    const step_sequence *sequence = &call->step->sequences[task / rule->value_heads];
    int head = (int)(task % rule->value_heads), tokens = sequence->token_count;
    int key_head =
        rule->tiled_heads ? head % rule->key_heads : head / (rule->value_heads / rule->key_heads);
    int64_t first_row = first_row_of(call, sequence);

    float *decays = workspace_scratch(job->workspace, thread), *rates = decays + tokens;
    for (int t = 0; t < tokens; t++) {
        int64_t at = (first_row + t) * rule->value_heads + head;
        decays[t] =
            expf(rule->decay_rates[head] * softplus(call->inputs[1][at] + rule->step_biases[head]));
        rates[t] = 1 / (1 + expf(-call->inputs[2][at]));
    }

    int64_t floats = head_floats(rule, kernels), head_start = (int64_t)head * rule->value_size;
    float *to = state_of(call, sequence->state_to) + head * floats;
    const float *from = starting_state(call, sequence, head * floats, floats);
    const float *values = call->inputs[0] + input_width(rule) - call->op->width + head_start;
    for (int64_t column = 0; column < rule->value_size; column += slab_columns(kernels))
        for (int64_t t = 0, row = first_row; t < tokens; t++, row++) {
            const float *query = pair_of(job, key_head, row), *key = query + rule->key_size;
            kernels->delta_rule(&(delta_step){
                .from = (t ? to : from) + column * rule->key_size,
                .to = to + column * rule->key_size,
                .key_size = rule->key_size,
                .columns = (int)min64(slab_columns(kernels), rule->value_size - column),
                .query = query,
                .key = key,
                .query_dot_key = key[rule->key_size],
                .value = values + row * input_width(rule) + column,
                .decay = decays[t],
                .rate = rates[t],
                .out = call->out + row * call->op->width + head_start + column,
            });
        }
}

void delta_rule_run(const workspace *w, const recurrent_call *call) {
    const delta_rule_op *rule = &call->op->delta_rule;
    recurrent_job job = {w, *call};
    workspace_for_rows(w, call->step->token_count, input_width(rule), prepare_pairs, &job);
    thread_pool_run(w->pool, (int64_t)call->step->sequence_count * rule->value_heads, run_head,
                    &job);
}

/* ---- Mamba-2's scan ---- */

static void scan_head(void *context, int64_t task, int thread) {
    const recurrent_job *job = context;
    const recurrent_call *call = &job->call;
    const cpu_kernels *kernels = job->workspace->kernels;
    const scan_op *scan = &call->op->scan;
    const step_sequence *sequence = &call->step->sequences[task / scan->heads];
    int head = (int)(task % scan->heads), tokens = sequence->token_count;
    int64_t first_row = first_row_of(call, sequence), width = call->op->width;

    float *steps = workspace_scratch(job->workspace, thread), *decays = steps + tokens;
    for (int t = 0; t < tokens; t++) {
        float dt = call->inputs[1][(first_row + t) * scan->heads + head];
        steps[t] = softplus(dt + scan->step_biases[head]);
        decays[t] = expf(scan->decay_rates[head] * steps[t]);
    }

    int64_t floats = scan_head_floats(scan, kernels);
    float *to = state_of(call, sequence->state_to) + head * floats;
    const float *from = starting_state(call, sequence, head * floats, floats);
    const float *x = call->inputs[0] + first_row * scan_input_width(scan);
    const float *b = x + width + (int64_t)(head / (scan->heads / scan->groups)) * scan->state_size;
    int64_t head_start = (int64_t)head * scan->head_size;
    for (int64_t column = 0; column < scan->head_size; column += kernels->panel_rows)
        kernels->scan(&(scan_stretch){
            .from = from + column * scan->state_size,
            .to = to + column * scan->state_size,
            .state_size = scan->state_size,
            .tokens = tokens,
            .columns = (int)min64(kernels->panel_rows, scan->head_size - column),
            .x = x + head_start + column,
            .b = b,
            .c = b + (int64_t)scan->groups * scan->state_size,
            .steps = steps,
            .decays = decays,
            .skip = scan->skips[head],
            .out = call->out + first_row * width + head_start + column,
            .x_stride = scan_input_width(scan),
            .out_stride = width,
        });
}

static void gate_and_normalise(void *context, int64_t row, int thread) {
    (void)thread;
    const recurrent_job *job = context;
    const cpu_kernels *kernels = job->workspace->kernels;
    const scan_op *scan = &job->call.op->scan;
    int64_t width = job->call.op->width;
    float *y = job->call.out + row * width;
    kernels->gate((activation){.kind = ACTIVATION_SILU}, job->call.inputs[2] + row * width, y,
                  width, y);
    for (int64_t at = 0; at < width; at += scan->norm_group)
        kernels->normalise(y + at, scan->gains + at, scan->norm_group, scan->epsilon, y + at);
}

void scan_run(const workspace *w, const recurrent_call *call) {
    recurrent_job job = {w, *call};
    thread_pool_run(w->pool, (int64_t)call->step->sequence_count * call->op->scan.heads, scan_head,
                    &job);
    workspace_for_rows(w, call->step->token_count, call->op->width, gate_and_normalise, &job);
}
