/* What each field of a request does, through the public API, on the fake back end. */
#include <math.h>
#include <string.h>

#include "base/common.h"
#include "engine/penalties.h"
#include "engine_rig.h"
#include "near.h"

enum { CONTEXT = 700, VOCABULARY = BYTE_MODEL_VOCABULARY };

static lathe_token text[CONTEXT + 1];

static int load(void **state) {
    *state = rig_load((lathe_model_options){.context = CONTEXT}, NULL);
    return 0;
}

static int unload(void **state) {
    rig_free(*state);
    return 0;
}

/* The prompt is the script's first byte, and the reply the rest. */
static lathe_request scripted(const lathe_model *model, const char *script) {
    static lathe_token first;
    first = (uint8_t)script[0];
    fake.script = script;
    return rig_request(model, &first, 1, -1);
}

static void replies_end_for_the_right_reason(void **state) {
    const struct {
        size_t prompt;
        int32_t max_tokens, count;
        lathe_finish finish;
    } cases[] = {{10, 0, 0, LATHE_FINISH_LENGTH},
                 {10, 7, 7, LATHE_FINISH_LENGTH},
                 {CONTEXT - 3, 3, 3, LATHE_FINISH_LENGTH},
                 {CONTEXT - 3, 4, 3, LATHE_FINISH_CONTEXT},
                 {CONTEXT - 3, -1, 3, LATHE_FINISH_CONTEXT},
                 {CONTEXT, INT32_MAX, 0, LATHE_FINISH_CONTEXT}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        lathe_request request = rig_request(*state, text, cases[i].prompt, cases[i].max_tokens);
        const rig_reply *reply = rig_run(*state, &request)->choices;
        assert_int_equal(reply->count, cases[i].count);
        assert_int_equal(reply->finish, cases[i].finish);
    }
    lathe_request request = scripted(*state, ">ok");
    const rig_result *result = rig_run(*state, &request);
    assert_string_equal(result->choices[0].text, "ok");
    assert_int_equal(result->choices[0].finish, LATHE_FINISH_STOP_TOKEN);
    assert_int_equal(result->choices[0].tokens[2], BYTE_MODEL_STOP);
    assert_int_equal(result->end.generated_tokens, 3);
    request.ignore_stop_tokens = true;
    request.max_tokens = 9;
    assert_int_equal(rig_run(*state, &request)->choices[0].count, 9);
}

static void no_part_of_a_stop_string_is_sent(void **state) {
    const struct {
        const char *script, *stops[2], *text, *matched;
    } cases[] = {
        {">4, 5, 6, 7, 8", {"6, 7", "8"}, "4, 5, ", "6, 7"},
        {">6, 6, 6, 7", {"6, 6, 7", "x"}, "6, ", "6, 6, 7"},
        {">abcd", {"abcx", "bc"}, "a", "bc"},
        {">abc", {"c", "abc"}, "", "abc"},
        {">5, 6,", {"6, 7", "x"}, "5, 6,", ""}, /* what was held back comes at the end */
        {">日本語です", {"語で", "本屋"}, "日本", "語で"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        lathe_request request = scripted(*state, cases[i].script);
        request.stops = cases[i].stops;
        request.stop_count = 2;
        const rig_reply *reply = rig_run(*state, &request)->choices;
        assert_string_equal(reply->text, cases[i].text);
        assert_string_equal(reply->stop_string, cases[i].matched);
        assert_int_equal(reply->finish == LATHE_FINISH_STOP_STRING, cases[i].matched[0] != 0);
    }
}

static void text_comes_in_whole_characters(void **state) {
    lathe_request request = scripted(*state, ">a😀日");
    request.max_tokens = 6;
    lathe_stream *stream = rig_start(*state, &request);
    const char *pieces[] = {"a", "", "", "", "😀", "", "\uFFFD", ""};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        const lathe_event *event = lathe_stream_next(stream, -1);
        assert_string_equal(event->text, pieces[i]);
        assert_int_equal(event->text_length, strlen(pieces[i]));
    }
    assert_null(lathe_stream_next(stream, -1));
    lathe_stream_free(stream);
}

static void check_logprobs(const lathe_event *event, const lathe_token *tokens, int32_t count) {
    float logits[VOCABULARY];
    fake_expect(tokens, count, logits, NULL);
    double total = 0;
    int better_than_third = 0;
    assert_int_equal(event->top_count, 3);
    for (int i = 0; i < VOCABULARY; i++) {
        total += exp((double)logits[i]);
        better_than_third += logits[i] > logits[event->top[2].token];
    }
    assert_int_equal(better_than_third, 2);
    assert_near(event->logprob, logits[event->token] - log(total), 1e-4);
    assert_near(event->top[0].logprob, logits[event->top[0].token] - log(total), 1e-4);
}

