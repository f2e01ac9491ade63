/* A model as the output will hold it: its settings, and where each tensor's bytes come from. */
#pragma once

#include "base/buffer.h"
#include "formats/model_file.h"
#include "plan/weight.h"

/* How rows lie in the file. All but the first are for gpt-oss's experts in safetensors. */
typedef enum arrangement {
    ARRANGE_ROWS,
    ARRANGE_COLUMNS,         /* floats, with each matrix of the stack transposed */
    ARRANGE_MXFP4_CODES,     /* bytes: each block's codes, neighbours sharing a byte */
    ARRANGE_MXFP4_EXPONENTS, /* bytes: each block's exponent */
} arrangement;

enum { MXFP4_BLOCK_VALUES = 32 };

typedef struct output_tensor {
    char name[160];
    int rank;
    int64_t shape[TENSOR_MAX_RANK]; /* outermost first */
    block_type type;                /* as it will be stored */
    arrangement arrangement;
    bool is_vector;   /* gains, biases and the like, which stay in floats */
    bool holds_int64; /* each in the place of two floats, whose bits are copied */
    bool moves_codes; /* `type` is not its source's, but takes the same codes and scales */

    /* Its rows are those of these matrices, which are alike in shape, one after another. The last
     * may be shorter. */
    const weight *parts; /* [part_count] */
    int32_t part_count;
    bool pairs_alternate;        /* parts 0 and 1 give a row in turn, then parts 2 and 3... */
    const int32_t *row_order;    /* [rows of a part] the row that goes to each place; or NULL */
    const int32_t *column_order; /* [columns] likewise */
} output_tensor;

/* Starts as {0}. */
typedef struct output_model {
    /* Every GGUF key by its full name, the tokenizer's arrays among them; or else config.json. A
     * GGUF float is always a JSON double. */
    json_object *settings;
    json_object *files; /* a folder's other files: by name, each one's text or JSON */
    buffer tensors;     /* output_tensor[], layer by layer */
    buffer allocations; /* void *[] */
    bool is_portable;   /* as in lathe_convert_options */
} output_model;

static inline size_t output_tensor_count(const output_model *model) {
    return model->tensors.length / sizeof(output_tensor);
}

static inline output_tensor *output_tensor_at(const output_model *model, size_t index) {
    return (output_tensor *)model->tensors.data + index;
}

static inline int64_t output_tensor_rows(const output_tensor *t) {
    return t->parts->rows * (t->part_count - 1) + t->parts[t->part_count - 1].rows;
}

output_tensor *output_model_find_tensor(const output_model *model, const char *name); /* or NULL */
/* Under GGUF's names, the table if it is the head too; or else NULL. */
const output_tensor *output_model_tied_table(const output_model *model);
/* In the file. A row that ends inside a block is filled up with zeros. */
uint64_t output_tensor_bytes(const output_tensor *t);

/* Zeroed memory that lasts as long as the output model, or NULL. */
void *output_model_allocate(output_model *model, size_t bytes);
void output_model_free(output_model *model);
