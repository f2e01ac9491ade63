#include "plan/weight.h"

static stored_matrix matrix_of(const weight *w) {
    return (stored_matrix){w->type, w->columns, w->data, &w->packing};
}

row_run weight_rows(const weight *w, int64_t first, int64_t count, uint8_t *scratch) {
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
    packing_release(matrix_of(w), first, count, count == w->rows);
}
