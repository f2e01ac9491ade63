#include "convert/output_model.h"

#include <stdlib.h>
#include <string.h>

output_tensor *output_model_find_tensor(const output_model *model, const char *name) {
    for (size_t i = 0; i < output_tensor_count(model); i++)
        if (strcmp(output_tensor_at(model, i)->name, name) == 0) return output_tensor_at(model, i);
    return NULL;
}

const output_tensor *output_model_tied_table(const output_model *model) {
    return output_model_find_tensor(model, "output.weight")
               ? NULL
               : output_model_find_tensor(model, "token_embd.weight");
}

uint64_t output_tensor_bytes(const output_tensor *t) {
    uint64_t rows = (uint64_t)output_tensor_rows(t);
    uint64_t columns = (uint64_t)t->parts->columns;
    if (t->arrangement == ARRANGE_MXFP4_CODES) return rows * columns / 2;
    if (t->arrangement == ARRANGE_MXFP4_EXPONENTS) return rows * columns / MXFP4_BLOCK_VALUES;
    return rows * block_row_bytes(t->type, t->parts->columns);
}

void *output_model_allocate(output_model *model, size_t bytes) {
    void **slot = buffer_extend(&model->allocations, sizeof *slot);
    if (!slot) return NULL;
    *slot = calloc(1, bytes ? bytes : 1);
    return *slot;
}

void output_model_free(output_model *model) {
    for (size_t i = 0; i < model->allocations.length / sizeof(void *); i++)
        free(((void **)model->allocations.data)[i]);
    buffer_free(&model->allocations);
    buffer_free(&model->tensors);
    json_object_put(model->settings);
    json_object_put(model->files);
    *model = (output_model){0};
}
