#include "quant/packing.h"

#include <string.h>

#include "base/common.h"
#include "base/memory.h"

enum { WORD_BYTES = 4, WORD_BITS = 32, MXFP4_CODE_BYTES = 16, NVFP4_GROUP = 16, ORDERED_ROWS = 32 };

/* One call's work. In a gathered block of any type, the codes come last. */
typedef struct gathering {
    stored_matrix m;
    const block_info *info;
    int64_t first, step, count; /* of the file's rows */
    uint8_t *out;               /* [count][row_bytes] */
    size_t row_bytes, code_bytes, head_bytes;
} gathering;

static uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static int64_t file_row(const matrix_packing *s, int64_t row) {
    return s->first_row + row * (1 + s->skipped_rows);
}

static size_t stream_bytes(stored_matrix m) {
    return (size_t)m.columns / 8 * (size_t)block_info_of(m.type)->code_bits;
}

/* Value `index` of a stream whose words are `stride` bytes apart. */
static inline uint32_t stream_value(const uint8_t *words, size_t stride, int bits, int64_t index) {
    int64_t word = index * bits / WORD_BITS, shift = index * bits % WORD_BITS;
    uint32_t value = word_at(words + word * stride) >> shift;
    if (shift + bits > WORD_BITS)
        value |= word_at(words + (word + 1) * stride) << (WORD_BITS - shift);
    return value & ((1U << bits) - 1);
}

static int64_t awq_place(int64_t row) { return row / 8 * 8 + row % 8 / 2 + row % 2 * 4; }

/* ---- What comes before a block's codes ---- */

static const uint8_t *plane_row(const matrix_packing *s, group_plane p, int64_t row) {
    return p.data + row / s->group_rows * p.row_stride;
}

static uint8_t zero_point(const matrix_packing *s, int bits, int64_t row, int64_t group) {
    if (!s->zeros.data) return (uint8_t)(1 << (bits - 1));
    uint32_t zero = stream_value(s->zeros.data + group * s->zeros.group_stride, s->zeros.row_stride,
                                 bits, s->kind == PACKING_AWQ ? awq_place(row) : row);
    return (uint8_t)((zero + s->zeros_lack_one) & ((1U << bits) - 1));
}

/* The usual sizes compile to a move, not a call. */
static inline void copy_bytes(uint8_t *to, const void *from, int bytes) {
    if (bytes == 2)
        memcpy(to, from, 2);
    else if (bytes == 4)
        memcpy(to, from, 4);
    else
        memcpy(to, from, (size_t)bytes);
}

static void write_head(const gathering *g, int64_t row, const uint8_t *scale, int64_t group,
                       uint8_t *block) {
    const matrix_packing *s = g->m.packing;
    int bytes = scale_bytes(g->info->scale_format);
    if (g->m.type == TYPE_MXFP4) {
        *block = *scale;
    } else if (g->m.type == TYPE_FP8) {
        uint32_t bits = 0;
        memcpy(&bits, scale, (size_t)scale_bytes(s->fp8_scales));
        float value = scale_value(s->fp8_scales, bits);
        memcpy(block, &value, sizeof value);
    } else {
        copy_bytes(block, scale, bytes);
        if (g->info->mins_are_zero_points)
            block[bytes] = zero_point(s, g->info->code_bits, row, group);
        else
            copy_bytes(block + bytes, s->offsets + (scale - s->scales.data), bytes);
    }
}

static void gather_heads(const gathering *g, int64_t row, uint8_t *block) {
    const matrix_packing *s = g->m.packing;
    const uint8_t *scales = plane_row(s, s->scales, row);
    int64_t group = 0, group_end = s->group_columns;
    for (int64_t at = 0; at < g->m.columns; at += g->info->block_values) {
        if (at == group_end) {
            group++;
            group_end += s->group_columns;
        }
        write_head(g, row, scales + group * s->scales.group_stride, group, block);
        block += g->info->block_bytes;
    }
}

static void gather_nvfp4_heads(const gathering *g, int64_t row, uint8_t *block) {
    const matrix_packing *s = g->m.packing;
    const uint8_t *scales = plane_row(s, s->scales, row);
    float matrix_scale = s->matrix_scales ? s->matrix_scales[row / s->matrix_rows] : 1;
    for (int64_t at = 0; at < g->m.columns; at += g->info->block_values) {
        memcpy(block, &matrix_scale, sizeof(float));
        memcpy(block + sizeof(float), scales + at / NVFP4_GROUP,
               (size_t)min64(g->info->block_values, g->m.columns - at) / NVFP4_GROUP);
        block += g->info->block_bytes;
    }
}

/* ---- Codes ---- */

