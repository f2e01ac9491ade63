#include "backends/cuda/load/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/latent.h"
#include "backends/cuda/load/records.h"
#include "backends/cuda/load/repack.h"
#include "base/common.h"
#include "base/error.h"
#include "quant/encode.h"

enum { SECTOR = 32, LINE = 128, LARGE_BYTES = 64 << 10, BATCH_BYTES = 32 << 20 };
/* The rows that are read together: a gated matrix mixes them among its strips. */
enum { GROUP_ROWS = CUDA_SLICE };

/* Matrices of one shape and type, to be stored one after another. */
typedef struct stack {
    const weight *lone;
    const float *lone_bias;
    const gated_ffn_op *ffns; /* [count], unless there is a lone one */
    ffn_role roles[2];        /* of each side */
    int32_t count;
    bool keeps_remainders;
} stack;

/* A batch of groups that is being repacked. */
typedef struct packing {
    const weight_store *store;
    stack source;
    const cuda_matrix *shape;
    int64_t first_group, first_strip;
    uint8_t *strips, *units; /* on the host, from the first strip on */
} packing;

static const weight *member_of(const stack *s, int64_t index, int side) {
    if (s->lone) return s->lone;
    const gated_ffn_op *ffn = &s->ffns[index];
    return s->roles[side] == FFN_GATE ? &ffn->gate
           : s->roles[side] == FFN_UP ? &ffn->up
                                      : &ffn->down;
}

static const float *bias_of(const stack *s, int64_t index, int side) {
    if (s->lone) return s->lone_bias;
    const gated_ffn_op *ffn = &s->ffns[index];
    ffn_role role = s->roles[side];
    return role == FFN_GATE ? ffn->gate_bias : role == FFN_UP ? ffn->up_bias : ffn->down_bias;
}

static int64_t groups_in(const cuda_matrix *m) { return divide_up(m->rows, GROUP_ROWS); }

/* Both are counted over the whole stack. */
static int64_t first_strip_of(const cuda_matrix *m, int64_t group) {
    int64_t each = GROUP_ROWS / (m->is_gated ? CUDA_SIDE : CUDA_STRIP);
    return group / groups_in(m) * m->strip_count + group % groups_in(m) * each;
}

static void pack_group(void *context, int64_t task, int thread) {
    const packing *p = context;
    const cuda_matrix *m = p->shape;
    const weight_store *store = p->store;
    int64_t group = p->first_group + task, index = group / groups_in(m);
    int64_t first = first_strip_of(m, group), end = first_strip_of(m, group + 1);
    int64_t first_row = group % groups_in(m) * GROUP_ROWS;
    memset(p->strips + (first - p->first_strip) * m->strip_bytes, 0,
           (end - first) * m->strip_bytes);
    row_run run = {0};
    for (int side = 0; side < 2; side++) {
        const weight *source = member_of(&p->source, index, side);
        if (side == 0 || m->is_gated)
            run = weight_rows(source, first_row, min64(GROUP_ROWS, m->rows - first_row),
                              store->gathered + thread * store->gathered_bytes);
        for (int64_t strip = first; strip < end; strip++) {
            side_rows rows = {.side = side, .keeps_remainders = p->source.keeps_remainders};
            for (int g = 0; g < CUDA_SIDE; g++) {
                int64_t row = cuda_output_of(m, (int)(strip % m->strip_count), side, g);
                if (row < m->rows) rows.rows[g] = run.data + (row - first_row) * run.stride;
            }
            int64_t at = strip - p->first_strip;
            p->units[2 * at + side] = repack_side(m, source, &rows, p->strips + at * m->strip_bytes,
                                                  &store->longest[thread][m->is_gated && side]);
        }
    }
}

/* NULL while counting, and for no bytes. */
static uint8_t *place(weight_store *store, size_t bytes) {
    uint64_t start = round_up((int64_t)store->used, bytes < LARGE_BYTES ? SECTOR : LINE);
    store->used = start + bytes;
    return store->region && bytes ? store->region + start : NULL;
}

float largest_magnitude(const float *values, int64_t length) {
    float largest = values ? 0 : 1;
    for (int64_t i = 0; values && i < length; i++)
        if (fabsf(values[i]) > largest) largest = fabsf(values[i]);
    return largest;
}

