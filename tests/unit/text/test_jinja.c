/* Origins, error lines and limits. tests/reference/text/test_jinja.py checks the language itself.
 */
#include "base/buffer.h"
#include "base/common.h"
#include "base/json.h"
#include "text/jinja/jinja.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const char *const TRUSTED[] = {"bos_token", NULL};
static const char VARIABLES[] =
    "{\"bos_token\": \"<s>\", \"u\": \" a<b \", \"map\": {\"key\": \"x\\n\"}, \"n\": 60,"
    " \"messages\": [{\"role\": \"user\", \"content\": \"user\"}, {\"role\": \"end\"}]}";

static lathe_status render_with(json_object *variables, const char *source, size_t length,
                                jinja_output *output, lathe_error *error) {
    jinja_template *compiled;
    *output = (jinja_output){0};
    lathe_status status = jinja_compile(source, length, &compiled, error);
    if (status == LATHE_OK)
        status = jinja_render(compiled, variables, TRUSTED, &(jinja_budget){0}, output, error);
    jinja_free(compiled);
    return status;
}

static lathe_status render(const char *source, jinja_output *output, lathe_error *error) {
    json_object *variables = json_tokener_parse(VARIABLES);
    lathe_status status = render_with(variables, source, strlen(source), output, error);
    json_object_put(variables);
    return status;
}

/* `expected` has the user's spans between « and ». */
static void assert_renders(const char *source, const char *expected) {
    jinja_output output;
    lathe_error error;
    if (render(source, &output, &error) != LATHE_OK) fail_msg("%s: %s", source, error.message);
    buffer marked = {0};
    buffer_append_string(&marked, "");
    bool is_open = false;
    for (size_t i = 0; i <= output.length; i++) {
        bool is_users = i < output.length && output.from_user[i];
        if (is_users != is_open) buffer_append_string(&marked, is_users ? "«" : "»");
        is_open = is_users;
        buffer_append(&marked, output.text + i, i < output.length);
    }
    assert_string_equal(marked.data, expected);
    buffer_free(&marked);
    jinja_output_free(&output);
}

static void assert_fails(const char *source, lathe_status status, const char *message) {
    jinja_output output;
    lathe_error error = {0};
    assert_int_equal(render(source, &output, &error), status);
    if (!strstr(error.message, message)) fail_msg("'%s' lacks '%s'", error.message, message);
    assert_null(output.text);
    jinja_output_free(&output);
}

static void origin_survives_every_operation(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"", ""},
        {"{{ bos_token }}[{{ u }}]{{ n }}", "<s>[« a<b »]60"},
        {"{{ '[' + u ~ ']' + u }}", "[« a<b »]« a<b »"},
        {"{{ ('x' ~ u ~ 'y')[::-1] }}{{ ('x' ~ u)[:3] }}{{ u[2] }}", "y« b<a »xx« a<»"},
        {"{{ ('x' ~ u) | trim | upper }}{{ ('x' ~ u).title() }}", "X« A<B»X« A<B »"},
        {"{{ u.replace('<', '!') }}|{{ 'x!'.replace('!', u) }}", "« a»!«b »|x« a<b »"},
        {"{{ u.split('<') | join('|') }}{{ '-'.join(u.partition('<')) }}", "« a»|«b  a»-«<»-«b »"},
        {"{{ '[%s]' % u }}{{ '[{:.2}]'.format(u) }}{{ u.format() }}", "[« a<b »][« a»]« a<b »"},
        {"{{ '%c|{:c}'.format(n) % n }}", "«<»|«<»"},
        {"{{ (u ~ 'x') * 2 }}{{ u | e }}", "« a<b »x« a<b »x« a&lt;b »"},
        {"{{ map | tojson }}|{{ map }}|{{ ['<s>'] | tojson }}",
         "«{\"key\": \"x\\n\"}»|«{'key': 'x\\n'}»|«[\"»<s>«\"]»"},
        {"{% for k, v in map | dictsort %}{{ k }}={{ v | indent }}{% endfor %}", "«key»=«x\n»"},
        {"{% for c in u %}{{ c }}{% endfor %}|{{ u | list | sort | last }}", "« a<b »|«b»"},
        {"{% macro m(x) %}[{{ x }}]{% endmacro %}{% set y %}{{ m(u) }}{% endset %}{{ y | lower }}",
         "[« a<b »]"},
        {"{{ strftime_now(u) }}|{{ u | wordwrap(9) }}|{{ u | urlencode }}",
         "« a<b »|« a<b»|«%20a%3Cb%20»"},
        {"{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}",
         "<|user|>«user»<|«end»|>"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) assert_renders(CASES[i][0], CASES[i][1]);
}

