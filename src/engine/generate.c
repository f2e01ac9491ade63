/* The public calls that put work on a model's engine. */
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sized_struct.h"
#include "engine/input.h"
#include "engine/model.h"
#include "engine/request.h"
#include "text/chat/chat.h"
#include "text/reply/rules.h"

void lathe_request_init(const lathe_model *model, lathe_request *request, size_t size) {
    lathe_request defaults = request_defaults(&model->spec.traits);
    /* It fails only for more than 256 bytes, or on kernels older than the C library allows. */
    if (getentropy(&defaults.seed, sizeof defaults.seed) != 0) defaults.seed = 0;
    sized_struct_write(request, size, &defaults, sizeof defaults);
}

void lathe_request_recommend(const lathe_model *model, lathe_request *request) {
    sampling_layer_apply(&model->spec.traits.sampling, request);
}

static lathe_status read_request(const lathe_model *model, const lathe_request *given,
                                 lathe_stream **stream, lathe_request *request,
                                 lathe_error *error) {
    if (stream) *stream = NULL;
    if (!model || !given || !stream)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "model, request and stream must not be NULL");
    *request = request_defaults(&model->spec.traits);
    TRY(sized_struct_read(request, sizeof *request, given, "lathe_request", error));
    if (request->cache_owner >= 0) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "cache_owner must not be negative");
}

static lathe_status check_prompt(const lathe_model *model, const lathe_request *request,
                                 lathe_error *error) {
    return request_check_tokens("prompt", request->prompt, request->prompt_count,
                                model->info.vocabulary, model->info.context, error);
}

static lathe_status require_head(const lathe_model *model, lathe_error *error) {
    if (!model->spec.traits.lacks_head) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED, "this model has no output head: it can only %s",
                model->spec.traits.recipe.pair ? "rerank" : "embed");
}

static lathe_status submit(lathe_model *model, job_order *order, lathe_stream **stream,
                           lathe_error *error) {
    order->adapter = model->adapter;
    return engine_submit(model->engine, order, stream, error);
}

static lathe_status submit_reply(lathe_model *model, job_order *order, lathe_stream **stream,
                                 lathe_error *error) {
    TRY(check_prompt(model, &order->request, error));
    TRY(request_check_sampling(&order->request, model->info.vocabulary, error));
    TRY(request_check_stop_tokens(&order->request, model->tokenizer, error));
    TRY(reply_rules_create(model->language, &order->request, &order->rules, error));
    return submit(model, order, stream, error);
}

lathe_status lathe_generate(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                            lathe_error *error) {
    job_order order = {.kind = JOB_GENERATE};
    TRY(read_request(model, request, stream, &order.request, error));
    TRY(require_head(model, error));
    lathe_token *rendered = NULL;
    if (order.request.chat && !order.request.prompt) {
        TRY(chat_prompt(model->tokenizer, order.request.chat, order.request.schema, &rendered,
                        &order.request.prompt_count, error));
        order.request.prompt = rendered;
    }
    lathe_status status = submit_reply(model, &order, stream, error);
    lathe_free(rendered);
    return status;
}

static lathe_request without_reply(const lathe_token *tokens, size_t count) {
    return (lathe_request){
        .prompt = tokens, .prompt_count = count, .choices = 1, .repeat_penalty = 1};
}

/* A reranker's plan gives its score as an embedding of one float. */
static lathe_status submit_input(lathe_model *model, const lathe_request *given,
                                 lathe_stream **stream, lathe_error *error) {
    TRY(check_prompt(model, given, error));
    if (given->second_start > given->prompt_count || given->unpooled_count >= given->prompt_count)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "second_start and unpooled_count must lie within the prompt");
    job_order order = {.kind = JOB_EMBED,
                       .request = without_reply(given->prompt, given->prompt_count)};
    order.request.no_prefix_reuse = given->no_prefix_reuse || model->spec.traits.is_encoder;
    order.request.cache_owner = given->cache_owner;
    order.request.batch = given->batch;
    order.request.notify = given->notify;
    order.request.notify_context = given->notify_context;
    order.request.second_start = given->second_start;
    order.request.unpooled_count = given->unpooled_count;
    order.request.unit_length = given->unit_length;
    return submit(model, &order, stream, error);
}

lathe_status lathe_embed(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                         lathe_error *error) {
    lathe_request given;
    TRY(read_request(model, request, stream, &given, error));
    TRY(input_require_embedder(model, error));
    return submit_input(model, &given, stream, error);
}

lathe_status lathe_rerank(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                          lathe_error *error) {
    lathe_request given;
    TRY(read_request(model, request, stream, &given, error));
    TRY(input_require_reranker(model, error));
    return submit_input(model, &given, stream, error);
}

lathe_status lathe_logits(lathe_model *model, const lathe_token *tokens, size_t count, size_t first,
                          float *logits, lathe_error *error) {
    if (!model || !logits)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "model and logits must not be NULL");
    TRY(require_head(model, error));
    TRY(request_check_tokens("tokens", tokens, count, model->info.vocabulary, model->info.context,
                             error));
    if (first >= count)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "first is %zu, but must be less than count, %zu",
                    first, count);
    job_order order = {.kind = JOB_LOGITS,
                       .request = without_reply(tokens, count),
                       .logits = logits,
                       .first_logits = (int32_t)first};
    lathe_stream *stream = NULL;
    TRY(submit(model, &order, &stream, error));
    const lathe_error *failure = lathe_stream_next(stream, -1)->error; /* END is its only event */
    lathe_status status = failure ? failure->status : LATHE_OK;
    if (failure && error) *error = *failure;
    lathe_stream_free(stream);
    return status;
}
