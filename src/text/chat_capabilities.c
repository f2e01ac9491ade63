#include "text/chat_capabilities.h"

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

static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"" DECLARED "\", "
    "\"parameters\": {\"type\": \"object\", \"required\": [\"x\"], "
    "\"properties\": {\"x\": {\"type\": \"string\", \"description\": \"x\"}}}}}]";

typedef struct trial {
    chat_rendering *rendering;
    const char *id;
    bool text_arguments;
    jinja_output output; /* of the last rendering; its text is NULL if that failed */
    bool out_of_memory;
} trial;

/* With the model's own named tokens, but none of the caller's variables. Empties `messages`. */
static bool render(trial *t, buffer *messages) {
    jinja_output_free(&t->output);
    buffer text = {0};
    buffer_printf(&text, "{\"add_generation_prompt\": true, \"tools\": %s, \"messages\": [%s]}",
                  TOOLS, messages->failed ? "" : messages->data);
    chat_rendering copy = *t->rendering;
    copy.variables = NULL;
    lathe_status status = text.failed || messages->failed
                              ? LATHE_ERROR_MEMORY
                              : json_parse_text(text.data, text.length, &copy.variables, NULL);
    for (int i = 0; status == LATHE_OK && i < NAMED_TOKEN_COUNT; i++) {
        json_object *token = json_get(t->rendering->variables, NAMED_TOKEN_VARIABLES[i]);
        if (token)
            status = json_edit_set(copy.variables, NAMED_TOKEN_VARIABLES[i], json_object_get(token),
                                   NULL);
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

static void learn(trial *t, template_capabilities *capabilities) {
    if (!find_form_of_calls(t, capabilities)) return;
    capabilities->drops_calls = !find(t, FIRST_CALL);
    capabilities->drops_results = !find(t, RESULT);
    bool prints_none = find(t, "None");
    capabilities->needs_content = !render_calls(t, "\"content\": null", 1) ||
                                  (find(t, "None") && !prints_none) ||
                                  (!capabilities->drops_calls && !find(t, FIRST_CALL));
    capabilities->needs_single_calls = !render_calls(t, NO_CONTENT, 2) || !find(t, SECOND_CALL);
    capabilities->needs_calls = !shows_stray_result(t);
    capabilities->reasoning = find_reasoning_place(t);
    if (capabilities->reasoning == REASONING_NOT_SHOWN) return;
    render_calls(t, "\"content\": \"" SAID "\", \"thinking\": \"t\"", 1);
    capabilities->content_is_reasoning = !find(t, SAID) || find(t, SAID) > find(t, FIRST_CALL);
}

lathe_status chat_capabilities_probe(chat_rendering *rendering, template_capabilities *capabilities,
                                     lathe_error *error) {
    trial t = {.rendering = rendering};
    *capabilities = (template_capabilities){0};
    learn(&t, capabilities);
    jinja_output_free(&t.output);
    return t.out_of_memory ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status chat_shows_tools(chat_rendering *rendering, bool *shown, lathe_error *error) {
    trial t = {.rendering = rendering};
    buffer messages = {0};
    buffer_append_string(&messages, QUESTION);
    *shown = render(&t, &messages) ? find(&t, DECLARED) : strstr(rendering->source, "tools");
    jinja_output_free(&t.output);
    return t.out_of_memory ? FAIL_MEMORY(error) : LATHE_OK;
}
