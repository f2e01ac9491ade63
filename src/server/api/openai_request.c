#include "server/api/openai_request.h"

#include <string.h>

#include "base/common.h"

static void read_calls(chat_input *chat, fields *message) {
    for (size_t i = 0; i < field_length(message, "tool_calls"); i++) {
        fields call = field_element(message, "tool_calls", i);
        field_choice(&call, "type", "function");
        field_require(&call, "function");
        fields function = field_object(&call, "function");
        chat_function called = {.name = field_required_string(&function, "name")};
        chat_input_read_call(chat, &function, "arguments", field_string(&call, "id", NULL),
                             &called);
    }
}

static void read_assistant_extras(chat_input *chat, fields *message) {
    const char *key = field_asks(message, "reasoning_content") ? "reasoning_content"
                      : field_asks(message, "reasoning")       ? "reasoning"
                                                               : "thinking";
    chat_input_read_reasoning(chat, message, key);
    read_calls(chat, message);
}

static void read_message(chat_input *chat, fields *message) {
    field_require(message, "role");
    const char *role = field_choice(message, "role", "system, developer, user, assistant, tool");
    field_refuse(message, "function_call", "this older form of \"tool_calls\"");
    bool is_result = role && !strcmp(role, "tool");
    if (!is_result) field_refuse(message, "images", "images");
    field_refuse(message, "audio", "audio");
    if (!role) return;
    /* Ollama's client leaves out an empty string, so a bare system message is an empty one. */
    bool is_instruction = !strcmp(role, "system") || !strcmp(role, "developer");
    if (!strcmp(role, "user") || (is_instruction && json_object_object_length(message->object) > 1))
        field_require(message, "content");
    if (is_result)
        chat_input_add_result(
            chat, message, field_string(message, "tool_call_id", NULL),
            field_string(message, "tool_name", field_string(message, "name", NULL)));
    else
        chat_input_add_turn(chat, message, role);
    chat_turn *turn = chat_input_last(chat);
    if (turn && !turn->name) turn->name = field_string(message, "name", NULL);
    chat_input_read_content(chat, message, "content");
    if (is_result && field_asks(message, "images"))
        chat_input_leave_out(chat, message, "images", true);
    if (!strcmp(role, "assistant"))
        read_assistant_extras(chat, message);
    else if (field_asks(message, "tool_calls"))
        field_fail(message, "tool_calls", "belong in a message from the assistant");
    fields_list_unread(message);
}

void openai_read_messages(chat_input *chat, fields *body) {
    for (size_t i = 0; i < field_length(body, "messages") && !body->problem->status; i++) {
        fields message = field_element(body, "messages", i);
        read_message(chat, &message);
    }
}

/* The chat API puts the members of a tool or a choice in an object of their own, at `key`. The
 * Responses API does not. */
static fields members_of(fields *f, const char *key) {
    return field_any(f, key) ? field_object(f, key) : *f;
}

static bool is_listed(fields *allowed, const char *name) {
    for (size_t i = 0; i < field_length(allowed, "tools"); i++) {
        json_object *tool = json_object_array_get_idx(field_any(allowed, "tools"), i);
        json_object *function = json_get(tool, "function");
        if (!strcmp(json_get_string(function ? function : tool, "name", ""), name)) return true;
    }
    return false;
}

static void keep_allowed_functions(chat_input *chat, fields *body, fields *allowed) {
    if (field_length(allowed, "tools") > LIMIT_FUNCTIONS) {
        field_fail(allowed, "tools", "are limited to %d", LIMIT_FUNCTIONS);
        return;
    }
    for (size_t i = chat_input_function_count(chat); i-- > 0;) {
        chat_function *function = &chat_input_functions(chat)[i];
        if (!is_listed(allowed, function->name)) chat_input_remove_function(chat, function);
    }
    field_choice(allowed, "mode", "auto, required");
    if (field_is(allowed, "mode", "required")) chat_input_require_call(chat, body, NULL);
}

