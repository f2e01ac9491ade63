#include "backends/cuda/forward.h"

#include <stdlib.h>

#include "backends/cuda/adapters.h"
#include "base/error.h"

static size_t value_bytes(const resident_plan *r, value_id value, int32_t count) {
    return sizeof(float) * count * r->plan->ops[value].width;
}

/* ---- Operands. The kernel that makes a value writes those that it can, and the rest follow. ----
 */

#define FOR_EACH_OPERAND(r, x, value)                                        \
    for (value_id x = (r)->cut->fused.values[value].first_operand; (x) >= 0; \
         (x) = (r)->cut->fused.values[x].next_operand)

static void begin_operands(resident_plan *r, value_id value, int32_t count) {
    FOR_EACH_OPERAND (r, x, value) {
        r->cut->operands[x].rows = count;
        r->cut->operands[x].tile = cuda_tile_for(&r->device, count);
        r->cut->operands[x].parts = 0;
        r->cut->operands[x].has_lengths = false;
    }
}

static void stage_other_operands(resident_plan *r, value_id value) {
    FOR_EACH_OPERAND (r, x, value) {
        if (r->cut->operands[x].parts) continue;
        r->cut->operands[x].parts = 1;
        cuda_stage(&r->device, resident_rows(r, value), &r->cut->operands[x]);
    }
}

/* NULL if the value has none. */
static cuda_operand *first_operand(resident_plan *r, value_id value) {
    value_id x = r->cut->fused.values[value].first_operand;
    return x < 0 ? NULL : &r->cut->operands[x];
}

/* For a product, which will leave its lengths. */
static cuda_operand take_input(resident_plan *r, const task *t) {
    cuda_operand *input = &r->cut->operands[t->core->inputs[0]];
    input->has_lengths = true;
    return *input;
}

/* Has a task's last product add its addend, and write an operand if it can bound that. */
static void aim_product(resident_plan *r, const task *t, value_id addend, cuda_product *product) {
    const cuda_operand *output = first_operand(r, t->last);
    if (addend >= 0) product->addend = resident_rows(r, addend);
    if (!output || output->tile || product->part_count > 1) return;
    if (addend >= 0) {
        FOR_EACH_OPERAND (r, x, addend)
            if (r->cut->operands[x].has_lengths)
                product->addend_lengths = r->cut->operands[x].lengths;
        if (!product->addend_lengths) return;
    }
    product->output = *output;
}

static void note_output(resident_plan *r, const task *t, const cuda_operand *output) {
    if (output->halves) first_operand(r, t->last)->parts = output->parts;
}

/* ---- On the GPU. Each of these completes the task's arguments for the step. ---- */

static void multiply(resident_plan *r, const task *t, const task_arguments *a) {
    cuda_product product = a->product;
    aim_product(r, t, a->addend, &product);
    product.input = take_input(r, t);
    product.tokens = product.input.rows;
    conveyor_multiply(&r->conveyor, &product, &r->split);
    note_output(r, t, &product.output);
}

static void feed_forward_to_value(resident_plan *r, const task *t, const task_arguments *a) {
    feed_forward f = a->feed_forward;
    cuda_operand input = take_input(r, t);
    f.narrow.parts[0].out = resident_rows(r, t->last);
    aim_product(r, t, a->addend, &f.narrow);
    feed_forward_queue(&r->conveyor, &f, input, &r->split);
    note_output(r, t, &f.narrow.output);
}

/* A dense product's value is whole only once the adapters are added, so its operands follow. */
static void multiply_and_adapt(resident_plan *r, const step *s, const task *t,
                               const task_arguments *a) {
    const float *addend = a->addend >= 0 ? resident_rows(r, a->addend) : NULL;
    cuda_operand input = take_input(r, t);
    if (t->core->kind == OP_GATED_FFN) {
        feed_forward f = a->feed_forward;
        f.narrow.parts[0].out = resident_rows(r, t->last);
        f.narrow.addend = addend;
        adapters_feed_forward(r, s, t, &f, input);
        return;
    }
    cuda_product product = a->product;
    product.addend = addend;
    product.input = input;
    product.tokens = input.rows;
    conveyor_multiply(&r->conveyor, &product, &r->split);
    adapters_add_to_linears(r, s, t);
}

static void work_on_rows(resident_plan *r, const task *t, cuda_rowwise rowwise, int32_t count) {
    rowwise.count = count;
    if (t->core->kind == OP_SELECT) rowwise.pick = r->packet.picks;
    FOR_EACH_OPERAND (r, x, t->last) {
        if (rowwise.operand_count == CUDA_MAX_OPERANDS) break;
        r->cut->operands[x].parts = 1;
        rowwise.operands[rowwise.operand_count++] = r->cut->operands[x];
    }
    cuda_run_rowwise(&r->device, &rowwise);
}

