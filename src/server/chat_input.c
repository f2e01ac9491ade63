#include "server/chat_input.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "server/json_writer.h"
#include "server/request_limits.h"

void chat_input_free(chat_input *chat) {
    for (size_t i = 0; i < chat_input_count(chat); i++) {
        buffer_free(&chat_input_turns(chat)[i].parts);
        buffer_free(&chat_input_turns(chat)[i].reasoning);
        buffer_free(&chat_input_turns(chat)[i].calls);
    }
    for (size_t i = 0; i < chat_input_function_count(chat); i++)
        free(chat_input_functions(chat)[i].full_name);
    buffer_free(&chat->turns);
    buffer_free(&chat->functions);
}

static void append(buffer *to, fields *f, const void *bytes, size_t length) {
    buffer_append(to, bytes, length);
    if (to->failed) problem_out_of_memory(f->problem);
}

/* Two underscores, since a dot is not a letter of a function's name to every model. */
static char *full_name_of(const chat_function *function) {
    buffer name = {0};
    if (function->group) buffer_printf(&name, "%s__", function->group);
    buffer_append_string(&name, function->name);
    if (name.failed) buffer_free(&name);
    return name.data;
}

/* ---- Turns ---- */

void chat_input_add_turn(chat_input *chat, fields *f, const char *role) {
    append(&chat->turns, f, &(chat_turn){.role = role}, sizeof(chat_turn));
}

void chat_input_join_turn(chat_input *chat, fields *f, const char *role) {
    const chat_turn *last = chat_input_last(chat);
    if (!last || strcmp(last->role, role) != 0) chat_input_add_turn(chat, f, role);
}

void chat_input_end_paragraph(chat_input *chat) {
    chat_turn *last = chat_input_last(chat);
    if (last && last->parts.length) last->paragraph_ended = true;
}

void chat_input_add_result(chat_input *chat, fields *f, const char *call_id, const char *name) {
    chat_turn result = {.role = "tool", .call_id = call_id, .name = name};
    append(&chat->turns, f, &result, sizeof result);
}

void chat_input_add_text(chat_input *chat, fields *f, const char *text, size_t length) {
    chat_turn *last = chat_input_last(chat);
    if (!last || !length) return;
    append(&last->parts, f, &(chat_text){text, length, last->paragraph_ended}, sizeof(chat_text));
    last->paragraph_ended = false;
}

void chat_input_add_reasoning(chat_input *chat, fields *f, const char *text, size_t length) {
    chat_turn *last = chat_input_last(chat);
    if (!last || !length) return;
    if (last->reasoning.length) append(&last->reasoning, f, "\n\n", 2);
    append(&last->reasoning, f, text, length);
}

static chat_text string_at(fields *f, const char *key) {
    json_object *string = field_of_type(f, key, json_type_string);
    return (chat_text){.bytes = json_object_get_string(string),
                       .length = (size_t)json_object_get_string_len(string)};
}

static bool spells_object(chat_input *chat, fields *f, const char *key) {
    chat_text text = string_at(f, key);
    json_object *value = NULL;
    if (fields_admit_json(f, key, &chat->argument_values, text.bytes, text.length) &&
        json_parse_text(text.bytes, text.length, &value, NULL) == LATHE_ERROR_MEMORY)
        problem_out_of_memory(f->problem);
    bool is_object = json_object_is_type(value, json_type_object);
    json_object_put(value);
    return is_object;
}

static void write_arguments(buffer *out, chat_input *chat, fields *f, const char *key) {
    json_object *arguments = field_any(f, key);
    bool is_string = json_object_is_type(arguments, json_type_string);
    if (field_is_empty(f, key)) {
        json_write(out, "{}");
    } else if (is_string && !spells_object(chat, f, key)) {
        /* A call that was cut short stays in an agent's history. A 400 would end its session. */
        field_ignore(f, key);
        json_write(out, "{}");
    } else if (is_string || json_object_is_type(arguments, json_type_object)) {
        json_write_value(out, arguments);
    } else {
        field_fail(f, key, "must be an object, or its JSON text");
    }
}

