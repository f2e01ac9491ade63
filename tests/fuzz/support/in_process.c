#include "in_process.h"

#include <semaphore.h>
#include <string.h>

#include "base/common.h"
#include "fuzz.h"
#include "server/api/dialects.h"
#include "server/metrics.h"
#include "server/models/model_pool.h"

/* Those that read a body, but for pulling and deleting. */
static const struct {
    const char *path;
    const dialect *speaks;
    exchange_handler *handler;
} ROUTES[] = {
    {"/tokenize", &OPENAI_DIALECT, tokens_tokenize},
    {"/detokenize", &OPENAI_DIALECT, tokens_detokenize},
    {"/v1/chat/completions", &OPENAI_DIALECT, openai_chat},
    {"/v1/completions", &OPENAI_DIALECT, openai_completions},
    {"/v1/embeddings", &OPENAI_DIALECT, openai_embeddings},
    {"/rerank", &OPENAI_DIALECT, rerank_documents},
    {"/v1/responses", &OPENAI_DIALECT, responses_create},
    {"/v1/responses/input_tokens", &OPENAI_DIALECT, responses_count_tokens},
    {"/v1/messages", &ANTHROPIC_DIALECT, anthropic_messages},
    {"/v1/messages/count_tokens", &ANTHROPIC_DIALECT, anthropic_count_tokens},
    {"/api/chat", &OLLAMA_DIALECT, ollama_chat},
    {"/api/generate", &OLLAMA_DIALECT, ollama_generate},
    {"/api/embed", &OLLAMA_DIALECT, ollama_embed},
    {"/api/embeddings", &OLLAMA_DIALECT, ollama_embeddings},
    {"/completion", &OPENAI_DIALECT, llama_server_completion},
    {"/infill", &OPENAI_DIALECT, llama_server_infill},
    {"/embedding", &OPENAI_DIALECT, llama_server_embeddings},
    {"/apply-template", &OPENAI_DIALECT, tokens_apply_template},
    {"/props", &OPENAI_DIALECT, llama_server_props},
    {"/api/show", &OLLAMA_DIALECT, ollama_show},
};

static lathe_model_files files = {.size = sizeof files};
static hub_model served = {.name = "m", .files = &files};
static const server_options OPTIONS = {
    .served = &served,
    .served_count = 1,
    .max_loaded = 1,
    .keep_alive_seconds = -1,
    .model = {.size = sizeof(lathe_model_options),
              .device = "cpu",
              .threads = 1,
              .context = 2048,
              .kv_tokens = 8192,
              .max_running = 4},
};
static service shared = {.options = &OPTIONS};

typedef struct call {
    exchange x; /* first, so that the two pointers convert */
    sem_t news;
    int patience;
    buffer sent;
} call;

bool exchange_is_wanted(exchange *x) {
    return ((call *)x)->patience-- > 0 ||
           problem_set(&x->problem, STATUS_CLIENT_LEFT, NULL, "the client left");
}

void exchange_notify(void *context) { sem_post(&((call *)context)->news); }

static void send_output(call *c) {
    buffer_append(&c->sent, c->x.out.data, c->x.out.length);
    buffer_free(&c->x.out);
}

void exchange_wait(exchange *x, exchange_relay *relay, void *context) {
    sem_wait(&((call *)x)->news);
    if (relay) relay(context);
    if (x->streaming && !x->out.failed) send_output((call *)x);
}

bool exchange_flush(exchange *x) {
    if (x->out.failed || x->ignored.failed) problem_out_of_memory(&x->problem);
    if (x->problem.status) return false;
    x->streaming = true;
    send_output((call *)x);
    return exchange_is_wanted(x);
}

void in_process_start(const char *model_path) {
    const char *empty = fuzz_folder();
    setenv("LATHE_HOME", empty, 1);
    setenv("OLLAMA_MODELS", empty, 1);
    setenv("HF_HOME", empty, 1);
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("LATHE_OLLAMA_REGISTRY", "off", 1);
    files.path = model_path;
    shared.metrics = metrics_new();
    shared.pool = model_pool_new(&OPTIONS);
    REQUIRE(shared.metrics && shared.pool);
}

void in_process_stop(void) {
    model_pool_free(shared.pool);
    metrics_free(shared.metrics);
}

static bool is_for(const char *request, size_t length, const char *path) {
    size_t end = strlen(path);
    return length > end && memcmp(request, path, end) == 0 && request[end] == ' ';
}

answer in_process_call(const char *request, size_t length, int patience) {
    size_t route = 0;
    while (!is_for(request, length, ROUTES[route].path))
        if (++route == COUNT_OF(ROUTES)) return (answer){0};
    const char *path = ROUTES[route].path, *body = request + strlen(path) + 1;
    length -= strlen(path) + 1;
    call c = {.x = {.service = &shared,
                    .client.manages_models = true,
                    .path = path,
                    .body = {.problem = &c.x.problem, .ignored = &c.x.ignored},
                    .arrived = seconds_now(),
                    .flushed = seconds_now()},
              .patience = patience};
    exchange *x = &c.x;
    REQUIRE(sem_init(&c.news, 0, 0) == 0);
    if (!length || fields_parse(&x->body, body, length)) ROUTES[route].handler(x);
    json_object_put(x->body.object);
    exchange_conclude(x, ROUTES[route].speaks);
    bool is_lost = x->out.failed;
    send_output(&c);
    c.sent.failed |= is_lost;
    /* It becomes a header. */
    REQUIRE(!x->ignored.length || !strpbrk(x->ignored.data, "\r\n"));
    buffer_free(&x->ignored);
    sem_destroy(&c.news);
    answer result = {x->problem.status ? x->problem.status : STATUS_OK, x->streaming, c.sent, ""};
    memcpy(result.problem, x->problem.message, sizeof result.problem);
    return result;
}

void in_process_unload(void) { model_pool_unload(shared.pool, &served); }

bool in_process_is_idle(void) {
    static model_status models[MODEL_POOL_LIMIT];
    return model_pool_list(shared.pool, models) == 0 || models[0].users == 0;
}
