/* llama-server's own routes, as its tools/server/ defines them. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "server/api/dialects.h"
#include "server/api/extensions.h"
#include "server/api/logprobs.h"
#include "server/api/openai_request.h"
#include "server/json_writer.h"

enum { MOST_RESPONSE_FIELDS = 64 };

/* ---- Requests ---- */

static void read_response_fields(fields *body) {
    size_t count = field_length(body, "response_fields");
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        json_object *path = json_object_array_get_idx(field_any(body, "response_fields"), i);
        if (count > MOST_RESPONSE_FIELDS || !json_object_is_type(path, json_type_string))
            field_fail(body, "response_fields", "must be at most %d strings", MOST_RESPONSE_FIELDS);
    }
}

static task read_generation(fields *body, const char *input_field) {
    task t = task_begin(body, input_field);
    task_read_sampling(&t, body, DEFAULTS_LLAMA_SERVER);
    task_read_stops(&t, body, "stop");
    openai_read_max_tokens(&t, body);
    openai_read_choice_count(&t, body);
    t.stream = field_bool(body, "stream", false);
    t.no_prefix_reuse = !field_bool(body, "cache_prompt", true);
    t.returns_tokens = field_bool(body, "return_tokens", false);
    t.top_logprobs = field_count(body, field_any(body, "n_probs") ? "n_probs" : "logprobs", 0,
                                 LIMIT_TOP_LOGPROBS, 0);
    t.logprobs = t.top_logprobs > 0;
    t.lines.least_indent = field_count(body, "n_indent", 0, INT32_MAX, 0);
    t.lines.seconds = fmax(field_number(body, "t_max_predict_ms", -1, INFINITY), 0) / 1000;
    read_response_fields(body);
    if (json_get_object(body->object, "json_schema") && !field_asks(body, "json_schema"))
        task_set_schema(&t, body, "json_schema", ANY_OBJECT_SCHEMA);
    else
        task_read_schema(&t, body, "json_schema");
    task_read_grammar(&t, body, "grammar");
    task_read_regex(&t, body, "regex");
    extensions_read(&t, body);
    return t;
}

/* ---- Replies ---- */

static void write_settings(buffer *out, const generation *g) {
    lathe_request request = generation_settings(g);
    json_write(out, "{'n_predict':%d", request.max_tokens);
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        const sampling_setting *each = &SAMPLING_SETTINGS[key];
        if (each->is_integer)
            json_write(out, ",%s:%d", each->json_name, (int)sampling_value(&request, key));
        else
            json_write(out, ",%s:%g", each->json_name, sampling_value(&request, key));
    }
    json_write(out, "}");
}

static void write_phase(buffer *out, const char *name, long long tokens, double seconds) {
    double rate = seconds > 0 ? (double)tokens / seconds : 0;
    buffer_printf(out,
                  ",\"%s_n\":%lld,\"%s_ms\":%.3f,\"%s_per_token_ms\":%.3f,\"%s_per_second\":%.3f",
                  name, tokens, name, 1000 * seconds, name, rate > 0 ? 1000 / rate : 0, name, rate);
}

static long long token_count(const reply *r) {
    return (long long)(r->tokens.length / sizeof(lathe_token));
}

/* Leaves the object open. */
static void start_object(const generation *g, const reply *r, bool has_tokens) {
    buffer *out = &g->x->out;
    json_write(out, "{'index':%d,'content':", r->index);
    parts_write_news(out, &r->parts, PART_TEXT);
    buffer unshown = {0};
    if (has_tokens && r->tokens.length)
        unshown = (buffer){.data = r->tokens.data + r->shown_token_bytes,
                           .length = r->tokens.length - r->shown_token_bytes};
    json_write(out, ",'tokens':");
    json_write_tokens(out, &unshown);
    json_write(out, ",'id_slot':-1,'tokens_predicted':%lld,'tokens_evaluated':%lld", token_count(r),
               r->usage.prompt_tokens);
    if (!score_count(&r->scores)) return;
    json_write(out, ",'completion_probabilities':");
    logprobs_write_entries(g, r);
}

