/* Anthropic's Messages API. */
#include "server/api/anthropic_request.h"
#include "server/api/dialects.h"
#include "server/api/extensions.h"
#include "server/json_writer.h"

static const char *problem_type(int status) {
    switch (status) {
    case STATUS_UNAUTHORIZED: return "authentication_error";
    case STATUS_FORBIDDEN: return "permission_error";
    case STATUS_NOT_FOUND: return "not_found_error";
    case STATUS_TOO_LARGE: return "request_too_large";
    case STATUS_BUSY: return "rate_limit_error";
    case STATUS_UNAVAILABLE: return "overloaded_error";
    case STATUS_INTERNAL: return "api_error";
    default: return "invalid_request_error";
    }
}

static void write_problem(buffer *out, const problem *p) {
    json_write(out, "{'type':'error','error':{'type':%s,'message':%s}}", problem_type(p->status),
               p->message);
}

const dialect ANTHROPIC_DIALECT = {write_problem, EVENT_STREAM_TYPE,
                                   "event: error\ndata: ", "\n\n"};

/* Here, unlike in OpenAI's API, the input count leaves out what came from the cache. */
static void write_usage(const generation *g, long long output_tokens, long long thinking_tokens) {
    json_write(&g->x->out,
               "'usage':{'input_tokens':%lld,'cache_read_input_tokens':%lld,"
               "'cache_creation_input_tokens':0,'output_tokens':%lld,"
               "'output_tokens_details':{'thinking_tokens':%lld}}",
               g->usage.prompt_tokens - g->usage.cached_tokens, g->usage.cached_tokens,
               output_tokens, thinking_tokens);
}

static void write_stop(buffer *out, const reply *r) {
    const char *reason = r->finish == LATHE_FINISH_LENGTH    ? "max_tokens"
                         : r->finish == LATHE_FINISH_CONTEXT ? "model_context_window_exceeded"
                         : r->finish == LATHE_FINISH_CALLS   ? "tool_use"
                         : r->stop_string                    ? "stop_sequence"
                                                             : "end_turn";
    json_write(out, "'stop_reason':%s,'stop_sequence':%s", reason, r->stop_string);
}

/* Leaves the object open. */
static void start_message(const generation *g) {
    buffer_printf(&g->x->out, "{\"id\":\"msg_%s\",", g->id);
    json_write(&g->x->out, "'type':'message','role':'assistant','model':%s,", g->named.source.name);
}

static bool omits_thinking(const generation *g) { return g->task->chat.hides_reasoning; }

/* Reasoning that is not displayed travels in the signature, so that the next turn has it back. */
static void write_signature(const generation *g, const part *p) {
    buffer signature = {0};
    buffer_append_string(&signature, SIGNATURE_PREFIX);
    if (omits_thinking(g)) buffer_append(&signature, p->text.data, p->text.length);
    json_write(&g->x->out, "'signature':%.*s", (int)signature.length, signature.data);
    g->x->out.failed |= signature.failed;
    buffer_free(&signature);
}

/* A stream opens each block empty. */
static void write_block(const generation *g, const part *p, bool is_filled) {
    buffer *out = &g->x->out;
    int length = is_filled ? (int)p->text.length : 0;
    switch (p->kind) {
    case PART_TEXT: json_write(out, "{'type':'text','text':%.*s", length, p->text.data); break;
    case PART_REASONING:
        json_write(out, "{'type':'thinking','thinking':%.*s,", omits_thinking(g) ? 0 : length,
                   p->text.data);
        if (is_filled)
            write_signature(g, p);
        else
            json_write(out, "'signature':''");
        break;
    case PART_CALL:
        buffer_printf(out, "{\"id\":\"toolu_%s\",", p->id);
        json_write(out, "'type':'tool_use','name':%s,'input':", p->name);
        json_write_text(out, is_filled ? p->text.data : "{}", is_filled ? p->text.length : 2);
        break;
    }
    json_write(out, "}");
}