/* Byte i of a block holds columns i and i + 16. */
static void pair_halves(const uint8_t *restrict stream, uint8_t *restrict out) {
    for (int i = 0; i < MXFP4_CODE_BYTES / 2; i++) {
        uint8_t early = stream[i], late = stream[MXFP4_CODE_BYTES / 2 + i];
        out[2 * i] = (uint8_t)((early & 0x0f) | late << 4);
        out[2 * i + 1] = (uint8_t)(early >> 4 | (late & 0xf0));
    }
}

static void gather_stream(const gathering *g, int64_t row, uint8_t *block) {
    size_t length = stream_bytes(g->m);
    const uint8_t *stream = g->m.data + row * length;
    for (size_t at = 0; at < length; at += g->code_bytes, block += g->info->block_bytes) {
        uint8_t *codes = block + g->head_bytes;
        size_t bytes = (size_t)min64((int64_t)g->code_bytes, (int64_t)(length - at));
        if (g->m.type == TYPE_MXFP4)
            pair_halves(stream + at, codes);
        else
            memcpy(codes, stream + at, bytes);
        for (size_t i = 0; g->m.packing->codes_are_signed && i < bytes; i++) codes[i] ^= 0x80;
    }
}

/* Where word `word` of the first row's stream goes. */
static uint8_t *word_place(const gathering *g, size_t word) {
    uint32_t at = (uint32_t)word * WORD_BYTES, code_bytes = (uint32_t)g->code_bytes;
    return g->out + (size_t)(at / code_bytes + 1) * g->head_bytes + at;
}

static void gather_gptq(const gathering *g) {
    for (size_t word = 0; word < stream_bytes(g->m) / WORD_BYTES; word++) {
        const uint8_t *from = g->m.data + (word * g->m.packing->file_rows + g->first) * WORD_BYTES;
        uint8_t *to = word_place(g, word);
        for (int64_t i = 0; i < g->count; i++)
            memcpy(to + i * g->row_bytes, from + i * g->step * WORD_BYTES, WORD_BYTES);
    }
}

/* Swaps the `bits`-wide fields of `a` that `mask` leaves out with those of `b` that it covers. */
static inline void trade(uint32_t *a, uint32_t *b, int bits, uint32_t mask) {
    uint32_t difference = (*a >> bits ^ *b) & mask;
    *a ^= difference << bits;
    *b ^= difference;
}

static inline void transpose_nibbles(uint32_t words[8]) {
#pragma GCC unroll 3
    for (int apart = 4; apart > 0; apart /= 2) {
        uint32_t mask = UINT32_MAX / ((1U << 4 * apart) + 1); /* 0x0000ffff to 0x0f0f0f0f */
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            if (!(i & apart)) trade(&words[i], &words[i + apart], 4 * apart, mask);
    }
}

/* Eight columns' words become a word for each of eight rows, of which those wanted are kept. */
static void gather_awq(const gathering *g) {
    size_t column_bytes = (size_t)g->m.packing->file_rows / 2, row_bytes = g->row_bytes;
    size_t first = (size_t)g->first, step = (size_t)g->step, end = first + g->count * step;
    size_t word_count = (size_t)g->m.columns / 8;
    for (size_t word = 0; word < word_count; word++) {
        const uint8_t *columns = g->m.data + 8 * word * column_bytes;
        /* Columns are pages apart, where the processor does not look ahead by itself. */
        for (size_t c = 16; c < 24 && word + 2 < word_count; c++)
            __builtin_prefetch(columns + c * column_bytes + first / 2);
        uint8_t *to = word_place(g, word);
        for (size_t row = first; row < end;) {
            size_t start = row / 8 * 8;
            uint32_t words[8];
#pragma GCC unroll 8
            for (int c = 0; c < 8; c++) words[c] = word_at(columns + c * column_bytes + start / 2);
            transpose_nibbles(words);
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                if (start + i != row || row == end) continue;
                memcpy(to, &words[awq_place(i)], WORD_BYTES);
                to += row_bytes;
                row += step;
            }
        }
    }
}

/* Code by code. Neighbouring rows are taken together, as GPTQ keeps their words side by side. */
static void gather_in_order(const gathering *g) {
    const matrix_packing *s = g->m.packing;
    bool is_gptq = s->kind == PACKING_GPTQ;
    size_t row_stride = is_gptq ? WORD_BYTES : stream_bytes(g->m);
    size_t word_stride = is_gptq ? (size_t)s->file_rows * WORD_BYTES : WORD_BYTES;
    const uint8_t *first = g->m.data + g->first * row_stride;
    int bits = g->info->code_bits;
    for (int64_t at = 0; at < g->m.columns; at += 8) {
        uint8_t *to = g->out + (at / g->info->block_values + 1) * g->head_bytes + at / 8 * bits;
        for (int64_t row = 0; row < g->count; row += ORDERED_ROWS) {
            int64_t count = min64(ORDERED_ROWS, g->count - row);
            uint64_t eights[ORDERED_ROWS] = {0};
            for (int c = 0; c < 8; c++) {
                int64_t column = s->column_order[at + c];
                const uint8_t *words = first + row * g->step * row_stride;
                for (int64_t i = 0; i < count; i++, words += g->step * row_stride)
                    eights[i] |= (uint64_t)stream_value(words, word_stride, bits, column)
                                 << c * bits;
            }
            for (int64_t i = 0; i < count; i++)
                copy_bytes(to + (row + i) * g->row_bytes, &eights[i], bits);
        }
    }
}

