#include "backends/cuda/product_check.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/weights.h"
#include "base/common.h"
#include "base/error.h"
#include "plan/random_weights.h"

/* Rows end inside a band and columns inside a slice, and there are slices enough to split. */
enum { ROWS = 40, COLUMNS = 17 * CUDA_CHUNK, MOST_TOKENS = 35, SPLIT_BLOCKS = 4 };

/* Rounding costs under 1%; a wrong kernel is off by the whole size of its output. */
static const float TOLERANCE = 0.03F;

/* The settings keep a large GPU from cutting so small a product up as it would like. */
static const struct {
    const char *name, *tuning;
    int32_t tokens;
} PATHS[] = {
    {"dot products", "", 1},
    {"tensor cores for 8 tokens", "tile_fill=0", 7},
    {"tensor cores for 32 tokens", "tile_fill=0", 19},
    {"tensor cores for 64 tokens", "tile_fill=0,split_tokens=0", MOST_TOKENS},
    {"cuBLASLt", "blas_tokens=2", MOST_TOKENS},
};

typedef struct bench {
    cuda_device device;
    cuda_product_space space;
    struct scratch *scratch; /* on the device */
    float inputs[MOST_TOKENS][COLUMNS];
    float expected[MOST_TOKENS][ROWS], actual[MOST_TOKENS][ROWS];
} bench;

#define ALIGNED _Alignas(256)
struct scratch {
    ALIGNED float inputs[MOST_TOKENS][COLUMNS];
    ALIGNED float out[MOST_TOKENS][ROWS];
    ALIGNED uint16_t halves[MOST_TOKENS][COLUMNS];
    ALIGNED uint16_t panel[ROWS][COLUMNS];
    ALIGNED float partials[SPLIT_BLOCKS][CUDA_SPLIT_FLOATS];
    ALIGNED float floats[COLUMNS];
    ALIGNED float code_scales[COLUMNS / CUDA_CHUNK][4];
    ALIGNED int8_t codes[COLUMNS];
    float factors[MOST_TOKENS];
    uint32_t arrivals[SPLIT_BLOCKS];
};

static lathe_status open_bench(bench *b, lathe_error *error) {
    TRY(cuda_open(&b->device, error));
    struct scratch *s = b->scratch = cuda_allocate(&b->device, sizeof *s);
    if (!s) return cuda_status(&b->device, error);
    b->space = (cuda_product_space){
        .staged = {s->codes, s->code_scales[0], s->floats, s->halves[0], s->factors},
        .split = {s->partials[0], s->arrivals, SPLIT_BLOCKS},
        .blas = cuda_wants_blas(&b->device, INT32_MAX) ? cuda_blas_get() : NULL,
        .panel = s->panel[0]};
    random_maker maker = {0};
    for (int token = 0; token < MOST_TOKENS; token++)
        for (int i = 0; i < COLUMNS; i++) b->inputs[token][i] = random_between(&maker, -1, 1);
    cuda_upload(&b->device, s->inputs, b->inputs, sizeof b->inputs);
    cuda_clear(&b->device, s->arrivals, sizeof s->arrivals);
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

static lathe_status check_paths(bench *b, cuda_matrix matrix, block_type type, lathe_error *error) {
    struct scratch *s = b->scratch;
    for (size_t i = 0; i < COUNT_OF(PATHS); i++) {
        int32_t tokens = PATHS[i].tokens;
        b->device.tuning = PATHS[i].tuning;
        if (!b->space.blas && cuda_wants_blas(&b->device, tokens)) continue;
        cuda_product product = {{s->inputs[0], .width = COLUMNS, .count = tokens},
                                .parts = {{matrix, .out = s->out[0]}},
                                .part_count = 1};
        cuda_clear(&b->device, s->out, sizeof s->out);
        cuda_multiply(&b->device, &product, &b->space);
        cuda_download(&b->device, b->actual, s->out, sizeof b->actual);
        TRY(cuda_wait(&b->device, error));
        float distance = random_plan_distance(b->actual[0], b->expected[0], (int64_t)tokens * ROWS);
        if (!(distance <= TOLERANCE))
            return FAIL(error, LATHE_ERROR_DEVICE,
                        "the GPU failed its self-check on %s weights through %s: sums are off by "
                        "%.1f%% (at most %.0f%%): use --device cpu, and report this",
                        block_info_of(type)->name, PATHS[i].name, 100 * distance, 100 * TOLERANCE);
    }
    return LATHE_OK;
}

static lathe_status check_type(bench *b, block_type type, lathe_error *error) {
    random_maker maker = {.state = type};
    weight matrix = random_matrix(&maker, type, ROWS, COLUMNS, 1);
    weight_store store = {.device = &b->device};
    weight_store_matrix(&store, &matrix);
    lathe_status status = matrix.data ? weight_store_open(&store, 1, error) : FAIL_MEMORY(error);
    if (status == LATHE_OK) {
        multiply_plainly(b, &matrix);
        store.used = 0;
        status = check_paths(b, weight_store_matrix(&store, &matrix), type, error);
    }
    weight_store_close(&store);
    cuda_release(store.region);
    plan_abandon(&maker.builder);
    return status;
}

static void mark_types(const op *o, bool used[TYPE_COUNT]) {
    const gated_ffn_op *ffn = o->kind == OP_GATED_FFN ? &o->gated_ffn
                              : o->kind == OP_EXPERTS ? o->experts.experts
                                                      : NULL;
    if (ffn) used[ffn->gate.type] = used[ffn->up.type] = used[ffn->down.type] = true;
    if (o->kind == OP_LINEAR) used[o->linear.matrix.type] = true;
}

lathe_status product_check_run(const plan *p, lathe_error *error) {
    static atomic_bool passed[TYPE_COUNT];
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
