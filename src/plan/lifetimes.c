#include "plan/lifetimes.h"

void plan_find_lifetimes(const plan *p, read_time *when, const void *context, int32_t *last_reads) {
    plan_pass last = plan_pass_of(p, plan_has_head(p) ? PASS_DRAFT : PASS_MODEL);
    /* The caller is done with the model's outputs before the head runs. */
    last_reads[p->hidden] = last_reads[p->logits] = when(context, p->logits, p->logits);
    last_reads[last.hidden] = last_reads[last.logits] = READ_BY_CALLER;
    if (plan_has_head(p)) last_reads[p->features] = READ_BY_CALLER;
    for (value_id reader = p->op_count - 1; reader >= 0; reader--)
        for (int32_t i = 0; i < p->ops[reader].input_count; i++) {
            value_id value = p->ops[reader].inputs[i];
            int32_t time = when(context, reader, value);
            if (time > last_reads[value]) last_reads[value] = time;
        }
}
