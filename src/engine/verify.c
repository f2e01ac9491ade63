/* The tokens go through in windows, each a prompt step and then some single-token steps, twice.
 *
 * The first time, the device is traced, and the reference carries on from the device's own value
 * after every op. Rounding then cannot pile up over the layers, so each op gets a tight bound, and
 * the first to exceed it is the one at fault. The second time, nothing is traced, so the device
 * runs its fused kernels and recorded graphs as in use, and only the logits are compared. */
#include "engine/verify.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "engine/device.h"
#include "engine/report.h"
#include "engine/request.h"
#include "engine/rounding.h"
#include "plan/reference.h"
#include "text/tokenizer.h"

enum { WINDOW = 48, SINGLE_STEPS = 6 };

/* Bounds on rounding_error. */
static const double FLOAT_TOLERANCE = 0.01;     /* 16-bit operands */
static const double INT8_TOLERANCE = 0.10;      /* 8-bit activations or cache */
static const double PASS_TOLERANCE = 0.05;      /* the logits of a whole pass... */
static const double INT8_PASS_TOLERANCE = 0.25; /* ...and of one with 8-bit values on the way */

static const char BUILT_IN_TEXT[] =
    "A lathe turns a piece of wood or metal against a fixed tool. The oldest known picture of one, "
    "from Egypt, is about 2,300 years old: one worker pulls a cord to spin the piece, while "
    "another "
    "holds the chisel. Later machines used a treadle, then steam, and now a computer.";

typedef struct difference {
    bool found;
    int32_t position;
    value_id value;
    double error, tolerance;
    bool in_single_step;
} difference;

typedef struct verifier {
    const blueprint *blueprint;
    device device, reference;
    const lathe_token *tokens;
    int32_t token_count;
    int32_t *blocks; /* [2][block_count]: of the traced run, then of the plain one */
    int32_t block_count;

    /* The window. */
    int32_t start, singles_from, end;
    int32_t step_start;
    float **traced;   /* [op_count][WINDOW][width] of the device */
    bool *was_traced; /* [op_count][WINDOW] */
    bool *is_int8;    /* [op_count][WINDOW]: rounded to 8 bits since the last traced values */
    float *logits;    /* [device, reference][WINDOW][vocabulary] */

    int64_t values_compared;
    int32_t positions, same_top_token;
    double largest_error, largest_logit_error;
    difference first;
} verifier;

/* ---- Comparing ---- */

static int32_t top_token(const float *logits, int32_t vocabulary) {
    int32_t top = 0;
    for (int32_t i = 1; i < vocabulary; i++)
        if (logits[i] > logits[top]) top = i;
    return top;
}

/* Values arrive in the plan's order, so of those at one position the earliest is kept. */
static void judge(verifier *v, int32_t position, value_id value, double error, double tolerance) {
    v->values_compared++;
    if (error <= tolerance || (v->first.found && v->first.position <= position)) return;
    v->first = (difference){true, position, value, error, tolerance, position >= v->singles_from};
}

static bool model_rounds_to_int8(const blueprint *b) {
    for (const op *o = b->plan->ops; o < b->plan->ops + b->plan->op_count; o++)
        if (rounding_is_int8(o, b->kv_type)) return true;
    return false;
}

static void record_device(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    int64_t width = v->blueprint->plan->ops[value].width;
    int32_t first_row = v->step_start - v->start;
    memcpy(v->traced[value] + first_row * width, rows, (size_t)(count * width) * sizeof *rows);
    for (int32_t i = 0; i < count; i++) v->was_traced[value * WINDOW + first_row + i] = true;
}

/* The reference shows its own storage, so writing to it changes what its later ops read. */
static void follow_device(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    const blueprint *b = v->blueprint;
    const op *o = &b->plan->ops[value];
    double usual_length = rounding_usual_length(rows, count, o->width, (double[WINDOW]){0});
    for (int32_t row = 0; row < count; row++) {
        bool is_int8 = rounding_is_int8(o, b->kv_type);
        for (int32_t i = 0; i < o->input_count; i++) {
            int32_t input = o->inputs[i] * WINDOW + row;
            is_int8 |= !v->was_traced[input] && v->is_int8[input];
        }
        v->is_int8[value * WINDOW + row] = is_int8;
        if (!v->was_traced[value * WINDOW + row]) continue;

        const float *seen = v->traced[value] + (int64_t)row * o->width;
        float *truth = (float *)rows + (int64_t)row * o->width;
        double error = rounding_error(seen, truth, o->width, usual_length);
        v->largest_error = fmax(v->largest_error, error);
        judge(v, v->start + row, value, error, is_int8 ? INT8_TOLERANCE : FLOAT_TOLERANCE);
        memcpy(truth, seen, (size_t)o->width * sizeof *seen);
        /* Attention magnifies the rounding of large keys, which is no fault of the device. */
        rounding_as_cached(b->plan, value, b->kv_type, truth);
    }
}

