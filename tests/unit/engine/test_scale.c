/* The work of a request at ten times its usual size, and past its limits. Work is counted, in the
 * template's steps and the grammar's bytes; the steps include what a rendering allocates. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/mapped_file.h"
#include "engine/model.h"
#include "engine_rig.h"
#include "text/chat/messages.h"
#include "text/reply/rules.h"

typedef struct chat_size {
    int words, turns, calls, functions;
} chat_size;

static const chat_size USUAL = {.words = 2000, .turns = 20, .calls = 20, .functions = 20};

static void write_functions(buffer *text, int count) {
    for (int i = 0; i < count; i++)
        buffer_printf(
            text,
            "%s{\"type\": \"function\", \"function\": {\"name\": \"f%d\", "
            "\"description\": \"d\", \"parameters\": {\"type\": \"object\", "
            "\"properties\": {\"p%d\": {\"type\": \"string\", \"description\": \"d\"}}}}}",
            i ? "," : "", i, i);
}

/* The caller frees the result. */
static char *chat_of(chat_size size) {
    buffer text = {0};
    buffer_append_string(&text, "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\", \"tools\": [");
    write_functions(&text, size.functions);
    buffer_append_string(&text, "], \"messages\": [{\"role\": \"system\", \"content\": \"s\"}, ");
    for (int i = 0; i < size.turns; i++)
        buffer_append_string(&text, "{\"role\": \"user\", \"content\": \"q\"}, "
                                    "{\"role\": \"assistant\", \"content\": \"a\"}, ");
    buffer_append_string(&text, "{\"role\": \"user\", \"content\": \"q");
    for (int i = 0; i < size.words; i++) buffer_append_string(&text, " word");
    buffer_append_string(&text, "\"}");
    for (int i = 0; i < size.calls; i++)
        buffer_printf(
            &text,
            ", {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"c%d\", \"function\": "
            "{\"name\": \"f0\", \"arguments\": {\"p0\": \"x\"}}}]}, "
            "{\"role\": \"tool\", \"tool_call_id\": \"c%d\", \"content\": \"r\"}",
            i, i);
    buffer_append_string(&text, "]}");
    assert_false(text.failed);
    return text.data;
}

static lathe_status render(const char *source, chat_size size, int64_t *steps, lathe_error *error) {
    char *chat = chat_of(size);
    chat_rendering rendering;
    jinja_output prompt = {0};
    assert_int_equal(chat_rendering_init(&rendering, NULL, source, chat, error), LATHE_OK);
    lathe_status status = chat_render_messages(&rendering, &prompt, error);
    *steps = rendering.budget.steps;
    jinja_output_free(&prompt);
    chat_rendering_free(&rendering);
    free(chat);
    return status;
}

static void check_growth(const char *path, const char *source, chat_size size, int most) {
    chat_size larger = {10 * size.words, 10 * size.turns, 10 * size.calls, 10 * size.functions};
    lathe_error error;
    int64_t usual_steps, steps;
    lathe_status status = render(source, size, &usual_steps, &error);
    if (status == LATHE_ERROR_UNSUPPORTED && size.functions) return; /* it has no place for them */
    if (status != LATHE_OK || render(source, larger, &steps, &error) != LATHE_OK)
        fail_msg("%s: %s", path, error.message);
    else if (steps > most * usual_steps)
        fail_msg("%s takes %.1f times the steps", path, (double)steps / (double)usual_steps);
}

