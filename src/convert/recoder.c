#include "convert/recoder.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/thread_pool.h"
#include "quant/encode.h"

enum { RUN_VALUES = 1 << 22, TASK_ROWS = 32 };

struct recoder {
    thread_pool *pool;
    int threads;
    buffer bytes;      /* of the run */
    buffer scratch;    /* a row_scratch's worth for each thread */
    buffer importance; /* float[columns] of the matrix in hand */
};

typedef struct run {
    const output_tensor *tensor;
    int64_t first, rows;
    size_t row_bytes;   /* in the output */
    size_t float_bytes; /* of a row, rounded up to whole blocks; no type takes more */
    uint8_t *bytes, *scratch;
    float *importance; /* [columns], or NULL */
    atomic_bool has_bad_value;
} run;

typedef struct row_scratch {
    float *decoded, *reordered;
    uint8_t *encoded;
    uint8_t *gathered; /* TASK_ROWS of them */
} row_scratch;

enum { SCRATCH_ROWS = 3 + TASK_ROWS };

lathe_status recoder_create(int threads, recoder **out, lathe_error *error) {
    recoder *r = *out = calloc(1, sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    r->threads = threads ? threads : thread_count_default();
    return thread_pool_create(r->threads, &r->pool, error);
}

void recoder_free(recoder *r) {
    if (!r) return;
    thread_pool_free(r->pool);
    buffer_free(&r->bytes);
    buffer_free(&r->scratch);
    buffer_free(&r->importance);
    free(r);
}

/* ---- One row ---- */

/* The rows of one part, or of two that alternate. */
static int64_t matrix_rows(const output_tensor *t) {
    return t->parts->rows * (t->pairs_alternate ? 2 : 1);
}

/* The part that gives this row of the tensor. `*row` becomes the row in it, before any reordering.
 */
static const weight *locate(const output_tensor *t, int64_t *row) {
    int64_t matrix = *row / matrix_rows(t), within = *row % matrix_rows(t);
    *row = t->pairs_alternate ? within / 2 : within;
    return &t->parts[t->pairs_alternate ? 2 * matrix + within % 2 : matrix];
}

static bool is_copied(const output_tensor *t, const weight *part) {
    return part->type == t->type && !t->column_order && !part->packing.column_order;
}

/* In the output's order of columns. */
static const float *decode_row(const output_tensor *t, const weight *part, const uint8_t *stored,
                               const row_scratch *scratch) {
    const int32_t *places = part->packing.column_order;
    float *values = scratch->decoded, *spare = scratch->reordered;
    block_decode(part->type, stored, places ? spare : values, part->columns);
    for (int64_t i = 0; places && i < part->columns; i++) values[places[i]] = spare[i];
    for (int64_t i = 0; t->column_order && i < part->columns; i++)
        spare[i] = values[t->column_order[i]];
    return t->column_order ? spare : values;
}

/* From blocks of the part's type to blocks of the tensor's. */
static const uint8_t *recode_row(run *job, const weight *part, const uint8_t *stored,
                                 const row_scratch *scratch) {
    const output_tensor *t = job->tensor;
    if (is_copied(t, part)) return stored;
    bool is_held = t->moves_codes ? block_move_codes(part->type, stored, t->type, scratch->encoded,
                                                     part->columns)
                                  : block_encode(t->type, decode_row(t, part, stored, scratch),
                                                 job->importance, scratch->encoded, part->columns);
    if (!is_held) job->has_bad_value = true;
    return scratch->encoded;
}

/* A GGUF block starts with its exponent, and byte i of the rest holds columns i and i + 16. */
static void split_mxfp4(const uint8_t *block, int64_t blocks, arrangement wanted, uint8_t *out) {
    enum { CODE_BYTES = MXFP4_BLOCK_VALUES / 2 };
    for (; blocks > 0; blocks--, block += 1 + CODE_BYTES) {
        if (wanted == ARRANGE_MXFP4_EXPONENTS) {
            *out++ = block[0];
            continue;
        }
        for (int i = 0; i < CODE_BYTES / 2; i++) {
            uint8_t even = block[1 + 2 * i], odd = block[2 + 2 * i];
            out[i] = (uint8_t)((even & 0x0f) | odd << 4);
            out[CODE_BYTES / 2 + i] = (uint8_t)(even >> 4 | (odd & 0xf0));
        }
        out += CODE_BYTES;
    }
}

/* `index` counts from the start of the run. */
static void place_row(const run *job, int64_t index, const uint8_t *row) {
    const output_tensor *t = job->tensor;
    int64_t columns = t->parts->columns;
    uint8_t *place = job->bytes + index * job->row_bytes;
    if (t->arrangement == ARRANGE_ROWS) {
        memcpy(place, row, job->row_bytes);
    } else if (t->arrangement == ARRANGE_COLUMNS) {
        size_t bytes = block_row_bytes(t->type, 1);
        for (int64_t column = 0; column < columns; column++)
            memcpy(job->bytes + (column * job->rows + index) * bytes, row + column * bytes, bytes);
    } else {
        split_mxfp4(row, columns / MXFP4_BLOCK_VALUES, t->arrangement, place);
    }
}

/* ---- A run of rows ---- */

static row_scratch scratch_of(const run *job, int thread) {
    size_t size = job->float_bytes;
    uint8_t *own = job->scratch + (size_t)thread * SCRATCH_ROWS * size;
    return (row_scratch){(float *)own, (float *)(own + size), own + 2 * size, own + 3 * size};
}

/* From a sample of the part's rows, since the whole of it would take a second pass over the file.
 */
static void weigh_columns(const run *job, const weight *part) {
    enum { SAMPLES = 64, SAMPLE_ROWS = 8 };
    row_scratch scratch = scratch_of(job, 0);
    memset(job->importance, 0, part->columns * sizeof *job->importance);
    for (int64_t first = 0; first < part->rows; first += max64(SAMPLE_ROWS, part->rows / SAMPLES)) {
        int64_t count = min64(SAMPLE_ROWS, part->rows - first);
        row_run rows = weight_rows(part, first, count, scratch.gathered);
        for (int64_t row = 0; row < count; row++) {
            const float *x = decode_row(job->tensor, part, rows.data + row * rows.stride, &scratch);
            for (int64_t i = 0; i < part->columns; i++) job->importance[i] += x[i] * x[i];
        }
    }
    block_importance_from_squares(job->importance, part->columns);
}

static void make_rows(void *context, int64_t task, int thread) {
    run *job = context;
    row_scratch scratch = scratch_of(job, thread);
    const output_tensor *t = job->tensor;
    int64_t start = task * TASK_ROWS, end = min64(start + TASK_ROWS, job->rows);
    int64_t together = t->row_order || t->pairs_alternate ? 1 : end - start;
    for (int64_t index = start; index < end; index += together) {
        int64_t row = job->first + index;
        const weight *part = locate(t, &row);
        row_run rows =
            weight_rows(part, t->row_order ? t->row_order[row] : row, together, scratch.gathered);
        for (int64_t i = 0; i < together; i++)
            place_row(job, index + i, recode_row(job, part, rows.data + i * rows.stride, &scratch));
    }
}

/* Where rows were reordered, some pages come back. They go when the matrix ends. */
static void release_source(const run *job) {
    const output_tensor *t = job->tensor;
    int64_t end = job->first + job->rows;
    for (int64_t back = 1; back <= (t->pairs_alternate ? 2 : 1); back++) {
        int64_t last = end - back;
        const weight *part = locate(t, &last);
        weight_release_rows(part, 0, last + 1);
    }
}

static void *resize(buffer *b, size_t length) {
    buffer_truncate(b, 0);
    return buffer_extend(b, length);
}

lathe_status recoder_run(recoder *r, const output_tensor *t, int64_t first, recoded_rows *made,
                         lathe_error *error) {
    int64_t columns = t->parts->columns;
    run job = {.tensor = t,
               .first = first,
               .rows =
                   min64(matrix_rows(t) - first % matrix_rows(t), output_tensor_rows(t) - first),
               .row_bytes = output_tensor_bytes(t) / (uint64_t)output_tensor_rows(t),
               .float_bytes = (size_t)round_up(columns, BLOCK_MAX_VALUES) * sizeof(float)};
    if (t->arrangement != ARRANGE_COLUMNS)
        job.rows = min64(job.rows, round_up(divide_up(RUN_VALUES, columns), TASK_ROWS));
    job.bytes = resize(&r->bytes, job.rows * job.row_bytes);
    job.scratch = resize(&r->scratch, (size_t)r->threads * SCRATCH_ROWS * job.float_bytes);
    if (!job.bytes || !job.scratch) return FAIL_MEMORY(error);
    if (first % matrix_rows(t) == 0 && !resize(&r->importance, job.float_bytes))
        return FAIL_MEMORY(error);
    const weight *part = locate(t, &(int64_t){first});
    if (block_weighs_columns(t->type) && !is_copied(t, part)) {
        job.importance = (float *)r->importance.data;
        if (first % matrix_rows(t) == 0) weigh_columns(&job, part);
    }
    thread_pool_run(r->pool, divide_up(job.rows, TASK_ROWS), make_rows, &job);
    release_source(&job);
    if (job.has_bad_value)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "tensor %s holds NaN, infinity or a value too large for %s; download the model "
                    "again, or keep it in bf16",
                    t->parts->name ? t->parts->name : t->name, block_info_of(t->type)->name);
    *made = (recoded_rows){job.bytes, job.rows * job.row_bytes, job.rows};
    return LATHE_OK;
}
