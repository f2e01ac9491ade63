/* Runs one step, kernel by kernel. */
#include <math.h>
#include <string.h>

#include "backends/cpu/ngrams.h"
#include "backends/cpu/runner.h"
#include "backends/cpu/span_attention.h"
#include "backends/cpu/sparse_attention.h"
#include "backends/cpu/streams.h"
#include "plan/encoder_ops.h"
#include "plan/sampling.h"

/* The embedding table stays in its file, and each lookup maps a run of pages around its row. */
enum { LOOKUPS_BEFORE_RELEASE = 256 };

typedef struct execution {
    runner *runner;
    const step *step;
    value_id index; /* of the op in hand */
    const op *op;
    int rows;
    bool rows_are_selected;
    int adapted_count;       /* of the runner's `adapted`, for those rows */
    const rotary_op *turned; /* whose angles the runner's `turns` hold */
} execution;

float *cpu_value_rows(runner *r, value_id value) {
    return (float *)(r->values + r->ops[value].offset);
}

static float *value_of(const execution *e, value_id value) {
    return cpu_value_rows(e->runner, value);
}

static int32_t input_width(const execution *e, int input) {
    return e->runner->plan->ops[e->op->inputs[input]].width;
}

static const float *input_row(const execution *e, int input, int64_t row) {
    return value_of(e, e->op->inputs[input]) + row * input_width(e, input);
}

static float *output_row(const execution *e, int64_t row) {
    return value_of(e, e->index) + row * e->op->width;
}

static void embed(const execution *e) {
    runner *r = e->runner;
    const weight *table = &e->op->embed.table;
    for (int row = 0; row < e->rows; row++) {
        block_decode(table->type, weight_row(table, r->tokens[row], (uint8_t *)r->inner),
                     output_row(e, row), table->columns);
        if (++r->lookups % LOOKUPS_BEFORE_RELEASE == 0) weight_release_rows(table, 0, table->rows);
    }
}

static void take_rows(const execution *e) {
    const float *rows = e->step->rows ? e->step->rows : value_of(e, e->runner->plan->features);
    memcpy(output_row(e, 0), rows, sizeof *rows * e->rows * e->op->width);
}

static void norm_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    const norm_op *norm = &e->op->norm;
    for (int32_t at = 0; at < e->op->width; at += norm->group)
        e->runner->workspace.kernels->normalise(input_row(e, 0, row) + at, norm->gains, norm->group,
                                                norm->epsilon, output_row(e, row) + at);
}

static void layer_norm_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    e->runner->workspace.kernels->normalise_layer(&e->op->layer_norm, input_row(e, 0, row),
                                                  e->op->width, output_row(e, row));
}

static void work_on_text(void *context, int64_t index, int thread) {
    (void)thread;
    const execution *e = context;
    int64_t row = 0;
    for (int64_t i = 0; i < index; i++) row += e->step->sequences[i].token_count;
    encoder_work_on_text(e->op, &e->step->sequences[index], input_row(e, 0, row),
                         output_row(e, row));
}

static void add_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    const float *a = input_row(e, 0, row), *b = input_row(e, 1, row);
    float *out = output_row(e, row);
    for (int32_t i = 0; i < e->op->width; i++) out[i] = a[i] + b[i];
}

static void scale_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    e->runner->workspace.kernels->scale(e->op->scale, input_row(e, 0, row), e->op->width,
                                        output_row(e, row));
}

static void gate_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    const float *gates = input_row(e, 0, row);
    float *out = output_row(e, row);
    if (input_width(e, 0) == 1) {
        for (int32_t i = 0; i < e->op->width; i++) out[i] = *gates;
        gates = out;
    }
    e->runner->workspace.kernels->gate(e->op->gate.activation, gates, input_row(e, 1, row),
                                       e->op->width, out);
}

static void slice_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    const slice_op *slice = &e->op->slice;
    const float *x = input_row(e, 0, row) + slice->first;
    if (slice->order) {
        float *out = output_row(e, row);
        for (int32_t i = 0; i < slice->count; i++) out[i] = x[slice->order[i]];
        return;
    }
    for (int32_t at = 0; at < e->op->width; at += slice->count, x += slice->period)
        memcpy(output_row(e, row) + at, x, slice->count * sizeof *x);
}

