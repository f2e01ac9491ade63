#include "server/http/exchange.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/uio.h>

#include "base/common.h"
#include "base/thread.h"
#include "server/metrics.h"
#include "server/request_limits.h"

enum {
    UNSENT_BYTES_LIMIT = 64 << 10,    /* a handler waits while more than this is queued */
    PIPELINED_BYTES_LIMIT = 64 << 10, /* of the client's next request, read ahead */
};

/* An exchange as the loop sees it. It is freed once the handler has returned and the reply has
 * either been written or lost its connection. */
typedef struct channel {
    exchange x; /* first, so that the two pointers convert */
    const dialect *dialect;
    exchange_handler *handler;
    char *path;
    struct evbuffer *received; /* the request's body */
    size_t received_bytes;
    pthread_t thread;
    struct event *wake; /* runs on_news on the loop */
    atomic_bool notified;

    /* Only the loop's thread. */
    struct channel *previous, *next;
    struct evhttp_request *request; /* NULL once libevent is done with it */
    bool headers_sent, joined;
    bool is_drained; /* libevent has written every chunk that it was given, and at least one */

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    buffer outgoing;     /* not yet handed to libevent */
    size_t unsent_bytes; /* handed to libevent, and not yet written */
    int status;          /* 0 until the handler has something to send */
    bool chunked, finished, client_left, roused;
    exchange_relay *relay; /* while this is set, the handler sleeps and `x` is the loop's */
    void *relay_context;
} channel;

/* ---- The handler's side ---- */

bool exchange_is_wanted(exchange *x) {
    channel *c = (channel *)x;
    pthread_mutex_lock(&c->lock);
    bool left = c->client_left;
    pthread_mutex_unlock(&c->lock);
    return !left || problem_set(&x->problem, STATUS_CLIENT_LEFT, NULL, "the client left");
}

void exchange_wait(exchange *x, exchange_relay *relay, void *context) {
    channel *c = (channel *)x;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    pthread_mutex_lock(&c->lock);
    c->relay = relay;
    c->relay_context = context;
    if (!c->roused && !c->client_left) pthread_cond_timedwait(&c->changed, &c->lock, &until);
    c->relay = NULL;
    c->roused = false;
    pthread_mutex_unlock(&c->lock);
}

/* The caller may hold a lock that a relay is waiting for, so this must not take the channel's. */
void exchange_notify(void *context) {
    channel *c = context;
    if (!atomic_exchange(&c->notified, true)) event_active(c->wake, 0, 0);
}

static bool is_behind(const channel *c) {
    return c->outgoing.length + c->unsent_bytes > UNSENT_BYTES_LIMIT;
}

static void queue_output(channel *c) {
    if (c->outgoing.data) {
        buffer_append(&c->outgoing, c->x.out.data, c->x.out.length);
        buffer_free(&c->x.out);
    } else if (!c->outgoing.failed) {
        c->outgoing = c->x.out;
    }
    c->x.out = (buffer){0};
}

static void hand_over(channel *c, int status, bool finished) {
    pthread_mutex_lock(&c->lock);
    while (!c->client_left && is_behind(c)) pthread_cond_wait(&c->changed, &c->lock);
    queue_output(c);
    if (!c->status) c->status = status;
    c->chunked = c->x.streaming;
    c->finished = finished;
    pthread_mutex_unlock(&c->lock);
    event_active(c->wake, 0, 0);
}

bool exchange_flush(exchange *x) {
    if (x->out.failed || x->ignored.failed) problem_out_of_memory(&x->problem);
    if (x->problem.status) return false;
    if (x->out.length) x->flushed = seconds_now();
    x->streaming = true;
    hand_over((channel *)x, STATUS_OK, false);
    return exchange_is_wanted(x);
}

static bool parse_body(channel *c) {
    problem *p = &c->x.problem;
    if (!c->received_bytes) return true;
    const char *text = (const char *)evbuffer_pullup(c->received, -1);
    if (!text) return problem_out_of_memory(p);
    bool parsed = fields_parse(&c->x.body, text, c->received_bytes);
    evbuffer_drain(c->received, c->received_bytes);
    return parsed;
}

static void *run_handler(void *context) {
    channel *c = context;
    exchange *x = &c->x;
    if (parse_body(c)) c->handler(x);
    json_object_put(x->body.object);
    exchange_conclude(x, c->dialect);
    if (x->problem.status >= STATUS_INTERNAL)
        service_log(x->service->options, true, "%s failed: %s", x->path, x->problem.message);
    int status = x->problem.status ? x->problem.status : STATUS_OK;
    metrics_count_reply(x->service->metrics, status);
    hand_over(c, status, true);
    return NULL;
}

/* ---- The loop's side ---- */

static void channel_free(channel *c) {
    if (c->wake) event_free(c->wake);
    if (c->received) evbuffer_free(c->received);
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
    buffer_free(&c->outgoing);
    buffer_free(&c->x.ignored);
    free(c->path);
    free(c);
}

