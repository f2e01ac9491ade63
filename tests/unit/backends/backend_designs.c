/* The conformance suite's cases for experts, windows and recurrent states. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "base/common.h"
#include "plan/totals.h"

/* Every case runs on `small`. The variants have the design's other options, and awkward sizes. */
typedef struct design {
    random_shape small;
    random_shape variants[3];
} design;

#define SIZES(model, dense, depth) \
    .width = (model), .ffn_width = (dense), .layers = (depth), .vocabulary = SUITE_VOCABULARY
#define HEADS(count, kv_count, size) .heads = (count), .kv_heads = (kv_count), .head_size = (size)
#define TYPES(...) \
    .types = {__VA_ARGS__}, .type_count = sizeof((block_type[]){__VA_ARGS__}) / sizeof(block_type)
#define EXPERTS(best, count, inner) .chosen = (best), .experts = (count), .expert_width = (inner)
#define STATES(keys, values, key, value) \
    .key_heads = (keys), .value_heads = (values), .key_size = (key), .value_size = (value)

/* clang-format off */
static const design ROUTED = {
    {.design = DESIGN_ROUTED, SIZES(32, 0, 2), HEADS(2, 1, 16), EXPERTS(2, 5, 32),
     TYPES(TYPE_Q8_0), .head_norms = true},
    {{.design = DESIGN_ROUTED, SIZES(256, 0, 1), HEADS(4, 1, 64), EXPERTS(2, 3, 256),
      TYPES(TYPE_Q4_K, TYPE_Q5_K, TYPE_Q6_K), .head_norms = true},
     {.design = DESIGN_ROUTED, SIZES(40, 0, 1), HEADS(2, 2, 16), EXPERTS(1, 7, 43),
      TYPES(TYPE_BF16, TYPE_F32, TYPE_F16), .shares_over_all = true, .rearranged = true},
     {.design = DESIGN_ROUTED, SIZES(32, 0, 1), HEADS(2, 1, 16),
      EXPERTS(16, 259, 32), TYPES(TYPE_Q4_0, TYPE_Q5_1), .shares_over_all = true}}};

static const design BESIDE = {
    {.design = DESIGN_BESIDE, SIZES(32, 32, 3), HEADS(2, 2, 16), EXPERTS(2, 4, 24),
     TYPES(TYPE_F16), .window = 45, .full_head_size = 32, .per_layer_width = 8},
    {{.design = DESIGN_BESIDE, SIZES(32, 96, 2), HEADS(2, 2, 256), EXPERTS(3, 9, 96),
      TYPES(TYPE_Q5_0, TYPE_Q8_0, TYPE_Q4_1), .window = 7, .full_head_size = 512, .tied = true},
     {.design = DESIGN_BESIDE, SIZES(32, 64, 4), HEADS(4, 2, 16), TYPES(TYPE_Q8_0, TYPE_Q4_0),
      .window = 32, .full_head_size = 48, .per_layer_width = 32},
     {.design = DESIGN_BESIDE, SIZES(40, 75, 2), HEADS(2, 1, 32), TYPES(TYPE_BF16), .window = 33,
      .full_head_size = 32, .kept_columns = 24, .residual_size = 1e5F}}};

static const design HYBRID = {
    {.design = DESIGN_HYBRID, SIZES(32, 32, 2), HEADS(2, 1, 32), EXPERTS(2, 4, 32),
     STATES(2, 4, 16, 16), TYPES(TYPE_F16), .taps = 4, .kept_columns = 24, .head_norms = true},
    {{.design = DESIGN_HYBRID, SIZES(32, 64, 2), HEADS(2, 1, 256), EXPERTS(3, 17, 32),
      STATES(1, 2, 128, 128), TYPES(TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_0), .taps = 4,
      .kept_columns = 192, .head_norms = true},
     {.design = DESIGN_HYBRID, SIZES(40, 51, 3), HEADS(3, 1, 16), STATES(2, 6, 24, 40),
      TYPES(TYPE_F32, TYPE_BF16), .taps = 2, .tiled_heads = true, .kept_columns = 6,
      .adjacent_pairs = true},
     {.design = DESIGN_HYBRID, SIZES(32, 32, 1), HEADS(1, 1, 32), STATES(3, 3, 64, 32),
      TYPES(TYPE_Q8_0), .taps = MAX_CONVOLUTION_TAPS, .interleaved = true}}};

