/* lathe perplexity: how well a model predicts a text. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "cli/cli.h"

enum { DEFAULT_WINDOW = 2048 };

typedef struct score {
    int64_t count;
    double sum, sum_of_squares; /* of the negative log-probabilities */
} score;

/* The model's BOS token, or -1 if it starts a text with none. */
static lathe_status find_bos(const lathe_tokenizer *tokenizer, lathe_token *bos,
                             lathe_error *error) {
    lathe_token *plain = NULL, *framed = NULL;
    size_t plain_count, framed_count;
    lathe_status status = lathe_tokenize(tokenizer, "a", 1, 0, &plain, &plain_count, error);
    if (status == LATHE_OK)
        status =
            lathe_tokenize(tokenizer, "a", 1, LATHE_TOKENIZE_FRAME, &framed, &framed_count, error);
    bool added = status == LATHE_OK && plain_count && framed_count && framed[0] != plain[0];
    *bos = added ? framed[0] : -1;
    lathe_free(plain);
    lathe_free(framed);
    return status;
}

static lathe_status score_window(lathe_model *model, const lathe_token *tokens, size_t count,
                                 score *total, lathe_error *error) {
    lathe_request request;
    lathe_request_init(model, &request, sizeof request);
    request.prompt = tokens;
    request.prompt_count = count;
    request.max_tokens = 0;
    request.prompt_logprobs = true;
    request.no_prefix_reuse = true;
    lathe_stream *stream;
    TRY(lathe_generate(model, &request, &stream, error));
    const lathe_event *event;
    while ((event = lathe_stream_next(stream, -1))->kind != LATHE_EVENT_END) {
        if (event->kind != LATHE_EVENT_PROMPT_TOKEN) continue;
        total->count++;
        total->sum -= event->logprob;
        total->sum_of_squares += (double)event->logprob * event->logprob;
    }
    lathe_status status = cli_end_status(event, error);
    lathe_stream_free(stream);
    return status;
}

/* Each window starts afresh, with BOS if the model has one. Its first token is not scored. */
static lathe_status score_tokens(lathe_model *model, const lathe_token *tokens, size_t count,
                                 size_t window, score *total, lathe_error *error) {
    lathe_token bos;
    TRY(find_bos(lathe_model_tokenizer(model), &bos, error));
    lathe_token *prompt = malloc(window * sizeof *prompt);
    if (!prompt) return FAIL_MEMORY(error);
    prompt[0] = bos;
    size_t first = bos >= 0, stride = window - first;
    bool show_progress = isatty(STDERR_FILENO);
    lathe_status status = LATHE_OK;
    for (size_t at = 0; at < count && status == LATHE_OK; at += stride) {
        if (show_progress) fprintf(stderr, "\r%zu of %zu tokens", at, count);
        size_t length = (size_t)min64((int64_t)stride, (int64_t)(count - at));
        memcpy(prompt + first, tokens + at, length * sizeof *prompt);
        if (first + length > 1) status = score_window(model, prompt, first + length, total, error);
    }
    if (show_progress) fputs("\r\033[K", stderr);
    free(prompt);
    return status;
}

static void print_score(const score *total, int64_t window, bool json) {
    double count = (double)total->count, mean = total->sum / count, perplexity = exp(mean);
    double variance = fmax(total->sum_of_squares / count - mean * mean, 0);
    double standard_error = perplexity * sqrt(variance / fmax(count - 1, 1));
    printf(json ? "{\"perplexity\": %.6f, \"standard_error\": %.6f, \"tokens\": %" PRId64
                  ", \"window\": %" PRId64 "}\n"
                : "perplexity %.4f +/- %.4f over %" PRId64 " tokens, in windows of %" PRId64 "\n",
           perplexity, standard_error, total->count, window);
}

static lathe_status measure(lathe_model *model, const buffer *text, int64_t window, bool json,
                            lathe_error *error) {
    int32_t context = lathe_model_describe(model)->context;
    if (window > context)
        return FAIL(error, LATHE_ERROR_CONTEXT,
                    "a window of %" PRId64 " tokens exceeds the context of %d; lower --window",
                    window, context);
    if (!window) window = min64(DEFAULT_WINDOW, context);
    lathe_token *tokens;
    size_t count;
    TRY(lathe_tokenize(lathe_model_tokenizer(model), text->data, text->length, 0, &tokens, &count,
                       error));
    score total = {0};
    lathe_status status = score_tokens(model, tokens, count, (size_t)window, &total, error);
    lathe_free(tokens);
    if (status != LATHE_OK) return status;
    if (!total.count)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the text is too short to score; give at least two tokens");
    print_score(&total, window, json);
    return LATHE_OK;
}

typedef struct perplexity_settings {
    int64_t window;
    bool json;
} perplexity_settings;

static lathe_status read_and_measure(cli_model *model, char **operands, const void *context,
                                     lathe_error *error) {
    const perplexity_settings *settings = context;
    int64_t window = settings->window ? settings->window : model->flags.context;
    buffer text = {0};
    lathe_status status =
        cli_read_text(strcmp(*operands, "-") == 0 ? NULL : *operands, &text, error);
    if (status == LATHE_OK) status = cli_model_load(model, error);
    if (status == LATHE_OK) status = measure(model->loaded, &text, window, settings->json, error);
    buffer_free(&text);
    return status;
}

int command_perplexity(int argc, char **argv) {
    perplexity_settings settings = {0};
    const cli_option options[] = {
        {"window", "N", "tokens in a window (default: --context if given, or 2048)",
         .integer = &settings.window, .minimum = 2, .maximum = INT32_MAX},
        {"json", NULL, "print a JSON object", .flag = &settings.json},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL FILE",
        .summary = "Measures how well the model predicts the text in FILE (- for standard input).\n"
                   "Lower is better. The text is cut into windows that do not overlap.",
        .options = options,
        .adapts = true,
    };
    return cli_model_command(syntax, argc, argv, read_and_measure, &settings);
}
