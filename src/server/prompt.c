#include "server/prompt.h"

#include <string.h>

#include "base/error.h"
#include "server/json_writer.h"

static bool append_ids(prompt *out, const lathe_model *model, json_object *ids, const char *field,
                       problem *p) {
    int32_t vocabulary = lathe_model_describe(model)->vocabulary;
    for (size_t i = 0; i < json_length(ids); i++) {
        json_object *id = json_object_array_get_idx(ids, i);
        lathe_token token = json_object_is_type(id, json_type_int) ? json_object_get_int(id) : -1;
        if (token < 0 || token >= vocabulary)
            return problem_set(p, STATUS_BAD_REQUEST, field,
                               "item %zu is not a token id from 0 to %d", i, vocabulary - 1);
        buffer_append(&out->tokens, &token, sizeof token);
    }
    return !out->tokens.failed || problem_out_of_memory(p);
}

/* Frees `tokens`. */
static bool append_tokens(prompt *out, lathe_token *tokens, size_t first, size_t count,
                          problem *p) {
    if (count > first)
        buffer_append(&out->tokens, tokens + first, (count - first) * sizeof *tokens);
    lathe_free(tokens);
    return !out->tokens.failed || problem_out_of_memory(p);
}

/* Whether the model wants `token` around every text, as its BOS or EOS. */
static bool is_frame(const lathe_tokenizer *tokenizer, lathe_token token) {
    lathe_token *frame;
    size_t count;
    if (lathe_tokenize(tokenizer, "", 0, LATHE_TOKENIZE_FRAME, &frame, &count, NULL) != LATHE_OK)
        return false;
    bool found = count && (frame[0] == token || frame[count - 1] == token);
    lathe_free(frame);
    return found;
}

void prompt_truncate(prompt *cut, const lathe_model *model, size_t length) {
    lathe_token *tokens = prompt_tokens(cut), last = tokens[prompt_length(cut) - 1];
    if (is_frame(lathe_model_tokenizer(model), last)) tokens[length - 1] = last;
    buffer_truncate(&cut->tokens, length * sizeof *tokens);
}

bool prompt_from_input(prompt *out, const task *t, const lathe_model *model, json_object *input,
                       problem *p) {
    if (json_object_is_type(input, json_type_array)) {
        if (t->suffix) return problem_set(p, STATUS_BAD_REQUEST, "suffix", "needs a text prompt");
        return append_ids(out, model, input, t->input_field, p);
    }
    out->text = input;
    const lathe_tokenizer *tokenizer = lathe_model_tokenizer(model);
    const char *text = json_object_get_string(input);
    size_t length = (size_t)json_object_get_string_len(input), count;
    if (t->suffix && strlen(text) != length)
        return problem_set(p, STATUS_BAD_REQUEST, t->input_field,
                           "must not hold a zero character when there is a suffix");
    unsigned flags = LATHE_TOKENIZE_CONTROL | (t->unframed ? 0 : LATHE_TOKENIZE_FRAME);
    lathe_token *tokens;
    lathe_error error;
    lathe_status status =
        t->suffix ? lathe_infill_prompt(tokenizer, text, t->suffix, &tokens, &count, &error)
                  : lathe_tokenize(tokenizer, text, length, flags, &tokens, &count, &error);
    if (status != LATHE_OK)
        return problem_from_error(p, t->suffix ? "suffix" : t->input_field, &error);
    return append_tokens(out, tokens, 0, count, p);
}

/* ---- Conversations ---- */

static void write_messages(buffer *out, const task *t, const char *default_system) {
    const task_message *messages = task_messages(t);
    bool has_system = !strcmp(messages[0].role, "system") || !strcmp(messages[0].role, "developer");
    json_write(out, "'messages':[");
    if (default_system && !has_system && !t->history)
        json_write(out, "{'role':'system','content':%s}", default_system);
    for (size_t i = 0; i < task_message_count(t) - t->continues_last; i++) {
        json_write_comma(out);
        json_write(out, "{'role':%s,'content':", messages[i].role);
        json_write_value(out, messages[i].content);
        json_write(out, "}");
    }
    json_write(out, "]");
}

static void write_settings(buffer *out, const task *t) {
    if (t->thinking != THINKING_DEFAULT)
        json_write(out, t->thinking == THINKING_ON ? "'enable_thinking':true,"
                                                   : "'enable_thinking':false,");
    if (t->opens_no_reply) json_write(out, "'add_generation_prompt':false,");
    if (t->reasoning_effort) json_write(out, "'reasoning_effort':%s,", t->reasoning_effort);
    if (!t->template_variables) return;
    json_object_iter member;
    json_object_object_foreachC(t->template_variables, member) {
        json_write(out, "%s:", member.key);
        json_write_value(out, member.val);
        json_write(out, ",");
    }
}

static bool append_turns(prompt *out, const task *t, const lathe_tokenizer *tokenizer,
                         const char *default_system, problem *p) {
    buffer variables = {0};
    json_write(&variables, "{");
    write_settings(&variables, t);
    write_messages(&variables, t, default_system);
    json_write(&variables, "}");
    lathe_token *tokens;
    size_t count;
    lathe_error error;
    lathe_status status =
        variables.failed ? FAIL_MEMORY(&error)
                         : lathe_chat_prompt(tokenizer, variables.data, &tokens, &count, &error);
    buffer_free(&variables);
    if (status != LATHE_OK) return problem_from_error(p, t->input_field, &error);
    bool repeats_bos = prompt_length(out) && count && is_frame(tokenizer, tokens[0]);
    return append_tokens(out, tokens, repeats_bos, count, p);
}

/* `content` is the start of the reply, which the model goes on from. */
static bool append_opening(prompt *out, const task *t, const lathe_tokenizer *tokenizer,
                           json_object *content, problem *p) {
    bool in_parts = json_object_is_type(content, json_type_array);
    for (size_t i = 0; i < (in_parts ? json_length(content) : content != NULL); i++) {
        json_object *text =
            in_parts ? json_get(json_object_array_get_idx(content, i), "text") : content;
        lathe_token *tokens;
        size_t length = (size_t)json_object_get_string_len(text), count;
        lathe_error error;
        if (lathe_tokenize(tokenizer, json_object_get_string(text), length, 0, &tokens, &count,
                           &error) != LATHE_OK)
            return problem_from_error(p, t->input_field, &error);
        if (!append_tokens(out, tokens, 0, count, p)) return false;
    }
    return true;
}

bool prompt_from_messages(prompt *out, const task *t, const lathe_model *model,
                          const char *default_system, problem *p) {
    const lathe_tokenizer *tokenizer = lathe_model_tokenizer(model);
    json_object *last = task_messages(t)[task_message_count(t) - 1].content;
    return append_ids(out, model, t->history, "context", p) &&
           append_turns(out, t, tokenizer, default_system, p) &&
           (!t->continues_last || append_opening(out, t, tokenizer, last, p));
}
