/* libmicrohttpd's callbacks, and the calls of request.h. */
#include "server/http/connection.h"

#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/common.h"
#include "server/request_limits.h"

enum {
    /* All that the library holds for a connection: headers, a copy of the cookies, and a reply's.
     */
    CONNECTION_MEMORY_BYTES = 2 * LIMIT_HEADER_BYTES + (16 << 10),
    STREAM_BLOCK_BYTES = 16 << 10,
    /* A body this small is never dropped, so large ones cannot shut out ordinary chats. */
    SMALL_BODY_BYTES = 128 << 10,
};

/* ---- Answering ---- */

bool http_method_is(const http_request *request, const char *method) {
    return !strcmp(strcmp(request->method, "HEAD") ? request->method : "GET", method);
}

const char *http_header(const http_request *request, const char *name) {
    return MHD_lookup_connection_value(((const connection *)request)->library, MHD_HEADER_KIND,
                                       name);
}

const char *http_query(const http_request *request, const char *name) {
    return MHD_lookup_connection_value(((const connection *)request)->library,
                                       MHD_GET_ARGUMENT_KIND, name);
}

const char *http_peer(const http_request *request) { return ((const connection *)request)->peer; }

void http_add_header(http_request *request, const char *name, const char *value) {
    buffer *headers = &((connection *)request)->headers;
    buffer_append(headers, name, strlen(name) + 1);
    buffer_append(headers, value, strlen(value) + 1);
}

void http_defer(http_request *request, http_responder responder) {
    ((connection *)request)->responder = responder;
}

/* The library then leaves the connection alone, and does not time it. */
static void suspend(connection *c) {
    c->is_suspended = true;
    MHD_suspend_connection(c->library);
}

void http_resume(http_request *request) {
    connection *c = (connection *)request;
    if (!c->is_suspended) return;
    c->is_suspended = false;
    c->transport->has_resumed = true;
    MHD_resume_connection(c->library);
}

/* The library has no call for this, but closes a socket that it finds shut. */
void http_abort(http_request *request) {
    connection *c = (connection *)request;
    c->is_aborted = true;
    shutdown(c->socket, SHUT_RDWR);
    http_resume(request);
}

/* `response` is NULL if memory ran out. */
static void set_response(connection *c, int status, const char *type,
                         struct MHD_Response *response) {
    http_request *request = &c->request;
    if (type) http_add_header(request, "Content-Type", type);
    http_add_header(request, "Cache-Control", "no-cache");
    if (status == STATUS_BUSY) http_add_header(request, "Retry-After", "1");
    if (status == STATUS_UNAUTHORIZED) http_add_header(request, "WWW-Authenticate", "Bearer");
    if (c->transport->is_draining) http_add_header(request, "Connection", "close");
    c->status = status;
    c->response = response;
    if (!response || c->headers.failed) {
        http_abort(request);
        return;
    }
    for (const char *name = c->headers.data; name < c->headers.data + c->headers.length;) {
        const char *value = name + strlen(name) + 1;
        MHD_add_response_header(response, name, value);
        name = value + strlen(value) + 1;
    }
    http_resume(request);
}

void http_reply(http_request *request, int status, const char *type, const buffer *content) {
    set_response((connection *)request, status, type,
                 content->failed ? NULL
                                 : MHD_create_response_from_buffer(content->length, content->data,
                                                                   MHD_RESPMEM_MUST_COPY));
}

static ssize_t on_room(void *context, uint64_t position, char *to, size_t room) {
    (void)position;
    connection *c = context;
    if (c->is_aborted) return MHD_CONTENT_READER_END_WITH_ERROR;
    ptrdiff_t length = c->responder.read(c->responder.context, to, room);
    if (length == HTTP_STREAM_END) return MHD_CONTENT_READER_END_OF_STREAM;
    if (!length) suspend(c);
    return length;
}

void http_reply_stream(http_request *request, const char *type) {
    http_add_header(request, "X-Accel-Buffering", "no"); /* or nginx would hold tokens back */
    set_response((connection *)request, STATUS_OK, type,
                 MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, on_room,
                                                   request, NULL));
}

/* ---- A request's arrival ---- */

static void enter(connection *c, connection_phase phase) {
    if (c->phase == PHASE_BODY) c->transport->arriving_bytes -= c->request.body.length;
    c->phase = phase;
    c->since = c->transport->now;
    c->unread_since = 0;
    c->received = 0;
}

static void *on_request_line(void *unused, const char *target, struct MHD_Connection *library) {
    (void)unused;
    connection *c =
        MHD_get_connection_info(library, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!c) return NULL;
    enter(c, PHASE_HEAD);
    c->request.target = strdup(target ? target : ""); /* the library decodes its own in place */
    c->request.is_late = c->transport->is_draining;
    return c;
}