static const design SCAN = {
    {.design = DESIGN_SCAN, SIZES(32, 32, 2), HEADS(2, 1, 16), EXPERTS(2, 4, 32),
     STATES(2, 4, 16, 16), TYPES(TYPE_F16), .taps = 4},
    {{.design = DESIGN_SCAN, SIZES(32, 64, 1), HEADS(1, 1, 32), EXPERTS(3, 9, 160),
      STATES(1, 2, 128, 64), TYPES(TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_0), .taps = 3},
     {.design = DESIGN_SCAN, SIZES(40, 51, 1), HEADS(1, 1, 16), EXPERTS(2, 3, 27),
      STATES(2, 6, 21, 40), TYPES(TYPE_F32, TYPE_BF16), .taps = 2, .biases = true},
     {.design = DESIGN_SCAN, SIZES(32, 32, 1), HEADS(1, 1, 32), STATES(2, 2, 256, 80),
      TYPES(TYPE_F16), .taps = MAX_CONVOLUTION_TAPS, .interleaved = true}}};

#define LATENTS(count, size, latent, rotary) \
    .heads = (count), .head_size = (size), .latent_size = (latent), .rotary_size = (rotary)
#define GROUPS(best, count) .groups_chosen = (best), .groups = (count)

static const design LATENT = {
    {.design = DESIGN_LATENT, SIZES(32, 32, 2), LATENTS(3, 32, 32, 8), EXPERTS(2, 6, 32),
     GROUPS(2, 3), TYPES(TYPE_F16), .sigmoid_scores = true, .adjacent_pairs = true},
    {{.design = DESIGN_LATENT, SIZES(32, 32, 2), LATENTS(2, 32, 512, 64), EXPERTS(8, 256, 32),
      GROUPS(4, 8), TYPES(TYPE_Q8_0, TYPE_Q5_0, TYPE_Q4_0), .sigmoid_scores = true},
     {.design = DESIGN_LATENT, SIZES(40, 51, 2), LATENTS(20, 8, 40, 16), EXPERTS(3, 7, 27),
      TYPES(TYPE_BF16, TYPE_F32), .sigmoid_scores = true},
     {.design = DESIGN_LATENT, SIZES(32, 32, 2), LATENTS(1, 96, 288, 32), EXPERTS(2, 12, 32),
      GROUPS(1, 4), TYPES(TYPE_FP8)}}};

static const design CLAMPED = {
    {.design = DESIGN_CLAMPED, SIZES(32, 0, 2), HEADS(4, 1, 16), EXPERTS(2, 4, 32),
     TYPES(TYPE_MXFP4), .window = 20, .biases = true},
    {{.design = DESIGN_CLAMPED, SIZES(96, 0, 2), HEADS(8, 1, 64), EXPERTS(4, 6, 96),
      TYPES(TYPE_MXFP4), .window = 9, .biases = true, .rearranged = true, .interleaved = true},
     {.design = DESIGN_CLAMPED, SIZES(288, 0, 1), HEADS(2, 2, 16), EXPERTS(2, 2, 32),
      TYPES(TYPE_MXFP4), .window = 40, .biases = true, .rearranged = true},
     {.design = DESIGN_CLAMPED, SIZES(40, 0, 2), HEADS(3, 1, 16), EXPERTS(2, 3, 27),
      TYPES(TYPE_BF16, TYPE_F32), .window = 1, .biases = true, .rearranged = true,
      .interleaved = true}}};
