/* Cutting a plan into tasks: ops that the kernels compute together, and runs of ops for the host.
 */
#pragma once

#include "lathe.h"
#include "plan/plan.h"

/* A task forms the values from `first` to `last`. On the way it computes the absorbed ops that they
 * read, and those that these read. */
typedef struct task {
    value_id first, last;
    const op *core;   /* the op that decides the kernels; NULL for a run on the host */
    bool is_selected; /* it has a row for each output of the step, not for each token */
} task;

typedef struct value_facts {
    bool on_host;
    bool is_absorbed;           /* never formed */
    int32_t task;               /* that computes it; the first, if several do */
    value_id first_host_reader; /* or -1 */
    int32_t buffer;             /* of working memory, if the GPU holds it */
    int32_t readers, product_readers, linear_readers;
    /* A value that products read is an operand: of itself or, if it is absorbed, of what it
     * normalises. A formed value lists its operands. -1 ends the list. */
    value_id first_operand, next_operand;
} value_facts;

typedef struct fused_plan {
    const plan *plan;
    value_facts *values; /* [op_count] */
    /* [op_count]: the last task that reads each value from the GPU's memory; -1 if none does. */
    int32_t *last_tasks;
    task *tasks; /* [task_count], in the order in which they run */
    int32_t task_count;
} fused_plan;

/* `fused` is freed even after a failure. */
lathe_status fusion_open(fused_plan *fused, const plan *p, lathe_error *error);
void fusion_free(fused_plan *fused);
/* May be called again for another placement. */
void fusion_cut(fused_plan *fused, const bool *on_host /* [op_count] */);
typedef struct task_range {
    int32_t first, end;
} task_range;

task_range fusion_tasks_of(const fused_plan *fused, pass_kind kind);
/* Leaves the entries of the host's ops alone. */
void fusion_describe(const fused_plan *fused, value_id *kernel_of);

/* The input through which a row-wise op's columns pass; the other is a gate or an addend. */
int fusion_main_input(const fused_plan *fused, const op *o);
