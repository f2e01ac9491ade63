#include "server/chat_variables.h"

#include <string.h>

#include "base/json.h"
#include "server/json_writer.h"

/* Writes a part and the paragraphs after it as one string. Returns the next part. */
static const chat_text *write_paragraphs(buffer *out, const chat_text *at, const chat_text *end) {
    buffer text = {0};
    do {
        if (at->starts_paragraph) buffer_append_string(&text, "\n\n");
        buffer_append(&text, at->bytes, at->length);
    } while (++at < end && at->starts_paragraph);
    json_write(out, "%.*s", (int)text.length, text.data);
    out->failed |= text.failed;
    buffer_free(&text);
    return at;
}

static void write_content(buffer *out, const chat_turn *turn) {
    if (!turn->parts.length) {
        json_write(out, "%s", turn->calls.length ? NULL : "");
        return;
    }
    const chat_text *at = (const chat_text *)turn->parts.data;
    const chat_text *end = at + turn->parts.length / sizeof *at;
    size_t count = 0;
    for (const chat_text *each = at; each < end; each++) count += !each->starts_paragraph;
    if (count == 1) {
        write_paragraphs(out, at, end);
        return;
    }
    json_write(out, "[");
    while (at < end) {
        json_write_comma(out);
        json_write(out, "{'type':'text','text':");
        at = write_paragraphs(out, at, end);
        json_write(out, "}");
    }
    json_write(out, "]");
}

static void write_turn(buffer *out, const chat_turn *turn) {
    json_write_comma(out);
    json_write(out, "{'role':%s,'content':", turn->role);
    write_content(out, turn);
    if (turn->reasoning.length)
        json_write(out, ",'reasoning_content':%.*s", (int)turn->reasoning.length,
                   turn->reasoning.data);
    if (turn->calls.length) buffer_printf(out, ",\"tool_calls\":[%s]", turn->calls.data);
    if (turn->call_id) json_write(out, ",'tool_call_id':%s", turn->call_id);
    if (turn->name) json_write(out, ",'name':%s", turn->name);
    json_write(out, "}");
}

static void write_text_parameter(buffer *out, const char *grammar) {
    buffer about = {0};
    buffer_append_string(&about, "The whole input, as plain text.");
    if (grammar) buffer_printf(&about, " It must follow this grammar:\n%s", grammar);
    json_write(out,
               "{'type':'object','properties':{'input':{'type':'string','description':%s}},"
               "'required':['input'],'additionalProperties':false}",
               about.data);
    out->failed |= about.failed;
    buffer_free(&about);
}

static void write_function(buffer *out, const chat_function *function) {
    json_write_comma(out);
    json_write(out, "{'type':'function','function':{'name':%s", function->full_name);
    if (function->description) json_write(out, ",'description':%s", function->description);
    if (function->takes_text || function->parameters) json_write(out, ",'parameters':");
    if (function->takes_text)
        write_text_parameter(out, function->text_grammar);
    else if (function->parameters)
        json_write_value(out, function->parameters);
    json_write(out, function->is_strict ? ",'strict':true}}" : "}}");
}

static void write_settings(buffer *out, const chat_input *chat, bool can_reason) {
    if (chat->thinking == THINKING_OFF) json_write(out, "'enable_thinking':false,");
    if (chat->thinking == THINKING_ON && can_reason) {
        json_write(out, "'enable_thinking':true,");
        if (chat->reasoning_effort)
            json_write(out, "'reasoning_effort':%s,", chat->reasoning_effort);
    }
    if (chat->opens_no_reply) json_write(out, "'add_generation_prompt':false,");
    if (!chat->template_variables) return;
    json_object_iter member;
    json_object_object_foreachC(chat->template_variables, member) {
        json_write(out, "%s:", member.key);
        json_write_value(out, member.val);
        json_write(out, ",");
    }
}

static void write_examples(buffer *out, const char *text) {
    json_object *examples = NULL;
    out->failed |= json_parse_text(text, strlen(text), &examples, NULL) != LATHE_OK;
    for (size_t i = 0; i < json_length(examples); i++) {
        json_write_comma(out);
        json_write_value(out, json_object_array_get_idx(examples, i));
    }
    json_object_put(examples);
}

void chat_variables_write(buffer *out, const chat_input *chat, const lathe_model_files *files,
                          const char *schema, bool can_reason) {
    json_write(out, "{");
    write_settings(out, chat, can_reason);
    if (schema) buffer_printf(out, "\"response_schema\":%s,", schema);
    if (chat->functions.length) {
        json_write(out, "'tools':[");
        for (size_t i = 0; i < chat_input_function_count(chat); i++)
            write_function(out, &chat_input_functions(chat)[i]);
        json_write(out, "],");
    }
    /* An empty turn has begun nothing, so the model is still free to reason. */
    const chat_turn *last = chat_input_last(chat);
    bool is_begun = chat->continues_last && (last->parts.length || last->reasoning.length);
    if (is_begun) json_write(out, "'continue_final_message':true,");
    json_write(out, "'messages':[");
    const char *first_role = chat_input_turns(chat)->role;
    bool has_system = !strcmp(first_role, "system") || !strcmp(first_role, "developer");
    if (has_system)
        write_turn(out, chat_input_turns(chat));
    else if (files && files->system)
        json_write(out, "{'role':'system','content':%s}", files->system);
    if (files && files->messages) write_examples(out, files->messages);
    for (size_t i = has_system; i < chat_input_count(chat) - (chat->continues_last && !is_begun);
         i++)
        write_turn(out, &chat_input_turns(chat)[i]);
    json_write(out, "]}");
}
