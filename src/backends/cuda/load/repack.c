/* Scales are written twice: as the file has them, and again once the side's unit is known. */
#include "backends/cuda/load/repack.h"

#include <math.h>
#include <string.h>

#include "backends/cuda/load/records.h"
#include "base/common.h"
#include "base/half.h"

enum {
    LANES = 32,
    PAIRS = CUDA_CHUNK / 2,
    BLOCK_COLUMNS = 2 * CUDA_SLICE,
    BYTE_ZERO = 128,
    HALF_LIMIT = 15, /* the exponent that a stored f16 stays under */
};

/* ---- The shape ---- */

static cuda_codes codes_of(block_type type) {
    const block_info *info = block_info_of(type);
    if (type == TYPE_MXFP4 || type == TYPE_NVFP4) return CODES_E2M1;
    if (info->code_table) return CODES_TABLE;
    if (info->codes_are_e4m3) return CODES_E4M3;
    if (info->code_bits == 8) return CODES_8;
    return info->code_bits ? (cuda_codes)(CODES_2 + info->code_bits - 2) : CODES_F16;
}

static cuda_scales scales_of(const block_info *info) {
    bool is_halved = info->group_values < CUDA_CHUNK;
    if (!info->code_bits) return SCALES_NONE;
    if (info->scale_format == SCALE_EXPONENT) return SCALES_EXPONENT;
    /* Records hold their groups' scales. TQ2_0 has none, and each of its cells repeats the block's.
     */
    if (info->block_values < BLOCK_COLUMNS || info->group_values == BLOCK_COLUMNS || info->codebook)
        return info->scale_format == SCALE_F32 ? SCALES_F32 : SCALES_F16;
    if (info->groups_are_e4m3) return SCALES_TWO_E4M3;
    if (info->has_mins) return is_halved ? SCALES_NIBBLES : SCALES_GROUP_AND_MIN;
    return is_halved ? SCALES_TWO_GROUPS : SCALES_ONE_GROUP;
}

static bool has_min_scale(const block_info *info) {
    return info->has_mins && !info->mins_are_zero_points;
}

static int record_bytes(const cuda_matrix *m) {
    return cuda_record_bytes(cuda_record_of(m->book.form));
}

static int code_bytes(const cuda_matrix *m) {
    if (m->codes == CODES_BOOK) return 2 * LANES * record_bytes(m);
    return CUDA_STRIP * CUDA_SLICE / 8 * cuda_code_bits(m->codes);
}

static void describe_scales(const block_info *info, cuda_matrix *m) {
    int bytes = scale_bytes(info->scale_format);
    if (m->codes == CODES_BOOK && info->block_values == BLOCK_COLUMNS) {
        m->block_bytes = CUDA_STRIP * bytes;
    } else if (m->scales >= SCALES_GROUP_AND_MIN) {
        m->cell_bytes += 2 * LANES * (m->scales == SCALES_ONE_GROUP ? 1 : 2);
        m->block_bytes = CUDA_STRIP * bytes * (info->has_mins ? 2 : 1);
    } else {
        m->group_shift = __builtin_ctzll(min64(info->block_values, CUDA_SLICE) / CUDA_CHUNK);
        int count = 2 * LANES >> m->group_shift;
        if (has_min_scale(info)) m->mins_at = count * bytes;
        if (info->mins_are_zero_points) m->zero_points_at = count * bytes;
        m->cell_bytes += count * bytes + m->mins_at + (m->zero_points_at ? count : 0);
    }
    float zero = (float)(m->codes == CODES_TABLE ? BYTE_ZERO : info->code_zero);
    if (m->codes == CODES_BOOK) zero = (float)records_zero(m->book.form);
    float factor = has_min_scale(info) ? ldexpf(1, -CUDA_MIN_LIFT) : -ldexpf(zero, -24);
    m->offset_factors = f16_from_float(1) | (uint32_t)f16_from_float(factor) << 16;
    for (int i = 0; m->codes == CODES_TABLE && i < 16; i++)
        m->table[i / 4] |= (uint32_t)(info->code_table[i] + BYTE_ZERO) << i % 4 * 8;
}

