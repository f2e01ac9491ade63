#include "backends/cuda/forward.h"

#include <stdlib.h>

#include "base/error.h"

static size_t value_bytes(const resident_plan *r, value_id value, int32_t count) {
    return sizeof(float) * count * r->fused.plan->ops[value].width;
}

/* ---- On the GPU. Each of these completes a copy of the task's arguments. ---- */

static void attend(resident_plan *r, cache_kind kind, cuda_attention attention) {
    attention.rows = r->packet.rows;
    attention.row_count = r->packet.row_count;
    attention.tiles = r->packet.tiles[kind];
    attention.tile_count = r->packet.tile_counts[kind];
    attention.lists = r->packet.lists;
    if (r->packet.sequence_count == r->packet.row_count) {
        cuda_attend_tokens(&r->device, &attention, &r->split);
    } else {
        cuda_store_heads(&r->device, &attention);
        cuda_attend_prompts(&r->device, &attention, &r->split);
    }
}

static void describe_runs(const step_packet *packet, cuda_recurrence *recurrence) {
    recurrence->sequences = packet->sequences;
    recurrence->sequence_count = packet->sequence_count;
    recurrence->long_sequences = packet->long_sequences;
    recurrence->runs = packet->tiles[CACHE_STATE];
    recurrence->run_count = packet->tile_counts[CACHE_STATE];
}

static void launch_task(resident_plan *r, const task *t, task_arguments a, int32_t count) {
    cuda_device *device = &r->device;
    const step_packet *packet = &r->packet;
    cuda_product_space space = r->products;
    if (t->is_selected) space.blas = NULL; /* the logits lie where its panel would */
    switch (t->core->kind) {
    case OP_EMBED:
        a.embedding.rows = packet->rows;
        a.embedding.count = count;
        cuda_embed(device, &a.embedding);
        break;
    case OP_LINEAR:
        a.products[0].input.count = count;
        cuda_multiply(device, a.products, &space);
        break;
    case OP_GATED_FFN:
        a.products[0].input.count = a.products[1].input.count = count;
        cuda_feed_forward(device, &a.products[0], &a.products[1], &space);
        break;
    case OP_ROTARY:
        a.rotation.rows = packet->rows;
        a.rotation.count = count;
        cuda_rotate(device, &a.rotation);
        break;
    case OP_ATTENTION: attend(r, attention_cache_kind(&t->core->attention), a.attention); break;
    case OP_CONVOLUTION:
        describe_runs(packet, &a.convolution.recurrence);
        cuda_convolve(device, &a.convolution);
        break;
    case OP_DELTA_RULE:
        describe_runs(packet, &a.delta_rule.recurrence);
        cuda_run_delta_rule(device, &a.delta_rule);
        break;
    default:
        a.experts.count = a.rowwise.count = count;
        if (t->core->kind == OP_EXPERTS) cuda_run_experts(device, &a.experts, &space);
        if (t->core->kind == OP_SELECT) a.rowwise.pick = packet->picks;
        cuda_run_rowwise(device, &a.rowwise);
    }
}

static lathe_status trace(resident_plan *r, const step *s, value_id value, int32_t count,
                          lathe_error *error) {
    size_t bytes = value_bytes(r, value, count);
    float *rows = malloc(bytes);
    if (!rows) return FAIL_MEMORY(error);
    cuda_download(&r->device, rows, working_value(&r->work, value), bytes);
    lathe_status status = cuda_wait(&r->device, error);
    if (status == LATHE_OK) s->trace(s->trace_context, value, rows, count);
    free(rows);
    return status;
}

lathe_status forward_queue(resident_plan *r, const step *s, int32_t first, int32_t end,
                           lathe_error *error) {
    for (int32_t i = first; i < end; i++) {
        const task *t = &r->fused.tasks[i];
        int32_t count = t->is_selected ? s->output_count : s->token_count;
        if (count == 0) break;
        launch_task(r, t, r->arguments[i], count);
        for (value_id value = t->first; s->trace && value <= t->last; value++)
            TRY(trace(r, s, value, count, error));
    }
    return LATHE_OK;
}

/* ---- On the host ---- */

lathe_status forward_run_on_host(resident_plan *r, const step *s, const task *t,
                                 lathe_error *error) {
    const value_facts *values = r->fused.values;
    for (value_id value = t->first; value <= t->last; value++) {
        const op *o = &r->fused.plan->ops[value];
        for (int32_t i = 0; i < o->input_count; i++) {
            value_id x = o->inputs[i];
            if (!values[x].on_host && values[x].first_host_reader == value)
                cuda_download(&r->device, r->host->value_rows(r->host_runner, x),
                              working_value(&r->work, x), value_bytes(r, x, s->token_count));
        }
    }
    /* Also for earlier uploads, whose rows the host may now write over. */
    TRY(cuda_wait(&r->device, error));
    r->host->run_ops(r->host_runner, s, t->first, t->last + 1);
    for (value_id value = t->first; value <= t->last; value++)
        if (values[value].last_task >= 0)
            cuda_upload(&r->device, working_value(&r->work, value),
                        r->host->value_rows(r->host_runner, value),
                        value_bytes(r, value, s->token_count));
    return LATHE_OK;
}

/* ---- Results ---- */

static void fetch_row(resident_plan *r, value_id value, int64_t row, float *out) {
    if (!out) return;
    int32_t width = r->fused.plan->ops[value].width;
    cuda_download(&r->device, out, working_value(&r->work, value) + row * width,
                  width * sizeof *out);
}

lathe_status forward_queue_outputs(resident_plan *r, const step *s, cuda_result *results,
                                   lathe_error *error) {
    const plan *p = r->fused.plan;
    step_packet *packet = &r->packet;
    if (s->output_count == 0) return LATHE_OK;
    TRY(packet_send_requests(packet, &r->device, s, error));
    cuda_sample(&r->device, &(cuda_sampling){working_value(&r->work, p->logits), packet->requests,
                                             packet->lists, r->results, r->stretches,
                                             packet->vocabulary, s->output_count});
    cuda_download(&r->device, results, r->results, s->output_count * sizeof *results);
    for (int32_t i = 0; i < s->output_count; i++) {
        fetch_row(r, p->logits, i, s->outputs[i].logits);
        fetch_row(r, p->hidden, i, s->outputs[i].hidden);
    }
    return LATHE_OK;
}
