/* The tokens go through in stretches, each a prompt step and then some single-token steps, twice.
 *
 * The first time, the device is traced, and the reference carries on from the device's own value
 * after every op. Rounding then cannot pile up over the layers, so each op gets a tight bound, and
 * the first to exceed it is the one at fault. The second time, nothing is traced, so the device
 * runs its fused kernels and recorded graphs as in use, and only the logits are compared.
 *
 * Both times, the reference chooses experts by the device's router logits, which the first has
 * checked. So a near-tie cannot part the two, while a wrong choice from sound logits does.
 *
 * Some models magnify rounding from layer to layer. So before the logits are found too far off, the
 * reference runs a third time, with noise of the size of sound rounding. If that moves them about
 * as far, a sound device cannot be told from a faulty one, and the verdict is "inconclusive". */
#include "diagnose/verify.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "diagnose/report.h"
#include "diagnose/rounding.h"
#include "engine/load/device.h"
#include "engine/request.h"
#include "plan/reference.h"
#include "text/tokenizer/tokenizer.h"

enum { STRETCH = 48, SINGLE_STEPS = 6 };
/* Each is a sequence with its own cache. Only the reference makes the noisy run. */
typedef enum run { RUN_TRACED, RUN_PLAIN, RUN_NOISY, RUNS } run;
enum { NARROW_WINDOW = 20 }; /* positions; the built-in text is well past that */

/* Bounds on rounding_error. */
static const double FLOAT_TOLERANCE = 0.01;     /* 16-bit operands */
static const double INT8_TOLERANCE = 0.10;      /* 8-bit activations or cache */
static const double PASS_TOLERANCE = 0.05;      /* the logits of a whole pass... */
static const double INT8_PASS_TOLERANCE = 0.25; /* ...and of one with 8-bit values on the way */
/* Logits beyond their bound never pass, but prove no fault... */
static const double NOISE_MARGIN = 2;      /* ...within this many times what the noise does... */
static const double UNRELATED_ERROR = 0.8; /* ...unless they are all but unrelated */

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
    const model_spec *spec;
    device device, reference;
    const lathe_token *tokens;
    int32_t token_count;
    int32_t *blocks, *window_blocks; /* [RUNS][block_count] each */
    int32_t block_count;
    int32_t ring; /* blocks that a run's sliding layers use in turn; 0 if there are none */

    /* The stretch. */
    int32_t start, singles_from, end;
    int32_t step_start;
    float **traced;   /* [op_count][STRETCH][width] of the device */
    bool *was_traced; /* [op_count][STRETCH] */
    bool *is_int8;    /* [op_count][STRETCH]: rounded to 8 bits since the last traced values */
    float *logits;    /* [device, reference][RUNS][STRETCH][vocabulary] */

    int64_t values_compared;
    int64_t routes, same_routes; /* choices of experts, for one token in one layer */
    int32_t positions, same_top_token;
    double largest_error, largest_logit_error;
    uint64_t noise;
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

static bool model_rounds_to_int8(const model_spec *spec) {
    for (const op *o = spec->plan->ops; o < spec->plan->ops + spec->plan->op_count; o++)
        if (rounding_is_int8(o, spec->kv_type)) return true;
    return false;
}

static void record_device(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    int64_t width = v->spec->plan->ops[value].width;
    int32_t first_row = v->step_start - v->start;
    memcpy(v->traced[value] + first_row * width, rows, (size_t)(count * width) * sizeof *rows);
    for (int32_t i = 0; i < count; i++) v->was_traced[value * STRETCH + first_row + i] = true;
}

/* The reference shows its own storage, so writing to it changes what its later ops read. */
static void follow_device(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    const model_spec *spec = v->spec;
    const op *o = &spec->plan->ops[value];
    double usual_length = rounding_usual_length(rows, count, o->width, (double[STRETCH]){0});
    value_id sources[ROUNDING_MAX_SOURCES];
    int32_t source_count = rounding_sources(spec->plan, o, sources);
    for (int32_t row = 0; row < count; row++) {
        bool is_int8 = rounding_is_int8(o, spec->kv_type);
        for (int32_t i = 0; i < source_count; i++) {
            int32_t input = sources[i] * STRETCH + row;
            is_int8 |= !v->was_traced[input] && v->is_int8[input];
        }
        v->is_int8[value * STRETCH + row] = is_int8;
        if (!v->was_traced[value * STRETCH + row]) continue;

        const float *seen = v->traced[value] + (int64_t)row * o->width;
        float *truth = (float *)rows + (int64_t)row * o->width;
        double error = rounding_error(seen, truth, o->width, usual_length);
        v->largest_error = fmax(v->largest_error, error);
        judge(v, v->start + row, value, error, is_int8 ? INT8_TOLERANCE : FLOAT_TOLERANCE);
        memcpy(truth, seen, (size_t)o->width * sizeof *seen);
        /* Attention magnifies the rounding of large keys, which is no fault of the device. */
        rounding_as_cached(spec->plan, value, spec->kv_type, truth);
    }
}