/* clang-format on */

static random_shape small_shape(void **state) { return ((const design *)*state)->small; }

static op *first_op(plan *p, op_kind kind) {
    op *o = p->ops;
    while (o->kind != kind) o++;
    return o;
}

/* ---- Every design ---- */

/* The long step gives one expert more rows than any tile holds. */
static void few_and_many_tokens(void **state) {
    trial *t = suite_open((trial_options){.shape = small_shape(state)});
    suite_run_step_sizes(t);
    trial_advance(t, 0, TRIAL_TOKENS);
    trial_close(t);
}

static void options_and_awkward_sizes(void **state) {
    const design *d = *state;
    for (size_t i = 0; i < COUNT_OF(d->variants); i++)
        for (kv_type type = KV_F16; type <= KV_Q8; type++) {
            if (!suite_is_full() && type != (i == 1 ? KV_Q8 : KV_F16)) continue;
            trial *t = suite_open((trial_options){d->variants[i], .kv_type = type});
            if (suite_is_full()) suite_run_step_sizes(t);
            trial_advance(t, 0, 35);
            trial_advance(t, 0, 1);
            trial_advance(t, 0, 3);
            assert_false(t->results[0].not_finite);
            trial_close(t);
        }
}

static void ragged_batches(void **state) {
    trial *t = suite_open(
        (trial_options){small_shape(state), KV_Q8, .context = suite_is_full() ? 2048 : 0});
    trial_feed(t, 0, 5); /* with no outputs */
    trial_run(t);
    for (int i = 0; i < (suite_is_full() ? 100 : 4); i++) suite_run_ragged_step(t);
    trial_close(t);
}

static void decoding_feeds_on_its_own_samples(void **state) {
    suite_decode_own_samples(small_shape(state));
}

static void forks_go_their_own_ways(void **state) {
    trial *t = suite_open((trial_options){.shape = small_shape(state)});
    trial_advance(t, 0, KV_BLOCK_TOKENS + 9);
    trial_fork(t, 0, 1);
    trial_advance(t, 0, 2);
    trial_ask(t, trial_feed(t, 1, 3));
    trial_advance(t, 0, 1);
    trial_close(t);
}

enum { POISON = SUITE_VOCABULARY - 1 };

/* The table is given floats. */
static void poison_one_token(plan *p) {
    const weight *table = &first_op(p, OP_EMBED)->embed.table;
    ((float *)table->data)[POISON * table->columns] = NAN;
}

static void advance_poisoned(trial *t, int32_t count, bool poisoned) {
    trial_ask(t, trial_feed(t, 0, count));
    for (int32_t i = 0; i < count; i++) t->tokens[i] = poisoned ? POISON : t->tokens[i] % POISON;
    trial_run(t);
    assert_int_equal(t->results[0].not_finite, poisoned);
}

/* It reaches a router, which must still name experts that exist. */
static void nan_is_reported_and_does_not_linger(void **state) {
    random_shape shape = small_shape(state);
    shape.types[0] = TYPE_F32;
    trial *t = suite_open((trial_options){shape, .alter = poison_one_token, .unchecked = true});
    advance_poisoned(t, KV_BLOCK_TOKENS - 1, true);
    advance_poisoned(t, 1, true);
    t->positions[0] = 0;
    advance_poisoned(t, 1, false);
    advance_poisoned(t, 9, false);
    trial_close(t);
}

