/* Puts a plan's weights and constants on the device, and sets up its caches. */
#include <math.h>
#include <stdlib.h>

#include "backends/mlx/runner.h"
#include "base/common.h"
#include "base/error.h"

typedef struct loader {
    runner *runner;
    runner_info *info;
    thread_pool *threads;
    matrix_source *sources; /* of the next matrix, with room for any op's */
    int32_t source_count;
    lathe_error *error;
} loader;

/* ---- Matrices ---- */

static void add_source(loader *l, const weight *w, const float *bias) {
    l->sources[l->source_count++] = (matrix_source){w, bias};
}

/* One token reads `read` of the stack's matrices. */
static lathe_status load_sources(loader *l, matrix *m, int32_t stack, int32_t read) {
    int32_t count = l->source_count;
    l->source_count = 0;
    TRY(matrix_load(m, l->sources, count, stack, l->threads, l->info->threads, l->error));
    l->info->weight_bytes += m->bytes;
    l->info->weight_bytes_per_step += m->bytes / max64(stack, 1) * read;
    return LATHE_OK;
}

/* The table of an earlier op that names the same bytes, or NULL. */
static const matrix *find_table(const runner *r, value_id before, const weight *w) {
    for (value_id value = 0; value < before; value++) {
        const op *o = &r->plan->ops[value];
        const weight *table = &o->embed.table;
        if (o->kind == OP_EMBED && table->data == w->data && table->rows == w->rows &&
            table->packing.first_row == w->packing.first_row && matrix_can_join(table, w))
            return &r->ops[value].in;
    }
    return NULL;
}

static lathe_status load_table(loader *l, value_id value) {
    prepared_op *prepared = &l->runner->ops[value];
    const weight *table = &l->runner->plan->ops[value].embed.table;
    prepared->tied = find_table(l->runner, value, table);
    if (prepared->tied) return LATHE_OK;
    add_source(l, table, NULL);
    return load_sources(l, &prepared->in, 0, 0);
}

/* Linear ops of one input and one type, such as Q, K and V, become one product. */
static lathe_status load_linear(loader *l, value_id value) {
    runner *r = l->runner;
    const op *o = &r->plan->ops[value];
    prepared_op *prepared = &r->ops[value];
    if (prepared->kernel != value) return LATHE_OK;
    if (!o->linear.bias) prepared->tied = find_table(r, value, &o->linear.matrix);
    if (prepared->tied) {
        l->info->weight_bytes_per_step += prepared->tied->bytes;
        return LATHE_OK;
    }
    int32_t rows = 0;
    for (value_id id = value; id <= last_reader(r, o->inputs[0]); id++) {
        const op *other = &r->plan->ops[id];
        if (other->kind != OP_LINEAR || other->inputs[0] != o->inputs[0] ||
            !matrix_can_join(&o->linear.matrix, &other->linear.matrix))
            continue;
        add_source(l, &other->linear.matrix, other->linear.bias);
        r->ops[id].kernel = value;
        r->ops[id].first_row = rows;
        rows += other->width;
    }
    return load_sources(l, &prepared->in, 0, 1);
}

static lathe_status load_feed_forwards(loader *l, prepared_op *prepared, const gated_ffn_op *first,
                                       int32_t stack, int32_t read) {
    const gated_ffn_op *end = first + max64(stack, 1);
    bool is_gated = ffn_has_gate(first);
    bool is_joined = !is_gated || matrix_can_join(&first->gate, &first->up);
    for (const gated_ffn_op *ffn = first; ffn < end; ffn++) {
        if (is_gated) add_source(l, &ffn->gate, ffn->gate_bias);
        if (is_joined) add_source(l, &ffn->up, ffn->up_bias);
    }
    TRY(load_sources(l, &prepared->in, stack, read));
    for (const gated_ffn_op *ffn = first; ffn < end; ffn++)
        add_source(l, &ffn->down, ffn->down_bias);
    TRY(load_sources(l, &prepared->down, stack, read));
    if (is_joined) return LATHE_OK;
    for (const gated_ffn_op *ffn = first; ffn < end; ffn++) add_source(l, &ffn->up, ffn->up_bias);
    return load_sources(l, &prepared->up, stack, read);
}

