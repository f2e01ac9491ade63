#include "text/chat/written_tools.h"

#include <limits.h>
#include <string.h>

#include "base/buffer.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/tokenizer/private.h"

void written_tools_note_format(lathe_tokenizer *tokenizer, const char *name) {
    tokenizer->chat.has_other_calls = name && strcmp(name, "qwen") != 0;
}

static bool has_role(json_object *message, const char *role) {
    return strcmp(json_get_string(message, "role", ""), role) == 0;
}

static void append_json(buffer *text, json_object *value) {
    const char *spelled = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (spelled) buffer_append_string(text, spelled);
    text->failed |= !spelled;
}

static void append_content(buffer *text, json_object *message) {
    json_object *content = json_get(message, "content");
    if (json_object_get_string_len(content) > 0)
        buffer_append(text, json_object_get_string(content),
                      (size_t)json_object_get_string_len(content));
}

static void append_tools(buffer *text, json_object *tools) {
    buffer_printf(text, "%sYou can call these functions:\n\n<tools>\n", text->length ? "\n\n" : "");
    for (size_t i = 0; i < json_length(tools); i++) {
        append_json(text, json_object_array_get_idx(tools, i));
        buffer_append_string(text, "\n");
    }
    buffer_append_string(
        text, "</tools>\n\nTo call one, write its name and its arguments as JSON, in this form:\n"
              "<tool_call>\n{\"name\": \"function name\", \"arguments\": {\"parameter\": value}}\n"
              "</tool_call>\nThe result then comes in <tool_response> tags. If no function is "
              "needed, just answer.");
}

static void append_calls(buffer *text, json_object *calls) {
    for (size_t i = 0; i < json_length(calls); i++) {
        json_object *function = json_get(json_object_array_get_idx(calls, i), "function");
        buffer_printf(text, "%s<tool_call>\n{\"name\": ", text->length ? "\n" : "");
        append_json(text, json_get(function, "name"));
        buffer_append_string(text, ", \"arguments\": ");
        append_json(text, json_get(function, "arguments"));
        buffer_append_string(text, "}\n</tool_call>");
    }
}

/* Takes the run of results from `*at` on. */
static void append_results(buffer *text, json_object *messages, size_t *at) {
    for (; has_role(json_object_array_get_idx(messages, *at), "tool"); ++*at) {
        buffer_printf(text, "%s<tool_response>\n", text->length ? "\n" : "");
        append_content(text, json_object_array_get_idx(messages, *at));
        buffer_append_string(text, "\n</tool_response>");
    }
}

/* Takes over `message`, and empties `text`. */
static lathe_status add_message(json_object *out, json_object *message, const char *role,
                                buffer *text, lathe_error *error) {
    TRY(json_edit_append(out, message, error));
    TRY(json_edit_set(message, "role", json_object_new_string(role), error));
    if (text->failed || text->length > INT_MAX) return FAIL_MEMORY(error);
    json_object *content = json_object_new_string_len(text->data, (int)text->length);
    buffer_truncate(text, 0);
    return json_edit_set(message, "content", content, error);
}

static lathe_status rewrite(json_object *tools, json_object *messages, json_object *out,
                            buffer *text, lathe_error *error) {
    size_t at = 0;
    if (json_length(tools) > 0) {
        if (has_role(json_object_array_get_idx(messages, 0), "system"))
            append_content(text, json_object_array_get_idx(messages, at++));
        append_tools(text, tools);
        TRY(add_message(out, json_object_new_object(), "system", text, error));
    }
    while (at < json_length(messages)) {
        json_object *message = json_object_array_get_idx(messages, at);
        if (has_role(message, "tool")) {
            json_object *results = json_object_new_object();
            append_results(text, messages, &at);
            TRY(add_message(out, results, "user", text, error));
            /* An id keeps it a tool's text, in which no markup becomes a token. */
            TRY(json_edit_set(results, "tool_call_id", json_object_new_string(""), error));
            continue;
        }
        at++;
        if (!json_get(message, "tool_calls")) {
            TRY(json_edit_append(out, json_object_get(message), error));
            continue;
        }
        append_content(text, message);
        append_calls(text, json_get(message, "tool_calls"));
        json_object_object_del(message, "tool_calls");
        TRY(add_message(out, json_object_get(message), "assistant", text, error));
    }
    return LATHE_OK;
}

lathe_status written_tools_rewrite(json_object *tools, json_object *messages, json_object *out,
                                   lathe_error *error) {
    buffer text = {0};
    lathe_status status = rewrite(tools, messages, out, &text, error);
    buffer_free(&text);
    return status;
}