static void store_biases(weight_store *store, const stack *s, int side, stored_part *stored) {
    int32_t rows = stored->part.matrix.rows;
    size_t bytes = bias_of(s, 0, side) ? rows * sizeof(float) : 0;
    uint8_t *biases = place(store, s->count * bytes);
    for (int32_t i = 0; biases && i < s->count; i++) {
        cuda_upload(store->device, biases + i * bytes, bias_of(s, i, side), bytes);
        stored->reach[side].bias =
            fmaxf(stored->reach[side].bias, largest_magnitude(bias_of(s, i, side), rows));
    }
    stored->part.biases[side] = (const float *)biases;
}

static void upload_strips(weight_store *store, const stack *s, cuda_matrix *m) {
    int64_t count = (int64_t)s->count * m->strip_count, groups = s->count * groups_in(m);
    int64_t bytes = m->strip_bytes, group_strips = first_strip_of(m, 1);
    int64_t batch = min64(divide_up(BATCH_BYTES, group_strips * bytes), groups);
    uint8_t *strips = place(store, count * bytes),
            *units = place(store, round_up(2 * count, SECTOR));
    store->staging_bytes = max64((int64_t)store->staging_bytes, batch * group_strips * (bytes + 2));
    for (int64_t first = 0; strips && first < groups && !store->device->failure; first += batch) {
        int64_t end = min64(first + batch, groups), at = first_strip_of(m, first);
        int64_t length = first_strip_of(m, end) - at;
        packing p = {store, *s, m, first, at, store->staging, store->staging + length * bytes};
        thread_pool_run(store->threads, end - first, pack_group, &p);
        cuda_upload(store->device, strips + at * bytes, p.strips, length * bytes);
        cuda_upload(store->device, units + 2 * at, p.units, 2 * length);
        cuda_wait(store->device, NULL);
    }
    m->strips = strips;
    m->units = units;
}

static void convey_strips(weight_store *store, const stack *s, cuda_matrix *m) {
    int64_t count = (int64_t)s->count * m->strip_count;
    cargo strips = conveyor_add(store->conveyor, count * m->strip_bytes);
    cargo units = conveyor_add(store->conveyor, 2 * count);
    packing p = {store, *s, m, 0, 0, strips.on_host, units.on_host};
    if (p.strips) thread_pool_run(store->threads, s->count * groups_in(m), pack_group, &p);
    m->strips = strips.on_device;
    m->units = units.on_device;
}

static void store_strips(weight_store *store, const stack *s, stored_part *stored) {
    cuda_matrix *m = &stored->part.matrix;
    int64_t task_bytes = (int64_t)weight_row_bytes(member_of(s, 0, 0)) * min64(GROUP_ROWS, m->rows);
    store->gathered_bytes = max64((int64_t)store->gathered_bytes, task_bytes);
    if (store->region) memset(store->longest, 0, store->thread_count * sizeof *store->longest);
    (store->conveyor ? convey_strips : upload_strips)(store, s, m);
    if (!store->region) return;
    for (int side = 0; side <= m->is_gated; side++)
        for (int i = 0; i < store->thread_count; i++)
            stored->reach[side].length = fmaxf(stored->reach[side].length, store->longest[i][side]);
}

/* Resident matrices of a type share one. It stays on the device even for one that is conveyed. */
static const uint8_t *store_codebook(weight_store *store, block_type type, cuda_codebook book) {
    for (int32_t i = 0; i < store->resident_count; i++)
        if (store->residents[i].first->type == type)
            return store->residents[i].stored.part.matrix.book.entries;
    uint8_t *entries = place(store, (size_t)book.bytes);
    store->staging_bytes = max64((int64_t)store->staging_bytes, book.bytes);
    if (!entries) return NULL;
    records_write_codebook(block_info_of(type), &book, store->staging);
    cuda_upload(store->device, entries, store->staging, (size_t)book.bytes);
    cuda_wait(store->device, NULL);
    return entries;
}

static stored_part store_anew(weight_store *store, stack s) {
    bool is_gated = s.roles[0] != s.roles[1];
    stored_part stored = {.part.matrix = repack_shape(member_of(&s, 0, 0), is_gated)};
    cuda_matrix *m = &stored.part.matrix;
    if (m->codes == CODES_BOOK)
        m->book.entries = store_codebook(store, member_of(&s, 0, 0)->type, m->book);
    store_strips(store, &s, &stored);
    for (int side = 0; side <= is_gated; side++) store_biases(store, &s, side, &stored);
    if (is_gated) return stored;
    stored.part.biases[1] = stored.part.biases[0];
    stored.reach[1] = stored.reach[0];
    return stored;
}

