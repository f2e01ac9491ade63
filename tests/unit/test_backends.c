/* The conformance suite: every back end against the reference, on small random decoders.
 *
 * Arguments name the targets to run, such as "shim" or "gpu"; one that is named may not be skipped.
 * Plug-ins are looked for in the build folder that holds this program. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend_trial.h"

#include <cmocka.h>

#include "backends/cpu/cpu.h"
#include "base/common.h"
#include "plan/reference.h"

static const backend *tested; /* NULL if this machine lacks the target */
static char absence[sizeof(lathe_error)];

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

static trial *open_trial(trial_options options) {
    if (!tested) {
        print_message("%s\n", absence);
        skip();
    }
    return trial_open(tested, &options);
}

static bool is_full(void) { return getenv("LATHE_TEST_FULL") != NULL; }
static int32_t below(trial *t, int32_t limit) {
    return (int32_t)(random_plan_bits(&t->random) % limit);
}

/* Sizes on both sides of where back ends change kernels. */
static void run_step_sizes(trial *t) {
    static const int32_t sizes[] = {33, 1, 2, 3, 7, 9};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) trial_advance(t, 0, sizes[i]);
}

/* ---- Weights and shapes ---- */

static void every_weight_type(void **state) {
    (void)state;
    for (block_type type = 0; type < TYPE_COUNT; type++) {
        random_shape shape = SMALL;
        int block = block_info_of(type)->block_values;
        shape.layers = 1;
        shape.types[0] = type;
        shape.width = block == 1 ? 72 : block == 32 ? 96 : 256;
        shape.ffn_width = block == 1 ? 139 : block == 32 ? 160 : 512;
        shape.heads = block == 256 ? 8 : 6;
        trial *t = open_trial((trial_options){.shape = shape});
        run_step_sizes(t);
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
    trial *t = open_trial((trial_options){.shape = shape});
    run_step_sizes(t);
    trial_close(t);
}

static void a_long_row_is_summed_whole(void **state) {
    (void)state;
    random_shape shape = SMALL;
    shape.layers = 1;
    shape.width = 32;
    shape.ffn_width = 4128;
    shape.types[0] = TYPE_Q4_0;
    trial *t = open_trial((trial_options){.shape = shape});
    trial_advance(t, 0, 10);
    trial_advance(t, 0, 1);
    trial_close(t);
}

static void repacking_adds_at_most_five_percent(void **state) {
    (void)state;
    for (block_type type = 0; type < TYPE_COUNT; type++) {
        random_shape shape = {256, 256, 1024, 1, 4, 4, 64, {type}, 1, .tied = true};
        trial *t = open_trial((trial_options){.shape = shape});
        uint64_t file_bytes = (7 * 256 + 1024) * block_row_bytes(type, 256);
        assert_in_range(t->info.weight_bytes, file_bytes, file_bytes * 105 / 100);
        trial_close(t);
    }
}

static void head_sizes_groups_and_cache_types(void **state) {
    (void)state;
    static const struct {
        int32_t size, heads, kv_heads;
    } cases[] = {{16, 20, 1}, {64, 3, 3}, {80, 6, 2}, {96, 2, 1}, {128, 7, 1}, {256, 4, 2}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        random_shape shape = SMALL;
        shape.layers = 1;
        shape.head_size = cases[i / 2].size;
        shape.heads = cases[i / 2].heads;
        shape.kv_heads = cases[i / 2].kv_heads;
        shape.head_norms = i % 3 == 0;
        shape.adjacent_pairs = i % 4 < 2;
        trial *t = open_trial((trial_options){shape, .kv_type = i % 2 ? KV_Q8 : KV_F16});
        trial_advance(t, 0, 67);
        trial_advance(t, 0, 1);
        trial_close(t);
    }
}

/* ---- Steps ---- */

static void feed_at_random(trial *t) {
    int32_t first = below(t, TRIAL_SEQUENCES);
    for (int32_t i = 0, count = 1 + below(t, 5); i < count; i++) {
        int32_t length = below(t, 2) ? 1 : 1 + below(t, 30);
        int32_t last = trial_feed(t, (first + 5 * i) % TRIAL_SEQUENCES, length);
        for (int32_t row = last - below(t, (int32_t)min64(length, 4)); row <= last; row++)
            for (int32_t times = below(t, 3); times > 0; times--) trial_ask(t, row);
    }
}

static void ragged_batches(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = open_trial((trial_options){SMALL, type, .context = 2048});
        trial_feed(t, 0, TRIAL_TOKENS); /* with no outputs */
        trial_run(t);
        trial_feed(t, 1, TRIAL_OUTPUTS);
        for (int32_t row = 0; row < TRIAL_OUTPUTS; row++) trial_ask(t, row);
        trial_run(t);
        for (int i = 0; i < (is_full() ? 100 : 6); i++) {
            feed_at_random(t);
            trial_run(t);
        }
        trial_close(t);
    }
}

