/* lathe bench: times the path that requests take.
 *
 * Timed tokens are always computed afresh. With --depth, each sequence's history is put in the
 * prefix cache beforehand, which is the one way to start the clock at that depth. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/common.h"
#include "base/error.h"
#include "cli/cli.h"

enum { BATCH_LIMIT = 1024, REPEAT_LIMIT = 1000, TOKEN_LIMIT = 1 << 24 };

typedef struct bench_settings {
    int64_t prompt, generate, depth, repeat;
    cli_integers batches;
    bool json, no_graphs;
} bench_settings;

typedef struct bench_sequence {
    lathe_stream *stream; /* NULL once it has ended */
    double submitted;
    double *token_times; /* [token_count], on the clock of seconds_now */
    int64_t token_count;
    int64_t computed; /* prompt tokens that did not come from the cache */
} bench_sequence;

/* One batch of requests, from submission to the last token. */
typedef struct bench_round {
    lathe_model *model;
    int batch;
    int64_t depth;       /* prompt tokens that are the same in every round */
    int64_t fresh;       /* prompt tokens after those, which no round has seen */
    int64_t reply;       /* tokens to generate */
    uint64_t random;     /* state of the generator of fresh tokens */
    lathe_token *prompt; /* [depth + fresh] */
    double *times;       /* [batch][reply] */
    bench_sequence sequences[BATCH_LIMIT];
} bench_round;

static lathe_token random_token(uint64_t *state, int32_t vocabulary) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (lathe_token)((*state >> 33) % (uint64_t)vocabulary);
}

static lathe_status submit(bench_round *round, int index, lathe_error *error) {
    int32_t vocabulary = lathe_model_describe(round->model)->vocabulary;
    uint64_t history = (uint64_t)index + 1; /* each sequence reads a history of its own */
    for (int64_t i = 0; i < round->depth + round->fresh; i++)
        round->prompt[i] = random_token(i < round->depth ? &history : &round->random, vocabulary);
    lathe_request request = {
        .size = sizeof request,
        .prompt = round->prompt,
        .prompt_count = (size_t)(round->depth + round->fresh),
        .max_tokens = (int32_t)round->reply,
        .choices = 1,
        .top_p = 1,
        .repeat_penalty = 1,
        .ignore_stop_tokens = true,
        .no_prefix_reuse = round->depth == 0,
    };
    bench_sequence *sequence = &round->sequences[index];
    *sequence = (bench_sequence){.submitted = seconds_now(),
                                 .token_times = round->times + index * round->reply};
    return lathe_generate(round->model, &request, &sequence->stream, error);
}

/* Times come from the engine's stamps, so it does not matter how late an event is read. */
static lathe_status drain(bench_sequence *sequence, int timeout_ms, lathe_error *error) {
    for (const lathe_event *event; (event = lathe_stream_next(sequence->stream, timeout_ms));
         timeout_ms = 0) {
        if (event->kind == LATHE_EVENT_TOKEN)
            sequence->token_times[sequence->token_count++] =
                sequence->submitted + event->queue_seconds + event->prompt_seconds +
                event->generation_seconds;
        if (event->kind != LATHE_EVENT_END) continue;
        sequence->computed = event->prompt_tokens - event->cached_tokens;
        lathe_status status = cli_end_status(event, error);
        lathe_stream_free(sequence->stream);
        sequence->stream = NULL;
        return status;
    }
    return LATHE_OK;
}

static lathe_status run_requests(bench_round *round, lathe_error *error) {
    for (int i = 0; i < round->batch; i++) TRY(submit(round, i, error));
    for (bool running = true; running;) {
        running = false;
        for (int i = 0; i < round->batch; i++) {
            if (!round->sequences[i].stream) continue;
            TRY(drain(&round->sequences[i], running ? 0 : 100, error)); /* sleep on the first */
            running = true;
        }
    }
    return LATHE_OK;
}

static lathe_status run_round(bench_round *round, int64_t fresh, int64_t reply,
                              lathe_error *error) {
    round->fresh = fresh;
    round->reply = reply;
    free(round->prompt);
    free(round->times);
    round->prompt = calloc((size_t)(round->depth + fresh), sizeof *round->prompt);
    round->times = calloc((size_t)(round->batch * reply), sizeof *round->times);
    if (!round->prompt || !round->times) return FAIL_MEMORY(error);
    lathe_status status = run_requests(round, error);
    for (int i = 0; i < round->batch; i++) {
        lathe_stream_free(round->sequences[i].stream);
        round->sequences[i].stream = NULL;
    }
    return status;
}

