#include "text/chat/written_calls.h"

#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/error.h"

/* The three marks are each the text of a Jinja string. */
typedef struct call_markup {
    const char *sign; /* that the template holds */
    const char *open, *between, *close;
    const char *call; /* statements that add `call` to written_.text */
} call_markup;

#define ADD(expression) "{% set written_.text = written_.text ~ " expression " %}"
#define JSON_CALL \
    ADD("({'name': call.function.name, 'arguments': call.function.arguments} | tojson)")
#define KEYWORD "key ~ '=' ~ (value | tojson if value is string else value)"
#define EACH_ARGUMENT(body) \
    "{% for key, value in call.function.arguments | items %}" body "{% endfor %}"
#define KEYWORDS EACH_ARGUMENT(ADD(KEYWORD " ~ ('' if loop.last else ', ')"))
#define PYTHON_CALL ADD("call.function.name ~ '('") KEYWORDS ADD("')'")

static const call_markup MARKUPS[] = {
    {"<|tool_call|>", "<|tool_call|>[", ", ", "]", JSON_CALL}, /* Granite 3 */
    {"List of tools: ", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>", PYTHON_CALL}, /* LFM2 */
    {"<tool_call>", "<tool_call>\\n", "\\n</tool_call>\\n<tool_call>\\n", "\\n</tool_call>",
     JSON_CALL}, /* SmolLM3 */
};

/* In Jinja, so that the markup counts as the template's own and may be a control token, while the
 * arguments stay text. It has no newline, so errors keep their line numbers. */
#define PRELUDE                                                                              \
    "{%% if messages %%}{%% set written_ = namespace(all=[], text='') %%}"                   \
    "{%% for m in messages %%}{%% if m.tool_calls %%}"                                       \
    "{%% set written_.text = (m.content if m.content is string else '') ~ '%s' %%}"          \
    "{%% for call in m.tool_calls %%}%s{%% set written_.text = written_.text ~ "             \
    "('%s' if loop.last else '%s') %%}{%% endfor %%}"                                        \
    "{%% set written_.all = written_.all + [{'role': m.role, 'content': written_.text}] %%}" \
    "{%% else %%}{%% set written_.all = written_.all + [m] %%}{%% endif %%}{%% endfor %%}"   \
    "{%% set messages = written_.all %%}{%% endif %%}{{ '' }}"

static const call_markup *markup_to_write(const char *source) {
    if (strstr(source, "tool_calls") || !strstr(source, "tools")) return NULL;
    for (size_t i = 0; i < COUNT_OF(MARKUPS); i++)
        if (strstr(source, MARKUPS[i].sign)) return &MARKUPS[i];
    return NULL;
}

lathe_status written_calls_compile(const char *source, jinja_template **compiled,
                                   lathe_error *error) {
    const call_markup *markup = markup_to_write(source);
    if (!markup) return jinja_compile(source, strlen(source), compiled, error);
    buffer text = {0};
    buffer_printf(&text, PRELUDE, markup->open, markup->call, markup->close, markup->between);
    buffer_append_string(&text, source);
    lathe_status status =
        text.failed ? FAIL_MEMORY(error) : jinja_compile(text.data, text.length, compiled, error);
    buffer_free(&text);
    return status;
}
