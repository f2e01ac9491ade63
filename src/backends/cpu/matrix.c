#include "backends/cpu/matrix.h"

#include <string.h>

#include "backends/cpu/prefetch.h"
#include "base/error.h"

/* A task repacks about this much and then releases it, which bounds the peak of resident memory. */
enum { TASK_BYTES = 2 << 20 };

lathe_status matrix_describe(const weight *source, const cpu_kernels *kernels, packed_matrix *out,
                             lathe_error *error) {
    const block_info *type = block_info_of(source->type);
    *out = (packed_matrix){
        .source = source,
        .kernels = kernels,
        .code_bits = type->code_bits,
        .panels = divide_up(source->rows, kernels->panel_rows),
        .strip_bytes = kernels->panel_rows * block_row_bytes(source->type, STRIP_COLUMNS),
        .panel_bytes = kernels->panel_rows * block_row_bytes(source->type, source->columns),
    };
    if (!type->code_bits) {
        out->form = INPUT_FLOATS;
        out->element = source->type == TYPE_F32   ? ELEMENT_F32
                       : source->type == TYPE_F16 ? ELEMENT_F16
                                                  : ELEMENT_BF16;
        return LATHE_OK;
    }
    if (type->block_values == CHUNK_COLUMNS) {
        out->form = INPUT_CHUNKS;
        out->scaling = type->has_mins                           ? SCALING_CHUNK_MINIMUM
                       : (type->scale_format == SCALE_EXPONENT) ? SCALING_CHUNK_EXPONENT
                                                                : SCALING_CHUNK;
    } else {
        out->form = INPUT_STRIPS;
        out->scaling = type->has_mins ? SCALING_GROUP_MINIMUM : SCALING_GROUP;
    }
    if (kernels->multiply_quantised[out->scaling][out->code_bits]) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED, "the CPU has no kernel for %s, the type of %s",
                type->name, source->name);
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

static void put_group_scales(lane to, const unpacked_block *block, bool has_minimums) {
    if (!has_minimums) {
        for (int i = 0; i < 4; i++) put_word(to, i, four_groups(block->group_scales + 4 * i));
        return;
    }
    uint32_t steps[4] = {four_groups(block->group_scales), four_groups(block->group_scales + 4),
                         four_groups(block->group_mins), four_groups(block->group_mins + 4)};
    put_six_bit_steps(to, 0, steps);
}

static void repack_quantised_row(const packed_matrix *m, const block_info *type,
                                 const uint8_t *source, int chunks, int row,
                                 uint8_t *restrict strip) {
    int block_chunks = type->block_values / CHUNK_COLUMNS;
    size_t rows = (size_t)m->kernels->panel_rows;
    uint8_t *scales = strip;
    lane codes = {strip + rows * scaling_bytes(m->scaling, chunks) + 4 * row, 4 * rows};
    for (int first = 0; first < chunks; first += block_chunks, source += type->block_bytes) {
        unpacked_block block;
        block_unpack(type, source, &block);
        if ((type->scale_format == SCALE_EXPONENT))
            scales[row] = (uint8_t)block.scale;
        else
            memcpy(scales + 2 * row, &block.scale, 2);
        if (type->has_mins) memcpy(scales + 2 * (rows + row), &block.min_scale, 2);
        scales += (type->has_mins ? 4 : (type->scale_format == SCALE_EXPONENT) ? 1 : 2) * rows;
        if (scaling_has_groups(m->scaling))
            put_group_scales((lane){scales + 4 * row, 4 * rows}, &block, type->has_mins);
        switch (m->code_bits) { /* a constant width gives each its own straight code */
        case 4: codes = put_chunks(codes, block.codes, block_chunks, 4); break;
        case 5: codes = put_chunks(codes, block.codes, block_chunks, 5); break;
        case 6: codes = put_chunks(codes, block.codes, block_chunks, 6); break;
        default: codes = put_chunks(codes, block.codes, block_chunks, 8); break;
        }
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

/* `scratch` has room for a panel. Lanes past the last row repeat it. */
static void repack_panel(const packed_matrix *m, int64_t panel, uint8_t *scratch, uint8_t *strip) {
    int rows = m->kernels->panel_rows;
    size_t row_bytes = m->panel_bytes / rows, row_strip_bytes = m->strip_bytes / rows;
    const block_info *type = block_info_of(m->source->type);
    const uint8_t *sources[MAX_PANEL_ROWS];
    for (int row = 0; row < rows; row++)
        sources[row] = weight_row(m->source, min64(panel * rows + row, m->source->rows - 1),
                                  scratch + row * row_bytes);
    for (int64_t s = 0; s * STRIP_COLUMNS < m->source->columns; s++, strip += m->strip_bytes) {
        int columns = (int)min64(STRIP_COLUMNS, m->source->columns - s * STRIP_COLUMNS);
        for (int row = 0; row < rows; row++) {
            const uint8_t *from = sources[row] + s * row_strip_bytes;
            /* A row touches every line of its strip, and each miss would stall the stores. */
            for (size_t at = 0; at < row_strip_bytes; at += CACHE_LINE) {
                prefetch_near(strip, m->strip_bytes + row * row_strip_bytes + at);
                prefetch(from, m->panel_bytes + at);
            }
            if (m->code_bits)
                repack_quantised_row(m, type, from, columns / CHUNK_COLUMNS, row, strip);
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
