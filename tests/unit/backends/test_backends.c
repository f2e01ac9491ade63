/* The conformance suite: every back end against the reference, on small random decoders. The dense
 * cases are here, the other designs' in backend_designs.c, and how to run them in backend_suite.h.
 */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "base/common.h"
#include "plan/reference.h"
#include "plan/sampling.h"
#include "quant/codebook.h"

static const random_shape SMALL = {.width = 64,
                                   .ffn_width = 96,
                                   .vocabulary = 67,
                                   .layers = 2,
                                   .heads = 4,
                                   .kv_heads = 2,
                                   .head_size = 32,
                                   .types = {TYPE_F16},
                                   .type_count = 1,
                                   .biases = true};

/* ---- Weights and shapes ---- */

static void every_weight_type(void **state) {
    (void)state;
    for (block_type type = 0; type < TYPE_COUNT; type++) {
        if (!suite_tries_type(type)) continue;
        random_shape shape = SMALL;
        int block = block_info_of(type)->block_values;
        shape.layers = 1;
        shape.types[0] = type;
        shape.width = block == 1 ? 72 : block == 32 ? 96 : block;
        shape.ffn_width = block == 1 ? 139 : block == 32 ? 160 : block == 256 ? 512 : 256 + block;
        shape.heads = block > 64 ? 8 : 6;
        trial *t = suite_open((trial_options){.shape = shape});
        suite_run_step_sizes(t);
        trial_close(t);
    }
}

static void rows_that_end_inside_a_block(void **state) {
    (void)state;
    const block_type types[] = {TYPE_Q4_K, TYPE_NVFP4, TYPE_FP8,
                                TYPE_Q1_0, TYPE_Q2_0,  block_type_zero_point(4, 128, SCALE_F16)};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        random_shape shape = SMALL;
        shape.layers = 1;
        shape.types[0] = types[i];
        shape.width = 96;
        shape.ffn_width = 320;
        shape.heads = 2;
        trial *t = suite_open((trial_options){.shape = shape});
        suite_run_step_sizes(t);
        trial_close(t);
    }
}

static void mixed_types_at_width_576(void **state) {
    (void)state;
    random_shape shape = {576,
                          192,
                          131,
                          1,
                          9,
                          3,
                          64,
                          .type_count = 5,
                          .tied = true,
                          .types = {TYPE_Q8_0, TYPE_Q5_0, TYPE_BF16, TYPE_Q4_1, TYPE_Q4_0}};
    trial *t = suite_open((trial_options){.shape = shape});
    suite_run_step_sizes(t);
    trial_close(t);
}

static void a_long_row_is_summed_whole(void **state) {
    (void)state;
    random_shape shape = SMALL;
    shape.layers = 1;
    shape.width = 32;
    shape.ffn_width = 4128;
    shape.types[0] = TYPE_Q4_0;
    trial *t = suite_open((trial_options){.shape = shape});
    trial_advance(t, 0, 10);
    trial_advance(t, 0, 1);
    trial_close(t);
}

static void repacking_adds_a_few_percent_at_most(void **state) {
    (void)state;
    if (suite_is_mlx()) return; /* it keeps to MLX's layouts, whose sizes backend_mlx.c checks */
    for (block_type type = 0; type < TYPE_COUNT; type++) {
        if (!suite_tries_type(type)) continue;
        random_shape shape = {256, 256, 1024, 1, 4, 4, 64, {type}, 1, .tied = true};
        trial *t = suite_open((trial_options){shape, .unchecked = true});
        uint64_t file_bytes = (7 * 256 + 1024) * block_row_bytes(type, 256);
        /* CUDA multiplies by f16, so only its tables keep all of a 32-bit float. */
        if (type == TYPE_F32 && suite_is_cuda()) file_bytes -= 7 * 256 * 256 * sizeof(uint16_t);
        const codebook *book = block_info_of(type)->codebook;
        int percent = book && book->has_even_signs ? 107 : 105; /* with the eighth sign stored */
        /* CUDA stores a codebook once, in bytes; and four of TQ1_0's digits in seven bits. */
        if (book && suite_is_cuda()) file_bytes += (uint64_t)book->entry_values << book->index_bits;
        if (type == TYPE_TQ1_0 && suite_is_cuda()) percent = 108;
        /* It also counts the three norms, which are 2% of so small a file. */
        if (block_type_is_low_bit(type) && suite_is_cuda()) file_bytes += sizeof(float[3][256]);
        assert_in_range(t->info.weight_bytes, file_bytes, file_bytes * percent / 100);
        trial_close(t);
    }
}