/* With few rows the last product mixes the experts, and can add to them too. */
static void run_experts(resident_plan *r, const task *t, const task_arguments *a, int32_t count) {
    cuda_rowwise rest = a->rowwise;
    if (count <= CUDA_FEW_ROWS) rest.shares = NULL;
    if (!rest.shares && !rest.gains && !rest.gate.values && !rest.scales) {
        feed_forward_to_value(r, t, a);
        return;
    }
    feed_forward f = a->feed_forward;
    feed_forward_queue(&r->conveyor, &f, take_input(r, t), &r->split);
    work_on_rows(r, t, rest, count);
}

/* Attention neither stretches its operand nor, in tiles, measures it. */
static bool suits_attention(const resident_plan *r, value_id value) {
    const value_facts *facts = &r->cut->fused.values[value];
    if (facts->first_operand != value) return false;
    return !r->cut->operands[value].tile ||
           (facts->linear_readers == facts->product_readers && !r->device.prefers_half_sums);
}

static void attend(resident_plan *r, const task *t, const task_arguments *a) {
    cuda_attention attention = a->attention;
    cache_kind kind = attention_cache_kind(&t->core->attention);
    attention.rows = r->packet.rows;
    attention.row_count = r->packet.row_count;
    attention.tiles = r->packet.tiles[kind];
    attention.tile_count = r->packet.tile_counts[kind];
    attention.lists = r->packet.lists;
    if (t->core->attention.indexer) {
        cuda_attend_sparsely(&r->device, &attention, &a->indexer);
        return;
    }
    if (attention.row_count > CUDA_FEW_ROWS && r->packet.sequence_count < attention.row_count) {
        cuda_store_heads(&r->device, &attention);
        cuda_attend_prompts(&r->device, &attention, &r->split);
        return;
    }
    if (suits_attention(r, t->last)) attention.output = r->cut->operands[t->last];
    cuda_attend_tokens(&r->device, &attention, &r->split);
    note_output(r, t, &attention.output);
}

static void attend_latents(resident_plan *r, cuda_latent latent) {
    latent.rows = r->packet.rows;
    latent.row_count = r->packet.row_count;
    latent.tiles = r->packet.tiles[CACHE_FULL];
    latent.tile_count = r->packet.tile_counts[CACHE_FULL];
    latent.lists = r->packet.lists;
    cuda_attend_latents(&r->device, &latent);
}

static void describe_runs(const step_packet *packet, int32_t round, cuda_recurrence *recurrence) {
    float *states = recurrence->states;
    *recurrence = packet->rounds[round];
    recurrence->states = states;
}

static void launch_task(resident_plan *r, const task *t, task_arguments *a, int32_t count,
                        int32_t round) {
    cuda_device *device = &r->device;
    const step_packet *packet = &r->packet;
    switch (t->core->kind) {
    case OP_EMBED:
        a->embedding.rows = packet->rows;
        a->embedding.count = count;
        cuda_embed(device, &a->embedding);
        break;
    case OP_ROWS: break;
    case OP_CONCAT:
        a->concat.count = count;
        cuda_concatenate(device, &a->concat);
        break;
    case OP_LINEAR: multiply(r, t, a); break;
    case OP_GATED_FFN: feed_forward_to_value(r, t, a); break;
    case OP_EXPERTS: run_experts(r, t, a, count); break;
    case OP_ROTARY:
        a->rotation.rows = packet->rows;
        a->rotation.count = count;
        cuda_rotate(device, &a->rotation);
        break;
    case OP_ATTENTION: attend(r, t, a); break;
    case OP_STREAMS:
        a->streams.count = count;
        cuda_work_on_streams(device, &a->streams);
        break;
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_NGRAMS: break;
    case OP_CONVOLUTION:
        describe_runs(packet, round, &a->convolution.recurrence);
        cuda_convolve(device, &a->convolution);
        break;
    case OP_DELTA_RULE:
        describe_runs(packet, round, &a->delta_rule.recurrence);
        cuda_run_delta_rule(device, &a->delta_rule);
        break;
    case OP_SCAN:
        describe_runs(packet, round, &a->scan.recurrence);
        cuda_run_scan(device, &a->scan);
        break;
    case OP_HEAD_LINEAR:
        a->head_linear.count = count;
        cuda_multiply_heads(device, &a->head_linear);
        break;
    case OP_LATENT_ATTENTION: attend_latents(r, a->latent); break;
    case OP_NORM:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_SLICE: work_on_rows(r, t, a->rowwise, count); break;
    }
}

