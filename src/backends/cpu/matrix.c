#include "backends/cpu/matrix.h"

#include <math.h>
#include <string.h>

#include "backends/cpu/prefetch.h"
#include "base/error.h"
#include "base/half.h"

/* A task repacks about this much and then releases it, which bounds the peak of resident memory. */
enum { TASK_BYTES = 2 << 20 };

static scaling scaling_of(const block_info *type, int64_t columns) {
    if (type->groups_are_e4m3) return SCALING_GROUP_FLOAT;
    if (type->code_table)
        return type->scale_format == SCALE_EXPONENT ? SCALING_CHUNK_EXPONENT : SCALING_CHUNK_TABLE;
    if (type->block_values == STRIP_COLUMNS)
        return type->has_mins ? SCALING_GROUP_MINIMUM : SCALING_GROUP;
    if (!type->has_mins) return SCALING_CHUNK;
    bool is_paired = type->code_bits == 4 && type->block_values > CHUNK_COLUMNS &&
                     columns % (2 * CHUNK_COLUMNS) == 0;
    return is_paired ? SCALING_PAIR_MINIMUM : SCALING_CHUNK_MINIMUM;
}

static element_type element_of(block_type type) {
    if (type == TYPE_F32) return ELEMENT_F32;
    if (type == TYPE_F16) return ELEMENT_F16;
    return type == TYPE_BF16 ? ELEMENT_BF16 : ELEMENT_FP8;
}

/* Of one row, over that many columns of a strip. */
static size_t packed_bytes(const packed_matrix *m, int columns) {
    block_type id = m->source->type;
    const block_info *type = m->type;
    if (m->form == INPUT_SHORTS) return columns ? sizeof(float) + 2 * round_up(columns, 2) : 0;
    if (block_type_is_low_bit(id))
        return low_bit_row_bytes(low_bit_format_of(id), columns / CHUNK_COLUMNS);
    if (!type->code_bits) return (size_t)columns * type->block_bytes;
    if (!columns) return 0;
    return strip_scale_bytes(type, columns / CHUNK_COLUMNS) + (size_t)columns / 8 * type->code_bits;
}

lathe_status matrix_describe(const weight *source, const cpu_kernels *kernels, packed_matrix *out,
                             lathe_error *error) {
    const block_info *type = block_info_of(source->type);
    packed_matrix m = {.source = source,
                       .kernels = kernels,
                       .type = type,
                       .columns = source->columns,
                       .reading = {USUAL_DISTANCE, USUAL_DISTANCE},
                       .panels = divide_up(source->rows, kernels->panel_rows)};
    if (type->code_bits && source->columns % CHUNK_COLUMNS != 0)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s has %lld columns, and a matrix of %s needs a multiple of 32", source->name,
                    (long long)source->columns, type->name);
    if (kernels->multiply_shorts && (source->type == TYPE_F16 || source->type == TYPE_BF16 ||
                                     (source->type == TYPE_F32 && source->may_be_rounded))) {
        m.form = INPUT_SHORTS;
    } else if (!type->code_bits || type->codes_are_e4m3) {
        m.form = INPUT_FLOATS;
        m.element = element_of(source->type);
    } else if (block_type_is_low_bit(source->type)) {
        m.form = INPUT_INTERLEAVED;
        m.multiply = kernels->multiply_low_bit[source->type];
        low_bit_make_tables();
    } else {
        scaling kind = scaling_of(type, source->columns);
        m.form = scaling_has_groups(kind)       ? INPUT_STRIPS
                 : kind == SCALING_PAIR_MINIMUM ? INPUT_PAIRS
                                                : INPUT_CHUNKS;
        if (kind == SCALING_GROUP || kind == SCALING_GROUP_MINIMUM)
            m.columns = round_up(m.columns, STRIP_COLUMNS);
        m.multiply = kernels->multiply_quantised[kind][type->code_bits];
        if (!m.multiply)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "the CPU has no kernel for %s, the type of %s", type->name, source->name);
    }
    m.strip_bytes = kernels->panel_rows * packed_bytes(&m, STRIP_COLUMNS);
    m.panel_bytes = m.columns / STRIP_COLUMNS * m.strip_bytes +
                    kernels->panel_rows * packed_bytes(&m, (int)(m.columns % STRIP_COLUMNS));
    *out = m;
    return LATHE_OK;
}