static void head_sizes_groups_and_cache_types(void **state) {
    (void)state;
    static const struct {
        int32_t size, heads, kv_heads;
    } cases[] = {{16, 20, 1}, {64, 3, 3},  {80, 6, 2}, {96, 2, 1},
                 {128, 7, 1}, {256, 4, 2}, {512, 2, 1}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        random_shape shape = SMALL;
        shape.layers = 1;
        shape.head_size = cases[i / 2].size;
        shape.heads = cases[i / 2].heads;
        shape.kv_heads = cases[i / 2].kv_heads;
        shape.head_norms = i % 3 == 0;
        shape.adjacent_pairs = i % 4 < 2;
        trial *t = suite_open((trial_options){shape, i % 2 ? KV_Q8 : KV_F16, .context = 70});
        trial_advance(t, 0, suite_is_short() ? 35 : 67);
        trial_advance(t, 0, 1);
        trial_close(t);
    }
}

/* ---- Steps ---- */

static void ragged_batches(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = suite_open((trial_options){SMALL, type, .context = 2048});
        trial_feed(t, 0, TRIAL_TOKENS); /* with no outputs */
        trial_run(t);
        trial_feed(t, 1, TRIAL_OUTPUTS);
        for (int32_t row = 0; row < TRIAL_OUTPUTS; row++) trial_ask(t, row);
        trial_run(t);
        for (int i = 0; i < (suite_is_full() ? 100 : 6); i++) suite_run_ragged_step(t);
        trial_close(t);
    }
}

static void long_and_short_sequences_share_a_step(void **state) {
    (void)state;
    for (int partial = 0; partial < 2; partial++) {
        random_shape shape = {32, 32, 67, 1, 2, 1, 32, {TYPE_F32}, .type_count = 1};
        shape.original_context = 16;
        shape.kept_columns = 8 * partial;
        trial *t = suite_open((trial_options){.shape = shape});
        t->is_long[1] = t->is_long[2] = true;
        for (int32_t count = 13; count > 0; count -= 12) {
            for (int32_t i = 0; i < 4; i++) trial_ask(t, trial_feed(t, i, count));
            trial_run(t);
        }
        trial_advance(t, 1, 9);
        trial_advance(t, 0, 1);
        trial_close(t);
    }
}

static void long_contexts(void **state) {
    (void)state;
    int32_t context = suite_is_full() ? 9000 : 1200;
    random_shape shape = {32, 32, 67, 1, 2, 1, 32, {TYPE_F32}, .type_count = 1};
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = suite_open((trial_options){shape, type, .context = context});
        while (t->positions[0] + TRIAL_TOKENS < context) trial_advance(t, 0, TRIAL_TOKENS - 1);
        trial_advance(t, 0, 1);
        trial_ask(t, trial_feed(t, 1, 1));
        trial_ask(t, trial_feed(t, 0, 5));
        trial_run(t);
        trial_advance(t, 0, context - t->positions[0]);
        trial_close(t);
    }
}

static void decoding_feeds_on_its_own_samples(void **state) {
    (void)state;
    suite_decode_own_samples(SMALL);
}