static lathe_status time_prompt(bench_round *round, int64_t tokens, double *rate,
                                lathe_error *error) {
    TRY(run_round(round, tokens, 1, error));
    double end = 0, computed = 0;
    for (int i = 0; i < round->batch; i++) {
        end = fmax(end, round->sequences[i].token_times[0]);
        computed += (double)round->sequences[i].computed;
    }
    *rate = computed / (end - round->sequences[0].submitted);
    return LATHE_OK;
}

/* Counts up to `most` of the steps between the last sequence's first token and the first
 * sequence's last: in those, the whole batch decodes and nothing else runs. */
static int64_t whole_steps(const bench_round *round, int64_t most, double *seconds) {
    double start = 0, end = INFINITY;
    for (int i = 0; i < round->batch; i++) {
        const bench_sequence *sequence = &round->sequences[i];
        if (!sequence->token_count) return 0;
        start = fmax(start, sequence->token_times[0]);
        end = fmin(end, sequence->token_times[sequence->token_count - 1]);
    }
    const double *times = round->sequences[0].token_times;
    int64_t count = round->sequences[0].token_count, first = 0, steps = 0;
    while (first + 1 < count && times[first] < start) first++;
    while (steps < most && first + steps + 1 < count && times[first + steps + 1] <= end) steps++;
    *seconds = times[first + steps] - times[first];
    return steps;
}

/* Sequences join the batch over a few steps, so each must outlast the timed ones by as many. */
static int64_t spare_tokens(int batch) { return batch > 1 ? 4 + batch / 4 : 0; }

static lathe_status time_generation(bench_round *round, int64_t tokens, double *rate,
                                    lathe_error *error) {
    int64_t room = lathe_model_describe(round->model)->context - round->depth - 1;
    int64_t spare = spare_tokens(round->batch);
    for (int attempt = 0; attempt < 6; attempt++, spare *= 2) {
        TRY(run_round(round, 1, min64(1 + tokens + spare, room), error));
        double seconds = 0;
        int64_t steps = whole_steps(round, tokens, &seconds);
        if (steps == tokens || (steps > 0 && round->reply == room)) {
            *rate = (double)(steps * round->batch) / seconds;
            return LATHE_OK;
        }
    }
    return FAIL(error, LATHE_ERROR_MEMORY,
                "%d sequences never decoded together for %" PRId64 " steps; lower --batch",
                round->batch, tokens);
}