static lathe_status load_matrices(loader *l, value_id value) {
    const op *o = &l->runner->plan->ops[value];
    prepared_op *prepared = &l->runner->ops[value];
    switch (o->kind) {
    case OP_EMBED: return load_table(l, value);
    case OP_LINEAR: return load_linear(l, value);
    case OP_GATED_FFN: return load_feed_forwards(l, prepared, &o->gated_ffn, 0, 1);
    case OP_EXPERTS:
        return load_feed_forwards(l, prepared, o->experts.experts, o->experts.count,
                                  o->experts.chosen);
    case OP_NORM:
    case OP_ROTARY:
    case OP_ATTENTION:
    case OP_ADD:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_SLICE:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_SCAN:
    case OP_DELTA_RULE: break;
    }
    return LATHE_OK;
}

/* ---- All else that an op needs ---- */

static mx_array *divisors_of(const float *frequencies, int32_t pairs) {
    return mx_binary(MX_DIVIDE, mx_scalar(MX_F32, 1),
                     mx_copy_of(MX_F32, SHAPE(pairs), frequencies));
}

static void prepare_rotary(prepared_op *prepared, const rotary_op *rotary) {
    int32_t turned = rotary->head_size - rotary->kept_columns;
    mx_hold(&prepared->constants[0], divisors_of(rotary->frequencies, turned / 2));
    if (rotary->long_frequencies)
        mx_hold(&prepared->constants[2], divisors_of(rotary->long_frequencies, turned / 2));
    if (rotary->magnitude == 0 || rotary->magnitude == 1) return;
    mx_array *factors[] = {mx_full(MX_F32, SHAPE(turned), rotary->magnitude),
                           mx_full(MX_F32, SHAPE(rotary->kept_columns), 1)};
    mx_hold(&prepared->constants[1], mx_join(factors, 2, 0));
}

/* A row no longer than 4096 stays in range against any row of weights shorter than 16. Attention
 * averages values that the cache holds in 16 bits already. */
static bool is_modest(const runner *r, const op *o) {
    switch (o->kind) {
    case OP_NORM: {
        float largest = 0;
        for (int32_t i = 0; i < o->norm.group; i++)
            largest = fmaxf(largest, fabsf(o->norm.gains[i]));
        return largest * sqrtf((float)o->width) <= 4096;
    }
    case OP_ATTENTION: return true;
    case OP_SELECT:
    case OP_SLICE: return r->ops[o->inputs[0]].is_modest;
    case OP_GATE:
        return o->gate.activation.kind == ACTIVATION_SIGMOID && r->ops[o->inputs[1]].is_modest;
    case OP_EMBED:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_SCALE:
    case OP_EXPERTS:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_SCAN:
    case OP_DELTA_RULE: break;
    }
    return false;
}

/* False if memory ran out. */
static bool prepare_constants(runner *r, value_id value) {
    const op *o = &r->plan->ops[value];
    mx_array **constant = &r->ops[value].constants[0];
    switch (o->kind) {
    case OP_ATTENTION: return attention_prepare(r, value);
    case OP_NORM: mx_hold(constant, mx_copy_of(MX_F32, SHAPE(o->norm.group), o->norm.gains)); break;
    case OP_EXPERTS:
        if (o->experts.factors)
            mx_hold(constant, mx_copy_of(MX_F32, SHAPE(o->experts.count), o->experts.factors));
        if (o->experts.choice_biases)
            mx_hold(constant + 1,
                    mx_copy_of(MX_F32, SHAPE(o->experts.count), o->experts.choice_biases));
        break;
    case OP_SLICE:
        if (o->slice.order)
            mx_hold(constant, mx_copy_of(MX_I32, SHAPE(1, o->width), o->slice.order));
        break;
    case OP_ROTARY: prepare_rotary(&r->ops[value], &o->rotary); break;
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_STREAMS:
    case OP_NGRAMS: break;
    case OP_CONVOLUTION: convolution_prepare(r, value); break;
    case OP_DELTA_RULE: delta_rule_prepare(r, value); break;
    case OP_SCAN: scan_prepare(r, value); break;
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_EMBED:
    case OP_LINEAR:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE: break;
    }
    return true;
}

