#include "text/chat/written_calls.h"

#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/error.h"

/* Each is the text of a Jinja string. */
typedef struct call_markup {
    const char *sign; /* that the template holds */
    const char *open, *between, *close;
} call_markup;

static const call_markup MARKUPS[] = {
    {"<|tool_call|>", "<|tool_call|>[", ", ", "]"}, /* Granite 3 */
    {"<tool_call>", "<tool_call>\\n", "\\n</tool_call>\\n<tool_call>\\n",
     "\\n</tool_call>"}, /* SmolLM3 */
};

/* In Jinja, so that the markup counts as the template's own and may be a control token, while the
 * arguments stay text. It has no newline, so errors keep their line numbers. */
#define PRELUDE                                                                              \
    "{%% if messages %%}{%% set written_ = namespace(all=[], text='') %%}"                   \
    "{%% for m in messages %%}{%% if m.tool_calls %%}"                                       \
    "{%% set written_.text = (m.content if m.content is string else '') ~ '%s' %%}"          \
    "{%% for call in m.tool_calls %%}{%% set written_.text = written_.text ~ "               \
    "({'name': call.function.name, 'arguments': call.function.arguments} | tojson) ~ "       \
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
    buffer_printf(&text, PRELUDE, markup->open, markup->close, markup->between);
    buffer_append_string(&text, source);
    lathe_status status =
        text.failed ? FAIL_MEMORY(error) : jinja_compile(text.data, text.length, compiled, error);
    buffer_free(&text);
    return status;
}