static int compare_rates(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_row(const bench_round *round, const bench_settings *settings, bool generation,
                      const double *sorted, buffer *json) {
    const lathe_model_info *info = lathe_model_describe(round->model);
    const char *test = generation ? "generate" : "prompt";
    int64_t tokens = generation ? settings->generate : settings->prompt, count = settings->repeat;
    double median = (sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
    double mean_length = (double)round->depth + (double)tokens / 2;
    double bytes_per_second = median * ((double)info->weight_bytes_per_step / round->batch +
                                        (double)info->kv_bytes_per_token * mean_length);
    if (!settings->json) {
        printf("%-8s %7" PRId64 " %6d %7" PRId64 " %11.2f %10.2f %10.2f", test, tokens,
               round->batch, round->depth, median, sorted[0], sorted[count - 1]);
        if (generation) printf(" %10.2f", bytes_per_second / 1e9);
        putchar('\n');
        fflush(stdout);
        return;
    }
    buffer_printf(json,
                  "%s\n  {\"test\": \"%s\", \"tokens\": %" PRId64
                  ", \"batch\": %d, \"depth\": %" PRId64
                  ", \"tokens_per_second\": %.3f, \"slowest\": %.3f, \"fastest\": %.3f, "
                  "\"threads\": %d",
                  json->length ? "," : "", test, tokens, round->batch, round->depth, median,
                  sorted[0], sorted[count - 1], info->threads);
    if (generation) buffer_printf(json, ", \"bytes_per_second\": %.0f", bytes_per_second);
    buffer_append_string(json, "}");
}

static lathe_status run_test(bench_round *round, const bench_settings *settings, bool generation,
                             buffer *json, lathe_error *error) {
    double rates[1 + REPEAT_LIMIT] = {0}; /* the first is the warm-up, and is thrown away */
    for (int64_t i = 0; i <= settings->repeat; i++)
        TRY(generation ? time_generation(round, settings->generate, &rates[i], error)
                       : time_prompt(round, settings->prompt, &rates[i], error));
    qsort(rates + 1, (size_t)settings->repeat, sizeof *rates, compare_rates);
    print_row(round, settings, generation, rates + 1, json);
    return LATHE_OK;
}

static int64_t longest_sequence(const bench_settings *settings) {
    return settings->depth + max64(settings->prompt + 1, settings->generate + 2);
}

static lathe_status run_tests(bench_round *round, const bench_settings *settings, buffer *json,
                              lathe_error *error) {
    int32_t context = lathe_model_describe(round->model)->context;
    if (longest_sequence(settings) > context)
        return FAIL(error, LATHE_ERROR_CONTEXT,
                    "the test needs %" PRId64 " tokens but the context holds %d; lower --prompt, "
                    "--generate or --depth",
                    longest_sequence(settings), context);
    if (!settings->json)
        puts("test      tokens  batch   depth    tokens/s    slowest    fastest  GB/s read");
    for (int i = 0; i < settings->batches.count; i++) {
        round->batch = (int)settings->batches.items[i];
        if (settings->prompt) TRY(run_test(round, settings, false, json, error));
        if (settings->generate) TRY(run_test(round, settings, true, json, error));
    }
    if (json->failed) return FAIL_MEMORY(error);
    if (settings->json) printf("[%s\n]\n", json->length ? json->data : "");
    return LATHE_OK;
}

static lathe_status load_and_run(cli_model *model, char **operands, const void *context,
                                 lathe_error *error) {
    (void)operands;
    const bench_settings *settings = context;
    int largest = 1;
    for (int i = 0; i < settings->batches.count; i++)
        largest = (int)max64(largest, settings->batches.items[i]);
    model->options.log = cli_log;
    model->options.no_lookup = true;
    model->options.no_draft_head = true;
    model->options.no_graphs = settings->no_graphs;
    model->options.max_running = model->options.max_waiting = largest;
    /* With room for spare tokens and for each sequence's last, part-filled block. */
    model->options.kv_tokens = largest * (longest_sequence(settings) + spare_tokens(largest) + 256);
    TRY(cli_model_load(model, error));

    bench_round round = {.model = model->loaded, .depth = settings->depth};
    buffer json = {0};
    lathe_status status = run_tests(&round, settings, &json, error);
    buffer_free(&json);
    free(round.prompt);
    free(round.times);
    return status;
}

int command_bench(int argc, char **argv) {
    bench_settings settings = {.prompt = 512, .generate = 128, .repeat = 3, .batches = {{1}, 1}};
    const cli_option options[] = {
        {"prompt", "N", "tokens in the prompt test; 0 skips it (default: 512)",
         .integer = &settings.prompt, .maximum = TOKEN_LIMIT},
        {"generate", "N", "tokens in the generation test; 0 skips it (default: 128)",
         .integer = &settings.generate, .maximum = TOKEN_LIMIT},
        {"batch", "N,N...", "sequences at once (default: 1)", .integers = &settings.batches,
         .minimum = 1, .maximum = BATCH_LIMIT},
        {"depth", "N", "tokens already in each sequence (default: 0)", .integer = &settings.depth,
         .maximum = TOKEN_LIMIT},
        {"repeat", "N", "timed runs, after one warm-up (default: 3)", .integer = &settings.repeat,
         .minimum = 1, .maximum = REPEAT_LIMIT},
        {"no-graphs", NULL, "on a GPU, launch each kernel directly", .flag = &settings.no_graphs},
        {"json", NULL, "print a JSON array", .flag = &settings.json},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary = "Times prompt processing and greedy generation on the path that `serve` uses.\n"
                   "Each rate is the median of the runs, summed over the batch.",
        .options = options,
    };
    return cli_model_command(syntax, argc, argv, load_and_run, &settings);
}
