#include "backends/cuda/forward.h"

#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"

typedef struct pass {
    resident_plan *r;
    const step *traced;
    bool out_of_memory;
} pass;

static void trace(pass *p, const op *o, const float *on_device, int32_t count) {
    if (!p->traced) return;
    size_t bytes = (size_t)count * o->width * sizeof(float);
    float *rows = malloc(bytes);
    p->out_of_memory |= !rows;
    if (!rows) return;
    cuda_download(&p->r->device, rows, on_device, bytes);
    if (cuda_wait(&p->r->device, NULL) == LATHE_OK)
        p->traced->trace(p->traced->trace_context, (value_id)(o - p->r->fused.plan->ops), rows,
                         count);
    free(rows);
}

static void multiply(resident_plan *r, cuda_product product, int32_t count) {
    product.input.count = count;
    if (count <= CUDA_DOT_TOKENS)
        cuda_multiply_dots(&r->device, &product, &r->work.staged);
    else
        cuda_multiply_tiles(&r->device, &product, &r->work.staged, &r->work.split);
}

static void attend(resident_plan *r, cuda_attention attention) {
    attention.rows = r->packet.rows;
    attention.row_count = r->packet.row_count;
    attention.tiles = r->packet.tiles;
    attention.tile_count = r->packet.tile_count;
    attention.lists = r->packet.lists;
    cuda_store_heads(&r->device, &attention);
    cuda_attend(&r->device, &attention, &r->work.split);
}

static void run_layer(pass *p, const resident_layer *layer, const layer_ops *ops) {
    resident_plan *r = p->r;
    int32_t count = r->packet.row_count;
    multiply(r, layer->project, count);
    for (int i = 0; i < PROJECTIONS; i++)
        trace(p, ops->projections[i], r->work.projected[i], count);
    attend(r, layer->attention);
    trace(p, ops->attention, r->work.attended, count);
    multiply(r, layer->output, count);
    trace(p, ops->attention_add, r->work.residual, count);
    multiply(r, layer->widen, count);
    multiply(r, layer->narrow, count);
    trace(p, ops->ffn_add, r->work.residual, count);
}

static void run_head(pass *p) {
    resident_plan *r = p->r;
    const step_packet *packet = &r->packet;
    r->head.input.pick = packet->picks;
    multiply(r, r->head, packet->output_count);
    trace(p, r->fused.head, r->work.logits, packet->output_count);
    cuda_sample(&r->device,
                &(cuda_sampling){r->work.logits, packet->requests, packet->lists, r->work.results,
                                 packet->vocabulary, packet->output_count});
}

lathe_status forward_queue(resident_plan *r, const step *traced, lathe_error *error) {
    pass p = {r, traced, false};
    r->embedding.rows = r->packet.rows;
    r->embedding.count = r->packet.row_count;
    cuda_embed(&r->device, &r->embedding);
    trace(&p, r->fused.embed, r->work.residual, r->packet.row_count);
    for (int32_t i = 0; i < r->fused.layer_count; i++)
        run_layer(&p, &r->layers[i], &r->fused.layers[i]);
    if (r->packet.output_count > 0) run_head(&p);
    return p.out_of_memory ? FAIL_MEMORY(error) : LATHE_OK;
}

void forward_fetch_rows(resident_plan *r, const step *s) {
    /* The head's product leaves no plain copy of its input, so it is staged again on request. */
    cuda_input input = r->head.input;
    input.pick = r->packet.picks;
    input.count = s->output_count;
    bool staged = false;
    int64_t vocabulary = r->packet.vocabulary;
    for (int64_t i = 0; i < s->output_count; i++) {
        const step_output *output = &s->outputs[i];
        if (output->logits)
            cuda_download(&r->device, output->logits, r->work.logits + i * vocabulary,
                          vocabulary * sizeof(float));
        if (!output->hidden) continue;
        if (!staged) cuda_stage(&r->device, &input, &(cuda_staged){.floats = r->work.hidden});
        staged = true;
        cuda_download(&r->device, output->hidden,
                      r->work.hidden + i * round_up(input.width, CUDA_CHUNK),
                      input.width * sizeof(float));
    }
}
