/* What is true of each kind of op on every back end. */
#include "plan/plan.h"

#include <math.h>

#include "plan/step.h"

const char *op_kind_name(op_kind kind) {
    switch (kind) {
    case OP_EMBED: return "embed";
    case OP_ROWS: return "rows";
    case OP_NORM: return "norm";
    case OP_LINEAR: return "linear";
    case OP_ROTARY: return "rotary";
    case OP_ATTENTION: return "attention";
    case OP_GATED_FFN: return "gated_ffn";
    case OP_ADD: return "add";
    case OP_SELECT: return "select";
    case OP_SCALE: return "scale";
    case OP_GATE: return "gate";
    case OP_HEAD_LINEAR: return "head_linear";
    case OP_LATENT_ATTENTION: return "latent_attention";
    case OP_SLICE: return "slice";
    case OP_CONCAT: return "concat";
    case OP_EXPERTS: return "experts";
    case OP_STREAMS: return "streams";
    case OP_NGRAMS: return "ngrams";
    case OP_CONVOLUTION: return "convolution";
    case OP_DELTA_RULE: return "delta_rule";
    case OP_SCAN: return "scan";
    case OP_LAYER_NORM: return "layer_norm";
    case OP_POSITIONS: return "positions";
    case OP_SPAN_ATTENTION: return "span_attention";
    case OP_POOL: return "pool";
    }
    return "unknown";
}

static op_weights feed_forward_weights(const gated_ffn_op *ffn, int32_t sets, int32_t sets_read) {
    if (!ffn_has_gate(ffn)) return (op_weights){NULL, {&ffn->up, &ffn->down}, 2, sets, sets_read};
    return (op_weights){NULL, {&ffn->gate, &ffn->up, &ffn->down}, 3, sets, sets_read};
}

op_weights op_weights_of(const op *o, int32_t set) {
    switch (o->kind) {
    case OP_EMBED: return (op_weights){.table = &o->embed.table};
    case OP_NGRAMS: return (op_weights){&o->ngrams.shards[set], .sets = o->ngrams.shard_count};
    case OP_LINEAR: return (op_weights){NULL, {&o->linear.matrix}, 1, 1, 1};
    case OP_HEAD_LINEAR:
        return (op_weights){.matrices = {&o->head_linear.matrices[set]},
                            .matrix_count = 1,
                            .sets = o->head_linear.heads,
                            .sets_read = o->head_linear.heads};
    case OP_GATED_FFN: return feed_forward_weights(&o->gated_ffn, 1, 1);
    case OP_EXPERTS:
        return feed_forward_weights(&o->experts.experts[set], o->experts.count, o->experts.chosen);
    case OP_ROWS:
    case OP_NORM:
    case OP_ROTARY:
    case OP_ATTENTION:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_LATENT_ATTENTION:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_STREAMS:
    case OP_CONVOLUTION:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_SCAN:
    case OP_DELTA_RULE: break;
    }
    return (op_weights){0};
}

/* A key for each position, and one for each group. */
static int64_t index_values(const indexer *x) {
    return x ? (int64_t)(KV_BLOCK_TOKENS + KV_BLOCK_TOKENS / x->group_size) * x->head_size : 0;
}

op_cache op_cache_of(const op *o) {
    switch (o->kind) {
    case OP_ATTENTION:
        if (o->attention.borrows_cache) break;
        return (op_cache){attention_cache_kind(&o->attention), o->attention.kv_heads,
                          o->attention.head_size,
                          .index_values = index_values(o->attention.indexer)};
    case OP_LATENT_ATTENTION:
        return (op_cache){CACHE_FULL, 1, o->latent.latent_size + o->latent.rotary_size,
                          .keys_hold_values = true};
    case OP_NGRAMS: return (op_cache){CACHE_STATE, .state_floats = o->ngrams.order - 1};
    case OP_CONVOLUTION:
        return (op_cache){CACHE_STATE,
                          .state_floats = (int64_t)convolution_history(&o->convolution) * o->width};
    case OP_DELTA_RULE:
        return (op_cache){CACHE_STATE, .state_floats = (int64_t)o->delta_rule.key_size * o->width};
    case OP_SCAN:
        return (op_cache){CACHE_STATE, .state_floats = (int64_t)o->scan.state_size * o->width};
    case OP_EMBED:
    case OP_ROWS:
    case OP_NORM:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_HEAD_LINEAR:
    case OP_STREAMS:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_EXPERTS: break;
    }
    return (op_cache){0};
}

bool op_reads_sequence(const op *o) {
    switch (o->kind) {
    case OP_EMBED:
    case OP_ROWS:
    case OP_ROTARY:
    case OP_LATENT_ATTENTION:
    case OP_ATTENTION:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_SCAN:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_DELTA_RULE: return true;
    case OP_NORM:
    case OP_LINEAR:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_SCALE:
    case OP_GATE:
    case OP_HEAD_LINEAR:
    case OP_STREAMS:
    case OP_SLICE:
    case OP_CONCAT:
    case OP_LAYER_NORM:
    case OP_EXPERTS: break;
    }
    return false;
}

value_id plan_cache_writer(const plan *p, const attention_op *attention) {
    value_id value = 0;
    while (p->ops[value].kind != OP_ATTENTION ||
           p->ops[value].attention.cache_index != attention->cache_index)
        value++;
    return value;
}

static const weight *lone_weight(const op *o) {
    return o->kind == OP_EMBED ? &o->embed.table : o->kind == OP_LINEAR ? &o->linear.matrix : NULL;
}

value_id plan_weight_owner(const plan *p, value_id value) {
    const weight *own = value > p->logits ? lone_weight(&p->ops[value]) : NULL;
    for (value_id other = 0; own && other <= p->logits; other++) {
        if (p->ops[other].kind != p->ops[value].kind) continue;
        const weight *w = lone_weight(&p->ops[other]);
        if (w->data == own->data && w->type == own->type && w->rows == own->rows) return other;
    }
    return value;
}

float attention_scale_at(const attention_op *attention, int32_t position) {
    if (!attention->growth) return attention->scale;
    int32_t periods = position / attention->growth_period;
    return attention->scale * (1 + attention->growth * log1pf((float)periods));
}

float streams_added_share(const streams_op *streams, float logit) {
    return 2 / (1 + expf(-logit / (float)streams->count));
}

float streams_matched_share(const streams_op *streams, float product) {
    float score = product / sqrtf((float)streams->size);
    float root = sqrtf(fmaxf(fabsf(score), 1e-6F));
    return 1 / (1 + expf(score > 0 ? -root : score < 0 ? root : score));
}