static void gather_transposed(const gathering *g) {
    int bytes = g->info->block_bytes;
    for (int64_t column = 0; column < g->m.columns; column++) {
        const uint8_t *from = g->m.data + (column * g->m.packing->file_rows + g->first) * bytes;
        for (int64_t i = 0; i < g->count; i++)
            copy_bytes(g->out + i * g->row_bytes + column * bytes, from + i * g->step * bytes,
                       bytes);
    }
}

/* ---- APR's blocks, and Ollama's first MXFP4 ---- */

static void gather_neighbours(const gathering *g) {
    for (int64_t i = 0; i < g->count; i++) {
        const uint8_t *from = g->m.data + (g->first + i * g->step) * g->row_bytes;
        uint8_t *to = g->out + i * g->row_bytes;
        for (size_t at = 0; at < g->row_bytes; at += (size_t)g->info->block_bytes) {
            memcpy(to + at, from + at, g->head_bytes);
            pair_halves(from + at + g->head_bytes, to + at + g->head_bytes);
        }
    }
}

/* An f16 scale times a 6-bit one is exact as a float. */
static void gather_flat_q4_k(const gathering *g) {
    enum { GROUP = 32, GROUPS = 8 };
    const block_info *q4_k = block_info_of(TYPE_Q4_K);
    int64_t row_groups = g->m.columns / GROUP, unpacked = -1;
    unpacked_block block = {0};
    uint8_t *to = g->out;
    for (int64_t i = 0; i < g->count * row_groups; i++, to += g->info->block_bytes) {
        int64_t place = (g->first + i / row_groups * g->step) * row_groups + i % row_groups;
        int64_t group = place % GROUPS;
        if (unpacked != place / GROUPS)
            block_unpack(q4_k, g->m.data + place / GROUPS * q4_k->block_bytes, &block);
        unpacked = place / GROUPS;
        float head[2] = {scale_value(SCALE_F16, block.scale) * (float)block.group_scales[group],
                         -scale_value(SCALE_F16, block.min_scale) * (float)block.group_mins[group]};
        memcpy(to, head, sizeof head);
        const uint8_t *codes = block.codes + group * GROUP;
        for (int j = 0; j < GROUP / 2; j++)
            to[sizeof head + j] = (uint8_t)(codes[2 * j] | codes[2 * j + 1] << 4);
    }
}

/* ---- GGUF's NVFP4 ---- */

static size_t gguf_nvfp4_row_bytes(stored_matrix m) {
    return (size_t)m.columns / GGUF_NVFP4_VALUES * GGUF_NVFP4_BYTES;
}

/* The low nibbles of eight bytes, as a stream. */
static inline uint64_t join_nibbles(uint64_t bytes) {
    bytes &= 0x0f0f0f0f0f0f0f0fU;
    bytes = (bytes | bytes >> 4) & 0x00ff00ff00ff00ffU;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffffU;
    return (uint32_t)(bytes | bytes >> 16);
}

/* Byte j of a group holds columns j and j + 8. A scale has no sign, and its NaN stands for zero. */
static void gather_gguf_nvfp4(const gathering *g) {
    enum { GROUPS = GGUF_NVFP4_VALUES / NVFP4_GROUP };
    const matrix_packing *s = g->m.packing;
    for (int64_t i = 0; i < g->count; i++) {
        int64_t row = g->first + i * g->step;
        const uint8_t *from = g->m.data + row * gguf_nvfp4_row_bytes(g->m);
        float matrix_scale = s->matrix_scales ? s->matrix_scales[row / s->matrix_rows] : 1;
        uint8_t *block = g->out + i * g->row_bytes;
        for (int64_t at = 0; at < g->m.columns; at += BLOCK_MAX_VALUES) {
            int64_t groups = min64(BLOCK_MAX_VALUES, g->m.columns - at) / NVFP4_GROUP;
            if (groups < BLOCK_MAX_GROUPS) memset(block, 0, (size_t)g->info->block_bytes);
            memcpy(block, &matrix_scale, sizeof matrix_scale);
            for (int group = 0; group < groups; group += GROUPS, from += GGUF_NVFP4_BYTES)
                for (int j = 0; j < GROUPS; j++) {
                    uint64_t codes;
                    memcpy(&codes, from + GROUPS + j * sizeof codes, sizeof codes);
                    codes = join_nibbles(codes) | join_nibbles(codes >> 4) << 32;
                    memcpy(block + g->head_bytes + (group + j) * sizeof codes, &codes,
                           sizeof codes);
                    block[sizeof matrix_scale + group + j] = from[j] == 0x7f ? 0 : from[j] & 0x7f;
                }
            block += g->info->block_bytes;
        }
    }
}

