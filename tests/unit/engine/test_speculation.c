/* Speculative decoding, through the public API, on the fake back end and its simulated clock. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/speculation/draft_length.h"
#include "engine_rig.h"

enum { FILE_LENGTH = 600, LONGEST_SCRIPT = 3000 };

static const lathe_model_options PLAIN = {.no_lookup = true};
static const lathe_model_options LOOKUP = {0};
static const rig_design DESIGNS[] = {
    {0}, {.window = 50}, {.is_recurrent = true}, {.window = 7, .is_recurrent = true}};

/* The prompt and then the reply that the model tends to give. */
static char script[LONGEST_SCRIPT + 1];
static lathe_token prompt[LONGEST_SCRIPT];
static rig_result result;

/* Random letters that repeat after `period`. */
static void write_script(uint32_t letters, int32_t period) {
    uint64_t seed = 1;
    for (int32_t i = 0; i < LONGEST_SCRIPT; i++) {
        prompt[i] =
            i < period ? '!' + (lathe_token)random_below(&seed, letters) : prompt[i - period];
        script[i] = (char)prompt[i];
    }
}

/* A file, and then the same with three small changes. */
static void write_edit(void) {
    write_script(90, FILE_LENGTH);
    for (int i = 1; i <= 3; i++) memset(script + FILE_LENGTH + 150 * i, '~', 4);
}

static lathe_model *load(rig_design design, lathe_model_options options) {
    lathe_model *model = rig_load_design(design, options);
    fake.script = script;
    return model;
}

/* Gives a greedy reply in `result`, and frees the model. Returns how many times faster than one
 * step for each token it came, once the prompt was read. */
static double speed_of_reply(lathe_model *model, int32_t length) {
    lathe_request request = rig_request(model, prompt, FILE_LENGTH, 1);
    rig_run(model, &request);
    long before = fake.ticks;
    request.max_tokens = length;
    result = *rig_run(model, &request);
    double speed = (double)length * fake.step_ticks / (double)(fake.ticks - before);
    assert_true(rig_is_right(&request, &result.choices[0]));
    lathe_activity activity = rig_activity(model);
    assert_int_equal(activity.drafted_tokens, result.end.drafted_tokens);
    assert_int_equal(activity.accepted_tokens, result.end.accepted_tokens);
    rig_free(model);
    return speed;
}

static void lookup_speeds_up_an_edit(void **state) {
    (void)state;
    write_edit();
    for (size_t i = 0; i < COUNT_OF(DESIGNS); i++) {
        assert_true(speed_of_reply(load(DESIGNS[i], LOOKUP), FILE_LENGTH) > 4);
        assert_in_range(result.end.accepted_tokens, 500, result.end.drafted_tokens - 1);
    }
    assert_true(speed_of_reply(load(DESIGNS[0], PLAIN), FILE_LENGTH) == 1);
    assert_int_equal(result.end.drafted_tokens, 0);
}

/* Few letters make many matches, all by chance. */
static void lookup_backs_off_where_matches_mislead(void **state) {
    (void)state;
    for (uint32_t letters = 2; letters < 40; letters *= 2) {
        write_script(letters, LONGEST_SCRIPT);
        for (int row_ticks = 50; row_ticks <= 800; row_ticks *= 4)
            for (size_t i = 0; i < 4; i += 2) {
                lathe_model *model = load(DESIGNS[i], LOOKUP);
                fake.row_ticks = row_ticks;
                double speed = speed_of_reply(model, 1000);
                if (speed < 0.97) fail_msg("%u letters, rows of %d: %f", letters, row_ticks, speed);
            }
    }
}

static int64_t drafts_in_a_batch_of(int32_t count, rig_design design) {
    lathe_model *model = load(design, LOOKUP);
    lathe_request request = rig_request(model, prompt, 20, 100);
    request.no_prefix_reuse = true;
    lathe_stream *streams[MAX_DRAFTING_REPLIES + 1];
    /* With the engine held inside another request's step, they all start together. */
    lathe_request first = rig_request(model, prompt, 1, 1);
    fake_hold();
    lathe_stream *holder = rig_start(model, &first);
    fake_allow_steps(0);
    for (int32_t i = 0; i < count; i++) streams[i] = rig_start(model, &request);
    fake_allow_steps(-1);
    rig_drain(holder, &result);
    for (int32_t i = 0; i < count; i++) {
        rig_drain(streams[i], &result);
        assert_true(rig_is_right(&request, &result.choices[0]));
    }
    int64_t drafts = rig_activity(model).drafted_tokens;
    rig_free(model);
    return drafts;
}

static void a_busy_batch_does_not_draft(void **state) {
    (void)state;
    write_script(90, 10);
    assert_true(drafts_in_a_batch_of(4, DESIGNS[0]) > 4 * 50);
    assert_int_equal(drafts_in_a_batch_of(MAX_DRAFTING_REPLIES + 1, DESIGNS[0]), 0);
}

