#include "plan/weight.h"

#include <string.h>

#include "base/memory.h"

enum { MXFP4_CODE_BYTES = 16 };

static size_t row_stride(const weight *w) {
    if (w->row_stride) return w->row_stride;
    return w->exponents ? (size_t)w->columns / 2 : weight_row_bytes(w);
}

/* A GGUF block starts with its exponent, and byte i holds columns i and i + 16. */
static void gather_mxfp4(const uint8_t *codes, const uint8_t *exponents, int64_t blocks,
                         uint8_t *out) {
    for (int64_t block = 0; block < blocks; block++, codes += MXFP4_CODE_BYTES) {
        *out++ = exponents[block];
        for (int i = 0; i < MXFP4_CODE_BYTES / 2; i++) {
            uint8_t early = codes[i], late = codes[MXFP4_CODE_BYTES / 2 + i];
            *out++ = (uint8_t)((early & 0x0f) | late << 4);
            *out++ = (uint8_t)(early >> 4 | (late & 0xf0));
        }
    }
}

const uint8_t *weight_row(const weight *w, int64_t row, uint8_t *scratch) {
    size_t start = row * row_stride(w);
    if (w->exponents) {
        gather_mxfp4(w->data + start, w->exponents + start / MXFP4_CODE_BYTES,
                     w->columns / (2 * MXFP4_CODE_BYTES), scratch);
        return scratch;
    }
    if (!w->column_stride) return w->data + start;
    size_t bytes = block_row_bytes(w->type, 1);
    for (int64_t column = 0; column < w->columns; column++)
        memcpy(scratch + column * bytes, w->data + start + column * w->column_stride, bytes);
    return scratch;
}

void weight_release_rows(const weight *w, int64_t first, int64_t count) {
    if (w->column_stride) {
        /* Every row touches every page, so only the whole matrix is worth releasing. */
        if (count == w->rows)
            region_release_file_pages(w->data, (w->columns - 1) * w->column_stride);
        return;
    }
    size_t start = first * row_stride(w);
    size_t bytes =
        (count - 1) * row_stride(w) + (w->exponents ? (size_t)w->columns / 2 : weight_row_bytes(w));
    region_release_file_pages(w->data + start, bytes);
    if (w->exponents)
        region_release_file_pages(w->exponents + start / MXFP4_CODE_BYTES,
                                  bytes / MXFP4_CODE_BYTES);
}