static stored_part store_stack(weight_store *store, stack s) {
    resident_matrix made = {.first = member_of(&s, 0, 0), .keeps_remainders = s.keeps_remainders};
    for (int32_t i = 0; i < store->resident_count; i++) {
        const resident_matrix *known = &store->residents[i];
        if (known->first == made.first && known->keeps_remainders == made.keeps_remainders)
            return known->stored;
    }
    made.stored = store_anew(store, s);
    if (store->residents && !store->conveyor) store->residents[store->resident_count++] = made;
    return made.stored;
}

stored_part weight_store_matrix(weight_store *store, const weight *matrix, const float *bias) {
    return store_stack(store, (stack){.lone = matrix, .lone_bias = bias, .count = 1});
}

stored_part weight_store_ffns(weight_store *store, const gated_ffn_op *ffns, int32_t count,
                              ffn_role side_0, ffn_role side_1) {
    return store_stack(store, (stack){.ffns = ffns, .roles = {side_0, side_1}, .count = count});
}

typedef struct head_packing {
    const weight_store *store;
    const weight *matrices;
    int64_t stride; /* of a row, in halves */
} head_packing;

static void pack_head(void *context, int64_t head, int thread) {
    const head_packing *p = context;
    const weight *w = &p->matrices[head];
    uint16_t *out = (uint16_t *)p->store->staging + head * w->rows * p->stride;
    float values[CUDA_MAX_HEAD_SIZE] = {0};
    row_run run = {0};
    for (int64_t row = 0; row < w->rows; row++, out += p->stride) {
        if (row % GROUP_ROWS == 0)
            run = weight_rows(w, row, min64(GROUP_ROWS, w->rows - row),
                              p->store->gathered + thread * p->store->gathered_bytes);
        block_decode(w->type, run.data + row % GROUP_ROWS * run.stride, values, w->columns);
        block_encode(TYPE_F16, values, NULL, out, p->stride);
    }
}

const uint16_t *weight_store_heads(weight_store *store, const head_linear_op *linear) {
    const weight *first = linear->matrices;
    for (int32_t i = 0; store->conveyor && i < store->resident_count; i++)
        if (store->residents[i].first == first)
            return (const uint16_t *)store->residents[i].stored.part.matrix.strips;
    head_packing p = {store, first, round_up(first->columns, CUDA_HEAD_STEP)};
    int64_t bytes = linear->heads * first->rows * p.stride * (int64_t)sizeof(uint16_t);
    store->staging_bytes = max64((int64_t)store->staging_bytes, bytes);
    store->gathered_bytes =
        max64((int64_t)store->gathered_bytes, GROUP_ROWS * (int64_t)weight_row_bytes(first));
    uint8_t *halves = place(store, bytes);
    if (store->residents && !store->conveyor)
        store->residents[store->resident_count++] =
            (resident_matrix){first, .stored.part.matrix.strips = halves};
    if (!halves || store->device->failure) return NULL;
    thread_pool_run(store->threads, linear->heads, pack_head, &p);
    cuda_upload(store->device, halves, store->staging, bytes);
    cuda_wait(store->device, NULL);
    return (const uint16_t *)halves;
}

const uint8_t *weight_store_remainders(weight_store *store, const weight *table) {
    if (table->type != TYPE_F32) return NULL;
    stack remainders = {.lone = table, .count = 1, .keeps_remainders = true};
    return store_stack(store, remainders).part.matrix.strips;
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
    store->longest = calloc((size_t)threads, sizeof *store->longest);
    store->thread_count = threads;
    if (!store->gathered || !store->longest) return FAIL_MEMORY(error);
    return thread_pool_create(threads, &store->threads, error);
}

void weight_store_close(weight_store *store) {
    thread_pool_free(store->threads);
    cuda_release_pinned(store->staging);
    free(store->gathered);
    free(store->longest);
    store->longest = NULL;
    store->threads = NULL;
    store->staging = store->gathered = NULL;
}
