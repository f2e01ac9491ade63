#include "backends/cuda/repack.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"

enum { CELL = 16, WORDS = CUDA_CHUNK / 4, BYTE_ZERO = 128 };

/* ---- The shape ---- */

static cuda_layout layout_of(block_type type) {
    const block_info *info = block_info_of(type);
    if (info->code_table) return LAYOUT_TABLE4;
    if (info->codes_are_e4m3) return LAYOUT_E4M3;
    if (info->code_bits == 8) return LAYOUT_CODES8;
    if (info->code_bits) return (cuda_layout)(LAYOUT_CODES2 + info->code_bits - 2);
    return type == TYPE_F16 ? LAYOUT_F16 : type == TYPE_BF16 ? LAYOUT_BF16 : LAYOUT_F32;
}

static int low_bits(const block_info *info) {
    return info->code_bits == 8 ? 8 : info->code_bits < 4 ? 2 : 4;
}

static bool has_min_scale(const block_info *info) {
    return info->has_mins && !info->mins_are_zero_points;
}

static void describe_scales(const block_info *info, cuda_matrix *m) {
    cuda_scaling *s = &m->scaling;
    int bytes = scale_bytes(info->scale_format);
    s->wide_min_mask = has_min_scale(info) && bytes == 4 ? UINT32_MAX : 0;
    m->scales.bytes = has_min_scale(info) && !s->wide_min_mask ? 2 * bytes : bytes;
    m->scales.shift = __builtin_ctz(info->block_values / CUDA_CHUNK);
    s->scale_form = info->scale_format == SCALE_F16 ? SCALES_F16
                    : bytes == 1                    ? SCALES_EXPONENT
                                                    : SCALES_TOP_OF_F32;
    s->scale_pick = bytes == 4 ? 0x3210 : bytes == 2 ? 0x1044 : 0x0444;
    s->min_scale_pick = bytes == 4 ? 0x7654 : 0x3244;
    if (!has_min_scale(info)) s->min_scale_pick = info->has_mins ? s->scale_pick : 0x4444;
    s->zero = (float)(info->code_table ? BYTE_ZERO : info->code_zero);
    for (int i = 0; info->code_table && i < 16; i++)
        m->table[i / 4] |= (uint32_t)(info->code_table[i] + BYTE_ZERO) << i % 4 * 8;
}

static void describe_groups(const block_info *info, cuda_matrix *m) {
    cuda_scaling *s = &m->scaling;
    bool grouped = info->group_values < info->block_values;
    bool halved = info->group_values < CUDA_CHUNK;
    s->group_form = info->groups_are_e4m3      ? GROUPS_E4M3
                    : halved && info->has_mins ? GROUPS_NIBBLES
                                               : GROUPS_BYTES;
    if (grouped) m->groups.bytes = halved || info->has_mins ? 2 : 1;
    if (info->mins_are_zero_points) m->groups = (cuda_plane){.bytes = 1, .shift = m->scales.shift};
    if (s->wide_min_mask) m->groups = m->scales;
    for (int half = 0; half < 2; half++) {
        s->group_scale_at[half] = !grouped ? CUDA_NO_GROUP_SCALE : halved ? half : 0;
        s->group_min_at[half] = info->mins_are_zero_points    ? 0
                                : !grouped || !info->has_mins ? CUDA_NO_GROUP_MIN
                                : halved                      ? 2 + half
                                                              : 1;
    }
}

static void append_plane(cuda_matrix *m, cuda_plane *plane) {
    plane->start = m->strip_bytes;
    m->strip_bytes += (int32_t)divide_up(m->chunks, 1 << plane->shift) * CUDA_STRIP * plane->bytes;
}

cuda_matrix repack_shape(const weight *source) {
    const block_info *info = block_info_of(source->type);
    cuda_matrix m = {.layout = layout_of(source->type),
                     .rows = (int32_t)source->rows,
                     .chunks = (int32_t)divide_up(source->columns, CUDA_CHUNK)};
    int value_bits = info->code_bits ? low_bits(info) : 8 * info->block_bytes;
    m.strip_bytes = m.chunks * CUDA_STRIP * (CUDA_CHUNK / 8) * value_bits;
    if (!info->code_bits) return m;
    m.high_bits.bytes = CUDA_CHUNK / 8 * (info->code_bits - value_bits);
    describe_scales(info, &m);
    describe_groups(info, &m);
    append_plane(&m, &m.high_bits);
    append_plane(&m, &m.scales);
    append_plane(&m, &m.groups);
    if (m.groups.bytes == 0) m.groups = (cuda_plane){0}; /* it is read all the same */
    /* Whole cache lines, or as near as half a percent more bytes allows. */
    int64_t alignment = 128;
    while (alignment > CELL && round_up(m.strip_bytes, alignment) > m.strip_bytes * 1.005)
        alignment /= 2;
    m.strip_bytes = (int32_t)round_up(m.strip_bytes, alignment);
    return m;
}

