#include "backends/cuda/weights.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

enum { ALIGNMENT = 128, BATCH_BYTES = 32 << 20, TASK_ROWS = 16 };
enum { VALUES, HIGH_BITS, SCALES, GROUPS, PLANES };

/* Matrices of one shape and type, to be stored one after another. */
typedef struct stack {
    const weight *first;
    const gated_ffn_op *ffns; /* [count] whose matrices in `role` they are; NULL for a lone one */
    ffn_role role;
    int32_t count;
} stack;

typedef struct packing {
    const weight_store *store;
    stack source;
    const block_info *info;
    cuda_layout layout;
    int32_t chunks;
    size_t row_bytes[PLANES];
    /* The batch of rows that is being repacked. */
    int64_t first_row, rows;
    uint8_t *planes[PLANES];
} packing;

static const weight *ffn_matrix(const gated_ffn_op *ffn, ffn_role role) {
    return role == FFN_GATE ? &ffn->gate : role == FFN_UP ? &ffn->up : &ffn->down;
}

static const float *ffn_bias(const gated_ffn_op *ffn, ffn_role role) {
    return role == FFN_GATE ? ffn->gate_bias : role == FFN_UP ? ffn->up_bias : ffn->down_bias;
}

static const weight *member_of(const stack *s, int64_t index) {
    return s->ffns ? ffn_matrix(&s->ffns[index], s->role) : s->first;
}

static bool has_layout(const block_info *info) {
    int bits = info->code_bits;
    if (bits == 0) return true;
    if (info > block_info_of(TYPE_MXFP4)) return false;
    if (info->code_table || (info->scale_format == SCALE_EXPONENT))
        return info->code_table && (info->scale_format == SCALE_EXPONENT) &&
               info->block_values == CUDA_CHUNK;
    if (bits == 6)
        return info->block_values > CUDA_CHUNK && info->group_values == 16 && !info->has_mins;
    return (bits == 4 || bits == 5 || bits == 8) && info->group_values == CUDA_CHUNK;
}

lathe_status weight_check_type(const weight *matrix, lathe_error *error) {
    const block_info *info = block_info_of(matrix->type);
    if (has_layout(info)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "CUDA has no kernel for %s, the type of %s: use --device cpu", info->name,
                matrix->name);
}

static cuda_layout layout_of(block_type type) {
    switch (block_info_of(type)->code_bits) {
    case 4: return block_info_of(type)->code_table ? LAYOUT_TABLE4 : LAYOUT_CODES4;
    case 5: return LAYOUT_CODES5;
    case 6: return LAYOUT_CODES6;
    case 8: return LAYOUT_CODES8;
    default: return type == TYPE_F16 ? LAYOUT_F16 : type == TYPE_BF16 ? LAYOUT_BF16 : LAYOUT_F32;
    }
}

static packing plan_packing(const weight_store *store, stack matrices) {
    const weight *source = matrices.first;
    const block_info *info = block_info_of(source->type);
    size_t chunks = (size_t)divide_up(source->columns, CUDA_CHUNK);
    packing p = {store, matrices, info, layout_of(source->type), .chunks = (int32_t)chunks};
    if (info->code_bits == 0) {
        p.row_bytes[VALUES] = chunks * CUDA_CHUNK * info->block_bytes;
        return p;
    }
    int low_bits = info->code_bits == 8 ? 8 : 4;
    p.row_bytes[VALUES] = chunks * CUDA_CHUNK * low_bits / 8;
    p.row_bytes[HIGH_BITS] = chunks * CUDA_CHUNK * (info->code_bits - low_bits) / 8;
    int scale_size = (info->scale_format == SCALE_EXPONENT) ? 1 : info->has_mins ? 4 : 2;
    p.row_bytes[SCALES] = source->columns / info->block_values * scale_size;
    p.row_bytes[GROUPS] = info->block_values > CUDA_CHUNK ? chunks * 2 : 0;
    return p;
}

/* ---- Repacking. These append to the planes at `next`. ---- */