static void published_templates_cost_their_input(void **state) {
    (void)state;
    glob_t found;
    if (glob("../shared/data/chat-templates/*.jinja", 0, NULL, &found) != 0) {
        print_message("the outside test data is not beside the project, in ../shared/data\n");
        skip();
    }
    for (char **path = found.gl_pathv; *path; path++) {
        mapped_file *file;
        assert_int_equal(mapped_file_open(*path, &file, NULL), LATHE_OK);
        char *source = strndup((const char *)file->data, file->size);
        /* Their own loops go through the conversation again for each message, or each call. */
        bool rereads_for_turns = strstr(*path, "gemma-4");
        bool rereads_for_calls = rereads_for_turns || strstr(*path, "gpt-oss");
        check_growth(*path, source, (chat_size){.words = USUAL.words}, 11);
        check_growth(*path, source, (chat_size){.functions = USUAL.functions}, 11);
        check_growth(*path, source, (chat_size){.turns = USUAL.turns},
                     rereads_for_turns ? 100 : 11);
        check_growth(*path, source, (chat_size){.calls = USUAL.calls, .functions = 1},
                     rereads_for_calls ? 100 : 11);
        free(source);
        mapped_file_free(file);
    }
    globfree(&found);
}

/* Such a chat is rendered a dozen times over, to learn the template's capabilities and to try
 * repairs. */
static void a_template_passes_a_bound_only_once(void **state) {
    (void)state;
    lathe_error error;
    int64_t steps;
    const char *endless = "{# tools #}{% set s = 'x' * 200000 %}"
                          "{% for i in range(99999) %}{{ 'y' in s }}{% endfor %}";
    assert_int_equal(render(endless, USUAL, &steps, &error), LATHE_ERROR_ARGUMENT);
    assert_non_null(strstr(error.message, "500000000 steps"));
    assert_in_range(steps, JINJA_MAX_STEPS / 2, JINJA_MAX_STEPS);

    const char *greedy = "{# tools #}{% for i in range(10000) %}{% endfor %}{{ 'x' * 10**12 }}";
    assert_int_equal(render(greedy, USUAL, &steps, &error), LATHE_ERROR_ARGUMENT);
    assert_non_null(strstr(error.message, "1024 MiB"));
    int64_t steps_of_one;
    render(greedy, (chat_size){0}, &steps_of_one, &error);
    assert_in_range(steps, 1, 2 * steps_of_one);
}

static void a_models_template_is_probed_once(void **state) {
    (void)state;
    chat_templates chat = {0};
    const char *source = "{% for i in range(10000) %}{% endfor %}{{ tools }}{{ messages }}";
    assert_int_equal(chat_template_set(&chat.usual, source, NULL), LATHE_OK);
    char *variables = chat_of((chat_size){.calls = 1, .functions = 1});
    int64_t steps[2];
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        chat_rendering rendering;
        jinja_output prompt = {0};
        assert_int_equal(chat_rendering_init(&rendering, &chat, NULL, variables, NULL), LATHE_OK);
        assert_int_equal(chat_render_messages(&rendering, &prompt, NULL), LATHE_OK);
        steps[i] = rendering.budget.steps;
        jinja_output_free(&prompt);
        chat_rendering_free(&rendering);
    }
    assert_in_range(steps[1], 1, steps[0] / 5);
    free(variables);
    chat_templates_free(&chat);
}

static size_t grammar_bytes(const lathe_model *model, int functions) {
    char *chat = chat_of((chat_size){.functions = functions});
    size_t before = grammar_cache_bytes(model->language->grammars);
    reply_rules *rules;
    assert_int_equal(
        reply_rules_create(model->language, &(lathe_request){.chat = chat}, &rules, NULL),
        LATHE_OK);
    reply_rules_free(rules);
    free(chat);
    return grammar_cache_bytes(model->language->grammars) - before;
}

static void a_grammar_costs_its_functions(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){.reply_format = "qwen"}, NULL);
    size_t usual = grammar_bytes(model, USUAL.functions);
    assert_in_range(grammar_bytes(model, 10 * USUAL.functions), usual, 11 * usual);
    rig_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(published_templates_cost_their_input),
        cmocka_unit_test(a_template_passes_a_bound_only_once),
        cmocka_unit_test(a_models_template_is_probed_once),
        cmocka_unit_test(a_grammar_costs_its_functions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