/* ---- Rows ---- */

static void gather_quantised(const gathering *g) {
    const matrix_packing *s = g->m.packing;
    for (int64_t i = 0; i < g->count; i++) {
        int64_t row = g->first + i * g->step;
        uint8_t *blocks = g->out + i * g->row_bytes;
        if (g->m.columns % g->info->block_values)
            memset(blocks + g->row_bytes - g->info->block_bytes, 0, (size_t)g->info->block_bytes);
        (g->m.type == TYPE_NVFP4 ? gather_nvfp4_heads : gather_heads)(g, row, blocks);
        if (s->kind == PACKING_STREAMS && !s->column_order) gather_stream(g, row, blocks);
    }
    if (s->column_order)
        gather_in_order(g);
    else if (s->kind == PACKING_GPTQ)
        gather_gptq(g);
    else if (s->kind == PACKING_AWQ)
        gather_awq(g);
}

row_run packing_rows(stored_matrix m, int64_t first, int64_t count, uint8_t *scratch) {
    gathering g = {.m = m,
                   .info = block_info_of(m.type),
                   .first = file_row(m.packing, first),
                   .step = 1 + m.packing->skipped_rows,
                   .count = count,
                   .row_bytes = block_row_bytes(m.type, m.columns)};
    if (m.packing->kind == PACKING_BLOCKS)
        return (row_run){m.data + g.first * g.row_bytes, g.step * g.row_bytes};
    g.out = scratch;
    g.code_bytes = (size_t)g.info->block_values / 8 * (size_t)g.info->code_bits;
    g.head_bytes = (size_t)g.info->block_bytes - g.code_bytes;
    switch (m.packing->kind) {
    case PACKING_TRANSPOSED: gather_transposed(&g); break;
    case PACKING_NEIGHBOURS: gather_neighbours(&g); break;
    case PACKING_FLAT_Q4_K: gather_flat_q4_k(&g); break;
    case PACKING_GGUF_NVFP4: gather_gguf_nvfp4(&g); break;
    default: gather_quantised(&g);
    }
    return (row_run){scratch, g.row_bytes};
}

bool packing_is_centred(stored_matrix m, int64_t count) {
    const matrix_packing *s = m.packing;
    int bits = block_info_of(m.type)->code_bits;
    for (int64_t group = 0; s->zeros.data && group * s->group_columns < m.columns; group++)
        for (int64_t row = 0; row < count; row++)
            if (zero_point(s, bits, file_row(s, row), group) != 1 << (bits - 1)) return false;
    return true;
}

void packing_release(stored_matrix m, int64_t first, int64_t count, bool all) {
    const matrix_packing *s = m.packing;
    if (s->kind == PACKING_NEIGHBOURS || s->kind == PACKING_FLAT_Q4_K) {
        size_t bytes = block_row_bytes(s->kind == PACKING_FLAT_Q4_K ? TYPE_Q4_0 : m.type,
                                       m.columns); /* on average */
        int64_t start = file_row(s, first), end = file_row(s, first + count - 1) + 1;
        region_release_file_pages(m.data + start * bytes, (end - start) * bytes);
        return;
    }
    size_t row_bytes = s->kind == PACKING_GGUF_NVFP4 ? gguf_nvfp4_row_bytes(m)
                       : block_info_of(m.type)->code_bits && s->kind != PACKING_BLOCKS
                           ? stream_bytes(m)
                           : block_row_bytes(m.type, m.columns);
    if (s->kind != PACKING_BLOCKS && s->kind != PACKING_STREAMS && s->kind != PACKING_GGUF_NVFP4) {
        if (!all) return;
        region_release_file_pages(m.data, s->file_rows * row_bytes);
        if (s->scales.data)
            region_release_file_pages(s->scales.data, divide_up(m.columns, s->group_columns) *
                                                          s->scales.group_stride);
        return;
    }
    int64_t start = file_row(s, first), end = file_row(s, first + count - 1) + 1;
    region_release_file_pages(m.data + start * row_bytes, (end - start) * row_bytes);
    if (!s->scales.data || s->group_rows != 1) return;
    size_t at = start * s->scales.row_stride, bytes = (end - start) * s->scales.row_stride;
    region_release_file_pages(s->scales.data + at, bytes);
    if (s->offsets) region_release_file_pages(s->offsets + at, bytes);
}
