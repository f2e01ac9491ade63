/* Reads a strip's codes and scales into vectors. layout.h describes the bytes. */
#pragma once

#include "backends/cpu/kernels/vector.h"

/* The constants that a kernel is specialised on. */
typedef struct strip_format {
    scaling scaling;
    int code_bits;
    bool is_expanded; /* to a byte a code */
} strip_format;

INLINE bool has_table(scaling s) {
    return s == SCALING_CHUNK_EXPONENT || s == SCALING_CHUNK_TABLE || s == SCALING_GROUP_FLOAT;
}

INLINE bool has_minimums(scaling s) {
    return s == SCALING_CHUNK_MINIMUM || s == SCALING_PAIR_MINIMUM || s == SCALING_GROUP_MINIMUM;
}

/* The width of what is multiplied, whose zero is half its range. Groups that have a zero all take
 * 6 bits, for which the activations' starts are made. */
INLINE int multiplied_bits(strip_format format) {
    switch (format.scaling) {
    case SCALING_CHUNK_EXPONENT: return 5;
    case SCALING_CHUNK_TABLE: return 8;
    case SCALING_GROUP:
    case SCALING_GROUP_FLOAT: return 6;
    /* A chunk of 6-bit codes would overflow paired partial sums. */
    case SCALING_CHUNK:
    case SCALING_CHUNK_MINIMUM:
    case SCALING_PAIR_MINIMUM:
    case SCALING_GROUP_MINIMUM:
    case SCALING_COUNT:
    default: return PAIRED_PARTIALS && format.code_bits == 6 ? 8 : format.code_bits;
    }
}

/* Of a scaling with groups. */
INLINE bool has_groups_of_16(strip_format format) {
    return format.scaling != SCALING_GROUP_MINIMUM || format.code_bits == 2;
}

/* Of a scaling without. */
INLINE int chunks_at_a_time(scaling s) { return s == SCALING_PAIR_MINIMUM ? 2 : 1; }

/* A strip's scales, decoded once for all its tokens. The last index is the half of the panel. */
typedef struct strip_scales {
    floats scales[STRIP_CHUNKS][2], offsets[STRIP_CHUNKS][2]; /* with groups, only the first */
    ints group_factors[16][2];                                /* or the bits of floats */
    ints minimum_pairs[8][2]; /* two int16, to multiply two groups' sums of activations */
    uint8_t table[16];        /* what is multiplied for each code */
} strip_scales;

/* ---- Codes ---- */

INLINE words load_half(const uint8_t *packed, int index, int half) {
    return load_words(packed + (2 * index + half) * VECTOR_BYTES);
}

/* `count` bits of each byte of a vector, moved from bit `from` to bit `to`. */
INLINE words move_bits(words bytes, int count, int from, int to) {
    return (from < to ? bytes << (to - from) : bytes >> (from - to)) &
           each_byte(((1U << count) - 1) << to);
}

INLINE words unpack_three_bits(const uint8_t *packed, int step, int half, int to) {
    if (step < 6) return move_bits(load_half(packed, step / 2, half), 3, step % 2 * 3, to);
    return move_bits(load_half(packed, step - 6, half), 2, 6, to) |
           move_bits(load_half(packed, 2, half), 1, step, to + 2);
}

/* Step `step` of a chunk, for one half of the panel. */
INLINE words unpack_step(const uint8_t *packed, int bits, int step, int half) {
    if (bits == 8) return load_half(packed, step, half);
    if (bits == 2) return move_bits(load_half(packed, step / 4, half), 2, step % 4 * 2, 0);
    if (bits == 3) return unpack_three_bits(packed, step, half, 0);
    if (bits == 6) {
        int first = step / 4 * 3;
        if (step % 4 < 3) return move_bits(load_half(packed, first + step % 4, half), 6, 0, 0);
        return move_bits(load_half(packed, first, half), 2, 6, 0) |
               move_bits(load_half(packed, first + 1, half), 2, 6, 2) |
               move_bits(load_half(packed, first + 2, half), 2, 6, 4);
    }
    words codes = move_bits(load_half(packed, step / 2, half), 4, step % 2 * 4, 0);
    return bits == 4 ? codes : codes | move_bits(load_half(packed, 4, half), 1, step, 4);
}

INLINE words codes_of_step(strip_format format, const strip_scales *scales, const uint8_t *chunk,
                           int step, int half) {
    if (format.is_expanded) return load_half(chunk, step, half);
    if (format.scaling == SCALING_GROUP && format.code_bits == 3)
        return unpack_three_bits(chunk, step, half, 3);
    words codes = unpack_step(chunk, format.code_bits, step, half);
    if (has_table(format.scaling)) return look_up(scales->table, codes);
    return codes +
           each_byte((1U << (multiplied_bits(format) - 1)) - (1U << (format.code_bits - 1)));
}

/* ---- Scales ---- */

/* The scales of one half of the panel. */
INLINE floats load_scales(scale_format format, const uint8_t *from, int half) {
    switch (format) {
    case SCALE_F16: return load_f16(from + half * 2 * LANES);
    case SCALE_BF16: return (floats)(load_u16(from + half * 2 * LANES) << 16);
    case SCALE_F32: return load_floats(from + half * 4 * LANES);
    case SCALE_EXPONENT:
    default: return (floats)((words)load_int8(from + half * LANES) << 24 >> 1) / 2;
    }
}

/* Read as a normal number, a subnormal one is half of itself plus 2^-7. Going through f32's own
 * subnormals instead would cost some processors a hundred cycles. */
