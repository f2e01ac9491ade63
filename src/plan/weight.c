#include "plan/weight.h"

#include <assert.h>
#include <string.h>

#include "quant/encode.h"

static stored_matrix matrix_of(const weight *w) {
    return (stored_matrix){w->type, w->columns, w->data, &w->packing};
}

weight weight_transpose(const weight *w) {
    if (w->transposes && w->rows == w->transposes->columns) return *w->transposes;
    assert(!w->transposes && !w->packing.column_order && w->columns <= MAX_TRANSPOSED_COLUMNS);
    return (weight){.name = w->name,
                    .type = block_info_of(w->type)->code_bits ? TYPE_F16 : w->type,
                    .rows = w->columns,
                    .columns = w->rows,
                    .data = w->data,
                    .transposes = w};
}

/* Of each of the source's rows, only the blocks that hold the wanted columns are decoded. */
static row_run gather_columns(const weight *w, int64_t first, int64_t count, uint8_t *out) {
    const weight *source = w->transposes;
    int64_t step = 1 + w->packing.skipped_rows, start = w->packing.first_row + first * step;
    int64_t before = start % block_info_of(source->type)->block_values;
    int64_t length = (count - 1) * step + 1;
    size_t skipped = block_row_bytes(source->type, start - before);
    size_t bytes = block_row_bytes(w->type, 1), stride = weight_row_bytes(w);
    float values[MAX_TRANSPOSED_COLUMNS];
    uint8_t stored[sizeof values];
    for (int64_t column = 0; column < w->columns; column++) {
        const uint8_t *row = packing_rows(matrix_of(source), column, 1, stored).data;
        block_decode(source->type, row + skipped, values, before + length);
        block_encode(w->type, values + before, NULL, stored, length);
        for (int64_t i = 0; i < count; i++)
            memcpy(out + i * stride + column * bytes, stored + i * step * bytes, bytes);
    }
    return (row_run){out, stride};
}

row_run weight_rows(const weight *w, int64_t first, int64_t count, uint8_t *scratch) {
    if (w->transposes) return gather_columns(w, first, count, scratch);
    return packing_rows(matrix_of(w), first, count, scratch);
}

weight weight_pick_rows(weight w, int64_t first, int64_t count, int64_t step) {
    int64_t old_step = 1 + w.packing.skipped_rows;
    w.packing.first_row += first * old_step;
    w.packing.skipped_rows = step * old_step - 1;
    w.rows = count;
    return w;
}

bool weight_is_centred(const weight *w) { return packing_is_centred(matrix_of(w), w->rows); }

void weight_release_rows(const weight *w, int64_t first, int64_t count) {
    if (!w->transposes)
        packing_release(matrix_of(w), first, count, count == w->rows);
    else if (count == w->rows)
        packing_release(matrix_of(w->transposes), 0, w->transposes->rows, true);
}
