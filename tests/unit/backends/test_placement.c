/* The CUDA back end over the host shim, on plans that it shares with the CPU back end, and on plans
 * whose ops come in no family's order. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "backends/cpu/cache.h"
#include "backends/cpu/cpu.h"
#include "base/common.h"
#include "plan/random_weights.h"

enum { NEVER = 1 << 20 };

static const backend *cuda;
static backend split, host;
static placement wanted;

static lathe_status prepare_split(const plan *p, const runner_options *options, runner **out,
                                  runner_info *info, lathe_error *error) {
    runner_options shared = *options;
    shared.host = &host;
    shared.is_placed = true;
    shared.placement = wanted;
    return cuda->prepare(p, &shared, out, info, error);
}

/* ---- Each design, cut in each way ---- */

#define SMALL(depth)                                                                             \
    .width = 32, .ffn_width = 32, .vocabulary = SUITE_VOCABULARY, .layers = (depth), .heads = 2, \
    .kv_heads = 1, .head_size = 16, .types = {TYPE_F16}, .type_count = 1
#define EXPERTS .experts = 4, .chosen = 2, .expert_width = 32
#define STATES .taps = 4, .key_heads = 1, .value_heads = 2, .key_size = 16, .value_size = 16
#define GEMMA .design = DESIGN_BESIDE, .window = 20, .full_head_size = 32, .per_layer_width = 8

static const struct {
    random_shape shape;
    placement placement;
} CUTS[] = {
    {{SMALL(2)}, {.tables = true}},
    {{SMALL(2), .tied = true}, {true, 0, 1}},
    {{SMALL(2), EXPERTS, .design = DESIGN_ROUTED}, {false, 1, 0}},
    {{SMALL(2), EXPERTS, .design = DESIGN_CLAMPED, .window = 20}, {true, 2, 1}},
    {{SMALL(3), EXPERTS, STATES, .design = DESIGN_HYBRID}, {true, 3, 2}},
    /* Layer 2 borrows a cache from the host, and layer 3 one from the GPU. */
    {{SMALL(4), GEMMA, .tied = true}, {true, 0, 1}},
    {{SMALL(1), EXPERTS, GEMMA}, {true, 99, 99}},
    /* Of the experts' three codebooks, only IQ3_S's is also that of a resident matrix. */
    {{32, 32, SUITE_VOCABULARY, 1, 2, 1, 16, .type_count = 8, EXPERTS, .design = DESIGN_ROUTED,
      .types = {TYPE_IQ3_S, TYPE_F16, TYPE_F16, TYPE_F16, TYPE_F16, TYPE_IQ2_XS, TYPE_IQ3_S,
                TYPE_IQ1_M}},
     {false, 1, 0}},
};

/* The third step of a shape is the first that only replays its graphs. */
static void run_as_in_service(trial *t) {
    for (int round = 0; round < 3; round++) {
        for (int32_t i = 0; i < 2; i++) {
            int32_t row = trial_feed(t, i, 1);
            t->tokens[row] = token_from_last_step(1 - i);
            trial_ask(t, row)->sampling = (sampling){.temperature = 9, .top_p = 1, .draw = round};
        }
        trial_run(t);
    }
    for (int round = 0; round < 3; round++) {
        for (int32_t row = 0, last = trial_feed(t, round % 2, 3); row <= last; row++)
            trial_ask(t, row);
        trial_run(t);
    }
}

/* In place of a timing, so that each run takes the same path. */
static void convey(int from_tokens, int kilobytes) {
    char text[64];
    snprintf(text, sizeof text, "convey_from=%d,convey_kb=%d", from_tokens, kilobytes);
    setenv("LATHE_CUDA_TUNE", text, 1);
}

