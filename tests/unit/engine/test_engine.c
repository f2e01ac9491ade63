/* Many requests at once, through the public API, on the fake back end. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/common.h"
#include "engine/stream.h"
#include "engine_rig.h"

static lathe_token text[BYTE_MODEL_CONTEXT];
static rig_result result;

static void expect_right(lathe_stream *stream, const lathe_request *request) {
    rig_drain(stream, &result);
    assert_string_equal(result.error.message, "");
    assert_true(rig_is_right(request, &result.choices[0]));
}

static void a_second_turn_reuses_the_prompt_and_the_reply(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){0}, NULL);
    lathe_token chat[200];
    rig_fill(chat, COUNT_OF(chat), 1);
    lathe_request request = rig_request(model, chat, 100, 20);
    expect_right(rig_start(model, &request), &request);
    assert_int_equal(result.end.cached_tokens, 0);

    memcpy(chat + 100, result.choices[0].tokens, 20 * sizeof *chat);
    request.prompt_count = 150;
    long before = fake.tokens;
    expect_right(rig_start(model, &request), &request);
    assert_int_equal(result.end.cached_tokens, 119); /* the reply's last token was never run */
    assert_int_equal(fake.tokens - before, 31 + 19);

    chat[70] ^= 1; /* an edit in the middle of a block */
    expect_right(rig_start(model, &request), &request);
    assert_int_equal(result.end.cached_tokens, 70);
    assert_int_equal(fake.copies, 1);

    request.no_prefix_reuse = true;
    expect_right(rig_start(model, &request), &request);
    assert_int_equal(result.end.cached_tokens, 0);
    rig_free(model);
}

static void prefixes_stay_with_their_owner(void **state) {
    (void)state;
    const int64_t owners[] = {0, 1, 2, INT64_MAX}; /* 1 and 2 are also blocks' serial numbers */
    lathe_model *model = rig_load((lathe_model_options){0}, NULL);
    lathe_request request = rig_request(model, text, 100, 5);
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT_OF(owners); i++) {
            request.cache_owner = owners[i];
            expect_right(rig_start(model, &request), &request);
            assert_int_equal(result.end.cached_tokens, round ? 99 : 0);
        }
    }
    request.prompt = text + 32; /* as in the second block of the first request */
    request.cache_owner = 1;
    expect_right(rig_start(model, &request), &request);
    assert_int_equal(result.end.cached_tokens, 0);

    request.cache_owner = -1;
    lathe_stream *stream;
    assert_int_equal(lathe_generate(model, &request, &stream, NULL), LATHE_ERROR_ARGUMENT);
    rig_free(model);
}

static void choices_share_their_prompt_and_draw_apart(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){.max_running = 3}, NULL);
    lathe_request request = rig_request(model, text, 700, 10);
    request.temperature = 1;
    request.choices = 4;
    request.no_prefix_reuse = true;
    result = *rig_run(model, &request);
    assert_int_equal(fake.tokens, 699 + 4 * 10);
    assert_int_equal(result.end.generated_tokens, 40);
    for (int i = 1; i < 4; i++)
        assert_string_not_equal(result.choices[i].text, result.choices[i - 1].text);

    request.choices = 1;
    assert_string_equal(rig_run(model, &request)->choices[0].text, result.choices[0].text);
    request.seed++;
    assert_string_not_equal(rig_run(model, &request)->choices[0].text, result.choices[0].text);
    rig_free(model);
}

/* Each reply alone, then all at once. Frees the model, and returns how often it preempted. */
static int64_t check_that_company_changes_nothing(lathe_model *model) {
    enum { COUNT = 8 };
    lathe_request requests[COUNT];
    lathe_stream *streams[COUNT];
    static rig_reply alone[COUNT];
    for (int i = 0; i < COUNT; i++) {
        requests[i] = rig_request(model, text + 50 * (i % 3), 40, 200);
        requests[i].seed = (uint64_t)i;
        requests[i].ignore_stop_tokens = true;
        requests[i].temperature = 1;
        requests[i].frequency_penalty = 0.5F;
        alone[i] = rig_run(model, &requests[i])->choices[0];
    }
    fake_hold();
    for (int i = 0; i < COUNT; i++) streams[i] = rig_start(model, &requests[i]);
    fake_allow_steps(-1);
    for (int i = 0; i < COUNT; i++) {
        rig_drain(streams[i], &result);
        assert_int_equal(result.choices[0].count, 200);
        assert_memory_equal(result.choices[0].tokens, alone[i].tokens, sizeof alone[i].tokens);
    }
    int64_t preemptions = rig_activity(model).preemptions;
    rig_free(model);
    return preemptions;
}