INLINE floats load_e4m3(const uint8_t *from) {
    words bytes = (words)load_int8(from);
    floats normal = (floats)(((bytes & 0x7f) << 20) + (120U << 23));
    floats size = smaller(normal, multiply_add(normal, splat(2), splat(-0x1p-6F)));
    return (floats)((words)size | (bytes & 0x80000000U));
}

/* Spreads each lane's four signed bytes over two vectors of int16 pairs. */
INLINE void split_into_pairs(words bytes, ints pairs[2]) {
    pairs[0] = (ints)((shorts)(bytes << 8) >> 8);
    pairs[1] = (ints)((shorts)bytes >> 8);
}

/* Scales come first among the steps of `groups`, and then minimums. */
INLINE void decode_integer_groups(strip_format format, const uint8_t *groups, strip_scales *out) {
    int steps = has_groups_of_16(format) ? 4 : 2;
    UNROLLED (int h = 0; h < 2; h++)
        UNROLLED (int i = 0; i < steps; i++) {
            ints scales[2], minimums[2];
            if (!has_minimums(format.scaling)) {
                split_into_pairs(load_half(groups, i, h), scales);
            } else {
                bool are_nibbles = has_groups_of_16(format);
                int bits = are_nibbles ? 4 : 6;
                split_into_pairs(unpack_step(groups, bits, are_nibbles ? 2 * i : i, h), scales);
                split_into_pairs(unpack_step(groups, bits, are_nibbles ? 2 * i + 1 : i + 2, h),
                                 minimums);
                UNROLLED (int p = 0; p < 2; p++) out->minimum_pairs[2 * i + p][h] = minimums[p];
            }
            UNROLLED (int p = 0; p < 2; p++) {
                ints(*factors)[2] = &out->group_factors[4 * i + 2 * p];
                factors[0][h] = dot_factor((ints)((words)scales[p] << 16) >> 16);
                factors[1][h] = dot_factor(scales[p] >> 16);
            }
        }
}

INLINE void decode_groups(strip_format format, const uint8_t *strip, int chunks,
                          strip_scales *out) {
    if (format.scaling == SCALING_GROUP_FLOAT) {
        UNROLLED (int h = 0; h < 2; h++) out->scales[0][h] = load_scales(SCALE_F32, strip, h);
        for (int i = 0; i < 4 * chunks; i++)
            out->group_factors[i / 2][i % 2] = (ints)load_e4m3(strip + (8 + i) * LANES);
        return;
    }
    bool has_offsets = has_minimums(format.scaling);
    UNROLLED (int h = 0; h < 2; h++) {
        out->scales[0][h] = load_scales(SCALE_F16, strip, h);
        if (format.code_bits == 3) out->scales[0][h] /= 8; /* as its codes are widened */
        if (has_offsets) out->offsets[0][h] = -load_scales(SCALE_F16, strip + VECTOR_BYTES, h);
    }
    decode_integer_groups(format, strip + (has_offsets ? 2 : 1) * VECTOR_BYTES, out);
}

/* These codes are centred as they are multiplied, so the minimum moves to make up for it. */
INLINE void decode_minimums(strip_format format, const block_info *type, scale_format stored,
                            const uint8_t *strip, int chunks, strip_scales *out) {
    int shift = __builtin_ctz(type->block_values / CHUNK_COLUMNS);
    size_t block_bytes = (size_t)PANEL_ROWS * block_scale_bytes(type);
    bool are_zero_points = type->mins_are_zero_points;
    floats centre = splat((float)(1 << (format.code_bits - 1)));
    for (int c = 0; c < chunks; c += chunks_at_a_time(format.scaling)) {
        const uint8_t *block = strip + (c >> shift) * block_bytes;
        const uint8_t *minimums = block + PANEL_ROWS * scale_bytes(stored);
        UNROLLED (int h = 0; h < 2; h++) {
            floats scale = out->scales[c][h] = load_scales(stored, block, h);
            out->offsets[c][h] =
                are_zero_points
                    ? scale * (centre - to_floats(load_int8(minimums + h * LANES) & 0xff))
                    : multiply_add(scale, centre, -load_scales(stored, minimums, h));
        }
    }
}

INLINE void decode_scales(strip_format format, const block_info *type, const uint8_t *strip,
                          int chunks, strip_scales *out) {
    scaling kind = format.scaling;
    if (has_table(kind)) {
        uint8_t table[16];
        memcpy(table, type->code_table, sizeof table);
        for (int i = 0; i < 16; i++)
            out->table[i] = table[i] + (1 << (multiplied_bits(format) - 1));
    }
    if (scaling_has_groups(kind)) {
        decode_groups(format, strip, chunks, out);
    } else if (has_minimums(kind)) { /* a constant format gives each its own straight code */
        switch (type->scale_format) {
        case SCALE_F16: decode_minimums(format, type, SCALE_F16, strip, chunks, out); break;
        case SCALE_BF16: decode_minimums(format, type, SCALE_BF16, strip, chunks, out); break;
        case SCALE_F32:
        case SCALE_EXPONENT:
        default: decode_minimums(format, type, SCALE_F32, strip, chunks, out);
        }
    } else if (kind == SCALING_CHUNK_TABLE && type->block_values == STRIP_COLUMNS) {
        for (int i = 0; i < 2 * chunks; i++)
            out->scales[i / 2][i % 2] = load_scales(SCALE_F16, strip, i % 2) *
                                        to_floats(load_int8(strip + (4 + i) * LANES));
    } else {
        scale_format stored = kind == SCALING_CHUNK_EXPONENT ? SCALE_EXPONENT : SCALE_F16;
        for (int c = 0; c < chunks; c++, strip += PANEL_ROWS * scale_bytes(stored))
            UNROLLED (int h = 0; h < 2; h++) out->scales[c][h] = load_scales(stored, strip, h);
    }
}