static void run_each_cut(int conveys_from) {
    convey(conveys_from, NEVER);
    for (size_t i = 0; i < COUNT_OF(CUTS); i++) {
        wanted = CUTS[i].placement;
        trial *t = trial_open(&split, &(trial_options){.shape = CUTS[i].shape, .threads = 1});
        assert_non_null(strstr(t->info.device, ") + cpu ("));
        assert_int_equal(t->info.host_weight_bytes > 0, wanted.expert_layers + wanted.layers > 0);
        assert_int_equal(t->info.conveys_from, t->info.host_weight_bytes ? conveys_from : 0);
        t->traced = false;   /* its twin is traced instead */
        trial_feed(t, 0, 9); /* with no outputs */
        trial_run(t);
        trial_advance(t, 0, 26);
        trial_fork(t, 0, 1);
        trial_ask(t, trial_feed(t, 1, 3));
        trial_advance(t, 0, 2);
        run_as_in_service(t);
        trial_close(t);
    }
}

static void shared_plans_agree_with_the_reference(void **state) {
    (void)state;
    run_each_cut(NEVER);
}

static void prompts_agree_when_the_weights_come_to_the_gpu(void **state) {
    (void)state;
    run_each_cut(9);
}

/* ---- Choosing by the size of the step ---- */

static int products_on_host;
static useconds_t delay_for_each_token;
static const plan *watched;

static void run_ops_slowly(runner *r, const step *s, value_id first, value_id end) {
    for (value_id value = first; value < end; value++)
        products_on_host += watched->ops[value].kind == OP_GATED_FFN;
    usleep(delay_for_each_token * s->token_count);
    cpu_backend.run_ops(r, s, first, end);
}

static lathe_status prepare_watched(const plan *p, const runner_options *options, runner **out,
                                    runner_info *info, lathe_error *error) {
    watched = p;
    return cpu_backend.prepare(p, options, out, info, error);
}

static void a_slow_host_keeps_only_the_steps_that_decode(void **state) {
    (void)state;
    unsetenv("LATHE_CUDA_TUNE");
    host.prepare = prepare_watched;
    host.run_ops = run_ops_slowly;
    delay_for_each_token = 2000;
    wanted = (placement){true, 0, 1};
    trial *t = trial_open(&split, &(trial_options){.shape = {SMALL(2)}, .threads = 1});
    assert_int_equal(t->info.conveys_from, 16);
    delay_for_each_token = 0;
    static const struct {
        int32_t sequences, each;
        bool is_on_host;
    } steps[] = {{1, 16, false}, {1, 15, true}, {1, 1, true}, {2, 8, true}, {2, 9, false}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        products_on_host = 0;
        for (int32_t n = 0; n < steps[i].sequences; n++)
            trial_ask(t, trial_feed(t, n, steps[i].each));
        trial_run(t);
        assert_int_equal(products_on_host > 0, steps[i].is_on_host);
    }
    trial_close(t);
    host = cpu_backend;
}

static void a_host_that_pins_little_runs_prompts_itself(void **state) {
    (void)state;
    convey(9, NEVER);
    setenv("LATHE_SHIM_PINNED_MEGABYTES", "100", 1);
    wanted = (placement){true, 0, 1};
    trial *t = trial_open(&split, &(trial_options){.shape = {SMALL(2)}, .threads = 1});
    unsetenv("LATHE_SHIM_PINNED_MEGABYTES");
    assert_int_equal(t->info.conveys_from, 0);
    trial_advance(t, 0, 20);
    trial_close(t);
}

/* ---- Choosing the cut ---- */

static lathe_status prepare_within(int megabytes, const plan *p, int64_t blocks, runner_info *info,
                                   lathe_error *error) {
    char text[16];
    snprintf(text, sizeof text, "%d", megabytes);
    setenv("LATHE_SHIM_MEGABYTES", text, 1);
    runner_options options = {.threads = 1,
                              .max_tokens = 8,
                              .max_sequences = 1,
                              .max_outputs = 1,
                              .context = 64,
                              .blocks = 1000,
                              .host = &cpu_backend,
                              .needed_blocks = blocks};
    runner *r = NULL;
    lathe_status status = cuda->prepare(p, &options, &r, info, error);
    cuda->free(r);
    unsetenv("LATHE_SHIM_MEGABYTES");
    return status;
}

