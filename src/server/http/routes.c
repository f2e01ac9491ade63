#include "server/http/routes.h"

#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "server/api/dialects.h"
#include "server/http/access.h"
#include "server/json_writer.h"
#include "server/metrics.h"
#include "server/page.h"
#include "server/request_limits.h"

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
    const char *method;
    bool needs_no_key, manages_models, tells_readiness;
    const char *path; /* a final '*' matches anything */
    exchange_handler *handler;
    const char *(*answer)(service *s, buffer *out);
    http_receiver *receive; /* for a body that is a file */
} route;

static const route ROUTES[] = {
    {"GET", .path = "/", .answer = answer_root, .needs_no_key = true},
    {"GET", .path = "/health", .answer = answer_health, .needs_no_key = true,
     .tells_readiness = true},
    {"GET", .path = "/metrics", .answer = answer_metrics},
    {"POST", .path = "/tokenize", .handler = tokens_tokenize},
    {"POST", .path = "/detokenize", .handler = tokens_detokenize},
    {"GET", .path = "/v1/models", .handler = openai_models},
    {"GET", .path = "/v1/models/*", .handler = openai_model},
    {"POST", .path = "/v1/chat/completions", .handler = openai_chat},
    {"POST", .path = "/v1/completions", .handler = openai_completions},
    {"POST", .path = "/v1/embeddings", .handler = openai_embeddings},
    {"POST", .path = "/v1/rerank", .handler = rerank_documents},
    {"POST", .path = "/v2/rerank", .handler = rerank_documents},
    {"POST", .path = "/rerank", .handler = rerank_documents},
    {"POST", .path = "/v1/responses", .handler = responses_create},
    {"POST", .path = "/v1/responses/input_tokens", .handler = responses_count_tokens},
    {"POST", .path = "/v1/messages", .handler = anthropic_messages},
    {"POST", .path = "/v1/messages/count_tokens", .handler = anthropic_count_tokens},
    {"POST", .path = "/api/chat", .handler = ollama_chat},
    {"POST", .path = "/api/generate", .handler = ollama_generate},
    {"POST", .path = "/api/embed", .handler = ollama_embed},
    {"POST", .path = "/api/embeddings", .handler = ollama_embeddings},
    {"GET", .path = "/api/tags", .handler = ollama_tags},
    {"POST", .path = "/api/show", .handler = ollama_show},
    {"GET", .path = "/api/ps", .handler = ollama_ps},
    {"POST", .path = "/api/pull", .handler = ollama_pull, .manages_models = true},
    {"DELETE", .path = "/api/delete", .handler = ollama_delete, .manages_models = true},
    {"POST", .path = "/api/create", .handler = ollama_create, .manages_models = true},
    {"POST", .path = "/api/copy", .handler = ollama_copy, .manages_models = true},
    {"POST", .path = "/api/blobs/*", .handler = ollama_blob_keep, .receive = ollama_blob_receive,
     .manages_models = true},
    {"GET", .path = "/api/blobs/*", .handler = ollama_blob_exists, .manages_models = true},
    {"GET", .path = "/api/version", .handler = ollama_version},
    {"GET", .path = "/tokenizer_info", .handler = tokens_describe},
    /* llama-server's. Without "/v1", its completions and embeddings have shapes of their own. */
    {"GET", .path = "/v1/health", .answer = answer_health, .needs_no_key = true,
     .tells_readiness = true},
    {"GET", .path = "/props", .handler = llama_server_props},
    {"GET", .path = "/models", .handler = openai_models},
    {"POST", .path = "/completion", .handler = llama_server_completion},
    {"POST", .path = "/completions", .handler = llama_server_completion},
    {"POST", .path = "/infill", .handler = llama_server_infill},
    {"POST", .path = "/embedding", .handler = llama_server_embeddings},
    {"POST", .path = "/embeddings", .handler = llama_server_embeddings},
    {"POST", .path = "/apply-template", .handler = tokens_apply_template},
    {"POST", .path = "/chat/completions", .handler = openai_chat},
    {"POST", .path = "/responses", .handler = responses_create},
    {"POST", .path = "/responses/input_tokens", .handler = responses_count_tokens},
};

