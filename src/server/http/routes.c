#include "server/http/routes.h"

#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "server/dialects.h"
#include "server/http/access.h"
#include "server/intake.h"
#include "server/json_writer.h"
#include "server/metrics.h"
#include "server/page.h"

/* These answer on the loop, so they work however busy the server is. Each returns its type. */

static const char *answer_root(service *s, buffer *out) {
    (void)s;
    buffer_append_string(out, "lathe is running\n");
    return "text/plain";
}

static const char *answer_health(service *s, buffer *out) {
    (void)s;
    json_write(out, "{'status':'ok'}");
    return "application/json";
}

static const char *answer_metrics(service *s, buffer *out) {
    metrics_write(s->metrics, s->pool, out);
    return "text/plain; version=0.0.4; charset=utf-8";
}

typedef struct route {
    enum evhttp_cmd_type method;
    bool needs_no_key, manages_models;
    const char *path; /* a final '*' matches anything */
    exchange_handler *handler;
    const char *(*answer)(service *s, buffer *out);
} route;

static const route ROUTES[] = {
    {EVHTTP_REQ_GET, .path = "/", .answer = answer_root, .needs_no_key = true},
    {EVHTTP_REQ_GET, .path = "/health", .answer = answer_health, .needs_no_key = true},
    {EVHTTP_REQ_GET, .path = "/metrics", .answer = answer_metrics},
    {EVHTTP_REQ_POST, .path = "/tokenize", .handler = tokens_tokenize},
    {EVHTTP_REQ_POST, .path = "/detokenize", .handler = tokens_detokenize},
    {EVHTTP_REQ_GET, .path = "/v1/models", .handler = openai_models},
    {EVHTTP_REQ_GET, .path = "/v1/models/*", .handler = openai_model},
    {EVHTTP_REQ_POST, .path = "/v1/chat/completions", .handler = openai_chat},
    {EVHTTP_REQ_POST, .path = "/v1/completions", .handler = openai_completions},
    {EVHTTP_REQ_POST, .path = "/v1/embeddings", .handler = openai_embeddings},
    {EVHTTP_REQ_POST, .path = "/v1/responses", .handler = responses_create},
    {EVHTTP_REQ_POST, .path = "/v1/responses/input_tokens", .handler = responses_count_tokens},
    {EVHTTP_REQ_POST, .path = "/v1/messages", .handler = anthropic_messages},
    {EVHTTP_REQ_POST, .path = "/v1/messages/count_tokens", .handler = anthropic_count_tokens},
    {EVHTTP_REQ_POST, .path = "/api/chat", .handler = ollama_chat},
    {EVHTTP_REQ_POST, .path = "/api/generate", .handler = ollama_generate},
    {EVHTTP_REQ_POST, .path = "/api/embed", .handler = ollama_embed},
    {EVHTTP_REQ_POST, .path = "/api/embeddings", .handler = ollama_embeddings},
    {EVHTTP_REQ_GET, .path = "/api/tags", .handler = ollama_tags},
    {EVHTTP_REQ_POST, .path = "/api/show", .handler = ollama_show},
    {EVHTTP_REQ_GET, .path = "/api/ps", .handler = ollama_ps},
    {EVHTTP_REQ_POST, .path = "/api/pull", .handler = ollama_pull, .manages_models = true},
    {EVHTTP_REQ_DELETE, .path = "/api/delete", .handler = ollama_delete, .manages_models = true},
    {EVHTTP_REQ_GET, .path = "/api/version", .handler = ollama_version},
};

static const route *find_route(const char *path) {
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        size_t length = strlen(r->path);
        if (!strncmp(path, r->path, r->path[length - 1] == '*' ? length - 1 : length + 1)) return r;
    }
    return NULL;
}

/* A client's address often has "/v1" or a slash once too often, or too seldom. */
static bool refuse_path(struct evhttp_request *request, problem *p) {
    const char *asked = evhttp_request_get_uri(request), *nearest = "";
    size_t longest = strlen("/");
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        const char *ending = r->path + (strncmp(r->path, "/v1/", 4) ? 0 : strlen("/v1"));
        if (strlen(ending) <= longest || !strstr(asked, ending)) continue;
        nearest = r->path;
        longest = strlen(ending);
    }
    return problem_set(p, STATUS_NOT_FOUND, NULL, "there is no route %.*s%s%s",
                       (int)min64((int64_t)strcspn(asked, "?"), 200), asked,
                       *nearest ? "; check the client's address, as there is " : "", nearest);
}

