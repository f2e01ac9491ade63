/* A weight matrix, repacked into the panels of layout.h. */
#pragma once

#include "backends/cpu/kernels.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

/* The form in which a matrix takes its activations. */
typedef enum input_form { INPUT_FLOATS, INPUT_CHUNKS, INPUT_STRIPS, INPUT_FORM_COUNT } input_form;

typedef struct packed_matrix {
    const weight *source;
    input_form form;
    scaling scaling;      /* if quantised */
    int code_bits;        /* 0 for floats */
    element_type element; /* if floats */
    int panel_rows;
    int64_t panels;
    size_t strip_bytes; /* of a whole strip; a panel's last may be shorter */
    size_t panel_bytes;
    uint8_t *data; /* [panels][panel_bytes] */
} packed_matrix;

/* Fills in everything but `data`. Fails if no kernel takes the weight's type. */
lathe_status matrix_describe(const weight *source, const cpu_kernels *kernels, packed_matrix *out,
                             lathe_error *error);

/* Writes `data`, which starts as zeros, and lets go of the source's pages. */
void matrix_repack(const packed_matrix *matrix, thread_pool *pool);