/* ---- A row ---- */

typedef struct row_writer {
    const cuda_matrix *shape;
    const block_info *info;
    uint8_t *strip;
    int64_t row;    /* in the strip */
    double largest; /* of the finite numbers that the kernels would round to f16 */
} row_writer;

static uint8_t *cell_of(const row_writer *w, cuda_plane plane, int64_t index) {
    return w->strip + plane.start + ((index >> plane.shift) * CUDA_STRIP + w->row) * plane.bytes;
}

static void put_values(const row_writer *w, int64_t index, const void *from, int bytes) {
    memcpy(cell_of(w, (cuda_plane){.bytes = bytes}, index), from, (size_t)bytes);
}

static void note_size(row_writer *w, double value) {
    if (fabs(value) > w->largest && isfinite(value)) w->largest = fabs(value);
}

static void pack_floats(row_writer *w, const uint8_t *from, size_t bytes) {
    size_t whole = bytes / CELL;
    for (size_t i = 0; i < whole; i++) put_values(w, (int64_t)i, from + i * CELL, CELL);
    if (bytes % CELL)
        memcpy(cell_of(w, (cuda_plane){.bytes = CELL}, (int64_t)whole), from + whole * CELL,
               bytes % CELL);
    if (w->shape->layout == LAYOUT_F16) return;
    /* Both other types have their exponent in their last two bytes. */
    uint16_t largest = 0;
    size_t step = (size_t)w->info->block_bytes;
    for (size_t at = step - 2; at < bytes; at += step) {
        uint16_t top;
        memcpy(&top, from + at, sizeof top);
        top &= 0x7fff;
        if (top > largest && top < 0x7f80) largest = top;
    }
    note_size(w, float_from_bf16(largest));
}

/* `bits` bits of each code, from bit `first` up, into as many words. */
static inline void gather_bits(const uint32_t codes[WORDS], int first, int bits, uint32_t *out) {
    memset(out, 0, bits * sizeof *out);
    for (int w = 0; w < WORDS; w++) {
        uint32_t taken = codes[w] >> first & 0x01010101U * ((1U << bits) - 1);
        int each = WORDS / bits;
        if (bits == 4)
            out[w % 4] |= taken << w / 4 * 4;
        else
            out[w / each] |= taken << w % each * bits;
    }
}

static void pack_codes(const row_writer *w, int64_t chunk, const uint8_t *from) {
    const cuda_matrix *m = w->shape;
    uint32_t codes[WORDS], packed[4] = {0};
    memcpy(codes, from, sizeof codes);
    for (int i = 0; i < WORDS; i++)
        codes[i] = (codes[i] & 0xff0000ffU) | (codes[i] >> 8 & 0xff00) | (codes[i] & 0xff00) << 8;
    int low = low_bits(w->info);
    if (low == 8) {
        put_values(w, 2 * chunk, codes, CELL);
        put_values(w, 2 * chunk + 1, codes + 4, CELL);
    } else if (low == 2) {
        gather_bits(codes, 0, 2, packed);
        put_values(w, chunk, packed, CELL / 2);
    } else if (m->layout == LAYOUT_TABLE4) {
        for (int i = 0; i < WORDS; i++) {
            uint32_t pairs = (codes[i] | codes[i] >> 4) & 0x00ff00ffU;
            packed[i / 2] |= ((pairs | pairs >> 8) & 0xffff) << i % 2 * 16;
        }
        put_values(w, chunk, packed, CELL);
    } else {
        gather_bits(codes, 0, 4, packed);
        put_values(w, chunk, packed, CELL);
    }
    if (m->high_bits.bytes == 0) return;
    if (m->high_bits.bytes == 4)
        gather_bits(codes, low, 1, packed);
    else
        gather_bits(codes, low, 2, packed);
    memcpy(cell_of(w, m->high_bits, chunk), packed, (size_t)m->high_bits.bytes);
}