static void concat_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    float *out = output_row(e, row);
    for (int i = 0; i < e->op->input_count; out += input_width(e, i++))
        memcpy(out, input_row(e, i, row), input_width(e, i) * sizeof *out);
}

static int turned_pairs(const rotary_op *rotary) {
    return (rotary->head_size - rotary->kept_columns) / 2;
}

static void find_turns(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    const rotary_op *rotary = &e->op->rotary;
    int pairs = turned_pairs(rotary);
    float *turns = e->runner->turns + row * 2 * pairs;
    const row_place *place = &e->runner->places[row];
    const float *frequencies = rotary_frequencies(rotary, place->sequence->is_long);
    for (int i = 0; i < pairs; i++) {
        float angle = (float)(place->position + rotary->shift) * frequencies[i];
        turns[i] = cosf(angle) * rotary->magnitude;
        turns[pairs + i] = sinf(angle) * rotary->magnitude;
    }
}

/* Pair i is columns i * stride and i * stride + gap. */
static inline void turn_pairs(const float *restrict x, const float *restrict turns, int pairs,
                              int stride, int gap, float *restrict out) {
    for (int i = 0; i < pairs; i++) {
        float a = x[i * stride], b = x[i * stride + gap];
        out[i * stride] = a * turns[i] - b * turns[pairs + i];
        out[i * stride + gap] = b * turns[i] + a * turns[pairs + i];
    }
}

static void rotate_row(void *context, int64_t row, int thread) {
    (void)thread;
    const execution *e = context;
    int size = e->op->rotary.head_size, pairs = turned_pairs(&e->op->rotary);
    const float *turns = e->runner->turns + row * 2 * pairs;
    for (int32_t at = 0; at < e->op->width; at += size) {
        const float *x = input_row(e, 0, row) + at;
        if (e->op->rotary.adjacent_pairs)
            turn_pairs(x, turns, pairs, 2, 1, output_row(e, row) + at);
        else
            turn_pairs(x, turns, pairs, 1, pairs, output_row(e, row) + at);
        memcpy(output_row(e, row) + at + 2 * pairs, x + 2 * pairs, (size - 2 * pairs) * sizeof *x);
    }
}

static void for_rows(execution *e, thread_task *task) {
    workspace_for_rows(&e->runner->workspace, e->rows, e->op->width, task, e);
}

static void rotate(execution *e) {
    const rotary_op *rotary = &e->op->rotary;
    if (!e->turned || e->turned->frequencies != rotary->frequencies ||
        e->turned->magnitude != rotary->magnitude || e->turned->shift != rotary->shift ||
        turned_pairs(e->turned) != turned_pairs(rotary))
        for_rows(e, find_turns);
    e->turned = rotary;
    for_rows(e, rotate_row);
}

static const float *input_of(const execution *e, int input) {
    return input < e->op->input_count ? value_of(e, e->op->inputs[input]) : NULL;
}

static void attend(const execution *e) {
    attention_call call = {
        .shape = &e->op->attention,
        .cache = &e->runner->ops[e->index].cache,
        .step = e->step,
        .places = e->runner->places,
        .q = input_of(e, 0),
        .k = input_of(e, 1),
        .v = input_of(e, 2),
        .out = value_of(e, e->index),
    };
    if (call.shape->indexer)
        sparse_attention_run(&e->runner->workspace, &call, input_of(e, 3), input_of(e, 4));
    else
        attention_run(&e->runner->workspace, &call);
}

static void attend_spans(const execution *e) {
    span_attention_call call = {&e->op->span_attention, e->step,        input_of(e, 0),
                                input_of(e, 1),         input_of(e, 2), value_of(e, e->index)};
    span_attention_run(&e->runner->workspace, &call);
}

static void work_on_streams(const execution *e) {
    const float *inputs[] = {input_of(e, 0), input_of(e, 1), input_of(e, 2)};
    streams_run(&e->runner->workspace, &e->op->streams, inputs, e->rows, value_of(e, e->index));
}