static lathe_status trace(resident_plan *r, const step *s, value_id value, int32_t count,
                          lathe_error *error) {
    size_t bytes = value_bytes(r, value, count);
    float *rows = malloc(bytes);
    if (!rows) return FAIL_MEMORY(error);
    cuda_download(&r->device, rows, resident_rows(r, value), bytes);
    lathe_status status = cuda_wait(&r->device, error);
    if (status == LATHE_OK) s->trace(s->trace_context, value, rows, count);
    free(rows);
    return status;
}

lathe_status forward_queue(resident_plan *r, const step *s, int32_t first, int32_t end,
                           lathe_error *error) {
    for (int32_t i = first; i < end; i++) {
        const task *t = &r->cut->fused.tasks[i];
        int32_t count = t->is_selected ? s->output_count : s->token_count;
        if (count == 0) break;
        for (value_id value = t->first; value <= t->last; value++) begin_operands(r, value, count);
        int32_t rounds = op_state_floats(t->core) ? r->packet.round_count : 1;
        if (adapters_touch(r, s, t))
            multiply_and_adapt(r, s, t, &r->cut->arguments[i]);
        else
            for (int32_t round = 0; round < rounds; round++)
                launch_task(r, t, &r->cut->arguments[i], count, round);
        for (value_id value = t->first; value <= t->last; value++) stage_other_operands(r, value);
        for (value_id value = t->first; s->trace && value <= t->last; value++)
            TRY(trace(r, s, value, count, error));
    }
    return LATHE_OK;
}

void forward_bring_rows(resident_plan *r, const step *s, plan_cut *cut) {
    value_id first = plan_pass_of(r->plan, s->pass).first;
    bool takes_rows = r->plan->ops[first].kind == OP_ROWS;
    const float *features = takes_rows && !s->rows ? resident_rows(r, r->plan->features) : NULL;
    r->cut = cut;
    if (!takes_rows) return;
    float *rows = resident_rows(r, first);
    size_t bytes = value_bytes(r, first, s->token_count);
    if (s->rows)
        cuda_upload(&r->device, rows, s->rows, bytes);
    else if (rows != features)
        cuda_copy(&r->device, rows, features, bytes);
}

/* ---- On the host ---- */

lathe_status forward_run_on_host(resident_plan *r, const step *s, const task *t,
                                 lathe_error *error) {
    const value_facts *values = r->cut->fused.values;
    int32_t count = t->is_selected ? s->output_count : s->token_count;
    if (count == 0) return LATHE_OK;
    for (value_id value = t->first; value <= t->last; value++) {
        const op *o = &r->plan->ops[value];
        for (int32_t i = 0; i < o->input_count; i++) {
            value_id x = o->inputs[i];
            if (!values[x].on_host && values[x].first_host_reader == value)
                cuda_download(&r->device, r->host->value_rows(r->host_runner, x),
                              resident_rows(r, x), value_bytes(r, x, count));
        }
    }
    /* Also for earlier uploads, whose rows the host may now write over. */
    TRY(cuda_wait(&r->device, error));
    r->host->run_ops(r->host_runner, s, t->first, t->last + 1);
    for (value_id value = t->first; value <= t->last; value++)
        if (r->cut->fused.last_tasks[value] >= 0)
            cuda_upload(&r->device, resident_rows(r, value),
                        r->host->value_rows(r->host_runner, value), value_bytes(r, value, count));
    for (value_id value = t->first; value <= t->last; value++) {
        begin_operands(r, value, count);
        stage_other_operands(r, value);
    }
    return LATHE_OK;
}

/* ---- Results ---- */

static void fetch_row(resident_plan *r, value_id value, int64_t row, float *out) {
    if (!out) return;
    int32_t width = r->plan->ops[value].width;
    cuda_download(&r->device, out, resident_rows(r, value) + row * width, width * sizeof *out);
}

void forward_queue_outputs(resident_plan *r, const step *s, cuda_result *results) {
    const plan *p = r->plan;
    plan_pass pass = plan_pass_of(p, s->pass);
    step_packet *packet = &r->packet;
    cuda_sample(&r->device, &(cuda_sampling){resident_rows(r, pass.logits), packet->requests,
                                             packet->lists, results, r->samples, r->stretches,
                                             packet->vocabulary, s->output_count, packet->next});
    for (int32_t i = 0; i < s->output_count; i++) {
        fetch_row(r, pass.logits, i, s->outputs[i].logits);
        fetch_row(r, pass.hidden, i, s->outputs[i].hidden);
        fetch_row(r, p->features, step_feature_row(p, s->outputs, i), s->outputs[i].features);
    }
}
