#include "server/api/responses_request.h"

#include <string.h>

#include "base/common.h"
#include "server/api/openai_request.h"

/* ---- Tools ---- */

static void read_plain_tool(chat_input *chat, fields *tool, const char *group) {
    bool is_custom = field_is(tool, "type", "custom");
    if (!is_custom && !field_is(tool, "type", "function")) {
        chat_input_drop_tool(chat, tool);
        return;
    }
    chat_function function = chat_input_read_function(tool, "parameters");
    function.group = group;
    function.takes_text = is_custom;
    fields format = field_object(tool, "format");
    function.text_grammar = field_string(&format, "definition", NULL);
    if (function.text_grammar) field_ignore(tool, "format"); /* it is shown, but not enforced */
    chat_input_add_function(chat, tool, function);
    fields_list_unread(tool);
}

static void read_tools(chat_input *chat, fields *f) {
    for (size_t i = 0; i < field_length(f, "tools") && !f->problem->status; i++) {
        fields tool = field_element(f, "tools", i);
        if (!field_is(&tool, "type", "namespace")) {
            read_plain_tool(chat, &tool, NULL);
            continue;
        }
        const char *group = field_required_string(&tool, "name");
        for (size_t k = 0; k < field_length(&tool, "tools") && !f->problem->status; k++) {
            fields member = field_element(&tool, "tools", k);
            read_plain_tool(chat, &member, group);
        }
        fields_list_unread(&tool);
    }
}

/* ---- Items. The reasoning, text and calls of one reply come apart, and are joined again. ---- */

static void read_message(chat_input *chat, fields *item) {
    field_require(item, "role");
    const char *role = field_choice(item, "role", "system, developer, user, assistant");
    if (!role) return;
    if (strcmp(role, "assistant") != 0) field_require(item, "content");
    chat_input_end_paragraph(chat);
    chat_input_join_turn(chat, item, role);
    chat_input_read_content(chat, item, "content");
}

static void read_reasoning(chat_input *chat, fields *item) {
    field_any(item, "summary"); /* which adds nothing to the content */
    const char *key = field_length(item, "content") ? "content" : "summary";
    for (size_t i = 0; i < field_length(item, key); i++) {
        fields part = field_element(item, key, i);
        chat_input_join_turn(chat, item, "assistant");
        chat_input_read_reasoning(chat, &part, "text");
    }
}

static void read_call(chat_input *chat, fields *item, bool is_custom) {
    chat_function called = {.group = field_string(item, "namespace", NULL),
                            .name = field_required_string(item, "name"),
                            .takes_text = is_custom};
    chat_input_join_turn(chat, item, "assistant");
    chat_input_read_call(chat, item, is_custom ? "input" : "arguments",
                         field_required_string(item, "call_id"), &called);
}

static void read_result(chat_input *chat, fields *item) {
    const char *call_id = field_string(item, "call_id", NULL);
    chat_input_add_result(chat, item, call_id, call_id ? NULL : field_string(item, "name", NULL));
    field_require(item, "output");
    chat_input_read_content(chat, item, "output");
}

/* ---- Items that another provider left in the history ---- */

/* OpenAI's own tools that the client runs. They are shown as functions. */
static const struct {
    const char *call, *result, *name, *arguments;
} CLIENT_TOOLS[] = {
    {"local_shell_call", "local_shell_call_output", "local_shell", "action"},
    {"shell_call", "shell_call_output", "shell", "action"},
    {"apply_patch_call", "apply_patch_call_output", "apply_patch", "operation"},
    {"computer_call", "computer_call_output", "computer", "action"},
};

static void read_client_result(chat_input *chat, fields *item, const char *call_id) {
    chat_input_add_result(chat, item, call_id, NULL);
    json_object *output = field_any(item, field_any(item, "output") ? "output" : "status");
    const char *text = json_object_get_string(output); /* which is JSON, for any but a string */
    if (field_is(item, "type", "computer_call_output"))
        chat_input_leave_out(chat, item, "output", true);
    else if (text)
        chat_input_add_text(chat, item, text, strlen(text));
}

static bool read_client_tool(chat_input *chat, fields *item, const char *type) {
    for (size_t i = 0; i < COUNT_OF(CLIENT_TOOLS); i++) {
        bool is_call = !strcmp(type, CLIENT_TOOLS[i].call);
        if (!is_call && strcmp(type, CLIENT_TOOLS[i].result) != 0) continue;
        const char *call_id = field_string(item, "call_id", field_string(item, "id", NULL));
        if (is_call) {
            chat_input_join_turn(chat, item, "assistant");
            chat_input_read_call(chat, item, CLIENT_TOOLS[i].arguments, call_id,
                                 &(chat_function){.name = CLIENT_TOOLS[i].name});
        } else {
            read_client_result(chat, item, call_id);
        }
        return true;
    }
    return false;
}