/* A table takes 2 MB, and a layer 3.1 MB of experts, 1 MB of attention and 1 MB for 32 blocks. */
static void tables_then_experts_then_layers_leave_a_shrinking_gpu(void **state) {
    (void)state;
    enum { LAYERS = 3, BLOCKS = 32, ROOMY = 291 };
    random_shape shape = {256, 0, 2000, LAYERS, 4, 4, 64, {TYPE_F32}, .type_count = 1};
    shape.design = DESIGN_ROUTED;
    shape.experts = 4, shape.chosen = 2, shape.expert_width = 256;
    plan *p = NULL;
    lathe_error error;
    runner_info info;
    assert_int_equal(random_plan_build(&shape, &p, &error), LATHE_OK);
    assert_int_equal(prepare_within(ROOMY + 4, p, BLOCKS, &info, &error), LATHE_OK);
    assert_string_equal(info.device, "cuda (host shim)");
    uint64_t gpu_layer = info.block_bytes / LAYERS;
    const cpu_kernels *kernels;
    assert_int_equal(cpu_kernels_choose(&kernels, NULL), LATHE_OK);
    uint64_t cpu_layer =
        shape.kv_heads * cache_describe(shape.head_size, KV_F16, kernels).head_bytes;
    int moves = 0;
    for (int megabytes = ROOMY + 3; moves < 2 * LAYERS; megabytes--) {
        assert_int_equal(prepare_within(megabytes, p, BLOCKS, &info, &error), LATHE_OK);
        placement chosen = info.placement;
        int now = chosen.tables + chosen.expert_layers + chosen.layers;
        assert_in_range(now, moves, moves + 1);
        moves = now;
        assert_true(chosen.tables || chosen.expert_layers == 0);
        assert_true(chosen.expert_layers == LAYERS || chosen.layers == 0);
        assert_true(info.blocks >= BLOCKS);
        uint64_t block_bytes = (LAYERS - chosen.layers) * gpu_layer + chosen.layers * cpu_layer;
        assert_in_range(info.block_bytes, block_bytes, block_bytes + 64);
    }
    /* A cache that no cut has room for is no reason to give up speed. */
    assert_int_equal(prepare_within(ROOMY + 4, p, 1000, &info, &error), LATHE_OK);
    assert_string_equal(info.device, "cuda (host shim)");
    assert_int_equal(prepare_within(271, p, BLOCKS, &info, &error), LATHE_ERROR_MEMORY);
    assert_non_null(strstr(error.message, "271 MB free, but even one layer"));
    plan_free(p);
}

/* ---- Ops that the GPU lacks ---- */

static lathe_status prepare_with_host(const plan *p, const runner_options *options, runner **out,
                                      runner_info *info, lathe_error *error) {
    runner_options shared = *options;
    shared.host = &host;
    return cuda->prepare(p, &shared, out, info, error);
}

static void expect_help_from_the_host(const backend *b, trial_options options,
                                      const char *warning) {
    trial *t = trial_open(b, &options);
    assert_non_null(strstr(t->info.device, ") + cpu ("));
    assert_int_equal(t->info.warning.status, LATHE_ERROR_UNSUPPORTED);
    assert_non_null(strstr(t->info.warning.message, warning));
    t->traced = false;
    trial_feed(t, 0, 9); /* with no outputs */
    trial_run(t);
    trial_ask(t, trial_feed(t, 1, 3));
    trial_advance(t, 0, 26);
    run_as_in_service(t);
    trial_close(t);
}

/* Experts beyond CUDA's limit, on the selected rows, whose value is the hidden state. */
static void replace_with_experts(plan *p, int32_t count, int32_t chosen) {
    enum { SIZE = 32 };
    random_maker m = {0};
    plan_builder *builder = &m.builder;
    weight table = random_matrix(&m, TYPE_F16, SUITE_VOCABULARY, SIZE, 1);
    value_id x = plan_select(builder, plan_embed(builder, table));
    gated_ffn_op *all = plan_new_experts(builder, count);
    weight square = random_matrix(&m, TYPE_F16, SIZE, SIZE, 0.2F);
    for (int i = 0; i < count; i++) all[i] = (gated_ffn_op){square, square, .down = square};
    linear_op router = {.matrix = random_matrix(&m, TYPE_F16, count, SIZE, 0.2F)};
    x = plan_experts(builder, x, plan_linear(builder, x, router),
                     (experts_op){all, count, chosen, .renormalise = true});
    plan_linear(builder, x, (linear_op){.matrix = table});
    suite_replace_plan(p, builder, x);
}

