#include "backends/cuda/load/placement.h"

#include "backends/cuda/arguments.h"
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

void placement_mark(const plan *p, placement chosen, bool *on_host) {
    for (value_id value = 0, expert_layers = 0; value < p->op_count; value++) {
        const op *o = &p->ops[value];
        /* What comes before the first layer goes with it. */
        bool leaves = chosen.layers > 0 && o->layer < chosen.layers;
        if (o->kind == OP_EMBED)
            leaves |= chosen.tables && placement_tied_head(p, &o->embed.table) < 0;
        if (o->kind == OP_EXPERTS) leaves |= expert_layers++ < chosen.expert_layers;
        leaves &= value < p->select;
        if (plan_weight_owner(p, value) != value) leaves = on_host[plan_weight_owner(p, value)];
        if (o->kind == OP_ATTENTION && o->attention.borrows_cache)
            leaves = on_host[plan_cache_writer(p, &o->attention)];
        on_host[value] = leaves || !arguments_support(o, NULL);
    }
}

uint64_t placement_op_bytes(const op *o) {
    op_weights weights = op_weights_of(o, 0);
    uint64_t bytes = 0;
    for (int32_t i = 0; i < weights.matrix_count; i++) bytes += weight_bytes(weights.matrices[i]);
    return bytes * weights.sets;
}

static bool may_be_conveyed(const op *o) {
    return o->kind != OP_EMBED && o->kind != OP_ATTENTION && o->kind != OP_LATENT_ATTENTION &&
           o->kind != OP_HEAD_LINEAR && op_state_floats(o) == 0 && arguments_support(o, NULL);
}

bool placement_mark_conveyed(const plan *p, const bool *usual, int64_t bytes, bool *on_host) {
    value_id first = p->op_count;
    int64_t taken = 0;
    for (; first > 0; first--) {
        const op *o = &p->ops[first - 1];
        int64_t more = usual[first - 1] && may_be_conveyed(o) ? (int64_t)placement_op_bytes(o) : 0;
        if (taken + more > bytes) break;
        taken += more;
    }
    for (value_id value = 0; value < p->op_count; value++) {
        const op *o = &p->ops[value];
        /* The host's product may have taken in the sum that follows it. */
        bool stays = value < first || (value == first && o->kind == OP_ADD) || !may_be_conveyed(o);
        on_host[value] = usual[value] && stays;
    }
    return taken > 0;
}