cuda_matrix repack_shape(const weight *source, bool is_gated) {
    const block_info *info = block_info_of(source->type);
    cuda_matrix m = {
        .scales = scales_of(info),
        .rows = (int32_t)source->rows,
        .strip_count = (int32_t)divide_up(source->rows, is_gated ? CUDA_SIDE : CUDA_STRIP),
        .slices = (int32_t)divide_up(source->columns, CUDA_SLICE),
        .is_gated = is_gated,
    };
    m.codes = records_describe(source->type, &m.book) ? CODES_BOOK : codes_of(source->type);
    m.cell_bytes = code_bytes(&m);
    if (info->code_bits) describe_scales(info, &m);
    m.strip_bytes = cuda_window_at(&m, m.slices - 1) + cuda_window_bytes(&m);
    return m;
}

/* ---- Places ---- */

typedef struct row_writer {
    const cuda_matrix *shape;
    const block_info *info;
    int64_t columns;
    uint8_t *strip;
    int side, g;
    double least_unit; /* that keeps the side's finite numbers within their limits */
    double squares;    /* a bound on those of the row's finite weights */
} row_writer;

static uint8_t *cell_of(const row_writer *w, int64_t column) {
    int slice = (int)(column / CUDA_SLICE);
    return w->strip + cuda_window_at(w->shape, slice) + slice % 2 * w->shape->block_bytes;
}

static int lane_of(const row_writer *w, int64_t column) {
    return 4 * w->g + (int)(column % CUDA_SLICE / CUDA_CHUNK);
}

static inline void put_words(const row_writer *w, int64_t column, const uint32_t *words,
                             int count) {
    uint8_t *cell = cell_of(w, column);
    int lane = lane_of(w, column);
    for (int i = 0; i < count; i++) {
        int k = 2 * i + w->side, each = count % 2 && i == count - 1 ? 2 : 4;
        memcpy(cell + 4 * (k / 4 * 4 * LANES + lane * each + k % 4), &words[i], sizeof *words);
    }
}

static void put_record(const row_writer *w, int64_t column, const record *from) {
    uint8_t *cell = cell_of(w, column);
    int index = 2 * lane_of(w, column) + w->side, bytes = record_bytes(w->shape), at = 0;
    for (int size = 4; size > 0; size /= 2)
        for (; at + size <= bytes; at += size)
            memcpy(&cell[2 * LANES * at + index * size], (const uint8_t *)from + at, (size_t)size);
}

/* That share one stored scale. */
static int scale_columns(const cuda_matrix *m) {
    return m->block_bytes ? BLOCK_COLUMNS : CUDA_CHUNK << m->group_shift;
}

/* Of the block that starts at `column`: its scale, or its minimum. */
static uint8_t *scale_of(const row_writer *w, int64_t column, bool is_min) {
    const cuda_matrix *m = w->shape;
    int bytes = scale_bytes(w->info->scale_format);
    if (m->block_bytes)
        return cell_of(w, column) + m->cell_bytes +
               (2 * w->g + w->side) * (m->block_bytes / CUDA_STRIP) + is_min * bytes;
    int index = 2 * (lane_of(w, column) >> m->group_shift) + w->side;
    return cell_of(w, column) + code_bytes(m) + is_min * m->mins_at + index * bytes;
}

static void need_unit(row_writer *w, double value, double limit) {
    if (fabs(value) > w->least_unit * limit && isfinite(value)) w->least_unit = fabs(value) / limit;
}

/* ---- Floats ---- */

static void read_chunk(const row_writer *w, block_type type, const uint8_t *row, int64_t column,
                       float values[CUDA_CHUNK]) {
    int64_t count = min64(CUDA_CHUNK, w->columns - column);
    if (count < CUDA_CHUNK) memset(values, 0, CUDA_CHUNK * sizeof *values);
    block_decode(type, row + column * w->info->block_bytes, values, count);
}