static void replace_with_many_experts(plan *p) { replace_with_experts(p, 4097, 2); }
static void replace_with_many_chosen(plan *p) {
    replace_with_experts(p, MAX_CHOSEN_EXPERTS, MAX_CHOSEN_EXPERTS);
}

static void the_host_takes_the_ops_that_the_gpu_lacks(void **state) {
    (void)state;
    backend helped = *cuda;
    helped.prepare = prepare_with_host;
    trial_options options = {{SMALL(2), EXPERTS, .design = DESIGN_ROUTED}, .threads = 1};
    options.shape.head_size = 20;
    const char *warning = "cannot run the attention op in layer 0: it has heads of size 20";
    expect_help_from_the_host(&helped, options, warning);
    convey(9, NEVER);
    wanted = (placement){true, 2, 1};
    expect_help_from_the_host(&split, options, warning);
    options.alter = replace_with_many_experts;
    warning = "cannot run the experts op: it has 4097 experts";
    expect_help_from_the_host(&helped, options, warning);
    expect_help_from_the_host(&split, options, warning);
    options.alter = replace_with_many_chosen;
    expect_help_from_the_host(&helped, options, "it has 32 experts for a token");
}

static void an_op_that_neither_has_is_refused_by_name(void **state) {
    (void)state;
    random_shape shape = {SMALL(1)};
    shape.head_size = 520;
    plan *p = NULL;
    lathe_error error;
    assert_int_equal(random_plan_build(&shape, &p, &error), LATHE_OK);
    assert_int_equal(prepare_within(4000, p, 1, &(runner_info){0}, &error),
                     LATHE_ERROR_UNSUPPORTED);
    assert_non_null(
        strstr(error.message, "the cpu back end cannot run the attention op in layer 0"));
    plan_free(p);
}

/* ---- A cache that grows ---- */

static lathe_status prepare_growing(const plan *p, const runner_options *options, runner **out,
                                    runner_info *info, lathe_error *error) {
    runner_options growing = *options;
    growing.cache_step_bytes = 10000; /* which ends within a page */
    return cuda->prepare(p, &growing, out, info, error);
}

static void decode_two(trial *t) {
    for (int32_t i = 0; i < 2; i++) trial_ask(t, trial_feed(t, i, 1));
    trial_run(t);
}

static void graphs_outlast_a_cache_that_grows_and_shrinks(void **state) {
    (void)state;
    backend growing = *cuda;
    growing.prepare = prepare_growing;
    uint64_t at_first = cuda->spare_memory();
    trial *t = trial_open(&growing, &(trial_options){.shape = {SMALL(2)}, .threads = 1});
    t->traced = false;
    int64_t all = t->info.blocks, few = t->info.cache_step;
    uint64_t when_empty = cuda->spare_memory();
    assert_int_equal(few, 3);
    t->tables[0] = 0;
    t->tables[t->table_length] = 2;
    t->tables[(size_t)2 * t->table_length] = (int32_t)all - 1;

    assert_int_equal(cuda->resize_cache(t->runner, few), few);
    uint64_t with_few = cuda->spare_memory();
    for (int round = 0; round < 3; round++) decode_two(t);
    assert_int_equal(cuda->resize_cache(t->runner, all), all);
    assert_int_equal(when_empty - cuda->spare_memory(), all * t->info.block_bytes);
    trial_advance(t, 2, KV_BLOCK_TOKENS);
    decode_two(t);
    assert_int_equal(cuda->resize_cache(t->runner, few), few);
    assert_int_equal(cuda->spare_memory(), with_few);
    decode_two(t);

    setenv("LATHE_SHIM_HIDDEN_MEGABYTES", "4000", 1);
    assert_int_equal(cuda->resize_cache(t->runner, all), few);
    unsetenv("LATHE_SHIM_HIDDEN_MEGABYTES");
    trial_close(t);
    assert_int_equal(cuda->spare_memory(), at_first);
}

/* ---- Ops in any order ---- */

enum { WIDTH = 32, HEAD = 16, TANGLED_LAYERS = 3, MOVES_EACH = 6, POOL = 4 };

