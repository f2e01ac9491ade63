/* OpenAI's Responses API, with nothing stored between requests. Each part of a reply is an item. */
#include "base/common.h"
#include "server/api/dialects.h"
#include "server/api/extensions.h"
#include "server/api/responses_request.h"
#include "server/json_writer.h"

/* ---- Items ---- */

static const chat_function *function_of(const generation *g, const part *call) {
    return call->kind == PART_CALL ? chat_input_find_function(&g->task->chat, call->name) : NULL;
}

static bool is_custom_call(const generation *g, const part *p) {
    const chat_function *function = function_of(g, p);
    return function && function->takes_text;
}

static void write_item_id(const generation *g, const part *p) {
    const char *prefix = p->kind == PART_TEXT        ? "msg"
                         : p->kind == PART_REASONING ? "rs"
                         : is_custom_call(g, p)      ? "ctc"
                                                     : "fc";
    buffer_printf(&g->x->out, "\"%s_%s\"", prefix, p->id);
}

/* The free text of a call to a custom tool; empty if the call was cut short. */
static void write_custom_input(buffer *out, const part *call) {
    json_object *arguments = NULL;
    if (call->is_whole_call)
        out->failed |= json_parse_text(call->text.data, call->text.length, &arguments, NULL) ==
                       LATHE_ERROR_MEMORY;
    json_object *input = json_get(arguments, "input");
    json_write(out, "%.*s", json_object_get_string_len(input), json_object_get_string(input));
    json_object_put(arguments);
}

static void write_content(buffer *out, const part *p, bool is_filled) {
    int length = is_filled ? (int)p->text.length : 0;
    if (p->kind == PART_TEXT)
        json_write(out, "{'type':'output_text','text':%.*s,'annotations':[]}", length,
                   p->text.data);
    else
        json_write(out, "{'type':'reasoning_text','text':%.*s}", length, p->text.data);
}

static void write_call_members(const generation *g, const part *call, bool is_filled) {
    buffer *out = &g->x->out;
    const chat_function *function = function_of(g, call);
    buffer_printf(out, "\"call_id\":\"call_%s\",", call->id);
    json_write(out, "'name':%s,", function ? function->name : call->name);
    if (function && function->group) json_write(out, "'namespace':%s,", function->group);
    if (is_custom_call(g, call)) {
        json_write(out, "'type':'custom_tool_call','input':");
        write_custom_input(out, is_filled ? call : &(part){0});
    } else {
        json_write(out, "'type':'function_call','arguments':%.*s",
                   is_filled ? (int)call->text.length : 0, call->text.data);
    }
}

static bool was_cut_short(const reply *r, const part *p) {
    if (p->kind == PART_CALL) return !p->is_whole_call;
    return r->ended && reply_was_cut(r) && p == &r->parts.items[r->parts.count - 1];
}

/* A stream opens each item empty. */
static void write_item(const generation *g, const part *p, bool is_filled) {
    buffer *out = &g->x->out;
    json_write(out, "{'id':");
    write_item_id(g, p);
    const char *ending = was_cut_short(g->replies, p) ? "incomplete" : "completed";
    json_write(out, ",'status':%s,", is_filled ? ending : "in_progress");
    if (p->kind == PART_CALL) {
        write_call_members(g, p, is_filled);
    } else {
        json_write(out, p->kind == PART_TEXT ? "'type':'message','role':'assistant','content':["
                                             : "'type':'reasoning','summary':[],'content':[");
        if (is_filled) write_content(out, p, true);
        json_write(out, "]");
    }
    json_write(out, "}");
}

/* ---- The response ---- */