static void sizes_are_reported(void **state) {
    random_shape shape = small_shape(state);
    shape.width = shape.expert_width = 256; /* so that padding is a small part */
    shape.value_size = 64;
    trial *t = suite_open((trial_options){shape, .unchecked = true});
    uint64_t bytes[CACHE_KIND_COUNT] = {0};
    for (const op *o = t->plan->ops; o < t->plan->ops + t->plan->op_count; o++) {
        const attention_op *a = &o->attention;
        bytes[CACHE_STATE] += op_state_floats(o) * sizeof(float);
        if (o->kind == OP_ATTENTION && !a->borrows_cache)
            bytes[attention_cache_kind(a)] +=
                sizeof(uint16_t) * KV_BLOCK_TOKENS * 2 * a->kv_heads * a->head_size;
    }
    for (const op *o = t->plan->ops; o < t->plan->ops + t->plan->op_count; o++)
        if (o->kind == OP_LATENT_ATTENTION)
            bytes[CACHE_FULL] += sizeof(uint16_t) * KV_BLOCK_TOKENS * op_cache_of(o).head_size;
    assert_in_range(t->info.block_bytes, bytes[CACHE_FULL], 2 * bytes[CACHE_FULL]);
    assert_in_range(t->info.window_block_bytes, bytes[CACHE_WINDOW], 2 * bytes[CACHE_WINDOW]);
    assert_in_range(t->info.state_bytes, bytes[CACHE_STATE], 2 * bytes[CACHE_STATE]);
    plan_totals totals = plan_totals_of(t->plan);
    /* Lookup tables may stay in their file. */
    assert_in_range(t->info.weight_bytes, totals.multiplied.bytes + totals.idle.bytes,
                    totals.all.bytes * 5 / 4);
    assert_in_range(t->info.weight_bytes_per_step, totals.multiplied.bytes,
                    totals.multiplied.bytes * 5 / 4);
    trial_close(t);
    suite_expect_fusion(small_shape(state));
}

static void the_same_steps_give_the_same_bits(void **state) {
    suite_expect_repeatable(small_shape(state));
}

static void bits_do_not_depend_on_batch_chunks_or_threads(void **state) {
    const design *d = *state;
    suite_expect_invariant_bits(d->small, KV_F16);
    for (size_t i = 0; i < COUNT_OF(d->variants); i++)
        if (suite_is_full() || i == 1) suite_expect_invariant_bits(d->variants[i], KV_Q8);
}

static void bits_do_not_depend_on_the_rest_of_a_small_step(void **state) {
    const design *d = *state;
    suite_expect_invariant_bits_in_small_steps(d->small, KV_F16);
    for (size_t i = 0; suite_is_full() && i < COUNT_OF(d->variants); i++)
        suite_expect_invariant_bits_in_small_steps(d->variants[i], i % 2 ? KV_Q8 : KV_F16);
}

/* Each round allows only what the last one kept, so more layers' experts stay in their file. */
static void expect_the_same_bits_when_mapped(random_shape shape) {
    float resident[SUITE_VOCABULARY];
    trial_options options = {shape, .unchecked = true};
    for (int round = 0; round < 3; round++) {
        trial *t = suite_open(options);
        assert_int_equal(t->info.mapped_bytes > 0, round > 0);
        uint64_t kept = t->info.weight_bytes - t->info.mapped_bytes;
        assert_true(round == 0 || kept <= options.weight_memory);
        options.weight_memory = kept;
        trial_advance(t, 0, 30);
        trial_advance(t, 0, 1);
        if (round == 0) memcpy(resident, t->logits, sizeof resident);
        assert_memory_equal(resident, t->logits, sizeof resident);
        trial_close(t);
    }
}

static void experts_that_do_not_fit_stay_mapped(void **state) {
    const design *d = *state;
    expect_the_same_bits_when_mapped(d->small);
    for (size_t i = 0; i < COUNT_OF(d->variants); i++)
        if (d->variants[i].experts) expect_the_same_bits_when_mapped(d->variants[i]);
    if (d != &ROUTED) return;
    random_shape low_bit = d->variants[0];
    memcpy(low_bit.types, (block_type[]){TYPE_IQ1_M, TYPE_IQ3_S, TYPE_TQ1_0},
           sizeof(block_type[3]));
    expect_the_same_bits_when_mapped(low_bit);
}