/* One row's place in a run of vectors. */
typedef struct lane {
    uint8_t *at;
    size_t stride;
} lane;

static inline void put_word(lane to, int vector, uint32_t word) {
    memcpy(to.at + vector * to.stride, &word, sizeof word);
}

static inline void put_six_bit_steps(lane to, int vector, const uint32_t steps[4]) {
    put_word(to, vector, steps[0] | (steps[3] << 6 & 0xc0c0c0c0U));
    put_word(to, vector + 1, steps[1] | (steps[3] << 4 & 0xc0c0c0c0U));
    put_word(to, vector + 2, steps[2] | (steps[3] << 2 & 0xc0c0c0c0U));
}

static inline void put_chunk(lane to, const uint8_t *codes, int bits) {
    uint32_t steps[CHUNK_STEPS];
    memcpy(steps, codes, sizeof steps);
    if (bits == 8) {
        for (int i = 0; i < CHUNK_STEPS; i++) put_word(to, i, steps[i]);
    } else if (bits == 2) {
        for (int i = 0; i < CHUNK_STEPS; i += 4)
            put_word(to, i / 4,
                     steps[i] | steps[i + 1] << 2 | steps[i + 2] << 4 | steps[i + 3] << 6);
    } else if (bits == 3) {
        uint32_t tops[3] = {steps[6] << 6 & 0xc0c0c0c0U, steps[7] << 6 & 0xc0c0c0c0U,
                            (steps[6] & 0x04040404U) << 4 | (steps[7] & 0x04040404U) << 5};
        for (int i = 0; i < 3; i++) put_word(to, i, steps[2 * i] | steps[2 * i + 1] << 3 | tops[i]);
    } else if (bits == 6) {
        put_six_bit_steps(to, 0, steps);
        put_six_bit_steps(to, 3, steps + 4);
    } else {
        uint32_t low = bits == 4 ? ~0U : 0x0f0f0f0fU;
        for (int i = 0; i < 4; i++)
            put_word(to, i, (steps[2 * i] & low) | (steps[2 * i + 1] & low) << 4);
        if (bits == 4) return;
        uint32_t fifth = 0;
        for (int i = 0; i < CHUNK_STEPS; i++) fifth |= (steps[i] >> 4 & 0x01010101U) << i;
        put_word(to, 4, fifth);
    }
}

static inline lane put_chunks(lane to, const uint8_t *codes, int chunks, int bits) {
    for (int c = 0; c < chunks; c++, to.at += to.stride * bits)
        put_chunk(to, codes + c * CHUNK_COLUMNS, bits);
    return to;
}

/* The kernels split even bytes from odd ones, which leaves neighbouring groups paired. */
static uint32_t four_groups(const void *groups) {
    const uint8_t *g = groups;
    return g[0] | (uint32_t)g[2] << 8 | (uint32_t)g[1] << 16 | (uint32_t)g[3] << 24;
}

/* `groups` is where the strip's group scales start. */
static void put_group_scales(const packed_matrix *m, const unpacked_block *block, int chunks,
                             int row, uint8_t *groups) {
    size_t rows = (size_t)m->kernels->panel_rows;
    lane to = {groups + 4 * row, 4 * rows};
    if (m->type->code_table) {
        for (int i = 0; i < chunks * CHUNK_COLUMNS / m->type->group_values; i++)
            groups[i * rows + row] = (uint8_t)block->group_scales[i];
    } else if (m->type->group_values == 16) {
        for (int i = 0; i < 4; i++)
            put_word(to, i,
                     four_groups(block->group_scales + 4 * i) |
                         four_groups(block->group_mins + 4 * i) << 4);
    } else {
        uint32_t steps[4] = {four_groups(block->group_scales), four_groups(block->group_scales + 4),
                             four_groups(block->group_mins), four_groups(block->group_mins + 4)};
        put_six_bit_steps(to, 0, steps);
    }
}

