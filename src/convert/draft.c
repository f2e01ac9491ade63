#include "convert/draft.h"

#include <stdlib.h>
#include <string.h>

draft_tensor *draft_find_tensor(const draft *d, const char *name) {
    for (size_t i = 0; i < draft_tensor_count(d); i++)
        if (strcmp(draft_tensor_at(d, i)->name, name) == 0) return draft_tensor_at(d, i);
    return NULL;
}

const draft_tensor *draft_tied_table(const draft *d) {
    return draft_find_tensor(d, "output.weight") ? NULL : draft_find_tensor(d, "token_embd.weight");
}

uint64_t draft_tensor_bytes(const draft_tensor *t) {
    uint64_t rows = (uint64_t)t->parts->rows * (uint64_t)t->part_count;
    uint64_t columns = (uint64_t)t->parts->columns;
    if (t->arrangement == ARRANGE_MXFP4_CODES) return rows * columns / 2;
    if (t->arrangement == ARRANGE_MXFP4_EXPONENTS) return rows * columns / MXFP4_BLOCK_VALUES;
    return rows * block_row_bytes(t->type, t->parts->columns);
}

void *draft_allocate(draft *d, size_t bytes) {
    void **slot = buffer_extend(&d->allocations, sizeof *slot);
    if (!slot) return NULL;
    *slot = calloc(1, bytes ? bytes : 1);
    return *slot;
}

void draft_free(draft *d) {
    for (size_t i = 0; i < d->allocations.length / sizeof(void *); i++)
        free(((void **)d->allocations.data)[i]);
    buffer_free(&d->allocations);
    buffer_free(&d->tensors);
    json_object_put(d->settings);
    json_object_put(d->files);
    *d = (draft){0};
}
