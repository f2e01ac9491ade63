/* Both halves of attention, for keys and values that are rows at scattered addresses. */
#pragma once

#include "backends/cpu/kernels/floats.h"

enum {
    /* Sixteen sums, or eight where there are only sixteen registers. */
    GATHERED_HEAD_TILE = LANES == 8 ? 2 : 4,
    GATHERED_VECTORS = 4,
    GATHERED_ROWS_AHEAD = 8,
};

#if LANES == 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif LANES == 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

/* The sums of neighbouring lanes: a's, and then b's. */
INLINE floats add_neighbours(floats a, floats b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, EVEN_LANES) + __builtin_shufflevector(a, b, ODD_LANES);
#else
    return __builtin_shuffle(a, b, (ints){EVEN_LANES}) + __builtin_shuffle(a, b, (ints){ODD_LANES});
#endif
}

INLINE void score_gathered_tile(element_type type, const gathered_product *p, int row, int head) {
    enum { SUMS = GATHERED_HEAD_TILE * GATHERED_ROWS };
    floats sums[SUMS] = {0};
    const float *queries = p->vectors + (size_t)head * p->columns;
    for (int column = 0; column < p->columns; column += LANES) {
        floats keys[GATHERED_ROWS];
        UNROLLED (int i = 0; i < GATHERED_ROWS; i++)
            keys[i] = load_elements(type, p->rows[row + i] + column * element_bytes(type));
        UNROLLED (int h = 0; h < GATHERED_HEAD_TILE; h++) {
            floats query = load_floats(queries + (size_t)h * p->columns + column);
            UNROLLED (int i = 0; i < GATHERED_ROWS; i++)
                sums[h * GATHERED_ROWS + i] =
                    multiply_add(keys[i], query, sums[h * GATHERED_ROWS + i]);
        }
    }
    /* Halving the vectors each time leaves every total in a lane of its own, in order. */
    UNROLLED (int round = 1; round <= __builtin_ctz(LANES); round++)
        UNROLLED (int i = 0; i < SUMS / 2; i++)
            if (i < SUMS >> round) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
    float totals[SUMS];
    UNROLLED (int i = 0; i < SUMS / LANES; i++) store_floats(totals + i * LANES, sums[i]);
    UNROLLED (int h = 0; h < GATHERED_HEAD_TILE; h++)
        memcpy(p->scores[head + h].values + row, totals + h * GATHERED_ROWS,
               GATHERED_ROWS * sizeof *totals);
}

INLINE void score_gathered_rows(element_type type, const gathered_product *given) {
    const gathered_product p = *given; /* a copy, which the stores cannot alias */
    size_t row_bytes = p.columns * element_bytes(type);
    for (int row = 0; row < p.count; row += GATHERED_ROWS) {
        for (int i = row; i < row + GATHERED_ROWS; i++) {
            const uint8_t *later = p.rows[min64(i + GATHERED_ROWS_AHEAD, p.count - 1)];
            for (size_t at = 0; at < row_bytes; at += CACHE_LINE) {
                prefetch_near(later, at);
                if (p.values_offset) prefetch(p.rows[i], p.values_offset + at);
            }
        }
        for (int head = 0; head < p.heads; head += GATHERED_HEAD_TILE)
            score_gathered_tile(type, &p, row, head);
    }
}

INLINE void weigh_gathered_tile(element_type type, const gathered_product *p, int column,
                                int head) {
    floats sums[GATHERED_HEAD_TILE][GATHERED_VECTORS] = {0};
    size_t offset = p->values_offset + column * element_bytes(type);
    for (int row = 0; row < p->count; row++) {
        floats values[GATHERED_VECTORS];
        UNROLLED (int v = 0; v < GATHERED_VECTORS; v++)
            values[v] =
                load_elements(type, p->rows[row] + offset + v * LANES * element_bytes(type));
        UNROLLED (int h = 0; h < GATHERED_HEAD_TILE; h++) {
            floats share = splat(p->scores[head + h].values[row]);
            UNROLLED (int v = 0; v < GATHERED_VECTORS; v++)
                sums[h][v] = multiply_add(values[v], share, sums[h][v]);
        }
    }
    UNROLLED (int h = 0; h < GATHERED_HEAD_TILE; h++)
        UNROLLED (int v = 0; v < GATHERED_VECTORS; v++)
            store_floats(p->vectors + (size_t)(head + h) * p->columns + column + v * LANES,
                         sums[h][v]);
}

INLINE void weigh_gathered_rows(element_type type, const gathered_product *given) {
    const gathered_product p = *given;
    for (int column = 0; column < p.columns; column += GATHERED_VECTORS * LANES)
        for (int head = 0; head < p.heads; head += GATHERED_HEAD_TILE)
            weigh_gathered_tile(type, &p, column, head);
}

static void score_gathered(const gathered_product *p) {
    if (p->element == ELEMENT_F16)
        score_gathered_rows(ELEMENT_F16, p);
    else
        score_gathered_rows(ELEMENT_INT8, p);
}

static void weigh_gathered(const gathered_product *p) {
    if (p->element == ELEMENT_F16)
        weigh_gathered_rows(ELEMENT_F16, p);
    else
        weigh_gathered_rows(ELEMENT_INT8, p);
}
