/* Models with sliding or recurrent layers, through the public API, on the fake back end. */
#include <string.h>

#include "base/common.h"
#include "engine/cache/paged_cache.h"
#include "engine/load/cache_budget.h"
#include "engine_rig.h"

enum { WINDOW = 100, REPLY = 40, ROLE = 3 };

static rig_design windowed = {.window = WINDOW};
static rig_design recurrent = {.is_recurrent = true};
static rig_design both = {.window = WINDOW, .is_recurrent = true};

/* Each message ends with the stop token, and each reply starts with a role's name. */
static struct chat {
    lathe_token tokens[RIG_LONGEST_PROMPT];
    int32_t count;
} chat;
static rig_result result;

static lathe_model *load(void **state, lathe_model_options options) {
    options.no_lookup = true;
    chat.count = 0;
    return rig_load_design(*(rig_design *)*state, options);
}

static void add_text(int32_t count, uint64_t text) {
    rig_fill(chat.tokens + chat.count, (size_t)count, text);
    chat.count += count;
}

static void add_message(int32_t count, uint64_t text) {
    add_text(count, text);
    chat.tokens[chat.count++] = BYTE_MODEL_STOP;
}

static void add_question(int32_t count, uint64_t text) {
    add_message(count, text);
    add_text(ROLE, 0);
}

static void add_reply(void) {
    memcpy(chat.tokens + chat.count, result.choices[0].tokens, REPLY * sizeof *chat.tokens);
    chat.count += REPLY;
    add_message(0, 0);
}

/* Checks the reply to the chat, and returns how many tokens of the prompt had to be run. */
static int64_t ask(lathe_model *model) {
    lathe_request request = rig_request(model, chat.tokens, (size_t)chat.count, REPLY);
    long before = fake.tokens;
    result = *rig_run(model, &request);
    assert_true(rig_is_right(&request, &result.choices[0]));
    int64_t run = fake.tokens - before - (REPLY - 1);
    assert_int_equal(result.end.cached_tokens, chat.count - run);
    return run;
}

static void an_early_branch_recomputes_what_was_dropped(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    add_text(3000, 1);
    assert_int_equal(ask(model), 3000);
    chat.count = 500;
    add_text(20, 2);
    assert_int_equal(ask(model), 520);
    chat.count = 500; /* which is now known as a place where prompts part */
    add_text(20, 3);
    assert_int_equal(ask(model), 20);
    rig_free(model);
}

static void nothing_of_one_document_shows_in_the_next(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.max_running = 1});
    for (int32_t document = 1; document <= 100; document++) {
        chat.count = 0;
        chat.tokens[chat.count++] = document;
        add_text(document * 37 % 300, 1);
        assert_int_equal(ask(model), chat.count);
    }
    rig_free(model);
}

static void later_turns_of_a_long_chat_cost_their_own_size(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.context = RIG_LONGEST_PROMPT});
    add_question(15000, 1);
    assert_int_equal(ask(model), chat.count);
    for (uint64_t text = 2; text < 6; text++) {
        add_reply();
        add_question(60, text);
        /* The reply's last token was never run. */
        assert_int_equal(ask(model), 2 + 60 + 1 + ROLE);
    }
    rig_free(model);
}

static void a_chat_resumes_wherever_it_is_commonly_changed(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    add_message(700, 1);
    int32_t after_system = chat.count;
    add_question(500, 2);
    ask(model);
    add_reply();
    int32_t last_message = chat.count;
    add_question(600, 3);
    ask(model);

    assert_in_range(ask(model), 1, ROLE); /* a regenerated reply */

    add_message(10, 4); /* a template that leaves out the reply's reasoning */
    add_question(50, 5);
    assert_in_range(ask(model), 1, ROLE + 11 + 51 + ROLE);

    chat.count = last_message; /* an edited message */
    add_question(200, 6);
    assert_in_range(ask(model), 1, 2 + 201 + ROLE);

    chat.count = after_system; /* another chat */
    add_question(80, 7);
    assert_int_equal(ask(model), 81 + ROLE);
    rig_free(model);
}

