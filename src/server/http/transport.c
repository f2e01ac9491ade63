#include "server/http/transport.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "server/http/connection.h"
#include "server/request_limits.h"
#include "server/service.h"

#ifdef POLLRDHUP
enum { POLL_FOR_LEAVING = POLLRDHUP, POLLED_LEFT = POLLRDHUP | POLLHUP | POLLERR };
#else /* macOS tells a reader of the peer's close by POLLHUP */
enum { POLL_FOR_LEAVING = POLLIN, POLLED_LEFT = POLLHUP | POLLERR };
#endif

enum {
    SPARE_DESCRIPTORS = 64, /* for models' files, downloads and devices */
    ACCEPTS_PER_TURN = 64,
    LINGER_SECONDS = 2, /* of silence */
    WARNING_INTERVAL_SECONDS = 60,
    POLLED_WAKE = 0,
    POLLED_LISTENER = 1,
};
static const double SWEEP_SECONDS = 0.05;
/* A connection that has made no progress for this long is stalled. */
static const double STALL_SECONDS = 1;

/* ---- Taking connections ---- */

/* Whoever has stalled for longest, of those that no handler is answering, makes room. */
static void evict_stalest(transport *t) {
    connection *c, *stalest = NULL;
    LIST_FOREACH(c, &t->lingering, link) stalest = c;
    if (stalest) {
        connection_free(stalest);
        return;
    }
    LIST_FOREACH(c, &t->open, link) {
        if (c->is_aborted || c->responder.ended || t->now - c->since < STALL_SECONDS) continue;
        if (!stalest || c->since <= stalest->since) stalest = c;
    }
    if (stalest)
        http_abort(&stalest->request);
    else
        t->next_accept = t->now + SWEEP_SECONDS;
}

static void make_room(transport *t, const char *cause) {
    if (t->now >= t->next_warning) {
        service_log(t->options, true,
                    "%s, with %zu connections open: stalled ones are closed, and new ones wait",
                    cause, t->count);
        t->next_warning = t->now + WARNING_INTERVAL_SECONDS;
    }
    evict_stalest(t);
}

/* False if there was none, or no room for it. */
static bool accept_one(transport *t) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (t->count >= t->most) return false;
    int socket = accept(t->listener, (struct sockaddr *)&peer, &size);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
            make_room(t, strerror(errno));
        return false;
    }
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    MHD_add_connection(t->daemon, socket, (struct sockaddr *)&peer, size); /* or it closes it */
    MHD_run(t->daemon); /* since 1.0, the connection is only counted here */
    return true;
}

static void accept_waiting(transport *t) {
    if (t->count >= t->most) make_room(t, "the server is at its limit");
    for (int i = 0; i < ACCEPTS_PER_TURN && accept_one(t);) i++;
}

/* ---- Closing them ---- */

static void discard_input(connection *c) {
    char bytes[64 << 10];
    ssize_t length = recv(c->socket, bytes, sizeof bytes, 0);
    if (length < 0 && (errno == EAGAIN || errno == EINTR)) return;
    c->since = c->transport->now;
    c->received += (uint64_t)max64(length, 0);
    if (length <= 0 || c->received > LIMIT_REFUSED_BODY_BYTES) connection_free(c);
}

static bool must_close(connection *c, int events) {
    const transport *t = c->transport;
    if (c->is_suspended) return events & POLLED_LEFT;
    if (c->phase == PHASE_HEAD) return t->now - c->since > LIMIT_HEADER_SECONDS;
    /* Before 1.0, the library stops reading at a chunk's header that fills its memory, and spins.
     */
    if (c->phase != PHASE_BODY || !(events & POLLIN))
        c->unread_since = 0;
    else if (c->unread_since == 0)
        c->unread_since = t->now;
    return c->unread_since > 0 && t->now - c->unread_since > STALL_SECONDS;
}