void openai_read_tool_choice(chat_input *chat, fields *body) {
    chat->no_parallel_calls = !field_bool(body, "parallel_tool_calls", true);
    if (!json_get_object(body->object, "tool_choice")) {
        field_choice(body, "tool_choice", "none, auto, required");
        if (field_is(body, "tool_choice", "none")) chat->tool_choice = LATHE_TOOLS_NONE;
        if (field_is(body, "tool_choice", "required")) chat_input_require_call(chat, body, NULL);
        return;
    }
    fields choice = field_object(body, "tool_choice");
    field_require(&choice, "type");
    const char *type = field_choice(&choice, "type", "function, custom, allowed_tools");
    if (!type) return;
    fields members = members_of(&choice, type);
    if (!strcmp(type, "allowed_tools"))
        keep_allowed_functions(chat, body, &members);
    else
        chat_input_require_call(chat, body, field_required_string(&members, "name"));
}

void openai_read_tools(chat_input *chat, fields *body) {
    for (size_t i = 0; i < field_length(body, "tools") && !body->problem->status; i++) {
        fields tool = field_element(body, "tools", i);
        if (field_asks(&tool, "type")) field_choice(&tool, "type", "function");
        field_require(&tool, "function");
        fields function = field_object(&tool, "function");
        chat_input_add_function(chat, &function, chat_input_read_function(&function, "parameters"));
        fields_list_unread(&function);
        fields_list_unread(&tool);
    }
    openai_read_tool_choice(chat, body);
}

/* The fields by which vLLM's clients steer the chat template. */
static void read_template_settings(chat_input *chat, fields *body) {
    chat->template_variables = field_of_type(body, "chat_template_kwargs", json_type_object);
    field_refuse(body, "add_special_tokens", "tokens beyond the template's in a chat");
    chat->opens_no_reply = !field_bool(body, "add_generation_prompt", true);
    if (!field_bool(body, "continue_final_message", false)) return;
    chat->opens_no_reply = false; /* an empty last message is replaced by a reply's opening */
    chat_input_continue_assistant(chat);
    if (!chat->continues_last)
        field_fail(
            body, "continue_final_message",
            "needs a last message from the assistant, with no call, after at least one other");
}

void openai_read_chat(task *t, fields *body) {
    openai_read_tools(&t->chat, body);
    openai_read_messages(&t->chat, body);
    if (!task_is_chat(t)) field_fail(body, "messages", "must hold at least one message");
    chat_input_read_verbosity(&t->chat, body, "verbosity");
    chat_input_read_effort(&t->chat, body, "reasoning_effort");
    fields reasoning = field_object(body, "reasoning"); /* OpenRouter's spelling */
    if (field_any(&reasoning, "enabled"))
        chat_input_set_thinking(&t->chat, &reasoning, "enabled",
                                field_bool(&reasoning, "enabled", true));
    chat_input_read_effort(&t->chat, &reasoning, "effort");
    chat_input_read_budget(&t->chat, &reasoning, "max_tokens");
    fields_list_unread(&reasoning);
    chat_input_read_budget(&t->chat, body, "thinking_budget_tokens"); /* llama-server's */
    chat_input_read_budget(&t->chat, body, "thinking_token_budget");
    read_template_settings(&t->chat, body);
}

void openai_read_format(task *t, fields *format, fields *named) {
    if (!format->object) return;
    field_require(format, "type");
    field_choice(format, "type", "text, json_object, json_schema");
    if (field_is(format, "type", "json_schema")) {
        if (!named->object) field_require(format, "json_schema");
        field_require(named, "schema");
        task_read_schema(t, named, "schema");
        field_any(named, "name");   /* only a label */
        field_any(named, "strict"); /* a schema is always enforced */
    } else if (field_is(format, "type", "json_object")) {
        if (field_any(format, "schema")) /* llama-server takes one here */
            task_read_schema(t, format, "schema");
        else
            task_set_schema(t, format, "type", ANY_OBJECT_SCHEMA);
    }
    fields_list_unread(named);
    fields_list_unread(format);
}

/* Where several spellings are given, the last here counts, as in llama-server. */
void openai_read_max_tokens(task *t, fields *body) {
    static const char *const KEYS[] = {"max_tokens", "max_completion_tokens", "n_predict"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        if (field_any(body, KEYS[i])) t->max_tokens = field_integer(body, KEYS[i], -1, INT32_MAX);
}

void openai_read_choice_count(task *t, fields *body) {
    t->choices =
        field_count(body, "n_cmpl", 1, LIMIT_CHOICES, field_count(body, "n", 1, LIMIT_CHOICES, 1));
}
