/* An HTTP request and the ways to answer it. Only for the loop's thread. */
#pragma once

#include "base/buffer.h"
#include "server/http/upload.h"
#include "server/problem.h"

/* Starts an upload to this path, of so many bytes or more. False, with the problem set, for a
 * refusal. */
typedef bool http_receiver(const char *path, uint64_t bytes, http_upload *upload, problem *p);

typedef struct http_request {
    const char *method;
    const char *target;  /* as it was sent */
    const char *path;    /* of the target, decoded */
    uint64_t body_bytes; /* as announced, until the body is here */
    buffer body;         /* may be taken, once it is whole */
    http_upload upload;  /* set before the body is read; may be taken, once that is whole */
    bool is_whole;
    bool is_late;    /* it began after the server was told to stop */
    problem problem; /* that the transport found, which the reply must tell */
} http_request;

/* Called for a whole request, which it must answer or defer. If there is a body, it is also called
 * before that is read, and may answer then: the body is never stored, and the connection closes. */
typedef void http_dispatch(void *context, http_request *request);

/* HEAD counts as GET. */
bool http_method_is(const http_request *request, const char *method);
/* NULL if the request has none. */
const char *http_header(const http_request *request, const char *name);
/* A parameter of the target's query, decoded; NULL if it has none. */
const char *http_query(const http_request *request, const char *name);
/* The client's numeric address. */
const char *http_peer(const http_request *request);

/* Sets the request's problem: its body is over the limit. */
void http_refuse_size(http_request *request);

/* For the reply. Those of a dispatch that does not answer before the body are dropped. */
void http_add_header(http_request *request, const char *name, const char *value);
void http_reply(http_request *request, int status, const char *type, const buffer *content);

/* Whoever answers a request later. */
typedef struct http_responder {
    /* Copies up to `room` of a stream's next bytes, when the socket has taken those before.
     * Returns their count; 0 to pause until http_resume; or HTTP_STREAM_END. */
    ptrdiff_t (*read)(void *context, char *to, size_t room);
    /* The reply is written, or the connection is lost. The request is gone. */
    void (*ended)(void *context);
    void *context;
} http_responder;

enum { HTTP_STREAM_END = -1 };

/* In place of a reply from the dispatch. http_reply or http_reply_stream follows. */
void http_defer(http_request *request, http_responder responder);
void http_reply_stream(http_request *request, const char *type);
/* A stream has more to read. */
void http_resume(http_request *request);
/* Closes the connection. The responder hears of it later. */
void http_abort(http_request *request);