/* Over the sequences of `s`, whose rows start at `first_row`. */
static void recur_over(const execution *e, const step *s, const row_place *places,
                       int64_t first_row) {
    const runner *r = e->runner;
    recurrent_call call = {
        .op = e->op,
        .step = s,
        .places = places,
        .states = r->caches[CACHE_STATE].data + r->ops[e->index].state_offset,
        .state_stride = r->block_bytes[CACHE_STATE],
        .out = output_row(e, first_row),
    };
    for (int i = 0; i < e->op->input_count; i++) call.inputs[i] = input_row(e, i, first_row);
    if (e->op->kind == OP_NGRAMS)
        ngrams_run(&r->workspace, &call, r->tokens + first_row);
    else
        (e->op->kind == OP_CONVOLUTION ? convolution_run
         : e->op->kind == OP_SCAN      ? scan_run
                                       : delta_rule_run)(&r->workspace, &call);
}

static void recur_in_pieces(const execution *e) {
    row_place *places = e->runner->places;
    for (int32_t row = 0; row < e->rows;) {
        const step_sequence *whole = places[row].sequence;
        for (int32_t i = 0; i <= whole->kept_count; i++) {
            step_sequence piece = step_sequence_piece(whole, i);
            step alone = {
                .token_count = piece.token_count, .sequences = &piece, .sequence_count = 1};
            for (int32_t t = 0; t < piece.token_count; t++) places[row + t].sequence = &piece;
            recur_over(e, &alone, places + row, row);
            for (int32_t t = 0; t < piece.token_count; t++) places[row++].sequence = whole;
        }
    }
}

static void attend_latents(const execution *e) {
    latent_call call = {
        .shape = &e->op->latent,
        .cache = &e->runner->ops[e->index].cache,
        .step = e->step,
        .places = e->runner->places,
        .q = input_of(e, 0),
        .rotary_q = input_of(e, 1),
        .latents = input_of(e, 2),
        .rotary_keys = input_of(e, 3),
        .out = value_of(e, e->index),
    };
    latent_run(&e->runner->workspace, &call);
}

static void multiply_heads(const execution *e) {
    head_linear_call call = {e->runner->ops[e->index].matrices, e->op->head_linear.heads, e->rows,
                             input_of(e, 0), value_of(e, e->index)};
    head_linear_run(&e->runner->workspace, &call);
}

static void recur(const execution *e) {
    bool keeps_states = false;
    for (int32_t i = 0; i < e->step->sequence_count; i++)
        keeps_states |= e->step->sequences[i].kept_count > 0;
    if (keeps_states)
        recur_in_pieces(e);
    else
        recur_over(e, e->step, e->runner->places, 0);
}

static void embed_ngrams(const execution *e) {
    const ngram_op *ngrams = &e->op->ngrams;
    recur(e);
    int64_t *tokens = &e->runner->ops[e->index].tokens_since_release;
    *tokens += e->rows;
    if (*tokens < LOOKUPS_BEFORE_RELEASE) return;
    *tokens = 0;
    for (int32_t i = 0; i < ngrams->shard_count; i++)
        weight_release_rows(&ngrams->shards[i], 0, ngrams->shards[i].rows);
}

static void run_experts(const execution *e) {
    experts_call call = {
        .op = &e->op->experts,
        .matrices = e->runner->ops[e->index].matrices,
        .tokens = e->rows,
        .x = input_of(e, 0),
        .logits = input_of(e, 1),
        .inner = e->runner->inner,
        .out = value_of(e, e->index),
    };
    experts_run(&e->runner->workspace, &call);
}

/* The product by `matrix` that gives op `index`, or the sum that has absorbed it. */
static product product_for(const execution *e, value_id index, const packed_matrix *matrix) {
    const op *o = &e->runner->plan->ops[index];
    bool is_absorbed = e->runner->ops[index].is_absorbed;
    return (product){
        .matrix = matrix,
        .bias = o->kind == OP_LINEAR ? o->linear.bias : o->gated_ffn.down_bias,
        .residual = is_absorbed ? value_of(e, o[1].inputs[0]) : NULL,
        .out = value_of(e, is_absorbed ? index + 1 : index),
    };
}

static void shorten_logits(const execution *e, product *logits, packed_matrix *leading) {
    *leading = *logits->matrix;
    int64_t width = leading->source->rows, panel_rows = leading->kernels->panel_rows;
    leading->panels = min64(leading->panels, divide_up(e->step->shortlist, panel_rows));
    logits->matrix = leading;
    for (int64_t row = 0; row < e->rows; row++)
        for (int64_t token = leading->panels * panel_rows; token < width; token++)
            logits->out[row * width + token] = -INFINITY;
}