/* Writes one row's entry of scale[row]; returns the end of that array. */
static inline uint8_t *put_scale(uint8_t *scales, size_t rows, int row, uint32_t bits, int bytes) {
    if (bytes == 2)
        memcpy(scales + 2 * row, &bits, 2);
    else if (bytes == 4)
        memcpy(scales + 4 * row, &bits, 4);
    else
        scales[row] = (uint8_t)bits;
    return scales + bytes * rows;
}

/* The kernels would read an 8-bit NaN as a number, so it spoils its block's scale instead. */
static uint32_t scale_unless_nan(uint32_t scale, const void *e4m3, int count) {
    bool has_nan = false;
    for (int i = 0; i < count; i++) has_nan |= (((const uint8_t *)e4m3)[i] & 0x7f) == 0x7f;
    return has_nan ? float_bits(NAN) : scale;
}

static void repack_quantised_row(const packed_matrix *m, const uint8_t *source, int chunks, int row,
                                 uint8_t *restrict strip) {
    const block_info *type = m->type;
    int block_chunks = type->block_values / CHUNK_COLUMNS, bytes = scale_bytes(type->scale_format);
    size_t rows = (size_t)m->kernels->panel_rows;
    uint8_t *scales = strip;
    lane codes = {strip + rows * strip_scale_bytes(type, chunks) + 4 * row, 4 * rows};
    for (int first = 0; first < chunks; first += block_chunks, source += type->block_bytes) {
        int count = (int)min64(block_chunks, chunks - first);
        unpacked_block block;
        block_unpack(type, source, &block);
        if (type->groups_are_e4m3)
            block.scale = scale_unless_nan(block.scale, block.group_scales, 2 * count);
        scales = put_scale(scales, rows, row, block.scale, bytes);
        if (type->mins_are_zero_points)
            scales = put_scale(scales, rows, row, block.group_mins[0], 1);
        else if (type->has_mins)
            scales = put_scale(scales, rows, row, block.min_scale, bytes);
        if (type->group_values < type->block_values)
            put_group_scales(m, &block, count, row, scales);
        switch (type->code_bits) { /* a constant width gives each its own straight code */
        case 2: codes = put_chunks(codes, block.codes, count, 2); break;
        case 3: codes = put_chunks(codes, block.codes, count, 3); break;
        case 4: codes = put_chunks(codes, block.codes, count, 4); break;
        case 5: codes = put_chunks(codes, block.codes, count, 5); break;
        case 6: codes = put_chunks(codes, block.codes, count, 6); break;
        default: codes = put_chunks(codes, block.codes, count, 8); break;
        }
    }
}

static void repack_fp8_row(const packed_matrix *m, const uint8_t *source, int columns, int row,
                           uint8_t *restrict strip) {
    size_t rows = (size_t)m->kernels->panel_rows;
    for (int first = 0; first < columns; first += FP8_BLOCK_COLUMNS) {
        unpacked_block block;
        block_unpack(m->type, source, &block);
        source += m->type->block_bytes;
        int count = (int)min64(FP8_BLOCK_COLUMNS, columns - first);
        strip = put_scale(strip, rows, row, scale_unless_nan(block.scale, block.codes, count), 4);
        for (int c = 0; c < count; c += 2, strip += 2 * rows)
            memcpy(strip + 2 * row, block.codes + c, 2);
    }
}

static void repack_float_row(const packed_matrix *m, const uint8_t *source, int columns, int row,
                             uint8_t *strip) {
    size_t rows = (size_t)m->kernels->panel_rows;
    if (m->element == ELEMENT_F32)
        for (int c = 0; c < columns; c++) memcpy(strip + 4 * (c * rows + row), source + 4 * c, 4);
    else
        for (int c = 0; c < columns; c++) memcpy(strip + 2 * (c * rows + row), source + 2 * c, 2);
}