static void append(uint8_t **next, const void *bytes, size_t length) {
    memcpy(*next, bytes, length);
    *next += length;
}

static void pack_codes(int bits, const uint8_t *codes, uint8_t *next[PLANES]) {
    uint32_t words[8], low[4], high[2] = {0};
    memcpy(words, codes, sizeof words);
    if (bits == 8) {
        for (int w = 0; w < 8; w++) words[w] ^= 0x80808080U; /* subtracts 128 from each */
        append(&next[VALUES], words, sizeof words);
        return;
    }
    for (int w = 0; w < 4; w++)
        low[w] = (words[w] & 0x0f0f0f0fU) | (words[w + 4] & 0x0f0f0f0fU) << 4;
    append(&next[VALUES], low, sizeof low);
    if (bits == 4) return;
    for (int w = 0; w < 8; w++) {
        uint32_t top = words[w] >> 4 & 0x03030303U;
        high[bits == 5 ? 0 : w / 4] |= top << (bits == 5 ? w : 2 * (w % 4));
    }
    append(&next[HIGH_BITS], high, (bits - 4) * sizeof *high);
}

static void pack_block(const packing *p, const uint8_t *bytes, uint8_t *next[PLANES]) {
    unpacked_block block;
    block_unpack(p->info, bytes, &block);
    if (p->layout == LAYOUT_TABLE4) {
        *next[SCALES]++ = (uint8_t)block.scale;
        for (int i = 0; i < CUDA_CHUNK; i += 2)
            *next[VALUES]++ = (uint8_t)(block.codes[i] | block.codes[i + 1] << 4);
        return;
    }
    append(&next[SCALES], &block.scale, 2);
    if (p->info->has_mins) append(&next[SCALES], &block.min_scale, 2);
    for (int chunk = 0; chunk < p->info->block_values / CUDA_CHUNK; chunk++) {
        pack_codes(p->info->code_bits, block.codes + chunk * CUDA_CHUNK, next);
        if (p->layout == LAYOUT_CODES6) {
            append(&next[GROUPS], &block.group_scales[2 * chunk], 2);
        } else if (p->row_bytes[GROUPS]) {
            append(&next[GROUPS], &block.group_scales[chunk], 1);
            append(&next[GROUPS], &block.group_mins[chunk], 1);
        }
    }
}

static void pack_rows(void *context, int64_t task, int thread) {
    const packing *p = context;
    size_t source_bytes = weight_row_bytes(p->source.first);
    int64_t rows_each = p->source.first->rows;
    uint8_t *gathered = p->store->gathered + thread * p->store->widest_row;
    for (int64_t row = task * TASK_ROWS; row < min64((task + 1) * TASK_ROWS, p->rows); row++) {
        int64_t in_stack = p->first_row + row;
        const uint8_t *from =
            weight_row(member_of(&p->source, in_stack / rows_each), in_stack % rows_each, gathered);
        uint8_t *next[PLANES];
        for (int i = 0; i < PLANES; i++) next[i] = p->planes[i] + row * p->row_bytes[i];
        if (p->info->code_bits == 0) {
            append(&next[VALUES], from, source_bytes);
            memset(next[VALUES], 0, p->row_bytes[VALUES] - source_bytes);
            continue;
        }
        for (size_t at = 0; at < source_bytes; at += p->info->block_bytes)
            pack_block(p, from + at, next);
    }
}

/* ---- Uploading ---- */

/* NULL while counting, and for no bytes. */
static uint8_t *place(weight_store *store, size_t bytes) {
    uint64_t start = store->used;
    store->used += round_up((int64_t)bytes, ALIGNMENT);
    return store->region && bytes ? store->region + start : NULL;
}