static void pack_groups(const row_writer *w, int64_t chunk, const int8_t *scales,
                        const uint8_t *mins) {
    const cuda_scaling *s = &w->shape->scaling;
    uint8_t *cell = cell_of(w, w->shape->groups, chunk);
    for (int i = 0; i <= (w->info->group_values < CUDA_CHUNK); i++) {
        if (s->group_form == GROUPS_NIBBLES) {
            cell[i] = (uint8_t)(scales[i] | mins[i] << 4);
            continue;
        }
        if (s->group_scale_at[i] != CUDA_NO_GROUP_SCALE)
            cell[i] = (uint8_t)(scales[i] + (s->group_form == GROUPS_E4M3 ? 0 : BYTE_ZERO));
        if (s->group_min_at[i] != CUDA_NO_GROUP_MIN) cell[s->group_min_at[i]] = mins[i];
    }
}

/* The kernels read these floats without looking for NaN. */
static bool has_e4m3_nan(const void *bytes, int count) {
    return memchr(bytes, 0x7f, (size_t)count) || memchr(bytes, 0xff, (size_t)count);
}

/* The factors are those of half_scaling in matrix.cuh. */
static void measure_block(row_writer *w, const unpacked_block *block, int groups) {
    const block_info *info = w->info;
    float group_scale = 0;
    int group_min = 0;
    for (int i = 0; i < groups; i++) {
        int8_t stored = block->group_scales[i];
        float size =
            fabsf(info->groups_are_e4m3 ? float_from_e4m3((uint8_t)stored) : (float)stored);
        if (size > group_scale) group_scale = size;
        if (block->group_mins[i] > group_min) group_min = block->group_mins[i];
    }
    note_size(w, (info->codes_are_e4m3 ? 0x1p8 : 0x1p24) * group_scale *
                     scale_value(info->scale_format, block->scale));
    if (info->has_mins)
        note_size(w, (double)group_min * scale_value(info->scale_format, block->min_scale));
}

/* The row may end after the first `values` of it. */
static void pack_block(row_writer *w, const uint8_t *from, int64_t first_chunk, int values) {
    const block_info *info = w->info;
    int groups = (int)divide_up(values, info->group_values);
    unpacked_block block;
    block_unpack(info, from, &block);
    if ((info->codes_are_e4m3 && has_e4m3_nan(block.codes, values)) ||
        (info->groups_are_e4m3 && has_e4m3_nan(block.group_scales, groups)))
        block.scale = float_bits(NAN);
    measure_block(w, &block, groups);
    size_t bytes = (size_t)scale_bytes(info->scale_format);
    uint8_t *scales = cell_of(w, w->shape->scales, first_chunk);
    memcpy(scales, &block.scale, bytes);
    if (has_min_scale(info))
        memcpy(bytes == 4 ? cell_of(w, w->shape->groups, first_chunk) : scales + bytes,
               &block.min_scale, bytes);
    for (int at = 0; at < values; at += CUDA_CHUNK) {
        int64_t chunk = first_chunk + at / CUDA_CHUNK;
        int group = at / info->group_values;
        pack_codes(w, chunk, block.codes + at);
        pack_groups(w, chunk, block.group_scales + group, block.group_mins + group);
    }
}

/* ---- A strip ---- */

/* The least power of two that brings `largest` under 2^15, within what the kernels can invert. */
static uint8_t unit_for(double largest) {
    enum { BIAS = 127, LEAST = 32, MOST = 253 };
    int exponent = 15;
    if (largest > 0) frexp(largest, &exponent);
    return (uint8_t)max64(LEAST, min64(exponent - 15 + BIAS, MOST));
}

uint8_t repack_strip(const cuda_matrix *shape, const weight *source, row_run rows, int64_t count,
                     uint8_t *strip) {
    const block_info *info = block_info_of(source->type);
    row_writer w = {shape, info, strip, .largest = 0};
    memset(strip, 0, (size_t)shape->strip_bytes);
    for (; w.row < count; w.row++) {
        const uint8_t *from = rows.data + w.row * rows.stride;
        if (!info->code_bits) pack_floats(&w, from, weight_row_bytes(source));
        for (int64_t at = 0; info->code_bits && at < source->columns; at += info->block_values) {
            pack_block(&w, from, at / CUDA_CHUNK,
                       (int)min64(info->block_values, source->columns - at));
            from += info->block_bytes;
        }
    }
    return unit_for(w.largest);
}