/* A target may be a whole URL (RFC 9112, 3.2.2). */
static const char *path_of(const char *url) {
    if (strncasecmp(url, "http://", 7) != 0 && strncasecmp(url, "https://", 8) != 0) return url;
    const char *path = strchr(strstr(url, "//") + 2, '/');
    return path ? path : "/";
}

typedef struct framing {
    const char *length;
    bool is_chunked, is_unclear;
} framing;

/* Spaces after a value are no part of it (RFC 9110, 5.5). Before 1.0 the library leaves them, in
 * the buffer that it read them into. */
static void trim_value(const char *value) {
    char *end = (char *)value + strlen(value);
    while (end > value && (end[-1] == ' ' || end[-1] == '\t')) *--end = '\0';
}

static enum MHD_Result scan_header(void *context, enum MHD_ValueKind kind, const char *name,
                                   const char *value) {
    (void)kind;
    framing *f = context;
    trim_value(value);
    if (!strcasecmp(name, "Content-Length")) {
        f->is_unclear |= f->length && strcmp(f->length, value) != 0;
        f->length = value;
    } else if (!strcasecmp(name, "Transfer-Encoding")) {
        f->is_unclear |= f->is_chunked || strcasecmp(value, "chunked") != 0;
        f->is_chunked = true;
    }
    return MHD_YES;
}

void http_refuse_size(http_request *request) {
    problem_set(&request->problem, STATUS_TOO_LARGE, "body", "must be at most %d bytes",
                LIMIT_BODY_BYTES);
}

/* Returns whether a body follows. */
static bool check_head(connection *c) {
    http_request *request = &c->request;
    if (MHD_get_connection_info(c->library, MHD_CONNECTION_INFO_REQUEST_HEADER_SIZE)->header_size >
        LIMIT_HEADER_BYTES)
        problem_set(&request->problem, STATUS_BAD_REQUEST, "headers", "must be at most %d bytes",
                    LIMIT_HEADER_BYTES);
    framing f = {0};
    MHD_get_connection_values(c->library, MHD_HEADER_KIND, scan_header, &f);
    /* A proxy in front might see the body end elsewhere (RFC 9112, 6.3). */
    if (f.is_unclear || (f.length && f.is_chunked))
        problem_set(&request->problem, STATUS_BAD_REQUEST, "headers",
                    "must frame the body by one Content-Length, or by Transfer-Encoding: chunked");
    request->body_bytes = f.length ? strtoull(f.length, NULL, 10) : 0;
    return request->body_bytes || f.is_chunked || f.is_unclear;
}

/* The library takes no reply in the middle of a body, so the rest is read and thrown away. */
static void drop_body(connection *c) {
    c->transport->arriving_bytes -= c->request.body.length;
    buffer_free(&c->request.body);
}

/* The large body that has been silent for longest gives way, so stalled ones shut nobody out. */
static void keep_bodies_within_limit(transport *t) {
    while (t->arriving_bytes > LIMIT_ALL_BODY_BYTES) {
        connection *c, *stalest = NULL;
        LIST_FOREACH(c, &t->open, link) {
            if (c->phase != PHASE_BODY || c->request.body.length <= SMALL_BODY_BYTES) continue;
            if (!stalest || c->since <= stalest->since) stalest = c;
        }
        if (!stalest) return;
        problem_set(&stalest->request.problem, STATUS_BUSY, "body",
                    "is large, and %d bytes of others are arriving; try again shortly",
                    LIMIT_ALL_BODY_BYTES);
        drop_body(stalest);
    }
}

static void take_body(connection *c, const char *bytes, size_t length) {
    http_request *request = &c->request;
    c->since = c->transport->now;
    c->unread_since = 0;
    if (request->upload.context) { /* only what follows a failure counts as thrown away */
        http_upload_add(&request->upload, c->transport, bytes, length, &request->problem);
        if (request->problem.status) http_upload_free(&request->upload);
        return;
    }
    c->received += length;
    if (c->received > LIMIT_BODY_BYTES) http_refuse_size(request);
    if (!request->problem.status) buffer_append(&request->body, bytes, length);
    if (request->body.failed) problem_out_of_memory(&request->problem);
    if (request->problem.status) {
        drop_body(c);
        if (c->received > LIMIT_REFUSED_BODY_BYTES) http_abort(request);
        return;
    }
    c->transport->arriving_bytes += length;
    keep_bodies_within_limit(c->transport);
}