static void upload_matrix(weight_store *store, packing *p, uint8_t *const planes[PLANES],
                          int64_t batch_rows) {
    int64_t rows = p->source.count * p->source.first->rows;
    for (; p->first_row < rows && !store->device->failure; p->first_row += batch_rows) {
        p->rows = min64(batch_rows, rows - p->first_row);
        p->planes[0] = store->staging;
        for (int i = 1; i < PLANES; i++)
            p->planes[i] = p->planes[i - 1] + p->rows * p->row_bytes[i - 1];
        thread_pool_run(store->threads, divide_up(p->rows, TASK_ROWS), pack_rows, p);
        for (int i = 0; i < PLANES; i++)
            if (planes[i])
                cuda_upload(store->device, planes[i] + p->first_row * p->row_bytes[i], p->planes[i],
                            p->rows * p->row_bytes[i]);
        cuda_wait(store->device, NULL);
    }
    for (int32_t i = 0; i < p->source.count; i++)
        weight_release_rows(member_of(&p->source, i), 0, p->source.first->rows);
}

static cuda_matrix store_stack(weight_store *store, stack matrices) {
    const weight *matrix = matrices.first;
    int64_t rows = matrices.count * matrix->rows;
    packing p = plan_packing(store, matrices);
    uint8_t *planes[PLANES];
    int64_t row_bytes = 0;
    for (int i = 0; i < PLANES; i++) {
        planes[i] = place(store, rows * p.row_bytes[i]);
        row_bytes += (int64_t)p.row_bytes[i];
    }
    int64_t batch_rows = min64(divide_up(BATCH_BYTES, row_bytes), rows);
    store->widest_row = max64((int64_t)store->widest_row, (int64_t)weight_row_bytes(matrix));
    store->staging_bytes = max64((int64_t)store->staging_bytes, batch_rows * row_bytes);
    if (store->region) upload_matrix(store, &p, planes, batch_rows);
    cuda_matrix placed = {
        .values = planes[VALUES],
        .high_bits = planes[HIGH_BITS],
        .scales = planes[SCALES],
        .groups = planes[GROUPS],
        .layout = p.layout,
        .rows = (int32_t)matrix->rows,
        .chunks = p.chunks,
        .block_shift = __builtin_ctz(divide_up(p.info->block_values, CUDA_CHUNK)),
        .code_zero = p.info->code_zero - (p.layout == LAYOUT_CODES8 ? 128 : 0),
        .has_mins = p.info->has_mins,
    };
    if (p.info->code_table) memcpy(placed.table, p.info->code_table, sizeof placed.table);
    return placed;
}

cuda_matrix weight_store_matrix(weight_store *store, const weight *matrix) {
    return store_stack(store, (stack){.first = matrix, .count = 1});
}

cuda_part weight_store_ffns(weight_store *store, const gated_ffn_op *ffns, int32_t count,
                            ffn_role role) {
    cuda_matrix matrix = store_stack(store, (stack){ffn_matrix(ffns, role), ffns, role, count});
    size_t bytes = ffn_bias(ffns, role) ? matrix.rows * sizeof(float) : 0;
    uint8_t *biases = place(store, count * bytes);
    for (int32_t i = 0; biases && i < count; i++)
        cuda_upload(store->device, biases + i * bytes, ffn_bias(&ffns[i], role), bytes);
    return (cuda_part){.matrix = matrix, .bias = (const float *)biases};
}

const float *weight_store_vector(weight_store *store, const float *values, int64_t length) {
    if (!values) return NULL;
    void *on_device = place(store, length * sizeof *values);
    if (on_device) cuda_upload(store->device, on_device, values, length * sizeof *values);
    return on_device;
}

lathe_status weight_store_open(weight_store *store, int threads, lathe_error *error) {
    store->region = cuda_allocate(store->device, store->used);
    store->staging = cuda_allocate_pinned(store->device, store->staging_bytes);
    TRY(cuda_status(store->device, error));
    if (threads == 0) threads = thread_count_default();
    store->gathered = malloc(threads * store->widest_row);
    if (!store->gathered) return FAIL_MEMORY(error);
    return thread_pool_create(threads, &store->threads, error);
}

void weight_store_close(weight_store *store) {
    thread_pool_free(store->threads);
    cuda_release_pinned(store->staging);
    free(store->gathered);
    store->threads = NULL;
    store->staging = store->gathered = NULL;
}
