#include "server/http/exchange.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/thread.h"
#include "server/http/transport.h"
#include "server/metrics.h"
#include "server/models/model_pool.h"
#include "server/request_limits.h"

enum {
    UNSENT_BYTES_LIMIT = 64 << 10, /* a handler waits while more than this is queued */
    UNREAD_SECONDS_LIMIT = 5,      /* that it waits, once a load needs its model's place */
};

/* An exchange as the loop sees it. It is freed once the handler has returned and the reply has
 * either been written or lost its connection. */
typedef struct channel {
    exchange x; /* first, so that the two pointers convert */
    const dialect *dialect;
    exchange_handler *handler;
    char *path, *model_query;
    char method[8], peer[INET6_ADDRSTRLEN];
    buffer received; /* the request's body, until it is parsed */
    pthread_t thread;
    atomic_bool has_news; /* for the loop */
    atomic_bool notified; /* and some of that is from exchange_notify */

    /* Only the loop's thread. */
    struct channel *next;
    http_request *request; /* NULL once it has ended */
    size_t received_bytes;
    buffer sending; /* of a stream; it changes places with `outgoing` */
    size_t sent;    /* of those bytes */
    bool has_replied, joined;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    buffer outgoing;
    size_t sending_bytes; /* the length of `sending` */
    int status;           /* 0 until the handler has something to send */
    bool is_stream, finished, client_left, is_cut_off, roused;
    exchange_relay *relay; /* while this is set, the handler sleeps and `x` is the loop's */
    void *relay_context;
} channel;

/* ---- The handler's side ---- */

static void tell_loop(channel *c) {
    if (!atomic_exchange(&c->has_news, true)) transport_wake(c->x.service->transport);
}

/* These three are called under the lock. */

static bool must_stop(const channel *c) { return c->client_left || c->is_cut_off; }

static bool is_behind(const channel *c) {
    return c->outgoing.length + c->sending_bytes > UNSENT_BYTES_LIMIT;
}

static void wait_a_second(channel *c) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    pthread_cond_timedwait(&c->changed, &c->lock, &until);
}

bool exchange_is_wanted(exchange *x) {
    channel *c = (channel *)x;
    pthread_mutex_lock(&c->lock);
    bool left = c->client_left, is_cut_off = c->is_cut_off;
    pthread_mutex_unlock(&c->lock);
    if (left) return problem_set(&x->problem, STATUS_CLIENT_LEFT, NULL, "the client left");
    return !is_cut_off || exchange_refuse_at_shutdown(&x->problem);
}

void exchange_wait(exchange *x, exchange_relay *relay, void *context) {
    channel *c = (channel *)x;
    pthread_mutex_lock(&c->lock);
    c->relay = relay;
    c->relay_context = context;
    if (!c->roused && !must_stop(c)) wait_a_second(c);
    c->relay = NULL;
    c->roused = false;
    pthread_mutex_unlock(&c->lock);
}

/* The caller may hold a lock that a relay is waiting for, so this must not take the channel's. */
void exchange_notify(void *context) {
    channel *c = context;
    if (!atomic_exchange(&c->notified, true)) tell_loop(c);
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
    queue_output(c);
    if (!c->status) c->status = status;
    c->is_stream = c->x.streaming;
    c->finished = finished;
    pthread_mutex_unlock(&c->lock);
    tell_loop(c);
}

/* For a second at most. False if there is no need. */
static bool wait_for_client(channel *c) {
    pthread_mutex_lock(&c->lock);
    bool waits = !must_stop(c) && is_behind(c);
    if (waits) wait_a_second(c);
    pthread_mutex_unlock(&c->lock);
    return waits;
}

bool exchange_flush(exchange *x) {
    if (x->out.failed || x->ignored.failed) problem_out_of_memory(&x->problem);
    if (x->problem.status) return false;
    if (x->out.length) x->flushed = seconds_now();
    x->streaming = true;
    hand_over((channel *)x, STATUS_OK, false);
    for (double start = seconds_now(); wait_for_client((channel *)x);)
        if (x->model && seconds_now() - start >= UNREAD_SECONDS_LIMIT &&
            model_pool_is_in_the_way(x->service->pool, x->model))
            return problem_set(&x->problem, STATUS_UNAVAILABLE, NULL,
                               "the client stopped reading, and another model needed the room");
    return exchange_is_wanted(x);
}

static bool parse_body(channel *c) {
    bool parsed =
        !c->received.length || fields_parse(&c->x.body, c->received.data, c->received.length);
    buffer_free(&c->received);
    return parsed;
}

static void *run_handler(void *context) {
    channel *c = context;
    exchange *x = &c->x;
    if (parse_body(c)) c->handler(x);
    http_upload_free(&x->upload);
    exchange_conclude(x, c->dialect);
    int status = x->problem.status ? x->problem.status : x->success ? (int)x->success : STATUS_OK;
    metrics_count_reply(x->service->metrics, status);
    log_request(&x->service->options->log,
                &(request_record){c->peer, c->method, x->path, status, seconds_now() - x->arrived,
                                  &x->work, &x->problem, x->ignored.data, x->body.object});
    json_object_put(x->body.object);
    hand_over(c, status, true);
    return NULL;
}

/* ---- The loop's side ---- */

static void channel_free(channel *c) {
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
    buffer_free(&c->received);
    buffer_free(&c->sending);
    buffer_free(&c->outgoing);
    buffer_free(&c->x.ignored);
    http_upload_free(&c->x.upload);
    free(c->path);
    free(c->model_query);
    free(c);
}

