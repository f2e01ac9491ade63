/* A body of any size, which is written away as it arrives. A thread of its own does that, since a
 * disk may stall for seconds, and the loop carries every other client's tokens. */
#pragma once

#include "server/problem.h"

typedef struct http_upload {
    void (*write)(void *context, const char *bytes, size_t length, problem *p);
    void (*free)(void *context);
    void *context;              /* NULL if there is no upload */
    struct upload_queue *queue; /* NULL until bytes have come */
} http_upload;

struct transport;

/* Whether more bytes must wait. The transport is woken when they need not. */
bool http_upload_is_behind(const http_upload *upload);
/* Queues the bytes. Sets the problem if that fails, or writing earlier ones has. */
void http_upload_add(http_upload *upload, struct transport *t, const char *bytes, size_t length,
                     problem *p);
/* Waits until all is written, so is not for the loop. False, with the problem set, if that failed.
 */
bool http_upload_finish(http_upload *upload, problem *p);
void http_upload_free(http_upload *upload);
