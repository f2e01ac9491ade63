/* Shared by transport.c, which has the set of connections, and connection.c, which takes one of
 * them through its requests. */
#pragma once

#include <microhttpd.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "server/http/transport.h"

typedef enum connection_phase {
    PHASE_IDLE,
    PHASE_HEAD,
    PHASE_BODY,
    PHASE_REPLY,
    /* HTTP is over, but the client may still be sending. To close now would reset the connection,
     * and could destroy the refusal before it is read (RFC 9112, 9.6). */
    PHASE_LINGER,
} connection_phase;

typedef struct connection {
    http_request request; /* first, so that the two pointers convert */
    transport *transport;
    LIST_ENTRY(connection) link;
    struct MHD_Connection *library; /* NULL while it lingers */
    int socket;
    char peer[INET6_ADDRSTRLEN];
    connection_phase phase;
    double since;        /* when the phase began, or bytes last came in it */
    double unread_since; /* when a body's bytes were first seen waiting in the socket, or 0 */
    uint64_t received;   /* bytes of the body, or while lingering; kept or not */
    bool is_suspended, is_aborted, was_refused_early;

    /* Of the reply. */
    buffer headers; /* names and values by turns, each ended by a zero */
    int status;
    struct MHD_Response *response; /* made, and not yet queued */
    http_responder responder;      /* of a deferred request */
} connection;

LIST_HEAD(connection_list, connection);

struct transport {
    const server_options *options;
    http_dispatch *dispatch;
    void *context;
    struct MHD_Daemon *daemon;
    struct connection_list open, lingering;
    size_t count, most;    /* connections, on both lists */
    size_t arriving_bytes; /* of all bodies that are not yet whole */
    bool has_resumed;      /* a connection, since the library last ran */
    bool has_held_upload;  /* suspended, until its disk catches up */
    bool is_draining;

    int listener; /* -1 once it is closed */
    int wake_pipe[2];
    atomic_bool is_woken;
    double now;                                   /* as of the last wait */
    double next_sweep, next_accept, next_warning; /* none of these happens sooner */
    struct pollfd *polled;                        /* [most + 4] */
};

/* A daemon with no thread and no port of its own, which keeps t->open and t->lingering. */
struct MHD_Daemon *connection_start_daemon(transport *t);
/* Ends one that lingers. */
void connection_free(connection *c);
