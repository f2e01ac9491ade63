#include "backends/cuda/weights.h"

#include <stdlib.h>

#include "backends/cuda/repack.h"
#include "base/common.h"
#include "base/error.h"

enum { SECTOR = 32, LINE = 128, LARGE_BYTES = 64 << 10, BATCH_BYTES = 32 << 20, TASK_STRIPS = 4 };

/* Matrices of one shape and type, to be stored one after another. */
typedef struct stack {
    const weight *first;
    const gated_ffn_op *ffns; /* [count] whose matrices in `role` they are; NULL for a lone one */
    ffn_role role;
    int32_t count;
} stack;

/* A batch of strips that is being repacked into the store's staging. */
typedef struct packing {
    const weight_store *store;
    stack source;
    const cuda_matrix *shape;
    int64_t first, count;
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

/* The batch's units follow its strips. */
static uint8_t *staged_units(const packing *p) {
    return p->store->staging + p->count * p->shape->strip_bytes;
}

static void pack_strips(void *context, int64_t task, int thread) {
    const packing *p = context;
    int64_t strips_each = divide_up(p->shape->rows, CUDA_STRIP);
    int64_t at = task * TASK_STRIPS, end = min64(at + TASK_STRIPS, p->count);
    while (at < end) {
        const weight *source = member_of(&p->source, (p->first + at) / strips_each);
        int64_t first_row = (p->first + at) % strips_each * CUDA_STRIP;
        int64_t left = min64((end - at) * CUDA_STRIP, source->rows - first_row);
        row_run rows = weight_rows(source, first_row, left,
                                   p->store->gathered + thread * p->store->gathered_bytes);
        for (; left > 0; left -= CUDA_STRIP, at++) {
            staged_units(p)[at] = repack_strip(p->shape, source, rows, min64(left, CUDA_STRIP),
                                               p->store->staging + at * p->shape->strip_bytes);
            if (left > CUDA_STRIP) rows.data += CUDA_STRIP * rows.stride;
        }
    }
}

/* NULL while counting, and for no bytes. */
static uint8_t *place(weight_store *store, size_t bytes) {
    uint64_t start = round_up((int64_t)store->used, bytes < LARGE_BYTES ? SECTOR : LINE);
    store->used = start + bytes;
    return store->region && bytes ? store->region + start : NULL;
}

static cuda_matrix store_stack(weight_store *store, stack matrices) {
    cuda_matrix matrix = repack_shape(matrices.first);
    int64_t count = matrices.count * divide_up(matrix.rows, CUDA_STRIP);
    int64_t bytes = matrix.strip_bytes, batch = min64(divide_up(BATCH_BYTES, bytes), count);
    uint8_t *strips = place(store, count * bytes), *units = place(store, count);
    int64_t task_bytes = (int64_t)weight_row_bytes(matrices.first) * TASK_STRIPS * CUDA_STRIP;
    store->gathered_bytes = max64((int64_t)store->gathered_bytes, task_bytes);
    store->staging_bytes = max64((int64_t)store->staging_bytes, batch * (bytes + 1));
    if (!store->region) return matrix;
    for (int64_t first = 0; first < count && !store->device->failure; first += batch) {
        packing p = {store, matrices, &matrix, first, min64(batch, count - first)};
        thread_pool_run(store->threads, divide_up(p.count, TASK_STRIPS), pack_strips, &p);
        cuda_upload(store->device, strips + first * bytes, store->staging, p.count * bytes);
        cuda_upload(store->device, units + first, staged_units(&p), p.count);
        cuda_wait(store->device, NULL);
    }
    for (int32_t i = 0; i < matrices.count; i++)
        weight_release_rows(member_of(&matrices, i), 0, matrix.rows);
    matrix.strips = strips;
    matrix.units = units;
    return matrix;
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
    store->gathered = malloc(threads * store->gathered_bytes);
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
