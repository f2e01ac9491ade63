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

static value_id lender_of(const plan *p, const attention_op *borrower) {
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
            leaves = on_host[lender_of(p, &o->attention)];
        is_selected |= o->kind == OP_SELECT;
        on_host[value] = leaves && !is_selected;
    }
}