static void enlist(channel *c) {
    service *s = c->x.service;
    c->next = (channel *)s->exchanges;
    if (c->next) c->next->previous = c;
    s->exchanges = &c->x;
    s->exchange_count++;
    s->body_bytes += c->received_bytes;
}

static void retire_if_done(channel *c) {
    if (!c->joined || c->request) return;
    service *s = c->x.service;
    if (c->next) c->next->previous = c->previous;
    if (c->previous)
        c->previous->next = c->next;
    else
        s->exchanges = (exchange *)c->next;
    s->exchange_count--;
    s->body_bytes -= c->received_bytes;
    channel_free(c);
    if (s->draining && !s->exchanges) event_base_loopexit(s->loop, NULL);
}

static void on_connection_closed(struct evhttp_connection *connection, void *context) {
    (void)connection;
    channel *c = context;
    /* libevent detaches a request that has not been answered, and leaves it for us to free. */
    if (!evhttp_request_get_connection(c->request)) evhttp_request_free(c->request);
    c->request = NULL;
    pthread_mutex_lock(&c->lock);
    c->client_left = true;
    pthread_mutex_unlock(&c->lock);
    pthread_cond_signal(&c->changed);
    retire_if_done(c);
}

/* Undoes watch_connection, ready for the client's next request. */
static void on_reply_written(struct evhttp_request *request, void *context) {
    channel *c = context;
    struct evhttp_connection *connection = evhttp_request_get_connection(request);
    evhttp_connection_set_closecb(connection, NULL, NULL);
    evhttp_connection_set_timeout(connection, LIMIT_SILENT_SECONDS);
    bufferevent_setwatermark(evhttp_connection_get_bufferevent(connection), EV_READ, 0, 0);
    c->request = NULL;
    retire_if_done(c);
}

