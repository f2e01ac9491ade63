/* Making a tensor's bytes from its source's rows, a few megabytes at a time, on all cores. */
#pragma once

#include "convert/output_model.h"

typedef struct recoder recoder;

/* `threads` is 0 for every core. */
lathe_status recoder_create(int threads, recoder **out, lathe_error *error);
void recoder_free(recoder *r);

typedef struct recoded_rows {
    const void *bytes; /* valid until the next run */
    size_t length;
    int64_t rows;
} recoded_rows;

/* Makes some rows from `first` on, which is 0 or where the last run ended, and lets the system drop
 * the pages that they were read from. */
lathe_status recoder_run(recoder *r, const output_tensor *t, int64_t first, recoded_rows *made,
                         lathe_error *error);