void chat_input_read_call(chat_input *chat, fields *f, const char *key, const char *id,
                          const chat_function *called) {
    chat_turn *last = chat_input_last(chat);
    if (!last) return;
    buffer *out = &last->calls;
    char *name = full_name_of(called);
    json_write_comma(out);
    json_write(out, "{");
    if (id) json_write(out, "'id':%s,", id);
    json_write(out, "'type':'function','function':{'name':%s,'arguments':", name);
    if (called->takes_text) {
        chat_text text = string_at(f, key);
        json_write(out, "{'input':%.*s}", (int)text.length, text.bytes);
    } else {
        write_arguments(out, chat, f, key);
    }
    json_write(out, "}}");
    if (out->failed || !name) problem_out_of_memory(f->problem);
    free(name);
}

void chat_input_read_text(chat_input *chat, fields *f, const char *key) {
    field_require(f, key);
    chat_text text = string_at(f, key);
    chat_input_add_text(chat, f, text.bytes, text.length);
}

void chat_input_read_reasoning(chat_input *chat, fields *f, const char *key) {
    chat_text text = string_at(f, key);
    chat_input_add_reasoning(chat, f, text.bytes, text.length);
}

void chat_input_leave_out(chat_input *chat, fields *f, const char *key, bool is_picture) {
    const char *note = is_picture ? "[A picture was left out here, as you can read only text.]"
                                  : "[A file was left out here, as you can read only text.]";
    field_ignore(f, key);
    chat_input_end_paragraph(chat);
    chat_input_add_text(chat, f, note, strlen(note));
    chat_input_end_paragraph(chat);
}

void chat_input_read_part(chat_input *chat, fields *part) {
    const char *type = field_required_string(part, "type");
    const chat_turn *turn = chat_input_last(chat);
    bool is_text =
        !strcmp(type, "text") || !strcmp(type, "input_text") || !strcmp(type, "output_text");
    /* An agent keeps a result in its history, so a 400 would end its run. */
    if (!is_text && turn && !strcmp(turn->role, "tool")) {
        chat_input_leave_out(chat, part, type, strstr(type, "image") != NULL);
        return;
    }
    if (is_text)
        chat_input_read_text(chat, part, "text");
    else if (!strcmp(type, "refusal"))
        chat_input_read_text(chat, part, "refusal");
    else if (strstr(type, "image"))
        field_fail(part, "type", "lathe does not support images; send only text");
    else
        field_fail(part, "type", "lathe does not support content of type \"%.64s\"; send only text",
                   type);
    fields_list_unread(part);
}

void chat_input_read_content(chat_input *chat, fields *f, const char *key) {
    json_object *content = field_any(f, key);
    if (json_object_is_type(content, json_type_string))
        chat_input_read_text(chat, f, key);
    else if (content && !json_object_is_type(content, json_type_array))
        field_fail(f, key, "must be a string or an array of text parts");
    for (size_t i = 0; i < json_length(content) && !f->problem->status; i++) {
        fields part = field_element(f, key, i);
        chat_input_read_part(chat, &part);
    }
}

void chat_input_read_turn(chat_input *chat, const char *role, fields *f, const char *key) {
    chat_input_add_turn(chat, f, role);
    chat_input_read_content(chat, f, key);
}

void chat_input_continue_assistant(chat_input *chat) {
    const chat_turn *last = chat_input_last(chat);
    chat->continues_last =
        chat_input_count(chat) > 1 && !strcmp(last->role, "assistant") && !last->calls.length;
}

void chat_input_read_verbosity(chat_input *chat, fields *f, const char *key) {
    const char *word = field_choice(f, key, "low, medium, high");
    if (!word || !strcmp(word, "medium") || !chat_input_count(chat)) return;
    const char *text =
        !strcmp(word, "low") ? "Keep your answers brief." : "Give thorough, detailed answers.";
    buffer *parts = &chat_input_turns(chat)->parts;
    append(parts, f, &(chat_text){text, strlen(text), parts->length > 0}, sizeof(chat_text));
}

/* ---- Functions ---- */

chat_function chat_input_read_function(fields *f, const char *schema_key) {
    chat_function function = {.name = field_required_string(f, "name")};
    if (!*function.name) field_fail(f, "name", "must not be empty");
    function.description = field_string(f, "description", NULL);
    function.parameters = field_of_type(f, schema_key, json_type_object);
    function.is_strict = field_bool(f, "strict", false);
    return function;
}

chat_function *chat_input_find_function(const chat_input *chat, const char *full_name) {
    for (size_t i = 0; i < chat_input_function_count(chat); i++)
        if (!strcmp(chat_input_functions(chat)[i].full_name, full_name))
            return &chat_input_functions(chat)[i];
    return NULL;
}

