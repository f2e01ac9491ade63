/* Schemas and patterns in the engine: forced runs, stop strings and slow masks. */
#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "engine_rig.h"

static rig_design plain = {0}, recurrent = {.is_recurrent = true}, ahead = {.runs_ahead = true};
static const lathe_token PROMPT[] = {'>'};

static lathe_model *load(rig_design design) {
    return rig_load_design(design, (lathe_model_options){.no_lookup = true});
}

static void a_forced_run_takes_one_step(void **state) {
    lathe_model *model = load(*(rig_design *)*state);
    lathe_request request = rig_request(model, PROMPT, 1, 100);
    request.regex = "[ab] is the answer";
    const rig_result *result = rig_run(model, &request);
    assert_string_equal(result->choices[0].text + 1, " is the answer");
    assert_int_equal(result->choices[0].finish, LATHE_FINISH_STOP_TOKEN);
    assert_int_equal(fake.steps, 2); /* the prompt, then the run and what follows it */
    assert_int_equal(result->end.generated_tokens, 16);
    assert_int_equal(result->end.drafted_tokens + result->end.accepted_tokens, 0);

    request.max_tokens = 6;
    result = rig_run(model, &request);
    assert_string_equal(result->choices[0].text + 1, " is t");
    assert_int_equal(result->choices[0].finish, LATHE_FINISH_LENGTH);
    rig_free(model);
}

static void a_stop_never_leaves_a_reply_invalid(void **state) {
    (void)state;
    static const struct {
        const char *schema, *regex, *script, *stop, *text;
        bool include_stop, is_cut;
    } CASES[] = {
        {"{\"type\": \"object\"}", NULL, ">{\n\"a\":1}", "\n", .text = "{\n\"a\":1}"},
        {"{\"type\": \"object\"}", NULL, ">{\"a\":1}", "}", .text = "{\"a\":1}"},
        {NULL, "a,b,c", ">a,b,c", ",", .text = "a,b,c"},
        {NULL, "\\w(,\\w)+", ">a,b,c", ",", "a,b", .is_cut = true},
        {NULL, "\\w(, \\w)+", ">a, b, c", ", ", "a, b", .is_cut = true},
        {NULL, "(\\w,){2,}", ">a,b,c,", ",", "a,b,", .include_stop = true, .is_cut = true},
    };
    lathe_model *model = load(plain);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        fake.script = CASES[i].script;
        lathe_request request = rig_request(model, PROMPT, 1, 100);
        request.schema = CASES[i].schema;
        request.regex = CASES[i].regex;
        request.stops = &CASES[i].stop;
        request.stop_count = 1;
        request.include_stop = CASES[i].include_stop;
        const rig_reply *reply = &rig_run(model, &request)->choices[0];
        assert_string_equal(reply->text, CASES[i].text);
        assert_int_equal(reply->finish,
                         CASES[i].is_cut ? LATHE_FINISH_STOP_STRING : LATHE_FINISH_STOP_TOKEN);
    }
    rig_free(model);
}

/* Every branch stays open until the string's last characters. */
static buffer union_of_patterns(int count) {
    buffer schema = {0};
    buffer_append_string(&schema, "{\"type\": \"string\", \"anyOf\": [");
    for (int i = 0; i < count; i++)
        buffer_printf(&schema, "%s{\"pattern\": \"^[a-z]{40}%d$\"}", i ? "," : "", i);
    buffer_append_string(&schema, "]}");
    return schema;
}

static void others_step_on_while_a_slow_mask_is_made(void **state) {
    static rig_result result;
    lathe_model *model = load(*(rig_design *)*state);
    buffer schema = union_of_patterns(20);
    lathe_request slow = rig_request(model, PROMPT, 1, 40);
    lathe_request quick = rig_request(model, PROMPT, 1, 40);
    slow.schema = schema.data;
    quick.ignore_stop_tokens = true;
    fake_hold();
    lathe_stream *slow_stream = rig_start(model, &slow), *quick_stream = rig_start(model, &quick);
    fake_allow_steps(-1);
    rig_drain(quick_stream, &result);
    assert_true(rig_is_right(&quick, &result.choices[0]));
    rig_drain(slow_stream, &result);
    assert_int_equal(strspn(result.choices[0].text + 1, "abcdefghijklmnopqrstuvwxyz"), 39);
    /* In step with each other they would take 41 at most. The slow one sits some out. */
    assert_true(fake.steps > 41);
    buffer_free(&schema);
    rig_free(model);
}

static void a_request_may_leave_while_its_mask_is_made(void **state) {
    (void)state;
    lathe_model *model = load(plain);
    buffer schema = union_of_patterns(200);
    lathe_request request = rig_request(model, PROMPT, 1, 100);
    request.schema = schema.data;
    request.choices = 3;
    enum { LEAVING = 8 };
    lathe_stream *streams[LEAVING];
    for (int i = 0; i < LEAVING; i++) streams[i] = rig_start(model, &request);
    request.max_tokens = 3;
    rig_run(model, &request);
    for (int i = 0; i < LEAVING; i++) lathe_stream_free(streams[i]);
    rig_run(model, &request);
    buffer_free(&schema);
    rig_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(plain, a_forced_run_takes_one_step),
        ON(recurrent, a_forced_run_takes_one_step),
        cmocka_unit_test(a_stop_never_leaves_a_reply_invalid),
        ON(plain, others_step_on_while_a_slow_mask_is_made),
        ON(ahead, others_step_on_while_a_slow_mask_is_made),
        cmocka_unit_test(a_request_may_leave_while_its_mask_is_made),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