static void dispatch(connection *c) {
    buffer_free(&c->headers);
    c->transport->dispatch(c->transport->context, &c->request);
}

static enum MHD_Result queue_response(connection *c) {
    struct MHD_Response *response = c->response;
    c->response = NULL;
    enum MHD_Result queued = MHD_queue_response(c->library, (unsigned)c->status, response);
    MHD_destroy_response(response);
    return queued;
}

/* Called after the headers, for each piece of the body, after the body, and whenever a request
 * that has no response yet is resumed. */
static enum MHD_Result on_progress(void *unused, struct MHD_Connection *library, const char *url,
                                   const char *method, const char *version, const char *bytes,
                                   size_t *length, void **context) {
    (void)unused, (void)library, (void)version;
    connection *c = *context;
    if (!c || c->is_aborted || !c->request.target) return MHD_NO;
    if (c->phase == PHASE_HEAD) {
        c->request.method = method;
        c->request.path = path_of(url);
        if (check_head(c)) dispatch(c);
        c->was_refused_early = c->status != 0;
        enter(c, c->was_refused_early ? PHASE_REPLY : PHASE_BODY);
    } else if (*length && http_upload_is_behind(&c->request.upload)) {
        c->transport->has_held_upload = true;
        suspend(c); /* the library offers these bytes again */
    } else if (*length) {
        take_body(c, bytes, *length);
        *length = 0;
    } else if (c->phase == PHASE_BODY) {
        enter(c, PHASE_REPLY);
        c->request.is_whole = true;
        c->request.body_bytes = c->request.body.length;
        dispatch(c);
        buffer_free(&c->request.body);
    }
    if (c->is_aborted) return MHD_NO;
    if (c->response) return queue_response(c);
    if (c->phase == PHASE_REPLY) suspend(c);
    return MHD_YES;
}

static void end_request(connection *c) {
    enter(c, PHASE_IDLE);
    if (c->responder.ended) c->responder.ended(c->responder.context);
    if (c->response) MHD_destroy_response(c->response);
    free((char *)c->request.target);
    http_upload_free(&c->request.upload);
    buffer_free(&c->request.body);
    buffer_free(&c->headers);
    c->request = (http_request){0};
    c->responder = (http_responder){0};
    c->response = NULL;
    c->status = 0;
}

static void on_request_ended(void *unused, struct MHD_Connection *library, void **context,
                             enum MHD_RequestTerminationCode why) {
    (void)unused, (void)library, (void)why;
    if (*context) end_request(*context);
}

/* ---- A connection's life ---- */

static connection *connection_new(transport *t, struct MHD_Connection *library) {
    connection *c = malloc(sizeof *c);
    if (!c) return NULL;
    *c = (connection){
        .transport = t,
        .library = library,
        .socket = MHD_get_connection_info(library, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .since = t->now,
    };
    const struct sockaddr *peer =
        MHD_get_connection_info(library, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    socklen_t size =
        peer->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    getnameinfo(peer, size, c->peer, sizeof c->peer, NULL, 0, NI_NUMERICHOST);
    LIST_INSERT_HEAD(&t->open, c, link);
    t->count++;
    return c;
}

void connection_free(connection *c) {
    if (c->phase == PHASE_LINGER) close(c->socket);
    LIST_REMOVE(c, link);
    c->transport->count--;
    free(c);
}

static bool has_unread_bytes(const connection *c) {
    int waiting = 0;
    return c->was_refused_early || (!ioctl(c->socket, FIONREAD, &waiting) && waiting);
}

/* The library is about to close its socket, so one that lingers keeps a copy. */
static void close_connection(connection *c) {
    end_request(c);
    c->library = NULL;
    c->socket = !c->is_aborted && has_unread_bytes(c) ? fcntl(c->socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (c->socket < 0) {
        connection_free(c);
        return;
    }
    enter(c, PHASE_LINGER);
    LIST_REMOVE(c, link);
    LIST_INSERT_HEAD(&c->transport->lingering, c, link);
}

static void on_connection(void *t, struct MHD_Connection *library, void **context,
                          enum MHD_ConnectionNotificationCode what) {
    if (what == MHD_CONNECTION_NOTIFY_STARTED)
        *context = connection_new(t, library);
    else if (*context)
        close_connection(*context);
}

struct MHD_Daemon *connection_start_daemon(transport *t) {
    /* clang-format off */
    return MHD_start_daemon(
        MHD_USE_AUTO | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_progress, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, t,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, NULL,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_ended, NULL,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)t->most,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY_BYTES,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)LIMIT_SILENT_SECONDS,
        MHD_OPTION_END);
    /* clang-format on */
}