/* Magnitudes compare as their bits do, which keeps this loop in vectors. */
static void measure_floats(row_writer *w, block_type type, const uint8_t *row) {
    for (int64_t column = 0; column < w->columns; column += CUDA_CHUNK) {
        float values[CUDA_CHUNK];
        read_chunk(w, type, row, column, values);
        int32_t largest = 0;
        for (int i = 0; i < CUDA_CHUNK; i++) {
            int32_t bits = (int32_t)(float_bits(values[i]) & 0x7fffffff);
            bits = bits < 0x7f800000 ? bits : 0;
            largest = bits > largest ? bits : largest;
        }
        double size = float_from_bits((uint32_t)largest);
        need_unit(w, size, 1 << HALF_LIMIT);
        w->squares += CUDA_CHUNK * size * size;
    }
}

static void pack_floats(const row_writer *w, block_type type, const uint8_t *row, float stretch,
                        bool keeps_remainders) {
    for (int64_t column = 0; column < w->columns; column += CUDA_CHUNK) {
        float values[CUDA_CHUNK];
        uint16_t halves[CUDA_CHUNK];
        uint32_t words[PAIRS];
        read_chunk(w, type, row, column, values);
        for (int i = 0; i < CUDA_CHUNK; i++) halves[i] = f16_from_float(values[i] * stretch);
        for (int i = 0; keeps_remainders && i < CUDA_CHUNK; i++)
            halves[i] = f16_from_float(values[i] * stretch - float_from_f16(halves[i]));
        memcpy(words, halves, sizeof words);
        put_words(w, column, words, PAIRS);
    }
}

/* ---- Codes ---- */

/* Inlined for each kind, so that every shift is a constant. */
__attribute__((always_inline)) static inline void pack_as(cuda_codes kind, const row_writer *w,
                                                          int64_t column, const uint8_t *codes) {
    const uint32_t both = 0x10001;
    int bits = cuda_code_bits(kind), whole = 16 / bits, spare = 16 % bits;
    uint32_t words[8] = {0};
#pragma GCC unroll 16
    for (int p = 0; p < PAIRS; p++) {
        uint32_t pair = codes[2 * p] | (uint32_t)codes[2 * p + 1] << 16;
        int place = p % whole;
        if (kind == CODES_TABLE) {
            words[p / 4] |= ((pair | pair >> 8) & 0x0f0f) << (p % 2 * 4 + p / 2 % 2 * 16);
        } else if (kind == CODES_E2M1 || kind == CODES_E4M3) {
            uint32_t magnitudes = pair & both * ((1U << (bits - 1)) - 1);
            words[p / whole] |= (pair >> (bits - 1) & both) << cuda_sign_at(kind, place) |
                                magnitudes << cuda_magnitude_at(kind, place);
        } else if (p < whole * bits) {
            words[p / whole] |= pair << place * bits;
        } else if (spare) {
            for (int i = 0, at = (p - whole * bits) * bits; i < bits; i++, at++)
                words[at / spare] |= (pair >> i & both) << (16 - spare + at % spare);
        }
    }
    put_words(w, column, words, bits);
}

static void pack_codes(const row_writer *w, int64_t column, const uint8_t *codes) {
    switch (w->shape->codes) {
    case CODES_2: pack_as(CODES_2, w, column, codes); break;
    case CODES_3: pack_as(CODES_3, w, column, codes); break;
    case CODES_4: pack_as(CODES_4, w, column, codes); break;
    case CODES_5: pack_as(CODES_5, w, column, codes); break;
    case CODES_6: pack_as(CODES_6, w, column, codes); break;
    case CODES_8: pack_as(CODES_8, w, column, codes); break;
    case CODES_TABLE: pack_as(CODES_TABLE, w, column, codes); break;
    case CODES_E2M1: pack_as(CODES_E2M1, w, column, codes); break;
    case CODES_E4M3: pack_as(CODES_E4M3, w, column, codes); break;
    case CODES_F16:
    case CODES_BOOK: break;
    }
}

/* ---- Scales ---- */

