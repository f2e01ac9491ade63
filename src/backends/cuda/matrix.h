/* How a weight lies in the GPU's memory. repack.c writes this layout, and cell.cuh reads it.
 *
 * A cell is a strip of 16 rows by a slice of 128 columns, padded with zeros. Lane 4 g + t owns
 * columns 32 t to 32 t + 31 of rows g and g + 8, which are its sides 0 and 1. A cell holds:
 *
 * codes   Word i of side h is the lane's word 2 i + h. The lanes' words alternate in fours, and the
 *         last two in twos. A word's low half has even columns, and its high half the odd ones.
 * scales  As cuda_scales says.
 *
 * A type with a codebook has records in place of the codes: see cuda_record.
 *
 * Types with a scale for 256 columns keep it between the two cells that share it, as [g][side]. A
 * cell's window is itself and those bytes: one copy, which is all that a warp needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define CUDA_SHARED_CODE __host__ __device__ constexpr
#elif defined __cplusplus
#define CUDA_SHARED_CODE constexpr
#else
#define CUDA_SHARED_CODE static inline
#endif

enum {
    CUDA_STRIP = 16,
    CUDA_SIDE = 8, /* rows, which share a unit */
    CUDA_SLICE = 128,
    CUDA_CHUNK = 32, /* the columns of a row that one lane owns */
    /* Exponents. Minimums are stored this much larger, clear of f16's subnormal numbers. */
    CUDA_MIN_LIFT = 16,
    /* Bounds on quantised weights, in units, and on operands. So a slice's sum fits in f16. */
    CUDA_WEIGHT_LIMIT = -4,
    CUDA_OPERAND_LIMIT = 12,
};

/* Masked out of its word, a code is an f16: for an integer, the subnormal code * 2^-24. So one
 * multiply-add gives two weights. Half a word holds as many whole codes as fit, from its low end.
 * The bits that the words have left, in a row, make the last codes. */
typedef enum cuda_codes {
    CODES_2,
    CODES_3,
    CODES_4,
    CODES_5,
    CODES_6,
    CODES_8,
    CODES_TABLE, /* indexes; half a word has columns 0, 2, 1 and 3 of four */
    CODES_E2M1,  /* these two lie where cuda_sign_at and cuda_magnitude_at say */
    CODES_E4M3,
    CODES_F16,
    CODES_BOOK, /* records, which have kernels of their own */
} cuda_codes;

CUDA_SHARED_CODE int cuda_code_bits(cuda_codes codes) {
    if (codes <= CODES_6) return 2 + codes - CODES_2;
    return codes == CODES_F16 ? 16 : codes == CODES_8 || codes == CODES_E4M3 ? 8 : 4;
}

/* Of the code in that place of half a word. */
CUDA_SHARED_CODE int cuda_sign_at(cuda_codes codes, int place) {
    return codes == CODES_E4M3 ? 15 - place : place == 0 ? 15 : place == 1 ? 12 : 16 - place;
}
CUDA_SHARED_CODE int cuda_magnitude_at(cuda_codes codes, int place) {
    return codes == CODES_E4M3 ? 7 - 7 * place : 9 - 3 * place;
}

/* What follows a cell's codes. Scales are stored in units, and make up for the codes' exponent. */
typedef enum cuda_scales {
    SCALES_NONE,
    /* [lane >> group_shift][side]; then, in the same order, any minimums or zero points. */
    SCALES_F16,
    SCALES_F32,
    SCALES_EXPONENT, /* [lane][side], the upper byte of an f16 */
    /* The rest are bytes that multiply a block's scale: [lane][first or second][side]. */
    SCALES_GROUP_AND_MIN, /* beside a block's f16 scale and f16 minimum */
    SCALES_NIBBLES,       /* the same; for each half of a chunk, a scale below a minimum */
    SCALES_TWO_GROUPS,    /* plus 128, beside a block's f16 */
    SCALES_ONE_GROUP,     /* the same, with no second */
    SCALES_TWO_E4M3,      /* beside a block's f32 */
} cuda_scales;

