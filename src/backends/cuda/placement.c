#include "backends/cuda/placement.h"

#include "base/common.h"

value_id placement_tied_head(const plan *p, const weight *table) {
    for (value_id value = p->op_count - 1; value >= 0; value--) {
        const weight *matrix = &p->ops[value].linear.matrix;
        if (p->ops[value].kind == OP_LINEAR && matrix->data == table->data &&
            matrix->type == table->type && matrix->rows == table->rows)
            return value;
    }
    return -1;
}

static placement everything(const plan *p) {
    placement all = {.tables = true};
    for (const op *o = p->ops; o->kind != OP_SELECT; o++) {
        all.expert_layers += o->kind == OP_EXPERTS;
        all.layers = (int32_t)max64(all.layers, o->layer + 1);
    }
    return all;
}

placement placement_within(const plan *p, placement wanted) {
    placement all = everything(p);
    return (placement){wanted.tables, (int32_t)min64(wanted.expert_layers, all.expert_layers),
                       (int32_t)min64(wanted.layers, all.layers)};
}

bool placement_advance(const plan *p, placement *current) {
    placement all = everything(p);
    if (!current->tables)
        current->tables = true;
    else if (current->expert_layers < all.expert_layers)
        current->expert_layers++;
    else if (current->layers + 1 < all.layers)
        current->layers++;
    else
        return false;
    return true;
}

value_id placement_lender(const plan *p, const attention_op *borrower) {
    value_id value = 0;
    while (p->ops[value].kind != OP_ATTENTION ||
           p->ops[value].attention.cache_index != borrower->cache_index)
        value++;
    return value;
}

void placement_mark(const plan *p, placement chosen, bool *on_host) {
    bool is_selected = false;
    for (value_id value = 0, expert_layers = 0; value < p->op_count; value++) {
        const op *o = &p->ops[value];
        /* What comes before the first layer goes with it. */
        bool leaves = chosen.layers > 0 && o->layer < chosen.layers;
        if (o->kind == OP_EMBED)
            leaves |= chosen.tables && placement_tied_head(p, &o->embed.table) < 0;
        if (o->kind == OP_EXPERTS) leaves |= expert_layers++ < chosen.expert_layers;
        if (o->kind == OP_ATTENTION && o->attention.borrows_cache)
            leaves = on_host[placement_lender(p, &o->attention)];
        is_selected |= o->kind == OP_SELECT;
        on_host[value] = leaves && !is_selected;
    }
}

uint64_t placement_op_bytes(const op *o) {
    if (o->kind == OP_LINEAR) return weight_bytes(&o->linear.matrix);
    if (o->kind != OP_GATED_FFN && o->kind != OP_EXPERTS) return 0;
    const gated_ffn_op *ffn = o->kind == OP_EXPERTS ? o->experts.experts : &o->gated_ffn;
    return (weight_bytes(&ffn->gate) + weight_bytes(&ffn->up) + weight_bytes(&ffn->down)) *
           (o->kind == OP_EXPERTS ? o->experts.count : 1);
}

bool placement_mark_conveyed(const plan *p, const bool *usual, int64_t bytes, bool *on_host) {
    value_id first = p->op_count;
    int64_t taken = 0;
    for (; first > 0; first--) {
        int64_t more = usual[first - 1] ? (int64_t)placement_op_bytes(&p->ops[first - 1]) : 0;
        if (taken + more > bytes) break;
        taken += more;
    }
    for (value_id value = 0; value < p->op_count; value++) {
        const op *o = &p->ops[value];
        /* The host's product may have taken in the sum that follows it. */
        bool stays = value < first || (value == first && o->kind == OP_ADD) ||
                     o->kind == OP_EMBED || o->kind == OP_ATTENTION || op_state_floats(o) > 0;
        on_host[value] = usual[value] && stays;
    }
    return taken > 0;
}
