/* How long each value is needed. plan.last_reads has the answer for ops that run one by one. */
#pragma once

#include "plan/plan.h"

/* When `reader` reads `value`, by any clock that does not run backwards; -1 if that read does not
 * count. The reader's own lifetime is already known. */
typedef int32_t read_time(const void *context, value_id reader, value_id value);

/* Raises each entry of last_reads[op_count] to the time of that value's last read, or to
 * READ_BY_CALLER. */
void plan_find_lifetimes(const plan *p, read_time *when, const void *context, int32_t *last_reads);