/* Makes a plan by applying random ops to recent values, all of one width. */
typedef struct tangle {
    random_maker maker;
    value_id recent[POOL];
    value_id lender; /* 0 before the first attention */
} tangle;

static uint64_t tangle_seed;

static int32_t below(tangle *t, int32_t limit) {
    return (int32_t)(random_plan_bits(&t->maker.state) % limit);
}

/* Mostly the newest, so that there are chains to fuse. */
static value_id any(tangle *t) { return t->recent[below(t, 3) ? 0 : below(t, POOL)]; }

static weight matrix(tangle *t, int32_t rows) {
    return random_matrix(&t->maker, TYPE_F32, rows, WIDTH, 1 / sqrtf(WIDTH));
}

static value_id linear(tangle *t, value_id x, int32_t rows) {
    return plan_linear(&t->maker.builder, x, (linear_op){.matrix = matrix(t, rows)});
}

static value_id norm(tangle *t, value_id x, int32_t group) {
    const float *gains = random_vector(&t->maker, group, 0.5F, 1.5F);
    return plan_norm(&t->maker.builder, x, (norm_op){gains, group, 1e-2F});
}

static value_id slice(tangle *t, int32_t width) {
    int32_t count = width > 1 ? width / 2 : 1;
    value_id wider = linear(t, any(t), 3 * width);
    return plan_slice(&t->maker.builder, wider, (slice_op){count, count, 3 * count, NULL});
}

static value_id rotate(tangle *t, value_id x) {
    rotary_op rotary = {.head_size = HEAD << below(t, 2), .magnitude = 1.1F};
    rotary.frequencies = random_vector(&t->maker, HEAD, 0, 1);
    rotary.kept_columns = 6 * below(t, 2);
    rotary.adjacent_pairs = below(t, 2);
    return plan_rotary(&t->maker.builder, x, rotary);
}

static gated_ffn_op ffn(tangle *t) {
    gated_ffn_op made = {.activation.kind = ACTIVATION_GELU};
    made.gate = matrix(t, WIDTH);
    made.up = matrix(t, WIDTH);
    made.down = matrix(t, WIDTH);
    made.down_bias = random_vector(&t->maker, WIDTH, -1, 1);
    return made;
}

static value_id experts(tangle *t, value_id x) {
    gated_ffn_op *all = plan_new_experts(&t->maker.builder, 3);
    for (int i = 0; i < 3; i++) all[i] = ffn(t);
    value_id logits = below(t, 2) ? linear(t, any(t), 3) : norm(t, linear(t, x, 3), 3);
    return plan_experts(&t->maker.builder, x, logits, (experts_op){all, 3, 2, .renormalise = true});
}

static value_id attend(tangle *t, value_id q) {
    plan_builder *builder = &t->maker.builder;
    if (t->lender && below(t, 2)) return plan_borrowed_attention(builder, q, t->lender);
    value_id k = rotate(t, norm(t, any(t), HEAD << below(t, 2))), v = below(t, 4) ? any(t) : k;
    attention_op settings = {.heads = 2, .kv_heads = 2, .head_size = HEAD, .scale = 0.1F};
    settings.window = 5 * below(t, 2);
    return t->lender = plan_attention(builder, q, k, v, settings);
}

static value_id gate(tangle *t, value_id x) {
    int32_t kind = below(t, 4);
    value_id gates = kind == 0   ? any(t)
                     : kind == 1 ? linear(t, x, 1)
                                 : slice(t, kind == 2 ? 1 : WIDTH);
    return plan_gate(&t->maker.builder, gates, x, (activation){.kind = ACTIVATION_SIGMOID});
}

static value_id random_op(tangle *t) {
    plan_builder *builder = &t->maker.builder;
    value_id x = any(t), other = t->recent[below(t, POOL)];
    switch (below(t, builder->selected ? 11 : 13)) {
    case 0: return norm(t, x, WIDTH);
    case 1: return norm(t, x, HEAD);
    case 2: return linear(t, x, WIDTH);
    case 3: return plan_gated_ffn(builder, x, ffn(t));
    case 4: return plan_add(builder, x, other);
    case 5: return plan_add(builder, other, x);
    case 6: return plan_scale(builder, x, (scale_op){0.7F, 2 * (float)below(t, 2)});
    case 7: return gate(t, x);
    case 8: return slice(t, WIDTH);
    case 9: return experts(t, x);
    case 10: return builder->selected ? x : rotate(t, x);
    case 11: return attend(t, x);
    default:
        return plan_convolution(
            builder, x,
            (convolution_op){.filters = random_vector(&t->maker, 2 * WIDTH, 0, 1), .taps = 2});
    }
}