static void logprobs_cover_a_cached_prompt_and_the_reply(void **state) {
    lathe_request request = rig_request(*state, text, 600, 5);
    rig_run(*state, &request);
    request.logprobs = request.prompt_logprobs = true;
    request.top_logprobs = 3;
    request.temperature = 2;
    request.choices = 2;
    lathe_token tokens[2][CONTEXT];
    int32_t counts[2] = {1, 600};
    for (int i = 0; i < 2; i++) memcpy(tokens[i], text, sizeof *tokens);

    lathe_stream *stream = rig_start(*state, &request);
    for (const lathe_event *event; (event = lathe_stream_next(stream, -1));) {
        if (event->kind == LATHE_EVENT_CHOICE_END || event->kind == LATHE_EVENT_END) continue;
        int32_t position = counts[event->choice]++;
        assert_int_equal(event->kind,
                         position < 600 ? LATHE_EVENT_PROMPT_TOKEN : LATHE_EVENT_TOKEN);
        if (position < 600) assert_int_equal(event->token, text[position]);
        check_logprobs(event, tokens[event->choice], position);
        tokens[event->choice][position] = event->token;
    }
    lathe_stream_free(stream);
    assert_true(counts[0] == 605 && counts[1] == 605);
}

static void logits_come_for_the_positions_asked(void **state) {
    static float logits[400][VOCABULARY];
    float expected[VOCABULARY];
    assert_int_equal(lathe_logits(*state, text, 300, 299, logits[0], NULL), LATHE_OK);
    assert_int_equal(lathe_logits(*state, text, 650, 250, logits[0], NULL), LATHE_OK);
    assert_int_equal(fake.tokens, 300 + 400);
    for (int32_t i = 0; i < 400; i++) {
        fake_expect(text, 251 + i, expected, NULL);
        assert_memory_equal(logits[i], expected, sizeof expected);
    }
    assert_int_equal(lathe_logits(*state, text, 5, 5, logits[0], NULL), LATHE_ERROR_ARGUMENT);
}

static void check_embedding(lathe_model *model, int32_t first, int32_t last) {
    float sum[BYTE_MODEL_WIDTH] = {0};
    float hidden[BYTE_MODEL_WIDTH];
    for (int32_t position = first; position <= last; position++) {
        fake_expect(text, position + 1, NULL, hidden);
        for (int i = 0; i < BYTE_MODEL_WIDTH; i++) sum[i] += hidden[i];
    }
    float length = 0;
    for (int i = 0; i < BYTE_MODEL_WIDTH; i++) length = hypotf(length, sum[i]);

    lathe_request request = rig_request(model, text, 600, 5);
    lathe_stream *stream = NULL;
    assert_int_equal(lathe_embed(model, &request, &stream, NULL), LATHE_OK);
    const lathe_event *event = lathe_stream_next(stream, -1);
    assert_int_equal(event->kind, LATHE_EVENT_EMBEDDING);
    assert_int_equal(event->prompt_tokens, 600);
    for (int i = 0; i < BYTE_MODEL_WIDTH; i++)
        assert_near(event->embedding[i], sum[i] / length, 1e-6);
    assert_int_equal(lathe_stream_next(stream, -1)->kind, LATHE_EVENT_END);
    lathe_stream_free(stream);
}

