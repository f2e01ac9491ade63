#include "server/task.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"

task task_begin(fields *body, const char *input_field) {
    return (task){
        .model = field_string(body, "model", NULL),
        .keep_alive_seconds = NAN,
        .input_field = input_field,
        .max_tokens = NAN,
        .choices = 1,
    };
}

void task_free(task *t) {
    chat_input_free(&t->chat);
    buffer_free(&t->regex);
    buffer_free(&t->prompts);
    buffer_free(&t->biases);
    buffer_free(&t->text_biases);
    buffer_free(&t->stop_tokens);
    buffer_free(&t->allowed_tokens);
    buffer_free(&t->bad_words);
    buffer_free(&t->dry_breakers);
}

/* The library's message starts with a member of lathe_request, perhaps with an index. */
static bool blame_member(const lathe_error *error, problem *p) {
    static const char *const NAMES[][2] = {{"stop_tokens", "stop_token_ids"},
                                           {"allowed_tokens", "allowed_token_ids"},
                                           {"bad_words", "bad_words"},
                                           {"dry_breakers", "dry_sequence_breakers"},
                                           {"min_tokens", "min_tokens"}};
    const char *reason = strchr(error->message, ' ');
    for (size_t i = 0; reason && i < COUNT_OF(NAMES); i++) {
        if (strncmp(error->message, NAMES[i][0], strlen(NAMES[i][0])) != 0) continue;
        const char *index = error->message + strlen(NAMES[i][0]);
        char field[FIELD_NAME_SIZE];
        snprintf(field, sizeof field, "%s%.*s", NAMES[i][1], (int)(reason - index), index);
        problem_set(p, STATUS_BAD_REQUEST, field, "%s", reason + 1);
        return true;
    }
    return false;
}

bool task_fail(const task *t, const char *field, const lathe_error *error, problem *p) {
    if (blame_member(error, p)) return false;
    const char *const NAMES[][2] = {{"schema: ", t->format_field},
                                    {"regex: ", t->format_field},
                                    {"grammar: ", t->format_field},
                                    {"tools: ", "tools"},
                                    {"tool_choice: ", "tool_choice"}};
    lathe_error cause = *error;
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        size_t length = strlen(NAMES[i][0]);
        if (strncmp(error->message, NAMES[i][0], length) != 0) continue;
        field = NAMES[i][1];
        snprintf(cause.message, sizeof cause.message, "%s", error->message + length);
    }
    return problem_from_error(p, field, &cause);
}

