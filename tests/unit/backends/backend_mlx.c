/* The conformance suite's cases for what only the MLX back end does. Memory is as MLX counts it. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "backend_suite.h"

#include <cmocka.h>

#include "base/common.h"
#include "plan/self_check.h"

static const random_shape TINY = {32, 32,         SUITE_VOCABULARY, 1, 2, 2,
                                  64, {TYPE_F16}, .type_count = 1};

/* ---- Memory ---- */

static size_t ask_mlx(const char *mangled_name) {
    size_t (*function)(void) = (size_t(*)(void))dlsym(suite_plugin(), mangled_name);
    assert_non_null(function);
    return function ? function() : 0;
}

static size_t active_bytes(void) { return ask_mlx("_ZN3mlx4core17get_active_memoryEv"); }

static void decode_own_sample(trial *t, bool goes_on) {
    int32_t row = trial_feed(t, 0, 1);
    t->tokens[row] = t->results[0].token;
    trial_ask(t, row);
    t->step.goes_on = goes_on;
    trial_run(t);
}

/* The most that is allocated at once, beyond what was there, while sequence 0 decodes. */
static size_t bytes_to_decode(trial *t) {
    void (*reset)(void) =
        (void (*)(void))dlsym(suite_plugin(), "_ZN3mlx4core17reset_peak_memoryEv");
    size_t before = active_bytes();
    if (reset) reset();
    /* Metal lets go of a kernel's inputs a moment after it ends, and a tiny model gains on that. */
    bool goes_on = strcmp(t->info.device, "mlx (cpu)") == 0;
    for (int i = 0; i < 8; i++) decode_own_sample(t, goes_on && i >= 2);
    t->positions[0]--; /* which was not foreseen */
    decode_own_sample(t, false);
    return ask_mlx("_ZN3mlx4core15get_peak_memoryEv") - before;
}

static void a_step_copies_neither_the_pool_nor_its_own_cache(void **state) {
    (void)state;
    enum { PROMPT = 1000 };
    random_shape shape = TINY;
    shape.head_size = 256;
    shape.heads = shape.kv_heads = 1;
    for (int32_t context = 1024; context <= 32768; context *= 32) {
        size_t at_start = active_bytes();
        trial *t = suite_open((trial_options){shape, .context = context, .unchecked = true});
        while (t->positions[0] < PROMPT) trial_advance(t, 0, PROMPT / 8);
        size_t cached = PROMPT * t->info.block_bytes / KV_BLOCK_TOKENS;
        assert_in_range(active_bytes() - at_start - t->info.weight_bytes, cached, cached * 3 / 2);
        /* One copy of the keys alone would be half of it. */
        assert_in_range(bytes_to_decode(t), 1, cached / 8);
        trial_close(t);
        assert_in_range(active_bytes(), 0, at_start + 1024); /* formulas keep their constants */
    }
}

static void a_window_holds_no_more_as_it_slides(void **state) {
    (void)state;
    random_shape shape = TINY;
    shape.design = DESIGN_BESIDE;
    shape.window = 40;
    shape.full_head_size = 64;
    size_t at_start = active_bytes();
    trial *t = suite_open((trial_options){shape, .context = 2048, .unchecked = true});
    while (t->positions[0] < 2000) trial_advance(t, 0, 50);
    assert_in_range(active_bytes() - at_start - t->info.weight_bytes, 1,
                    16 * t->info.window_block_bytes);
    trial_close(t);
}

/* ---- Lanes ---- */

/* Sequence 0 sits out for long enough to lose its lane, and then comes back with a fork. */
static void blocks_outlive_their_lanes(void **state) {
    (void)state;
    random_shape shape = TINY;
    shape.design = DESIGN_BESIDE;
    shape.layers = 2;
    shape.window = 40;
    shape.full_head_size = 32;
    for (kv_type type = KV_F16; type <= KV_Q8; type++) {
        trial *t = suite_open((trial_options){shape, type, .context = 1024});
        t->traced = false;
        for (int i = 0; i < 3; i++) trial_advance(t, 0, 150);
        trial_advance(t, 1, 1);
        size_t with_both = active_bytes();
        for (int i = 0; i < 70; i++) trial_advance(t, 1, 1);
        assert_in_range(with_both - active_bytes(), 14 * t->info.block_bytes, with_both);
        trial_fork(t, 0, 2);
        trial_ask(t, trial_feed(t, 2, 40));
        trial_advance(t, 0, 1);
        trial_close(t);
    }
}