/* Those of one job's products that some adapter adds to. */
typedef struct term_list {
    low_rank_term terms[MAX_JOINED_PRODUCTS];
    int count;
} term_list;

/* NULL if the step has no adapter for that matrix. */
static const low_rank_term *add_term(const execution *e, term_list *list, value_id index,
                                     int32_t matrix) {
    low_rank_term *term = &list->terms[list->count];
    *term = (low_rank_term){e->runner->adapted, e->adapted_count, index, matrix,
                            e->runner->shrunk + list->count * low_rank_strips(e->rows)};
    return low_rank_applies(term) ? &list->terms[list->count++] : NULL;
}

/* Leaves the list empty. */
static void run_products(const execution *e, const float *x, const product *products, int count,
                         term_list *list) {
    low_rank_shrink(&e->runner->workspace, x, e->rows, list->terms, list->count);
    product_run(&e->runner->workspace, x, e->rows, products, count);
    list->count = 0;
}

static void run_linears(const execution *e, value_id end) {
    product products[MAX_JOINED_PRODUCTS];
    term_list terms = {0};
    int count = 0;
    for (value_id i = e->index; i < end && e->runner->plan->ops[i].kind == OP_LINEAR; i++) {
        products[count] = product_for(e, i, e->runner->ops[i].matrices);
        products[count++].term = add_term(e, &terms, i, 0);
    }
    packed_matrix leading;
    if (e->step->shortlist && count > 0 && e->index + count - 1 == e->runner->plan->draft.logits)
        shorten_logits(e, &products[count - 1], &leading);
    run_products(e, input_of(e, 0), products, count, &terms);
}

static void feed_forward(const execution *e) {
    const runner *r = e->runner;
    const packed_matrix *matrices = r->ops[e->index].matrices;
    int last = r->ops[e->index].matrix_count - 1;
    term_list terms = {0};
    product gated = product_of_gate(&e->op->gated_ffn, matrices, r->inner);
    gated.term = add_term(e, &terms, e->index, 0);
    if (gated.up) gated.up_term = add_term(e, &terms, e->index, 1);
    run_products(e, input_of(e, 0), &gated, 1, &terms);
    product down = product_for(e, e->index, &matrices[last]);
    down.term = add_term(e, &terms, e->index, last);
    run_products(e, r->inner, &down, 1, &terms);
}

static void copy_selected_rows(const execution *e, value_id value, float *out) {
    size_t width = (size_t)e->runner->plan->ops[value].width;
    for (int32_t i = 0; i < e->step->output_count; i++) {
        int32_t row = e->rows_are_selected ? i : e->step->outputs[i].row;
        memcpy(out + i * width, value_of(e, value) + row * width, width * sizeof *out);
    }
}

static void find_adapted_runs(execution *e) {
    e->adapted_count = 0;
    if (!step_has_adapters(e->step)) return;
    for (int32_t row = 0; row < e->rows; row++)
        e->adapted_count = adapted_runs_add(e->runner->adapted, e->adapted_count, row,
                                            step_adapter_at(e->step, e->rows_are_selected, row));
}

static void mark_selected(execution *e) {
    e->rows = e->step->output_count;
    e->rows_are_selected = true;
    find_adapted_runs(e);
}

/* Once rows have met for the last time, those that nobody asked about can be dropped, which spares
 * a prompt most of its last layer. */
static void select_early(execution *e) {
    const runner *r = e->runner;
    for (value_id value = plan_pass_of(r->plan, e->step->pass).first; value <= e->index; value++) {
        if (r->plan->last_reads[value] <= e->index) continue;
        copy_selected_rows(e, value, r->inner);
        memcpy(value_of(e, value), r->inner,
               sizeof(float) * e->step->output_count * r->plan->ops[value].width);
    }
    mark_selected(e);
}