/* ---- Routing ---- */

/* Experts then tie in threes, and the cut falls among them. */
static void repeat_router_rows(plan *p) {
    const weight *router = &p->ops[first_op(p, OP_EXPERTS)->inputs[1]].linear.matrix;
    size_t bytes = weight_row_bytes(router);
    for (int64_t row = router->rows / 3; row < router->rows; row++)
        memcpy((uint8_t *)router->data + row * bytes,
               router->data + (row - router->rows / 3) * bytes, bytes);
}

static void the_lowest_expert_wins_a_tie(void **state) {
    random_shape shape = small_shape(state);
    shape.layers = 1;
    shape.experts = 69;
    shape.chosen = 4;
    trial *t = suite_open((trial_options){shape, .alter = repeat_router_rows});
    trial_advance(t, 0, 17);
    trial_advance(t, 0, 1);
    trial_close(t);
}

/* Logits then pass 88, where exp overflows, and what the experts compute passes 65504. */
static void enlarge_expert_inputs(plan *p) {
    const op *norm = &p->ops[first_op(p, OP_EXPERTS)->inputs[0]];
    for (int32_t i = 0; i < norm->width; i++) ((float *)norm->norm.gains)[i] *= 2000;
}

static void values_beyond_16_bits_survive(void **state) {
    random_shape shape = small_shape(state);
    shape.layers = 1;
    trial *t = suite_open((trial_options){shape, .alter = enlarge_expert_inputs});
    for (int32_t count = 1; count < 20; count *= 4) trial_advance(t, 0, count);
    assert_false(t->results[0].not_finite);
    trial_close(t);
}

/* Every fifth block gets one of the least exponents, which encoders give to blocks of zeros. */
static void shift_exponents(const weight *w, int shift) {
    size_t bytes = (size_t)block_info_of(TYPE_MXFP4)->block_bytes;
    uint8_t *blocks = (uint8_t *)w->data;
    for (size_t i = 0; i < weight_bytes(w) / bytes; i++)
        blocks[i * bytes] = (uint8_t)(i % 5 ? blocks[i * bytes] + shift : (int)(i % 3));
}

static void spread_exponents(plan *p, int shift) {
    const experts_op *experts = &first_op(p, OP_EXPERTS)->experts;
    for (int32_t i = 0; i < experts->count; i++) {
        shift_exponents(&experts->experts[i].up, -shift);
        shift_exponents(&experts->experts[i].down, shift);
    }
}

static void spread_within_16_bits(plan *p) { spread_exponents(p, 8); }
static void spread_beyond_16_bits(plan *p) { spread_exponents(p, 30); }

static void run_mxfp4(random_shape shape, void (*alter)(plan *p)) {
    shape.layers = 1;
    shape.types[0] = TYPE_MXFP4;
    shape.width = shape.expert_width = 96;
    trial *t = suite_open((trial_options){shape, .alter = alter});
    trial_advance(t, 0, 70);
    trial_advance(t, 0, 1);
    assert_false(t->results[0].not_finite);
    trial_close(t);
}

static void mxfp4_has_small_large_and_zero_blocks(void **state) {
    run_mxfp4(small_shape(state), spread_within_16_bits);
}

/* A GPU multiplies many tokens by weights that it has made 16-bit floats of. */
static void mxfp4_weights_may_pass_16_bits(void **state) {
    run_mxfp4(small_shape(state), spread_beyond_16_bits);
}

/* ---- Scores ---- */

/* Both so strong that leaving either out is far past the bound. */
static void cap_and_sharpen_scores(plan *p) {
    attention_op *attention = &first_op(p, OP_ATTENTION)->attention;
    attention->cap = 1.5F;
    attention->growth = 0.7F;
    attention->growth_period = 6;
}

