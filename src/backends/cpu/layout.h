/* How the CPU kernels want weights and activations laid out.
 *
 * A matrix is cut into panels of 2 * lanes rows, so that each 32-bit lane of a vector works on a
 * row of its own and no sum ever crosses lanes. A panel is stored from left to right, in strips of
 * 256 columns, and is read exactly once, in order.
 *
 * A vector of codes holds four neighbouring columns in each lane, which one dot-product instruction
 * multiplies by four activations. A chunk of 32 columns is eight such steps, packed into
 * `code_bits` vectors. Each vector is followed by its twin for the panel's second half.
 *
 *     4 bits  vector i holds step 2i in its low nibbles and step 2i + 1 in its high ones
 *     5 bits  the same, then a vector whose bit s is the fifth bit of step s
 *     6 bits  twice: three vectors hold a step each, and their top two bits make up a fourth
 *     8 bits  a vector for each step
 *
 * A strip of a quantised panel is its scales, then its chunks. A strip of a float panel is
 * [column][row]. Repacking changes no value and adds no byte, apart from padding the last panel. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    STRIP_COLUMNS = 256,
    CHUNK_COLUMNS = 32,
    STRIP_CHUNKS = STRIP_COLUMNS / CHUNK_COLUMNS,
    CHUNK_STEPS = 8,
    MAX_PANEL_ROWS = 32,
};

/* How codes become weights, and how a strip stores that for each half of the panel. */
typedef enum scaling {
    /* scale * (code - zero), where zero is half the codes' range. f16 scale[chunk][half][lane] */
    SCALING_CHUNK,
    /* scale * code - minimum. f16 [chunk][scale, minimum][half][lane] */
    SCALING_CHUNK_MINIMUM,
    /* 2^(exponent - 127) * the 4-bit float that the code spells. uint8 exponent[chunk][half][lane]
     */
    SCALING_CHUNK_EXPONENT,
    /* scale * group scale * (code - zero), in groups of 16. f16 scale[half][lane], then four
     * vectors a half of int8 group scales, in the order 0, 2, 1, 3 within a lane */
    SCALING_GROUP,
    /* scale * group scale * code - minimum scale * group minimum, in groups of 32. f16 [scale,
     * minimum scale][half][lane], then three vectors a half, packed like 6-bit codes: two steps of
     * group scales and two of group minimums, in the order 0, 2, 1, 3 */
    SCALING_GROUP_MINIMUM,
} scaling;

static inline bool scaling_has_groups(scaling s) { return s >= SCALING_GROUP; }

/* Bytes of scales for one row of a strip. */
static inline size_t scaling_bytes(scaling s, int chunks) {
    switch (s) {
    case SCALING_CHUNK: return 2 * (size_t)chunks;
    case SCALING_CHUNK_MINIMUM: return 4 * (size_t)chunks;
    case SCALING_CHUNK_EXPONENT: return (size_t)chunks;
    case SCALING_GROUP: return 2 + 16;
    default: return 4 + 12;
    }
}

/* While the magnitudes of 16 neighbouring activations add up to no more than this, their product
 * with a group of weights fits an int16, which one instruction can scale and add. Real activations
 * are peaked, and few strips are flat enough to exceed it. Those are multiplied in two halves. */
enum { MAX_GROUP_MAGNITUDE = INT16_MAX / 32 };

/* One token's activations for one strip, as int8. Weights with group scales take one scale for the
 * strip, which keeps their sums in integers for all 256 columns; the others take one a chunk.
 * A "start" is a lane of a partial sum that opens a dot product and takes the codes' zero off. */
typedef struct quantised_strip {
    _Alignas(64) int8_t codes[STRIP_COLUMNS];
    union {
        struct {
            int32_t group_starts[16]; /* for a zero of 32 */
            int16_t chunk_sums[STRIP_CHUNKS];
            float scale, flat_scale; /* one of the two is zero */
        };
        struct {
            int32_t chunk_starts[STRIP_CHUNKS]; /* for a zero of 1 */
            float chunk_scales[STRIP_CHUNKS];
            float scaled_chunk_sums[STRIP_CHUNKS];
        };
    };
} quantised_strip;

/* The same as floats. The padding keeps a tile's tokens out of each other's cache sets. */
typedef struct float_strip {
    _Alignas(64) float values[STRIP_COLUMNS + 16];
} float_strip;

/* What a float kernel converts as it loads. */
typedef enum element_type {
    ELEMENT_F32,
    ELEMENT_F16,
    ELEMENT_BF16,
    ELEMENT_INT8,
    ELEMENT_COUNT,
} element_type;

static inline size_t element_bytes(element_type type) {
    return type == ELEMENT_F32 ? 4 : type == ELEMENT_INT8 ? 1 : 2;
}
