#include "plan/backend.h"

#include <stdio.h>

#include "base/error.h"

lathe_status backend_check_op(const backend *b, const op *o, lathe_error *error) {
    lathe_error reason = {.message = "it has no kernel for that"};
    if (b->supports(o, &reason)) return LATHE_OK;
    char place[32] = "";
    if (o->layer >= 0) snprintf(place, sizeof place, " in layer %d", o->layer);
    return FAIL(error, LATHE_ERROR_UNSUPPORTED, "the %s back end cannot run the %s op%s: %s",
                b->name, op_kind_name(o->kind), place, reason.message);
}

lathe_status backend_check_ops(const backend *b, const plan *p, const bool *own_ops,
                               lathe_error *error) {
    for (value_id value = 0; value < p->op_count; value++)
        if (!own_ops || own_ops[value]) TRY(backend_check_op(b, &p->ops[value], error));
    return LATHE_OK;
}
