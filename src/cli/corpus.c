#include "cli/corpus.h"

#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "base/thread_pool.h"
#include "cli/progress.h"
#include "server/json_writer.h"

/* One half of the ring is read and tokenized while the engine works on the other. */
enum { HALF_TEXTS = 256, RING_TEXTS = 2 * HALF_TEXTS, HALF_BYTES = 16 << 20 };

typedef struct slot {
    record source;
    lathe_input *input;
    lathe_error failure; /* of tokenizing, if there is no input */
    lathe_stream *stream;
} slot;

typedef struct corpus {
    const corpus_job *job;
    lathe_model *model;
    lathe_input_options options;
    thread_pool *threads;
    record_reader reader;
    results out;
    progress_bar bar;
    slot *ring;                     /* [RING_TEXTS] */
    size_t read, queued, done, cut; /* texts */
} corpus;

void corpus_list_options(corpus_settings *s, cli_option options[CORPUS_OPTION_COUNT]) {
    static const char *const formats[] = {"lines", "jsonl", NULL};
    const cli_option list[CORPUS_OPTION_COUNT] = {
        {"output", "FILE", "write there: JSON lines, or an array if it ends with .npy", 'o',
         .text = &s->output},
        {"format", "NAME", "of the input (default: jsonl if it starts with a brace)",
         .text = &s->format, .choices = formats},
        {"field", "NAME", "the JSON member that holds the text (default: text)", .text = &s->field},
        {"prompt-name", "NAME", "use this prompt of the model's, such as query",
         .text = &s->prompt_name},
        {"prompt", "TEXT", "use this prompt of your own", .text = &s->prompt},
        {"max-tokens", "N", "of one input (default: the model's own)", .integer = &s->max_tokens,
         .minimum = 1, .maximum = INT32_MAX},
        {"no-truncate", NULL, "fail on a longer input, instead of cutting it",
         .flag = &s->no_truncate},
    };
    memcpy(options, list, sizeof list);
}

void corpus_write_opening(buffer *line, const corpus_item *item) {
    json_write(line, "{'index':%lld,", (long long)item->index);
    if (item->source->id) {
        json_write(line, "'id':");
        json_write_value(line, item->source->id);
        json_write(line, ",");
    }
    if (item->cut_count) json_write(line, "'truncated_tokens':%lld,", (long long)item->cut_count);
}

static slot *slot_at(const corpus *c, size_t index) { return &c->ring[index % RING_TEXTS]; }

static void slot_free(slot *s) {
    lathe_stream_free(s->stream);
    lathe_free(s->input);
    record_free(&s->source);
    *s = (slot){0};
}

static lathe_status blame(const corpus *c, const slot *s, lathe_status status, lathe_error *error) {
    if (status != LATHE_OK) error_prefix(error, "%s, line %zu", c->reader.name, s->source.line);
    return status;
}

static lathe_status make_input(const corpus *c, const buffer *text, lathe_input **input,
                               lathe_error *error) {
    const char *query = c->job->query;
    return query ? lathe_rerank_input(c->model, query, strlen(query), text->data, text->length,
                                      &c->options, input, error)
                 : lathe_embed_input(c->model, text->data, text->length, &c->options, input, error);
}

static void tokenize(void *context, int64_t task, int thread) {
    (void)thread;
    const corpus *c = context;
    slot *s = slot_at(c, c->queued + (size_t)task);
    make_input(c, &s->source.text, &s->input, &s->failure);
}

static lathe_status take_oldest(corpus *c, lathe_error *error) {
    slot *s = slot_at(c, c->done);
    corpus_item item = {&s->source, c->done, s->input->cut_count, NULL};
    while ((item.event = lathe_stream_next(s->stream, -1))->kind != LATHE_EVENT_END)
        if (item.event->kind == LATHE_EVENT_EMBEDDING || item.event->kind == LATHE_EVENT_SCORE)
            TRY(c->job->take(c->job->context, &item, &c->out, error));
    TRY(blame(c, s, cli_end_status(item.event, error), error));
    c->cut += item.cut_count > 0;
    c->done++;
    slot_free(s);
    if (c->done % 16 == 0) {
        char name[32];
        snprintf(name, sizeof name, "%zu texts", c->done);
        double share = (double)c->done / (double)c->read;
        progress_show_count(&c->bar, name, (uint64_t)(share * (double)c->reader.bytes_read),
                            c->reader.bytes);
    }
    return LATHE_OK;
}