void chat_input_add_function(chat_input *chat, fields *f, chat_function function) {
    function.full_name = full_name_of(&function);
    if (!function.full_name)
        problem_out_of_memory(f->problem);
    else if (chat_input_function_count(chat) >= LIMIT_FUNCTIONS)
        problem_set(f->problem, STATUS_BAD_REQUEST, "tools", "are limited to %d", LIMIT_FUNCTIONS);
    else if (chat_input_find_function(chat, function.full_name))
        field_fail(f, "name", "\"%.100s\" is declared twice", function.full_name);
    if (!f->problem->status) append(&chat->functions, f, &function, sizeof function);
    if (f->problem->status) free(function.full_name);
}

void chat_input_remove_function(chat_input *chat, chat_function *function) {
    const chat_function *end = chat_input_functions(chat) + chat_input_function_count(chat);
    free(function->full_name);
    memmove(function, function + 1, (size_t)(end - function - 1) * sizeof *function);
    buffer_truncate(&chat->functions, chat->functions.length - sizeof *function);
}

void chat_input_drop_tool(chat_input *chat, fields *tool) {
    static const char *const UNASKED[] = {"web_search", "tool_search", "image_generation",
                                          "advisor"};
    const char *type = field_required_string(tool, "type");
    size_t i = 0;
    while (i < COUNT_OF(UNASKED) && strncmp(type, UNASKED[i], strlen(UNASKED[i])) != 0) i++;
    if (i == COUNT_OF(UNASKED))
        field_fail(tool, "type", "lathe does not support tools of type \"%.64s\"; leave it out",
                   type);
    field_ignore(tool, type);
    snprintf(chat->dropped_tool, sizeof chat->dropped_tool, "%.90stype", tool->path);
}

void chat_input_check_dropped(const chat_input *chat, fields *body) {
    if (*chat->dropped_tool && !chat_input_function_count(chat) &&
        chat->tool_choice != LATHE_TOOLS_NONE)
        problem_set(body->problem, STATUS_BAD_REQUEST, chat->dropped_tool,
                    "lathe runs no tools itself, and this request offers no other; leave it out");
}

void chat_input_require_call(chat_input *chat, fields *body, const char *name) {
    const chat_function *named = name ? chat_input_find_function(chat, name) : NULL;
    if (name && !named)
        field_fail(body, "tool_choice", "\"%.100s\" is not a function in \"tools\"", name);
    if (!chat_input_function_count(chat))
        field_fail(body, "tool_choice", "requires a call, but \"tools\" holds no function");
    chat->tool_choice = LATHE_TOOLS_REQUIRED;
    chat->tool_name = named ? named->full_name : NULL;
}

/* ---- Reasoning ---- */

static void note_reasoning_field(chat_input *chat, const fields *f, const char *key) {
    if (!*chat->reasoning_field)
        snprintf(chat->reasoning_field, FIELD_NAME_SIZE, "%.90s%.30s", f->path, key);
}

void chat_input_set_thinking(chat_input *chat, fields *f, const char *key, bool is_on) {
    if (chat->thinking == THINKING_OFF) return; /* an effort does not turn it back on */
    chat->thinking = is_on ? THINKING_ON : THINKING_OFF;
    if (is_on) note_reasoning_field(chat, f, key);
}

void chat_input_clear_reasoning(chat_input *chat, int kept) {
    bool has_reasoned = false;
    for (size_t i = chat_input_count(chat); i-- > 0;) {
        chat_turn *turn = &chat_input_turns(chat)[i];
        if (kept == 0) buffer_free(&turn->reasoning);
        has_reasoned |= turn->reasoning.length > 0;
        if (has_reasoned && !strcmp(turn->role, "user")) kept--, has_reasoned = false;
    }
}

void chat_input_read_effort(chat_input *chat, fields *f, const char *key) {
    const char *word = field_choice(f, key, "none, minimal, low, medium, high, xhigh, max");
    if (!word) return;
    bool is_on = strcmp(word, "none") != 0;
    chat_input_set_thinking(chat, f, key, is_on);
    if (is_on) chat->reasoning_effort = word;
}

void chat_input_read_budget(chat_input *chat, fields *f, const char *key) {
    int tokens = field_count(f, key, -1, INT32_MAX, -1);
    if (tokens < 0) return;
    chat->reasoning_budget = tokens;
    if (tokens)
        note_reasoning_field(chat, f, key);
    else
        chat_input_set_thinking(chat, f, key, false);
}