/* Of those with the request's path: the one with its method, or else the first. */
static const route *find_route(const http_request *request) {
    const route *found = NULL;
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        size_t length = strlen(r->path);
        if (strncmp(request->path, r->path, r->path[length - 1] == '*' ? length - 1 : length + 1) !=
            0)
            continue;
        if (!found || http_method_is(request, r->method)) found = r;
    }
    return found;
}

/* A client's address often has "/v1" or a slash once too often, or too seldom. */
static bool refuse_path(http_request *request, problem *p) {
    const char *asked = request->target, *nearest = "";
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

/* Whose errors a request for this path gets. */
static const dialect *dialect_of(const char *path) {
    if (!strncmp(path, "/api/", strlen("/api/"))) return &OLLAMA_DIALECT;
    if (!strncmp(path, "/v1/messages", strlen("/v1/messages"))) return &ANTHROPIC_DIALECT;
    return &OPENAI_DIALECT;
}

static bool check_method(http_request *request, const route *r, problem *p) {
    if (http_method_is(request, r->method)) return true;
    http_add_header(request, "Allow", r->method);
    return problem_set(p, STATUS_WRONG_METHOD, NULL, "%s takes %s", r->path, r->method);
}

static bool check_encoding(http_request *request, problem *p) {
    static const char *const COMPRESSED[] = {"gzip", "deflate", "br", "zstd"};
    const char *name = "Content-Encoding";
    const char *encoding = http_header(request, name);
    for (size_t i = 0; encoding && i < COUNT_OF(COMPRESSED); i++)
        if (!strcasecmp(encoding, COMPRESSED[i]))
            return problem_set(p, STATUS_BAD_REQUEST, name,
                               "lathe does not support %s; send the body uncompressed", encoding);
    return true;
}

static bool check_capacity(const service *s, uint64_t body_bytes, problem *p) {
    if (s->exchange_count >= LIMIT_REQUESTS || s->body_bytes + body_bytes > LIMIT_ALL_BODY_BYTES)
        return problem_set(p, STATUS_BUSY, NULL,
                           "the server is full, with %zu requests in progress; try again shortly",
                           s->exchange_count);
    return true;
}

/* False, with the problem set, for a refusal. No check needs the body. */
static bool serve(service *s, http_request *request, problem *p) {
    const route *r = find_route(request);
    bool is_upload = r && r->receive && http_method_is(request, r->method);
    if (!is_upload && request->body_bytes > LIMIT_BODY_BYTES) http_refuse_size(request);
    if (!access_check_site(s, request, p) || p->status) return false;
    if (request->is_late) return exchange_refuse_at_shutdown(p);
    buffer out = {0};
    if (http_method_is(request, "OPTIONS")) { /* it carries no key */
        access_answer_preflight(request);
        exchange_reply_now(s, request, STATUS_NO_CONTENT, NULL, &out);
        return true;
    }
    if (page_answer(s, request)) return true;
    if (!r) return refuse_path(request, p);
    client who = {0};
    if (!r->needs_no_key && !access_admit(s, request, &who, p)) return false;
    if (!check_method(request, r, p)) return false;
    if (r->manages_models && !client_check_manages(&who, p)) return false;
    if (r->tells_readiness && !s->is_ready)
        return problem_set(p, STATUS_UNAVAILABLE, NULL, "the server is loading its models");
    if (r->answer) {
        exchange_reply_now(s, request, STATUS_OK, r->answer(s, &out), &out);
        buffer_free(&out);
        return true;
    }
    if (!check_encoding(request, p) || !check_capacity(s, is_upload ? 0 : request->body_bytes, p))
        return false;
    if (is_upload && !request->upload.context &&
        !r->receive(request->path, request->body_bytes, &request->upload, p))
        return false;
    return !request->is_whole ||
           exchange_begin(s, request, &who, dialect_of(request->path), r->handler) ||
           problem_set(p, STATUS_BUSY, NULL, "the server cannot start a thread; try again shortly");
}

void routes_dispatch(void *context, http_request *request) {
    problem *p = &request->problem;
    if (serve(context, request, p)) return;
    buffer out = {0};
    dialect_of(request->path)->write_problem(&out, p);
    exchange_reply_now(context, request, p->status, "application/json", &out);
    buffer_free(&out);
}
