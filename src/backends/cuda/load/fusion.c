/* The plan is read backwards, and each op that is not yet absorbed takes in what it can of the ops
 * that feed it. */
#include "backends/cuda/load/fusion.h"

#include <stdlib.h>
#include <string.h>

#include "backends/cuda/kernels.h"
#include "base/error.h"
#include "plan/lifetimes.h"

static bool is_dense_product(const op *o) {
    return o->kind == OP_LINEAR || o->kind == OP_GATED_FFN;
}

static bool is_read_by_caller(const plan *p, value_id value) {
    return value == p->hidden || value == p->logits || p->last_reads[value] == READ_BY_CALLER;
}

static void count_readers(fused_plan *fused, const bool *on_host) {
    const plan *p = fused->plan;
    for (value_id value = 0; value < p->op_count; value++) {
        const op *o = &p->ops[value];
        fused->values[value] = (value_facts){.on_host = on_host[value],
                                             .first_host_reader = -1,
                                             .first_operand = -1,
                                             .readers = is_read_by_caller(p, value)};
        for (int32_t i = 0; i < o->input_count; i++) {
            value_facts *input = &fused->values[o->inputs[i]];
            input->readers++;
            if (on_host[value] && input->first_host_reader < 0) input->first_host_reader = value;
            if (!on_host[value] && i == 0 && (is_dense_product(o) || o->kind == OP_EXPERTS))
                input->product_readers++;
            input->linear_readers += !on_host[value] && o->kind == OP_LINEAR;
        }
    }
}

/* ---- Absorbing ---- */

/* Takes the value in if `suits` and nothing else reads it. */
static bool absorb(fused_plan *fused, value_id value, bool suits) {
    value_facts *facts = &fused->values[value];
    return facts->is_absorbed = suits && facts->readers == 1 && !facts->on_host;
}

/* Its gains then go into an operand, and each product applies its factor. */
static bool is_norm_for_products(const fused_plan *fused, value_id value) {
    const op *o = &fused->plan->ops[value];
    const value_facts *facts = &fused->values[value];
    return o->kind == OP_NORM && o->norm.group == o->width && !facts->on_host &&
           facts->readers > 0 && facts->readers == facts->product_readers;
}

static void absorb_head_work(fused_plan *fused, const op *attention) {
    const op *ops = fused->plan->ops;
    int32_t size = attention->attention.head_size;
    for (int32_t i = 0; i < attention->input_count && i < 3; i++) { /* not an indexer's */
        value_id x = attention->inputs[i];
        if (absorb(fused, x,
                   ops[x].kind == OP_ROTARY && ops[x].rotary.head_size == size &&
                       !ops[x].rotary.shift))
            x = ops[x].inputs[0];
        absorb(fused, x, ops[x].kind == OP_NORM && ops[x].norm.group == size);
    }
}

enum { NOT_ROWWISE = 99 };

/* Where cuda_rowwise does this op. One launch does each stage at most once, in rising order. */
static int stage_of(const op *o) {
    switch (o->kind) {
    case OP_SELECT:
    case OP_SLICE:
    case OP_EXPERTS: return 0;
    case OP_NORM: return 1;
    case OP_GATE: return 2;
    case OP_ADD: return 3;
    case OP_SCALE: return 4;
    case OP_EMBED:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_LINEAR:
    case OP_ROTARY:
    case OP_HEAD_LINEAR:
    case OP_LATENT_ATTENTION:
    case OP_ATTENTION:
    case OP_GATED_FFN:
    case OP_STREAMS:
    case OP_NGRAMS:
    case OP_CONVOLUTION:
    case OP_LAYER_NORM:
    case OP_POSITIONS:
    case OP_SPAN_ATTENTION:
    case OP_POOL:
    case OP_SCAN:
    case OP_DELTA_RULE: break;
    }
    return NOT_ROWWISE;
}

/* A plain product takes the last stage too, to double what its gate gives. */
static bool comes_before(const op *earlier, const op *later) {
    bool is_product =
        earlier->kind == OP_GATE && earlier->gate.activation.kind == ACTIVATION_IDENTITY;
    return !is_product && stage_of(earlier) < stage_of(later);
}

int fusion_main_input(const fused_plan *fused, const op *o) {
    return o->kind == OP_GATE || (o->kind == OP_ADD && fused->values[o->inputs[1]].is_absorbed);
}

/* Returns the chain's earliest op. */
static const op *absorb_chain(fused_plan *fused, const op *o) {
    const op *ops = fused->plan->ops;
    for (;;) {
        if (o->kind == OP_GATE) absorb(fused, o->inputs[0], ops[o->inputs[0]].kind == OP_SLICE);
        if (o->kind == OP_ADD) absorb(fused, o->inputs[1], comes_before(&ops[o->inputs[1]], o));
        value_id x = o->inputs[fusion_main_input(fused, o)];
        if (!absorb(fused, x, comes_before(&ops[x], o))) return o;
        o = &ops[x];
    }
}

