/* OpenAI's API, with the additions that clients of vLLM and llama-server send. */
#include <math.h>
#include <openssl/evp.h>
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
    const char *type = p->status == STATUS_BUSY       ? "rate_limit_error"
                       : p->status >= STATUS_INTERNAL ? "server_error"
                                                      : "invalid_request_error";
    json_write(out, "{'error':{'message':%s,'type':%s,'param':%s,'code':%s}}", p->message, type,
               p->field[0] ? p->field : NULL, p->code);
}

const dialect OPENAI_DIALECT = {write_problem, EVENT_STREAM_TYPE, "data: ", "\n\n"};

/* ---- Requests ---- */

static void refuse_unsupported(fields *body) {
    field_refuse(body, "functions", "this older form of \"tools\"");
    field_choice(body, "function_call", "none, auto");
    field_refuse(body, "audio", "audio");
    field_refuse(body, "moderation", "moderation");
    if (field_any(body, "web_search_options"))
        field_fail(body, "web_search_options", "lathe does not search the web");
    json_object *modalities = field_of_type(body, "modalities", json_type_array);
    for (size_t i = 0; i < json_length(modalities); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(modalities, i));
        if (!name || strcmp(name, "text") != 0)
            field_fail(body, "modalities", "only \"text\" is supported");
    }
}

static void read_format(task *t, fields *body) {
    fields format = field_object(body, "response_format");
    fields named = field_object(&format, "json_schema");
    openai_read_format(t, &format, &named);

    /* vLLM's two spellings, then llama-server's and SGLang's. */
    fields outputs = field_object(body, "structured_outputs");
    task_read_schema(t, &outputs, "json");
    task_read_regex(t, &outputs, "regex");
    task_read_grammar(t, &outputs, "grammar");
    task_read_alternatives(t, &outputs, "choice");
    if (field_bool(&outputs, "json_object", false))
        task_set_schema(t, &outputs, "json_object", ANY_OBJECT_SCHEMA);
    task_read_schema(t, body, "guided_json");
    task_read_regex(t, body, "guided_regex");
    task_read_grammar(t, body, "guided_grammar");
    task_read_alternatives(t, body, "guided_choice");
    task_read_schema(t, body, "json_schema");
    task_read_regex(t, body, "regex");
    task_read_grammar(t, body, "grammar");
    task_read_grammar(t, body, "ebnf");

    field_refuse(&outputs, "structural_tag", "structural tags");
    field_refuse(&outputs, "whitespace_pattern", "a choice of white space in JSON");
    field_refuse(&outputs, "disable_any_whitespace", "a choice of white space in JSON");
    field_refuse(&outputs, "disable_additional_properties",
                 "this outside the schema, only \"additionalProperties\"");
    fields_list_unread(&outputs);
}

static void read_prompt_logprobs(task *t, fields *body) {
    t->top_prompt_logprobs = field_count(body, "prompt_logprobs", 0, LIMIT_TOP_LOGPROBS, 0);
    t->prompt_logprobs = field_any(body, "prompt_logprobs") && !t->stream;
    if (t->stream && t->top_prompt_logprobs)
        field_fail(body, "prompt_logprobs", "cannot be used with \"stream\"");
}

static task read_generation(fields *body, const char *input_field) {
    task t = task_begin(body, input_field);
    refuse_unsupported(body);
    read_format(&t, body);
    task_read_sampling(&t, body, DEFAULTS_NEUTRAL);
    task_read_stops(&t, body, "stop");
    extensions_read(&t, body);
    openai_read_max_tokens(&t, body);
    openai_read_choice_count(&t, body);
    t.stream = field_bool(body, "stream", false);
    read_prompt_logprobs(&t, body);
    fields options = field_object(body, "stream_options");
    t.stream_usage = field_bool(&options, "include_usage", false);
    fields_list_unread(&options);
    return t;
}

/* ---- Replies ---- */

static bool is_chat(const generation *g) { return task_is_chat(g->task); }

/* Leaves the array of choices open. */
static void start_object(const generation *g) {
    const char *object = !is_chat(g)       ? "text_completion"
                         : g->task->stream ? "chat.completion.chunk"
                                           : "chat.completion";
    if (g->task->stream) json_write(&g->x->out, "data: ");
    buffer_printf(&g->x->out, "{\"id\":\"%s-%s\",", is_chat(g) ? "chatcmpl" : "cmpl", g->id);
    json_write(&g->x->out, "'object':%s,'created':%lld,'model':%s,'choices':[", object, g->created,
               g->named.source.name);
}