static void long_contexts(void **state) {
    (void)state;
    int32_t context = is_full() ? 9000 : 1200;
    random_shape shape = {32, 32, 67, 1, 2, 1, 32, {TYPE_F32}, .type_count = 1};
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = open_trial((trial_options){shape, type, .context = context});
        while (t->positions[0] + TRIAL_TOKENS < context) trial_advance(t, 0, TRIAL_TOKENS - 1);
        trial_advance(t, 0, 1);
        trial_ask(t, trial_feed(t, 1, 1));
        trial_ask(t, trial_feed(t, 0, 5));
        trial_run(t);
        trial_advance(t, 0, context - t->positions[0]);
        trial_close(t);
    }
}

/* Without a trace, as in service: a GPU records these steps and replays them. */
static void decoding_feeds_on_its_own_samples(void **state) {
    (void)state;
    static const int32_t batches[] = {12, 12, 12, 3, 3, 3, 1, 1, 1};
    trial *t = open_trial((trial_options){.shape = SMALL});
    t->traced = false;
    for (int32_t i = 0; i < TRIAL_SEQUENCES; i++) trial_ask(t, trial_feed(t, i, i ? i : 59));
    trial_run(t);
    for (size_t n = 0; n < COUNT_OF(batches); n++) {
        for (int32_t i = 0; i < batches[n]; i++) {
            int32_t row = trial_feed(t, i, 1);
            t->tokens[row] = token_from_last_step(batches[n] - 1 - i);
            trial_ask(t, row)->sampling = (sampling){.temperature = 1, .top_p = 1, .draw = n + i};
        }
        trial_run(t);
    }
    trial_close(t);
}

static void sequences_share_and_copy_blocks(void **state) {
    (void)state;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = open_trial((trial_options){SMALL, .kv_type = type});
        int32_t *original = t->tables, *fork = original + t->table_length;
        trial_advance(t, 0, KV_BLOCK_TOKENS + 9);
        fork[0] = original[0];
        t->positions[1] = t->positions[0];
        assert_int_equal(tested->copy_block(t->runner, CACHE_FULL, original[1], fork[1], NULL),
                         LATHE_OK);
        reference_backend.copy_block(t->reference, CACHE_FULL, original[1], fork[1], NULL);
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
    trial *t = open_trial((trial_options){SMALL, .alter = enlarge_feed_forward});
    run_step_sizes(t);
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
        trial *t = open_trial((trial_options){shape, .alter = break_feed_forward});
        t->traced = false;
        for (int32_t count = 1; count < 20; count *= 4) {
            trial_advance(t, 0, count);
            assert_true(t->results[0].not_finite);
        }
        trial_close(t);
    }
}

/* ---- Sampling ---- */

enum { LARGE_VOCABULARY = 5003, ADJUSTMENTS = 600 };

#define ONE_OF(t, ...) \
    ((float[]){__VA_ARGS__})[below((t), sizeof((float[]){__VA_ARGS__}) / sizeof(float))]

typedef struct sampling_lists {
    logit_adjustment adjustments[ADJUSTMENTS];
    uint32_t allowed[LARGE_VOCABULARY / 32 + 1];
} sampling_lists;

