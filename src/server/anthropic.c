/* Anthropic's Messages API. */
#include "server/dialects.h"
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

const dialect ANTHROPIC_DIALECT = {write_problem, "text/event-stream",
                                   "event: error\ndata: ", "\n\n"};

static task read_conversation(fields *body) {
    task t = task_begin(body, "messages");
    field_refuse(body, "tools", "function calls");
    field_refuse(body, "mcp_servers", "function calls");
    field_refuse(body, "container", "containers");
    field_refuse(body, "output_format", "schemas");
    fields tool_choice = field_object(body, "tool_choice");
    field_choice(&tool_choice, "type", "none, auto");
    fields output = field_object(body, "output_config");
    field_refuse(&output, "format", "schemas");
    t.reasoning_effort = field_string(&output, "effort", NULL);
    fields_list_unread(&output);
    fields thinking = field_object(body, "thinking");
    if (field_choice(&thinking, "type", "disabled")) t.thinking = THINKING_OFF;

    /* An empty one is none, and leaves the model's own in place. */
    if (!field_is_empty(body, "system")) task_read_message(&t, "system", body, "system");
    size_t before = task_message_count(&t);
    task_read_messages(&t, body);
    if (task_message_count(&t) == before)
        field_fail(body, "messages", "must hold at least one message");
    task_continue_assistant(&t);
    return t;
}

/* Here, unlike in OpenAI's API, the input count leaves out what came from the cache. */
static void write_usage(const generation *g, long long output_tokens) {
    json_write(&g->x->out,
               "'usage':{'input_tokens':%lld,'cache_read_input_tokens':%lld,"
               "'cache_creation_input_tokens':0,'output_tokens':%lld}",
               g->usage.prompt_tokens - g->usage.cached_tokens, g->usage.cached_tokens,
               output_tokens);
}

static void write_stop(buffer *out, const reply *r) {
    const char *reason = r->finish == LATHE_FINISH_LENGTH    ? "max_tokens"
                         : r->finish == LATHE_FINISH_CONTEXT ? "model_context_window_exceeded"
                         : r->stop_string                    ? "stop_sequence"
                                                             : "end_turn";
    json_write(out, "'stop_reason':%s,'stop_sequence':%s", reason, r->stop_string);
}

/* Leaves the object open. */
static void start_message(const generation *g) {
    buffer_printf(&g->x->out, "{\"id\":\"msg_%s\",", g->id);
    json_write(&g->x->out, "'type':'message','role':'assistant','model':%s,", g->named.source.name);
}

static void respond_whole(generation *g) {
    if (!generation_finish(g)) return;
    buffer *out = &g->x->out;
    const reply *r = g->replies;
    start_message(g);
    json_write(out, "'content':[{'type':'text','text':%.*s}],", (int)r->text.length, r->text.data);
    write_stop(out, r);
    json_write(out, ",");
    write_usage(g, g->usage.generated_tokens);
    json_write(out, "}");
}

static void start_event(buffer *out, const char *type) {
    buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void write_opening_events(const generation *g) {
    buffer *out = &g->x->out;
    start_event(out, "message_start");
    json_write(out, ",'message':");
    start_message(g);
    json_write(out, "'content':[],'stop_reason':null,'stop_sequence':null,");
    write_usage(g, 0);
    json_write(out, "}}\n\n");
    start_event(out, "content_block_start");
    json_write(out, ",'index':0,'content_block':{'type':'text','text':''}}\n\n");
}

static void write_closing_events(const generation *g) {
    buffer *out = &g->x->out;
    start_event(out, "content_block_stop");
    json_write(out, ",'index':0}\n\n");
    start_event(out, "message_delta");
    json_write(out, ",'delta':{");
    write_stop(out, g->replies);
    json_write(out, "},");
    write_usage(g, g->usage.generated_tokens);
    json_write(out, "}\n\n");
    start_event(out, "message_stop");
    json_write(out, "}\n\n");
}

static void respond_streamed(generation *g) {
    buffer *out = &g->x->out;
    for (const reply *r; (r = generation_next(g));) {
        if (!r->shown) write_opening_events(g);
        if (r->text.length) {
            start_event(out, "content_block_delta");
            json_write(out, ",'index':0,'delta':{'type':'text_delta','text':%.*s}}\n\n",
                       (int)r->text.length, r->text.data);
        }
        exchange_flush(g->x);
    }
    write_closing_events(g);
}

void anthropic_messages(exchange *x) {
    fields *body = &x->body;
    task t = read_conversation(body);
    field_require(body, "max_tokens");
    t.max_tokens = field_integer(body, "max_tokens", 0, INT32_MAX);
    task_read_sampling(&t, body);
    task_read_stops(&t, body, "stop_sequences");
    t.stream = field_bool(body, "stream", false);
    generation_run(x, &t, t.stream ? respond_streamed : respond_whole);
}

static void respond_count(generation *g) {
    json_write(&g->x->out, "{'input_tokens':%lld}", (long long)prompt_length(g->prompts));
}

void anthropic_count_tokens(exchange *x) {
    task t = read_conversation(&x->body);
    generation_run(x, &t, respond_count);
}