void task_read_prompts(task *t, fields *body) {
    field_require(body, t->input_field);
    json_object *input = field_any(body, t->input_field);
    size_t length = json_length(input);
    bool is_batch = length && !json_is_number(json_object_array_get_idx(input, 0));
    for (size_t i = 0; t->mixes_tokens && is_batch && i < length; i++)
        is_batch = !json_is_number(json_object_array_get_idx(input, i));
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

void task_note_shortening(task *t, fields *f, const char *key, int tokens) {
    field_ignore(f, key); /* which is true of any prompt that is answered */
    if (*t->shortening_field && t->shortens_above <= tokens) return;
    t->shortens_above = tokens;
    snprintf(t->shortening_field, sizeof t->shortening_field, "%.90s%.30s", f->path, key);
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

static double read_setting(fields *f, const char *name, sampling_key key) {
    const sampling_setting *each = &SAMPLING_SETTINGS[key];
    return (each->is_integer ? field_integer : field_number)(f, name, each->minimum, each->maximum);
}

void task_read_sampling(task *t, fields *f, sampling_defaults defaults) {
    sampling_layer *s = &t->sampling;
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++)
        sampling_layer_set(s, key, read_setting(f, SAMPLING_SETTINGS[key].json_name, key));
    t->defaults = sampling_layer_of_defaults(defaults);
    t->api = defaults;
    bool is_like_llama_cpp = defaults == DEFAULTS_OLLAMA || defaults == DEFAULTS_LLAMA_SERVER;
    t->temperature_last = is_like_llama_cpp;
    /* Only Ollama and llama-server have a window, and all their penalties see it. */
    s->windowed_penalties = is_like_llama_cpp || s->states[SAMPLING_REPEAT_WINDOW];
    if (s->states[SAMPLING_REPEAT_PENALTY]) {
        t->defaults.states[SAMPLING_REPEAT_WINDOW] = false;
        sampling_layer_assume_window(&t->defaults);
    } else { /* vLLM's spelling, which covers the whole sequence */
        double penalty = read_setting(f, "repetition_penalty", SAMPLING_REPEAT_PENALTY);
        sampling_layer_set(s, SAMPLING_REPEAT_PENALTY, penalty);
        if (!isnan(penalty) && !s->states[SAMPLING_REPEAT_WINDOW])
            sampling_layer_set(s, SAMPLING_REPEAT_WINDOW, -1);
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

void task_read_logprobs(task *t, fields *f) {
    t->logprobs = field_bool(f, "logprobs", false);
    t->top_logprobs = field_count(f, "top_logprobs", 0, LIMIT_TOP_LOGPROBS, 0);
    if (t->top_logprobs && !t->logprobs) field_fail(f, "top_logprobs", "needs \"logprobs\": true");
}

/* ---- What the answer must match ---- */

static bool claim_format(task *t, fields *f, const char *key) {
    if (*t->format_field) return field_fail(f, key, "cannot be used with %s", t->format_field);
    snprintf(t->format_field, sizeof t->format_field, "%.90s%.30s", f->path, key);
    return true;
}

void task_set_schema(task *t, fields *f, const char *key, const char *schema) {
    if (claim_format(t, f, key)) t->schema = schema;
}

void task_read_schema(task *t, fields *f, const char *key) {
    json_object *schema = field_of_type(f, key, json_type_object);
    if (!schema) return;
    const char *text = json_object_to_json_string_ext(schema, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!text) problem_out_of_memory(f->problem);
    task_set_schema(t, f, key, text);
}

static bool admit_pattern(fields *f, const char *key, size_t bytes) {
    return bytes <= LIMIT_PATTERN_BYTES ||
           field_fail(f, key, "is limited to %d bytes", LIMIT_PATTERN_BYTES);
}

void task_read_regex(task *t, fields *f, const char *key) {
    const char *regex = field_string(f, key, "");
    if (*regex && admit_pattern(f, key, strlen(regex)) && claim_format(t, f, key))
        buffer_append_string(&t->regex, regex);
    if (t->regex.failed) problem_out_of_memory(f->problem);
}

void task_read_grammar(task *t, fields *f, const char *key) {
    const char *grammar = field_string(f, key, "");
    if (*grammar && admit_pattern(f, key, strlen(grammar)) && claim_format(t, f, key))
        t->grammar = grammar;
}

void task_read_alternatives(task *t, fields *f, const char *key) {
    size_t count = field_length(f, key);
    if (!count || !claim_format(t, f, key)) return;
    for (size_t i = 0, bytes = 0; i < count; i++) {
        json_object *word = json_object_array_get_idx(field_any(f, key), i);
        if (!json_object_is_type(word, json_type_string)) field_fail(f, key, "must hold strings");
        bytes += (size_t)json_object_get_string_len(word);
        if (!admit_pattern(f, key, bytes)) return;
        buffer_append_string(&t->regex, i ? "|" : "(?:");
        for (int at = 0; at < json_object_get_string_len(word); at++) {
            unsigned char byte = (unsigned char)json_object_get_string(word)[at];
            buffer_printf(&t->regex, byte < 0x80 ? "\\x%02x" : "%c", byte);
        }
    }
    buffer_append_string(&t->regex, ")");
    if (t->regex.failed) problem_out_of_memory(f->problem);
}