/* A response repeats its request's settings. */
static void write_settings(const generation *g) {
    static const char *const DEFAULTS[][2] = {{"instructions", "null"},
                                              {"metadata", "{}"},
                                              {"tools", "[]"},
                                              {"tool_choice", "\"auto\""},
                                              {"parallel_tool_calls", "true"},
                                              {"reasoning", "null"},
                                              {"text", "{\"format\":{\"type\":\"text\"}}"},
                                              {"max_output_tokens", "null"},
                                              {"temperature", "null"},
                                              {"top_p", "null"}};
    buffer *out = &g->x->out;
    for (size_t i = 0; i < COUNT_OF(DEFAULTS); i++) {
        json_object *given = json_get(g->x->body.object, DEFAULTS[i][0]);
        json_write(out, "%s:", DEFAULTS[i][0]);
        if (given)
            json_write_value(out, given);
        else
            buffer_append_string(out, DEFAULTS[i][1]);
        json_write(out, ",");
    }
    json_write(out, "'store':false,'truncation':%s,", g->task->truncate ? "auto" : "disabled");
    if (g->usage.truncated_items)
        json_write(out, "'truncated_messages':%lld,", g->usage.truncated_items);
}

/* Leaves the object open. */
static void start_response(const generation *g, const char *status) {
    buffer_printf(&g->x->out, "{\"id\":\"resp_%s\",", g->id);
    json_write(&g->x->out, "'object':'response','created_at':%lld,'model':%s,'status':%s,",
               g->created, g->named.source.name, status);
    write_settings(g);
}

static void write_finished_response(const generation *g) {
    buffer *out = &g->x->out;
    const reply *r = g->replies;
    const usage *u = &g->usage;
    start_response(g, reply_was_cut(r) ? "incomplete" : "completed");
    json_write(out, reply_was_cut(r) ? "'incomplete_details':{'reason':'max_output_tokens'},"
                                     : "'incomplete_details':null,");
    json_write(out, "'error':null,'output':[");
    for (size_t i = 0; i < r->parts.count; i++) {
        json_write_comma(out);
        write_item(g, &r->parts.items[i], true);
    }
    json_write(out,
               "],'usage':{'input_tokens':%lld,'output_tokens':%lld,'total_tokens':%lld,"
               "'input_tokens_details':{'cached_tokens':%lld,'cache_write_tokens':0},"
               "'output_tokens_details':{'reasoning_tokens':%lld}}}",
               u->prompt_tokens, u->generated_tokens, u->prompt_tokens + u->generated_tokens,
               u->cached_tokens, u->reasoning_tokens);
}

static void respond_whole(generation *g) {
    if (generation_finish(g)) write_finished_response(g);
}

/* ---- Streaming ---- */

typedef struct event_writer {
    const generation *g;
    buffer *out;
    int count; /* of events so far */
} event_writer;

/* Its type is "response.SUBJECT" and then `change`. */
static void start_event(event_writer *w, const char *subject, const char *change) {
    buffer_printf(w->out, "event: response.%s%s\ndata: {\"type\":\"response.%s%s\",", subject,
                  change, subject, change);
    json_write(w->out, "'sequence_number':%d,", w->count++);
}

static void end_event(event_writer *w) { json_write(w->out, "}\n\n"); }

static void write_item_event(event_writer *w, const part *p, int index, bool is_done) {
    start_event(w, "output_item", is_done ? ".done" : ".added");
    json_write(w->out, "'output_index':%d,'item':", index);
    write_item(w->g, p, is_done);
    end_event(w);
}

/* An event about what is inside an item. */
static void start_inner_event(event_writer *w, const char *subject, const char *change,
                              const part *p, int index) {
    start_event(w, subject, change);
    json_write(w->out, "'output_index':%d,'item_id':", index);
    write_item_id(w->g, p);
    json_write(w->out, p->kind == PART_CALL ? "," : ",'content_index':0,");
}

static void write_content_event(event_writer *w, const part *p, int index, bool is_done) {
    start_inner_event(w, "content_part", is_done ? ".done" : ".added", p, index);
    json_write(w->out, "'part':");
    write_content(w->out, p, is_done);
    end_event(w);
}

static void write_text_event(event_writer *w, const part *p, int index, bool is_done) {
    static const char *const NAMES[][2] = {[PART_TEXT] = {"output_text", "text"},
                                           [PART_REASONING] = {"reasoning_text", "text"},
                                           [PART_CALL] = {"function_call_arguments", "arguments"}};
    start_inner_event(w, NAMES[p->kind][0], is_done ? ".done" : ".delta", p, index);
    if (p->kind == PART_TEXT) json_write(w->out, "'logprobs':[],");
    if (is_done)
        json_write(w->out, "%s:%.*s", NAMES[p->kind][1], (int)p->text.length, p->text.data);
    else
        json_write(w->out, "'delta':%.*s", part_news_length(p), part_news(p));
    end_event(w);
}

