/* A request's rules on tokens, on the fake back end, with speculation and run-ahead. */
#include <string.h>

#include "engine_rig.h"

enum { PROMPT = 60, REPLY = 400, LEAST = 300 };

static rig_design lookup = {0};
static rig_design draft = {.has_draft = true};
static rig_design recurrent_draft = {.is_recurrent = true, .has_draft = true};
static rig_design run_ahead = {.runs_ahead = true};

static rig_result result;

/* The model would recite a script that breaks each rule, and then stop early. */
static void run(rig_design design, bool no_lookup) {
    static char script[PROMPT + LEAST / 2 + 1];
    static lathe_token prompt[PROMPT];
    for (size_t i = 0; i + 1 < sizeof script; i++) script[i] = "abcdabdcxabcab.dcbadd"[i % 21];
    for (size_t i = 0; i < PROMPT; i++) prompt[i] = (unsigned char)script[i];
    lathe_model *model = rig_load_design(design, (lathe_model_options){.no_lookup = no_lookup});
    fake.script = script;
    fake.draft_step_ticks = 100;
    lathe_request request = rig_request(model, prompt, PROMPT, REPLY);
    request.temperature = 1;
    request.seed = 1;
    request.allowed_tokens = (lathe_token[]){'a', 'b', 'c', 'd', '.'};
    request.allowed_token_count = 5;
    request.bad_words = (const char *[]){"cab", "dd"};
    request.bad_word_count = 2;
    request.stop_tokens = (lathe_token[]){'.'};
    request.stop_token_count = 1;
    request.min_tokens = LEAST;
    result = *rig_run(model, &request);
    rig_free(model);
}

static void the_rules_hold_and_the_reply_is_the_plain_one(void **state) {
    static rig_reply plain;
    run((rig_design){0}, true);
    plain = result.choices[0];
    assert_int_equal(plain.finish, LATHE_FINISH_STOP_TOKEN);
    assert_in_range(strlen(plain.text), LEAST, REPLY - 1);
    assert_int_equal(strspn(plain.text, "abcd"), strlen(plain.text));
    assert_null(strstr(plain.text, "cab"));
    assert_null(strstr(plain.text, "dd"));

    const rig_design *design = *state;
    run(*design, design != &lookup);
    assert_string_equal(result.choices[0].text, plain.text);
    assert_true((design->runs_ahead ? fake.steps_ahead : result.end.accepted_tokens) > 20);
    /* A draft model is held to the same rules, so this one, which never errs, is always right. */
    if (design->has_draft) assert_int_equal(result.end.accepted_tokens, result.end.drafted_tokens);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(lookup, the_rules_hold_and_the_reply_is_the_plain_one),
        ON(draft, the_rules_hold_and_the_reply_is_the_plain_one),
        ON(recurrent_draft, the_rules_hold_and_the_reply_is_the_plain_one),
        ON(run_ahead, the_rules_hold_and_the_reply_is_the_plain_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