static void on_request_ended(void *context) {
    channel *c = context;
    c->request = NULL;
    pthread_mutex_lock(&c->lock);
    c->client_left = true;
    pthread_mutex_unlock(&c->lock);
    pthread_cond_signal(&c->changed);
    tell_loop(c);
}

/* The two buffers keep their memory, so a relayed token allocates nothing here. */
static void take_outgoing(channel *c) {
    buffer emptied = c->sending;
    buffer_truncate(&emptied, 0);
    pthread_mutex_lock(&c->lock);
    bool was_behind = is_behind(c);
    c->sending = c->outgoing;
    c->outgoing = emptied;
    c->sending_bytes = c->sending.length;
    pthread_mutex_unlock(&c->lock);
    c->sent = 0;
    if (was_behind) pthread_cond_signal(&c->changed);
}

static ptrdiff_t read_stream(void *context, char *to, size_t room) {
    channel *c = context;
    if (c->sent == c->sending.length) take_outgoing(c);
    if (c->sending.failed) { /* bytes are missing, so the stream must not seem whole */
        http_abort(c->request);
        return HTTP_STREAM_END;
    }
    size_t length = (size_t)min64((int64_t)(c->sending.length - c->sent), (int64_t)room);
    if (!length) return c->joined ? HTTP_STREAM_END : 0;
    memcpy(to, c->sending.data + c->sent, length);
    c->sent += length;
    return (ptrdiff_t)length;
}

static void begin_reply(channel *c, int status, bool is_stream) {
    c->has_replied = true;
    if (c->x.ignored.length) http_add_header(c->request, "X-Ignored-Fields", c->x.ignored.data);
    if (is_stream) {
        http_reply_stream(c->request, c->dialect->stream_type);
    } else {
        http_reply(c->request, status, "application/json", &c->outgoing);
        buffer_free(&c->outgoing);
    }
}

/* Under the lock. False if it takes the handler. */
static bool run_relay(channel *c) {
    exchange *x = &c->x;
    if (!c->relay || must_stop(c) || is_behind(c)) return false;
    bool sleeps_on = c->relay(c->relay_context);
    if (x->out.failed) return problem_out_of_memory(&x->problem);
    if (x->streaming && x->out.length) {
        x->flushed = seconds_now();
        queue_output(c);
    }
    return sleeps_on;
}

static void take_news(channel *c) {
    pthread_mutex_lock(&c->lock);
    bool rouses = atomic_exchange(&c->notified, false) && !run_relay(c);
    if (rouses) c->roused = true, c->relay = NULL;
    int status = c->status;
    bool is_stream = c->is_stream, finished = c->finished;
    pthread_mutex_unlock(&c->lock);
    if (rouses) pthread_cond_signal(&c->changed);

    if (finished) pthread_join(c->thread, NULL); /* it has nothing left to do but return */
    c->joined = finished;
    if (!c->request || !status) return;
    if (c->has_replied)
        http_resume(c->request);
    else
        begin_reply(c, status, is_stream);
}

void exchange_attend_all(service *s) {
    for (channel **link = &s->channels, *c; (c = *link);) {
        if (atomic_load(&c->has_news) && atomic_exchange(&c->has_news, false) && !c->joined)
            take_news(c);
        if (c->request || !c->joined) {
            link = &c->next;
            continue;
        }
        *link = c->next;
        s->exchange_count--;
        s->body_bytes -= c->received_bytes;
        channel_free(c);
    }
}

bool exchange_begin(service *s, http_request *request, const client *who, const dialect *speaks,
                    exchange_handler *handler) {
    channel *c = malloc(sizeof *c);
    if (!c) return false;
    *c = (channel){
        .x = {.service = s,
              .client = *who,
              .body = {.problem = &c->x.problem, .ignored = &c->x.ignored},
              .arrived = seconds_now(),
              .flushed = seconds_now()},
        .dialect = speaks,
        .handler = handler,
        .path = strdup(request->path),
        .received = request->body,
        .received_bytes = request->body.length,
        .next = s->channels,
        .request = request,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    request->body = (buffer){0};
    c->x.upload = request->upload;
    request->upload = (http_upload){0};
    c->x.path = c->path;
    snprintf(c->method, sizeof c->method, "%s", request->method);
    snprintf(c->peer, sizeof c->peer, "%s", http_peer(request));
    const char *model = http_query(request, "model");
    c->x.model_query = c->model_query = strdup(model ? model : "");
    if (!c->path || !c->model_query || thread_start(&c->thread, run_handler, c)) {
        channel_free(c);
        return false;
    }
    s->channels = c;
    s->exchange_count++;
    s->body_bytes += c->received_bytes;
    http_defer(request, (http_responder){read_stream, on_request_ended, c});
    return true;
}

void exchange_reply_now(service *s, http_request *request, int status, const char *type,
                        const buffer *content) {
    if (content->failed) status = STATUS_UNAVAILABLE;
    metrics_count_reply(s->metrics, status);
    log_request(&s->options->log,
                &(request_record){http_peer(request), request->method, request->path, status,
                                  .problem = &request->problem});
    http_reply(request, status, type, content->failed ? &(buffer){0} : content);
}

void exchange_cut_off_all(service *s) {
    for (channel *c = s->channels; c; c = c->next) {
        pthread_mutex_lock(&c->lock);
        c->is_cut_off = true;
        pthread_mutex_unlock(&c->lock);
        pthread_cond_signal(&c->changed);
    }
}
