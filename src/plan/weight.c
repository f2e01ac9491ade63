#include "plan/weight.h"

static spelled_matrix matrix_of(const weight *w) {
    return (spelled_matrix){w->type, w->columns, w->data, &w->spelling};
}

row_run weight_rows(const weight *w, int64_t first, int64_t count, uint8_t *scratch) {
    return spelled_rows(matrix_of(w), first, count, scratch);
}

weight weight_pick_rows(weight w, int64_t first, int64_t count, int64_t step) {
    int64_t old_step = 1 + w.spelling.skipped_rows;
    w.spelling.first_row += first * old_step;
    w.spelling.skipped_rows = step * old_step - 1;
    w.rows = count;
    return w;
}

bool weight_is_centred(const weight *w) { return spelled_is_centred(matrix_of(w), w->rows); }

void weight_release_rows(const weight *w, int64_t first, int64_t count) {
    spelled_release(matrix_of(w), first, count, count == w->rows);
}