static void errors_name_the_line(void **state) {
    (void)state;
    assert_fails("a\r\n{# \n #}{{ 1 + }}", LATHE_ERROR_FORMAT, "line 3: expected an expression");
    assert_fails("\ncaf\xe9", LATHE_ERROR_FORMAT, "line 2: byte 0xE9 is not UTF-8");
    assert_fails("\n{% if u %}\n\n", LATHE_ERROR_FORMAT, "line 2: this block is never closed");
    assert_fails("{% if u %}\n{% endfor %}", LATHE_ERROR_FORMAT, "line 2: expected 'endif'");
    assert_fails("{% macro m() %}\n{{ no.x }}{% endmacro %}\n{{ m() }}", LATHE_ERROR_ARGUMENT,
                 "line 2: 'no' is undefined");
    assert_fails("{{ 'a\nb' }}\n{{ raise_exception('Two\\nlines') }}", LATHE_ERROR_ARGUMENT,
                 "template line 3: Two lines");
}

/* Puts the whole language, and every way to cut it short, in front of the sanitizers. */
static void cut_templates_render_or_fail_cleanly(void **state) {
    (void)state;
    json_object *variables = json_object_from_file("tests/reference/text/jinja_variables.json");
    FILE *snippets = fopen("tests/reference/text/jinja_snippets.txt", "r");
    assert_non_null(snippets);
    for (char line[2048]; fgets(line, sizeof line, snippets);) {
        lathe_status status = LATHE_OK;
        for (size_t length = 0; length < strlen(line); length++) {
            jinja_output output;
            lathe_error error;
            status = render_with(variables, line, length, &output, &error);
            if (status != LATHE_OK) assert_non_null(strstr(error.message, "template line "));
            jinja_output_free(&output);
        }
        assert_int_equal(status != LATHE_OK, line[0] == '!');
    }
    fclose(snippets);
    json_object_put(variables);
}

static void assert_nesting_fails(const char *head, const char *opener, const char *closer,
                                 lathe_status status, const char *message) {
    buffer source = {0};
    buffer_append_string(&source, head);
    for (int i = 0; i < 10000; i++) buffer_append_string(&source, i < 5000 ? opener : closer);
    buffer_append_string(&source, " }}");
    assert_fails(source.data, status, message);
    buffer_free(&source);
}

static void depth_is_bounded(void **state) {
    (void)state;
    static const char *const NESTINGS[][2] = {{"(", ")"}, {"u[", "]"},  {"f(", ")"},
                                              {"-", ""},  {"not ", ""}, {"1 if 1 else ", ""}};
    for (size_t i = 0; i < COUNT_OF(NESTINGS); i++)
        assert_nesting_fails("{{ ", NESTINGS[i][0], NESTINGS[i][1], LATHE_ERROR_FORMAT,
                             "400 levels");
    assert_nesting_fails("", "{% if u %}", "{% endif %}", LATHE_ERROR_FORMAT, "400 levels");
    assert_nesting_fails("{{ u", "|trim", "", LATHE_ERROR_ARGUMENT, "1000 levels");
    assert_fails("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", LATHE_ERROR_ARGUMENT, "levels");
    assert_fails("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns }}", LATHE_ERROR_ARGUMENT,
                 "levels");
}

static void size_and_work_are_bounded(void **state) {
    (void)state;
    buffer source = {0};
    buffer_printf(&source, "%*s", JINJA_MAX_SOURCE_BYTES + 1, "");
    assert_fails(source.data, LATHE_ERROR_FORMAT, "4 MiB");
    buffer_free(&source);
    assert_fails("{{ u * 10**12 }}", LATHE_ERROR_ARGUMENT, "1024 MiB");
    assert_fails("{{ [1, 2] * 2**62 }}", LATHE_ERROR_ARGUMENT, "1024 MiB");
    assert_fails("{{ u.center(2**62) }}", LATHE_ERROR_ARGUMENT, "1024 MiB");
    assert_fails("{{ 2**64 }}", LATHE_ERROR_ARGUMENT, "64 bits");
    assert_fails("{% set s = 'x' * 200000 %}{% for i in range(99999) %}{{ 'y' in s }}{% endfor %}",
                 LATHE_ERROR_ARGUMENT, "500000000 steps");
    if (!getenv("LATHE_TEST_FULL")) return;
    assert_fails("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
                 LATHE_ERROR_ARGUMENT, "500000000 steps");
}

static int64_t steps_of(const char *setup, const char *work) {
    buffer source = {0};
    buffer_printf(&source, "%s%s", setup, work);
    jinja_template *compiled;
    assert_int_equal(jinja_compile(source.data, source.length, &compiled, NULL), LATHE_OK);
    json_object *variables = json_tokener_parse(VARIABLES);
    jinja_budget budget = {0};
    jinja_output output;
    lathe_error error;
    if (jinja_render(compiled, variables, TRUSTED, &budget, &output, &error) != LATHE_OK)
        fail_msg("%.80s: %s", work, error.message);
    jinja_output_free(&output);
    json_object_put(variables);
    jinja_free(compiled);
    buffer_free(&source);
    return budget.steps;
}