static void write_prompt(const generation *g, const prompt *input) {
    char *text;
    size_t length;
    if (lathe_detokenize(g->tokenizer, prompt_tokens(input), prompt_length(input), &text, &length,
                         NULL) != LATHE_OK) {
        problem_out_of_memory(&g->x->problem);
        return;
    }
    json_write(&g->x->out, "%.*s", (int)length, text);
    lathe_free(text);
}

/* Closes the object of a reply that has ended. */
static void write_ending(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    const usage *u = &r->usage;
    const buffer *text = r->parts.count ? &r->parts.items->text : NULL;
    const char *cause = reply_was_cut(r)                        ? "limit"
                        : r->finish == LATHE_FINISH_STOP_STRING ? "word"
                                                                : "eos";
    json_write(out, ",'stop':true,'model':%s,'stop_type':%s,'stopping_word':%s,'prompt':",
               g->named.source.name, cause, r->stop_string ? r->stop_string : "");
    write_prompt(g, &g->prompts[r->index / g->task->choices]);
    buffer_printf(out, ",\"has_new_line\":%s,\"truncated\":%s",
                  text && memchr(text->data, '\n', text->length) ? "true" : "false",
                  r->finish == LATHE_FINISH_CONTEXT || g->usage.truncated_items ? "true" : "false");
    json_write(out, ",'tokens_cached':%lld,'generation_settings':",
               u->prompt_tokens + max64(token_count(r) - 1, 0));
    write_settings(out, g);
    json_write(out, ",'timings':{'cache_n':%lld", u->cached_tokens);
    write_phase(out, "prompt", u->prompt_tokens - u->cached_tokens, u->prompt_seconds);
    write_phase(out, "predicted", token_count(r), u->generation_seconds);
    json_write(out, "}}");
}

/* The member at a path such as "timings/prompt_n", or NULL. */
static json_object *find_path(json_object *value, const char *path) {
    char key[FIELD_NAME_SIZE];
    for (;; path++) {
        size_t length = strcspn(path, "/");
        snprintf(key, sizeof key, "%.*s", (int)length, path);
        value = json_get(value, key);
        path += length;
        if (!value || !*path) return value;
    }
}

/* Replaces the object that the output ends with, from `start` on, by the members asked for. */
static void keep_response_fields(const generation *g, size_t start) {
    buffer *out = &g->x->out;
    json_object *paths = json_get(g->x->body.object, "response_fields"), *whole = NULL;
    if (!json_length(paths) || out->failed || g->x->problem.status) return;
    out->failed |=
        json_parse_text(out->data + start, out->length - start, &whole, NULL) != LATHE_OK;
    buffer_truncate(out, start);
    json_write(out, "{");
    for (size_t i = 0; i < json_length(paths); i++) {
        const char *path = json_object_get_string(json_object_array_get_idx(paths, i));
        if (!find_path(whole, path)) continue;
        json_write_comma(out);
        json_write(out, "%s:", path);
        json_write_value(out, find_path(whole, path));
    }
    json_write(out, "}");
    json_object_put(whole);
}

static void write_last_object(const generation *g, const reply *r) {
    size_t start = g->x->out.length;
    start_object(g, r, g->task->returns_tokens);
    write_ending(g, r);
    keep_response_fields(g, start);
}

static void write_news(const generation *g, const reply *r, void *unused) {
    (void)unused;
    buffer *out = &g->x->out;
    if (r->is_heartbeat) {
        buffer_append_string(out, ": waiting\n\n");
    } else if (r->parts.has_news || r->tokens.length > r->shown_token_bytes) {
        json_write(out, "data: ");
        start_object(g, r, true);
        json_write(out, ",'stop':false}\n\n");
    }
}