/* A record of what the provider did itself, such as a search, or one that only it can read. */
static bool is_providers_own(const char *type) {
    static const char *const OTHERS[] = {"compaction",
                                         "compaction_summary",
                                         "program",
                                         "program_output",
                                         "tool_search_output",
                                         "reasoning_deadline",
                                         "current_time_reminder",
                                         "ghost_snapshot"};
    for (size_t i = 0; i < COUNT_OF(OTHERS); i++)
        if (!strcmp(type, OTHERS[i])) return true;
    return strstr(type, "_call") || !strncmp(type, "mcp_", strlen("mcp_"));
}

/* ---- The input ---- */

static void read_update(chat_input *chat, fields *item) {
    fields reasoning = field_object(item, "reasoning");
    chat_input_read_effort(chat, &reasoning, "effort");
    fields_list_unread(&reasoning);
}

static void read_item(chat_input *chat, fields *item) {
    const char *type = field_string(item, "type", "message");
    if (!strcmp(type, "message"))
        read_message(chat, item);
    else if (!strcmp(type, "reasoning"))
        read_reasoning(chat, item);
    else if (!strcmp(type, "function_call") || !strcmp(type, "custom_tool_call"))
        read_call(chat, item, !strcmp(type, "custom_tool_call"));
    else if (!strcmp(type, "function_call_output") || !strcmp(type, "custom_tool_call_output"))
        read_result(chat, item);
    else if (!strcmp(type, "additional_tools"))
        read_tools(chat, item);
    else if (!strcmp(type, "item_reference"))
        field_fail(item, "type", "lathe stores no responses; send the item itself");
    else if (!strcmp(type, "configuration_update"))
        read_update(chat, item);
    else if (!read_client_tool(chat, item, type)) {
        if (!is_providers_own(type))
            field_fail(item, "type", "lathe does not support items of type \"%.64s\"", type);
        field_ignore(item, type);
        return;
    }
    field_any(item, "id"); /* these two came from us, and say nothing to the model */
    field_any(item, "status");
    fields_list_unread(item);
}

static void read_input(chat_input *chat, fields *body) {
    if (!field_is_empty(body, "instructions"))
        chat_input_read_turn(chat, "system", body, "instructions");
    size_t count = json_length(field_any(body, "input"));
    if (!count && !field_is_empty(body, "input")) chat_input_read_turn(chat, "user", body, "input");
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        fields item = field_element(body, "input", i);
        read_item(chat, &item);
    }
    if (!chat_input_count(chat)) field_fail(body, "input", "must hold at least one message");
}

/* ---- Settings ---- */

static void refuse_unsupported(fields *body) {
    static const char *const STORED[] = {"previous_response_id", "conversation", "prompt",
                                         "background"};
    for (size_t i = 0; i < COUNT_OF(STORED); i++)
        if (field_asks(body, STORED[i]))
            field_fail(body, STORED[i],
                       "lathe stores nothing between requests; send the whole conversation in "
                       "\"input\", and wait for the reply");
    field_refuse(body, "moderation", "moderation");
    if (field_bool(body, "store", false)) field_ignore(body, "store");

    const char *elsewhere = "log-probabilities here, only in /v1/chat/completions";
    field_refuse(body, "top_logprobs", elsewhere);
    for (size_t i = 0; i < field_length(body, "include"); i++) {
        const char *name =
            json_object_get_string(json_object_array_get_idx(field_any(body, "include"), i));
        if (name && strstr(name, "logprobs")) field_refuse(body, "include", elsewhere);
        field_ignore(body, "include");
    }
}

/* Without a threshold, a prompt beyond the context is refused as any is. */
static void read_compaction(task *t, fields *body) {
    for (size_t i = 0; i < field_length(body, "context_management") && !body->problem->status;
         i++) {
        fields entry = field_element(body, "context_management", i);
        field_choice(&entry, "type", "compaction");
        task_note_shortening(t, &entry, "compact_threshold",
                             field_count(&entry, "compact_threshold", 0, INT32_MAX, INT32_MAX));
    }
}

task responses_read_conversation(fields *body) {
    task t = task_begin(body, "input");
    refuse_unsupported(body);
    field_choice(body, "truncation", "auto, disabled");
    t.truncate = field_is(body, "truncation", "auto");
    fields reasoning = field_object(body, "reasoning");
    chat_input_read_effort(&t.chat, &reasoning, "effort");
    chat_input_read_budget(&t.chat, body, "thinking_token_budget");
    fields_list_unread(&reasoning);
    t.chat.template_variables = field_of_type(body, "chat_template_kwargs", json_type_object);

    fields text = field_object(body, "text");
    fields format = field_object(&text, "format");
    openai_read_format(&t, &format, &format);
    task_read_regex(&t, body, "regex");
    task_read_grammar(&t, body, "grammar");
    read_compaction(&t, body);

    read_tools(&t.chat, body);
    read_input(&t.chat, body);
    chat_input_read_verbosity(&t.chat, &text, "verbosity");
    fields_list_unread(&text);
    openai_read_tool_choice(&t.chat, body);
    chat_input_check_dropped(&t.chat, body);
    return t;
}
