#include "backend_twin.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "base/common.h"
#include "base/half.h"
#include "plan/random_weights.h"

/* Rows end inside a panel or a strip, and columns inside a block of 128 or 256. */
enum { ROWS = 40, COLUMNS = 320, GROUP = 16, LONE_TOKENS = COLUMNS / GROUP };

/* ---- The plan ---- */

/* Odd multiples of one step, so that none lies halfway between two int8 codes, where a fused
 * multiply-add would round the other way. f16 has to round most of them. */
static float random_activation(random_maker *m, bool is_peaked) {
    float x = random_between(m, -1, 1);
    return (2 * floorf((is_peaked ? x * x * x : x) * 4096) + 1) / 4096;
}

/* The CPU multiplies flat and peaked activations in different ways. */
static weight table_of_inputs(random_maker *m) {
    float *x = plan_new_floats(&m->builder, TWIN_TOKENS * COLUMNS);
    for (int token = 0; token < LONE_TOKENS; token++)
        x[token * COLUMNS + token * GROUP + token * 5 % GROUP] = random_activation(m, false);
    for (int at = LONE_TOKENS * COLUMNS; at < TWIN_TOKENS * COLUMNS; at++)
        x[at] = random_activation(m, at / COLUMNS % 2);
    return (weight){"inputs", TYPE_F32, TWIN_TOKENS, COLUMNS, .data = (const uint8_t *)x};
}

static weight matrix_of(random_maker *m, block_type type, int64_t rows, int64_t columns) {
    return random_matrix(m, type, rows, columns, 1 / sqrtf((float)columns));
}

/* `down` changes nothing and the experts are equal, so each op's value is sigmoid(gate) * up. */
static void add_gated_products(random_maker *m, value_id x, value_id logits, block_type type) {
    float *identity = plan_new_floats(&m->builder, ROWS * ROWS);
    for (int i = 0; i < ROWS; i++) identity[i * ROWS + i] = 1;
    gated_ffn_op *ffn = plan_new_experts(&m->builder, 2);
    ffn->gate = matrix_of(m, type, ROWS, COLUMNS);
    ffn->up = matrix_of(m, type, ROWS, COLUMNS);
    ffn->down = (weight){"identity", TYPE_F32, ROWS, ROWS, .data = (const uint8_t *)identity};
    ffn->activation.kind = ACTIVATION_SIGMOID;
    ffn[1] = ffn[0];
    plan_gated_ffn(&m->builder, x, *ffn);
    plan_experts(&m->builder, x, logits, (experts_op){ffn, 2, 1, .renormalise = true});
}

static void replace_with_products(plan *p) {
    static const block_type GATED[] = {TYPE_Q4_K, TYPE_Q6_K, TYPE_MXFP4};
    random_maker m = {0};
    plan_builder *builder = &m.builder;
    value_id x = plan_embed(builder, table_of_inputs(&m)), y = x;
    value_id logits =
        plan_linear(builder, x, (linear_op){.matrix = matrix_of(&m, TYPE_F32, 2, COLUMNS)});
    for (size_t i = 0; i < COUNT_OF(GATED); i++) add_gated_products(&m, x, logits, GATED[i]);
    for (block_type type = 0; type < TYPE_COUNT; type++)
        if (block_info_of(type)->code_bits && suite_tries_type(type))
            y = plan_linear(builder, x, (linear_op){.matrix = matrix_of(&m, type, ROWS, COLUMNS)});
    value_id hidden = plan_select(builder, y);
    plan_linear(builder, hidden, (linear_op){.matrix = matrix_of(&m, TYPE_F32, TWIN_TOKENS, ROWS)});
    suite_replace_plan(p, builder, hidden);
}

/* The shape gives only the sizes of the outputs, and the looser bound against the reference. */
trial_options twin_options(void) {
    random_shape shape = {
        ROWS, 32, TWIN_TOKENS, 0, 1, 1, 32, {TYPE_F32, TYPE_F32, TYPE_Q8_0}, .type_count = 3};
    return (trial_options){shape, .alter = replace_with_products};
}

