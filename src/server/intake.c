#include "server/intake.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "server/http/routes.h"
#include "server/metrics.h"
#include "server/request_limits.h"

/* A request this small always gets in, so large ones cannot shut out ordinary chats. */
enum { SMALL_REQUEST_BYTES = 2 * LIMIT_HEADER_BYTES };

typedef struct arrival {
    size_t bytes;
    char start[40]; /* of the request line: enough to tell its dialect */
    bool is_crowded_out;
} arrival;

/* libevent gives a connection no place for data of ours, and no call when its socket is freed.
 * File descriptors belong to the process, so this table does too. */
static buffer arrivals; /* arrival[], by file descriptor */
static size_t arriving_total;
static metrics *counts;

/* NULL if memory ran out. */
static arrival *arrival_on(struct bufferevent *socket) {
    evutil_socket_t descriptor = bufferevent_getfd(socket);
    if (descriptor < 0) return NULL;
    size_t needed = ((size_t)descriptor + 1) * sizeof(arrival);
    if (needed > arrivals.length) {
        size_t missing = needed - arrivals.length;
        void *added = buffer_extend(&arrivals, missing);
        if (!added) return NULL;
        memset(added, 0, missing);
    }
    return (arrival *)arrivals.data + descriptor;
}

static void settle(arrival *a) {
    arriving_total -= a->bytes;
    *a = (arrival){0};
}

void intake_settle(struct evhttp_connection *connection) {
    arrival *a = arrival_on(evhttp_connection_get_bufferevent(connection));
    if (a) settle(a);
}

static void on_closed(struct evhttp_connection *connection, void *unused) {
    (void)unused;
    intake_settle(connection);
}

/* Copies what fits from `offset` on. Unlike evbuffer_copyout, it may read a frozen buffer. */
static void peek(struct evbuffer *from, size_t offset, char *to, size_t room) {
    struct evbuffer_ptr position;
    struct evbuffer_iovec runs[2];
    if (evbuffer_ptr_set(from, &position, offset, EVBUFFER_PTR_SET)) return;
    int count = evbuffer_peek(from, (ev_ssize_t)room, &position, runs, 2);
    for (int i = 0; i < count && i < 2; i++) {
        size_t length = runs[i].iov_len < room ? runs[i].iov_len : room;
        memcpy(to, runs[i].iov_base, length);
        to += length, room -= length;
    }
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *socket) {
    bufferevent_data_cb on_read;
    void *connection;
    bufferevent_getcb(socket, &on_read, NULL, NULL, &connection);
    /* With no reader, a reply is in progress, and its exchange watches the connection. */
    if (!change->n_added || !on_read) return;
    arrival *a = arrival_on(socket);
    if (a) {
        if (a->bytes < sizeof a->start - 1)
            peek(input, change->orig_size, a->start + a->bytes, sizeof a->start - 1 - a->bytes);
        a->bytes += change->n_added;
        arriving_total += change->n_added;
        a->is_crowded_out |=
            a->bytes > SMALL_REQUEST_BYTES && arriving_total > LIMIT_ALL_BODY_BYTES;
        evhttp_connection_set_closecb(connection, on_closed, NULL);
    }
    /* libevent then answers 413, and closes the connection. */
    if (!a || a->is_crowded_out) evhttp_connection_set_max_body_size(connection, 0);
}

static problem refusal_of(const arrival *a, http_status status) {
    problem p = {0};
    if (status != STATUS_TOO_LARGE)
        problem_set(&p, status, "headers", "must be well-formed HTTP, and at most %d bytes",
                    LIMIT_HEADER_BYTES);
    else if (a->is_crowded_out)
        problem_set(&p, status, "body",
                    "is large, and %d bytes of others are arriving; try again shortly",
                    LIMIT_ALL_BODY_BYTES);
    else
        problem_set(&p, status, "body", "must be at most %d bytes, in whole chunks if it has any",
                    LIMIT_BODY_BYTES);
    return p;
}

/* libevent 2.1 has no callback for the errors that it finds itself. It does write a status line in
 * one piece, and closes the connection after an error. So we write the rest, and freeze the buffer
 * against its own page. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *socket) {
    arrival *a = change->n_added ? arrival_on(socket) : NULL;
    if (!a || !a->bytes) return; /* the request has arrived, so the reply is ours */
    char line[sizeof "HTTP/1.1 400"] = "";
    peek(output, change->orig_size, line, sizeof line - 1);
    long status = strtol(line + strlen("HTTP/1.1"), NULL, 10);
    if (status < STATUS_BAD_REQUEST) return; /* "100 Continue" */

    problem p = refusal_of(a, (http_status)status);
    const char *path = strchr(a->start, ' ');
    buffer body = {0};
    routes_dialect(path ? path + 1 : "")->write_problem(&body, &p);
    settle(a);
    metrics_count_reply(counts, p.status);
    evbuffer_add_printf(output,
                        "Content-Type: application/json\r\nContent-Length: %zu\r\n"
                        "Connection: close\r\n\r\n%s",
                        body.length, body.data ? body.data : "");
    evbuffer_freeze(output, false);
    buffer_free(&body);
}

struct bufferevent *intake_new_socket(struct event_base *loop, void *context) {
    counts = ((const service *)context)->metrics;
    struct bufferevent *socket = bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
    if (!socket) return NULL;
    evbuffer_add_cb(bufferevent_get_input(socket), on_input, socket);
    evbuffer_add_cb(bufferevent_get_output(socket), on_output, socket);
    return socket;
}

void intake_free(void) { buffer_free(&arrivals); }