static void scores_are_capped_and_grow(void **state) {
    if (suite_is_mlx()) return; /* which refuses them */
    random_shape shape = small_shape(state);
    shape.layers = 1;
    trial *t = suite_open((trial_options){shape, .alter = cap_and_sharpen_scores});
    static const int32_t steps[] = {4, 1, 35, 1, 7};
    for (size_t i = 0; i < COUNT_OF(steps); i++) trial_advance(t, 0, steps[i]);
    trial_close(t);
}

/* ---- Windows ---- */

/* Two sequences hand blocks to each other, in steps both shorter and longer than the window. */
static void slide(random_shape shape, int32_t context, kv_type type) {
    static const int32_t sizes[] = {70, 1, 1, 24, 1, 5, 97};
    trial *t = suite_open((trial_options){shape, type, .context = context});
    for (size_t i = 0; t->positions[0] + sizes[i % COUNT_OF(sizes)] <= context; i++) {
        trial_ask(t, trial_feed(t, 1, 1 + sizes[i % COUNT_OF(sizes)] / 3));
        trial_advance(t, 0, sizes[i % COUNT_OF(sizes)]);
    }
    trial_close(t);
}

static void windows_recycle_their_blocks(void **state) {
    static const int32_t windows[] = {5, 33, 64, 1, 31, 32, 100, 128};
    random_shape shape = small_shape(state);
    shape.layers = 1;
    shape.chosen = 1;
    for (size_t i = 0; i < (suite_is_full() ? COUNT_OF(windows) : 3); i++) {
        shape.window = windows[i];
        slide(shape, suite_is_full() ? 600 : 102, i % 2 ? KV_Q8 : KV_F16);
    }
}

/* Long enough for a back end to split one query's work. */
static void long_windows(void **state) {
    random_shape shape = small_shape(state);
    shape.layers = suite_is_full() ? 2 : 1;
    shape.heads = 2;
    shape.chosen = 1;
    shape.window = suite_is_full() ? 1029 : 301;
    slide(shape, suite_is_full() ? 3000 : 500, KV_F16);
}

/* ---- Latents ---- */

/* Long enough for a back end to split one query's work, in steps that end on either side of the
 * places where it would. */
static void latents_of_a_long_context(void **state) {
    static const int32_t sizes[] = {97, 97, 58, 9, 1, 3, 97, 97, 70, 1};
    random_shape shape = small_shape(state);
    shape.layers = 1;
    shape.experts = 0;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = suite_open((trial_options){shape, type, .context = 600});
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            if (i % 2) trial_ask(t, trial_feed(t, 1, 1));
            trial_advance(t, 0, sizes[i]);
        }
        trial_close(t);
    }
}

static void sigmoid_scores_choose_within_groups(void **state) {
    random_shape shape = small_shape(state);
    shape.layers = 1;
    shape.experts = 40;
    shape.chosen = 5;
    shape.sigmoid_scores = true;
    for (shape.groups = 0; shape.groups <= 20; shape.groups += 10) {
        shape.groups_chosen = shape.groups / 5 + (shape.groups > 0);
        trial *t = suite_open((trial_options){.shape = shape});
        trial_advance(t, 0, 17);
        trial_advance(t, 0, 2);
        trial_close(t);
    }
}

/* ---- States ---- */

enum { CHECKPOINT = TRIAL_SEQUENCES, SPARE, OTHER_SPARE };

static void resume(trial *t, int32_t sequence, int32_t position, int32_t state_to) {
    t->positions[sequence] = position;
    t->states[sequence] = CHECKPOINT;
    t->next_states[sequence] = state_to;
}