static void ask_at_random(trial *t, step_output *output, sampling_lists *lists) {
    sampling *s = &output->sampling;
    s->temperature = ONE_OF(t, 0, 0.05F, 0.3F, 1, 1, 3);
    s->top_k = (int32_t)ONE_OF(t, 0, 0, 0, 1, 3, 40, 700, 4500, 9999);
    s->top_p = ONE_OF(t, 1, 1, 1, 0, 0.02F, 0.3F, 0.95F);
    s->min_p = ONE_OF(t, 0, 0, 0, 0.05F, 0.5F, 1);
    s->draw = t->random;
    s->adjustments = lists->adjustments;
    s->adjustment_count = (int32_t)ONE_OF(t, 0, 0, 1, ADJUSTMENTS);
    for (int32_t i = 0; i < s->adjustment_count; i++)
        lists->adjustments[i] = (logit_adjustment){8 * i + below(t, 8), ONE_OF(t, 1, 0.5F, 2),
                                                   ONE_OF(t, 0, 2, -INFINITY)};
    int32_t one_in = (int32_t)ONE_OF(t, 0, 0, 0, 2, 500, 1e6F); /* the last allows nothing */
    memset(lists->allowed, 0, sizeof lists->allowed);
    for (int32_t token = 0; one_in && token < t->shape.vocabulary; token++)
        lists->allowed[token / 32] |= (uint32_t)(below(t, one_in) == 0) << token % 32;
    s->allowed = one_in ? lists->allowed : NULL;
    output->sample = below(t, 8) > 0;
    output->want_logprob = below(t, 2);
    output->target = below(t, t->shape.vocabulary);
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
        trial *t = open_trial((trial_options){shape, .alter = ties ? repeat_head_rows : NULL});
        t->traced = false;
        for (int round = 0; round < (is_full() ? 20 : 2 - ties); round++) {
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
    /* Leaders this far apart share a GPU thread, which defeats its first guess at the cutoff. */
    static const logit_adjustment leaders[] = {{3, 1, 9}, {515, 1, 9}, {1027, 1, 9}};
    static const sampling cutoffs[] = {
        {leaders, COUNT_OF(leaders), .temperature = 9, .top_k = 2, .top_p = 1},
        {.temperature = 9, .top_k = 2, .top_p = 1},
        {.temperature = 9, .top_p = 0.003F},
        {.temperature = 9, .top_k = 5, .top_p = 0.5F},
        {.temperature = 9, .top_p = 1, .min_p = 0.93F},
    };
    random_shape shape = SMALL;
    shape.vocabulary = 1100;
    trial *t = open_trial((trial_options){.shape = shape});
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

/* ---- Repeatability ---- */

enum { PROMPT = 75 };

/* The logits after a prompt that is fed in pieces, beside `others` other sequences. */
static void run_prompt(trial_options options, int32_t piece, int32_t others, float *logits) {
    trial *t = open_trial(options);
    t->traced = false;
    while (t->positions[0] < PROMPT) {
        for (int32_t i = 1; i <= others; i++) trial_ask(t, trial_feed(t, i, i));
        trial_advance(t, 0, (int32_t)min64(piece, PROMPT - t->positions[0]));
    }
    size_t length = options.shape.vocabulary;
    memcpy(logits, t->logits + others * length, length * sizeof *logits);
    trial_close(t);
}

static void the_same_steps_give_the_same_bits(void **state) {
    (void)state;
    float first[67], second[67];
    run_prompt((trial_options){.shape = SMALL}, PROMPT - 1, 0, first);
    run_prompt((trial_options){.shape = SMALL}, PROMPT - 1, 0, second);
    assert_memory_equal(first, second, sizeof first);
}

static void bits_do_not_depend_on_batch_chunks_or_threads(void **state) {
    (void)state;
    static const random_shape shapes[] = {
        {256, 256, 67, 2, 4, 2, 64, {TYPE_Q4_K, TYPE_Q6_K, TYPE_Q5_K}, 3, .head_norms = true},
        {96, 160, 67, 2, 6, 2, 80, {TYPE_Q8_0, TYPE_Q4_0, TYPE_Q5_1}, 3, .biases = true},
        {72, 139, 67, 2, 3, 1, 32, {TYPE_BF16, TYPE_F16, TYPE_F32}, 3, .adjacent_pairs = true},
    };
    static const struct {
        int32_t piece, others, threads;
    } ways[] = {{1, 0, 1}, {7, 3, 2}, {33, 1, 3}};
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        trial_options options = {shapes[i / 2], i % 2 ? KV_Q8 : KV_F16, .threads = 1};
        float whole[67], pieced[67];
        run_prompt(options, PROMPT, 0, whole);
        for (size_t w = 0; w < COUNT_OF(ways); w++) {
            options.threads = ways[w].threads;
            run_prompt(options, ways[w].piece, ways[w].others, pieced);
            assert_memory_equal(whole, pieced, sizeof whole);
        }
    }
}

static void fusion_is_described(void **state) {
    (void)state;
    trial *t = open_trial((trial_options){.shape = SMALL});
    value_id kernel_of[64], kernels = 0;
    memset(kernel_of, -1, sizeof kernel_of);
    tested->describe_fusion(t->runner, kernel_of);
    for (value_id value = 0; value < t->plan->op_count; value++) {
        assert_in_range(kernel_of[value], 0, value);
        assert_int_equal(kernel_of[kernel_of[value]], kernel_of[value]);
        kernels += kernel_of[value] == value;
    }
    assert_true(kernels < t->plan->op_count);
    trial_close(t);
}

/* ---- Targets ---- */

/* Sets `tested` if the back end runs here, on a device whose name starts with `device`. */
static void try_backend(const backend *b, const char *device) {
    plan *p = NULL;
    runner *r = NULL;
    runner_info info;
    lathe_error error;
    if (random_plan_build(&SMALL, &p, &error) != LATHE_OK) abort();
    lathe_status status = b->prepare(p,
                                     &(runner_options){.threads = 1,
                                                       .kv_type = KV_F16,
                                                       .max_tokens = 1,
                                                       .max_sequences = 1,
                                                       .max_outputs = 1,
                                                       .context = 1,
                                                       .blocks = 1},
                                     &r, &info, &error);
    if (status == LATHE_ERROR_NOT_FOUND)
        snprintf(absence, sizeof absence, "%s", error.message);
    else if (status == LATHE_OK && strncmp(info.device, device, strlen(device)) != 0)
        snprintf(absence, sizeof absence, "this machine gives only %s", info.device);
    else
        tested = b; /* any other failure is for the tests to report */
    if (status == LATHE_OK) b->free(r);
    plan_free(p);
}

static void try_cpu(const char *level) {
    char device[32];
    snprintf(device, sizeof device, "cpu (%s", level);
    setenv("LATHE_CPU", level, 1);
    try_backend(&cpu_backend, device);
}

static void try_plugin(const char *folder, const char *file) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/../%s", folder, file);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        snprintf(absence, sizeof absence, "%s", dlerror());
        return;
    }
    const backend *(*entry)(int) = (const backend *(*)(int))dlsym(library, "lathe_backend");
    if (!entry || entry(BACKEND_VERSION + 1)) abort();
    try_backend(entry(BACKEND_VERSION), "cuda");
}

