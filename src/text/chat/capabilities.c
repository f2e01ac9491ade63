#include "text/chat/capabilities.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"

#define DECLARED CHAT_MARKER "1"
#define FIRST_CALL CHAT_MARKER "2"
#define SECOND_CALL CHAT_MARKER "3"
#define RESULT CHAT_MARKER "4"
#define SAID CHAT_MARKER "5"
#define THOUGHT CHAT_MARKER "6"
#define DEFINED CHAT_MARKER "7"
#define IN_OBJECT CHAT_MARKER "8"
#define IN_LIST CHAT_MARKER "9"

static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"" DECLARED "\", "
    "\"parameters\": {\"type\": \"object\", \"required\": [\"x\"], "
    "\"properties\": {\"x\": {\"type\": \"string\", \"description\": \"x\"}}}}}]";

#define OBJECT_WITH(about)                                                   \
    "{\"type\": \"object\", \"description\": \"x\", \"required\": [\"y\"], " \
    "\"properties\": {\"y\": {\"type\": \"string\", \"description\": \"" about "\"}}}"

/* clang-format off */
static const char NESTED_TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"f\", "
    "\"parameters\": {\"type\": \"object\", \"required\": [\"a\"], \"properties\": {"
    "\"a\": {\"type\": \"object\", \"description\": \"x\", \"$ref\": \"#/$defs/A\"}, "
    "\"b\": " OBJECT_WITH(IN_OBJECT) ", "
    "\"c\": {\"type\": \"array\", \"description\": \"x\", \"items\": " OBJECT_WITH(IN_LIST) "}}, "
    "\"$defs\": {\"A\": " OBJECT_WITH(DEFINED) "}}}}]";
/* clang-format on */

typedef struct trial {
    chat_rendering *rendering;
    const char *tools;  /* JSON */
    const char *effort; /* or NULL */
    const char *id;
    bool text_arguments;
    jinja_output output; /* of the last rendering; its text is NULL if that failed */
    bool out_of_memory;
} trial;

/* With the model's own named tokens, but none of the caller's variables. Empties `messages`. */
static bool render(trial *t, buffer *messages) {
    jinja_output_free(&t->output);
    buffer text = {0};
    buffer_printf(&text, "{\"add_generation_prompt\": true, \"tools\": %s, \"messages\": [%s]",
                  t->tools, messages->failed ? "" : messages->data);
    if (t->effort)
        buffer_printf(&text, ", \"enable_thinking\": true, \"reasoning_effort\": \"%s\"",
                      t->effort);
    buffer_append_string(&text, "}");
    chat_rendering copy = *t->rendering;
    copy.variables = NULL;
    lathe_status status = text.failed || messages->failed
                              ? LATHE_ERROR_MEMORY
                              : json_parse_text(text.data, text.length, &copy.variables, NULL);
    for (int i = 0; status == LATHE_OK && i < NAMED_TOKEN_COUNT; i++) {
        const char *token = copy.chat ? copy.chat->named_tokens[i] : NULL;
        status = json_edit_set(copy.variables, NAMED_TOKEN_VARIABLES[i],
                               json_object_new_string(token ? token : ""), NULL);
    }
    if (status == LATHE_OK) status = chat_render(&copy, &t->output, NULL);
    t->rendering->budget = copy.budget;
    t->out_of_memory |= status == LATHE_ERROR_MEMORY;
    json_object_put(copy.variables);
    buffer_free(&text);
    buffer_free(messages);
    return status == LATHE_OK;
}

static const char *find(const trial *t, const char *text) {
    return t->output.text ? strstr(t->output.text, text) : NULL;
}

#define QUESTION "{\"role\": \"user\", \"content\": \"q\"}"