/* The library does not watch a suspended connection, so would not see its client leave. */
static void sweep(transport *t) {
    t->next_sweep = t->now + SWEEP_SECONDS;
    struct pollfd *p = t->polled;
    connection *c, *next;
    LIST_FOREACH(c, &t->open, link) {
        *p++ = (struct pollfd){.fd = c->is_suspended || c->phase == PHASE_BODY ? c->socket : -1,
                               .events = c->is_suspended ? POLL_FOR_LEAVING : POLLIN};
    }
    poll(t->polled, (nfds_t)(p - t->polled), 0);
    p = t->polled;
    LIST_FOREACH(c, &t->open, link) {
        if (must_close(c, p++->revents)) http_abort(&c->request);
    }
    for (c = LIST_FIRST(&t->lingering); c; c = next) {
        next = LIST_NEXT(c, link);
        if (t->now - c->since > LINGER_SECONDS) connection_free(c);
    }
}

void transport_drain(transport *t) {
    t->is_draining = true;
    while (accept_one(t)) continue; /* those that have connected get a 503, not a reset */
    close(t->listener);
    t->listener = -1;
}

size_t transport_busy_count(const transport *t) {
    size_t count = t->count;
    const connection *c;
    LIST_FOREACH(c, &t->open, link) count -= c->phase == PHASE_IDLE;
    return count;
}

void transport_abort_all(transport *t) {
    connection *c, *next;
    LIST_FOREACH(c, &t->open, link) http_abort(&c->request);
    for (c = LIST_FIRST(&t->lingering); c; c = next) {
        next = LIST_NEXT(c, link);
        connection_free(c);
    }
}

/* ---- The loop ---- */

void transport_wake(transport *t) {
    if (atomic_exchange(&t->is_woken, true)) return;
    while (write(t->wake_pipe[1], "", 1) < 0 && errno == EINTR) continue;
}

/* On Linux this is one epoll descriptor, and elsewhere each connection's. */
static struct pollfd *list_library_sockets(transport *t, struct pollfd *p) {
    fd_set reading, writing, failing;
    FD_ZERO(&reading);
    FD_ZERO(&writing);
    FD_ZERO(&failing);
    MHD_socket last = -1;
    MHD_get_fdset(t->daemon, &reading, &writing, &failing, &last);
    for (int fd = 0; fd <= last; fd++) {
        int events = (FD_ISSET(fd, &reading) ? POLLIN : 0) | (FD_ISSET(fd, &writing) ? POLLOUT : 0);
        if (events) *p++ = (struct pollfd){.fd = fd, .events = (short)events};
    }
    return p;
}

static bool has_work(transport *t) {
    MHD_UNSIGNED_LONG_LONG milliseconds;
    return t->has_resumed || (MHD_get_timeout(t->daemon, &milliseconds) && !milliseconds);
}

static int milliseconds_to_wait(transport *t) {
    if (has_work(t)) return 0;
    const connection *c;
    bool sweeps_soon = t->now < t->next_accept || !LIST_EMPTY(&t->lingering);
    for (c = LIST_FIRST(&t->open); c && !sweeps_soon; c = LIST_NEXT(c, link))
        sweeps_soon = c->phase != PHASE_IDLE;
    return sweeps_soon ? (int)(SWEEP_SECONDS * 1000) : t->count ? 1000 : -1;
}

void transport_wait(transport *t) {
    struct pollfd *p = t->polled;
    *p++ = (struct pollfd){.fd = t->wake_pipe[0], .events = POLLIN};
    *p++ = (struct pollfd){.fd = t->now < t->next_accept ? -1 : t->listener, .events = POLLIN};
    connection *c, *next;
    LIST_FOREACH(c, &t->lingering, link) *p++ = (struct pollfd){.fd = c->socket, .events = POLLIN};
    p = list_library_sockets(t, p);
    poll(t->polled, (nfds_t)(p - t->polled), milliseconds_to_wait(t));
    t->now = seconds_now();

    char byte;
    if (t->polled[POLLED_WAKE].revents && read(t->wake_pipe[0], &byte, 1) == 1)
        atomic_exchange(&t->is_woken, false);
    p = t->polled + POLLED_LISTENER + 1;
    for (c = LIST_FIRST(&t->lingering); c; c = next) {
        next = LIST_NEXT(c, link);
        if (p++->revents) discard_input(c);
    }
    if (t->polled[POLLED_LISTENER].revents) accept_waiting(t);
}

