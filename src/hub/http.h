/* GET requests to a hub, over libcurl. */
#pragma once

#include <json-c/json.h>

#include "base/buffer.h"
#include "hub/hub.h"

/* The link to one hub, for the length of one pull. */
typedef struct http_client {
    buffer base;            /* the hub's address, with no final slash */
    buffer token;           /* if any; sent only to addresses under `base` */
    bool token_was_refused; /* and has been dropped */
    const char *accept;
    int retries;                     /* of one request, after passing faults */
    long text_timeout, file_timeout; /* seconds of silence that end a request; 0: the default */
    bool hides_files;                /* every stage is reported as HUB_STAGE_MANIFEST */
    hub_progress progress;           /* reported again while a request waits */
    hub_progress_callback *callback;
    void *callback_context;
    void *curl; /* kept, so that connections are too */
} http_client;

typedef struct http_reply {
    long code; /* 0 if no answer came */
    bool worth_retrying;
    long rate_limit_wait, retry_after; /* the seconds that those headers state, or 0 */
    char error_code[64];               /* Hugging Face's X-Error-Code */
    char error_message[200];           /* and X-Error-Message */
    char next_page[2048];              /* from the Link header */
} http_reply;

/* Of a file. An `end` of 0 is the file's own. */
typedef struct http_range {
    uint64_t start, end;
} http_range;

/* Takes the body of a successful answer, piece by piece. */
typedef lathe_status http_sink(void *context, const http_reply *reply, const char *bytes,
                               size_t length, lathe_error *error);

void http_set_base(http_client *client, const char *address);
void http_client_free(http_client *client);

/* Tells the caller of client->progress. LATHE_ERROR_CANCELLED if the caller has had enough. */
lathe_status http_report(http_client *client, lathe_error *error);
lathe_status http_warn(http_client *client, lathe_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Sleeps, reporting all the while. */
lathe_status http_pause(http_client *client, double seconds, lathe_error *error);

/* $LATHE_PULL_RETRIES, or the default. */
int http_usual_retries(void);
/* After a request's `failures`th failure in a row, which `error` describes: waits and returns
 * LATHE_OK if it should be sent again. Otherwise returns `status`, or LATHE_ERROR_CANCELLED. */
lathe_status http_back_off(http_client *client, lathe_status status, const http_reply *reply,
                           int failures, lathe_error *error);

/* Asks once for a range of a file; a reply whose code is not 206 starts at 0 all the same. Any code
 * outside 200-299 is a failure, which the caller may explain better from `reply`. */
lathe_status http_get(http_client *client, const char *url, http_range range, http_sink *sink,
                      void *context, http_reply *reply, lathe_error *error);
/* Appends exactly that range, which has an end, even if the server ignores ranges. Passing faults
 * are retried. */
lathe_status http_get_range(http_client *client, const char *url, http_range range, buffer *bytes,
                            http_reply *reply, lathe_error *error);
/* A small body, whole. Passing faults are retried. */
lathe_status http_get_text(http_client *client, const char *url, buffer *body, http_reply *reply,
                           lathe_error *error);
lathe_status http_get_json(http_client *client, const char *url, json_object **body,
                           http_reply *reply, lathe_error *error);

/* Appends a path, escaping all but its slashes. */
void http_append_path(buffer *url, const char *path);