static lathe_status prepare_op(loader *l, value_id value) {
    runner *r = l->runner;
    const op *o = &r->plan->ops[value];
    prepared_op *prepared = &r->ops[value];
    prepared->is_modest = is_modest(r, o);
    if (op_state_floats(o) > 0) {
        l->info->state_bytes += op_state_floats(o) * sizeof(float);
        prepared->states = (mx_array **)calloc((size_t)r->options.states + 1, sizeof(mx_array *));
        if (!prepared->states) return FAIL_MEMORY(l->error);
    }
    mx_enter();
    bool has_memory = prepare_constants(r, value);
    TRY(mx_leave(l->error));
    return has_memory ? load_matrices(l, value) : FAIL_MEMORY(l->error);
}

/* ---- The runner ---- */

static lathe_status prepare_ops(runner *r, runner_info *info, lathe_error *error) {
    const plan *p = r->plan;
    int64_t most_sources = p->op_count;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_EXPERTS) most_sources = max64(most_sources, 2 * o->experts.count);
    loader l = {r, info, .sources = calloc((size_t)most_sources, sizeof *l.sources),
                .error = error};
    lathe_status status =
        l.sources ? thread_pool_create(info->threads, &l.threads, error) : FAIL_MEMORY(error);
    for (value_id value = 0; status == LATHE_OK && value < p->op_count; value++)
        status = prepare_op(&l, value);
    thread_pool_free(l.threads);
    free(l.sources);
    return status;
}

/* The longest sequence must fit on the device, beside a step's values. */
static lathe_status prepare_caches(runner *r, runner_info *info, lathe_error *error) {
    const runner_options *options = &r->options;
    info->block_bytes = r->caches[CACHE_FULL].block_bytes;
    info->window_block_bytes = r->caches[CACHE_WINDOW].block_bytes;
    mx_enter();
    uint64_t room = mx_spare_bytes() / 4 * 3;
    TRY(mx_leave(error));
    info->blocks = min64(options->blocks, (int64_t)room / max64((int64_t)info->block_bytes, 1));
    TRY(lanes_init(&r->caches[CACHE_FULL], 0, info->blocks, options->max_sequences, error));
    return lanes_init(&r->caches[CACHE_WINDOW], r->plan->window, options->window_blocks,
                      options->max_sequences, error);
}

lathe_status runner_load(runner *r, runner_info *info, lathe_error *error) {
    const runner_options *options = &r->options;
    size_t op_count = (size_t)r->plan->op_count;
    size_t pieces = 2 * (size_t)options->max_sequences + options->max_tokens;
    r->ops = calloc(op_count, sizeof *r->ops);
    r->values = (mx_array **)calloc(op_count, sizeof(mx_array *));
    r->pieces = (mx_array **)calloc(pieces, sizeof(mx_array *));
    r->sampled = calloc((size_t)options->max_outputs + 1, sizeof *r->sampled);
    r->foreseen = calloc((size_t)options->max_sequences, sizeof *r->foreseen);
    if (!r->ops || !r->values || !r->pieces || !r->sampled || !r->foreseen)
        return FAIL_MEMORY(error);
    info->threads = options->threads ? options->threads : thread_count_default();
    for (value_id value = 0; value < r->plan->op_count; value++) r->ops[value].kernel = value;
    r->opening_ops = forward_count_opening_ops(r->plan);
    TRY(prepare_ops(r, info, error));
    /* A recurrent state could not be taken back. */
    info->runs_ahead = r->runs_ahead = info->state_bytes == 0;
    return prepare_caches(r, info, error);
}

static void release_op(prepared_op *prepared, int64_t states) {
    matrix_free(&prepared->in);
    matrix_free(&prepared->up);
    matrix_free(&prepared->down);
    for (int i = 0; i < OP_CONSTANTS; i++) mx_hold(&prepared->constants[i], NULL);
    for (int64_t i = 0; prepared->states && i < states; i++) mx_hold(&prepared->states[i], NULL);
    free((void *)prepared->states);
}

void runner_release(runner *r) {
    mx_enter();
    mx_finish();
    for (value_id value = 0; r->ops && value < r->plan->op_count; value++)
        release_op(&r->ops[value], r->options.states);
    if (r->values) forward_release(r);
    for (size_t i = 0; i < COUNT_OF(r->caches); i++) lanes_free(&r->caches[i]);
    mx_trim();
    mx_leave(NULL);
    free(r->ops);
    free((void *)r->values);
    free((void *)r->pieces);
    free(r->sampled);
    free(r->foreseen);
}
