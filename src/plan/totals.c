#include "plan/totals.h"

static void add_matrix(weight_total *total, const weight *matrix, uint64_t times) {
    total->values += times * (uint64_t)(matrix->rows * matrix->columns);
    total->bytes += times * weight_bytes(matrix);
}

static bool is_multiplied(const plan *p, const weight *table) {
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_LINEAR && o->linear.matrix.data == table->data) return true;
    return false;
}

plan_totals plan_totals_of(const plan *p) {
    plan_totals totals = {0};
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        value_id value = (value_id)(o - p->ops);
        if (plan_weight_owner(p, value) != value) continue;
        op_weights weights = op_weights_of(o, 0);
        if (weights.table && !is_multiplied(p, weights.table))
            add_matrix(&totals.all, weights.table, 1);
        for (int32_t shard = 1; weights.table && shard < weights.sets; shard++)
            add_matrix(&totals.all, op_weights_of(o, shard).table, 1);
        for (int32_t i = 0; i < weights.matrix_count; i++) {
            add_matrix(&totals.multiplied, weights.matrices[i], weights.sets_read);
            add_matrix(&totals.idle, weights.matrices[i], weights.sets - weights.sets_read);
        }
    }
    totals.all.values += totals.multiplied.values + totals.idle.values;
    totals.all.bytes += totals.multiplied.bytes + totals.idle.bytes;
    return totals;
}