static bool choose_alike(const experts_op *experts, const float *logits, const float *others) {
    route one, other;
    route_choose(experts, logits, &one);
    route_choose(experts, others, &other);
    for (int32_t rank = 0; rank < one.count; rank++)
        if (route_rank(&other, one.experts[rank]) < 0) return false;
    return true;
}

/* If `value` is a router's logits, counts the rows in which the reference would have chosen the
 * device's experts unguided. */
static void count_routes(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    const plan *p = v->spec->plan;
    for (const op *o = p->ops + value; o < p->ops + p->op_count; o++) {
        if (o->kind != OP_EXPERTS || o->inputs[1] != value) continue;
        v->routes += count;
        for (int32_t at = 0; at < count * o->experts.count; at += o->experts.count)
            v->same_routes += choose_alike(&o->experts, rows + at, v->traced[value] + at);
    }
}

static void add_noise(void *context, value_id value, const float *rows, int32_t count) {
    verifier *v = context;
    const op *o = &v->spec->plan->ops[value];
    for (int64_t row = 0; row < count; row++)
        rounding_imitate(o, v->spec->kv_type, (float *)rows + row * o->width, &v->noise);
}

static double pass_tolerance(const model_spec *spec) {
    return model_rounds_to_int8(spec) ? INT8_PASS_TOLERANCE : PASS_TOLERANCE;
}

static float *logits_at(const verifier *v, const device *d, run r, int32_t position) {
    int64_t row = ((d == &v->reference ? RUNS : 0) + r) * STRETCH + position - v->start;
    return v->logits + row * v->spec->traits.vocabulary;
}

static double logit_error(const verifier *v, float *seen, float *truth) {
    int32_t vocabulary = v->spec->traits.vocabulary;
    rounding_centre(seen, vocabulary);
    rounding_centre(truth, vocabulary);
    return rounding_error(seen, truth, vocabulary, 0);
}

/* How far a run's logits get, in this stretch, from those of the reference's plain run. */
static double largest_drift(const verifier *v, const device *d, run r) {
    double largest = 0;
    for (int32_t at = v->start; at < v->end; at++)
        largest = fmax(largest, logit_error(v, logits_at(v, d, r, at),
                                            logits_at(v, &v->reference, RUN_PLAIN, at)));
    return largest;
}

/* An error above `explained`, which is at least the tolerance, is the device's fault. */
static void compare_logits(verifier *v, double explained) {
    const model_spec *spec = v->spec;
    int32_t vocabulary = spec->traits.vocabulary;
    bool judged = !v->first.found; /* a faulty op says more than the logits that it spoils */
    for (int32_t at = v->start; at < v->end; at++) {
        float *seen = logits_at(v, &v->device, RUN_PLAIN, at);
        float *truth = logits_at(v, &v->reference, RUN_PLAIN, at);
        double error = logit_error(v, seen, truth);
        v->largest_logit_error = fmax(v->largest_logit_error, error);
        v->same_top_token += top_token(seen, vocabulary) == top_token(truth, vocabulary);
        v->positions++;
        if (!judged) continue;
        judge(v, at, spec->plan->logits, error, explained);
        /* However sensitive the model, tracing must not have changed what the device computes. */
        error = logit_error(v, seen, logits_at(v, &v->device, RUN_TRACED, at));
        judge(v, at, spec->plan->logits, error, PASS_TOLERANCE);
    }
}

/* ---- Running ---- */

/* Gives the run just the blocks that its sliding layers need for these positions. */
static const int32_t *slide(verifier *v, run r, int32_t start, int32_t end) {
    if (!v->ring) return NULL;
    int32_t *table = v->window_blocks + r * v->block_count;
    int64_t first = max64(0, start + 1 - v->spec->plan->window) / KV_BLOCK_TOKENS;
    for (int32_t i = 0; i < v->block_count; i++)
        table[i] = i >= first && i * KV_BLOCK_TOKENS < end ? i % v->ring * RUNS + (int32_t)r : -1;
    return table;
}