static lathe_status queue_next(corpus *c, lathe_error *error) {
    slot *s = slot_at(c, c->queued);
    if (!s->input) return blame(c, s, (*error = s->failure).status, error);
    lathe_request request;
    lathe_request_init(c->model, &request, sizeof request);
    lathe_request_set_input(&request, s->input);
    request.unit_length = c->job->unit_length;
    lathe_status status;
    while ((status = (c->job->query ? lathe_rerank : lathe_embed)(c->model, &request, &s->stream,
                                                                  error)) == LATHE_ERROR_BUSY &&
           c->done < c->queued)
        TRY(take_oldest(c, error));
    c->queued++;
    return blame(c, s, status, error);
}

static lathe_status read_half(corpus *c, bool *has_ended, lathe_error *error) {
    for (size_t bytes = 0; c->read - c->queued < HALF_TEXTS && bytes < HALF_BYTES; c->read++) {
        record *next = &slot_at(c, c->read)->source;
        TRY(records_next(&c->reader, next, error));
        *has_ended = !next->line;
        if (*has_ended) break;
        bytes += next->text.length;
    }
    return LATHE_OK;
}

static lathe_status run_all(corpus *c, lathe_error *error) {
    for (bool has_ended = false; !has_ended;) {
        size_t earlier = c->queued;
        TRY(read_half(c, &has_ended, error));
        thread_pool_run(c->threads, (int64_t)(c->read - c->queued), tokenize, c);
        while (c->queued < c->read) TRY(queue_next(c, error));
        while (c->done < (has_ended ? c->queued : earlier)) TRY(take_oldest(c, error));
    }
    return c->job->finish ? c->job->finish(c->job->context, &c->out, error) : LATHE_OK;
}

static lathe_status start(corpus *c, cli_model *model, lathe_error *error) {
    TRY(records_open(&c->reader, c->job->path, error));
    TRY(results_open(&c->out, c->job->settings->output, error));
    TRY(cli_model_load(model, error));
    c->model = model->loaded;
    /* The wrong kind of model, or a prompt that it lacks, is no fault of the first line. */
    lathe_input *trial;
    TRY(make_input(c, &(buffer){0}, &trial, error));
    lathe_free(trial);
    const lathe_model_info *info = lathe_model_describe(c->model);
    if (c->job->dimensions > info->width)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "--dimensions must be at most %d, the model's width", info->width);
    if (!c->job->query) c->out.columns = c->job->dimensions ? (int)c->job->dimensions : info->width;
    c->bar = progress_start();
    c->bar.on_terminal &= !isatty(fileno(c->out.file));
    c->bar.began = seconds_now();
    c->ring = calloc(RING_TEXTS, sizeof *c->ring);
    if (!c->ring) return FAIL_MEMORY(error);
    return thread_pool_create((int)max64(info->threads, 1), &c->threads, error);
}

lathe_status corpus_run(cli_model *model, const corpus_job *job, lathe_error *error) {
    const corpus_settings *s = job->settings;
    corpus c = {.job = job,
                .reader = {.format = s->format, .field = s->field},
                .options = {.size = sizeof c.options,
                            .prompt_name = s->prompt_name,
                            .prompt = s->prompt,
                            .max_tokens = (int32_t)s->max_tokens,
                            .truncate = !s->no_truncate}};
    lathe_status status = start(&c, model, error);
    if (status == LATHE_OK) status = run_all(&c, error);
    progress_erase(&c.bar);
    if (status == LATHE_OK && c.cut)
        cli_note("warning: %zu of %zu texts were too long for the model, and lost their ends",
                 c.cut, c.done);
    for (size_t i = 0; c.ring && i < RING_TEXTS; i++) slot_free(&c.ring[i]);
    free(c.ring);
    thread_pool_free(c.threads);
    records_close(&c.reader);
    return results_close(&c.out, status, error);
}
