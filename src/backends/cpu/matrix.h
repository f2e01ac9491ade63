/* A weight matrix, repacked into the panels of layout.h. */
#pragma once

#include "backends/cpu/workspace.h"
#include "base/common.h"

typedef struct packed_matrix {
    const weight *source;
    const cpu_kernels *kernels;
    input_form form;
    const block_info *type;
    quantised_kernel *multiply; /* unless it takes floats */
    element_type element;       /* if it does */
    int64_t columns; /* the source's, padded to whole strips if its kernel takes only those */
    int64_t panels;
    size_t strip_bytes; /* of a whole strip; a panel's last may be shorter */
    size_t panel_bytes;
    reading reading;
    uint8_t *data; /* [panels][panel_bytes]; NULL if it stays in its file */
} packed_matrix;

/* Fills in everything but `data`. Fails if no kernel takes the weight. */
lathe_status matrix_describe(const weight *source, const cpu_kernels *kernels, packed_matrix *out,
                             lathe_error *error);

static inline int matrix_rows_in_panel(const packed_matrix *m, int64_t panel) {
    return (int)min64(m->kernels->panel_rows, m->source->rows - panel * m->kernels->panel_rows);
}

/* What a thread needs in order to repack one panel. */
static inline size_t matrix_scratch_bytes(const packed_matrix *m) {
    return m->panel_bytes + m->kernels->panel_rows * weight_row_bytes(m->source);
}

/* Writes each one's `data`, and lets go of its source's pages. */
void matrix_repack(const workspace *w, const packed_matrix *matrices, int count);

/* A panel of `data` or, for a matrix that stays in its file, one repacked now into `scratch`. */
const uint8_t *matrix_panel(const packed_matrix *m, int64_t panel, uint8_t *scratch);