/* A back end that has started on the next step must notice each way in which it differs. */
static void follow_steps_that_go_on(random_shape shape) {
    enum { SAME, OTHER_TOKEN, FEWER, OTHER_SEQUENCE, FORKED, OTHER_STATE };
    static const int changes[] = {SAME,  SAME,        SAME, OTHER_TOKEN,    SAME,
                                  FEWER, SAME,        SAME, OTHER_SEQUENCE, FORKED,
                                  SAME,  OTHER_STATE, SAME};
    trial *t = suite_open((trial_options){.shape = shape});
    t->traced = false;
    /* The third waits where the second will be when it takes its place. */
    static const int32_t prompts[] = {29, 3, 10};
    for (int32_t i = 0; i < 3; i++) trial_ask(t, trial_feed(t, i, prompts[i]));
    trial_run(t);
    for (size_t n = 0; n < COUNT_OF(changes); n++) {
        if (changes[n] == FORKED) trial_fork(t, 0, 1);
        if (changes[n] == OTHER_STATE) t->next_states[0] = TRIAL_SEQUENCES;
        for (int32_t i = 0; i < (changes[n] == FEWER ? 1 : 2); i++) {
            int32_t row = trial_feed(t, changes[n] == OTHER_SEQUENCE ? 2 * i : i, 1);
            t->tokens[row] = (t->results[i].token + (changes[n] == OTHER_TOKEN)) % shape.vocabulary;
            trial_ask(t, row);
        }
        t->step.goes_on = true;
        trial_run(t);
    }
    trial_close(t);
}

static void a_step_that_goes_on_may_be_followed_by_any(void **state) {
    (void)state;
    follow_steps_that_go_on(SMALL);
}

static void a_state_is_kept_until_the_step_after_it_is_submitted(void **state) {
    (void)state;
    follow_steps_that_go_on((random_shape){.design = DESIGN_HYBRID,
                                           .width = 32,
                                           .ffn_width = 32,
                                           .vocabulary = SUITE_VOCABULARY,
                                           .layers = 2,
                                           .heads = 2,
                                           .kv_heads = 1,
                                           .head_size = 16,
                                           .types = {TYPE_F16},
                                           .type_count = 1,
                                           .taps = 4,
                                           .key_heads = 1,
                                           .value_heads = 2,
                                           .key_size = 16,
                                           .value_size = 16});
}

static void sequences_share_and_copy_blocks(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = suite_open((trial_options){SMALL, .kv_type = type});
        trial_advance(t, 0, KV_BLOCK_TOKENS + 9);
        trial_fork(t, 0, 1);
        trial_ask(t, trial_feed(t, 1, 3));
        trial_ask(t, trial_feed(t, 0, 2));
        trial_run(t);
        /* A new sequence must not see what is left in a reused block. */
        t->positions[0] = 0;
        trial_advance(t, 0, 2);
        trial_close(t);
    }
}

/* ---- Numbers out of range ---- */

static float *first_ffn_gains(plan *p) {
    const op *o = p->ops;
    while (o->kind != OP_GATED_FFN) o++;
    return (float *)p->ops[o->inputs[0]].norm.gains;
}

static void enlarge_feed_forward(plan *p) {
    for (int32_t i = 0; i < SMALL.width; i++) first_ffn_gains(p)[i] *= 2000;
}

static void values_beyond_16_bits_survive(void **state) {
    (void)state;
    trial *t = suite_open((trial_options){SMALL, .alter = enlarge_feed_forward});
    suite_run_step_sizes(t);
    assert_false(t->results[0].not_finite);
    trial_close(t);
}

static void break_feed_forward(plan *p) { first_ffn_gains(p)[5] = NAN; }

static void nan_is_reported(void **state) {
    (void)state;
    for (int quantised = 0; quantised < 2; quantised++) {
        random_shape shape = SMALL;
        shape.layers = 1;
        shape.types[0] = quantised ? TYPE_Q8_0 : TYPE_F16;
        trial *t = suite_open((trial_options){shape, .alter = break_feed_forward});
        t->traced = false;
        for (int32_t count = 1; count < 20; count *= 4) {
            trial_advance(t, 0, count);
            assert_true(t->results[0].not_finite);
        }
        trial_close(t);
    }
}

/* ---- Sampling ---- */

enum { LARGE_VOCABULARY = 5003, REAL_VOCABULARY = 151936, ADJUSTMENTS = 600 };

#define ONE_OF(t, ...) \
    ((float[]){__VA_ARGS__})[trial_below((t), sizeof((float[]){__VA_ARGS__}) / sizeof(float))]

typedef struct sampling_lists {
    logit_adjustment adjustments[ADJUSTMENTS];
    uint32_t allowed[REAL_VOCABULARY / 32 + 1];
} sampling_lists;