static double pass_tolerance(const blueprint *b) {
    return model_rounds_to_int8(b) ? INT8_PASS_TOLERANCE : PASS_TOLERANCE;
}

static float *logits_at(const verifier *v, const device *d, int32_t position) {
    int64_t row = (d == &v->reference ? WINDOW : 0) + position - v->start;
    return v->logits + row * v->blueprint->traits.vocabulary;
}

static void compare_logits(verifier *v, bool judged) {
    const blueprint *b = v->blueprint;
    int32_t vocabulary = b->traits.vocabulary;
    for (int32_t position = v->start; position < v->end; position++) {
        float *seen = logits_at(v, &v->device, position);
        float *truth = logits_at(v, &v->reference, position);
        rounding_centre(seen, vocabulary);
        rounding_centre(truth, vocabulary);
        double error = rounding_error(seen, truth, vocabulary, 0);
        v->largest_logit_error = fmax(v->largest_logit_error, error);
        v->same_top_token += top_token(seen, vocabulary) == top_token(truth, vocabulary);
        v->positions++;
        if (judged) judge(v, position, b->plan->logits, error, pass_tolerance(b));
    }
}

/* ---- Running ---- */

static lathe_status run_step(verifier *v, const device *d, int32_t start, int32_t end, bool traced,
                             lathe_error *error) {
    step_output outputs[WINDOW];
    step_result results[WINDOW];
    int32_t count = end - start;
    for (int32_t i = 0; i < count; i++)
        outputs[i] = (step_output){.row = i, .logits = logits_at(v, d, start + i)};
    step_sequence only = {.token_count = count,
                          .position = start,
                          .blocks = v->blocks + (traced ? 0 : v->block_count)};
    step s = {v->tokens + start, count, &only, 1, outputs, count, NULL, v};
    if (traced) s.trace = d == &v->reference ? follow_device : record_device;
    v->step_start = start;
    TRY(d->backend->submit(d->runner, &s, error));
    return d->backend->wait(d->runner, results, error);
}

static lathe_status run_both(verifier *v, bool traced, lathe_error *error) {
    TRY(run_step(v, &v->device, v->start, v->singles_from, traced, error));
    for (int32_t position = v->singles_from; position < v->end; position++)
        TRY(run_step(v, &v->device, position, position + 1, traced, error));
    return run_step(v, &v->reference, v->start, v->end, traced, error);
}

static lathe_status run_windows(verifier *v, lathe_error *error) {
    size_t flags = (size_t)v->blueprint->plan->op_count * WINDOW;
    for (v->start = 0; v->start < v->token_count && !v->first.found; v->start = v->end) {
        /* Of even sizes, since each needs enough rows to show what is usual. */
        int32_t left = v->token_count - v->start;
        v->end = v->start + divide_up(left, divide_up(left, WINDOW));
        v->singles_from = max64(v->end - SINGLE_STEPS, v->start + 1);
        memset(v->was_traced, 0, flags * sizeof *v->was_traced);
        TRY(run_both(v, true, error));
        TRY(run_both(v, false, error));
        compare_logits(v,
                       !v->first.found); /* a faulty op says more than the logits that it spoils */
    }
    return LATHE_OK;
}

static bool allocate(verifier *v) {
    const plan *p = v->blueprint->plan;
    size_t ops = (size_t)p->op_count;
    v->blocks = calloc(2 * (size_t)v->block_count, sizeof *v->blocks);
    v->traced = (float **)calloc(ops, sizeof *v->traced);
    v->was_traced = calloc(ops * WINDOW, sizeof *v->was_traced);
    v->is_int8 = calloc(ops * WINDOW, sizeof *v->is_int8);
    v->logits = calloc((size_t)v->blueprint->traits.vocabulary * 2 * WINDOW, sizeof *v->logits);
    if (!v->blocks || !v->traced || !v->was_traced || !v->is_int8 || !v->logits) return false;
    /* Backwards, so that a device which ignores the table shows it. */
    for (int32_t i = 0; i < 2 * v->block_count; i++) v->blocks[i] = 2 * v->block_count - 1 - i;
    for (size_t i = 0; i < ops; i++) {
        v->traced[i] = calloc((size_t)p->ops[i].width * WINDOW, sizeof(float));
        if (!v->traced[i]) return false;
    }
    return true;
}

static void release(verifier *v) {
    for (int32_t i = 0; v->traced && i < v->blueprint->plan->op_count; i++) free(v->traced[i]);
    free((void *)v->traced);
    free(v->was_traced);
    free(v->is_int8);
    free(v->logits);
    free(v->blocks);
    device_close(&v->device);
    device_close(&v->reference);
}