static void respond_streamed(generation *g) {
    generation_stream(g, write_news, NULL);
    for (size_t i = 0; i < g->reply_count && !g->x->problem.status; i++) {
        json_write(&g->x->out, "data: ");
        write_last_object(g, &g->replies[i]);
        json_write(&g->x->out, "\n\n");
    }
}

static void respond_whole(generation *g) {
    if (!generation_finish(g)) return;
    if (g->reply_count > 1) json_write(&g->x->out, "[");
    for (size_t i = 0; i < g->reply_count; i++) {
        if (i) json_write(&g->x->out, ",");
        write_last_object(g, &g->replies[i]);
    }
    if (g->reply_count > 1) json_write(&g->x->out, "]");
}

/* ---- Routes ---- */

static void run(exchange *x, task *t) {
    t->repeats_prompts = true;
    generation_run(x, t, t->stream ? respond_streamed : respond_whole);
}

void llama_server_completion(exchange *x) {
    task t = read_generation(&x->body, "prompt");
    t.mixes_tokens = true;
    task_read_prompts(&t, &x->body);
    run(x, &t);
}

/* "prompt" is the start of the line that is being written, so it goes on from the prefix. */
static void read_prefix(task *t, fields *body) {
    buffer joined = {0};
    buffer_append_string(&joined, field_required_string(body, "input_prefix"));
    buffer_append_string(&joined, field_string(body, "prompt", ""));
    json_object *prefix =
        joined.failed ? NULL : json_object_new_string(joined.length ? joined.data : "");
    buffer_free(&joined);
    if (!prefix || json_object_object_add(body->object, "input_prefix", prefix) != 0) {
        json_object_put(prefix);
        problem_out_of_memory(body->problem);
    }
    task_read_prompts(t, body);
}

void llama_server_infill(exchange *x) {
    fields *body = &x->body;
    task t = read_generation(body, "input_prefix");
    read_prefix(&t, body);
    t.suffix = field_required_string(body, "input_suffix");
    t.names_files = true;
    t.infill_files = field_of_type(body, "input_extra", json_type_array);
    for (size_t i = 0; i < json_length(t.infill_files) && !x->problem.status; i++) {
        fields file = field_element(body, "input_extra", i);
        field_required_string(&file, "text");
        field_string(&file, "filename", NULL);
        fields_list_unread(&file);
    }
    run(x, &t);
}

static void respond_embeddings(generation *g) {
    if (!generation_finish(g)) return;
    json_write(&g->x->out, "[");
    for (const reply *r = g->replies; r < g->replies + g->reply_count; r++) {
        json_write_comma(&g->x->out);
        json_write(&g->x->out, "{'index':%d,'embedding':[", r->index);
        json_write_floats(&g->x->out, &r->embedding);
        json_write(&g->x->out, "]}");
    }
    json_write(&g->x->out, "]");
}

void llama_server_embeddings(exchange *x) {
    task t = task_begin(&x->body, field_any(&x->body, "input") ? "input" : "content");
    t.embed = t.mixes_tokens = true;
    task_read_prompts(&t, &x->body);
    extensions_read_embedding(&t, &x->body);
    generation_run(x, &t, respond_embeddings);
}

static void respond_props(generation *g) {
    buffer *out = &g->x->out;
    const char *name = g->named.source.name; /* for its path too, which is the server's secret */
    json_write(out, "{'default_generation_settings':{'n_ctx':%d,'params':",
               lathe_model_describe(g->model)->context);
    write_settings(out, g);
    json_write(out,
               "},'model_alias':%s,'model_path':%s,'modalities':{'vision':false,'audio':false},"
               "'endpoint_slots':false,'endpoint_props':false,'endpoint_metrics':true,"
               "'is_sleeping':false,'build_info':%s,",
               name, name, lathe_version());
    tokens_write_description(g, "");
    json_write(out, "}");
}

void llama_server_props(exchange *x) {
    task t = task_begin(&x->body, "prompt");
    t.model = x->model_query;
    task_read_sampling(&t, &x->body, DEFAULTS_LLAMA_SERVER);
    generation_run(x, &t, respond_props);
}
