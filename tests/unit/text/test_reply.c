/* Replies under speculation, and on the engine's thread. tests/reference/text/test_replies.py
 * checks each format against its template. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/model.h"
#include "engine_rig.h"
#include "text/reply/reply.h"

enum { MASK_WORDS = BYTE_MODEL_VOCABULARY / 32, MAX_TOKENS = 256, DRAFTS = 12 };

#define TOOLS                                                                                  \
    "\"tools\": [{\"function\": {\"name\": \"add\", \"parameters\": {\"properties\": {\"n\": " \
    "{\"type\": \"integer\"}}}}}]"
#define MESSAGES "\"messages\": [{\"role\": \"user\", \"content\": \"?\"}]"
#define CALL "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"n\": 12}}\n</tool_call>"
#define THOUGHT "<think>\nSo be it\n</think>\n\n"

static int load(void **state) {
    const char *template =
        "{# <think> <tool_call> \"arguments\": #}{{ tools[0].function.description if tools }}"
        "{{ messages[0].content }}>";
    *state = rig_load((lathe_model_options){.chat_template = template}, NULL);
    return 0;
}

static int unload(void **state) {
    fake.script = NULL;
    rig_free(*state);
    return 0;
}

static const lathe_token PROMPT[] = {'>'};

/* A row without a mask allows everything. */
static void mask_after(reply *r, const lathe_token *drafts, int32_t count, uint32_t *mask) {
    memset(mask, 0xFF, MASK_WORDS * sizeof *mask);
    if (reply_is_masked(r)) assert_int_equal(reply_mask(r, drafts, count, mask, NULL), LATHE_OK);
}

static reply *start_reply(const lathe_model *model, const reply_rules *rules) {
    reply *r = reply_create(rules, &(text_decoder){.tokenizer = model->tokenizer});
    assert_non_null(r);
    return r;
}

/* At every place in `text`, the mask after the drafts that fit is the one that taking them gives.
 */
static void check_drafts(const lathe_model *model, lathe_request request, const char *text) {
    request.prompt = PROMPT;
    request.prompt_count = COUNT_OF(PROMPT);
    reply_rules *rules;
    assert_int_equal(reply_rules_create(model->language, &request, &rules, NULL), LATHE_OK);
    int32_t count = (int32_t)strlen(text), fitted = 0;
    lathe_token tokens[MAX_TOKENS];
    uint32_t masks[MAX_TOKENS][MASK_WORDS], mask[MASK_WORDS];

    reply *r = start_reply(model, rules);
    for (int32_t at = 0; at <= count; at++) {
        lathe_token token = tokens[at] = at < count ? (uint8_t)text[at] : BYTE_MODEL_STOP;
        mask_after(r, NULL, 0, masks[at]);
        assert_true(masks[at][token / 32] >> token % 32 & 1);
        assert_int_equal(reply_push(r, token, NULL), LATHE_OK);
    }
    reply_free(r);

    r = start_reply(model, rules);
    for (int32_t at = 0; at < count; at++) {
        for (lathe_token token = 0; token < BYTE_MODEL_VOCABULARY; token++)
            if (!(masks[at][token / 32] >> token % 32 & 1))
                assert_int_equal(reply_fit_drafts(r, &token, 1), 0);
        int32_t fit = reply_fit_drafts(r, tokens + at, (int32_t)min64(DRAFTS, count - at));
        for (int32_t taken = 0; taken <= fit; taken++) {
            mask_after(r, tokens + at, taken, mask);
            assert_memory_equal(mask, masks[at + taken], sizeof mask);
        }
        fitted += fit;
        assert_int_equal(reply_push(r, tokens[at], NULL), LATHE_OK);
    }
    assert_true(fitted > 2 * count);
    reply_free(r);
    reply_rules_free(rules);
}

static void drafts_get_the_masks_of_single_steps(void **state) {
    const char *chat = "{" MESSAGES ", " TOOLS "}";
    check_drafts(*state, (lathe_request){.chat = chat}, THOUGHT "Here <tool is\n" CALL "\n" CALL);
    check_drafts(*state, (lathe_request){.chat = chat, .tool_choice = LATHE_TOOLS_REQUIRED},
                 THOUGHT CALL);
    check_drafts(*state, (lathe_request){.chat = chat, .reasoning_budget = 9}, THOUGHT CALL);
    check_drafts(*state, (lathe_request){.chat = "{" MESSAGES "}", .reasoning_budget = 9},
                 THOUGHT "An answer that is free of any mask");
    check_drafts(*state, (lathe_request){.chat = chat, .schema = "{\"type\": \"array\"}"},
                 THOUGHT "[1, \"<tool_call>\", {\"a\": null}]");
}

static void drafts_stop_where_a_closing_tag_is_supplied(void **state) {
    (void)state;
    static const char *const REPLIES[][2] = {
        {"qwen-xml", "A `<tool_call>` is <tool_call>\n<function=f>\n<parameter=a>\n1 <b>\n"
                     "<parameter=b>\n\n</parameter>\n<parameter=c>\nx\n</function>\n</tool_call>"},
        {"glm", "<tool_call>f<arg_key>a</arg_key><arg_value>x<arg_key>b</arg_key><arg_value>y"
                "</tool_call><tool_call>f<arg_key>c</arg_key><arg_value>z</tool_call>"}};
    const char *chat =
        "{" MESSAGES ", \"tools\": [{\"function\": {\"name\": \"f\", \"parameters\": "
        "{\"properties\": {\"a\": {}, \"b\": {}, \"c\": {}}}}}]}";
    for (size_t i = 0; i < COUNT_OF(REPLIES); i++) {
        lathe_model *model = rig_load((lathe_model_options){.reply_format = REPLIES[i][0]}, NULL);
        check_drafts(model, (lathe_request){.chat = chat}, REPLIES[i][1]);
        rig_free(model);
    }
}

static void each_choice_has_its_own_parts(void **state) {
    lathe_request request = rig_request(*state, PROMPT, COUNT_OF(PROMPT), 200);
    request.chat = "{" MESSAGES ", " TOOLS "}";
    request.choices = 3;
    fake.script = ">" THOUGHT "Well\n" CALL "\n" CALL;
    const rig_result *result = rig_run(*state, &request);
    for (int32_t i = 0; i < request.choices; i++) {
        assert_string_equal(result->choices[i].text, "So be itWelladd{\"n\": 12}add{\"n\": 12}");
        assert_int_equal(result->choices[i].finish, LATHE_FINISH_CALLS);
    }
}

static void a_request_is_freed_wherever_it_ends(void **state) {
    lathe_request request = rig_request(*state, NULL, 0, 0);
    request.chat = "{" MESSAGES "}";
    request.regex = "[ab]{300}";
    for (request.max_tokens = 0; request.max_tokens < 40; request.max_tokens += 3) {
        lathe_stream_free(rig_start(*state, &request));
        assert_int_equal(rig_run(*state, &request)->choices[0].count, request.max_tokens);
    }
    request.regex = "(";
    lathe_stream *stream;
    assert_int_equal(lathe_generate(*state, &request, &stream, NULL), LATHE_ERROR_ARGUMENT);
    assert_null(stream);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(drafts_get_the_masks_of_single_steps, load, unload),
        cmocka_unit_test(drafts_stop_where_a_closing_tag_is_supplied),
        cmocka_unit_test_setup_teardown(each_choice_has_its_own_parts, load, unload),
        cmocka_unit_test_setup_teardown(a_request_is_freed_wherever_it_ends, load, unload),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