static void ask_at_random(trial *t, step_output *output, sampling_lists *lists) {
    sampling *s = &output->sampling;
    s->temperature = ONE_OF(t, 0, 0.05F, 0.3F, 1, 1, 3);
    s->top_k = (int32_t)ONE_OF(t, 0, 0, 0, 1, 3, 40, 700, 4500, 9999);
    s->top_p = ONE_OF(t, 1, 1, 1, 0, 0.02F, 0.3F, 0.95F);
    s->min_p = ONE_OF(t, 0, 0, 0, 0.05F, 0.5F, 1);
    s->temperature_last = trial_below(t, 2);
    s->draw = t->random;
    s->adjustments = lists->adjustments;
    s->adjustment_count = (int32_t)ONE_OF(t, 0, 0, 1, ADJUSTMENTS);
    for (int32_t i = 0; i < s->adjustment_count; i++)
        lists->adjustments[i] = (logit_adjustment){8 * i + trial_below(t, 8), ONE_OF(t, 1, 0.5F, 2),
                                                   ONE_OF(t, 0, 2, -INFINITY)};
    int32_t one_in = (int32_t)ONE_OF(t, 0, 0, 0, 2, 500, 1e6F); /* the last allows nothing */
    memset(lists->allowed, 0, sizeof lists->allowed);
    for (int32_t token = 0; one_in && token < t->shape.vocabulary; token++)
        lists->allowed[token / 32] |= (uint32_t)(trial_below(t, one_in) == 0) << token % 32;
    s->allowed = one_in ? lists->allowed : NULL;
    output->sample = trial_below(t, 8) > 0;
    output->want_logprob = trial_below(t, 2);
    output->target = trial_below(t, t->shape.vocabulary);
    output->top_count = (int32_t)ONE_OF(t, 0, 0, 3, MAX_TOP_LOGPROBS);
}

/* Every logit then equals many others. */
static void repeat_head_rows(plan *p) {
    const weight *head = &p->ops[p->logits].linear.matrix;
    size_t bytes = block_row_bytes(head->type, head->columns);
    for (int64_t row = 7; row < head->rows; row++)
        memcpy((uint8_t *)head->data + row * bytes, head->data + row % 7 * bytes, bytes);
}

static void sampling_follows_its_definition(void **state) {
    (void)state;
    static sampling_lists lists[TRIAL_OUTPUTS];
    random_shape shape = {32, 32, LARGE_VOCABULARY, 1, 1, 1, 32, {TYPE_F32}, .type_count = 1};
    for (int ties = 0; ties < 2; ties++) {
        trial *t = suite_open((trial_options){shape, .alter = ties ? repeat_head_rows : NULL});
        t->traced = false;
        for (int round = 0; round < (suite_is_full() ? 20 : 2 - ties); round++) {
            trial_feed(t, 0, TRIAL_OUTPUTS / 4);
            for (int i = 0; i < TRIAL_OUTPUTS; i++)
                ask_at_random(t, trial_ask(t, i / 4), &lists[i]);
            trial_run(t);
        }
        trial_close(t);
    }
}

/* With a handful of tokens left, one too many or too few soon changes a sample. */
static void cutoffs_keep_exactly_the_right_tokens(void **state) {
    (void)state;
    /* Leaders this close share a GPU's stretch, which defeats its first guess at the cutoff. */
    static const logit_adjustment leaders[] = {{3, 1, 9}, {35, 1, 9}, {201, 1, 9}};
    static const sampling cutoffs[] = {
        {leaders, COUNT_OF(leaders), .temperature = 9, .top_k = 2, .top_p = 1},
        {.temperature = 9, .top_k = 2, .top_p = 1},
        {.temperature = 9, .top_p = 0.003F},
        {.temperature = 9, .top_k = 5, .top_p = 0.5F},
        {.temperature = 9, .top_p = 1, .min_p = 0.93F},
    };
    random_shape shape = SMALL;
    shape.vocabulary = 1100;
    trial *t = suite_open((trial_options){.shape = shape});
    for (size_t n = 0; n < COUNT_OF(cutoffs); n++) {
        trial_feed(t, 0, 4);
        for (int i = 0; i < 24; i++) {
            sampling *s = &trial_ask(t, i / 6)->sampling;
            *s = cutoffs[n];
            s->draw = random_plan_bits(&t->random);
        }
        trial_run(t);
    }
    trial_close(t);
}

