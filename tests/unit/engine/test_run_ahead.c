/* When the engine lets a back end start on the next step. The fake one checks each such step. */
#include <string.h>

#include "engine_rig.h"

enum { PROMPT = 50, REPLY = 200, CROWD = 4, SETTLED = 30 };

static rig_design plain = {.runs_ahead = true};
static rig_design recurrent = {.is_recurrent = true, .runs_ahead = true};
static rig_design hybrid = {.window = 100, .is_recurrent = true, .runs_ahead = true};

static lathe_token prompts[CROWD][PROMPT + REPLY + 1];
static lathe_request requests[CROWD];
static rig_result result;

static lathe_model *load(void **state, lathe_model_options options) {
    options.no_lookup = true;
    lathe_model *model = rig_load_design(*(rig_design *)*state, options);
    for (int i = 0; i < CROWD; i++) {
        rig_fill(prompts[i], PROMPT, (uint64_t)i + 1);
        requests[i] = rig_request(model, prompts[i], PROMPT, REPLY);
    }
    return model;
}

static void expect_reply(lathe_stream *stream, int index) {
    rig_drain(stream, &result);
    assert_true(rig_is_right(&requests[index], &result.choices[0]));
}

static void a_lone_reply_runs_ahead_and_its_chat_resumes(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    expect_reply(rig_start(model, &requests[0]), 0);
    assert_in_range(fake.steps_ahead, REPLY * 9 / 10, REPLY);
    assert_int_equal(fake.steps_dropped, 0);

    memcpy(prompts[0] + PROMPT, result.choices[0].tokens, REPLY * sizeof(lathe_token));
    requests[0].prompt_count = PROMPT + REPLY + 1;
    expect_reply(rig_start(model, &requests[0]), 0);
    assert_int_equal(result.end.cached_tokens, PROMPT + REPLY - 1);
    rig_free(model);
}

static void newcomers_wait_one_step_and_waste_none(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    lathe_stream *streams[CROWD];
    fake_hold();
    streams[0] = rig_start(model, &requests[0]);
    for (int i = 1; i < CROWD; i++) {
        fake_allow_steps(SETTLED);
        streams[i] = rig_start(model, &requests[i]);
        fake_allow_steps(2);
        assert_int_equal(rig_activity(model).running, i + 1);
    }
    assert_true(fake.steps_ahead > SETTLED);
    fake_allow_steps(-1);
    for (int i = 0; i < CROWD; i++) expect_reply(streams[i], i);
    assert_int_equal(fake.steps_dropped, 0);
    rig_free(model);
}

static void a_newcomer_runs_though_the_reply_ahead_is_cancelled(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    fake_hold();
    lathe_stream *cancelled = rig_start(model, &requests[0]);
    fake_allow_steps(SETTLED);
    lathe_stream *newcomer = rig_start(model, &requests[1]);
    lathe_stream_free(cancelled);
    fake_allow_steps(-1);
    expect_reply(newcomer, 1);
    rig_free(model);
}

static void replies_are_right_in_a_cache_too_small_for_them(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.kv_tokens = 512});
    lathe_stream *streams[CROWD];
    fake_hold();
    for (int i = 0; i < CROWD; i++) streams[i] = rig_start(model, &requests[i]);
    fake_allow_steps(-1);
    for (int i = 0; i < CROWD; i++) expect_reply(streams[i], i);
    assert_true(rig_activity(model).preemptions > 0 && fake.steps_ahead > 0);
    rig_free(model);
}

#define ON_EACH(test) ON(plain, test), ON(recurrent, test), ON(hybrid, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH(a_lone_reply_runs_ahead_and_its_chat_resumes),
        ON_EACH(newcomers_wait_one_step_and_waste_none),
        ON_EACH(a_newcomer_runs_though_the_reply_ahead_is_cancelled),
        ON_EACH(replies_are_right_in_a_cache_too_small_for_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
