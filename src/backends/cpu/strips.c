#include "backends/cpu/strips.h"

#include <string.h>

#include "base/common.h"

static bool includes(form_set forms, input_form form) { return forms >> form & 1; }

size_t strips_bytes(int64_t tokens, int64_t columns, form_set forms) {
    size_t bytes =
        includes(forms, INPUT_FLOATS) * sizeof(float_strip) +
        (includes(forms, INPUT_CHUNKS) + includes(forms, INPUT_STRIPS)) * sizeof(quantised_strip);
    return bytes * tokens * divide_up(columns, STRIP_COLUMNS);
}

input_strips strips_lay_out(void *memory, int tokens, int64_t columns, form_set forms) {
    input_strips x = {.tokens = tokens, .columns = columns};
    int64_t count = tokens * divide_up(columns, STRIP_COLUMNS);
    quantised_strip *next = memory;
    if (includes(forms, INPUT_CHUNKS)) x.by_chunk = next, next += count;
    if (includes(forms, INPUT_STRIPS)) x.by_strip = next, next += count;
    if (includes(forms, INPUT_FLOATS)) x.floats = (float_strip *)next;
    return x;
}

void strips_write(const input_strips *to, int token, const float *x, const cpu_kernels *kernels) {
    for (int64_t first = 0, at = token; first < to->columns; first += STRIP_COLUMNS) {
        int columns = (int)min64(STRIP_COLUMNS, to->columns - first);
        if (to->floats) memcpy(to->floats[at].values, x + first, columns * sizeof *x);
        if (to->by_chunk)
            kernels->quantise_chunks(x + first, columns / CHUNK_COLUMNS, &to->by_chunk[at]);
        if (to->by_strip) kernels->quantise_strip(x + first, &to->by_strip[at]);
        at += to->tokens;
    }
}

void strips_copy(const input_strips *to, int token, const input_strips *from, int from_token) {
    for (int64_t strip = 0; strip * STRIP_COLUMNS < to->columns; strip++) {
        int64_t at = strip * to->tokens + token, source = strip * from->tokens + from_token;
        if (to->floats) to->floats[at] = from->floats[source];
        if (to->by_chunk) to->by_chunk[at] = from->by_chunk[source];
        if (to->by_strip) to->by_strip[at] = from->by_strip[source];
    }
}

void strips_multiply(const input_strips *x, const packed_matrix *m, int64_t panel,
                     const float *bias, uint8_t *scratch, float *sums) {
    const cpu_kernels *kernels = m->kernels;
    int panel_rows = kernels->panel_rows;
    const uint8_t *strip = matrix_panel(m, panel, scratch);
    memset(sums, 0, sizeof *sums * x->tokens * panel_rows);
    for (int64_t first = 0, at = 0; first < x->columns; first += STRIP_COLUMNS) {
        int columns = (int)min64(STRIP_COLUMNS, x->columns - first);
        if (m->form == INPUT_FLOATS) {
            kernels->multiply_floats[m->element](&(float_product){
                .weights = strip,
                .column_stride = panel_rows * element_bytes(m->element),
                .columns = columns,
                .upcoming = strip + prefetch_distance(x->tokens),
                .x = x->floats[at].values,
                .tokens = x->tokens,
                .sums = sums,
                .sums_stride = (size_t)panel_rows,
            });
        } else {
            const quantised_strip *codes = m->form == INPUT_CHUNKS ? x->by_chunk : x->by_strip;
            kernels->multiply_quantised[m->scaling][m->code_bits](strip, columns / CHUNK_COLUMNS,
                                                                  codes + at, x->tokens, sums);
        }
        strip += m->strip_bytes;
        at += x->tokens;
    }
    for (int64_t t = 0; bias && t < x->tokens; t++)
        kernels->blend(sums + t * panel_rows, 1, bias + panel * panel_rows, 1,
                       matrix_rows_in_panel(m, panel));
}