static void start_from(tangle *t, value_id x) {
    for (int i = 0; i < POOL; i++) t->recent[i] = x;
}

static void add_ops(tangle *t) {
    for (int i = 0; i < MOVES_EACH; i++) {
        value_id made = random_op(t);
        memmove(t->recent + 1, t->recent, sizeof t->recent - sizeof *t->recent);
        t->recent[0] = made;
    }
}

static void replace_with_tangle(plan *p) {
    tangle t = {.maker = {.state = tangle_seed}};
    plan_builder *builder = &t.maker.builder;
    start_from(&t,
               plan_embed(builder, random_matrix(&t.maker, TYPE_F32, SUITE_VOCABULARY, WIDTH, 1)));
    for (builder->layer = 0; builder->layer < TANGLED_LAYERS; builder->layer++) add_ops(&t);
    start_from(&t, plan_select(builder, any(&t)));
    value_id hidden = t.recent[0];
    add_ops(&t);
    if (below(&t, 2)) hidden = any(&t);
    linear(&t, any(&t), SUITE_VOCABULARY);
    suite_replace_plan(p, builder, hidden);
}

static void ops_in_any_order(void **state) {
    (void)state;
    /* A design whose values the reference follows one by one. */
    trial_options options = {
        {SMALL(1), EXPERTS, .design = DESIGN_ROUTED}, .threads = 1, .alter = replace_with_tangle};
    for (tangle_seed = 0; tangle_seed < (suite_is_full() ? 600 : 16); tangle_seed++) {
        int32_t cut = (int32_t)(tangle_seed % 4);
        wanted = (placement){cut == 1, cut == 1 ? 2 : 0,
                             cut == 3 ? 1 + (int32_t)tangle_seed / 4 % 2 : 0};
        /* A host that is short of memory sends only its later matrices. */
        convey(tangle_seed / 8 % 2 ? 9 : NEVER,
               tangle_seed % 3 ? 4 + (int)tangle_seed % 29 : NEVER);
        trial *t = trial_open(&split, &options);
        trial_advance(t, 0, 10);
        trial_ask(t, trial_feed(t, 1, 1));
        trial_advance(t, 0, 1);
        trial_close(t);
    }
}

#ifdef __APPLE__
static void the_shim_runs_here(void **state) {
    (void)state;
    print_message("macOS has neither CUDA nor its host shim\n");
    skip();
}
#endif

int main(int count, char **arguments) {
    (void)count;
#ifdef __APPLE__
    const struct CMUnitTest absent[] = {cmocka_unit_test(the_shim_runs_here)};
    return cmocka_run_group_tests(absent, NULL, NULL);
#endif
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/../liblathe-cuda-shim.so", dirname(arguments[0]));
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        print_error("%s\n", dlerror());
        return EXIT_FAILURE;
    }
    cuda = ((const backend *(*)(int))dlsym(library, "lathe_backend"))(BACKEND_VERSION);
    host = cpu_backend;
    split = *cuda;
    split.prepare = prepare_split;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shared_plans_agree_with_the_reference),
        cmocka_unit_test(prompts_agree_when_the_weights_come_to_the_gpu),
        cmocka_unit_test(a_slow_host_keeps_only_the_steps_that_decode),
        cmocka_unit_test(a_host_that_pins_little_runs_prompts_itself),
        cmocka_unit_test(tables_then_experts_then_layers_leave_a_shrinking_gpu),
        cmocka_unit_test(the_host_takes_the_ops_that_the_gpu_lacks),
        cmocka_unit_test(an_op_that_neither_has_is_refused_by_name),
        cmocka_unit_test(graphs_outlast_a_cache_that_grows_and_shrinks),
        cmocka_unit_test(ops_in_any_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