static void resume_uploads(transport *t) {
    t->has_held_upload = false;
    connection *c;
    LIST_FOREACH(c, &t->open, link) {
        if (c->phase != PHASE_BODY || !c->is_suspended) continue;
        c->since = t->now; /* it is not the client that has stalled */
        if (http_upload_is_behind(&c->request.upload))
            t->has_held_upload = true;
        else
            http_resume(&c->request);
    }
}

void transport_run(transport *t) {
    if (t->has_held_upload) resume_uploads(t);
    if (t->now >= t->next_sweep) sweep(t);
    /* A stream's bytes are fetched in one pass and written in the next. */
    for (int pass = 0; pass < 2 && (!pass || has_work(t)); pass++) {
        t->has_resumed = false;
        MHD_run(t->daemon);
    }
}

/* ---- Setting up ---- */

/* The usual soft limit on open files is below our limit on connections, so this raises it. */
static size_t most_connections(void) {
    struct rlimit files = {.rlim_cur = FD_SETSIZE};
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        struct rlimit raised = {files.rlim_max, files.rlim_max};
#ifdef __APPLE__ /* its hard limit is infinite, which it refuses as a soft one */
        if (raised.rlim_cur > OPEN_MAX) raised.rlim_cur = OPEN_MAX;
#endif
        if (!setrlimit(RLIMIT_NOFILE, &raised)) files = raised;
    }
    int64_t usable = files.rlim_cur < INT_MAX ? (int64_t)files.rlim_cur : INT_MAX;
    if (!MHD_is_feature_supported(MHD_FEATURE_EPOLL)) usable = min64(usable, FD_SETSIZE);
    return (size_t)min64(usable - min64(usable / 2, SPARE_DESCRIPTORS), LIMIT_CONNECTIONS);
}

static lathe_status start(transport *t, lathe_error *error) {
    if (pipe(t->wake_pipe))
        return FAIL(error, LATHE_ERROR_IO, "cannot start the server: %s", strerror(errno));
    for (int end = 0; end < 2; end++) fcntl(t->wake_pipe[end], F_SETFD, FD_CLOEXEC);
    t->polled = calloc(t->most + 4, sizeof *t->polled);
    if (!t->polled) return FAIL_MEMORY(error);
    t->daemon = connection_start_daemon(t);
    if (!t->daemon) return FAIL(error, LATHE_ERROR_IO, "cannot start libmicrohttpd");
    return LATHE_OK;
}

lathe_status transport_new(const server_options *options, int listener, http_dispatch *dispatch,
                           void *context, transport **made, lathe_error *error) {
    transport *t = malloc(sizeof *t);
    if (!t) {
        close(listener);
        return FAIL_MEMORY(error);
    }
    *t = (transport){.options = options,
                     .dispatch = dispatch,
                     .context = context,
                     .most = most_connections(),
                     .listener = listener,
                     .wake_pipe = {-1, -1},
                     .now = seconds_now()};
    lathe_status status = start(t, error);
    if (status == LATHE_OK)
        *made = t;
    else
        transport_free(t);
    return status;
}

void transport_free(transport *t) {
    if (!t) return;
    transport_abort_all(t);
    if (t->daemon) MHD_stop_daemon(t->daemon);
    const int descriptors[] = {t->listener, t->wake_pipe[0], t->wake_pipe[1]};
    for (size_t i = 0; i < COUNT_OF(descriptors); i++)
        if (descriptors[i] >= 0) close(descriptors[i]);
    free(t->polled);
    free(t);
}