/* ---- The report ---- */

static void add_difference(report *r, json_object *root, const plan *p, const difference *first) {
    json_object *entry = report_add(r, root, "first_difference", json_object_new_object());
    report_integer(r, entry, "position", first->position);
    report_integer(r, entry, "layer", p->ops[first->value].layer);
    report_string(r, entry, "op", op_kind_name(p->ops[first->value].kind));
    report_integer(r, entry, "op_index", first->value);
    report_number(r, entry, "error", first->error);
    report_number(r, entry, "tolerance", first->tolerance);
    report_string(r, entry, "phase", first->in_single_step ? "decode" : "prompt");
}

static lathe_status write_report(const verifier *v, char **json, lathe_error *error) {
    const blueprint *b = v->blueprint;
    report r = {0};
    json_object *root = json_object_new_object();
    report_add(&r, root, "agree", json_object_new_boolean(!v->first.found));
    report_string(&r, root, "device", v->device.info.device);
    report_integer(&r, root, "positions", v->positions);
    report_integer(&r, root, "values_compared", v->values_compared);
    report_integer(&r, root, "same_top_token", v->same_top_token);
    report_number(&r, root, "largest_error", v->largest_error);
    report_number(&r, root, "tolerance",
                  model_rounds_to_int8(b) ? INT8_TOLERANCE : FLOAT_TOLERANCE);
    report_number(&r, root, "largest_logit_error", v->largest_logit_error);
    report_number(&r, root, "logit_tolerance", pass_tolerance(b));
    if (v->first.found)
        add_difference(&r, root, b->plan, &v->first);
    else
        report_null(&r, root, "first_difference");
    return report_finish(&r, root, json, error);
}

/* ---- Setting up ---- */

static lathe_status open_with_room(device *d, const blueprint *b, const backend *forced,
                                   lathe_error *error) {
    TRY(device_open(d, b, forced, error));
    if (d->info.blocks * KV_BLOCK_TOKENS >= b->options.kv_tokens) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY, "%s lacks the memory for so many tokens: verify fewer",
                d->info.device);
}

static lathe_status verify_tokens(blueprint *b, const backend *forced, const lathe_token *tokens,
                                  size_t count, char **json, lathe_error *error) {
    TRY(request_check_tokens("tokens", tokens, count, b->traits.vocabulary, blueprint_context(b),
                             error));
    verifier v = {.blueprint = b,
                  .tokens = tokens,
                  .token_count = (int32_t)count,
                  .block_count = divide_up((int64_t)count, KV_BLOCK_TOKENS)};
    b->options.context = v.token_count;
    b->options.kv_tokens = (int64_t)v.block_count * 2 * KV_BLOCK_TOKENS;
    b->options.max_running = 1;

    lathe_status status = open_with_room(&v.device, b, forced, error);
    if (status == LATHE_OK) status = open_with_room(&v.reference, b, &reference_backend, error);
    if (status == LATHE_OK && !allocate(&v)) status = FAIL_MEMORY(error);
    if (status == LATHE_OK) status = run_windows(&v, error);
    if (status == LATHE_OK) status = write_report(&v, json, error);
    release(&v);
    return status;
}

static lathe_status verify_built_in(blueprint *b, const backend *forced, char **json,
                                    lathe_error *error) {
    lathe_tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(b->source, NULL, &tokenizer, error));
    lathe_token *tokens = NULL;
    size_t count = 0;
    lathe_status status = lathe_tokenize(tokenizer, BUILT_IN_TEXT, sizeof BUILT_IN_TEXT - 1,
                                         LATHE_TOKENIZE_FRAME, &tokens, &count, error);
    lathe_tokenizer_free(tokenizer);
    count = (size_t)min64((int64_t)count, min64(WINDOW, blueprint_context(b)));
    if (status == LATHE_OK) status = verify_tokens(b, forced, tokens, count, json, error);
    free(tokens);
    return status;
}

lathe_status verify_on(const backend *forced, const char *path, const lathe_model_options *options,
                       const lathe_token *tokens, size_t count, char **json, lathe_error *error) {
    if (!json) return FAIL(error, LATHE_ERROR_ARGUMENT, "json is NULL: pass its address");
    *json = NULL;
    blueprint b;
    lathe_status status = blueprint_open(&b, path, options, error);
    if (status == LATHE_OK)
        status = count > 0 ? verify_tokens(&b, forced, tokens, count, json, error)
                           : verify_built_in(&b, forced, json, error);
    blueprint_close(&b);
    return status;
}

lathe_status lathe_verify(const char *path, const lathe_model_options *options,
                          const lathe_token *tokens, size_t count, char **json,
                          lathe_error *error) {
    return verify_on(NULL, path, options, tokens, count, json, error);
}