static lathe_status run_step(verifier *v, const device *d, int32_t start, int32_t end, run r,
                             lathe_error *error) {
    step_output outputs[STRETCH];
    step_result results[STRETCH];
    int32_t count = end - start;
    for (int32_t i = 0; i < count; i++)
        outputs[i] = (step_output){.row = i, .logits = logits_at(v, d, r, start + i)};
    step_sequence only = {.token_count = count,
                          .position = start,
                          .blocks = v->blocks + r * v->block_count,
                          .window_blocks = slide(v, r, start, end),
                          .state_from = r,
                          .state_to = r,
                          .is_long =
                              is_long_sequence(v->spec->plan->original_context, v->token_count)};
    step s = {v->tokens + start, count, &only, 1, outputs, count, .trace_context = v};
    if (d == &v->reference)
        s.trace = r == RUN_TRACED ? follow_device : r == RUN_PLAIN ? count_routes : add_noise;
    else if (r == RUN_TRACED)
        s.trace = record_device;
    v->step_start = start;
    TRY(d->backend->submit(d->runner, &s, error));
    return d->backend->wait(d->runner, results, error);
}

static lathe_status run_both(verifier *v, run r, lathe_error *error) {
    TRY(run_step(v, &v->device, v->start, v->singles_from, r, error));
    for (int32_t position = v->singles_from; position < v->end; position++)
        TRY(run_step(v, &v->device, position, position + 1, r, error));
    return run_step(v, &v->reference, v->start, v->end, r, error);
}

static lathe_status check_stretch(verifier *v, lathe_error *error) {
    TRY(run_both(v, RUN_TRACED, error));
    TRY(run_both(v, RUN_PLAIN, error));
    double explained = pass_tolerance(v->spec);
    bool is_far = !v->first.found && largest_drift(v, &v->device, RUN_PLAIN) > explained;
    /* A later stretch may need the noisy run's cache. */
    if (is_far || v->end < v->token_count)
        TRY(run_step(v, &v->reference, v->start, v->end, RUN_NOISY, error));
    if (is_far) {
        double by_noise = NOISE_MARGIN * largest_drift(v, &v->reference, RUN_NOISY);
        explained = fmax(explained, fmin(by_noise, UNRELATED_ERROR));
    }
    compare_logits(v, explained);
    return LATHE_OK;
}

static lathe_status run_stretches(verifier *v, lathe_error *error) {
    size_t flags = (size_t)v->spec->plan->op_count * STRETCH;
    reference_follow_routing(v->reference.runner, (const float *const *)v->traced);
    for (v->start = 0; v->start < v->token_count && !v->first.found; v->start = v->end) {
        /* Of even sizes, since each needs enough rows to show what is usual. */
        int32_t left = v->token_count - v->start;
        v->end = v->start + divide_up(left, divide_up(left, STRETCH));
        v->singles_from = max64(v->end - SINGLE_STEPS, v->start + 1);
        memset(v->was_traced, 0, flags * sizeof *v->was_traced);
        TRY(check_stretch(v, error));
    }
    return LATHE_OK;
}

static bool allocate(verifier *v) {
    const plan *p = v->spec->plan;
    size_t ops = (size_t)p->op_count;
    int32_t blocks = RUNS * v->block_count;
    v->blocks = calloc((size_t)blocks, sizeof *v->blocks);
    v->window_blocks = calloc((size_t)blocks, sizeof *v->window_blocks);
    v->traced = (float **)calloc(ops, sizeof *v->traced);
    v->was_traced = calloc(ops * STRETCH, sizeof *v->was_traced);
    v->is_int8 = calloc(ops * STRETCH, sizeof *v->is_int8);
    v->logits = calloc((size_t)v->spec->traits.vocabulary * 2 * RUNS * STRETCH, sizeof *v->logits);
    if (!v->blocks || !v->window_blocks || !v->traced || !v->was_traced || !v->is_int8 ||
        !v->logits)
        return false;
    /* Backwards, so that a device which ignores the table shows it. */
    for (int32_t i = 0; i < blocks; i++) v->blocks[i] = blocks - 1 - i;
    for (size_t i = 0; i < ops; i++) {
        v->traced[i] = calloc((size_t)p->ops[i].width * STRETCH, sizeof(float));
        if (!v->traced[i]) return false;
    }
    return true;
}

