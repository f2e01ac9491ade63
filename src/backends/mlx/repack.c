#include "backends/mlx/repack.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"

/* ---- Formats ---- */

static row_format requantised(int64_t columns) {
    return (row_format){{MX_AFFINE, 8, columns % 64 ? 32 : 64}, MX_F16, .is_requantised = true};
}

/* Types whose table of levels suits affine codes: in any group, the levels are whole steps apart.
 * IQ1_M's are so even times their scales, which are odd, so its groups may span several of those.
 * IQ2_XS and IQ2_S have two scales in MLX's smallest group, and would need 12 bits. */
static const struct {
    int bits, group, step;
} LADDERS[TYPE_COUNT] = {
    [TYPE_IQ1_S] = {2, 32, 8},   [TYPE_IQ1_M] = {8, 128, 2}, [TYPE_IQ2_XXS] = {8, 32, 1},
    [TYPE_IQ3_XXS] = {6, 32, 2}, [TYPE_IQ3_S] = {4, 32, 2},  [TYPE_Q1_0] = {2, 128, 2},
};

static int32_t group_for(int wanted, int64_t columns) {
    int32_t group = (int32_t)min64(wanted, 128);
    return columns % group ? 32 : group;
}

/* BF16 weights become F16, which holds them, as their products are then 8 times as exact. */
row_format repack_format(block_type type, int64_t columns) {
    const block_info *info = block_info_of(type);
    if (!info->code_bits) return (row_format){.type = type == TYPE_F32 ? MX_F32 : MX_F16};
    if (type == TYPE_MXFP4) return (row_format){{MX_MXFP4, 4, 32}, .type = MX_BF16};
    if (type == TYPE_NVFP4)
        return (row_format){{MX_NVFP4, 4, 16}, .type = MX_BF16, .has_factors = true};
    if (LADDERS[type].bits)
        return (row_format){
            {MX_AFFINE, LADDERS[type].bits, group_for(LADDERS[type].group, columns)},
            .type = MX_F16,
            .level_step = LADDERS[type].step};
    if (info->group_values < 32 || info->code_table || info->codes_are_e4m3)
        return requantised(columns);
    static const mx_type types[] = {
        [SCALE_F16] = MX_F16, [SCALE_BF16] = MX_BF16, [SCALE_F32] = MX_F32};
    int32_t group = group_for(info->group_values, columns);
    return (row_format){{MX_AFFINE, info->code_bits, group}, .type = types[info->scale_format]};
}

bool repack_reconsider(row_format *format, block_type type, int64_t columns, row_findings found) {
    if (found.has_mixed_scale) {
        *format = requantised(columns);
        return true;
    }
    bool was_f16 = type == TYPE_F16 || (type >= TYPE_FIRST_AFFINE && type < TYPE_FIRST_ZERO_POINT);
    bool suits_f16 = found.largest == 0 || (found.largest > 0x1p-10F && found.largest < 0x1p15F);
    if (format->type != MX_F16 || format->has_factors || was_f16 || suits_f16) return false;
    if (format->layout.mode == MX_FLOATS)
        format->has_factors = true;
    else
        format->type = MX_BF16;
    return true;
}

mx_type repack_part_type(row_format format, int part) {
    if (format.layout.mode == MX_FLOATS) return format.type;
    if (part == MX_CODES) return MX_U32;
    return format.layout.mode == MX_AFFINE ? format.type : MX_U8;
}

int64_t repack_part_columns(row_format format, int part, int64_t columns) {
    mx_layout layout = format.layout;
    if (layout.mode == MX_FLOATS) return part == MX_CODES ? columns : 0;
    if (part == MX_CODES) return columns * layout.bits / 32;
    return part == MX_SCALES || layout.mode == MX_AFFINE ? columns / layout.group : 0;
}

/* ---- Writing ---- */

static inline float larger(float a, float b) { return a > b ? a : b; }

