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
 *     2 bits  vector i holds steps 4i to 4i + 3, from its lowest bits up
 *     3 bits  vector i holds steps 2i and 2i + 1. The top two bits of vectors 0 and 1 start steps 6
 *             and 7, and those of vector 2 end them
 *     4 bits  vector i holds step 2i in its low nibbles and step 2i + 1 in its high ones
 *     5 bits  the same, then a vector whose bit s is the fifth bit of step s
 *     6 bits  twice: three vectors hold a step each, and their top two bits make up a fourth
 *     8 bits  a vector for each step
 *
 * A strip of a quantised panel is its scales, then its chunks. A strip of a float panel is
 * [column][row], and each 128 columns of an FP8 panel are f32 scale[row], then codes[pair of
 * columns][row][2]. Repacking changes no value, but for a short_strip's. It adds 4% to Q3_K and 2%
 * to IQ4_XS, and to the other types only the padding of the last panel. The low-bit types are in
 * low_bit.h. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/common.h"
#include "quant/quant.h"

enum {
    STRIP_COLUMNS = 256,
    CHUNK_COLUMNS = 32,
    STRIP_CHUNKS = STRIP_COLUMNS / CHUNK_COLUMNS,
    CHUNK_STEPS = 8,
    MAX_PANEL_ROWS = 32,
    FP8_BLOCK_COLUMNS = 128,
    /* From this many tokens, spelling a strip's codes out as bytes first repays its stores. */
    EXPAND_TOKENS = 24,
    STREAMED_FLOAT_TOKENS = 8, /* the most for which floats are read ahead in streams */
};

/* How codes become weights. A strip stores each block's scale[half][lane] in the type's own format,
 * followed by its minimum's scale or its uint8 zero point if it has one, and by its groups' scales.
 */
typedef enum scaling {
    SCALING_CHUNK,          /* f16 scale * (code - zero), where zero is half the codes' range */
    SCALING_CHUNK_MINIMUM,  /* scale * code - minimum, for blocks of one, two or four chunks */
    SCALING_PAIR_MINIMUM,   /* the same, multiplied two chunks at a time */
    SCALING_CHUNK_EXPONENT, /* a power of two * the 4-bit float that the code spells */
    /* f16 scale * a table's byte, with int8 group scales[chunk][half][lane] in blocks of 256 */
    SCALING_CHUNK_TABLE,
    /* f16 scale * group scale * (code - zero), in groups of 16. Group scales are four vectors a
     * half of int8, in the order 0, 2, 1, 3 within a lane */
    SCALING_GROUP,
    /* f16 scale * group scale * code - f16 minimum scale * group minimum. Groups of 32 have three
     * vectors a half, packed like 6-bit codes: two steps of scales and two of minimums, in the
     * order above. Groups of 16 have four, with a scale in each low nibble and a minimum above it
     */
    SCALING_GROUP_MINIMUM,
    /* f32 scale * e4m3 group scale[group][half][lane] * a 4-bit float, in groups of 16 */
    SCALING_GROUP_FLOAT,
    SCALING_COUNT,
} scaling;

static inline bool scaling_has_groups(scaling s) { return s >= SCALING_GROUP; }

/* What one row of a block has, apart from its codes and its groups' scales. */
static inline int block_scale_bytes(const block_info *type) {
    int scale = scale_bytes(type->scale_format);
    return scale + (type->mins_are_zero_points ? 1 : type->has_mins ? scale : 0);
}

/* Bytes of scales for one row of a strip. */
static inline size_t strip_scale_bytes(const block_info *type, int chunks) {
    int blocks =
        (chunks * CHUNK_COLUMNS + type->block_values - 1) >> __builtin_ctz(type->block_values);
    int groups = type->group_values == type->block_values ? 0
                 : type->group_values == 16               ? 2 * chunks
                 : type->has_mins                         ? 12
                                                          : chunks;
    return (size_t)blocks * block_scale_bytes(type) + groups;
}