/* ---- Activations ---- */

/* The columns that share a scale on the CPU, as docs/architecture.md has them; 0 for floats. */
static int int8_span(const block_info *type) {
    if (type->codes_are_e4m3) return 0;
    if (type->codebook || type->code_bits == 1 || type->code_zero == 1) return 256; /* low-bit */
    if (type->groups_are_e4m3 || (type->block_values == 256 && !type->code_table)) return 256;
    return type->code_bits == 4 && type->has_mins && type->block_values >= 64 ? 64 : 32;
}

static void round_activations(const block_info *type, const float *x, double out[COLUMNS]) {
    int span = suite_is_cuda() ? 0 : int8_span(type);
    /* CUDA's stretch is a power of two, which moves no rounding. */
    for (int i = 0; i < COLUMNS; i++)
        out[i] = suite_is_cuda() ? float_from_f16(f16_from_float(x[i])) : x[i];
    for (int first = 0; span && first < COLUMNS; first += span) {
        int end = (int)min64(first + span, COLUMNS);
        double peak = 0;
        for (int i = first; i < end; i++) peak = fmax(peak, fabs(out[i]));
        for (int i = first; peak > 0 && i < end; i++)
            out[i] = rint(out[i] * 127 / peak) * peak / 127;
    }
}

/* ---- Bounds ---- */

/* A term x * w, where w is a scaled code less a minimum, may be off by |x| times the sum of these
 * shares of |w|, of |minimum| and of the matrix's largest weight. */
typedef struct tolerance {
    double weight, minimum, largest;
    double gate; /* of a gate's output, beside what its inputs bring */
} tolerance;

static tolerance tolerance_for(bool is_dense) {
    /* Integer sums are exact. A float's rounding costs 2^-24: a few for the scales, and up to
     * sqrt(COLUMNS) for the sum. */
    if (!suite_is_cuda()) return (tolerance){0x1p-19, 0x1p-18, 0, 0x1p-19};
    /* An f16's rounding costs u = 2^-11.
     * - Forming w takes up to three: the block's scale, times the group's, times the code. With a
     *   minimum they are u |w + minimum| + u |minimum| + u |w|.
     * - Some GPUs sum 128 columns in f16, in eight additions, of which each may truncate, for 2 u.
     *   A lone term meets one of them. Dense terms meet sums whose squares grow in eighths, for
     *   2 u sqrt(1/8 + 2/8 + ... + 8/8) < 5 u. Sums in 32 bits add a thousandth of that.
     * - Subnormal weights are off by 2^-25 units, and the largest weight is over 2^-10 units.
     * - A gate's output is rounded for the next product, and its sigmoid is allowed as much. */
    const double u = 0x1p-11;
    return (tolerance){(3 + (is_dense ? 5 : 2)) * u, 2 * u, 0x1p-15, 2 * u};
}

typedef struct decoded_matrix {
    const block_info *type;
    float weights[ROWS][COLUMNS], minimums[ROWS][COLUMNS];
    float largest;
} decoded_matrix;

static void decode(const weight *w, decoded_matrix *out) {
    const block_info *type = out->type = block_info_of(w->type);
    out->largest = 0;
    for (int row = 0; row < ROWS; row++) {
        const uint8_t *bytes = weight_row(w, row, NULL);
        block_decode(w->type, bytes, out->weights[row], COLUMNS);
        unpacked_block block = {0};
        for (int i = 0; i < COLUMNS; i++) {
            int within = i % type->block_values, group = within / type->group_values;
            if (within == 0)
                block_unpack(type, bytes + i / type->block_values * type->block_bytes, &block);
            float scale = type->has_mins ? scale_value(type->scale_format, block.min_scale) : 0;
            out->minimums[row][i] = fabsf(scale) * (float)block.group_mins[group];
            out->largest = fmaxf(out->largest, fabsf(out->weights[row][i]));
        }
    }
}

typedef struct estimate {
    double value, bound;
} estimate;