static void drafts_keep_a_step_to_the_size_whose_bits_agree(void **state) {
    (void)state;
    write_script(90, 10);
    static const int32_t largest_steps[] = {[1] = 8, 8, 6, 8, 5, 6, 7, 8, 9};
    for (int32_t replies = 1; replies <= 9; replies++) {
        drafts_in_a_batch_of(replies, (rig_design){.exact_tokens = 8});
        assert_int_equal(fake.most_outputs, largest_steps[replies]);
    }
}

static lathe_model *load_with_draft(rig_design design, int error_one_in, int step_ticks) {
    design.has_draft = true;
    lathe_model *model = rig_load_design(design, PLAIN);
    fake.draft_error_one_in = error_one_in;
    fake.draft_step_ticks = step_ticks;
    return model;
}

static void a_good_draft_speeds_up_new_text(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(DESIGNS); i++)
        assert_true(speed_of_reply(load_with_draft(DESIGNS[i], 10, 100), 1000) > 2);
}

static void a_wrong_or_slow_draft_is_left_idle(void **state) {
    (void)state;
    assert_true(speed_of_reply(load_with_draft(DESIGNS[0], 1, 100), 1000) > 0.97);
    assert_true(speed_of_reply(load_with_draft(DESIGNS[0], 0, 1000), 1000) > 0.97);
    assert_in_range(result.end.drafted_tokens, 1, 50);
}

static void a_draft_draws_the_models_own_random_numbers(void **state) {
    (void)state;
    lathe_model *model = load_with_draft(DESIGNS[0], 0, 100);
    lathe_request request = rig_request(model, prompt, 1500, 300);
    request.temperature = 1;
    request.frequency_penalty = 0.5F;
    request.choices = 2;
    result = *rig_run(model, &request);
    assert_int_equal(result.end.accepted_tokens, result.end.drafted_tokens);
    assert_true(result.end.accepted_tokens > 2 * 240);
    /* The prompt once; then each token as a draft token, and again as the model's. */
    assert_in_range(fake.draft_tokens, 1500, 1500 + 2 * 2 * 300);
    rig_free(model);
}

/* The model would rather write anything else, so only masks keep it and its draft to the form. */
static void fill_in_form(lathe_model *model) {
    lathe_request request = rig_request(model, prompt, 20, 2000);
    request.temperature = 1;
    request.seed = 1;
    request.schema = "{\"type\": \"array\", \"minItems\": 20, \"maxItems\": 20, \"items\": "
                     "{\"enum\": [{\"answer\": \"yes\"}, {\"answer\": \"perhaps\"}]}}";
    result = *rig_run(model, &request);
    assert_int_equal(result.choices[0].finish, LATHE_FINISH_STOP_TOKEN);
    rig_free(model);
}

static void drafts_keep_to_a_schema(void **state) {
    (void)state;
    static rig_reply plain;
    fill_in_form(rig_load_design(DESIGNS[0], PLAIN));
    plain = result.choices[0];
    for (size_t i = 0; i < COUNT_OF(DESIGNS); i++) {
        fill_in_form(rig_load_design(DESIGNS[i], LOOKUP));
        assert_string_equal(result.choices[0].text, plain.text);
        assert_in_range(result.end.accepted_tokens, plain.count / 2, result.end.drafted_tokens - 1);

        fill_in_form(load_with_draft(DESIGNS[i], 0, 100));
        assert_string_equal(result.choices[0].text, plain.text);
        assert_true(result.end.accepted_tokens > plain.count / 2);
        assert_int_equal(result.end.accepted_tokens, result.end.drafted_tokens);
    }
}

/* Or the time that a reply takes would tell one user of another's prompt. */
static void the_drafts_prefixes_stay_with_their_owner(void **state) {
    (void)state;
    enum { LENGTH = 400 };
    static const struct {
        int64_t owner;
        bool no_prefix_reuse, is_cached;
    } requests[] = {{1, true, false}, {1, false, false}, {2, false, false}, {0, false, false},
                    {1, false, true}, {2, false, true},  {0, false, true},  {1, true, false}};
    write_script(90, LONGEST_SCRIPT);
    lathe_model *model = load((rig_design){.has_draft = true}, PLAIN);
    lathe_request request = rig_request(model, prompt, LENGTH, 60);
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        request.cache_owner = requests[i].owner;
        request.no_prefix_reuse = requests[i].no_prefix_reuse;
        fake.draft_tokens = 0;
        assert_true(rig_run(model, &request)->end.drafted_tokens > 0);
        assert_int_equal(fake.draft_tokens < LENGTH, requests[i].is_cached);
    }
    rig_free(model);
}

