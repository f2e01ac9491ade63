#include "server/api/anthropic_request.h"

#include <string.h>

#include "base/common.h"
#include "server/api/anthropic_tools.h"

/* ---- Tools ---- */

static void read_tool(chat_input *chat, fields *tool) {
    if (field_any(tool, "type") && !field_is(tool, "type", "custom")) {
        anthropic_read_defined_tool(chat, tool);
        return;
    }
    chat_input_add_function(chat, tool, chat_input_read_function(tool, "input_schema"));
    field_require(tool, "input_schema");
    fields_list_unread(tool);
}

/* A tool that is added by name was in "tools", and so is on offer already. */
static void read_tool_change(chat_input *chat, fields *block, bool is_addition) {
    fields tool = field_object(block, "tool");
    fields definition = field_object(&tool, "definition");
    const char *name = field_string(definition.object ? &definition : &tool, "name", "");
    chat_function *known = chat_input_find_function(chat, name);
    if (known && (definition.object || !is_addition)) chat_input_remove_function(chat, known);
    if (definition.object && is_addition) read_tool(chat, &definition);
}

static void read_tool_choice(chat_input *chat, fields *body) {
    fields choice = field_object(body, "tool_choice");
    if (choice.object) field_require(&choice, "type");
    field_choice(&choice, "type", "none, auto, any, tool");
    chat->no_parallel_calls = field_bool(&choice, "disable_parallel_tool_use", false);
    if (field_is(&choice, "type", "none")) chat->tool_choice = LATHE_TOOLS_NONE;
    if (field_is(&choice, "type", "any")) chat_input_require_call(chat, body, NULL);
    if (field_is(&choice, "type", "tool"))
        chat_input_require_call(chat, body, field_required_string(&choice, "name"));
}

/* ---- Messages ---- */

/* Documents of plain text and search results are text, under their titles. */
static void read_part(chat_input *chat, fields *part) {
    bool is_result = field_is(part, "type", "search_result");
    json_object *source = json_get(part->object, "source");
    const char *kind =
        field_is(part, "type", "document") ? json_get_string(source, "type", "") : "";
    if (!is_result && strcmp(kind, "text") != 0 && strcmp(kind, "content") != 0) {
        chat_input_read_part(chat, part);
        return;
    }
    const char *const headings[] = {"title", is_result ? "source" : "context"};
    for (size_t i = 0; i < COUNT_OF(headings); i++) {
        chat_input_end_paragraph(chat);
        if (field_any(part, headings[i])) chat_input_read_text(chat, part, headings[i]);
    }
    chat_input_end_paragraph(chat);
    fields holder = is_result ? *part : field_object(part, "source");
    const char *key = strcmp(kind, "text") ? "content" : "data";
    chat_input_read_content(chat, &holder, key);
    chat_input_end_paragraph(chat);
    field_any(part, key);
    fields_list_unread(part);
}

static void read_result(chat_input *chat, fields *block) {
    chat_input_add_result(chat, block, field_required_string(block, "tool_use_id"), NULL);
    static const char FAILED[] = "The call failed."; /* no template has a member for this */
    if (field_bool(block, "is_error", false))
        chat_input_add_text(chat, block, FAILED, strlen(FAILED));
    chat_input_end_paragraph(chat);
    json_object *content = field_any(block, "content");
    if (!json_length(content)) chat_input_read_content(chat, block, "content");
    for (size_t i = 0; i < json_length(content) && !block->problem->status; i++) {
        fields part = field_element(block, "content", i);
        if (field_is(&part, "type", "tool_reference"))
            chat_input_read_text(chat, &part, "tool_name");
        else
            read_part(chat, &part);
    }
}

static void read_thinking(chat_input *chat, fields *block) {
    const char *signature = json_get_string(block->object, "signature", "");
    size_t length = (size_t)json_object_get_string_len(field_any(block, "signature"));
    size_t prefix = strlen(SIGNATURE_PREFIX);
    if (field_asks(block, "thinking"))
        chat_input_read_reasoning(chat, block, "thinking");
    else if (!strncmp(signature, SIGNATURE_PREFIX, prefix))
        chat_input_add_reasoning(chat, block, signature + prefix, length - prefix);
}