static int run_target(const char *name, const char *folder, bool required) {
    static const struct CMUnitTest for_all[] = {
        cmocka_unit_test(every_weight_type),
        cmocka_unit_test(mixed_types_at_width_576),
        cmocka_unit_test(a_long_row_is_summed_whole),
        cmocka_unit_test(repacking_adds_at_most_five_percent),
        cmocka_unit_test(head_sizes_groups_and_cache_types),
        cmocka_unit_test(ragged_batches),
        cmocka_unit_test(long_contexts),
        cmocka_unit_test(decoding_feeds_on_its_own_samples),
        cmocka_unit_test(sequences_share_and_copy_blocks),
        cmocka_unit_test(values_beyond_16_bits_survive),
        cmocka_unit_test(nan_is_reported),
        cmocka_unit_test(sampling_follows_its_definition),
        cmocka_unit_test(cutoffs_keep_exactly_the_right_tokens),
        cmocka_unit_test(the_same_steps_give_the_same_bits),
        cmocka_unit_test(fusion_is_described),
    };
    static const struct CMUnitTest for_cpu[] = {
        cmocka_unit_test(bits_do_not_depend_on_batch_chunks_or_threads)};
    bool is_shim = strcmp(name, "shim") == 0, is_cpu = !is_shim && strcmp(name, "gpu") != 0;
    tested = NULL;
    if (is_cpu)
        try_cpu(name);
    else
        try_plugin(folder, is_shim ? "liblathe-cuda-shim.so" : "liblathe-cuda.so");
    print_message("Target: %s\n", name);
    if (!tested && (required || is_shim)) {
        print_error("%s\n", absence);
        return 1;
    }
    return cmocka_run_group_tests_name(name, for_all, NULL, NULL) +
           (is_cpu ? cmocka_run_group_tests_name(name, for_cpu, NULL, NULL) : 0);
}

int main(int count, char **arguments) {
    static const char *const targets[] = {"plain", "avx2", "avx512", "shim", "gpu"};
    const char *folder = dirname(arguments[0]);
    int failures = 0;
    for (int i = 1; i < count; i++) failures += run_target(arguments[i], folder, true);
    for (size_t i = 0; count == 1 && i < COUNT_OF(targets); i++)
        failures += run_target(targets[i], folder, false);
    return failures > 0;
}