static void an_edit_deep_in_a_prompt_costs_a_multiple_of_its_depth(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.context = RIG_LONGEST_PROMPT});
    add_text(12000, 1);
    ask(model);
    for (int32_t depth = 200; depth < 2000; depth *= 3) {
        chat.tokens[chat.count - depth] ^= 1;
        assert_in_range(ask(model), depth, 8 * depth);
    }
    rig_free(model);
}

static void a_window_stops_growing(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.checkpoint_bytes = -1});
    add_text(10, 1);
    lathe_request request = rig_request(model, chat.tokens, 10, 3000);
    assert_true(rig_is_right(&request, &rig_run(model, &request)->choices[0]));
    assert_int_equal(fake.highest_ids[CACHE_FULL] + 1, divide_up(3009, KV_BLOCK_TOKENS));
    assert_int_equal(fake.highest_ids[CACHE_WINDOW] + 1, divide_up(WINDOW, KV_BLOCK_TOKENS) + 1);
    rig_free(model);
}

static int64_t bytes_touched(const rig_design *design) {
    return (design->window ? (fake.highest_ids[CACHE_WINDOW] + 1) * FAKE_WINDOW_BLOCK_BYTES : 0) +
           (design->is_recurrent ? (fake.highest_ids[CACHE_STATE] + 1) * FAKE_STATE_BYTES : 0);
}

static int64_t checkpoint_size(const rig_design *design) {
    return paged_cache_window_claim(design->window, INT16_MAX) * FAKE_WINDOW_BLOCK_BYTES +
           design->is_recurrent * FAKE_STATE_BYTES;
}

static void checkpoints_stay_within_their_budget(void **state) {
    const rig_design *design = *state;
    int64_t one = checkpoint_size(design);
    int64_t chunk = design->window ? 512 / KV_BLOCK_TOKENS * FAKE_WINDOW_BLOCK_BYTES : 0;
    int64_t budget = 5 * one;
    lathe_model *model = load(state, (lathe_model_options){.checkpoint_bytes = budget});
    for (uint64_t text = 1; text <= 100; text++) {
        chat.count = 0;
        add_question(900, text);
        ask(model);
        assert_in_range(rig_activity(model).checkpoint_bytes, 1, budget);
        add_reply();
        add_question(20, text);
        assert_int_equal(ask(model), 2 + 21 + ROLE); /* the oldest gave way */
    }
    assert_true(rig_activity(model).checkpoint_bytes > budget - one);
    assert_in_range(bytes_touched(design), 1, budget + 2 * one + chunk);
    rig_free(model);
}

static void the_system_prompt_outlasts_a_long_chat(void **state) {
    lathe_model_options options = {.context = RIG_LONGEST_PROMPT,
                                   .checkpoint_bytes = 8 * checkpoint_size(*state)};
    lathe_model *model = load(state, options);
    add_message(700, 1);
    int32_t after_system = chat.count;
    for (uint64_t text = 2; text < 14; text++) {
        add_question(300, text);
        ask(model);
        add_reply();
    }
    chat.count = after_system;
    add_question(80, 99);
    assert_int_equal(ask(model), 81 + ROLE);
    rig_free(model);
}

/* A table of 4 GiB, and 128 experts of 192 MiB each, eight of them for a token. */
static void caches_have_room_beside_experts_that_exceed_memory(void **state) {
    (void)state;
    const int64_t gib = (int64_t)1 << 30;
    weight matrix = {.type = TYPE_F32, .rows = 4096, .columns = 4096};
    gated_ffn_op expert = {.gate = matrix, .up = matrix, .down = matrix};
    op ops[] = {
        {.kind = OP_EMBED, .embed.table = {.type = TYPE_F32, .rows = 1 << 18, .columns = 4096}},
        {.kind = OP_EXPERTS, .experts = {.experts = &expert, .count = 128, .chosen = 8}},
    };
    plan p = {.ops = ops, .op_count = COUNT_OF(ops)};
    assert_in_range(cache_budget_on_host(&p, 16 * gib), gib, 2 * gib);
    assert_in_range(cache_budget_on_host(&p, 28 * gib), 2 * gib, 3 * gib); /* not the table's */
    assert_int_equal(cache_budget_on_host(&p, gib), 0);
    assert_int_equal(cache_budget_on_gpu(&p, 16 * gib), 2 * gib);
    assert_int_equal(cache_budget_on_gpu(&p, 48 * gib), 19 * gib);
}

