#include "backends/cuda/check/product_check.h"

#include <stdlib.h>

#include "backends/cuda/kernels.h"
#include "backends/cuda/load/weights.h"
#include "base/common.h"
#include "base/error.h"
#include "plan/random_weights.h"

/* Rows end inside a strip and columns inside a slice, and a block's scale serves two slices. */
enum { ROWS = 40, COLUMNS = 9 * CUDA_CHUNK, SLICES = 3, MOST_TOKENS = 66 };

/* Rounding costs about a tenth of this; a wrong kernel is off by the whole size of its output. */
static const float TOLERANCE = 0.01F;

/* One for each kernel. */
static const struct {
    const char *tuning;
    int32_t tokens;
    bool needs_hopper;
} PATHS[] = {
    {NULL, 7, false},
    {NULL, 13, false},
    {NULL, 19, false},
    {NULL, 35, false},
    {"wide_cost=1000", MOST_TOKENS, true},
    {"wide_cost=0", MOST_TOKENS, true},
};

typedef struct bench {
    cuda_device device;
    struct scratch *scratch; /* on the device */
    float inputs[MOST_TOKENS][COLUMNS];
    float expected[MOST_TOKENS][ROWS], actual[MOST_TOKENS][ROWS];
} bench;

struct scratch {
    uint16_t halves[CUDA_LARGEST_TILE][SLICES * CUDA_SLICE];
    float squares[MOST_TOKENS][2], factors[MOST_TOKENS], lengths[MOST_TOKENS];
    float inputs[MOST_TOKENS][COLUMNS], out[MOST_TOKENS][ROWS];
};

static lathe_status open_bench(bench *b, lathe_error *error) {
    TRY(cuda_open(&b->device, error));
    b->scratch = cuda_allocate(&b->device, sizeof *b->scratch);
    if (!b->scratch) return cuda_status(&b->device, error);
    random_maker maker = {0};
    for (int token = 0; token < MOST_TOKENS; token++)
        for (int i = 0; i < COLUMNS; i++) b->inputs[token][i] = random_between(&maker, -1, 1);
    cuda_upload(&b->device, b->scratch->inputs, b->inputs, sizeof b->inputs);
    return LATHE_OK;
}

static void multiply_plainly(bench *b, const weight *matrix) {
    float values[COLUMNS];
    for (int row = 0; row < ROWS; row++) {
        block_decode(matrix->type, weight_row(matrix, row, NULL), values, COLUMNS);
        for (int token = 0; token < MOST_TOKENS; token++) {
            float sum = 0;
            for (int i = 0; i < COLUMNS; i++) sum += values[i] * b->inputs[token][i];
            b->expected[token][row] = sum;
        }
    }
}

static lathe_status check_paths(bench *b, cuda_part part, block_type type, lathe_error *error) {
    struct scratch *s = b->scratch;
    for (size_t i = 0; i < COUNT_OF(PATHS); i++) {
        int32_t tokens = PATHS[i].tokens;
        if (PATHS[i].needs_hopper && !b->device.is_hopper) continue;
        cuda_product product = {.input = {s->halves[0], s->factors, s->squares[0], s->lengths,
                                          .width = COLUMNS, .rows = tokens,
                                          .tile = cuda_tile_for(&b->device, tokens), .parts = 1},
                                .parts = {part},
                                .part_count = 1,
                                .tokens = tokens};
        product.parts[0].out = s->out[0];
        cuda_clear(&b->device, s->out, sizeof s->out);
        cuda_stage(&b->device, s->inputs[0], &product.input);
        const char *asked = b->device.tuning;
        if (PATHS[i].tuning) b->device.tuning = PATHS[i].tuning;
        cuda_multiply(&b->device, &product, &(cuda_split_space){0});
        b->device.tuning = asked;
        cuda_download(&b->device, b->actual, s->out, sizeof b->actual);
        TRY(cuda_wait(&b->device, error));
        float distance = random_plan_distance(b->actual[0], b->expected[0], (int64_t)tokens * ROWS);
        if (!(distance <= TOLERANCE))
            return FAIL(
                error, LATHE_ERROR_DEVICE,
                "the GPU failed its self-check on %s weights and %d tokens: sums are off by "
                "%.1f%% (at most %.0f%%): use --device cpu, and report this",
                block_info_of(type)->name, tokens, 100 * distance, 100 * TOLERANCE);
    }
    return LATHE_OK;
}

static lathe_status check_type(bench *b, block_type type, lathe_error *error) {
    random_maker maker = {.state = type};
    weight matrix = random_matrix(&maker, type, ROWS, COLUMNS, 1);
    weight_store store = {.device = &b->device};
    weight_store_matrix(&store, &matrix, NULL);
    lathe_status status = matrix.data ? weight_store_open(&store, 1, error) : FAIL_MEMORY(error);
    if (status == LATHE_OK) {
        multiply_plainly(b, &matrix);
        store.used = 0;
        status = check_paths(b, weight_store_matrix(&store, &matrix, NULL).part, type, error);
    }
    weight_store_close(&store);
    cuda_release(store.region);
    plan_abandon(&maker.builder);
    return status;
}

static void mark_types(const op *o, bool used[TYPE_COUNT]) {
    op_weights weights = op_weights_of(o, 0);
    for (int32_t i = 0; i < weights.matrix_count; i++) used[weights.matrices[i]->type] = true;
}

lathe_status product_check_run(const plan *p, atomic_bool passed[TYPE_COUNT], lathe_error *error) {
    bool used[TYPE_COUNT] = {0};
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) mark_types(o, used);
    bench *b = calloc(1, sizeof *b);
    if (!b) return FAIL_MEMORY(error);
    lathe_status status = LATHE_OK;
    for (block_type type = 0; type < TYPE_COUNT && status == LATHE_OK; type++) {
        if (!used[type] || passed[type]) continue;
        if (!b->scratch) status = open_bench(b, error);
        if (status == LATHE_OK) status = check_type(b, type, error);
        passed[type] = status == LATHE_OK;
    }
    cuda_release(b->scratch);
    cuda_close(&b->device);
    free(b);
    return status;
}
