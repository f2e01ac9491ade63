/* A weight matrix, repacked into the panels of layout.h. */
#pragma once

#include "backends/cpu/workspace.h"
#include "base/common.h"

/* The form in which a matrix takes its activations. */
typedef enum input_form { INPUT_FLOATS, INPUT_CHUNKS, INPUT_STRIPS, INPUT_FORM_COUNT } input_form;

typedef struct packed_matrix {
    const weight *source;
    const cpu_kernels *kernels;
    input_form form;
    scaling scaling;      /* if quantised */
    int code_bits;        /* 0 for floats */
    element_type element; /* if floats */
    int64_t panels;
    size_t strip_bytes; /* of a whole strip; a panel's last may be shorter */
    size_t panel_bytes;
    uint8_t *data; /* [panels][panel_bytes]; NULL if it stays in its file */
} packed_matrix;

/* Fills in everything but `data`. Fails if no kernel takes the weight's type. */
lathe_status matrix_describe(const weight *source, const cpu_kernels *kernels, packed_matrix *out,
                             lathe_error *error);

static inline int matrix_rows_in_panel(const packed_matrix *m, int64_t panel) {
    return (int)min64(m->kernels->panel_rows, m->source->rows - panel * m->kernels->panel_rows);
}

/* What a thread needs in order to repack one panel. */
static inline size_t matrix_scratch_bytes(const packed_matrix *m) { return 2 * m->panel_bytes; }

/* Writes each one's `data`, and lets go of its source's pages. */
void matrix_repack(const workspace *w, const packed_matrix *matrices, int count);

/* A panel of `data` or, for a matrix that stays in its file, one repacked now into `scratch`. */
const uint8_t *matrix_panel(const packed_matrix *m, int64_t panel, uint8_t *scratch);
