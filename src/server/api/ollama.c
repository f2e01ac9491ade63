/* Ollama's API: chat, generate and embed. Its model routes are in ollama_models.c. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "server/api/dialects.h"
#include "server/api/extensions.h"
#include "server/api/logprobs.h"
#include "server/api/openai_request.h"
#include "server/json_writer.h"
#include "server/models/model_pool.h"

static void write_problem(buffer *out, const problem *p) {
    json_write(out, "{'error':%s}", p->message);
}

const dialect OLLAMA_DIALECT = {write_problem, "application/x-ndjson", "", "\n"};

/* ---- Requests ---- */

/* Go's notation, such as "1h30m" or "-1s", or a bare number of seconds. NAN for anything else. */
static double parse_duration(const char *text) {
    static const struct {
        const char *name;
        double seconds;
    } UNITS[] = {{"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3},
                 {"s", 1},     {"m", 60},    {"h", 3600},  {"", 1}};
    double total = 0, sign = *text == '-' ? -1 : 1;
    text += *text == '-' || *text == '+';
    do {
        char *end;
        double amount = strtod(text, &end);
        if (end == text || end != text + strspn(text, "0123456789.")) return NAN;
        size_t unit = 0;
        while (strncmp(end, UNITS[unit].name, strlen(UNITS[unit].name)) != 0) unit++;
        total += amount * UNITS[unit].seconds;
        text = end + strlen(UNITS[unit].name);
    } while (*text);
    return sign * total;
}

static task begin_task(fields *body, const char *input_field) {
    task t = task_begin(body, input_field);
    json_object *keep_alive = field_any(body, "keep_alive");
    if (!keep_alive) return t;
    t.keep_alive_seconds = json_is_number(keep_alive)
                               ? json_object_get_double(keep_alive)
                               : parse_duration(json_get_string(body->object, "keep_alive", ""));
    if (isnan(t.keep_alive_seconds))
        field_fail(body, "keep_alive", "must be a number of seconds, or a duration such as \"5m\"");
    return t;
}

static void read_options(task *t, fields *body) {
    fields options = field_object(body, "options");
    task_read_sampling(t, &options, DEFAULTS_OLLAMA);
    task_read_stops(t, &options, "stop");
    t->max_tokens = field_integer(&options, "num_predict", -2, INT32_MAX);
    if (t->max_tokens <= 0) t->max_tokens = -1; /* Ollama limits only by a positive number */
    extensions_read(t, &options);
    if (t->truncate) t->most_prompt_tokens = field_count(&options, "num_ctx", -1, INT32_MAX, 0);
    fields_list_unread(&options);
}

static void read_format(task *t, fields *body) {
    task_read_regex(t, body, "regex");
    if (field_is_empty(body, "format")) return;
    if (field_is(body, "format", "json"))
        task_set_schema(t, body, "format", ANY_OBJECT_SCHEMA);
    else if (json_get_object(body->object, "format"))
        task_read_schema(t, body, "format");
    else
        field_fail(body, "format", "must be \"json\" or a JSON Schema");
}

static void read_thinking(chat_input *chat, fields *body) {
    if (json_object_is_type(field_any(body, "think"), json_type_boolean))
        chat_input_set_thinking(chat, body, "think", field_bool(body, "think", false));
    else
        chat_input_read_effort(chat, body, "think");
    chat_input_read_budget(chat, body, "thinking_token_budget");
}

static task read_generation(exchange *x, const char *input_field) {
    fields *body = &x->body;
    task t = begin_task(body, input_field);
    field_refuse(body, "_debug_render_only", "rendering here, only /tokenize and /detokenize");
    t.truncate = !strcmp(input_field, "messages") && field_bool(body, "truncate", true);
    read_options(&t, body);
    read_format(&t, body);
    read_thinking(&t.chat, body);
    t.stream = field_bool(body, "stream", true);
    task_read_logprobs(&t, body);
    return t;
}

/* ---- Replies ---- */

static long long nanoseconds(double seconds) { return (long long)(seconds * 1e9); }

/* Ollama sends a call in one piece, once it is whole. */
static bool has_whole_call(const part_list *parts) {
    for (size_t i = parts->first_open; i < parts->count; i++)
        if (parts->items[i].is_whole_call) return true;
    return false;
}

static void write_calls(buffer *out, const part_list *parts) {
    json_write(out, ",'tool_calls':[");
    for (size_t i = parts->first_open; i < parts->count; i++) {
        const part *call = &parts->items[i];
        if (!call->is_whole_call) continue;
        json_write_comma(out);
        buffer_printf(out, "{\"id\":\"call_%s\",", call->id);
        json_write(out, "'function':{'index':%d,'name':%s,'arguments':", call->call_index,
                   call->name);
        json_write_text(out, call->text.data, call->text.length);
        json_write(out, "}}");
    }
    json_write(out, "]");
}

/* Leaves the object open. */
static void start_object(buffer *out, const task *t, const char *name, const part_list *parts) {
    bool is_chat = !strcmp(t->input_field, "messages");
    json_write(out, "{'model':%s,'created_at':", t->model && *t->model ? t->model : name);
    json_write_time(out, time(NULL));
    json_write(out, is_chat ? ",'message':{'role':'assistant','content':" : ",'response':");
    parts_write_news(out, parts, PART_TEXT);
    if (parts_have_news(parts, PART_REASONING)) {
        json_write(out, ",'thinking':");
        parts_write_news(out, parts, PART_REASONING);
    }
    if (has_whole_call(parts)) write_calls(out, parts);
    if (is_chat) json_write(out, "}");
}

static bool has_news(const reply *r) {
    return parts_have_news(&r->parts, PART_TEXT) || parts_have_news(&r->parts, PART_REASONING) ||
           has_whole_call(&r->parts) || score_count(&r->scores);
}

static void start_reply(const generation *g, const reply *r) {
    start_object(&g->x->out, g->task, g->named.source.name, &r->parts);
    if (!score_count(&r->scores)) return;
    json_write(&g->x->out, ",'logprobs':");
    logprobs_write_entries(g, r);
}

static void write_input_usage(const generation *g) {
    json_write(&g->x->out, ",'total_duration':%lld,'load_duration':%lld,'prompt_eval_count':%lld",
               nanoseconds(seconds_now() - g->x->arrived), nanoseconds(g->usage.load_seconds),
               g->usage.prompt_tokens);
}

/* The whole exchange as token ids, which /api/generate takes back to go on from. */
static void write_context(const generation *g) {
    buffer tokens = {0};
    buffer_append(&tokens, g->prompts->tokens.data, g->prompts->tokens.length);
    if (g->replies->tokens.length)
        buffer_append(&tokens, g->replies->tokens.data, g->replies->tokens.length);
    json_write(&g->x->out, ",'context':");
    json_write_tokens(&g->x->out, &tokens);
    g->x->out.failed |= tokens.failed;
    buffer_free(&tokens);
}

static void write_news(const generation *g, const reply *r, void *unused) {
    (void)unused;
    if (!has_news(r) && !r->is_heartbeat) return;
    start_reply(g, r);
    json_write(&g->x->out, ",'done':false}\n");
}

static void respond(generation *g) {
    buffer *out = &g->x->out;
    if (g->task->stream)
        generation_stream(g, write_news, NULL);
    else
        generation_finish(g);
    if (g->x->problem.status) return;
    const usage *u = &g->usage;
    start_reply(g, g->replies);
    json_write(out, ",'done':true,'done_reason':%s", reply_was_cut(g->replies) ? "length" : "stop");
    if (!strcmp(g->task->input_field, "prompt") && task_is_chat(g->task)) write_context(g);
    write_input_usage(g);
    if (u->truncated_items) json_write(out, ",'truncated_messages':%lld", u->truncated_items);
    json_write(out,
               ",'prompt_eval_cached_count':%lld,'prompt_eval_duration':%lld,'eval_count':%lld,"
               "'eval_duration':%lld}\n",
               u->cached_tokens, nanoseconds(u->prompt_seconds), u->generated_tokens,
               nanoseconds(u->generation_seconds));
}

static void write_residence(buffer *out, const task *t, const char *name, const char *change) {
    start_object(out, t, name, &(part_list){0});
    json_write(out, ",'done':true,'done_reason':%s}\n", change);
}

static void respond_loaded(generation *g) {
    write_residence(&g->x->out, g->task, g->named.source.name, "load");
}

/* With no input, a request loads its model, or unloads it if keep_alive is zero. */
static void run(exchange *x, task *t) {
    bool has_input = task_is_chat(t) || task_prompt_count(t);
    if (has_input || t->keep_alive_seconds != 0 || x->problem.status) {
        /* Many clients send a time with every chat, so it is no reason to refuse one. */
        if (!x->client.manages_models && !isnan(t->keep_alive_seconds)) {
            field_ignore(&x->body, "keep_alive");
            t->keep_alive_seconds = NAN;
        }
        generation_run(x, t, has_input ? respond : respond_loaded);
        return;
    }
    catalog_model model = {0};
    if (client_check_manages(&x->client, &x->problem) &&
        catalog_find(x->service->options, t->model, &model, &x->problem)) {
        model_pool_unload(x->service->pool, &model.source);
        write_residence(&x->out, t, model.source.name, "unload");
    }
    catalog_model_free(&model);
    task_free(t);
}

/* ---- Routes ---- */

/* Ollama takes a role in any case. */
static void lower_roles(fields *body) {
    for (size_t i = 0; i < field_length(body, "messages"); i++) {
        json_object *message = json_object_array_get_idx(field_any(body, "messages"), i);
        const char *given = json_get_string(message, "role", "");
        char role[sizeof "assistant"] = "";
        for (size_t at = 0; strlen(given) < sizeof role && given[at]; at++)
            role[at] = (char)tolower((unsigned char)given[at]);
        if (*role && strcmp(role, given) != 0) /* it is as long, so needs no memory */
            json_object_set_string(json_get(message, "role"), role);
    }
}

void ollama_chat(exchange *x) {
    lower_roles(&x->body);
    task t = read_generation(x, "messages");
    openai_read_tools(&t.chat, &x->body);
    openai_read_messages(&t.chat, &x->body);
    chat_input_continue_assistant(&t.chat);
    run(x, &t);
}

static bool has_text(fields *body, const char *key) {
    return json_object_get_string_len(field_of_type(body, key, json_type_string)) > 0;
}

void ollama_generate(exchange *x) {
    fields *body = &x->body;
    task t = read_generation(x, "prompt");
    field_refuse(body, "images", "images");
    field_refuse(body, "tools", "function calls here, only in a chat");
    field_refuse(body, "template", "a template for one request (put it in a Modelfile)");
    if (has_text(body, "suffix")) t.suffix = field_string(body, "suffix", NULL);
    bool raw = field_bool(body, "raw", false), has_prompt = has_text(body, "prompt");
    if (t.suffix || (raw && has_prompt)) {
        field_refuse(body, "system", "a system prompt with \"raw\" or \"suffix\"");
        field_refuse(body, "context", "a context with \"raw\" or \"suffix\"");
        task_read_prompts(&t, body);
    } else if (has_prompt) {
        t.history = field_of_type(body, "context", json_type_array);
        if (!json_length(t.history)) t.history = NULL;
        if (has_text(body, "system")) chat_input_read_turn(&t.chat, "system", body, "system");
        chat_input_read_turn(&t.chat, "user", body, "prompt");
        if (!t.history) t.bare_prompt = field_any(body, "prompt");
    }
    run(x, &t);
}

static void respond_embeddings(generation *g) {
    if (!generation_finish(g)) return;
    buffer *out = &g->x->out;
    json_write(out, "{'model':%s,'embeddings':[", g->named.source.name);
    for (size_t i = 0; i < g->reply_count; i++) {
        json_write_comma(out);
        json_write_floats(out, &g->replies[i].embedding);
    }
    json_write(out, "]");
    write_input_usage(g);
    if (g->usage.truncated_tokens)
        json_write(out, ",'truncated_tokens':%lld", g->usage.truncated_tokens);
    json_write(out, "}");
}

static task read_embedding(fields *body, const char *input_field) {
    task t = begin_task(body, input_field);
    t.embed = true;
    t.dimensions = field_count(body, "dimensions", 0, INT32_MAX, 0);
    if (!field_is_empty(body, input_field)) task_read_prompts(&t, body);
    return t;
}

void ollama_embed(exchange *x) {
    task t = read_embedding(&x->body, "input");
    t.truncate = true;
    extensions_read_recipe(&t, &x->body);
    generation_run(x, &t, respond_embeddings);
}

static void respond_one_embedding(generation *g) {
    if (!generation_finish(g)) return;
    json_write(&g->x->out, "{'embedding':");
    json_write_floats(&g->x->out, g->reply_count ? &g->replies->embedding : &(buffer){0});
    json_write(&g->x->out, "}");
}

/* The older route, for one text. */
void ollama_embeddings(exchange *x) {
    field_of_type(&x->body, "prompt", json_type_string);
    field_refuse(&x->body, "truncate", "cutting here, only in /api/embed");
    task t = read_embedding(&x->body, "prompt");
    t.keeps_length = true;
    generation_run(x, &t, respond_one_embedding);
}