static void watch_connection(channel *c) {
    struct evhttp_connection *connection = evhttp_request_get_connection(c->request);
    evhttp_connection_set_closecb(connection, on_connection_closed, c);
    evhttp_request_set_on_complete_cb(c->request, on_reply_written, c);

    /* Only reading shows that a client has left. libevent must not parse what is read, though, nor
     * take the client's silence for a timeout. */
    struct bufferevent *socket = evhttp_connection_get_bufferevent(connection);
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    bufferevent_setwatermark(socket, EV_READ, 0, PIPELINED_BYTES_LIMIT);
    bufferevent_set_timeouts(socket, NULL, &(struct timeval){.tv_sec = LIMIT_SILENT_SECONDS});
    bufferevent_enable(socket, EV_READ);

    /* A token must not wait for the last one's acknowledgement. */
    setsockopt(bufferevent_getfd(socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static void add_headers(const service *s, struct evhttp_request *request, int status,
                        const char *type) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (type) evhttp_add_header(headers, "Content-Type", type);
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    if (status == STATUS_BUSY) evhttp_add_header(headers, "Retry-After", "1");
    if (status == STATUS_UNAUTHORIZED) evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
    if (s->draining) evhttp_add_header(headers, "Connection", "close");
}

static const char *reason_of(int status) {
    return status == STATUS_BUSY ? "Too Many Requests" : NULL; /* libevent knows the others */
}

static void on_chunks_written(struct evhttp_connection *connection, void *context) {
    (void)connection;
    channel *c = context;
    c->is_drained = true;
    pthread_mutex_lock(&c->lock);
    bool was_behind = is_behind(c);
    c->unsent_bytes = 0;
    pthread_mutex_unlock(&c->lock);
    if (was_behind) pthread_cond_signal(&c->changed);
}

static void send_headers(channel *c, int status, bool chunked) {
    add_headers(c->x.service, c->request, status,
                chunked ? c->dialect->stream_type : "application/json");
    struct evkeyvalq *headers = evhttp_request_get_output_headers(c->request);
    if (c->x.ignored.length) evhttp_add_header(headers, "X-Ignored-Fields", c->x.ignored.data);
    if (!chunked) return;
    evhttp_add_header(headers, "X-Accel-Buffering", "no"); /* or nginx would hold tokens back */
    /* An HTTP/1.0 stream ends by closing. Kept alive, libevent would call it empty. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(c->request);
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && !strcasecmp(connection, "keep-alive"))
        evhttp_remove_header(asked, "Connection");
    evhttp_send_reply_start(c->request, status, NULL);
}

/* May free the channel. */
static void send_bytes(channel *c, const buffer *bytes, int status, bool chunked) {
    struct evbuffer *content = bytes->failed ? NULL : evbuffer_new();
    bool has_body = bytes->length && evhttp_request_get_command(c->request) != EVHTTP_REQ_HEAD;
    if (!content || (has_body && evbuffer_add(content, bytes->data, bytes->length))) {
        evhttp_connection_free(evhttp_request_get_connection(c->request));
    } else {
        if (!c->headers_sent) send_headers(c, status, chunked);
        c->headers_sent = true;
        c->is_drained &= !has_body;
        if (chunked) evhttp_send_reply_chunk_with_cb(c->request, content, on_chunks_written, c);
        if (!chunked)
            evhttp_send_reply(c->request, status, reason_of(status), content);
        else if (c->joined)
            evhttp_send_reply_end(c->request);
    }
    if (content) evbuffer_free(content);
}

/* Writes a chunk straight to the socket, where libevent would first ask whether that has room, at
 * three system calls for one. What does not fit is left to libevent, as is finding out why. */
static void write_chunk(channel *c, const buffer *bytes) {
    struct evhttp_connection *connection = evhttp_request_get_connection(c->request);
    struct bufferevent *socket = evhttp_connection_get_bufferevent(connection);
    char size[24];
    struct iovec parts[] = {{size, (size_t)snprintf(size, sizeof size, "%zx\r\n", bytes->length)},
                            {bytes->data, bytes->length},
                            {"\r\n", 2}};
    size_t written = (size_t)max64(writev(bufferevent_getfd(socket), parts, COUNT_OF(parts)), 0);
    for (const struct iovec *part = parts; part < parts + COUNT_OF(parts); part++) {
        size_t skipped = written < part->iov_len ? written : part->iov_len;
        written -= skipped;
        if (skipped == part->iov_len) continue;
        c->is_drained = false;
        if (bufferevent_write(socket, (char *)part->iov_base + skipped, part->iov_len - skipped)) {
            evhttp_connection_free(connection);
            return;
        }
    }
    if (c->is_drained) on_chunks_written(connection, c);
}

static bool can_write_chunk(const channel *c, const buffer *bytes) {
    /* An HTTP/1.0 stream has no chunks. */
    return c->is_drained && !c->joined && bytes->length && !bytes->failed &&
           evhttp_find_header(evhttp_request_get_output_headers(c->request), "Transfer-Encoding");
}

/* Under the lock. False if it takes the handler. */
static bool run_relay(channel *c) {
    exchange *x = &c->x;
    if (!c->relay || c->client_left || is_behind(c)) return false;
    bool sleeps_on = c->relay(c->relay_context);
    if (x->out.failed) return problem_out_of_memory(&x->problem);
    if (x->streaming && x->out.length) {
        x->flushed = seconds_now();
        queue_output(c);
    }
    return sleeps_on;
}

static void on_news(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    channel *c = context;
    pthread_mutex_lock(&c->lock);
    bool rouses = atomic_exchange(&c->notified, false) && !run_relay(c);
    if (rouses) c->roused = true, c->relay = NULL;
    buffer bytes = c->outgoing;
    c->outgoing = (buffer){0};
    c->unsent_bytes += bytes.length;
    int status = c->status;
    bool chunked = c->chunked, finished = c->finished;
    pthread_mutex_unlock(&c->lock);
    if (rouses) pthread_cond_signal(&c->changed);

    if (finished) {
        pthread_join(c->thread, NULL); /* it has nothing left to do but return */
        event_del(c->wake);
        c->joined = true;
    }
    if (!c->request)
        retire_if_done(c);
    else if (can_write_chunk(c, &bytes))
        write_chunk(c, &bytes);
    else if (status)
        send_bytes(c, &bytes, status, chunked);
    buffer_free(&bytes);
}

bool exchange_begin(service *s, struct evhttp_request *request, const client *who, const char *path,
                    const dialect *speaks, exchange_handler *handler) {
    channel *c = malloc(sizeof *c);
    if (!c) return false;
    struct evbuffer *body = evhttp_request_get_input_buffer(request);
    *c = (channel){
        .x = {.service = s,
              .client = *who,
              .body = {.problem = &c->x.problem, .ignored = &c->x.ignored},
              .arrived = seconds_now(),
              .flushed = seconds_now()},
        .dialect = speaks,
        .handler = handler,
        .path = strdup(path),
        .received = evbuffer_new(),
        .received_bytes = evbuffer_get_length(body),
        .wake = event_new(s->loop, -1, 0, on_news, c),
        .request = request,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    c->x.path = c->path;
    if (!c->path || !c->received || !c->wake || evbuffer_add_buffer(c->received, body) ||
        thread_start(&c->thread, run_handler, c)) {
        channel_free(c);
        return false;
    }
    enlist(c);
    watch_connection(c);
    return true;
}

void exchange_reply_now(service *s, struct evhttp_request *request, int status, const char *type,
                        const buffer *content) {
    struct evbuffer *out = evhttp_request_get_output_buffer(request);
    bool has_body = content->length && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD;
    if (content->failed || (has_body && evbuffer_add(out, content->data, content->length)))
        status = STATUS_UNAVAILABLE;
    metrics_count_reply(s->metrics, status);
    add_headers(s, request, status, type);
    evhttp_send_reply(request, status, reason_of(status), NULL);
}

void exchange_abandon_all(service *s) {
    for (channel *c = (channel *)s->exchanges, *next; c; c = next) {
        next = c->next;
        if (c->request) evhttp_connection_free(evhttp_request_get_connection(c->request));
    }
}