/* While the magnitudes of 16 neighbouring activations add up to no more than this, their product
 * with a group of weights fits an int16, which one instruction can scale and add. Real activations
 * are peaked, and few strips are flat enough to exceed it. Those are multiplied in two halves.
 * Against codes that have no zero, only activations of one sign add up. */
enum { MAX_GROUP_MAGNITUDE = INT16_MAX / 32 };

/* The form in which a matrix takes its activations: as floats, as int16, or as int8 with a scale
 * for so many. */
typedef enum input_form {
    INPUT_FLOATS,
    INPUT_SHORTS,
    INPUT_CHUNKS,
    INPUT_PAIRS,
    INPUT_STRIPS,
    INPUT_INTERLEAVED, /* strips, in the order of low_bit.h */
    INPUT_FORM_COUNT
} input_form;

/* One token's activations for one strip, as int8. Weights with group scales take one scale for the
 * strip, which keeps their sums in integers for all 256 columns; the others take one a chunk, or
 * one for two chunks, which the first of them holds along with their start and their sum. A "start"
 * is a lane of a partial sum that opens a dot product and takes the codes' zero off. */
typedef struct quantised_strip {
    _Alignas(64) int8_t codes[STRIP_COLUMNS];
    union {
        struct {
            int32_t group_starts[16]; /* for a zero of 32 */
            int16_t group_sums[16], chunk_sums[STRIP_CHUNKS];
            float scale, flat_scale;                   /* one of the two is zero */
            float unsigned_scale, unsigned_flat_scale; /* the same, against codes with no zero */
        };
        struct {
            int32_t chunk_starts[STRIP_CHUNKS]; /* for a zero of 1 */
            float chunk_scales[STRIP_CHUNKS];
            float scaled_chunk_sums[STRIP_CHUNKS];
        };
        struct {
            int32_t short_starts[16], long_starts[STRIP_CHUNKS]; /* for 16 columns, and for 32 */
            float interleaved_scale;
        };
    };
} quantised_strip;

/* The same as floats. The padding keeps a tile's tokens out of each other's cache sets. */
typedef struct float_strip {
    _Alignas(64) float values[STRIP_COLUMNS + 16];
} float_strip;

/* The same as int16, for a panel whose strip is f32 scale[row], then codes[pair of
 * columns][row][2].
 *
 * A dot product is at most the product of the two vectors' lengths. So each side is scaled to a
 * length, such that the two multiply to under 2^31, and the sum of a strip is exact in an int32.
 * Rounding then costs about 1e-4 of a vector's typical value, as f16 does. */
typedef struct short_strip {
    _Alignas(64) int16_t codes[STRIP_COLUMNS];
    float scale;
} short_strip;

typedef struct short_limits {
    float length, peak; /* of the codes, before they are rounded; a length of 0 is any */
    bool in_powers_of_two;
} short_limits;

#define INPUT_LIMITS ((short_limits){32767, 32767, false})
/* A scale that is a power of two leaves all but the smallest of BF16's values as they are. */
#define WEIGHT_LIMITS ((short_limits){65000, 32767, true})
#define KEY_LIMITS ((short_limits){46300, 32767, false}) /* and of queries */
/* Attention sums values across positions, so their peak times the sum of their shares must fit. */
#define VALUE_LIMITS ((short_limits){0, 8191, false})
enum { SHARES_SUM = 262000 };

/* What a float kernel converts as it loads. */
typedef enum element_type {
    ELEMENT_F32,
    ELEMENT_F16,
    ELEMENT_BF16,
    ELEMENT_INT16, /* which only multiply_shorts takes */
    ELEMENT_INT8,
    ELEMENT_FP8,
    ELEMENT_COUNT,
} element_type;

static inline size_t element_bytes(element_type type) {
    return type == ELEMENT_F32 ? 4 : type >= ELEMENT_INT8 ? 1 : 2;
}