/* Returns the value as it was rounded. */
static inline float store(mx_type type, uint8_t *array, int64_t index, float value) {
    if (type == MX_F32) {
        memcpy(array + 4 * index, &value, sizeof value);
        return value;
    }
    uint16_t half = type == MX_F16 ? f16_from_float(value) : bf16_from_float(value);
    memcpy(array + 2 * index, &half, sizeof half);
    return type == MX_F16 ? float_from_f16(half) : float_from_bf16(half);
}

/* As one little-endian stream of bits. Eight codes close up into pairs, fours and `bits` bytes. */
static inline void join_codes_of(const uint8_t *codes, int64_t count, int bits, uint8_t *out) {
    for (int64_t at = 0; at < count; at += 8, out += bits) {
        uint64_t eight;
        memcpy(&eight, codes + at, sizeof eight);
        eight = (eight & 0x00ff00ff00ff00ffU) | (eight >> 8 & 0x00ff00ff00ff00ffU) << bits;
        eight = (eight & 0x0000ffff0000ffffU) | (eight >> 16 & 0x0000ffff0000ffffU) << 2 * bits;
        eight = (eight & 0xffffffffU) | eight >> 32 << 4 * bits;
        memcpy(out, &eight, (size_t)bits);
    }
}

static void join_codes(const uint8_t *codes, int64_t count, int bits, uint8_t *out) {
    if (bits == 8)
        memcpy(out, codes, (size_t)count);
    else if (bits == 4) /* the commonest gets code of its own */
        join_codes_of(codes, count, 4, out);
    else
        join_codes_of(codes, count, bits, out);
}

/* ---- Rows ---- */

static inline float bf16_at(const uint8_t *row, int64_t index) {
    uint16_t half;
    memcpy(&half, row + 2 * index, sizeof half);
    return float_from_bf16(half);
}

static void repack_floats(block_type type, const uint8_t *source, int64_t columns, repacked_row out,
                          row_findings *found) {
    if (type != TYPE_BF16) {
        memcpy(out.parts[MX_CODES], source, block_row_bytes(type, columns));
        return;
    }
    float largest = 0, factor = 1;
    for (int64_t i = 0; i < columns; i++) largest = larger(fabsf(bf16_at(source, i)), largest);
    found->largest = larger(largest, found->largest);
    if (out.factor) { /* a power of two that leaves the row as small as trained ones are */
        if (largest > 0x1p-120F && largest < 0x1p120F) factor = ldexpf(1, ilogbf(largest) + 4);
        *out.factor = factor;
    }
    float inverse = 1 / factor;
    for (int64_t i = 0; i < columns; i++)
        store(MX_F16, out.parts[MX_CODES], i, bf16_at(source, i) * inverse);
}

/* The codes are chosen against the scale and the offset as they were rounded. */
static void requantise_group(const float *values, row_format format, repacked_row out,
                             int64_t group, row_findings *found) {
    int32_t count = format.layout.group;
    float least = values[0], most = values[0], poison = 0;
    for (int32_t i = 0; i < count; i++) {
        least = values[i] < least ? values[i] : least;
        most = larger(values[i], most);
        poison += values[i] * 0; /* NaN must stay NaN */
    }
    found->largest = larger(larger(-least, most), found->largest);
    float offset = store(format.type, out.parts[MX_OFFSETS], group, least);
    float scale = store(format.type, out.parts[MX_SCALES], group, (most - offset) / 255 + poison);
    float inverse = scale > 0 ? 1 / scale : 0;
    uint8_t *codes = out.parts[MX_CODES] + group * count;
    for (int32_t i = 0; i < count; i++) {
        float code = larger((values[i] - offset) * inverse + 0.5F, 0);
        codes[i] = (uint8_t)(code < 255 ? code : 255);
    }
}

/* `first` and `count` are the block's columns. */
static void repack_affine_scales(const block_info *info, const unpacked_block *block, int64_t first,
                                 int64_t count, row_format format, repacked_row out,
                                 row_findings *found) {
    float outer = scale_value(info->scale_format, block->scale);
    float outer_minimum = info->has_mins ? scale_value(info->scale_format, block->min_scale) : 0;
    for (int64_t at = 0; at < count; at += format.layout.group) {
        int64_t from = at / info->group_values, to = (first + at) / format.layout.group;
        float scale = outer * (float)block->group_scales[from];
        float rounded = store(format.type, out.parts[MX_SCALES], to, scale);
        float offset =
            -rounded * (float)info->code_zero - outer_minimum * (float)block->group_mins[from];
        store(format.type, out.parts[MX_OFFSETS], to, offset);
        float top = offset + scale * (float)((1 << info->code_bits) - 1);
        found->largest = larger(larger(fabsf(offset), fabsf(top)), found->largest);
    }
}

