/* The APR container, apart from what a model puts in it. */
#pragma once

#include "convert/target.h"

typedef struct apr_entry {
    const char *name;
    const output_tensor *tensor;
    uint64_t offset; /* is filled in */
} apr_entry;

/* `metadata` is JSON text. The tensors' bytes go in the order given. */
lathe_status apr_write_container(const char *metadata, apr_entry *entries, size_t count,
                                 output *out, lathe_error *error);