/* A code's value over that of the f16 which it is read as. */
static float lift_of(const cuda_matrix *m) {
    float lift = m->codes == CODES_E2M1 ? 0x1p15F : m->codes == CODES_E4M3 ? 0x1p8F : 0x1p24F;
    return m->scales == SCALES_TWO_E4M3 ? lift * 0x1p8F : lift;
}

static void pack_groups(const row_writer *w, int64_t column, const int8_t *scales,
                        const uint8_t *mins) {
    const cuda_matrix *m = w->shape;
    uint8_t *start = cell_of(w, column) + code_bytes(m) + w->side;
    int lane = lane_of(w, column);
    if (m->zero_points_at) start[m->zero_points_at + 2 * (lane >> m->group_shift)] = mins[0];
    if (m->scales == SCALES_ONE_GROUP) start[2 * lane] = (uint8_t)(scales[0] + BYTE_ZERO);
    for (int i = 0; i < 2; i++) {
        int at = 4 * lane + 2 * i;
        if (m->scales == SCALES_GROUP_AND_MIN) start[at] = i ? mins[0] : (uint8_t)scales[0];
        if (m->scales == SCALES_NIBBLES) start[at] = (uint8_t)(scales[i] | mins[i] << 4);
        if (m->scales == SCALES_TWO_GROUPS) start[at] = (uint8_t)(scales[i] + BYTE_ZERO);
        if (m->scales == SCALES_TWO_E4M3) start[at] = (uint8_t)scales[i];
    }
}

/* The kernels read these floats without looking for NaN. */
static bool has_e4m3_nan(const void *bytes, int count) {
    return memchr(bytes, 0x7f, (size_t)count) || memchr(bytes, 0xff, (size_t)count);
}

/* The least and the greatest that the codes may stand for. */
static void code_range(const row_writer *w, const uint8_t *codes, int count, float range[2]) {
    const block_info *info = w->info;
    range[0] = (float)-info->code_zero;
    range[1] = (float)((1 << info->code_bits) - 1 - info->code_zero);
    if (!info->code_table && !info->codes_are_e4m3) return;
    uint8_t largest = 0;
    for (int i = 0; info->codes_are_e4m3 && i < count; i++)
        largest = (codes[i] & 0x7f) > largest ? codes[i] & 0x7f : largest;
    for (int i = 0; info->code_table && i < 16; i++)
        largest = (uint8_t)max64(largest, info->code_table[i]); /* these reach as far each way */
    range[1] = info->codes_are_e4m3             ? float_from_e4m3(largest)
               : w->shape->codes == CODES_TABLE ? (float)BYTE_ZERO
                                                : (float)largest;
    range[0] = -range[1];
}

static void measure_block(row_writer *w, const unpacked_block *block, int values) {
    const block_info *info = w->info;
    float scale = scale_value(info->scale_format, block->scale), range[2];
    scale /= (float)(1 << info->scale_shift);
    float min_scale = info->has_mins ? scale_value(info->scale_format, block->min_scale) : 0;
    float largest = fabsf(min_scale), largest_group = 1;
    double squares = 0;
    code_range(w, block->codes, values, range);
    for (int i = 0; i * info->group_values < values; i++) {
        int8_t stored = block->group_scales[i];
        float group = info->groups_are_e4m3 ? float_from_e4m3((uint8_t)stored) : (float)stored;
        float minimum = min_scale * (float)block->group_mins[i];
        float low = fabsf(scale * group * range[0] - minimum);
        float high = fabsf(scale * group * range[1] - minimum), size = low > high ? low : high;
        if (size > largest) largest = size;
        if (!info->groups_are_e4m3 && fabsf(group) > largest_group) largest_group = fabsf(group);
        squares += (double)size * size;
    }
    need_unit(w, largest, 1.0 / (1 << -CUDA_WEIGHT_LIMIT));
    need_unit(w, (double)scale * largest_group * lift_of(w->shape), 1 << HALF_LIMIT);
    if (isfinite(squares)) w->squares += squares * info->group_values;
}

