#include "backends/cuda/fusion.h"

#include <stdlib.h>

#include "backends/cuda/kernels.h"
#include "base/error.h"

/* Reads a plan from its start. After a mismatch it takes nothing more. */
typedef struct reader {
    const plan *plan;
    value_id next;
    bool stuck;
} reader;

static bool reads(const reader *r, const op *o, const op *input) {
    for (int32_t i = 0; i < o->input_count; i++)
        if (&r->plan->ops[o->inputs[i]] == input) return true;
    return !input && o->input_count == 0;
}

/* The next op, if it is of this kind and reads `input`. */
static const op *accept(reader *r, op_kind kind, const op *input) {
    if (r->stuck || r->next == r->plan->op_count) return NULL;
    const op *o = &r->plan->ops[r->next];
    if (o->kind != kind || !reads(r, o, input)) return NULL;
    r->next++;
    return o;
}

static const op *expect(reader *r, op_kind kind, const op *input) {
    const op *o = accept(r, kind, input);
    if (!o) r->stuck = true;
    return o;
}

static void refuse(reader *r, const op *o) {
    if (!r->stuck) r->next = (value_id)(o - r->plan->ops);
    r->stuck = true;
}

static const op *expect_whole_norm(reader *r, const op *input) {
    const op *o = expect(r, OP_NORM, input);
    if (o && o->norm.group != o->width) refuse(r, o);
    return o;
}

static const op *expect_add(reader *r, const op *residual, const op *branch) {
    const op *o = expect(r, OP_ADD, branch);
    if (o && !reads(r, o, residual)) refuse(r, o);
    return o;
}

static void match_heads(reader *r, layer_ops *layer) {
    const op *latest[PROJECTIONS];
    for (int i = 0; i < PROJECTIONS; i++)
        latest[i] = layer->projections[i] = expect(r, OP_LINEAR, layer->norm);
    for (int i = 0; i < PROJECTIONS; i++) {
        layer->head_norms[i] = accept(r, OP_NORM, latest[i]);
        if (layer->head_norms[i]) latest[i] = layer->head_norms[i];
    }
    for (int i = 0; i < PROJECTIONS; i++) {
        layer->rotaries[i] = accept(r, OP_ROTARY, latest[i]);
        if (layer->rotaries[i]) latest[i] = layer->rotaries[i];
    }
    const op *attention = layer->attention = expect(r, OP_ATTENTION, latest[QUERY]);
    for (int i = 0; attention && i < PROJECTIONS; i++) {
        const op *norm = layer->head_norms[i], *rotary = layer->rotaries[i];
        int32_t size = attention->attention.head_size;
        if (norm && norm->norm.group != size) refuse(r, norm);
        if (rotary && rotary->rotary.head_size != size) refuse(r, rotary);
        if (&r->plan->ops[attention->inputs[i]] != latest[i]) refuse(r, attention);
    }
}

/* Returns the residual stream after the layer. */
static const op *match_layer(reader *r, const op *residual, layer_ops *layer) {
    layer->norm = expect_whole_norm(r, residual);
    match_heads(r, layer);
    layer->output = expect(r, OP_LINEAR, layer->attention);
    layer->attention_add = expect_add(r, residual, layer->output);
    layer->ffn_norm = expect_whole_norm(r, layer->attention_add);
    layer->ffn = expect(r, OP_GATED_FFN, layer->ffn_norm);
    layer->ffn_add = expect_add(r, layer->attention_add, layer->ffn);
    return layer->ffn_add;
}

static lathe_status check_attention(const op *o, lathe_error *error) {
    const attention_op *a = &o->attention;
    if (a->head_size % 8 == 0 && a->head_size <= CUDA_MAX_HEAD_SIZE &&
        a->heads / a->kv_heads <= CUDA_QUERY_LINES)
        return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "attention in layer %d has heads of size %d, %d to a KV head; CUDA takes multiples "
                "of 8 up to %d, at most %d to a KV head: use --device cpu",
                o->layer, a->head_size, a->heads / a->kv_heads, CUDA_MAX_HEAD_SIZE,
                CUDA_QUERY_LINES);
}

lathe_status fusion_match(const plan *p, fused_plan *out, lathe_error *error) {
    *out = (fused_plan){.plan = p, .layer_count = p->cache_count};
    out->layers = calloc((size_t)p->cache_count + 1, sizeof *out->layers);
    if (!out->layers) return FAIL_MEMORY(error);
    reader r = {.plan = p};
    const op *residual = out->embed = expect(&r, OP_EMBED, NULL);
    for (int32_t i = 0; i < out->layer_count; i++)
        residual = match_layer(&r, residual, &out->layers[i]);
    out->select = expect(&r, OP_SELECT, residual);
    out->norm = expect_whole_norm(&r, out->select);
    out->head = expect(&r, OP_LINEAR, out->norm);
    if (r.stuck || r.next < p->op_count || out->norm != &p->ops[p->hidden]) {
        const op *o = &p->ops[r.next < p->op_count ? r.next : p->op_count - 1];
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "CUDA has no kernel for %s in this place (op %d, layer %d): use --device cpu",
                    op_kind_name(o->kind), (int)(o - p->ops), o->layer);
    }
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_ATTENTION) TRY(check_attention(o, error));
    return LATHE_OK;
}

static void fuse(const plan *p, const op *first, const op *last, value_id *kernel_of) {
    for (const op *o = first; o <= last; o++) kernel_of[o - p->ops] = (value_id)(first - p->ops);
}

void fusion_describe(const fused_plan *fused, value_id *kernel_of) {
    const plan *p = fused->plan;
    fuse(p, fused->embed, fused->embed, kernel_of);
    for (const layer_ops *l = fused->layers; l < fused->layers + fused->layer_count; l++) {
        fuse(p, l->norm, l->projections[VALUE], kernel_of);
        fuse(p, l->projections[VALUE] + 1, l->attention - 1, kernel_of);
        fuse(p, l->attention, l->attention, kernel_of);
        fuse(p, l->output, l->attention_add, kernel_of);
        fuse(p, l->ffn_norm, l->ffn_add, kernel_of);
    }
    fuse(p, fused->select, fused->head, kernel_of);
}
