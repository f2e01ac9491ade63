/* How the rows of a tensor lie in one format, given how they lie in the file that was read. */
#pragma once

#include "models/family.h"
#include "models/notes.h"

/* A model that was read with notes, and the format in question. */
typedef struct respelling {
    const plan *plan;
    const model_traits *traits;
    const model_notes *notes;
    bool is_gguf;
} respelling;

const op *layer_op(const plan *p, int32_t layer, op_kind kind); /* the first; or NULL */
/* Whether its GGUF name has this part, such as "attn_q". */
bool noted_is_part(const noted_tensor *noted, const char *part);

/* Whether it is a matrix's columns that may move, and not its rows. */
static inline bool row_order_is_of_columns(const noted_tensor *noted) {
    return noted_is_part(noted, "ssm_out");
}

/* Sets the file's row that goes to each of `count` places. False, setting none, if none moves. */
bool row_order_fill(const respelling *to, const noted_tensor *noted, int64_t count, int32_t *order);