static void a_failing_draft_is_named(void **state) {
    (void)state;
    lathe_model *model = load_with_draft(DESIGNS[3], 0, 100);
    lathe_request request = rig_request(model, prompt, 50, 50);
    fake.fail_draft = true;
    rig_drain(rig_start(model, &request), &result);
    assert_string_equal(result.error.message, "the draft model failed: the fake device failed");
    fake.fail_draft = false;
    assert_true(rig_is_right(&request, &rig_run(model, &request)->choices[0]));
    rig_free(model);
}

/* ---- Draft tokens change no reply ---- */

enum { CROWD = 6 };

static lathe_request random_request(const lathe_model *model, uint64_t *seed) {
    static const char *const stops[] = {"~", "}|"};
    const lathe_token *start = prompt + random_below(seed, 3);
    size_t length = 1 + random_below(seed, 80);
    lathe_request request = rig_request(model, start, length, 1 + (int32_t)random_below(seed, 240));
    request.seed = random_below(seed, 1000);
    request.temperature = (float)random_below(seed, 3);
    request.top_k = (int32_t)random_below(seed, 2) * 20;
    request.frequency_penalty = (float)random_below(seed, 2) * 2;
    request.repeat_penalty = random_below(seed, 3) ? 1 : 10;
    request.repeat_window = 20;
    request.choices = 1 + (int32_t)random_below(seed, 2);
    request.stops = stops;
    request.stop_count = random_below(seed, 3);
    request.prompt_logprobs = random_below(seed, 6) == 0;
    request.no_prefix_reuse = random_below(seed, 6) == 0;
    return request;
}

/* Twice: all at once, then one by one from what the cache kept. The replies of a plain model are
 * put in `expected`, and those of any other compared with it. Frees the model. */
static lathe_activity serve_crowd(lathe_model *model, uint64_t seed, rig_result *expected) {
    lathe_request requests[CROWD];
    lathe_stream *streams[CROWD];
    fake.slip_one_in = 25;
    fake.draft_error_one_in = 2;
    fake_hold();
    for (int i = 0; i < CROWD; i++) {
        requests[i] = random_request(model, &seed);
        streams[i] = rig_start(model, &requests[i]);
    }
    fake_allow_steps(-1);
    for (int i = 0; i < 2 * CROWD; i++) {
        rig_result *wanted = &expected[i % CROWD];
        rig_drain(i < CROWD ? streams[i] : rig_start(model, &requests[i - CROWD]), &result);
        assert_string_equal(result.error.message, "");
        if (wanted->end.kind != LATHE_EVENT_END) *wanted = result;
        assert_int_equal(result.end.generated_tokens, wanted->end.generated_tokens);
        for (int j = 0; j < RIG_MAX_CHOICES; j++) {
            assert_string_equal(result.choices[j].text, wanted->choices[j].text);
            assert_int_equal(result.choices[j].finish, wanted->choices[j].finish);
        }
    }
    lathe_activity activity = rig_activity(model);
    rig_free(model);
    return activity;
}

static void drafts_change_no_reply(void **state) {
    (void)state;
    static rig_result expected[CROWD];
    lathe_activity all = {0};
    for (uint64_t seed = 0; seed < (getenv("LATHE_TEST_FULL") ? 600 : 48); seed++) {
        write_script(90, 3 + (int32_t)(seed % 37));
        script[120 + seed % 301] = '\0'; /* where the model stops */
        memset(expected, 0, sizeof expected);
        serve_crowd(load(DESIGNS[0], PLAIN), seed, expected);

        rig_design design = DESIGNS[seed % 4];
        design.has_draft = seed / 4 % 2;
        lathe_model_options options = {.no_lookup = seed / 4 % 4 == 1,
                                       .kv_tokens = seed % 3 ? 320 + 32 * (seed % 7) : 0,
                                       .max_running = (int32_t)(seed % 5) * 2,
                                       .checkpoint_bytes = seed % 11 ? 0 : -1};
        lathe_activity activity = serve_crowd(load(design, options), seed, expected);
        assert_true(activity.accepted_tokens > 0);
        all.drafted_tokens += activity.drafted_tokens;
        all.accepted_tokens += activity.accepted_tokens;
        all.preemptions += activity.preemptions;
    }
    assert_in_range(all.drafted_tokens - all.accepted_tokens, 1000, INT32_MAX);
    assert_in_range(all.preemptions, 10, INT32_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_speeds_up_an_edit),
        cmocka_unit_test(lookup_backs_off_where_matches_mislead),
        cmocka_unit_test(a_busy_batch_does_not_draft),
        cmocka_unit_test(drafts_keep_a_step_to_the_size_whose_bits_agree),
        cmocka_unit_test(a_good_draft_speeds_up_new_text),
        cmocka_unit_test(a_wrong_or_slow_draft_is_left_idle),
        cmocka_unit_test(a_draft_draws_the_models_own_random_numbers),
        cmocka_unit_test(drafts_keep_to_a_schema),
        cmocka_unit_test(the_drafts_prefixes_stay_with_their_owner),
        cmocka_unit_test(a_failing_draft_is_named),
        cmocka_unit_test(drafts_change_no_reply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
