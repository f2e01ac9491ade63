#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "plan/step.h"
#include "text/tokenizer/tokenizer.h"

lathe_request request_defaults(const model_traits *traits) {
    lathe_request request = {.size = sizeof request, .max_tokens = -1, .choices = 1};
    sampling_layer own = sampling_layer_of_defaults(DEFAULTS_LATHE);
    sampling_layer_apply(&own, &request);
    sampling_layer_apply(&traits->sampling, &request);
    return request;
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

static lathe_status check_range(const char *name, double value, double lowest, double highest,
                                lathe_error *error) {
    if (value >= lowest && value <= highest) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is %g, but must be from %.10g to %.10g", name,
                value, lowest, highest);
}

static lathe_status check_ranges(const lathe_request *request, lathe_error *error) {
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        const sampling_setting *each = &SAMPLING_SETTINGS[key];
        TRY(check_range(each->name, sampling_value(request, key), each->minimum, each->maximum,
                        error));
    }
    TRY(check_range("choices", request->choices, 1, REQUEST_MAX_CHOICES, error));
    TRY(check_range("top_logprobs", request->top_logprobs, 0, MAX_TOP_LOGPROBS, error));
    TRY(check_range("stop_count", (double)request->stop_count, 0, REQUEST_MAX_STOPS, error));
    TRY(check_range("control_text", request->control_text, 0, LATHE_CONTROL_TEXT_ALL, error));
    return check_range("min_tokens", request->min_tokens, 0,
                       request->max_tokens < 0 ? INT32_MAX : request->max_tokens, error);
}

static lathe_status check_list(const char *name, const void *items, size_t count, size_t most,
                               lathe_error *error) {
    if (count > most)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "%s has %zu items, and the limit is %zu", name,
                    count, most);
    if (count == 0 || items) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is NULL, but its count is not 0", name);
}

static lathe_status check_token_set(const char *name, const lathe_token *tokens, size_t count,
                                    int32_t vocabulary, lathe_error *error) {
    TRY(check_list(name, tokens, count, (size_t)vocabulary, error));
    for (size_t i = 0; i < count; i++) TRY(check_token(name, i, tokens[i], vocabulary, error));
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

static lathe_status check_texts(const char *name, const char *const *texts, size_t count,
                                size_t most, size_t most_bytes, lathe_error *error) {
    TRY(check_list(name, (const void *)texts, count, most, error));
    for (size_t i = 0; i < count; i++)
        if (!texts[i] || !*texts[i] || strlen(texts[i]) > most_bytes || !is_utf8(texts[i]))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "%s[%zu] must be 1 to %zu bytes of UTF-8",
                        name, i, most_bytes);
    return LATHE_OK;
}

lathe_status request_check_stop_tokens(const lathe_request *request,
                                       const lathe_tokenizer *tokenizer, lathe_error *error) {
    bool is_constrained = request->schema || request->regex || request->grammar;
    for (size_t i = 0; is_constrained && i < request->stop_token_count; i++) {
        lathe_token token = request->stop_tokens[i];
        if (!tokenizer_is_control(tokenizer, token) && !tokenizer_is_stop(tokenizer, token))
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "stop_tokens[%zu] is text, and could cut short an answer that must match a "
                        "schema, regex or grammar; leave it out",
                        i);
    }
    return LATHE_OK;
}

lathe_status request_check_sampling(lathe_request *request, int32_t vocabulary,
                                    lathe_error *error) {
    if (request->choices == 0) request->choices = 1;
    if (request->repeat_penalty == 0) request->repeat_penalty = 1;
    if (request->repeat_window < 0) request->repeat_window = -1;
    if (request->typical_p == 0) request->typical_p = 1;
    TRY(check_ranges(request, error));
    if (request->dry_base < 1)
        request->dry_base = (float)SAMPLING_SETTINGS[SAMPLING_DRY_BASE].defaults[DEFAULTS_LATHE];
    if (request->top_k < 0) request->top_k = 0;
    /* Both leave only the likeliest token; dividing by such a temperature could overflow. */
    if (request->top_p == 0 || request->temperature < 1e-6F) request->temperature = 0;
    if (request->chat && request->control_text == LATHE_CONTROL_TEXT_MARKERS)
        request->control_text = LATHE_CONTROL_TEXT_NONE;
    TRY(check_biases(request, vocabulary, error));
    TRY(check_token_set("stop_tokens", request->stop_tokens, request->stop_token_count, vocabulary,
                        error));
    TRY(check_token_set("allowed_tokens", request->allowed_tokens, request->allowed_token_count,
                        vocabulary, error));
    TRY(check_texts("bad_words", request->bad_words, request->bad_word_count, REQUEST_MAX_BAD_WORDS,
                    REQUEST_MAX_BAD_WORD_BYTES, error));
    TRY(check_texts("dry_breakers", request->dry_breakers, request->dry_breaker_count,
                    REQUEST_MAX_BREAKERS, REQUEST_MAX_BREAKER_BYTES, error));
    return check_texts("stops", request->stops, request->stop_count, REQUEST_MAX_STOPS,
                       REQUEST_MAX_STOP_BYTES, error);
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
    clone->chat = clone->tool_name = clone->schema = clone->regex = clone->grammar = NULL;
    clone->stop_tokens = clone->allowed_tokens = NULL;
    clone->bad_words = clone->dry_breakers = NULL;
    clone->stops = stops;
    clone->biases = biases;
    clone->bias_count = bias_count;
    return clone;
}