/* The text is known only once its JSON is whole. Until then, empty deltas keep the stream alive. */
static void write_custom_event(event_writer *w, const part *call, int index, bool is_done) {
    start_inner_event(w, "custom_tool_call_input", is_done ? ".done" : ".delta", call, index);
    json_write(w->out, "%s:", is_done ? "input" : "delta");
    write_custom_input(w->out, call);
    end_event(w);
}

static void write_part_events(event_writer *w, const part *p, int index) {
    bool is_custom = is_custom_call(w->g, p), has_content = p->kind != PART_CALL;
    if (p->is_new) write_item_event(w, p, index, false);
    if (p->is_new && has_content) write_content_event(w, p, index, false);
    if (is_custom)
        write_custom_event(w, p, index, false);
    else if (part_news_length(p))
        write_text_event(w, p, index, false);
    if (!p->has_ended) return;
    (is_custom ? write_custom_event : write_text_event)(w, p, index, true);
    if (has_content) write_content_event(w, p, index, true);
    write_item_event(w, p, index, true);
}

static void write_opening_event(event_writer *w, const char *subject) {
    start_event(w, subject, "");
    json_write(w->out, "'response':");
    start_response(w->g, "in_progress");
    json_write(w->out, "'error':null,'output':[]}");
    end_event(w);
}

/* Some clients learn of a failure only from this event, and others from the error after it. */
static void write_failure(event_writer *w) {
    exchange *x = w->g->x;
    const char *message = x->problem.message;
    start_event(w, "failed", "");
    json_write(w->out, "'response':");
    start_response(w->g, "failed");
    json_write(w->out, "'error':{'code':'server_error','message':%s},'output':[]}", message);
    end_event(w);
    json_write(w->out,
               "event: error\ndata: {'type':'error','sequence_number':%d,'code':'server_error',"
               "'message':%s,'param':null,'error':{'type':'server_error','message':%s}}\n\n",
               w->count, message, message);
    x->has_told_problem = true;
}

static void write_news(const generation *g, const reply *r, void *context) {
    (void)g;
    event_writer *w = context;
    bool is_first = !w->count;
    if (is_first) write_opening_event(w, "created");
    if (is_first || r->is_heartbeat) write_opening_event(w, "in_progress");
    for (size_t i = r->parts.first_open; i < r->parts.count; i++)
        write_part_events(w, &r->parts.items[i], (int)i);
}

static void respond_streamed(generation *g) {
    event_writer w = {.g = g, .out = &g->x->out};
    generation_stream(g, write_news, &w);
    if (g->x->problem.status) {
        if (g->x->streaming) write_failure(&w);
        return;
    }
    start_event(&w, reply_was_cut(g->replies) ? "incomplete" : "completed", "");
    json_write(w.out, "'response':");
    write_finished_response(g);
    end_event(&w);
}

/* ---- Routes ---- */

void responses_create(exchange *x) {
    fields *body = &x->body;
    task t = responses_read_conversation(body);
    t.max_tokens = field_integer(body, "max_output_tokens", 0, INT32_MAX);
    task_read_sampling(&t, body, DEFAULTS_NEUTRAL);
    extensions_read(&t, body);
    task_read_stops(&t, body, "stop");
    t.stream = field_bool(body, "stream", false);
    field_of_type(body, "metadata", json_type_object); /* it is only given back */
    generation_run(x, &t, t.stream ? respond_streamed : respond_whole);
}

static void respond_count(generation *g) {
    json_write(&g->x->out, "{'object':'response.input_tokens','input_tokens':%lld}",
               (long long)prompt_length(g->prompts));
}

void responses_count_tokens(exchange *x) {
    task t = responses_read_conversation(&x->body);
    t.only_tokenizes = true;
    generation_run(x, &t, respond_count);
}
