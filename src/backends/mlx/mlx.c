/* The MLX back end's entry points. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/mlx/run_ahead.h"
#include "backends/mlx/self_check.h"
#include "base/common.h"
#include "base/error.h"

static void free_runner(runner *r) {
    if (!r) return;
    runner_release(r);
    free(r);
}

static lathe_status prepare_unchecked(const plan *p, const runner_options *options, runner **out,
                                      runner_info *info, lathe_error *error) {
    const char *device = NULL;
    TRY(mx_open(&device, error));
    *info = (runner_info){0};
    snprintf(info->device, sizeof info->device, "mlx (%s)", device);
    runner *r = malloc(sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    *r = (runner){.plan = p, .options = *options};
    lathe_status status = runner_load(r, info, error);
    if (status == LATHE_OK)
        *out = r;
    else
        free_runner(r);
    return status;
}

/* ---- Steps ---- */

/* Lanes hold the only copy of many blocks, so a failure of MLX is final. */
static lathe_status leave(runner *r, lathe_error *error) {
    lathe_error failure = {0};
    if (mx_leave(&failure) != LATHE_OK && r->failure.status == LATHE_OK) r->failure = failure;
    if (r->failure.status == LATHE_OK) return LATHE_OK;
    return FAIL(error, r->failure.status, "%s; load the model again", r->failure.message);
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    mx_enter();
    lathe_status status = r->failure.status;
    if (status == LATHE_OK && !run_ahead_claim(r, s)) status = forward_open(r, s, NULL, error);
    if (status == LATHE_OK) forward_complete(r, s);
    TRY(leave(r, error));
    return status;
}

/* Sampling is built only now, behind the forward pass, as masks may be written until now. */
static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    const step *s = r->step;
    mx_array *readings[READINGS] = {0};
    mx_enter();
    if (s->output_count > 0) sample_start(r, readings);
    if (s->goes_on && r->runs_ahead && !s->trace) {
        run_ahead_begin(r, readings[READ_TOKEN]);
    } else {
        forward_release(r);
        mx_finish();
    }
    if (s->output_count > 0) sample_read(r, s, readings, results);
    return leave(r, error);
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    if (from == to) return LATHE_OK;
    mx_enter();
    run_ahead_drop(r); /* it may have read what this replaces */
    if (kind != CACHE_STATE) lanes_copy_block(&r->caches[kind], from, to);
    for (prepared_op *o = r->ops; kind == CACHE_STATE && o < r->ops + r->plan->op_count; o++)
        if (o->states) mx_hold(&o->states[to], o->states[from]);
    return leave(r, error);
}

/* ---- The back end ---- */

static void describe_fusion(const runner *r, value_id *kernel_of) {
    for (value_id value = 0; value < r->plan->op_count; value++)
        kernel_of[value] = r->ops[value].kernel;
}

static bool has_plain_scores(const attention_op *attention, lathe_error *reason) {
    if (attention->cap)
        error_set(reason, LATHE_ERROR_UNSUPPORTED, "it has no kernel for capped scores");
    else if (attention->growth)
        error_set(reason, LATHE_ERROR_UNSUPPORTED,
                  "it has no kernel for scores that grow with position, which a context of at "
                  "most %d tokens avoids",
                  attention->growth_period);
    return !attention->cap && !attention->growth;
}

static bool supports(const op *o, lathe_error *reason) {
    switch (o->kind) {
    case OP_ATTENTION: return !o->attention.indexer && has_plain_scores(&o->attention, reason);
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
        error_set(reason, LATHE_ERROR_UNSUPPORTED, "it has no kernel for latent attention");
        break;
    case OP_EMBED:
    case OP_NORM:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_SLICE:
    case OP_EXPERTS:
    case OP_SCAN:
    case OP_DELTA_RULE: return true;
    case OP_CONVOLUTION: return !o->convolution.gap;
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_ROWS:
    case OP_CONCAT: break;
    }
    return false;
}

static const backend mlx_backend;

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    *out = NULL;
    const char *device = NULL;
    TRY(mx_open(&device, error));
    TRY(backend_check_ops(&mlx_backend, p, NULL, error));
    backend unchecked = mlx_backend;
    unchecked.prepare = prepare_unchecked;
    TRY(self_check_run(&unchecked, p, options->kv_type, error));
    return prepare_unchecked(p, options, out, info, error);
}

static const backend mlx_backend = {
    .name = "mlx",
    .supports = supports,
    .prepare = prepare,
    .free = free_runner,
    .submit = submit,
    .wait = wait_for_step,
    .copy_block = copy_block,
    .describe_fusion = describe_fusion,
};

const backend *lathe_backend(int version);
const backend *lathe_backend(int version) {
    return version == BACKEND_VERSION ? &mlx_backend : NULL;
}