/* Writes the scales, and puts MLX's codes in place of the block's. */
static void repack_levels(const block_info *info, unpacked_block *block, int64_t first,
                          int64_t count, row_format format, repacked_row out, row_findings *found) {
    enum { RUN = 16 }; /* divides every group */
    int32_t group = format.layout.group;
    bool spans_scales = info->group_values < group;
    int step_shift = __builtin_ctz((unsigned)format.level_step);
    float outer = scale_value(info->scale_format, block->scale) / (float)(1 << info->scale_shift);
    for (int at = 0; at < count; at += group) {
        int levels[BLOCK_MAX_VALUES], least = INT_MAX, most = INT_MIN;
        for (int run = 0; run < group; run += RUN) {
            int factor = spans_scales ? block->group_scales[(at + run) / info->group_values] : 1;
            for (int i = run; i < run + RUN; i++) {
                levels[i] = factor * info->code_table[block->codes[at + i]];
                least = levels[i] < least ? levels[i] : least;
                most = levels[i] > most ? levels[i] : most;
            }
        }
        for (int i = 0; i < group; i++)
            block->codes[at + i] = (uint8_t)((levels[i] - least) >> step_shift);
        int8_t shared = spans_scales ? 1 : block->group_scales[at / info->group_values];
        float unit = outer * (float)shared, step = (float)format.level_step;
        int64_t to = (first + at) / group;
        float rounded = store(format.type, out.parts[MX_SCALES], to, unit * step) / step;
        store(format.type, out.parts[MX_OFFSETS], to, rounded * (float)least);
        found->largest = larger(fabsf(unit) * (float)max64(-least, most), found->largest);
    }
}

static void repack_block(const block_info *info, const uint8_t *source, int64_t first,
                         int64_t count, row_format format, repacked_row out, row_findings *found) {
    mx_layout layout = format.layout;
    unpacked_block block;
    block_unpack(info, source, &block);
    if (format.level_step) repack_levels(info, &block, first, count, format, out, found);
    join_codes(block.codes, count, layout.bits, out.parts[MX_CODES] + first / 8 * layout.bits);
    if (format.level_step) return;
    if (layout.mode == MX_AFFINE) {
        repack_affine_scales(info, &block, first, count, format, out, found);
    } else if (layout.mode == MX_MXFP4) {
        out.parts[MX_SCALES][first / layout.group] = (uint8_t)block.scale;
    } else {
        memcpy(out.parts[MX_SCALES] + first / layout.group, block.group_scales,
               (size_t)(count / layout.group));
        /* The code table that the scale was meant for is doubled. */
        float factor = 2 * scale_value(info->scale_format, block.scale);
        found->has_mixed_scale |= first > 0 && factor != *out.factor;
        *out.factor = factor;
    }
}

void repack_row(block_type type, const uint8_t *source, int64_t columns, row_format format,
                repacked_row out, row_findings *found) {
    const block_info *info = block_info_of(type);
    if (format.layout.mode == MX_FLOATS) {
        repack_floats(type, source, columns, out, found);
        return;
    }
    int64_t run = format.is_requantised ? BLOCK_MAX_VALUES : info->block_values;
    size_t run_bytes = block_row_bytes(type, run);
    for (int64_t first = 0; first < columns; first += run, source += run_bytes) {
        int64_t count = min64(run, columns - first);
        if (!format.is_requantised) {
            repack_block(info, source, first, count, format, out, found);
            continue;
        }
        float values[BLOCK_MAX_VALUES];
        block_decode(type, source, values, count);
        for (int64_t at = 0; at < count; at += format.layout.group)
            requantise_group(values + at, format, out, (first + at) / format.layout.group, found);
    }
}