static void a_seeded_reply_survives_batching_and_preemption(void **state) {
    (void)state;
    lathe_model_options options = {
        .size = sizeof options, .device = "cpu", .threads = 1, .kv_tokens = 320};
    assert_true(check_that_company_changes_nothing(rig_load(options, NULL)) > 0);

    char *folder = byte_model_write("lasttoken");
    lathe_model *on_cpu = NULL;
    assert_int_equal(lathe_model_load(folder, &options, &on_cpu, NULL), LATHE_OK);
    byte_model_remove(folder);
    check_that_company_changes_nothing(on_cpu);
}

static void count_call(void *counter) { ++*(atomic_int *)counter; }

static void freeing_a_stream_stops_its_work_within_a_step(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){.max_running = 1}, NULL);
    atomic_int notices = 0;
    lathe_request endless = rig_request(model, text, 10, -1);
    endless.notify = count_call;
    endless.notify_context = &notices;
    fake_hold();
    lathe_stream *cancelled = rig_start(model, &endless);
    fake_allow_steps(3);
    assert_int_equal(notices, 3);

    lathe_request next = rig_request(model, text + 1, 10, 2);
    lathe_stream *stream = rig_start(model, &next);
    assert_null(lathe_stream_next(stream, 0));
    assert_null(lathe_stream_next(stream, 2));
    lathe_stream_free(cancelled);
    fake_allow_steps(-1);
    expect_right(stream, &next);
    assert_int_equal(fake.steps, 3 + 1 + 2);
    assert_int_equal(notices, 3);
    rig_free(model);
}

static void an_unread_stream_pauses_and_gives_way(lathe_model_options options) {
    lathe_model *model = rig_load(options, NULL);
    lathe_request slow = rig_request(model, text, 10, 2000);
    lathe_stream *unread = rig_start(model, &slow);
    lathe_request other = rig_request(model, text + 1, 2000, 5);
    expect_right(rig_start(model, &other), &other);
    assert_int_equal(fake.tokens, (9 + STREAM_MAX_UNREAD) + (2000 + 4));
    expect_right(unread, &slow);
    rig_free(model);
}

static void an_unread_stream_gives_up_its_slot(void **state) {
    (void)state;
    an_unread_stream_pauses_and_gives_way((lathe_model_options){.max_running = 1});
}

static void an_unread_stream_gives_up_its_blocks(void **state) {
    (void)state;
    an_unread_stream_pauses_and_gives_way((lathe_model_options){.kv_tokens = 2016});
}

static void a_full_queue_refuses_at_once(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){.max_running = 2, .max_waiting = 3}, NULL);
    lathe_request request = rig_request(model, text, 10, 10);
    lathe_stream *streams[6];
    fake_hold();
    for (int i = 0; i < 5; i++) streams[i] = rig_start(model, &request);
    fake_allow_steps(1);
    assert_int_equal(lathe_generate(model, &request, &streams[5], NULL), LATHE_ERROR_BUSY);
    assert_null(streams[5]);
    lathe_activity load = rig_activity(model);
    assert_true(load.running == 2 && load.waiting == 3 && load.blocks_in_use == 2);

    lathe_stream_free(streams[4]);
    fake_allow_steps(1);
    streams[4] = rig_start(model, &request);
    fake_allow_steps(-1);
    for (int i = 0; i < 5; i++) expect_right(streams[i], &request);
    rig_free(model);
}

static void expect_failure(lathe_model *model, const lathe_request *request, const char *cause) {
    rig_drain(rig_start(model, request), &result);
    assert_int_equal(result.error.status, LATHE_ERROR_DEVICE);
    assert_non_null(strstr(result.error.message, cause));
    assert_int_equal(result.choices[0].count, 0);
}