static void read_assistant_block(chat_input *chat, fields *block) {
    if (field_is(block, "type", "thinking")) {
        read_thinking(chat, block);
    } else if (field_is(block, "type", "tool_use")) {
        chat_function called = {.name = field_required_string(block, "name")};
        chat_input_read_call(chat, block, "input", field_required_string(block, "id"), &called);
    } else if (field_is(block, "type", "compaction")) { /* a summary of what came before */
        chat_input_read_content(chat, block, "content");
        chat_input_end_paragraph(chat);
    } else if (!field_is(block, "type", "redacted_thinking")) { /* whose data is then unread */
        chat_input_read_part(chat, block);
    }
}

/* A record of what Anthropic's service did itself, such as "server_tool_use". */
static bool is_providers_own(const char *type) {
    return strstr(type, "_tool_use") || strstr(type, "_tool_result") ||
           !strcmp(type, "mcp_tool_listing") || !strcmp(type, "fallback");
}

static void read_block(chat_input *chat, const char *role, fields *block) {
    const char *type = json_get_string(block->object, "type", "");
    if (is_providers_own(type)) {
        field_ignore(block, type);
        return;
    }
    bool is_addition = field_is(block, "type", "tool_addition");
    if (is_addition || field_is(block, "type", "tool_removal")) {
        read_tool_change(chat, block, is_addition);
    } else if (field_is(block, "type", "tool_result")) {
        read_result(chat, block);
    } else {
        chat_input_join_turn(chat, block, role);
        (strcmp(role, "assistant") ? read_part : read_assistant_block)(chat, block);
    }
    fields_list_unread(block);
}

/* As in Anthropic's own service, neighbours with one role make one turn. */
static void read_message(chat_input *chat, fields *message, bool user_follows) {
    field_require(message, "role");
    const char *role = field_choice(message, "role", "system, developer, user, assistant");
    if (!role || (field_is(message, "clear_at", "next_user_message") && user_follows)) return;
    fields output = field_object(message, "output_config");
    chat_input_read_effort(chat, &output, "effort");
    if (!output.object && strcmp(role, "assistant") != 0) field_require(message, "content");
    size_t count = json_length(field_any(message, "content"));
    if (!count && !(output.object && field_is_empty(message, "content"))) {
        chat_input_join_turn(chat, message, role);
        chat_input_read_content(chat, message, "content");
    }
    for (size_t i = 0; i < count && !message->problem->status; i++) {
        fields block = field_element(message, "content", i);
        read_block(chat, role, &block);
    }
    chat_input_end_paragraph(chat);
    fields_list_unread(message);
}

static void read_messages(chat_input *chat, fields *body) {
    size_t count = field_length(body, "messages"), last_user = 0;
    for (size_t i = 0; i < count; i++) {
        json_object *message = json_object_array_get_idx(field_any(body, "messages"), i);
        if (!strcmp(json_get_string(message, "role", ""), "user")) last_user = i;
    }
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        fields message = field_element(body, "messages", i);
        read_message(chat, &message, i < last_user);
    }
    if (!count || !chat_input_count(chat))
        field_fail(body, "messages", "must hold at least one message");
    chat_input_continue_assistant(chat);
}

/* An empty one is none, and leaves the model's own in place. */
static void read_system(chat_input *chat, fields *body) {
    /* Claude Code's first block is no instruction, and as it varies it would end prefix reuse. */
    static const char BILLING[] = "x-anthropic-billing-header:";
    size_t count = json_length(field_any(body, "system"));
    if (!count && !field_is_empty(body, "system"))
        chat_input_read_turn(chat, "system", body, "system");
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        fields block = field_element(body, "system", i);
        const char *text = json_get_string(block.object, "text", "");
        if (!strncmp(text, BILLING, strlen(BILLING)) && !strchr(text, '\n')) {
            field_ignore(&block, "x-anthropic-billing-header");
            continue;
        }
        chat_input_join_turn(chat, &block, "system");
        chat_input_read_part(chat, &block);
        chat_input_end_paragraph(chat);
    }
    chat_input_end_paragraph(chat);
}