static void respond_whole(generation *g) {
    if (!generation_finish(g)) return;
    buffer *out = &g->x->out;
    const reply *r = g->replies;
    start_message(g);
    json_write(out, "'content':[");
    for (size_t i = 0; i < r->parts.count; i++) {
        const part *p = &r->parts.items[i];
        if (p->kind == PART_CALL && !p->is_whole_call) continue; /* its input is no object yet */
        json_write_comma(out);
        write_block(g, p, true);
    }
    if (!r->parts.count) write_block(g, &(part){.kind = PART_TEXT}, true);
    json_write(out, "],");
    write_stop(out, r);
    json_write(out, ",");
    write_usage(g, g->usage.generated_tokens, g->usage.reasoning_tokens);
    json_write(out, "}");
}

static void start_event(buffer *out, const char *type) {
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void write_opening_event(const generation *g) {
    buffer *out = &g->x->out;
    start_event(out, "message_start");
    json_write(out, ",'message':");
    start_message(g);
    json_write(out, "'content':[],'stop_reason':null,'stop_sequence':null,");
    write_usage(g, 0, 0);
    json_write(out, "}}\n\n");
}

static void write_block_events(const generation *g, const part *p, int index) {
    static const char *const DELTAS[][2] = {[PART_TEXT] = {"text_delta", "text"},
                                            [PART_REASONING] = {"thinking_delta", "thinking"},
                                            [PART_CALL] = {"input_json_delta", "partial_json"}};
    buffer *out = &g->x->out;
    bool is_reasoning = p->kind == PART_REASONING;
    if (p->is_new) {
        start_event(out, "content_block_start");
        json_write(out, ",'index':%d,'content_block':", index);
        write_block(g, p, false);
        json_write(out, "}\n\n");
    }
    if (part_news_length(p)) { /* sent even if empty, or the client would think the stream dead */
        start_event(out, "content_block_delta");
        json_write(out, ",'index':%d,'delta':{'type':%s,%s:%.*s}}\n\n", index, DELTAS[p->kind][0],
                   DELTAS[p->kind][1], is_reasoning && omits_thinking(g) ? 0 : part_news_length(p),
                   part_news(p));
    }
    if (!p->has_ended) return;
    if (is_reasoning) {
        start_event(out, "content_block_delta");
        json_write(out, ",'index':%d,'delta':{'type':'signature_delta',", index);
        write_signature(g, p);
        json_write(out, "}}\n\n");
    }
    start_event(out, "content_block_stop");
    json_write(out, ",'index':%d}\n\n", index);
}

static void write_closing_events(const generation *g) {
    buffer *out = &g->x->out;
    if (!g->replies->parts.count)
        write_block_events(g, &(part){.kind = PART_TEXT, .is_new = true, .has_ended = true}, 0);
    start_event(out, "message_delta");
    json_write(out, ",'delta':{");
    write_stop(out, g->replies);
    json_write(out, "},");
    write_usage(g, g->usage.generated_tokens, g->usage.reasoning_tokens);
    json_write(out, "}\n\n");
    start_event(out, "message_stop");
    json_write(out, "}\n\n");
}

static void write_news(const generation *g, const reply *r, void *unused) {
    (void)unused;
    if (!g->x->streaming) write_opening_event(g);
    if (r->is_heartbeat) json_write(&g->x->out, "event: ping\ndata: {'type':'ping'}\n\n");
    for (size_t i = r->parts.first_open; i < r->parts.count; i++)
        write_block_events(g, &r->parts.items[i], (int)i);
}

static void respond_streamed(generation *g) {
    generation_stream(g, write_news, NULL);
    write_closing_events(g);
}

void anthropic_messages(exchange *x) {
    fields *body = &x->body;
    task t = anthropic_read_conversation(body);
    field_require(body, "max_tokens");
    t.max_tokens = field_integer(body, "max_tokens", 0, INT32_MAX);
    task_read_sampling(&t, body, DEFAULTS_NEUTRAL);
    extensions_read(&t, body);
    task_read_stops(&t, body, "stop_sequences");
    t.stream = field_bool(body, "stream", false);
    generation_run(x, &t, t.stream ? respond_streamed : respond_whole);
}

static void respond_count(generation *g) {
    json_write(&g->x->out, "{'input_tokens':%lld}", (long long)prompt_length(g->prompts));
}

void anthropic_count_tokens(exchange *x) {
    task t = anthropic_read_conversation(&x->body);
    t.only_tokenizes = true;
    generation_run(x, &t, respond_count);
}