static void repack_short_row(const packed_matrix *m, const uint8_t *source, int columns, int row,
                             uint8_t *strip) {
    size_t rows = (size_t)m->kernels->panel_rows;
    float values[STRIP_COLUMNS];
    int16_t codes[STRIP_COLUMNS];
    block_decode(m->source->type, source, values, columns);
    float scale = m->kernels->round_to_shorts(WEIGHT_LIMITS, values, columns, codes);
    strip = put_scale(strip, rows, row, float_bits(scale), 4);
    for (int c = 0; c < columns; c += 2) memcpy(strip + 2 * c * rows + 4 * row, codes + c, 4);
}

/* `scratch` has room for a panel of the source's rows. Lanes past the last row repeat it. */
static void repack_panel(const packed_matrix *m, int64_t panel, uint8_t *scratch, uint8_t *strip) {
    int rows = m->kernels->panel_rows;
    size_t row_bytes = weight_row_bytes(m->source);
    size_t row_strip_bytes = block_row_bytes(m->source->type, STRIP_COLUMNS);
    int64_t count = min64(rows, m->source->rows - panel * rows);
    row_run sources = weight_rows(m->source, panel * rows, count, scratch);
    for (int64_t s = 0; s * STRIP_COLUMNS < m->columns; s++, strip += m->strip_bytes) {
        int columns = (int)min64(STRIP_COLUMNS, m->columns - s * STRIP_COLUMNS);
        for (int row = 0; row < rows; row++) {
            const uint8_t *from =
                sources.data + min64(row, count - 1) * sources.stride + s * row_strip_bytes;
            /* A row touches every line of its strip, and each miss would stall the stores. */
            for (size_t at = 0; at < row_strip_bytes; at += CACHE_LINE) {
                prefetch_near(strip, m->strip_bytes + row * row_strip_bytes + at);
                prefetch(from, rows * row_bytes + at);
            }
            if (m->form == INPUT_INTERLEAVED)
                low_bit_repack_row(m->source->type, from, columns / CHUNK_COLUMNS, row, rows,
                                   strip);
            else if (m->form == INPUT_SHORTS)
                repack_short_row(m, from, columns, row, strip);
            else if (m->form != INPUT_FLOATS)
                repack_quantised_row(m, from, columns / CHUNK_COLUMNS, row, strip);
            else if (m->element == ELEMENT_FP8)
                repack_fp8_row(m, from, columns, row, strip);
            else
                repack_float_row(m, from, columns, row, strip);
        }
    }
}

const uint8_t *matrix_panel(const packed_matrix *m, int64_t panel, uint8_t *scratch) {
    if (m->data) return m->data + panel * m->panel_bytes;
    repack_panel(m, panel, scratch + m->panel_bytes, scratch);
    return scratch;
}

typedef struct repack_job {
    const workspace *workspace;
    const packed_matrix *matrices;
    int64_t parts; /* that each matrix is cut into */
} repack_job;

static void repack_task(void *context, int64_t task, int thread) {
    const repack_job *job = context;
    const packed_matrix *m = &job->matrices[task / job->parts];
    int64_t part = task % job->parts, rows = m->kernels->panel_rows;
    int64_t first = m->panels * part / job->parts, end = m->panels * (part + 1) / job->parts;
    if (first == end) return;
    for (int64_t panel = first; panel < end; panel++)
        repack_panel(m, panel, workspace_scratch(job->workspace, thread),
                     m->data + panel * m->panel_bytes);
    weight_release_rows(m->source, first * rows, min64(end * rows, m->source->rows) - first * rows);
}

void matrix_repack(const workspace *w, const packed_matrix *matrices, int count) {
    int64_t parts = divide_up((int64_t)weight_bytes(matrices->source), TASK_BYTES);
    repack_job job = {w, matrices, max64(parts, divide_up(w->threads, count))};
    thread_pool_run(w->pool, count * job.parts, repack_task, &job);
    /* Faults map their neighbours too, so some pages came back after their task released them. */
    for (int i = 0; i < count; i++)
        weight_release_rows(matrices[i].source, 0, matrices[i].source->rows);
}