/* A chunk's record is a stream of bits, with these fields from its low end. A weight is
 *
 *     its sign * (a byte of its entry + 2 * its shift - zero) * (2 * its group's scale + 1)
 *
 * times the block's f16. A cell has its records' whole words as [word][lane][side]; then, where
 * there are such, their next two bytes and their last byte, each as [lane][side]. */
typedef struct cuda_record {
    int signs;   /* 32; or 28, if the eighth of each eight makes their number even; or 0 */
    int shifts;  /* bits, each for an equal share of the chunk */
    int indexes; /* of entries in the codebook. With none, every byte is 1 */
    int index_bits;
    int scales, scale_bits;
} cuda_record;

typedef enum cuda_form {
    FORM_IQ1_S,
    FORM_IQ1_M,
    FORM_IQ2_XXS,
    FORM_IQ2_XS,
    FORM_IQ2_S,
    FORM_IQ3_XXS,
    FORM_IQ3_S,
    FORM_TERNARY, /* an entry for each four digits */
    FORM_SIGNS,   /* its block is one slice */
} cuda_form;

CUDA_SHARED_CODE cuda_record cuda_record_of(cuda_form form) {
    const cuda_record records[] = {{0, 1, 4, 11, 1, 3}, {0, 4, 4, 11, 2, 3},  {28, 0, 4, 8, 1, 4},
                                   {28, 0, 4, 9, 2, 4}, {32, 0, 4, 10, 2, 4}, {28, 0, 8, 8, 1, 4},
                                   {32, 0, 8, 9, 1, 4}, {0, 0, 8, 7, 0, 0},   {32, 0, 0, 0, 0, 0}};
    return records[form];
}

CUDA_SHARED_CODE int cuda_record_bytes(cuda_record r) {
    return (r.signs + r.shifts + r.indexes * r.index_bits + r.scales * r.scale_bits + 7) / 8;
}

/* So one shift takes four neighbours' signs to the tops of a word's bytes. */
CUDA_SHARED_CODE int cuda_record_sign_at(int column) {
    return column % 4 * 8 + column / 4 % 2 * 4 + column / 8;
}

typedef struct cuda_codebook {
    const uint8_t *entries; /* [2^index_bits][CUDA_CHUNK / indexes] */
    int32_t bytes;
    cuda_form form;
} cuda_codebook;

typedef struct cuda_matrix {
    const uint8_t *strips; /* [experts][strip_count][strip_bytes] */
    /* [experts][strip_count][side], the exponent bits of a float: its weights are in that unit. */
    const uint8_t *units;
    cuda_codes codes;
    cuda_scales scales;
    int32_t rows, strip_count, slices, strip_bytes;
    int32_t cell_bytes, block_bytes;              /* the second lie between two cells */
    int32_t group_shift, mins_at, zero_points_at; /* bytes after the scales' start; 0 for none */
    uint32_t offset_factors; /* two f16: 1, and what makes an offset of a minimum or a scale */
    union {
        uint32_t table[4]; /* sixteen codes */
        cuda_codebook book;
    };
    /* Side 0 is of a gate matrix and side 1 of its up matrix, each of `rows` rows. */
    bool is_gated;
} cuda_matrix;

CUDA_SHARED_CODE int cuda_window_bytes(const cuda_matrix *m) {
    return m->cell_bytes + m->block_bytes;
}

/* Within a strip. */
CUDA_SHARED_CODE int cuda_window_at(const cuda_matrix *m, int slice) {
    return slice * m->cell_bytes + (slice >> 1) * m->block_bytes;
}

/* The output that a row of a strip makes; it may be past the end. Gated strips take theirs in the
 * order of an operand's lines, so that a warp's writes are contiguous. */
CUDA_SHARED_CODE int cuda_output_of(const cuda_matrix *m, int strip, int side, int g) {
    if (!m->is_gated) return strip * CUDA_STRIP + side * CUDA_SIDE + g;
    if (strip >> 4 >= m->rows >> 7) return strip * CUDA_SIDE + g;
    return (strip >> 4) * CUDA_SLICE + (g >> 1) * CUDA_CHUNK + (strip & 15) * 2 + (g & 1);
}
