#include "engine/stream.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "engine/deadline.h"

/* Events lie in a buffer as records: the struct, its `top`, its embedding, then its text and stop
 * string. The writer and the reader each have a buffer and swap them, so the reader's event stays
 * put while more arrive, and neither allocates once the buffers have grown. */
struct lathe_stream {
    pthread_mutex_t lock;
    pthread_cond_t ready;
    buffer written;
    atomic_int written_count;
    bool ended;
    atomic_bool abandoned; /* whichever of `ended` and `abandoned` is set last frees the stream */
    lathe_event end;
    lathe_error error;

    size_t embedding_bytes;
    void (*notify)(void *context);
    void *notify_context;
    void (*wake)(void *context);
    void *wake_context;

    /* The reader's own. */
    buffer fetched;
    size_t fetched_offset;
    lathe_event current;
    bool end_returned;
};

lathe_stream *stream_create(const lathe_request *request, int32_t embedding_width,
                            void (*wake)(void *context), void *wake_context) {
    lathe_stream *stream = calloc(1, sizeof *stream);
    if (!stream) return NULL;
    pthread_mutex_init(&stream->lock, NULL);
    deadline_condition_init(&stream->ready);
    stream->embedding_bytes = (size_t)embedding_width * sizeof(float);
    stream->notify = request->notify;
    stream->notify_context = request->notify_context;
    stream->wake = wake;
    stream->wake_context = wake_context;
    return stream;
}

void stream_destroy(lathe_stream *stream) {
    pthread_mutex_destroy(&stream->lock);
    pthread_cond_destroy(&stream->ready);
    buffer_free(&stream->written);
    buffer_free(&stream->fetched);
    free(stream);
}

bool stream_is_full(const lathe_stream *stream) {
    return stream->written_count >= STREAM_MAX_UNREAD;
}

bool stream_is_abandoned(const lathe_stream *stream) { return stream->abandoned; }

/* Under the lock, which is what keeps `notify` from outliving lathe_stream_free. */
static void announce(lathe_stream *stream) {
    pthread_cond_signal(&stream->ready);
    if (stream->notify && !stream->abandoned) stream->notify(stream->notify_context);
}

/* Each part of a record is zero-ended, and padded so that the next is aligned for floats. */
static size_t padded(size_t length) { return (size_t)round_up((int64_t)length + 1, sizeof(float)); }

static void write_part(buffer *b, const void *bytes, size_t length) {
    char *part = buffer_extend(b, padded(length));
    if (!part) return;
    if (length > 0) memcpy(part, bytes, length);
    part[length] = 0;
}

static const void *read_part(lathe_stream *stream, size_t length) {
    const char *part = stream->fetched.data + stream->fetched_offset;
    stream->fetched_offset += padded(length);
    return part;
}

bool stream_push(lathe_stream *stream, const lathe_event *event) {
    pthread_mutex_lock(&stream->lock);
    buffer *b = &stream->written;
    size_t start = b->length;
    write_part(b, event, sizeof *event);
    write_part(b, event->text, event->text_length);
    if (event->top) write_part(b, event->top, (size_t)event->top_count * sizeof *event->top);
    if (event->embedding) write_part(b, event->embedding, stream->embedding_bytes);
    if (event->stop_string) write_part(b, event->stop_string, strlen(event->stop_string));
    bool pushed = !b->failed;
    if (pushed) {
        stream->written_count++;
        announce(stream);
    } else {
        buffer_truncate(b, start);
    }
    pthread_mutex_unlock(&stream->lock);
    return pushed;
}

static const lathe_event *read_event(lathe_stream *stream) {
    lathe_event *event = &stream->current;
    memcpy(event, read_part(stream, sizeof *event), sizeof *event);
    event->text = read_part(stream, event->text_length);
    if (event->top) event->top = read_part(stream, (size_t)event->top_count * sizeof *event->top);
    if (event->embedding) event->embedding = read_part(stream, stream->embedding_bytes);
    if (event->stop_string)
        event->stop_string =
            read_part(stream, strlen(stream->fetched.data + stream->fetched_offset));
    return event;
}

void stream_end(lathe_stream *stream, const lathe_event *event) {
    pthread_mutex_lock(&stream->lock);
    stream->end = *event;
    stream->end.text = "";
    if (event->error) {
        stream->error = *event->error;
        stream->end.error = &stream->error;
    }
    stream->ended = true;
    announce(stream);
    bool is_last = stream->abandoned;
    pthread_mutex_unlock(&stream->lock);
    if (is_last) stream_destroy(stream);
}

/* Takes all that was written, after waiting for something. Returns whether the writer has ended. */
static bool fetch(lathe_stream *stream, int timeout_ms) {
    double deadline = timeout_ms > 0 ? seconds_now() + timeout_ms * 1e-3 : 0;
    buffer emptied = stream->fetched;
    buffer_truncate(&emptied, 0);

    pthread_mutex_lock(&stream->lock);
    while (stream->written_count == 0 && !stream->ended && timeout_ms != 0) {
        if (timeout_ms < 0)
            pthread_cond_wait(&stream->ready, &stream->lock);
        else if (!deadline_wait(&stream->ready, &stream->lock, deadline))
            break;
    }
    bool ended = stream->ended;
    bool was_full = stream_is_full(stream);
    stream->fetched = stream->written;
    stream->written = emptied;
    stream->written_count = 0;
    pthread_mutex_unlock(&stream->lock);

    stream->fetched_offset = 0;
    if (was_full && !ended) stream->wake(stream->wake_context);
    return ended;
}

const lathe_event *lathe_stream_next(lathe_stream *stream, int timeout_ms) {
    if (!stream || stream->end_returned) return NULL;
    if (stream->fetched_offset < stream->fetched.length) return read_event(stream);
    bool ended = fetch(stream, timeout_ms);
    if (stream->fetched.length > 0) return read_event(stream);
    stream->end_returned = ended;
    return ended ? &stream->end : NULL;
}

void lathe_stream_free(lathe_stream *stream) {
    if (!stream) return;
    void (*wake)(void *) = stream->wake;
    void *wake_context = stream->wake_context;
    pthread_mutex_lock(&stream->lock);
    stream->abandoned = true;
    bool is_last = stream->ended;
    pthread_mutex_unlock(&stream->lock);
    if (is_last)
        stream_destroy(stream);
    else
        wake(wake_context);
}