/* Steps shorter than the convolution must take the rest of its history from the old state. */
static void states_are_kept_shared_and_resumed(void **state) {
    enum { KEPT = 13 };
    random_shape shape = small_shape(state);
    shape.layers = 1;
    trial *t = suite_open((trial_options){.shape = shape});
    t->next_states[0] = CHECKPOINT;
    trial_advance(t, 0, KEPT);
    for (int32_t count = 1; count < 70; count *= 2 + count / 4) {
        resume(t, 0, KEPT, SPARE);
        resume(t, 1, KEPT, OTHER_SPARE);
        trial_ask(t, trial_feed(t, 1, 2));
        trial_advance(t, 0, count);
        trial_ask(t, trial_feed(t, 0, 1));
        trial_advance(t, 1, 1);
    }
    /* A new sequence starts from zeros, whatever its two states hold. */
    resume(t, 0, 0, SPARE);
    trial_advance(t, 0, 2);
    trial_advance(t, 0, 1);
    trial_close(t);
}

static void a_state_stays_true_over_a_long_prompt(void **state) {
    random_shape shape = small_shape(state);
    shape.layers = 1;
    shape.experts = 0;
    int32_t context = suite_is_full() ? 9000 : 400;
    trial *t = suite_open((trial_options){shape, .context = context});
    while (t->positions[0] + TRIAL_TOKENS < context) trial_advance(t, 0, TRIAL_TOKENS - 1);
    trial_advance(t, 0, 1);
    trial_close(t);
}

void suite_add_designs(void) {
    static const backend_case common[] = {
        LONG_CASE(few_and_many_tokens),
        BACKEND_CASE(options_and_awkward_sizes),
        BACKEND_CASE(ragged_batches),
        LONG_CASE(decoding_feeds_on_its_own_samples),
        BACKEND_CASE(forks_go_their_own_ways),
        BACKEND_CASE(nan_is_reported_and_does_not_linger),
        BACKEND_CASE(sizes_are_reported),
        LONG_CASE(the_same_steps_give_the_same_bits),
        LONG_CASE(bits_do_not_depend_on_the_rest_of_a_small_step),
        CPU_CASE(bits_do_not_depend_on_batch_chunks_or_threads),
        CPU_CASE(experts_that_do_not_fit_stay_mapped),
    };
    static const backend_case routed[] = {BACKEND_CASE(the_lowest_expert_wins_a_tie),
                                          BACKEND_CASE(sigmoid_scores_choose_within_groups),
                                          BACKEND_CASE(mxfp4_has_small_large_and_zero_blocks),
                                          BACKEND_CASE(mxfp4_weights_may_pass_16_bits),
                                          BACKEND_CASE(values_beyond_16_bits_survive)};
    static const backend_case beside[] = {BACKEND_CASE(values_beyond_16_bits_survive)};
    static const backend_case hybrid[] = {BACKEND_CASE(states_are_kept_shared_and_resumed),
                                          BACKEND_CASE(a_state_stays_true_over_a_long_prompt)};
    static const backend_case clamped[] = {BACKEND_CASE(windows_recycle_their_blocks),
                                           BACKEND_CASE(long_windows),
                                           BACKEND_CASE(scores_are_capped_and_grow)};
    static const backend_case latent[] = {BACKEND_CASE(latents_of_a_long_context)};
    suite_add("routed", common, COUNT_OF(common), &ROUTED);
    suite_add("routed", routed, COUNT_OF(routed), &ROUTED);
    suite_add("beside", common, COUNT_OF(common), &BESIDE);
    suite_add("beside", beside, COUNT_OF(beside), &BESIDE);
    suite_add("hybrid", common, COUNT_OF(common), &HYBRID);
    suite_add("hybrid", hybrid, COUNT_OF(hybrid), &HYBRID);
    suite_add("scan", common, COUNT_OF(common), &SCAN);
    suite_add("scan", hybrid, COUNT_OF(hybrid), &SCAN);
    suite_add_but_for_mlx("latent", common, COUNT_OF(common), &LATENT);
    suite_add_but_for_mlx("latent", latent, COUNT_OF(latent), &LATENT);
    suite_add("clamped", common, COUNT_OF(common), &CLAMPED);
    suite_add("clamped", clamped, COUNT_OF(clamped), &CLAMPED);
}