static void write_call(const generation *g, const part *call) {
    buffer *out = &g->x->out;
    json_write_comma(out);
    json_write(out, "{");
    if (g->task->stream) json_write(out, "'index':%d,", call->call_index);
    if (call->is_new) {
        buffer_printf(out, "\"id\":\"call_%s\",", call->id);
        json_write(out, "'type':'function','function':{'name':%s,", call->name);
    } else {
        json_write(out, "'function':{");
    }
    json_write(out, "'arguments':%.*s}}", part_news_length(call), part_news(call));
}

static void write_message(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    bool has_text = parts_have_news(&r->parts, PART_TEXT);
    bool has_reasoning =
        parts_have_news(&r->parts, PART_REASONING) && !g->task->chat.hides_reasoning;
    bool has_calls = parts_have_news(&r->parts, PART_CALL);
    json_write(out, "%s:{", g->task->stream ? "delta" : "message");
    if (!r->shown) json_write(out, "'role':'assistant',");
    json_write(out, "'content':");
    if (has_text || !(has_calls || (has_reasoning && g->task->stream)))
        parts_write_news(out, &r->parts, PART_TEXT);
    else
        json_write(out, "null");
    if (has_reasoning) {
        json_write(out, ",'reasoning_content':");
        parts_write_news(out, &r->parts, PART_REASONING);
    }
    if (has_calls) {
        json_write(out, ",'tool_calls':[");
        for (size_t i = r->parts.first_open; i < r->parts.count; i++) {
            const part *p = &r->parts.items[i];
            if (p->kind == PART_CALL && part_has_news(p)) write_call(g, p);
        }
        json_write(out, "]");
    }
    json_write(out, "}");
}

static void write_chat_content(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    write_message(g, r);
    json_write(out, ",'logprobs':");
    if (!g->task->logprobs) {
        json_write(out, "null");
        return;
    }
    json_write(out, "{'content':");
    logprobs_write_entries(g, r);
    json_write(out, "}");
}

static void write_prompt_logprobs(const generation *g, size_t prompt_index) {
    if (!g->task->prompt_logprobs) return;
    json_write(&g->x->out, ",'prompt_logprobs':");
    logprobs_write_prompt(g, &g->prompt_scores[prompt_index]);
}

static void write_completion_content(const generation *g, const reply *r) {
    json_write(&g->x->out, "'text':");
    parts_write_news(&g->x->out, &r->parts, PART_TEXT);
    json_write(&g->x->out, ",'logprobs':");
    if (g->task->logprobs)
        logprobs_write_columns(g, r);
    else
        json_write(&g->x->out, "null");
    write_prompt_logprobs(g, (size_t)(r->index / g->task->choices));
}

static void write_choice(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    json_write_comma(out);
    json_write(out, "{'index':%d,", r->index);
    (is_chat(g) ? write_chat_content : write_completion_content)(g, r);
    const char *reason = !r->ended                         ? NULL
                         : reply_was_cut(r)                ? "length"
                         : r->finish == LATHE_FINISH_CALLS ? "tool_calls"
                                                           : "stop";
    json_write(out, ",'finish_reason':%s}", reason);
}

static void end_object_with_usage(const generation *g) {
    const usage *u = &g->usage;
    json_write(&g->x->out, "]");
    if (is_chat(g)) write_prompt_logprobs(g, 0);
    json_write(&g->x->out,
               ",'usage':{'prompt_tokens':%lld,'completion_tokens':%lld,'total_tokens':%lld,"
               "'prompt_tokens_details':{'cached_tokens':%lld},"
               "'completion_tokens_details':{'reasoning_tokens':%lld}}}",
               u->prompt_tokens, u->generated_tokens, u->prompt_tokens + u->generated_tokens,
               u->cached_tokens, u->reasoning_tokens);
}

static void respond_whole(generation *g) {
    if (!generation_finish(g)) return;
    start_object(g);
    for (size_t i = 0; i < g->reply_count; i++) write_choice(g, &g->replies[i]);
    end_object_with_usage(g);
}

static void write_news(const generation *g, const reply *r, void *unused) {
    (void)unused;
    buffer *out = &g->x->out;
    if (r->is_heartbeat) { /* a comment, which no client can take for the first token */
        buffer_append_string(out, ": waiting\n\n");
        return;
    }
    start_object(g);
    write_choice(g, r);
    json_write(out, g->task->stream_usage ? "],'usage':null}\n\n" : "]}\n\n");
}

static void respond_streamed(generation *g) {
    buffer *out = &g->x->out;
    generation_stream(g, write_news, NULL);
    if (g->task->stream_usage) {
        start_object(g);
        end_object_with_usage(g);
        json_write(out, "\n\n");
    }
    json_write(out, "data: [DONE]\n\n");
}

/* ---- Routes ---- */

void openai_chat(exchange *x) {
    fields *body = &x->body;
    task t = read_generation(body, "messages");
    openai_read_chat(&t, body);
    field_refuse(body, "echo", "an echo here, only in /v1/completions");
    t.chat.hides_reasoning = !field_bool(body, "include_reasoning", true);
    task_read_logprobs(&t, body);
    generation_run(x, &t, t.stream ? respond_streamed : respond_whole);
}