/* A question, calls in a message that also has `members`, and their results. */
static bool render_calls(trial *t, const char *members, int count) {
    const char *quote = t->text_arguments ? "\"" : "", *inner = t->text_arguments ? "\\\"" : "\"";
    buffer text = {0};
    buffer_printf(&text, QUESTION ", {\"role\": \"assistant\", %s, \"tool_calls\": [", members);
    for (int i = 0; i < count; i++)
        buffer_printf(
            &text,
            "%s{\"id\": \"%s%d\", \"type\": \"function\", \"function\": {\"name\": \"f\", "
            "\"arguments\": %s{%sx%s: %s%s%s}%s}}",
            i ? "," : "", t->id, i, quote, inner, inner, inner, i ? SECOND_CALL : FIRST_CALL, inner,
            quote);
    buffer_append_string(&text, "]}");
    for (int i = 0; i < count; i++)
        buffer_printf(&text,
                      ", {\"role\": \"tool\", \"tool_call_id\": \"%s%d\", \"name\": \"f\", "
                      "\"content\": \"" RESULT "\"}",
                      t->id, i);
    return render(t, &text);
}

#define NO_CONTENT "\"content\": \"\""

static bool find_form_of_calls(trial *t, template_capabilities *capabilities) {
    for (int form = 0; form < 4; form++) {
        t->id = form & 1 ? "abcdefgh" : "call_0123456789abcdef";
        t->text_arguments = form & 2;
        if (!render_calls(t, NO_CONTENT, 1)) continue;
        capabilities->needs_short_ids = form & 1;
        capabilities->needs_text_arguments = t->text_arguments;
        return true;
    }
    return false;
}

static reasoning_place find_reasoning_place(trial *t) {
    static const char *const MEMBERS[] = {
        [REASONING_IN_OWN_FIELD] = NO_CONTENT ", \"reasoning_content\": \"" THOUGHT "\"",
        [REASONING_IN_THINKING] = NO_CONTENT ", \"thinking\": \"" THOUGHT "\"",
        [REASONING_IN_CONTENT] =
            "\"content\": [{\"type\": \"thinking\", \"thinking\": \"" THOUGHT "\"}]"};
    /* A template that does not know of parts may print the list itself. */
    for (reasoning_place place = REASONING_IN_OWN_FIELD; place <= REASONING_IN_CONTENT; place++)
        if (render_calls(t, MEMBERS[place], 1) && find(t, THOUGHT) && !find(t, THOUGHT "'}") &&
            !find(t, THOUGHT "\"}"))
            return place;
    return REASONING_NOT_SHOWN;
}

static bool shows_stray_result(trial *t) {
    buffer text = {0};
    buffer_printf(&text,
                  QUESTION ", {\"role\": \"assistant\", \"content\": \"a\"}, "
                           "{\"role\": \"tool\", \"tool_call_id\": \"%s0\", \"content\": \"" RESULT
                           "\"}",
                  t->id);
    return render(t, &text) && find(t, RESULT);
}

static void probe_calls(trial *t, template_capabilities *capabilities) {
    if (!find_form_of_calls(t, capabilities)) return;
    capabilities->drops_calls = !find(t, FIRST_CALL);
    capabilities->drops_results = !find(t, RESULT);
    bool prints_none = find(t, "None");
    capabilities->needs_content = !render_calls(t, "\"content\": null", 1) ||
                                  (find(t, "None") && !prints_none) ||
                                  (!capabilities->drops_calls && !find(t, FIRST_CALL));
    capabilities->needs_single_calls = !render_calls(t, NO_CONTENT, 2) || !find(t, SECOND_CALL);
    capabilities->needs_calls = !shows_stray_result(t);
    capabilities->content_hides_calls =
        render_calls(t, "\"content\": \"" SAID "\"", 1) && !find(t, FIRST_CALL);
    capabilities->reasoning = find_reasoning_place(t);
    if (capabilities->reasoning == REASONING_NOT_SHOWN) return;
    render_calls(t, "\"content\": \"" SAID "\", \"thinking\": \"t\"", 1);
    capabilities->content_is_reasoning = !find(t, SAID) || find(t, SAID) > find(t, FIRST_CALL);
}