/* Too many tokens for a GPU to shortlist, and more stretches than it has threads for a row. */
static void sampling_at_a_real_vocabulary(void **state) {
    (void)state;
    static sampling_lists lists[TRIAL_OUTPUTS];
    random_shape shape = {32, 32, REAL_VOCABULARY, 1, 1, 1, 32, {TYPE_Q8_0}, .type_count = 1};
    trial *t = suite_open((trial_options){.shape = shape});
    t->traced = false;
    for (int round = 0; round < (suite_is_full() ? 8 : 1); round++) {
        trial_feed(t, 0, 1);
        for (int i = 0; i < (suite_is_full() ? 12 : 4); i++)
            ask_at_random(t, trial_ask(t, 0), &lists[i]);
        trial_run(t);
    }
    trial_close(t);
}

/* Against the CPU's sampler on draws of its own, by Pearson's test. */
static void samples_are_distributed_as_on_the_cpu(void **state) {
    (void)state;
    enum { VOCABULARY = 300, CPU_DRAWS = 20000, LIKELY = 7 };
    static const logit_adjustment leaders[LIKELY] = {{3, 1, 30},   {70, 1, 29},  {131, 1, 28},
                                                     {200, 1, 31}, {256, 1, 29}, {257, 1, 27},
                                                     {299, 1, 30}};
    static const sampling settings[] = {
        {leaders, LIKELY, .temperature = 2, .top_p = 0.8F},
        {leaders, LIKELY, .temperature = 2, .top_k = 5, .top_p = 1, .min_p = 0.2F},
    };
    random_shape shape = {32, 32, VOCABULARY, 1, 1, 1, 32, {TYPE_F32}, .type_count = 1};
    trial *t = suite_open((trial_options){shape, .unchecked = true});
    t->traced = false;
    int rounds = suite_is_full() ? 50 : 4;
    for (size_t n = 0; n < COUNT_OF(settings); n++) {
        double seen[VOCABULARY] = {0}, expected[VOCABULARY] = {0};
        for (int round = 0; round < rounds; round++) {
            t->positions[0] = 0;
            trial_feed(t, 0, 1);
            for (int i = 0; i < TRIAL_OUTPUTS; i++) {
                sampling *s = &trial_ask(t, 0)->sampling;
                *s = settings[n];
                s->draw = random_plan_bits(&t->random);
            }
            trial_run(t);
            for (int i = 0; i < TRIAL_OUTPUTS; i++) seen[t->results[i].token]++;
        }
        step_output output = {.sample = true, .sampling = settings[n]};
        for (int i = 0; i < CPU_DRAWS; i++) {
            float scratch[2 * VOCABULARY];
            step_result result;
            output.sampling.draw = random_plan_bits(&t->random);
            sample_row(&output, t->logits, VOCABULARY, scratch, &result);
            expected[result.token] += (double)rounds * TRIAL_OUTPUTS / CPU_DRAWS;
        }
        double chi_square = 0;
        int drawn = 0;
        for (int i = 0; i < VOCABULARY; i++) {
            drawn += seen[i] > 0;
            if (seen[i] > 0 || expected[i] > 0)
                chi_square += pow(seen[i] - expected[i], 2) / expected[i];
        }
        assert_in_range(drawn, 3, LIKELY);
        assert_true(chi_square <
                    28); /* exceeded by chance once in 10,000, at 6 degrees of freedom */
    }
    trial_close(t);
}

/* ---- Repeatability ---- */

static void the_same_steps_give_the_same_bits(void **state) {
    (void)state;
    suite_expect_repeatable(SMALL);
}