static void release(verifier *v) {
    for (int32_t i = 0; v->traced && i < v->spec->plan->op_count; i++) free(v->traced[i]);
    free((void *)v->traced);
    free(v->was_traced);
    free(v->is_int8);
    free(v->logits);
    free(v->blocks);
    free(v->window_blocks);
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
    const model_spec *spec = v->spec;
    report r = {0};
    json_object *root = json_object_new_object();
    bool agree = !v->first.found && v->largest_logit_error <= pass_tolerance(spec);
    report_add(&r, root, "agree", json_object_new_boolean(agree));
    report_string(&r, root, "verdict",
                  agree            ? "agree"
                  : v->first.found ? "differ"
                                   : "inconclusive");
    report_string(&r, root, "device", v->device.info.device);
    report_integer(&r, root, "positions", v->positions);
    report_integer(&r, root, "values_compared", v->values_compared);
    report_integer(&r, root, "same_top_token", v->same_top_token);
    report_integer(&r, root, "routes", v->routes);
    report_integer(&r, root, "same_routes", v->same_routes);
    report_integer(&r, root, "window", spec->plan->window);
    report_number(&r, root, "largest_error", v->largest_error);
    report_number(&r, root, "tolerance",
                  model_rounds_to_int8(spec) ? INT8_TOLERANCE : FLOAT_TOLERANCE);
    report_number(&r, root, "largest_logit_error", v->largest_logit_error);
    report_number(&r, root, "logit_tolerance", pass_tolerance(spec));
    if (v->first.found)
        add_difference(&r, root, spec->plan, &v->first);
    else
        report_null(&r, root, "first_difference");
    return report_finish(&r, root, json, error);
}

/* ---- Setting up ---- */

static lathe_status open_with_room(verifier *v, device *d, const backend *forced,
                                   lathe_error *error) {
    TRY(device_open(d, v->spec, forced, error));
    if (d->info.blocks >= RUNS * (int64_t)v->block_count &&
        d->limits.cache.counts[CACHE_WINDOW] >= RUNS * v->ring)
        return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY, "%s lacks the memory for so many tokens: verify fewer",
                d->info.device);
}

lathe_status verify_tokens(model_spec *spec, const backend *forced, const lathe_token *tokens,
                           size_t count, char **json, lathe_error *error) {
    if (spec->traits.is_encoder || spec->traits.recipe.pair)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "verify compares logits, which this model lacks; compare its results with "
                    "those on the device \"reference\"");
    TRY(request_check_tokens("tokens", tokens, count, spec->traits.vocabulary,
                             model_spec_context(spec), error));
    verifier v = {.spec = spec,
                  .tokens = tokens,
                  .token_count = (int32_t)count,
                  .block_count = divide_up((int64_t)count, KV_BLOCK_TOKENS)};
    /* The reference's step is the longest, and may start anywhere in a block. */
    int64_t spanned = divide_up((int64_t)spec->plan->window + STRETCH, KV_BLOCK_TOKENS) + 1;
    v.ring = spec->plan->window ? (int32_t)min64(v.block_count, spanned) : 0;
    spec->options.context = v.token_count;
    spec->options.kv_tokens = (int64_t)v.block_count * RUNS * KV_BLOCK_TOKENS;
    spec->options.max_running = RUNS;
    spec->options.checkpoint_bytes = -1;

    lathe_status status = open_with_room(&v, &v.device, forced, error);
    if (status == LATHE_OK) status = open_with_room(&v, &v.reference, &reference_backend, error);
    if (status == LATHE_OK && !allocate(&v)) status = FAIL_MEMORY(error);
    if (status == LATHE_OK) status = run_stretches(&v, error);
    if (status == LATHE_OK) status = write_report(&v, json, error);
    release(&v);
    return status;
}

/* A text that passed a real model's sliding window would take the reference many minutes. */
static void narrow_windows(plan *p) {
    p->window = (int32_t)min64(p->window, NARROW_WINDOW);
    for (op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_ATTENTION)
            o->attention.window = (int32_t)min64(o->attention.window, NARROW_WINDOW);
}

static lathe_status verify_built_in(model_spec *spec, char **json, lathe_error *error) {
    narrow_windows(spec->plan);
    lathe_tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(spec->source, NULL, &tokenizer, error));
    lathe_token *tokens = NULL;
    size_t count = 0;
    lathe_status status = lathe_tokenize(tokenizer, BUILT_IN_TEXT, sizeof BUILT_IN_TEXT - 1,
                                         LATHE_TOKENIZE_FRAME, &tokens, &count, error);
    lathe_tokenizer_free(tokenizer);
    count = (size_t)min64((int64_t)count, min64(STRETCH, model_spec_context(spec)));
    if (status == LATHE_OK) status = verify_tokens(spec, NULL, tokens, count, json, error);
    free(tokens);
    return status;
}

lathe_status lathe_verify(const char *path, const lathe_model_options *options,
                          const lathe_token *tokens, size_t count, char **json,
                          lathe_error *error) {
    if (!json) return FAIL(error, LATHE_ERROR_ARGUMENT, "json is NULL: pass its address");
    *json = NULL;
    model_spec spec;
    lathe_status status = model_spec_open(&spec, MODEL_FILES_AT(path), options, error);
    if (status == LATHE_OK)
        status = count > 0 ? verify_tokens(&spec, NULL, tokens, count, json, error)
                           : verify_built_in(&spec, json, error);
    model_spec_close(&spec);
    return status;
}