static bool render_question(trial *t, const char *tools, const char *content) {
    t->tools = tools;
    buffer text = {0};
    buffer_printf(&text, "{\"role\": \"user\", \"content\": %s}", content);
    return render(t, &text);
}

#define TEXT_PART "{\"type\": \"text\", \"text\": \"" SAID "\"}"

static void probe_messages(trial *t, template_capabilities *capabilities) {
    const char *source = t->rendering->source;
    capabilities->knows_developer =
        strstr(source, "'developer'") || strstr(source, "\"developer\"");
    capabilities->drops_messages = render_question(t, "null", "\"" SAID "\"") && !find(t, SAID);
    capabilities->joins_parts =
        render_question(t, "null", "[" TEXT_PART ", " TEXT_PART "]") && find(t, SAID SAID);
}

static void probe_tools(trial *t, template_capabilities *capabilities) {
    render_question(t, NESTED_TOOLS, "\"q\"");
    capabilities->drops_definitions = !find(t, DEFINED);
    capabilities->drops_nested_fields = !find(t, IN_OBJECT) || !find(t, IN_LIST);
    capabilities->drops_tools = render_question(t, TOOLS, "\"q\"")
                                    ? !find(t, DECLARED)
                                    : !strstr(t->rendering->source, "tools");
}

static void probe_efforts(trial *t, template_capabilities *capabilities) {
    const char *source = t->rendering->source;
    bool reads_effort = strstr(source, "reasoning_effort");
    for (effort_level level = 0; level < EFFORT_COUNT; level++) {
        t->effort = EFFORT_WORDS[level];
        capabilities->takes_effort[level] =
            effort_may_be_known(reads_effort ? source : "", level) &&
            (!reads_effort || render_question(t, "null", "\"q\""));
    }
    t->effort = NULL;
}

/* Threads that come together may each probe; the first to finish is kept. */
static lathe_status remember(probed_capabilities *place, const template_capabilities *capabilities,
                             lathe_error *error) {
    template_capabilities *kept = malloc(sizeof *kept), *absent = NULL;
    if (!kept) return FAIL_MEMORY(error);
    *kept = *capabilities;
    if (!atomic_compare_exchange_strong(place, &absent, kept)) free(kept);
    return LATHE_OK;
}

lathe_status chat_capabilities_of(chat_rendering *rendering, template_capabilities *capabilities,
                                  lathe_error *error) {
    const template_capabilities *known =
        rendering->capabilities ? atomic_load(rendering->capabilities) : NULL;
    *capabilities = known ? *known : (template_capabilities){0};
    if (known) return LATHE_OK;
    trial t = {.rendering = rendering};
    probe_messages(&t, capabilities);
    probe_efforts(&t, capabilities);
    probe_tools(&t, capabilities);
    t.tools = TOOLS;
    probe_calls(&t, capabilities);
    jinja_output_free(&t.output);
    if (t.out_of_memory) return FAIL_MEMORY(error);
    /* Trials that a bound has cut off show nothing. */
    const lathe_error *overrun = &rendering->budget.overrun;
    if (overrun->status) return FAIL(error, overrun->status, "%s", overrun->message);
    return rendering->capabilities ? remember(rendering->capabilities, capabilities, error)
                                   : LATHE_OK;
}

lathe_status chat_templates_drop_tools(const chat_templates *chat, bool *drops,
                                       lathe_error *error) {
    chat_rendering rendering;
    template_capabilities capabilities = {0};
    lathe_status status = chat_rendering_init(&rendering, chat, NULL, "{\"tools\": []}", error);
    if (status == LATHE_OK) status = chat_capabilities_of(&rendering, &capabilities, error);
    chat_rendering_free(&rendering);
    *drops = capabilities.drops_tools;
    return status;
}
