#include "plan/totals.h"

static void add_matrix(weight_total *total, const weight *matrix, uint64_t times) {
    total->values += times * (uint64_t)(matrix->rows * matrix->columns);
    total->bytes += times * weight_bytes(matrix);
}

static void add_ffn(weight_total *total, const gated_ffn_op *ffn, uint64_t times) {
    add_matrix(total, &ffn->gate, times);
    add_matrix(total, &ffn->up, times);
    add_matrix(total, &ffn->down, times);
}

static bool is_multiplied(const plan *p, const weight *table) {
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_LINEAR && o->linear.matrix.data == table->data) return true;
    return false;
}

plan_totals plan_totals_of(const plan *p) {
    plan_totals totals = {0};
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        if (o->kind == OP_EMBED && !is_multiplied(p, &o->embed.table))
            add_matrix(&totals.all, &o->embed.table, 1);
        if (o->kind == OP_LINEAR) add_matrix(&totals.multiplied, &o->linear.matrix, 1);
        if (o->kind == OP_GATED_FFN) add_ffn(&totals.multiplied, &o->gated_ffn, 1);
        if (o->kind == OP_EXPERTS) {
            add_ffn(&totals.multiplied, o->experts.experts, o->experts.chosen);
            add_ffn(&totals.idle, o->experts.experts, o->experts.count - o->experts.chosen);
        }
    }
    totals.all.values += totals.multiplied.values + totals.idle.values;
    totals.all.bytes += totals.multiplied.bytes + totals.idle.bytes;
    return totals;
}