void openai_completions(exchange *x) {
    fields *body = &x->body;
    task t = read_generation(body, "prompt");
    task_read_prompts(&t, body);
    field_refuse(body, "tools", "function calls here, only in a chat");
    if (isnan(t.max_tokens)) t.max_tokens = 16; /* the specification's default */
    if (field_count(body, "best_of", 1, INT32_MAX, t.choices) != t.choices)
        field_fail(body, "best_of", "lathe does not rank replies; use \"n\" with \"logprobs\"");
    t.echo = field_bool(body, "echo", false);
    t.unframed = !field_bool(body, "add_special_tokens", true);
    t.suffix = field_string(body, "suffix", NULL);
    if (t.suffix && !*t.suffix) t.suffix = NULL;
    if (t.suffix && t.echo) field_fail(body, "suffix", "cannot be used with \"echo\"");
    t.logprobs = field_any(body, "logprobs") != NULL;
    t.top_logprobs = field_count(body, "logprobs", 0, LIMIT_TOP_LOGPROBS, 0);
    generation_run(x, &t, t.stream ? respond_streamed : respond_whole);
}

/* Little-endian floats, which is what every machine that lathe runs on holds. */
static void write_base64(buffer *out, const buffer *bytes) {
    json_write(out, "'");
    /* The encoder ends with a zero byte, for which a buffer always has room. */
    unsigned char *text = buffer_extend(out, (bytes->length + 2) / 3 * 4);
    if (text) EVP_EncodeBlock(text, (const unsigned char *)bytes->data, (int)bytes->length);
    json_write(out, "'");
}

static void respond_embeddings(generation *g) {
    if (!generation_finish(g)) return;
    buffer *out = &g->x->out;
    bool as_base64 = !strcmp(json_get_string(g->x->body.object, "encoding_format", ""), "base64");
    json_write(out, "{'object':'list','model':%s,'data':[", g->named.source.name);
    for (const reply *r = g->replies; r < g->replies + g->reply_count; r++) {
        json_write_comma(out);
        json_write(out, "{'object':'embedding','index':%d,'embedding':", r->index);
        if (as_base64)
            write_base64(out, &r->embedding);
        else
            json_write_floats(out, &r->embedding);
        json_write(out, "}");
    }
    json_write(out, "],'usage':{'prompt_tokens':%lld,'total_tokens':%lld}}", g->usage.prompt_tokens,
               g->usage.prompt_tokens);
}

void openai_embeddings(exchange *x) {
    task t = task_begin(&x->body, "input");
    t.embed = true;
    task_read_prompts(&t, &x->body);
    t.dimensions = field_count(&x->body, "dimensions", 1, INT32_MAX, 0);
    field_choice(&x->body, "encoding_format", "float, base64");
    extensions_read_embedding(&t, &x->body);
    generation_run(x, &t, respond_embeddings);
}

/* 0 for a model that lathe cannot read. */
static int32_t served_context(const service *s, const char *name) {
    catalog_model model;
    if (!catalog_find(s->options, name, &model, &(problem){0})) return 0;
    int32_t context = model_pool_context(s->pool, &model.source);
    catalog_model_free(&model);
    return context;
}

/* Anthropic's API lists models at the same address, so each carries its members too. The context
 * is given under its name, vLLM's and llama-server's. */
static void write_model(exchange *x, const hub_entry *model) {
    buffer *out = &x->out;
    json_write(out, "{'id':%s,'object':'model','created':%lld,'owned_by':'lathe',", model->name,
               (long long)model->modified);
    json_write(out,
               "'type':'model','display_name':%s,'lifecycle':'active','created_at':", model->name);
    json_write_time(out, model->modified);
    int32_t context = served_context(x->service, model->name);
    if (context)
        json_write(out, ",'max_model_len':%d,'max_input_tokens':%d,'meta':{'n_ctx':%d}", context,
                   context, context);
    json_write(out, "}");
}

void openai_models(exchange *x) {
    hub_entry *models;
    size_t count;
    if (!catalog_list(x->service->options, &models, &count, &x->problem)) return;
    json_write(&x->out, "{'object':'list','has_more':false,'data':[");
    for (size_t i = 0; i < count; i++) {
        json_write_comma(&x->out);
        write_model(x, &models[i]);
    }
    json_write(&x->out, "]}");
    free(models);
}

void openai_model(exchange *x) {
    catalog_model model;
    const char *name = x->path + strlen("/v1/models/");
    if (!catalog_find(x->service->options, name, &model, &x->problem)) return;
    hub_entry entry = catalog_entry(x->service->options, model.source.name);
    write_model(x, &entry);
    catalog_model_free(&model);
}