static const op *absorb_inputs(fused_plan *fused, const op *o) {
    const op *ops = fused->plan->ops;
    for (int i = 1; o->kind == OP_ADD && i >= 0; i--)
        if (absorb(fused, o->inputs[i], is_dense_product(&ops[o->inputs[i]])))
            return &ops[o->inputs[i]];
    if (o->kind == OP_ATTENTION) absorb_head_work(fused, o);
    return stage_of(o) == NOT_ROWWISE ? o : absorb_chain(fused, o);
}

/* ---- Cutting ---- */

static bool joins(const fused_plan *fused, const task *t, value_id earlier) {
    const value_facts *facts = &fused->values[earlier];
    if (!t->core) return facts->on_host;
    const op *o = &fused->plan->ops[earlier], *last = &fused->plan->ops[t->last];
    return o->kind == OP_LINEAR && last->kind == OP_LINEAR && o->inputs[0] == last->inputs[0] &&
           !facts->on_host && !facts->is_absorbed && t->last - earlier < CUDA_MAX_PARTS;
}

static void find_tasks(fused_plan *fused) {
    const plan *p = fused->plan;
    task *end = fused->tasks + p->op_count, *t = end;
    for (value_id value = p->op_count - 1; value >= 0; value--) {
        value_facts *facts = &fused->values[value];
        facts->is_absorbed |= is_norm_for_products(fused, value);
        if (facts->is_absorbed) continue;
        *--t = (task){value, value, facts->on_host ? NULL : absorb_inputs(fused, &p->ops[value]),
                      plan_is_selected(p, value)};
        while (value > 0 && joins(fused, t, value - 1)) t->first = --value;
    }
    fused->task_count = (int32_t)(end - t);
    memmove(fused->tasks, t, fused->task_count * sizeof *t);
}

/* An absorbed op is computed by the tasks that read it. */
static void assign_tasks(fused_plan *fused) {
    const plan *p = fused->plan;
    for (value_id value = 0; value < p->op_count; value++) fused->values[value].task = INT32_MAX;
    for (int32_t i = 0; i < fused->task_count; i++)
        for (value_id value = fused->tasks[i].first; value <= fused->tasks[i].last; value++)
            fused->values[value].task = i;
    for (value_id value = p->op_count - 1; value >= 0; value--)
        for (int32_t i = 0; i < p->ops[value].input_count; i++) {
            value_facts *input = &fused->values[p->ops[value].inputs[i]];
            if (fused->values[value].task < input->task) input->task = fused->values[value].task;
        }
}

static int32_t task_that_reads(const void *context, value_id reader, value_id value) {
    const fused_plan *fused = context;
    const value_facts *facts = &fused->values[reader];
    if (facts->on_host && fused->values[value].on_host) return -1;
    return facts->is_absorbed ? fused->last_tasks[reader] : facts->task;
}

static void list_operands(fused_plan *fused) {
    for (value_id value = fused->plan->op_count - 1; value >= 0; value--) {
        value_facts *facts = &fused->values[value];
        if (!facts->product_readers) continue;
        value_facts *source =
            &fused->values[facts->is_absorbed ? fused->plan->ops[value].inputs[0] : value];
        facts->next_operand = source->first_operand;
        source->first_operand = value;
    }
}

void fusion_cut(fused_plan *fused, const bool *on_host) {
    count_readers(fused, on_host);
    find_tasks(fused);
    assign_tasks(fused);
    for (value_id value = 0; value < fused->plan->op_count; value++) fused->last_tasks[value] = -1;
    plan_find_lifetimes(fused->plan, task_that_reads, fused, fused->last_tasks);
    list_operands(fused);
}

task_range fusion_tasks_of(const fused_plan *fused, pass_kind kind) {
    int32_t model_end = fused->values[fused->plan->logits].task + 1;
    return kind == PASS_MODEL ? (task_range){0, model_end}
                              : (task_range){model_end, fused->task_count};
}

void fusion_describe(const fused_plan *fused, value_id *kernel_of) {
    for (value_id value = 0; value < fused->plan->op_count; value++) {
        if (fused->values[value].on_host) continue;
        kernel_of[value] = 0;
        while (fused->values[kernel_of[value]].task != fused->values[value].task)
            kernel_of[value]++;
    }
}

lathe_status fusion_open(fused_plan *fused, const plan *p, lathe_error *error) {
    *fused = (fused_plan){.plan = p,
                          .values = calloc((size_t)p->op_count, sizeof *fused->values),
                          .last_tasks = calloc((size_t)p->op_count, sizeof *fused->last_tasks),
                          .tasks = calloc((size_t)p->op_count, sizeof *fused->tasks)};
    return fused->values && fused->last_tasks && fused->tasks ? LATHE_OK : FAIL_MEMORY(error);
}

void fusion_free(fused_plan *fused) {
    free(fused->values);
    free(fused->last_tasks);
    free(fused->tasks);
}