static void pack_blocks(row_writer *w, const uint8_t *from) {
    const block_info *info = w->info;
    size_t bytes = (size_t)scale_bytes(info->scale_format);
    bool has_records = w->shape->codes == CODES_BOOK;
    for (int64_t column = 0; column < w->columns; column += info->block_values) {
        int values = (int)min64(info->block_values, w->columns - column);
        unpacked_block block;
        record records[BLOCK_MAX_VALUES / CUDA_CHUNK];
        if (has_records)
            records_from_block(info, w->shape->book.form, from, &block, records);
        else
            block_unpack(info, from, &block);
        from += info->block_bytes;
        if ((info->codes_are_e4m3 && has_e4m3_nan(block.codes, values)) ||
            (info->groups_are_e4m3 &&
             has_e4m3_nan(block.group_scales, values / info->group_values)))
            block.scale = float_bits(NAN);
        measure_block(w, &block, values);
        for (int at = 0; at < values; at += scale_columns(w->shape))
            memcpy(scale_of(w, column + at, false), &block.scale, bytes);
        if (has_min_scale(info)) memcpy(scale_of(w, column, true), &block.min_scale, bytes);
        for (int at = 0; at < values; at += CUDA_CHUNK) {
            int group = at / info->group_values;
            if (has_records) put_record(w, column + at, &records[at / CUDA_CHUNK]);
            pack_codes(w, column + at, block.codes + at);
            pack_groups(w, column + at, block.group_scales + group, block.group_mins + group);
        }
        /* A zero byte may stand for a large scale, which could overflow. */
        for (int at = values; w->shape->block_bytes && at % CUDA_SLICE; at += CUDA_CHUNK)
            pack_groups(w, column + at, (int8_t[2]){0}, (uint8_t[2]){0});
    }
}

static void rescale(uint8_t *stored, scale_format format, double factor) {
    size_t bytes = (size_t)scale_bytes(format);
    uint32_t bits = 0;
    memcpy(&bits, stored, bytes);
    float value = (float)(scale_value(format, bits) * factor);
    bits = bytes == 4 ? float_bits(value) : (uint32_t)f16_from_float(value) >> (16 - 8 * bytes);
    memcpy(stored, &bits, bytes);
}

static void put_scales_in_units(const row_writer *w, double stretch) {
    scale_format format = w->info->scale_format;
    double factor = stretch * lift_of(w->shape) / (1 << w->info->scale_shift);
    for (int64_t column = 0; column < w->columns; column += scale_columns(w->shape)) {
        rescale(scale_of(w, column, false), format, factor);
        if (has_min_scale(w->info))
            rescale(scale_of(w, column, true), format, -stretch * (1 << CUDA_MIN_LIFT));
    }
}

/* ---- A side ---- */

uint8_t repack_side(const cuda_matrix *shape, const weight *source, const side_rows *from,
                    uint8_t *strip, float *longest) {
    enum { BIAS = 127, LEAST = 32, MOST = 253 };
    row_writer w = {shape, block_info_of(source->type), source->columns, strip, .side = from->side};
    bool has_floats = shape->codes == CODES_F16;
    for (w.g = 0; w.g < CUDA_SIDE && from->rows[w.g]; w.g++) {
        w.squares = 0;
        if (has_floats)
            measure_floats(&w, source->type, from->rows[w.g]);
        else
            pack_blocks(&w, from->rows[w.g]);
        *longest = fmaxf(*longest, (float)sqrt(w.squares));
    }
    int exponent = 0;
    frexp(w.least_unit, &exponent);
    int unit = (int)max64(LEAST, min64(exponent + BIAS, MOST));
    float stretch = ldexpf(1, BIAS - unit);
    for (w.g = 0; w.g < CUDA_SIDE && from->rows[w.g]; w.g++) {
        if (has_floats)
            pack_floats(&w, source->type, from->rows[w.g], stretch, from->keeps_remainders);
        else
            put_scales_in_units(&w, stretch);
    }
    return (uint8_t)unit;
}
