#include "server/task.h"

#include <math.h>
#include <string.h>

task task_begin(fields *body, const char *input_field) {
    return (task){
        .model = field_string(body, "model", NULL),
        .keep_alive_seconds = NAN,
        .input_field = input_field,
        .max_tokens = NAN,
        .choices = 1,
        .sampling = {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN},
    };
}

void task_free(task *t) {
    buffer_free(&t->messages);
    buffer_free(&t->prompts);
    buffer_free(&t->biases);
}

static void check_parts(fields *f, const char *key) {
    for (size_t i = 0; i < json_length(field_any(f, key)) && !f->problem->status; i++) {
        fields part = field_element(f, key, i);
        field_require(&part, "type");
        field_choice(&part, "type", "text");
        field_require(&part, "text");
        field_of_type(&part, "text", json_type_string);
        fields_list_unread(&part);
    }
}

void task_read_message(task *t, const char *role, fields *f, const char *key) {
    task_message message = {role, field_any(f, key)};
    if (json_object_is_type(message.content, json_type_array))
        check_parts(f, key);
    else if (message.content && !json_object_is_type(message.content, json_type_string))
        field_fail(f, key, "must be a string or an array of text parts");
    buffer_append(&t->messages, &message, sizeof message);
    if (t->messages.failed) problem_out_of_memory(f->problem);
}

void task_read_messages(task *t, fields *body) {
    size_t count = json_length(field_of_type(body, "messages", json_type_array));
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        fields message = field_element(body, "messages", i);
        field_require(&message, "role");
        const char *role =
            field_choice(&message, "role", "system, developer, user, assistant, tool");
        field_refuse(&message, "tool_calls", "function calls");
        field_refuse(&message, "function_call", "function calls");
        field_refuse(&message, "images", "images");
        field_refuse(&message, "audio", "audio");
        if (!role) return;
        task_read_message(t, role, &message, "content");
        fields_list_unread(&message);
    }
}

void task_continue_assistant(task *t) {
    size_t count = task_message_count(t);
    t->continues_last = count > 1 && !strcmp(task_messages(t)[count - 1].role, "assistant");
}

void task_read_template_settings(task *t, fields *body) {
    t->template_variables = field_of_type(body, "chat_template_kwargs", json_type_object);
    t->reasoning_effort = field_string(body, "reasoning_effort", NULL);
    if (t->reasoning_effort && !strcmp(t->reasoning_effort, "none")) t->thinking = THINKING_OFF;
    t->opens_no_reply = !field_bool(body, "add_generation_prompt", true);
    if (!field_bool(body, "continue_final_message", false)) return;
    t->opens_no_reply = false; /* the last message's turn is opened as a reply's would be */
    task_continue_assistant(t);
    if (!t->continues_last)
        field_fail(body, "continue_final_message",
                   "needs a last message from the assistant, after at least one other");
}

void task_read_prompts(task *t, fields *body) {
    field_require(body, t->input_field);
    json_object *input = field_any(body, t->input_field);
    size_t length = json_length(input);
    bool is_batch = length && !json_is_number(json_object_array_get_idx(input, 0));
    size_t count = is_batch ? length : 1;
    if (count * (size_t)t->choices > LIMIT_REPLIES)
        field_fail(body, t->input_field, "asks for %zu replies, and the limit is %d a request",
                   count * (size_t)t->choices, LIMIT_REPLIES);
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        json_object *prompt = is_batch ? json_object_array_get_idx(input, i) : input;
        if (json_object_is_type(prompt, json_type_string) || json_length(prompt))
            buffer_append(&t->prompts, (const void *)&prompt, sizeof(json_object *));
        else
            field_fail(body, t->input_field,
                       "must be a string, token ids, or an array of either, and not empty");
    }
    if (t->prompts.failed) problem_out_of_memory(body->problem);
}

static void read_seed(task *t, fields *f) {
    double rounded = field_integer(f, "seed", -0x1p63, 0x1p64);
    if (isnan(rounded) || rounded == -1) return; /* -1 asks Ollama and llama-server for any */
    /* A double holds too few digits for a large one. */
    json_object *exact =
        fabs(rounded) > 0x1p53 ? field_of_type(f, "seed", json_type_int) : field_any(f, "seed");
    t->has_seed = true;
    t->seed = rounded < 0 ? (uint64_t)json_object_get_int64(exact) : json_object_get_uint64(exact);
}

void task_read_sampling(task *t, fields *f) {
    task_sampling *s = &t->sampling;
    s->temperature = field_number(f, "temperature", 0, 100);
    s->top_k = field_integer(f, "top_k", -1, INT32_MAX);
    if (s->top_k < 0) s->top_k = 0;
    s->top_p = field_number(f, "top_p", 0, 1);
    if (s->top_p == 0) s->temperature = 0, s->top_p = 1; /* only the likeliest token is left */
    s->min_p = field_number(f, "min_p", 0, 1);
    s->presence_penalty = field_number(f, "presence_penalty", -2, 2);
    s->frequency_penalty = field_number(f, "frequency_penalty", -2, 2);
    s->repeat_window = field_integer(f, "repeat_last_n", -1, INT32_MAX);
    s->repeat_penalty = field_number(f, "repeat_penalty", 0.01, 100);
    if (isnan(s->repeat_penalty)) { /* vLLM's spelling, which covers the whole sequence */
        s->repeat_penalty = field_number(f, "repetition_penalty", 0.01, 100);
        if (!isnan(s->repeat_penalty) && isnan(s->repeat_window)) s->repeat_window = -1;
    }
    read_seed(t, f);
}

void task_read_stops(task *t, fields *f, const char *key) {
    json_object *stops = field_any(f, key);
    if (!stops) return;
    bool is_array = json_object_is_type(stops, json_type_array);
    size_t count = is_array ? json_length(stops) : 1;
    for (size_t i = 0; i < count; i++) {
        json_object *stop = is_array ? json_object_array_get_idx(stops, i) : stops;
        size_t length = (size_t)json_object_get_string_len(stop);
        if (count > LIMIT_STOPS || !json_object_is_type(stop, json_type_string) ||
            length > LIMIT_STOP_BYTES || strlen(json_object_get_string(stop)) != length) {
            field_fail(f, key, "must be at most %d strings of at most %d bytes, none of them zero",
                       LIMIT_STOPS, LIMIT_STOP_BYTES);
            return;
        }
        if (length) t->stops[t->stop_count++] = json_object_get_string(stop);
    }
}