static void embeddings_are_pooled_as_the_model_asks(void **state) {
    (void)state;
    const struct {
        const char *pooling;
        int32_t first, last;
    } cases[] = {{"lasttoken", 599, 599}, {"mean", 0, 599}, {"cls", 0, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        lathe_model *model = rig_load((lathe_model_options){0}, cases[i].pooling);
        check_embedding(model, cases[i].first, cases[i].last);
        check_embedding(model, cases[i].first, cases[i].last); /* now with the prefix cached */
        rig_free(model);
    }
}

static void penalties_and_biases_merge_into_one_adjustment_a_token(void **state) {
    (void)state;
    const lathe_token tokens[] = {1, 2, 3, /* the reply: */ 4, 3, 4};
    lathe_request request = {.prompt_count = 3,
                             .repeat_penalty = 2,
                             .repeat_window = 5,
                             .presence_penalty = 10,
                             .frequency_penalty = 1,
                             .biases = (lathe_logit_bias[]){{3, 100}, {7, -5}},
                             .bias_count = 2};
    const logit_adjustment expected[] = {{4, 2, -12}, {3, 2, 89}, {2, 2, 0}, {7, 1, -5}};
    logit_adjustment adjustments[8];
    int32_t slots[8] = {0};
    assert_int_equal(penalties_collect(&request, tokens, 6, slots, adjustments), 4);
    assert_memory_equal(adjustments, expected, sizeof expected);
    assert_memory_equal(slots, (int32_t[8]){0}, sizeof slots);
}

static void penalties_and_biases_steer_the_reply(void **state) {
    lathe_request request = rig_request(*state, text, 10, 7);
    request.biases = (lathe_logit_bias[]){{'x', 200}, {'y', 150}, {'z', 100}, {'w', -INFINITY}};
    request.bias_count = 4;
    assert_string_equal(rig_run(*state, &request)->choices[0].text, "xxxxxxx");
    request.max_tokens = 3;
    request.presence_penalty = 500;
    assert_string_equal(rig_run(*state, &request)->choices[0].text, "xyz");
}

static void expect_refusal(lathe_model *model, const lathe_request *request, lathe_status status,
                           const char *words) {
    lathe_stream *stream = NULL;
    lathe_error error;
    assert_int_equal(lathe_generate(model, request, &stream, &error), status);
    if (!strstr(error.message, words)) fail_msg("no \"%s\" in: %s", words, error.message);
}

#define EXPECT_NAMED(field, ...)                                        \
    do {                                                                \
        lathe_request changed = request;                                \
        changed.field = __VA_ARGS__;                                    \
        expect_refusal(*state, &changed, LATHE_ERROR_ARGUMENT, #field); \
    } while (0)

static void a_bad_field_is_refused_by_name(void **state) {
    lathe_request request = rig_request(*state, text, 1, 1);
    request.stops = (const char *[]){"fine"};
    request.biases = (lathe_logit_bias[]){{1, 1}};
    request.stop_count = request.bias_count = 1;
    EXPECT_NAMED(size, 0);
    EXPECT_NAMED(prompt, NULL);
    EXPECT_NAMED(prompt, (lathe_token[]){-1});
    EXPECT_NAMED(prompt, (lathe_token[]){VOCABULARY});
    EXPECT_NAMED(choices, 129);
    EXPECT_NAMED(temperature, NAN);
    EXPECT_NAMED(top_k, -2);
    EXPECT_NAMED(top_p, 1.5F);
    EXPECT_NAMED(min_p, -0.1F);
    EXPECT_NAMED(repeat_penalty, -1);
    EXPECT_NAMED(presence_penalty, INFINITY);
    EXPECT_NAMED(frequency_penalty, NAN);
    EXPECT_NAMED(top_logprobs, 21);
    EXPECT_NAMED(bias_count, SIZE_MAX);
    EXPECT_NAMED(biases, NULL);
    EXPECT_NAMED(biases, (lathe_logit_bias[]){{VOCABULARY, 1}});
    EXPECT_NAMED(biases, (lathe_logit_bias[]){{1, NAN}});
    EXPECT_NAMED(stop_count, 257);
    EXPECT_NAMED(stops, NULL);
    EXPECT_NAMED(stops, (const char *[]){""});
    EXPECT_NAMED(stops, (const char *[]){"\xe6\x97"});
    request.prompt_count = CONTEXT + 1;
    expect_refusal(*state, &request, LATHE_ERROR_CONTEXT, "701 tokens, but the context holds 700");
}

static void callers_built_against_other_releases_work(void **state) {
    struct {
        lathe_request known;
        int64_t added_later;
    } newer;
    memset(&newer, 0xff, sizeof newer);
    lathe_request_init(*state, &newer.known, sizeof newer);
    assert_near(newer.known.temperature, 0.6, 1e-6);
    newer.known.prompt = text;
    newer.known.prompt_count = 3;
    newer.known.max_tokens = 4;
    assert_int_equal(rig_run(*state, &newer.known)->choices[0].count, 4);
    newer.added_later = 1;
    expect_refusal(*state, &newer.known, LATHE_ERROR_UNSUPPORTED, "newer library");

    lathe_request older = newer.known;
    older.size = offsetof(lathe_request, top_logprobs);
    older.top_logprobs = -1; /* not part of the older struct, so never read */
    assert_int_equal(rig_run(*state, &older)->choices[0].count, 4);
    lathe_activity load = {.size = offsetof(lathe_activity, preemptions), .preemptions = -1};
    lathe_model_activity(*state, &load);
    assert_true(load.blocks > 0 && load.preemptions == -1);
}

#define WITH_MODEL(test) cmocka_unit_test_setup_teardown(test, load, unload)

int main(void) {
    rig_fill(text, COUNT_OF(text), 0);
    const struct CMUnitTest tests[] = {
        WITH_MODEL(replies_end_for_the_right_reason),
        WITH_MODEL(no_part_of_a_stop_string_is_sent),
        WITH_MODEL(text_comes_in_whole_characters),
        WITH_MODEL(logprobs_cover_a_cached_prompt_and_the_reply),
        WITH_MODEL(logits_come_for_the_positions_asked),
        cmocka_unit_test(embeddings_are_pooled_as_the_model_asks),
        cmocka_unit_test(penalties_and_biases_merge_into_one_adjustment_a_token),
        WITH_MODEL(penalties_and_biases_steer_the_reply),
        WITH_MODEL(a_bad_field_is_refused_by_name),
        WITH_MODEL(callers_built_against_other_releases_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
