#include "server/log.h"

#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/message.h"
#include "server/json_writer.h"

enum { PATIENCE_MILLISECONDS = 200 }; /* for a reader that was keeping up */

/* Of standard error, which the whole process shares. */
static struct {
    pthread_mutex_t lock;
    long long dropped; /* lines, since one was last written */
    bool is_mid_line;
} output = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- Writing ---- */

/* A pipe that is ready takes PIPE_BUF bytes without blocking. */
static bool write_without_blocking(const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        struct pollfd ready = {.fd = STDERR_FILENO, .events = POLLOUT};
        if (poll(&ready, 1, output.dropped ? 0 : PATIENCE_MILLISECONDS) != 1) return false;
        ssize_t written = write(STDERR_FILENO, text + at, min64((int64_t)(length - at), PIPE_BUF));
        if (written <= 0) return false;
        at += (size_t)written;
        output.is_mid_line = text[at - 1] != '\n';
    }
    return true;
}

static bool write_line(const buffer *line) {
    return !line->failed && (!output.is_mid_line || write_without_blocking("\n", 1)) &&
           write_without_blocking(line->data, line->length);
}

static void begin_line(const log_options *options, buffer *line, const char *level) {
    if (!options->is_json) {
        buffer_append_string(line, "lathe:");
        return;
    }
    json_write(line, "{'time':");
    json_write_time(line, time(NULL));
    json_write(line, ",'level':%s", level);
}

static void end_line(const log_options *options, buffer *line) {
    if (!line->failed) message_make_printable(line->data);
    buffer_append_string(line, options->is_json ? "}\n" : "\n");
}

static buffer message_line(const log_options *options, bool is_warning, const char *text) {
    buffer line = {0};
    begin_line(options, &line, is_warning ? "warning" : "info");
    if (options->is_json)
        json_write(&line, ",'message':%s", text);
    else
        buffer_printf(&line, " %s%s", is_warning ? "warning: " : "", text);
    end_line(options, &line);
    return line;
}

static bool tell_of_dropped(const log_options *options) {
    char text[80];
    snprintf(text, sizeof text, "%lld lines of the log could not be written", output.dropped);
    buffer line = message_line(options, true, text);
    if (write_line(&line)) output.dropped = 0;
    buffer_free(&line);
    return !output.dropped;
}

static void send_line(const log_options *options, buffer *line) {
    pthread_mutex_lock(&output.lock);
    if ((output.dropped && !tell_of_dropped(options)) || !write_line(line)) output.dropped++;
    pthread_mutex_unlock(&output.lock);
    buffer_free(line);
}

void log_message(void *context, bool is_warning, const char *line) {
    buffer whole = message_line(context, is_warning, line);
    send_line(context, &whole);
}

/* ---- A request's line ---- */

/* Text has the same fields as JSON, as name=value. */
typedef struct record_line {
    buffer text;
    bool is_json;
} record_line;

static buffer *field(record_line *line, const char *name) {
    buffer_printf(&line->text, line->is_json ? ",\"%s\":" : " %s=", name);
    return &line->text;
}

static void add_text(record_line *line, const char *name, const char *text) {
    if (text && *text) json_write(field(line, name), "%s", text);
}

static void add_count(record_line *line, const char *name, long long count) {
    json_write(field(line, name), "%lld", count);
}

static void add_seconds(record_line *line, const char *name, double seconds) {
    if (seconds >= 0.0005) buffer_printf(field(line, name), "%.3f", seconds);
}

static void add_work(record_line *line, const request_work *work) {
    const usage *used = &work->usage;
    add_text(line, "model", work->model);
    if (used->prompt_tokens) {
        add_count(line, "prompt_tokens", used->prompt_tokens);
        add_count(line, "cached_tokens", used->cached_tokens);
        add_count(line, "generated_tokens", used->generated_tokens);
    }
    if (used->truncated_tokens) add_count(line, "truncated_tokens", used->truncated_tokens);
    if (used->truncated_items) add_count(line, "truncated_messages", used->truncated_items);
    add_text(line, "finish", work->finish);
    add_seconds(line, "load_seconds", used->load_seconds);
    add_seconds(line, "queue_seconds", work->queue_seconds);
    add_seconds(line, "prompt_seconds", used->prompt_seconds);
    add_seconds(line, "first_token_seconds", work->first_token_seconds);
    add_seconds(line, "generation_seconds", used->generation_seconds);
}

/* Probes come every few seconds, and would bury the rest. */
static bool is_probe(const char *path) {
    return !strcmp(path, "/health") || !strcmp(path, "/v1/health") || !strcmp(path, "/metrics");
}

void log_request(const log_options *options, const request_record *record) {
    const problem *p = record->problem;
    if (!p->status && (options->only_errors || is_probe(record->path))) return;
    record_line line = {.is_json = options->is_json};
    begin_line(options, &line.text, record->status >= STATUS_INTERNAL ? "warning" : "info");
    if (!line.is_json) json_write_time(field(&line, "time"), time(NULL));
    add_text(&line, "client", record->client);
    add_text(&line, "method", record->method);
    add_text(&line, "path", record->path);
    add_count(&line, "status", record->status);
    buffer_printf(field(&line, "seconds"), "%.3f", record->seconds);
    if (record->work) add_work(&line, record->work);
    add_text(&line, "ignored", record->ignored);
    if (p->status) add_text(&line, "error", *p->logged ? p->logged : p->message);
    if (options->shows_prompts && record->body)
        json_write_value(field(&line, "body"), record->body);
    end_line(options, &line.text);
    send_line(options, &line.text);
}