static void bits_do_not_depend_on_batch_chunks_or_threads(void **state) {
    (void)state;
    static const random_shape shapes[] = {
        {256, 256, 67, 2, 4, 2, 64, {TYPE_Q4_K, TYPE_Q6_K, TYPE_Q5_K}, 3, .head_norms = true},
        {96, 160, 67, 2, 6, 2, 80, {TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_1}, 3, .biases = true},
        {72, 139, 67, 2, 3, 1, 32, {TYPE_BF16, TYPE_F16, TYPE_F32}, 3, .adjacent_pairs = true},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i += suite_is_short() ? 3 : 1)
        suite_expect_invariant_bits(shapes[i / 2], i % 2 ? KV_Q8 : KV_F16);
    /* Between them, each kind of tile that the low-bit types share. */
    random_shape low_bit = {256,
                            256,
                            67,
                            1,
                            4,
                            2,
                            64,
                            {TYPE_IQ1_M, TYPE_IQ2_XS, TYPE_IQ3_XXS, TYPE_TQ1_0},
                            .type_count = 4};
    suite_expect_invariant_bits(low_bit, KV_F16);
}

static void bits_do_not_depend_on_the_rest_of_a_small_step(void **state) {
    (void)state;
    random_shape shape = {256, 288, 67, 1, 9, 1, 32, {TYPE_Q4_K}, 1, .head_norms = true};
    suite_expect_invariant_bits_in_small_steps(shape, KV_F16);
    if (suite_is_full()) suite_expect_invariant_bits_in_small_steps(SMALL, KV_Q8);
}

static void fusion_is_described(void **state) {
    (void)state;
    suite_expect_fusion(SMALL);
}

/* ---- Refusals ---- */

/* As a plug-in would see an op that was added after it was built. */
static void an_unknown_op_is_refused(void **state) {
    (void)state;
    trial *t = suite_open((trial_options){SMALL, .unchecked = true});
    plan changed = *t->plan;
    op ops[64];
    assert_in_range(changed.op_count, 1, COUNT_OF(ops));
    changed.ops = memcpy(ops, changed.ops, changed.op_count * sizeof *ops);
    for (op *o = ops; o < ops + changed.op_count; o++) {
        assert_true(t->tested->supports(o, NULL));
        if (o->kind == OP_ROTARY && o->layer == 1) o->kind = (op_kind)1000;
    }
    const backend both[] = {*t->tested, reference_backend};
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        runner *r = NULL;
        lathe_error error;
        assert_int_equal(both[i].prepare(&changed, &t->limits, &r, &(runner_info){0}, &error),
                         LATHE_ERROR_UNSUPPORTED);
        assert_non_null(strstr(error.message, both[i].name));
        assert_non_null(strstr(error.message, "cannot run the unknown op in layer 1"));
    }
    trial_close(t);
}

int main(int count, char **arguments) {
    static const backend_case cases[] = {
        BACKEND_CASE(every_weight_type),
        BACKEND_CASE(rows_that_end_inside_a_block),
        BACKEND_CASE(mixed_types_at_width_576),
        BACKEND_CASE(a_long_row_is_summed_whole),
        BACKEND_CASE(repacking_adds_a_few_percent_at_most),
        BACKEND_CASE(head_sizes_groups_and_cache_types),
        LONG_CASE(ragged_batches),
        BACKEND_CASE(long_and_short_sequences_share_a_step),
        LONG_CASE(long_contexts),
        BACKEND_CASE(decoding_feeds_on_its_own_samples),
        BACKEND_CASE(a_step_that_goes_on_may_be_followed_by_any),
        BACKEND_CASE(a_state_is_kept_until_the_step_after_it_is_submitted),
        BACKEND_CASE(sequences_share_and_copy_blocks),
        BACKEND_CASE(values_beyond_16_bits_survive),
        BACKEND_CASE(nan_is_reported),
        BACKEND_CASE(sampling_follows_its_definition),
        LONG_CASE(cutoffs_keep_exactly_the_right_tokens),
        LONG_CASE(sampling_at_a_real_vocabulary),
        LONG_CASE(samples_are_distributed_as_on_the_cpu),
        LONG_CASE(the_same_steps_give_the_same_bits),
        LONG_CASE(bits_do_not_depend_on_the_rest_of_a_small_step),
        BACKEND_CASE(fusion_is_described),
        BACKEND_CASE(an_unknown_op_is_refused),
        CPU_CASE(bits_do_not_depend_on_batch_chunks_or_threads),
    };
    suite_add("dense", cases, COUNT_OF(cases), NULL);
    suite_add_designs();
    suite_add_mlx();
    suite_add_products();
    return suite_run(count, arguments);
}
