/* Requests that score their prompts share prefixes, on the fake back end. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/stream.h"
#include "engine_rig.h"

enum { CONTEXT = 600, ENDINGS = 4, LONGEST = 9000, MOST_TOP = 3 };

static rig_design plain = {0};
static rig_design windowed = {.window = 100};
static rig_design recurrent = {.is_recurrent = true};

typedef struct scores {
    lathe_token tokens[LONGEST];
    float logprobs[LONGEST];
    lathe_logprob top[LONGEST][MOST_TOP];
} scores;

static lathe_token prompts[ENDINGS][LONGEST];

static lathe_request scoring(const lathe_model *model, int ending, int32_t context, int32_t more) {
    rig_fill(prompts[ending], (size_t)context, 1);
    for (int32_t i = 0; i < more; i++) prompts[ending][context + i] = 10 * ending + i;
    lathe_request request = rig_request(model, prompts[ending], (size_t)context + more, 0);
    request.prompt_logprobs = true;
    request.top_logprobs = 1;
    return request;
}

/* Returns the cached tokens. */
static int64_t read_scores(lathe_stream *stream, scores *out) {
    memset(out, 0, sizeof *out);
    const lathe_event *event;
    for (int32_t i = 0; (event = lathe_stream_next(stream, -1))->kind != LATHE_EVENT_END;) {
        if (event->kind != LATHE_EVENT_PROMPT_TOKEN) continue;
        out->tokens[i] = event->token;
        out->logprobs[i] = event->logprob;
        for (int32_t k = 0; k < event->top_count; k++) out->top[i][k] = event->top[k];
        i++;
    }
    assert_null(event->error);
    int64_t cached = event->cached_tokens;
    lathe_stream_free(stream);
    return cached;
}

/* The same, checking them against the scores that it gets alone. */
static int64_t check(lathe_model *model, lathe_request request, lathe_stream *stream) {
    static scores shared, alone;
    int64_t cached = read_scores(stream ? stream : rig_start(model, &request), &shared);
    request.no_prefix_reuse = true;
    assert_int_equal(read_scores(rig_start(model, &request), &alone), 0);
    assert_memory_equal(&shared, &alone, sizeof alone);
    return cached;
}

static lathe_model *load(void **state, int32_t context) {
    return rig_load_design(*(rig_design *)*state, (lathe_model_options){.context = context});
}

static void endings_in_turn_compute_their_context_once(void **state) {
    for (int32_t more = 1; more < 12; more += 10) {
        lathe_model *model = load(state, 1024);
        assert_int_equal(check(model, scoring(model, 0, CONTEXT, more), NULL), 0);
        int32_t least = more == 1 || *state == &plain ? CONTEXT - 1 : CONTEXT - KV_BLOCK_TOKENS;
        for (int i = 1; i < ENDINGS; i++)
            assert_in_range(check(model, scoring(model, i, CONTEXT, more), NULL), least,
                            CONTEXT - 1);
        rig_free(model);
    }
}

static void endings_sent_together_compute_their_context_once(void **state) {
    lathe_model *model = load(state, 1024);
    lathe_request requests[ENDINGS];
    lathe_stream *streams[ENDINGS];
    fake_hold();
    for (int i = 0; i < ENDINGS; i++) {
        requests[i] = scoring(model, i, CONTEXT, 5 + i);
        requests[i].batch = 1;
        streams[i] = rig_start(model, &requests[i]);
    }
    fake_allow_steps(-1);
    assert_int_equal(check(model, requests[0], streams[0]), 0);
    for (int i = 1; i < ENDINGS; i++)
        assert_in_range(check(model, requests[i], streams[i]), CONTEXT - KV_BLOCK_TOKENS,
                        CONTEXT - 1);
    rig_free(model);
}

static void other_owners_and_longer_lists_are_scored_afresh(void **state) {
    lathe_model *model = load(state, 1024);
    lathe_request request = scoring(model, 0, CONTEXT, 1);
    check(model, request, NULL);
    assert_int_equal(check(model, request, NULL), CONTEXT);
    request.top_logprobs = MOST_TOP;
    assert_int_equal(check(model, request, NULL), 0);
    request.cache_owner = 5;
    assert_int_equal(check(model, request, NULL), 0);
    rig_free(model);
}

static void more_scores_than_a_stream_holds_are_all_reused(void **state) {
    int32_t length = getenv("LATHE_TEST_FULL") ? LONGEST : 2 * STREAM_MAX_UNREAD + 100;
    lathe_model *model = load(state, length);
    check(model, scoring(model, 0, length - 10, 1), NULL);
    assert_int_equal(check(model, scoring(model, 1, length - 10, 1), NULL), length - 11);
    rig_free(model);
}

static void scores_stay_right_as_they_are_evicted(void **state) {
    lathe_model *model = load(state, 128);
    uint64_t seed = 1;
    for (int i = 0; i < 200; i++) {
        lathe_request request = scoring(model, 0, 1 + (int32_t)random_below(&seed, 120), 1);
        prompts[0][0] = (lathe_token)random_below(&seed, 20);
        prompts[0][random_below(&seed, 200)] = 0;
        check(model, request, NULL);
    }
    rig_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(plain, endings_in_turn_compute_their_context_once),
        ON(windowed, endings_in_turn_compute_their_context_once),
        ON(recurrent, endings_in_turn_compute_their_context_once),
        ON(plain, endings_sent_together_compute_their_context_once),
        ON(windowed, endings_sent_together_compute_their_context_once),
        ON(recurrent, endings_sent_together_compute_their_context_once),
        ON(plain, other_owners_and_longer_lists_are_scored_afresh),
        ON(plain, more_scores_than_a_stream_holds_are_all_reused),
        ON(plain, scores_stay_right_as_they_are_evicted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