static void no_budget_means_no_reuse(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.checkpoint_bytes = -1});
    add_question(500, 1);
    for (int i = 0; i < 2; i++) assert_int_equal(ask(model), chat.count);
    assert_int_equal(rig_activity(model).checkpoint_bytes, 0);
    rig_free(model);
}

static lathe_request sampled_request(const lathe_model *model, int32_t max_tokens) {
    lathe_request request = rig_request(model, chat.tokens, (size_t)chat.count, max_tokens);
    request.temperature = 1;
    request.seed = 7;
    request.choices = RIG_MAX_CHOICES;
    return request;
}

/* Checks four choices against those of a roomy model with full attention. */
static lathe_activity check_choices(void **state, lathe_model_options options, int32_t max_tokens) {
    lathe_model *model = load(state, options);
    add_question(700, 1);
    lathe_request request = sampled_request(model, max_tokens);
    result = *rig_run(model, &request);
    lathe_activity activity = rig_activity(model);
    long tokens = fake.tokens;
    rig_free(model);

    model = rig_load((lathe_model_options){0}, NULL);
    const rig_result *expected = rig_run(model, &request);
    for (int i = 0; i < RIG_MAX_CHOICES; i++)
        assert_string_equal(result.choices[i].text, expected->choices[i].text);
    if (activity.preemptions == 0)
        assert_in_range(tokens, fake.tokens, fake.tokens + RIG_MAX_CHOICES * ROLE);
    rig_free(model);
    return activity;
}

static void choices_run_their_prompt_once(void **state) {
    assert_int_equal(check_choices(state, (lathe_model_options){0}, 50).preemptions, 0);
}

static void choices_survive_preemption(void **state) {
    lathe_model_options options = {.kv_tokens = 1200};
    assert_true(check_choices(state, options, 400).preemptions > 0);
    options.checkpoint_bytes = -1;
    options.kv_tokens = 1600;
    assert_true(check_choices(state, options, 800).preemptions > 0);
}

static void a_failure_leaves_no_false_checkpoint(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    add_message(300, 1);
    add_question(300, 2);
    lathe_request request = rig_request(model, chat.tokens, (size_t)chat.count, REPLY);
    fake.fail_copies = true;
    rig_drain(rig_start(model, &request), &result);
    assert_string_equal(result.error.message, "the fake copy failed");
    fake.fail_copies = false;
    assert_int_equal(ask(model), chat.count);

    add_reply();
    chat.tokens[chat.count++] = FAKE_NAN_TOKEN;
    request.prompt_count = (size_t)chat.count;
    rig_drain(rig_start(model, &request), &result);
    assert_int_equal(result.error.status, LATHE_ERROR_DEVICE);
    chat.count--;
    add_question(20, 3);
    ask(model);
    rig_free(model);
}

#define ON_EACH(test) ON(windowed, test), ON(recurrent, test), ON(both, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH(an_early_branch_recomputes_what_was_dropped),
        ON_EACH(nothing_of_one_document_shows_in_the_next),
        ON_EACH(later_turns_of_a_long_chat_cost_their_own_size),
        ON_EACH(a_chat_resumes_wherever_it_is_commonly_changed),
        ON_EACH(an_edit_deep_in_a_prompt_costs_a_multiple_of_its_depth),
        ON(windowed, a_window_stops_growing),
        ON_EACH(checkpoints_stay_within_their_budget),
        ON_EACH(the_system_prompt_outlasts_a_long_chat),
        cmocka_unit_test(caches_have_room_beside_experts_that_exceed_memory),
        ON_EACH(no_budget_means_no_reuse),
        ON_EACH(choices_run_their_prompt_once),
        ON_EACH(choices_survive_preemption),
        ON(recurrent, a_failure_leaves_no_false_checkpoint),
        ON(both, a_failure_leaves_no_false_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
