#include "server/http/upload.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/thread.h"
#include "server/http/transport.h"

enum { MOST_WAITING_BYTES = 1 << 20 };

typedef struct upload_queue {
    http_upload target;
    transport *transport;
    pthread_t thread;
    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    buffer waiting;
    problem problem;
    bool has_ended;
} upload_queue;

static void *write_waiting(void *context) {
    upload_queue *q = context;
    buffer taken = {0};
    problem p = {0};
    pthread_mutex_lock(&q->lock);
    while (q->waiting.length || !q->has_ended) {
        if (!q->waiting.length) {
            pthread_cond_wait(&q->changed, &q->lock);
            continue;
        }
        buffer emptied = taken;
        taken = q->waiting;
        q->waiting = emptied;
        pthread_mutex_unlock(&q->lock);
        if (taken.length >= MOST_WAITING_BYTES) transport_wake(q->transport);
        if (taken.failed) problem_out_of_memory(&p);
        if (!p.status) q->target.write(q->target.context, taken.data, taken.length, &p);
        buffer_truncate(&taken, 0);
        pthread_mutex_lock(&q->lock);
        if (p.status) q->problem = p;
    }
    pthread_mutex_unlock(&q->lock);
    buffer_free(&taken);
    return NULL;
}

/* NULL if memory or threads ran out. */
static upload_queue *start_queue(const http_upload *upload, transport *t) {
    upload_queue *q = malloc(sizeof *q);
    if (!q) return NULL;
    *q = (upload_queue){*upload, t, .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER};
    if (thread_start(&q->thread, write_waiting, q) == 0) return q;
    free(q);
    return NULL;
}

bool http_upload_is_behind(const http_upload *upload) {
    upload_queue *q = upload->queue;
    if (!q) return false;
    pthread_mutex_lock(&q->lock);
    bool is_behind = q->waiting.length >= MOST_WAITING_BYTES;
    pthread_mutex_unlock(&q->lock);
    return is_behind;
}

void http_upload_add(http_upload *upload, transport *t, const char *bytes, size_t length,
                     problem *p) {
    if (!upload->queue) upload->queue = start_queue(upload, t);
    upload_queue *q = upload->queue;
    if (!q) {
        problem_set(p, STATUS_BUSY, NULL, "the server cannot start a thread; try again shortly");
        return;
    }
    pthread_mutex_lock(&q->lock);
    buffer_append(&q->waiting, bytes, length);
    if (q->problem.status) *p = q->problem;
    if (q->waiting.failed) problem_out_of_memory(p);
    pthread_mutex_unlock(&q->lock);
    pthread_cond_signal(&q->changed);
}

/* With nobody to tell of a problem, what still waits is dropped. */
static void end_queue(http_upload *upload, problem *p) {
    upload_queue *q = upload->queue;
    if (!q) return;
    pthread_mutex_lock(&q->lock);
    q->has_ended = true;
    if (!p) buffer_free(&q->waiting);
    pthread_mutex_unlock(&q->lock);
    pthread_cond_signal(&q->changed);
    pthread_join(q->thread, NULL);
    if (p && q->problem.status) *p = q->problem;
    pthread_cond_destroy(&q->changed);
    pthread_mutex_destroy(&q->lock);
    buffer_free(&q->waiting);
    free(q);
    upload->queue = NULL;
}

bool http_upload_finish(http_upload *upload, problem *p) {
    end_queue(upload, p);
    return !p->status;
}

void http_upload_free(http_upload *upload) {
    end_queue(upload, NULL);
    if (upload->context) upload->free(upload->context);
    *upload = (http_upload){0};
}
