/* The loop that owns every socket. libmicrohttpd speaks HTTP; this decides whose connections are
 * taken and kept, and notices clients that have left. Only for the loop's thread, but for
 * transport_wake. */
#pragma once

#include "server/http/request.h"
#include "server/server.h"

typedef struct transport transport;

/* Takes over `listener`, even if it fails. */
lathe_status transport_new(const server_options *options, int listener, http_dispatch *dispatch,
                           void *context, transport **made, lathe_error *error);
/* Every deferred request must have ended. */
void transport_free(transport *t);

/* Sleeps until a socket is ready or transport_wake is called; with connections, a second at most.
 */
void transport_wait(transport *t);
/* Reads, dispatches and writes whatever is ready. */
void transport_run(transport *t);
/* From any thread, or a signal's handler. */
void transport_wake(transport *t);

/* Closes the port. From now on, each reply closes its connection. */
void transport_drain(transport *t);
/* How many connections are in the middle of a request. */
size_t transport_busy_count(const transport *t);
void transport_abort_all(transport *t);