/* Forks take over lanes, draft tokens are taken back, and tables are reused from their start. */
static void lanes_follow_any_history(void **state) {
    (void)state;
    enum { CONTEXT = 512, PARENTS = 4 };
    trial *t = suite_open((trial_options){TINY, .context = CONTEXT});
    int32_t own_blocks[TRIAL_SEQUENCES * CONTEXT / KV_BLOCK_TOKENS];
    memcpy(own_blocks, t->tables, sizeof own_blocks);
    for (int round = 0; round < (suite_is_full() ? 3000 : 200); round++) {
        int32_t chosen = trial_below(t, TRIAL_SEQUENCES), parent = trial_below(t, PARENTS);
        if (chosen >= PARENTS && trial_below(t, 3) == 0) {
            int32_t start = chosen * t->table_length;
            memcpy(t->tables + start, own_blocks + start, t->table_length * sizeof *own_blocks);
            t->positions[chosen] = 0;
            if (trial_below(t, 4)) trial_fork(t, parent, chosen);
        }
        for (int32_t i = 0, count = 1 + trial_below(t, 3); i < count; i++) {
            int32_t sequence = (chosen + 5 * i) % TRIAL_SEQUENCES;
            int32_t length = trial_below(t, 2) ? 1 : 1 + trial_below(t, 40);
            /* Not into a whole block, which a fork may share. */
            t->positions[sequence] -=
                (int32_t)min64(trial_below(t, 3), t->positions[sequence] % KV_BLOCK_TOKENS);
            if (t->positions[sequence] + length < CONTEXT)
                trial_ask(t, trial_feed(t, sequence, length));
        }
        if (t->step.token_count) trial_run(t);
    }
    trial_close(t);
}

/* ---- Running ahead ---- */

static op *first_attention(plan *p) {
    op *o = p->ops;
    while (o->kind != OP_ATTENTION) o++;
    return o;
}

/* The replies cross blocks, outgrow their lanes and slide their windows. Before the last step the
 * plan is spoilt, which goes unseen only if its first layer has already been started. */
static void run_ahead_is_used_and_changes_no_bit(void **state) {
    (void)state;
    enum { STEPS = 44, PROMPT = 250 };
    random_shape shapes[] = {TINY, TINY};
    shapes[0].layers = 7;
    shapes[1].design = DESIGN_BESIDE;
    shapes[1].layers = 2;
    shapes[1].window = 40;
    shapes[1].full_head_size = 32;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        trial_options options = {shapes[i], i ? KV_Q8 : KV_F16, .context = 512, .unchecked = true};
        trial *plain = suite_open(options), *ahead = suite_open(options);
        assert_true(ahead->info.runs_ahead);
        const int32_t prompts[] = {1, PROMPT / 2, PROMPT / 2};
        for (size_t n = 0; n < COUNT_OF(prompts); n++) {
            trial_advance(plain, 0, prompts[n]);
            trial_advance(ahead, 0, prompts[n]);
        }
        for (int n = 1; n <= STEPS; n++) {
            bool lacks_block = shapes[i].window && (ahead->positions[0] + 1) % KV_BLOCK_TOKENS == 0;
            if (n == STEPS) first_attention(ahead->plan)->attention.scale = 0;
            decode_own_sample(plain, false);
            decode_own_sample(ahead, !lacks_block);
            assert_memory_equal(ahead->logits, plain->logits, SUITE_VOCABULARY * sizeof(float));
        }
        trial_close(plain);
        trial_close(ahead);
    }
}

/* ---- Weights ---- */

static void each_type_takes_the_bits_that_the_manual_says(void **state) {
    (void)state;
    const struct {
        block_type type;
        double bits;
    } cases[] = {{TYPE_BF16, 16},
                 {TYPE_Q8_0, 9},
                 {TYPE_Q4_0, 5},
                 {TYPE_Q5_1, 6},
                 {TYPE_Q4_K, 5},
                 {TYPE_Q5_K, 6},
                 {TYPE_Q6_K, 8.5},
                 {TYPE_Q2_K, 8.5},
                 {TYPE_IQ4_XS, 8.5},
                 {TYPE_FP8, 8.5},
                 {TYPE_IQ1_S, 3},
                 {TYPE_IQ1_M, 8.25},
                 {TYPE_IQ2_XXS, 9},
                 {TYPE_IQ2_XS, 8.5},
                 {TYPE_IQ2_S, 8.5},
                 {TYPE_IQ3_XXS, 7},
                 {TYPE_IQ3_S, 5},
                 {TYPE_TQ1_0, 2.25},
                 {TYPE_TQ2_0, 2.25},
                 {TYPE_Q1_0, 2.25},
                 {TYPE_Q2_0, 2.5},
                 {TYPE_MXFP4, 4.25},
                 {block_type_affine(4, 64, SCALE_BF16), 4.5},
                 {block_type_zero_point(4, 128, SCALE_F16), 4.25}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        random_shape shape = {256, 256, 256, 1, 4, 4, 64, {cases[i].type}, 1, .tied = true};
        trial *t = suite_open((trial_options){shape, .unchecked = true});
        assert_int_equal(t->info.weight_bytes, (uint64_t)(256 * 256 * cases[i].bits));
        trial_close(t);
    }
}

static void share_scale(const weight *w) {
    size_t bytes = (size_t)block_info_of(w->type)->block_bytes, row_bytes = weight_row_bytes(w);
    uint8_t *blocks = (uint8_t *)w->data;
    for (size_t at = 0; at < weight_bytes(w); at += bytes)
        memmove(blocks + at, blocks + at / row_bytes * row_bytes, sizeof(float));
}

