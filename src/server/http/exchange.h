/* One request and its reply. The handler runs on a thread of its own and may block; it never
 * touches the socket, but hands bytes to the loop, or leaves a relay there to write them. */
#pragma once

#include "base/buffer.h"
#include "server/http/client.h"
#include "server/http/request.h"
#include "server/log.h"
#include "server/service.h"

/* Told no character set, Python's requests reads any text/ type as Latin-1. */
#define EVENT_STREAM_TYPE "text/event-stream; charset=utf-8"

typedef struct dialect {
    void (*write_problem)(buffer *out, const problem *p); /* as one JSON value */
    const char *stream_type;                              /* Content-Type */
    /* What surrounds a problem that arises once a stream has begun. */
    const char *before_late_problem, *after_late_problem;
} dialect;

typedef struct exchange exchange;

/* Reads x->body, then writes JSON to x->out or sets x->problem. A handler that streams calls
 * exchange_flush along the way. */
typedef void exchange_handler(exchange *x);

/* The fields are the handler's. What it shares with the loop is private to exchange.c. */
struct exchange {
    service *service;
    client client;
    const char *path;         /* of the URL, decoded */
    const char *model_query;  /* the URL's "?model=", or "" */
    const lathe_model *model; /* that the handler has taken from the pool, if any */
    fields body;
    http_upload upload;
    http_status success; /* of a reply that is not streamed, if not 200 */
    problem problem;
    buffer out;
    buffer ignored;    /* names of fields that had no effect; the client gets them in a header */
    request_work work; /* for the log */
    double arrived;    /* by seconds_now */
    double flushed;    /* when bytes were last streamed, or else the same */
    bool streaming;    /* exchange_flush has been called */
    bool has_told_problem; /* `out` already ends the stream with it */
};

/* ---- On the handler's thread ---- */

/* Streams what is in x->out, and empties it. Waits while the client is far behind, but gives up on
 * one that has stopped reading if x->model is in another's way. */
bool exchange_flush(exchange *x);
/* False, with the problem set, once the client has left or the server is cutting it off. */
bool exchange_is_wanted(exchange *x);
/* Stands in for a sleeping handler, on the loop's thread, as waking a thread for each token costs
 * more than writing it. It may use the handler's fields, but must be brief and call nothing here.
 * Once a stream has begun, what it adds to x->out is sent. Returns false to wake the handler. */
typedef bool exchange_relay(void *context);
/* Sleeps until exchange_notify is called, or was since the last wait, or the client leaves, or a
 * second has passed. While the client keeps up, `relay` answers those calls instead, if not NULL.
 */
void exchange_wait(exchange *x, exchange_relay *relay, void *context);
/* From any thread. `context` is the exchange. */
void exchange_notify(void *context);

/* Once the handler has returned: if there is a problem, x->out comes to tell of it. */
static inline void exchange_conclude(exchange *x, const dialect *speaks) {
    if (x->out.failed || x->ignored.failed) problem_out_of_memory(&x->problem);
    if (x->problem.status && (!x->has_told_problem || x->out.failed)) {
        buffer_free(&x->out);
        if (x->streaming) buffer_append_string(&x->out, speaks->before_late_problem);
        speaks->write_problem(&x->out, &x->problem);
        if (x->streaming) buffer_append_string(&x->out, speaks->after_late_problem);
    }
}

static inline bool exchange_refuse_at_shutdown(problem *p) {
    return problem_set(p, STATUS_UNAVAILABLE, NULL, "the server is shutting down");
}

/* ---- On the loop's thread ---- */

/* Takes a whole request over. On failure it is still the caller's to answer. */
bool exchange_begin(service *s, http_request *request, const client *who, const dialect *speaks,
                    exchange_handler *handler);
/* Answers at once, with no exchange. */
void exchange_reply_now(service *s, http_request *request, int status, const char *type,
                        const buffer *content);
/* After each wait: runs relays, passes on what handlers wrote, and frees exchanges that are over.
 */
void exchange_attend_all(service *s);
/* Every handler in progress is to stop, and to end its reply with a 503. */
void exchange_cut_off_all(service *s);
