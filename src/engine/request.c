#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "plan/step.h"

lathe_request request_defaults(const model_traits *traits) {
    return (lathe_request){.size = sizeof(lathe_request),
                           .max_tokens = -1,
                           .choices = 1,
                           .temperature = traits->temperature,
                           .top_k = traits->top_k,
                           .top_p = traits->top_p,
                           .min_p = traits->min_p,
                           .repeat_penalty = traits->repeat_penalty,
                           .repeat_window = -1};
}

static lathe_status check_token(const char *name, size_t index, lathe_token token,
                                int32_t vocabulary, lathe_error *error) {
    if (token >= 0 && token < vocabulary) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "%s[%zu] names token %d, but the model's tokens run from 0 to %d", name, index,
                token, vocabulary - 1);
}

lathe_status request_check_tokens(const char *name, const lathe_token *tokens, size_t count,
                                  int32_t vocabulary, int32_t context, lathe_error *error) {
    if (!tokens || count == 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is empty: give at least one token", name);
    if (count > (size_t)context)
        return FAIL(error, LATHE_ERROR_CONTEXT,
                    "the prompt has %zu tokens, but the context holds %d: shorten the prompt, or "
                    "load the model with a larger context",
                    count, context);
    for (size_t i = 0; i < count; i++) TRY(check_token(name, i, tokens[i], vocabulary, error));
    return LATHE_OK;
}

static lathe_status check_ranges(const lathe_request *request, lathe_error *error) {
    const struct {
        const char *name;
        double value, lowest, highest;
    } fields[] = {
        {"choices", request->choices, 1, REQUEST_MAX_CHOICES},
        {"temperature", request->temperature, 0, 1000},
        {"top_k", request->top_k, 0, INT32_MAX},
        {"top_p", request->top_p, 0, 1},
        {"min_p", request->min_p, 0, 1},
        {"repeat_penalty", request->repeat_penalty, 0.001, 1000},
        {"presence_penalty", request->presence_penalty, -1000, 1000},
        {"frequency_penalty", request->frequency_penalty, -1000, 1000},
        {"top_logprobs", request->top_logprobs, 0, MAX_TOP_LOGPROBS},
        {"stop_count", (double)request->stop_count, 0, REQUEST_MAX_STOPS},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!(fields[i].value >= fields[i].lowest && fields[i].value <= fields[i].highest))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is %g, but must be from %.10g to %.10g",
                        fields[i].name, fields[i].value, fields[i].lowest, fields[i].highest);
    return LATHE_OK;
}

static lathe_status check_biases(const lathe_request *request, int32_t vocabulary,
                                 lathe_error *error) {
    if (request->bias_count > (size_t)vocabulary)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "bias_count is %zu, but the model has %d tokens",
                    request->bias_count, vocabulary);
    if (request->bias_count > 0 && !request->biases)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "biases is NULL, but bias_count is not 0");
    for (size_t i = 0; i < request->bias_count; i++) {
        TRY(check_token("biases", i, request->biases[i].token, vocabulary, error));
        if (!(request->biases[i].bias < INFINITY))
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "biases[%zu] is %g: give a finite number, or minus infinity to ban a token",
                        i, request->biases[i].bias);
    }
    return LATHE_OK;
}

static bool is_utf8(const char *text) {
    return utf8proc_decompose((const utf8proc_uint8_t *)text, 0, NULL, 0, UTF8PROC_NULLTERM) >= 0;
}

static lathe_status check_stops(const lathe_request *request, lathe_error *error) {
    if (request->stop_count > 0 && !request->stops)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "stops is NULL, but stop_count is not 0");
    for (size_t i = 0; i < request->stop_count; i++) {
        const char *stop = request->stops[i];
        if (!stop || !*stop || strlen(stop) > REQUEST_MAX_STOP_BYTES || !is_utf8(stop))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "stops[%zu] must be 1 to %d bytes of UTF-8", i,
                        REQUEST_MAX_STOP_BYTES);
    }
    return LATHE_OK;
}

lathe_status request_check_sampling(lathe_request *request, int32_t vocabulary,
                                    lathe_error *error) {
    if (request->choices == 0) request->choices = 1;
    if (request->repeat_penalty == 0) request->repeat_penalty = 1;
    TRY(check_ranges(request, error));
    /* Both leave only the likeliest token; dividing by such a temperature could overflow. */
    if (request->top_p == 0 || request->temperature < 1e-6F) request->temperature = 0;
    TRY(check_biases(request, vocabulary, error));
    return check_stops(request, error);
}

lathe_request *request_clone(const lathe_request *request, const model_traits *traits) {
    size_t bias_count = request->bias_count + (size_t)traits->suppressed_count;
    size_t bytes = sizeof *request + request->stop_count * sizeof *request->stops +
                   bias_count * sizeof *request->biases;
    for (size_t i = 0; i < request->stop_count; i++) bytes += strlen(request->stops[i]) + 1;
    lathe_request *clone = malloc(bytes);
    if (!clone) return NULL;

    const char **stops = (const char **)(clone + 1);
    lathe_logit_bias *biases = (lathe_logit_bias *)(stops + request->stop_count);
    char *text = (char *)(biases + bias_count);
    for (size_t i = 0; i < request->bias_count; i++) biases[i] = request->biases[i];
    for (int32_t i = 0; i < traits->suppressed_count; i++)
        biases[request->bias_count + i] = (lathe_logit_bias){traits->suppressed[i], -INFINITY};
    for (size_t i = 0; i < request->stop_count; i++) {
        stops[i] = text;
        text = stpcpy(text, request->stops[i]) + 1;
    }
    *clone = *request;
    clone->prompt = NULL;
    clone->chat = clone->tool_name = clone->schema = clone->regex = NULL;
    clone->stops = stops;
    clone->biases = biases;
    clone->bias_count = bias_count;
    return clone;
}