/* As in files, where a tensor has one outer scale. */
static void share_scales_along_rows(plan *p) {
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        if (o->kind == OP_EMBED) share_scale(&o->embed.table);
        if (o->kind == OP_LINEAR) share_scale(&o->linear.matrix);
        for (int32_t i = 0; o->kind == OP_EXPERTS && i < o->experts.count; i++) {
            share_scale(&o->experts.experts[i].gate);
            share_scale(&o->experts.experts[i].up);
            share_scale(&o->experts.experts[i].down);
        }
    }
}

static void nvfp4_goes_over_without_loss(void **state) {
    (void)state;
    random_shape shape = {512,
                          0,
                          SUITE_VOCABULARY,
                          1,
                          1,
                          1,
                          32,
                          {TYPE_NVFP4},
                          .type_count = 1,
                          .design = DESIGN_ROUTED,
                          .head_norms = true,
                          .experts = 3,
                          .chosen = 2,
                          .expert_width = 32};
    trial *t = suite_open((trial_options){shape, .alter = share_scales_along_rows});
    t->table_bound = BOUND_EXACT;
    suite_run_step_sizes(t);
    trial_close(t);
}

static void shift_bf16(const weight *w, int shift) {
    uint16_t *halves = (uint16_t *)w->data;
    for (int64_t i = 0; i < w->rows * w->columns; i++)
        if (halves[i] & 0x7f80) halves[i] = (uint16_t)(halves[i] + shift * 0x80);
}

static void shrink_up_beside_gate(plan *p) {
    const op *o = p->ops;
    while (o->kind != OP_GATED_FFN) o++;
    shift_bf16(&o->gated_ffn.up, -30);
    shift_bf16(&o->gated_ffn.down, 30);
}

static void joined_weights_keep_their_own_ranges(void **state) {
    (void)state;
    random_shape shape = TINY;
    shape.types[0] = TYPE_BF16;
    trial *t = suite_open((trial_options){shape, .alter = shrink_up_beside_gate});
    suite_run_step_sizes(t);
    trial_close(t);
}

/* ---- Failures ---- */

static void turn_an_odd_count(plan *p) {
    for (op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_ROTARY) o->rotary.kept_columns = 1;
}

static void an_exception_becomes_a_status_that_lasts(void **state) {
    (void)state;
    trial *t = suite_open((trial_options){TINY, .alter = turn_an_odd_count, .unchecked = true});
    trial_feed(t, 0, 2);
    step s = {t->tokens, 2, t->sequences, .sequence_count = 1};
    for (int i = 0; i < 2; i++) {
        lathe_error error = {0};
        assert_int_equal(t->tested->submit(t->runner, &s, &error), LATHE_ERROR_DEVICE);
        assert_non_null(strstr(error.message, "MLX failed: [rope]"));
    }
    trial *other = suite_open((trial_options){.shape = TINY});
    trial_advance(other, 0, 2);
    trial_close(other);
    trial_close(t);
}

static const backend *sound;

static lathe_status submit_a_wrong_token(runner *r, const step *s, lathe_error *error) {
    *(lathe_token *)&s->tokens[s->token_count - 1] ^= 1;
    return sound->submit(r, s, error);
}

static void the_self_check_refuses_wrong_logits(void **state) {
    (void)state;
    trial *t = suite_open((trial_options){TINY, .unchecked = true});
    sound = t->tested;
    backend broken = *sound;
    broken.submit = submit_a_wrong_token;
    self_check check = {"a trial", TINY, {3, 1}};
    lathe_error error = {0};
    assert_int_equal(self_check_against_reference(sound, &check, KV_F16, &error), LATHE_OK);
    assert_int_equal(self_check_against_reference(&broken, &check, KV_F16, &error),
                     LATHE_ERROR_DEVICE);
    assert_non_null(strstr(error.message, "failed its self-check on a trial"));
    trial_close(t);
}

#define MLX_CASE(function) \
    { .name = #function, .run = (function), .mlx_only = true }

void suite_add_mlx(void) {
    static const backend_case cases[] = {
        MLX_CASE(a_step_copies_neither_the_pool_nor_its_own_cache),
        MLX_CASE(a_window_holds_no_more_as_it_slides),
        MLX_CASE(blocks_outlive_their_lanes),
        MLX_CASE(lanes_follow_any_history),
        MLX_CASE(run_ahead_is_used_and_changes_no_bit),
        MLX_CASE(each_type_takes_the_bits_that_the_manual_says),
        MLX_CASE(nvfp4_goes_over_without_loss),
        MLX_CASE(joined_weights_keep_their_own_ranges),
        MLX_CASE(an_exception_becomes_a_status_that_lasts),
        MLX_CASE(the_self_check_refuses_wrong_logits),
    };
    suite_add("mlx", cases, COUNT_OF(cases), NULL);
}