static void assert_charged(const char *setup, const char *work, int64_t fewest) {
    int64_t steps = steps_of(setup, work) - steps_of(setup, "");
    if (steps < fewest) fail_msg("%.80s takes only %d steps", work, (int)steps);
}

/* Work that is not charged could be repeated for hours within the limit on steps. */
static void work_that_writes_little_is_charged(void **state) {
    (void)state;
    assert_charged("{% set f = '%' ~ '-' * 16000 ~ 'd' %}", "{{ f % 1 }}", 1000);
    assert_charged("{% set f = '%.' ~ '0' * 16000 ~ 'd' %}", "{{ f % 1 }}", 1000);
    assert_charged("{% set f = '%z' * 8000 %}", "{{ strftime_now(f) }}", 1000);
    assert_charged("{% set s = '\\t' * 16000 %}", "{{ s.expandtabs(0) }}", 1000);
    assert_charged("{% set d = dict.fromkeys(range(1000)) %}", "{{ d | xmlattr }}", 1000);
    assert_charged("", "{% set x = 1e308 % 1e-307 %}", 300);
    assert_charged("", "{% set x = 1e308 | round(300) %}", 300);

    buffer setup = {0}, work = {0};
    buffer_printf(&setup, "{%% set a%064000d = 1 %%}", 0);
    buffer_printf(&work, "{{ a%064000d }}", 1);
    assert_charged(setup.data, work.data, 1000);
    buffer_truncate(&work, 0);
    for (int i = 0; i < 1000; i++) buffer_append_string(&work, i ? ", ()" : "{% set ()");
    buffer_append_string(&work, " = rows %}");
    assert_charged("{% set rows = [()] * 1000 %}", work.data, 1000);
    buffer_free(&setup);
    buffer_free(&work);
}

/* Each would pass the limit on memory if it kept every value that it made. */
static void long_conversations_cost_their_length(void **state) {
    (void)state;
    assert_renders("{% set ns = namespace(a='', b='', l=[]) %}{% set piece = 'x' * 100 %}"
                   "{% for i in range(30000) %}{% set ns.a = ns.a + piece ~ '.' %}"
                   "{% set ns.b = piece + ns.b %}{% set ns.l = ns.l + [i] %}"
                   "{% set ns.rest = ns.l[::-1][1:] %}{% endfor %}"
                   "{{ ns.a | length }} {{ ns.b | length }} {{ ns.rest[0] }}",
                   "3030000 3000000 29998");
    assert_renders("{% set s = 'x' * 1000 * 100 %}{% for i in range(3000) %}"
                   "{% set scratch = s ~ i %}{% endfor %}freed",
                   "freed");
}

typedef struct worker {
    pthread_t thread;
    const jinja_template *compiled;
    json_object *variables;
    int matches;
} worker;

enum { RENDERINGS = 200 };

static void *render_repeatedly(void *argument) {
    worker *w = argument;
    for (int i = 0; i < RENDERINGS; i++) {
        jinja_output output;
        if (jinja_render(w->compiled, w->variables, TRUSTED, &(jinja_budget){0}, &output, NULL) ==
            LATHE_OK)
            w->matches += strcmp(output.text, "ab a<b [\"user\", \"end\"]") == 0;
        jinja_output_free(&output);
    }
    return NULL;
}

static void threads_share_a_template(void **state) {
    (void)state;
    const char *source = "{{ 'a' 'b' + u }}{{ messages | map(attribute='role') | list | tojson }}";
    jinja_template *compiled;
    assert_int_equal(jinja_compile(source, strlen(source), &compiled, NULL), LATHE_OK);
    json_object *variables = json_tokener_parse(VARIABLES);
    worker workers[4];
    for (worker *w = workers; w < workers + COUNT_OF(workers); w++) {
        *w = (worker){.compiled = compiled, .variables = variables};
        assert_int_equal(pthread_create(&w->thread, NULL, render_repeatedly, w), 0);
    }
    for (size_t i = 0; i < COUNT_OF(workers); i++) pthread_join(workers[i].thread, NULL);
    for (size_t i = 0; i < COUNT_OF(workers); i++) assert_int_equal(workers[i].matches, RENDERINGS);
    json_object_put(variables);
    jinja_free(compiled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(origin_survives_every_operation),
        cmocka_unit_test(errors_name_the_line),
        cmocka_unit_test(cut_templates_render_or_fail_cleanly),
        cmocka_unit_test(depth_is_bounded),
        cmocka_unit_test(size_and_work_are_bounded),
        cmocka_unit_test(work_that_writes_little_is_charged),
        cmocka_unit_test(long_conversations_cost_their_length),
        cmocka_unit_test(threads_share_a_template),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