static void run_kernel(execution *e, value_id end) {
    switch (e->op->kind) {
    case OP_EMBED: embed(e); break;
    case OP_ROWS: take_rows(e); break;
    case OP_NORM: for_rows(e, norm_row); break;
    case OP_LINEAR: run_linears(e, end); break;
    case OP_ROTARY: rotate(e); break;
    case OP_ATTENTION: attend(e); break;
    case OP_HEAD_LINEAR: multiply_heads(e); break;
    case OP_LATENT_ATTENTION: attend_latents(e); break;
    case OP_GATED_FFN: feed_forward(e); break;
    case OP_ADD: for_rows(e, add_row); break;
    case OP_SCALE: for_rows(e, scale_row); break;
    case OP_GATE: for_rows(e, gate_row); break;
    case OP_SLICE: for_rows(e, slice_row); break;
    case OP_CONCAT: for_rows(e, concat_row); break;
    case OP_EXPERTS: run_experts(e); break;
    case OP_STREAMS: work_on_streams(e); break;
    case OP_LAYER_NORM: for_rows(e, layer_norm_row); break;
    case OP_SPAN_ATTENTION: attend_spans(e); break;
    case OP_POSITIONS:
    case OP_POOL:
        thread_pool_run(e->runner->workspace.pool, e->step->sequence_count, work_on_text, e);
        break;
    case OP_NGRAMS: embed_ngrams(e); break;
    case OP_CONVOLUTION:
    case OP_SCAN:
    case OP_DELTA_RULE: recur(e); break;
    case OP_SELECT:
        copy_selected_rows(e, e->op->inputs[0], value_of(e, e->index));
        mark_selected(e);
        break;
    }
}

static void copy_row(const execution *e, value_id value, int64_t row, float *out) {
    int32_t width = e->runner->plan->ops[value].width;
    if (out) memcpy(out, value_of(e, value) + row * width, sizeof *out * width);
}

static void finish_output(void *context, int64_t index, int thread) {
    const execution *e = context;
    const plan *p = e->runner->plan;
    const step_output *output = &e->step->outputs[index];
    plan_pass pass = plan_pass_of(p, e->step->pass);
    int32_t vocabulary = p->ops[pass.logits].width;
    copy_row(e, pass.hidden, index, output->hidden);
    copy_row(e, p->features, step_feature_row(p, e->step->outputs, (int32_t)index),
             output->features);
    sample_row(output, value_of(e, pass.logits) + index * vocabulary, vocabulary,
               workspace_scratch(&e->runner->workspace, thread), &e->runner->results[index]);
}

static void place_rows(runner *r, const step *s) {
    for (int32_t i = 0, row = 0; i < s->sequence_count; i++)
        for (int32_t t = 0; t < s->sequences[i].token_count; t++, row++) {
            r->places[row] = (row_place){&s->sequences[i], s->sequences[i].position + t};
            lathe_token token = s->tokens[row];
            r->tokens[row] = token >= 0 ? token : r->results[token_from_last_step(token)].token;
        }
}

static void run_kernels(execution *e, value_id first, value_id stop, bool may_drop_rows) {
    const runner *r = e->runner;
    const step *s = e->step;
    place_rows(e->runner, s);
    find_adapted_runs(e);
    for (value_id end = first; end < stop && e->rows;) {
        e->index = end;
        e->op = &r->plan->ops[e->index];
        while (end < stop && r->ops[end].kernel == e->index) end++;
        run_kernel(e, end);
        if (may_drop_rows && e->index == r->last_placed[s->pass]) select_early(e);
        for (value_id value = e->index; s->trace && e->rows && value < end; value++)
            if (!r->ops[value].is_absorbed)
                s->trace(s->trace_context, value, value_of(e, value), e->rows);
    }
}

void cpu_run_ops(runner *r, const step *s, value_id first, value_id end) {
    execution e = {.runner = r, .step = s, .rows = s->token_count};
    if (r->plan->ops[first].kind != OP_SELECT && plan_is_selected(r->plan, first))
        mark_selected(&e);
    run_kernels(&e, first, end, false);
}

/* The forward pass runs here, on the caller's thread. Sampling waits for its masks. */
lathe_status cpu_submit(runner *r, const step *s, lathe_error *error) {
    (void)error;
    r->step = s;
    plan_pass pass = plan_pass_of(r->plan, s->pass);
    bool needs_all_rows = s->trace || (s->pass == PASS_MODEL && plan_head_has_cache(r->plan));
    run_kernels(&(execution){.runner = r, .step = s, .rows = s->token_count}, pass.first,
                pass.logits + 1, !needs_all_rows);
    return LATHE_OK;
}

lathe_status cpu_wait(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    int32_t count = r->step->output_count;
    thread_pool_run(r->workspace.pool, count, finish_output,
                    &(execution){.runner = r, .step = r->step});
    for (int32_t i = 0; i < count; i++) results[i] = r->results[i];
    return LATHE_OK;
}
