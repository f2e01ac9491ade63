/* Where `lathe embed` and `lathe rerank` write: standard output, or a file that appears whole or
 * not at all. A name that ends with .npy gets NumPy's format. */
#pragma once

#include "cli/cli.h"

/* Starts as {0}. */
typedef struct results {
    const char *path; /* NULL for standard output */
    buffer partial_path;
    FILE *file;
    bool is_npy;
    size_t rows;
    int columns; /* 0 for an array with one axis */
} results;

lathe_status results_open(results *out, const char *path, lathe_error *error);
lathe_status results_add_row(results *out, const void *bytes, size_t length, lathe_error *error);
/* Keeps the file if `status` is LATHE_OK. Returns that status, or its own failure. */
lathe_status results_close(results *out, lathe_status status, lathe_error *error);
