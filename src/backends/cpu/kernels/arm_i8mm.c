/* The kernels for ARM64 with the int8 matrix extension, whose instruction multiplies two tokens by
 * two rows over eight columns. Large batches use it; small ones would spend the gain rearranging.
 */
#ifdef __ARM_FEATURE_MATMUL_INT8
#include "backends/cpu/kernels/arm_128.h"

#define MULTIPLIES_MATRICES

/* Turns each two steps of four rows into eight columns of rows 0 and 1, then of rows 2 and 3. */
INLINE void arrange_as_matrices(words steps[CHUNK_STEPS][2], int code_bits) {
    UNROLLED (int step = 0; step < CHUNK_STEPS; step += 2)
        UNROLLED (int h = 0; h < 2; h++) {
            uint32x4_t left = (uint32x4_t)signed_codes(steps[step][h], code_bits);
            uint32x4_t right = (uint32x4_t)signed_codes(steps[step + 1][h], code_bits);
            steps[step][h] = vzip1q_u32(left, right);
            steps[step + 1][h] = vzip2q_u32(left, right);
        }
}

/* Exchanges the second half of one vector with the first half of the other. */
INLINE void transpose(ints *first, ints *second) {
    int64x2_t a = (int64x2_t)*first, b = (int64x2_t)*second;
    *first = (ints)vzip1q_s64(a, b);
    *second = (ints)vzip2q_s64(a, b);
}

/* As dot_run, on an arranged chunk, for an even number of tokens and four or eight steps. */
INLINE void matrix_run(const uint8_t *chunk, const quantised_strip *x, int first_column,
                       int first_step, int count, int tokens, ints partial[][2]) {
    const words(*steps)[2] = (const void *)chunk;
    UNROLLED (int t = 0; t < tokens; t += 2) {
        UNROLLED (int h = 0; h < 2; h++) transpose(&partial[t][h], &partial[t + 1][h]);
        UNROLLED (int step = first_step; step < first_step + count; step += 4) {
            ints eights[2] = {(ints)load_words(x[t].codes + first_column + 4 * step),
                              (ints)load_words(x[t + 1].codes + first_column + 4 * step)};
            transpose(&eights[0], &eights[1]);
            UNROLLED (int i = 0; i < 4; i++)
                UNROLLED (int h = 0; h < 2; h++) {
                    ints *sums = &partial[t + i % 2][h];
                    *sums =
                        vmmlaq_s32(*sums, (int8x16_t)eights[i / 2], (int8x16_t)steps[step + i][h]);
                }
        }
        UNROLLED (int h = 0; h < 2; h++) transpose(&partial[t][h], &partial[t + 1][h]);
    }
}

#define KERNEL_TABLE cpu_kernels_i8mm
#define KERNEL_TABLE_NAME "i8mm"
#include "backends/cpu/kernels/table.h"
#endif