static void multiply(const decoded_matrix *m, const float *input, tolerance allowed,
                     estimate out[ROWS]) {
    double x[COLUMNS];
    round_activations(m->type, input, x);
    for (int row = 0; row < ROWS; row++) {
        double sum = 0, squares = 0;
        for (int i = 0; i < COLUMNS; i++) {
            if (x[i] == 0) continue;
            double w = m->weights[row][i];
            double error =
                x[i] * (allowed.weight * fabs(w) + allowed.minimum * m->minimums[row][i] +
                        allowed.largest * m->largest);
            sum += x[i] * w;
            squares += error * error;
        }
        out[row] = (estimate){sum, sqrt(squares)};
    }
}

/* A sigmoid's slope is less than its value. */
static estimate through_gate(estimate gate, estimate up, tolerance allowed) {
    double share = 1 / (1 + exp(-gate.value));
    return (estimate){share * up.value,
                      share * (up.bound + fabs(up.value) * (gate.bound + allowed.gate))};
}

/* As a share of the bound, over `count` outputs together. */
static double error_of(const float *actual, const estimate *expected, int count) {
    double errors = 0, bounds = 0;
    for (int i = 0; i < count; i++) {
        errors += pow(actual[i] - expected[i].value, 2);
        bounds += pow(expected[i].bound, 2);
    }
    return errors == 0 ? 0 : isnan(errors) ? INFINITY : sqrt(errors / bounds);
}

double twin_error(const trial *t, value_id value) {
    static decoded_matrix first, up;
    const op *o = &t->plan->ops[value];
    const gated_ffn_op *ffn = o->kind == OP_EXPERTS ? o->experts.experts : &o->gated_ffn;
    bool is_gated = o->kind != OP_LINEAR;
    decode(is_gated ? &ffn->gate : &o->linear.matrix, &first);
    if (is_gated) decode(&ffn->up, &up);
    const float *x = (const float *)t->seen[0].data, *actual = (const float *)t->seen[value].data;
    size_t count = t->seen[0].length / sizeof(float[COLUMNS]);
    assert_true(count > 0);
    assert_int_equal(t->seen[value].length, count * sizeof(float[ROWS]));
    double worst = 0;
    for (size_t token = 0; token < count; token++, x += COLUMNS, actual += ROWS) {
        bool is_dense = t->tokens[token] >= LONE_TOKENS;
        tolerance allowed = tolerance_for(is_dense);
        estimate expected[ROWS], ups[ROWS];
        multiply(&first, x, allowed, expected);
        if (is_gated) multiply(&up, x, allowed, ups);
        for (int i = 0; is_gated && i < ROWS; i++)
            expected[i] = through_gate(expected[i], ups[i], allowed);
        for (int i = 0, together = is_dense ? ROWS : 1; i < ROWS; i += together)
            worst = fmax(worst, error_of(actual + i, expected + i, together));
    }
    return worst;
}

void twin_advance(trial *t, int32_t count) {
    /* Seven apart, so that a small step has both kinds of token. */
    int32_t position = t->positions[0];
    trial_ask(t, trial_feed(t, 0, count));
    for (int32_t i = 0; i < count; i++) t->tokens[i] = (position + i) * 7 % TWIN_TOKENS;
    trial_run(t);
    double worst = 0;
    for (value_id value = 2; t->plan->ops[value].kind != OP_SELECT; value++) {
        const op *o = &t->plan->ops[value];
        const gated_ffn_op *ffn = o->kind == OP_EXPERTS ? o->experts.experts : &o->gated_ffn;
        double error = twin_error(t, value);
        worst = fmax(worst, error);
        if (error > 1)
            fail_msg(
                "%s, %d tokens: a %s op of %s weights is off its twin by %.2f times the bound",
                t->info.device, count, op_kind_name(o->kind),
                block_info_of(o->kind == OP_LINEAR ? o->linear.matrix.type : ffn->up.type)->name,
                error);
    }
    if (getenv("LATHE_TEST_VERBOSE"))
        print_message("  %d tokens are off their twin by %.0f%% of the bound\n", count,
                      100 * worst);
}