const dialect *routes_dialect(const char *path) {
    if (!strncmp(path, "/api/", strlen("/api/"))) return &OLLAMA_DIALECT;
    if (!strncmp(path, "/v1/messages", strlen("/v1/messages"))) return &ANTHROPIC_DIALECT;
    return &OPENAI_DIALECT;
}

static bool check_method(struct evhttp_request *request, const route *r, problem *p) {
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    if (method == r->method || (method == EVHTTP_REQ_HEAD && r->method == EVHTTP_REQ_GET))
        return true;
    const char *wanted = r->method == EVHTTP_REQ_GET    ? "GET"
                         : r->method == EVHTTP_REQ_POST ? "POST"
                                                        : "DELETE";
    evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", wanted);
    return problem_set(p, STATUS_WRONG_METHOD, NULL, "%s takes %s", r->path, wanted);
}

static bool check_encoding(struct evhttp_request *request, problem *p) {
    static const char *const COMPRESSED[] = {"gzip", "deflate", "br", "zstd"};
    const char *name = "Content-Encoding";
    const char *encoding = evhttp_find_header(evhttp_request_get_input_headers(request), name);
    for (size_t i = 0; encoding && i < COUNT_OF(COMPRESSED); i++)
        if (!strcasecmp(encoding, COMPRESSED[i]))
            return problem_set(p, STATUS_BAD_REQUEST, name,
                               "lathe does not support %s; send the body uncompressed", encoding);
    return true;
}

static bool check_capacity(const service *s, struct evhttp_request *request, problem *p) {
    size_t bytes = evbuffer_get_length(evhttp_request_get_input_buffer(request));
    if (bytes > LIMIT_BODY_BYTES)
        return problem_set(p, STATUS_TOO_LARGE, "body", "has %zu bytes, and the limit is %d", bytes,
                           LIMIT_BODY_BYTES);
    if (s->exchange_count >= LIMIT_REQUESTS || s->body_bytes + bytes > LIMIT_ALL_BODY_BYTES)
        return problem_set(p, STATUS_BUSY, NULL,
                           "the server is full, with %zu requests in progress; try again shortly",
                           s->exchange_count);
    return true;
}

/* False, with the problem set, if the request is still unanswered. */
static bool serve(service *s, struct evhttp_request *request, const char *path, problem *p) {
    if (!access_check_site(s, request, p)) return false;
    if (s->draining) return problem_set(p, STATUS_UNAVAILABLE, NULL, "the server is shutting down");
    buffer out = {0};
    if (evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS) { /* it carries no key */
        access_answer_preflight(request);
        exchange_reply_now(s, request, STATUS_NO_CONTENT, NULL, &out);
        return true;
    }
    if (page_answer(s, request, path)) return true;
    const route *r = find_route(path);
    if (!r) return refuse_path(request, p);
    client who = {0};
    if (!r->needs_no_key && !access_admit(s, request, &who, p)) return false;
    if (!check_method(request, r, p)) return false;
    if (r->manages_models && !client_check_manages(&who, p)) return false;
    if (r->answer) {
        exchange_reply_now(s, request, STATUS_OK, r->answer(s, &out), &out);
        buffer_free(&out);
        return true;
    }
    return check_encoding(request, p) && check_capacity(s, request, p) &&
           (exchange_begin(s, request, &who, path, routes_dialect(path), r->handler) ||
            problem_set(p, STATUS_BUSY, NULL,
                        "the server cannot start a thread; try again shortly"));
}

void routes_dispatch(struct evhttp_request *request, void *context) {
    service *s = context;
    intake_settle(evhttp_request_get_connection(request));
    const char *encoded = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    char *path = evhttp_uridecode(encoded ? encoded : "", false, NULL);
    problem p = {0};
    if (!(path ? serve(s, request, path, &p) : problem_out_of_memory(&p))) {
        buffer out = {0};
        routes_dialect(path ? path : "")->write_problem(&out, &p);
        exchange_reply_now(s, request, p.status, "application/json", &out);
        buffer_free(&out);
    }
    free(path);
}
