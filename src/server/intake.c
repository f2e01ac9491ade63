#include "server/intake.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <string.h>

#include "base/buffer.h"
#include "server/request_limits.h"

/* A request this small always gets in, so large ones cannot shut out ordinary chats. */
enum { SMALL_REQUEST_BYTES = 2 * LIMIT_HEADER_BYTES };

/* libevent gives a connection no place for data of ours, and no call when its socket is freed.
 * File descriptors belong to the process, so this table does too. */
static buffer arriving; /* size_t[], by file descriptor */
static size_t arriving_total;

/* NULL if memory ran out. */
static size_t *arriving_on(struct evhttp_connection *connection) {
    evutil_socket_t descriptor = bufferevent_getfd(evhttp_connection_get_bufferevent(connection));
    if (descriptor < 0) return NULL;
    size_t needed = ((size_t)descriptor + 1) * sizeof(size_t);
    if (needed > arriving.length) {
        size_t missing = needed - arriving.length;
        void *added = buffer_extend(&arriving, missing);
        if (!added) return NULL;
        memset(added, 0, missing);
    }
    return (size_t *)arriving.data + descriptor;
}

void intake_settle(struct evhttp_connection *connection) {
    size_t *bytes = arriving_on(connection);
    if (!bytes) return;
    arriving_total -= *bytes;
    *bytes = 0;
}

static void on_closed(struct evhttp_connection *connection, void *unused) {
    (void)unused;
    intake_settle(connection);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *socket) {
    (void)input;
    bufferevent_data_cb on_read;
    void *connection;
    bufferevent_getcb(socket, &on_read, NULL, NULL, &connection);
    /* With no reader, a reply is in progress, and its exchange watches the connection. */
    if (!change->n_added || !on_read) return;
    size_t *bytes = arriving_on(connection);
    if (bytes) {
        *bytes += change->n_added;
        arriving_total += change->n_added;
        evhttp_connection_set_closecb(connection, on_closed, NULL);
    }
    /* libevent then answers 413, and closes the connection. */
    if (!bytes || (*bytes > SMALL_REQUEST_BYTES && arriving_total > LIMIT_ALL_BODY_BYTES))
        evhttp_connection_set_max_body_size(connection, 0);
}

struct bufferevent *intake_new_socket(struct event_base *loop, void *unused) {
    (void)unused;
    struct bufferevent *socket = bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
    if (socket) evbuffer_add_cb(bufferevent_get_input(socket), on_input, socket);
    return socket;
}

void intake_free(void) { buffer_free(&arriving); }