/* ---- Settings ---- */

static void read_thinking_settings(chat_input *chat, fields *body) {
    fields thinking = field_object(body, "thinking");
    if (!thinking.object) return;
    field_require(&thinking, "type");
    field_choice(&thinking, "type", "disabled, enabled, adaptive, between_tools");
    chat_input_set_thinking(chat, body, "thinking", !field_is(&thinking, "type", "disabled"));
    chat_input_read_budget(chat, &thinking, "budget_tokens");
    chat->hides_reasoning = field_is(&thinking, "display", "omitted");
    fields_list_unread(&thinking);
}

static void read_format(task *t, fields *f, const char *key) {
    fields format = field_object(f, key);
    if (!format.object) return;
    field_choice(&format, "type", "json_schema");
    field_require(&format, "schema");
    task_read_schema(t, &format, "schema");
    fields_list_unread(&format);
}

static int count_results(const chat_input *chat) {
    int count = 0;
    for (size_t i = 0; i < chat_input_count(chat); i++)
        count += !strcmp(chat_input_turns(chat)[i].role, "tool");
    return count;
}

/* Old reasoning is cleared. The other edits do nothing short of their trigger, whose defaults are
 * Anthropic's, and are refused past it. */
static void read_context_edit(task *t, fields *edit) {
    const char *type = field_required_string(edit, "type");
    if (strstr(type, "clear_thinking_") == type) {
        if (field_is(edit, "keep", "all")) return;
        fields keep = field_object(edit, "keep");
        if (!field_is(&keep, "type", "all"))
            chat_input_clear_reasoning(&t->chat, field_count(&keep, "value", 1, INT32_MAX, 1));
        return;
    }
    bool compacts = strstr(type, "compact_") == type;
    if (!compacts && strstr(type, "clear_tool_uses_") != type)
        field_fail(edit, "type", "lathe does not support edits of type \"%.64s\"", type);
    fields trigger = field_object(edit, "trigger");
    int value = field_count(&trigger, "value", 0, INT32_MAX, compacts ? 150000 : 100000);
    if (!field_is(&trigger, "type", "tool_uses"))
        task_note_shortening(t, edit, "trigger", value);
    else if (count_results(&t->chat) > value)
        field_fail(edit, "trigger",
                   "lathe does not clear tools' results; clear them before sending");
}

task anthropic_read_conversation(fields *body) {
    task t = task_begin(body, "messages");
    field_refuse(body, "mcp_servers", "MCP servers of its own");
    field_refuse(body, "container", "containers");
    field_refuse(body, "thread", "stored conversations");
    field_refuse(body, "compaction", "compacting a conversation");
    read_thinking_settings(&t.chat, body);
    fields output = field_object(body, "output_config");
    chat_input_read_effort(&t.chat, &output, "effort");
    read_format(&t, &output, "format");
    read_format(&t, body, "output_format");
    task_read_regex(&t, body, "regex");
    fields_list_unread(&output);

    for (size_t i = 0; i < field_length(body, "tools") && !body->problem->status; i++) {
        fields tool = field_element(body, "tools", i);
        read_tool(&t.chat, &tool);
    }
    read_system(&t.chat, body);
    read_messages(&t.chat, body);
    read_tool_choice(&t.chat, body);
    chat_input_check_dropped(&t.chat, body);
    fields context = field_object(body, "context_management");
    size_t edits = field_length(&context, "edits");
    if (edits > LIMIT_CONTEXT_EDITS)
        field_fail(&context, "edits", "are limited to %d", LIMIT_CONTEXT_EDITS);
    for (size_t i = 0; i < edits && !body->problem->status; i++) {
        fields edit = field_element(&context, "edits", i);
        read_context_edit(&t, &edit);
    }
    return t;
}