static void a_failure_ends_only_the_requests_concerned(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){0}, NULL);
    lathe_request sound = rig_request(model, text, 50, 1000);
    lathe_stream *stream = rig_start(model, &sound);
    lathe_request faulty = rig_request(model, (lathe_token[]){1, FAKE_NAN_TOKEN}, 2, 5);
    expect_failure(model, &faulty, "NaN");
    expect_right(stream, &sound);

    faulty.prompt = (lathe_token[]){1, FAKE_ERROR_TOKEN};
    expect_failure(model, &faulty, "the fake device failed");
    float logits[BYTE_MODEL_VOCABULARY];
    assert_int_equal(lathe_logits(model, faulty.prompt, 2, 1, logits, NULL), LATHE_ERROR_DEVICE);
    fake.fail_copies = true;
    expect_failure(model, &sound, "the fake copy failed");
    fake.fail_copies = false;
    expect_right(rig_start(model, &sound), &sound);
    rig_free(model);
}

static void an_idle_engine_uses_no_processor(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){0}, NULL);
    lathe_request request = rig_request(model, text, 10, 2000);
    lathe_stream *unread = rig_start(model, &request);
    const struct timespec pause = {.tv_nsec = 50000000};
    while (fake.steps < STREAM_MAX_UNREAD) nanosleep(&pause, NULL);
    clock_t before = clock();
    for (int i = 0; i < 4; i++) nanosleep(&pause, NULL);
    assert_true(clock() - before < CLOCKS_PER_SEC / 50);
    lathe_stream_free(unread);
    rig_free(model);
}

typedef struct user {
    lathe_model *model;
    uint64_t seed;
    int requests, wrong;
    pthread_t thread;
    rig_result result;
} user;

/* A fifth of the requests are abandoned part of the way through. */
static void *act_as_user(void *argument) {
    user *u = argument;
    lathe_token prompt[200];
    for (int i = 0; i < u->requests; i++) {
        size_t count = 1 + random_below(&u->seed, COUNT_OF(prompt));
        rig_fill(prompt, count, random_below(&u->seed, 4));
        prompt[random_below(&u->seed, (uint32_t)count)] = (lathe_token)random_below(&u->seed, 2);
        lathe_request request =
            rig_request(u->model, prompt, count, 1 + (int32_t)random_below(&u->seed, 50));
        request.choices = 1 + (int32_t)random_below(&u->seed, 2);
        request.no_prefix_reuse = random_below(&u->seed, 8) == 0;
        lathe_stream *stream = NULL;
        if (lathe_generate(u->model, &request, &stream, NULL) != LATHE_OK) {
            u->wrong++;
        } else if (random_below(&u->seed, 5) == 0) {
            lathe_stream_next(stream, random_below(&u->seed, 2) ? -1 : 0);
            lathe_stream_free(stream);
        } else {
            rig_drain(stream, &u->result);
            for (int32_t j = 0; j < request.choices; j++)
                u->wrong += !rig_is_right(&request, &u->result.choices[j]);
        }
    }
    return NULL;
}

static void every_user_of_a_crowded_cache_gets_the_right_reply(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){.kv_tokens = 640, .max_running = 6}, NULL);
    static user users[12];
    for (size_t i = 0; i < COUNT_OF(users); i++) {
        users[i] =
            (user){.model = model, .seed = i, .requests = getenv("LATHE_TEST_FULL") ? 2000 : 60};
        assert_int_equal(pthread_create(&users[i].thread, NULL, act_as_user, &users[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(users); i++) pthread_join(users[i].thread, NULL);
    for (size_t i = 0; i < COUNT_OF(users); i++) assert_int_equal(users[i].wrong, 0);
    rig_free(model);
}

int main(void) {
    rig_fill(text, COUNT_OF(text), 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_second_turn_reuses_the_prompt_and_the_reply),
        cmocka_unit_test(prefixes_stay_with_their_owner),
        cmocka_unit_test(choices_share_their_prompt_and_draw_apart),
        cmocka_unit_test(a_seeded_reply_survives_batching_and_preemption),
        cmocka_unit_test(freeing_a_stream_stops_its_work_within_a_step),
        cmocka_unit_test(an_unread_stream_gives_up_its_slot),
        cmocka_unit_test(an_unread_stream_gives_up_its_blocks),
        cmocka_unit_test(a_full_queue_refuses_at_once),
        cmocka_unit_test(a_failure_ends_only_the_requests_concerned),
        cmocka_unit_test(an_idle_engine_uses_no_processor),
        cmocka_unit_test(every_user_of_a_crowded_cache_gets_the_right_reply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
