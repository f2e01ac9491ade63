/* A thread for slow masks. A job that needs one sits out the steps until it is made, so that one
 * intricate schema holds up no other request. All of these are for the engine's thread. */
#pragma once

#include <pthread.h>

#include "engine/job.h"

typedef struct mask_worker {
    void (*on_done)(void *context); /* called on the worker's thread */
    void *context;
    bool has_thread; /* it starts with the first slow mask */
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    job *queue;   /* oldest first, through `next_for_mask` */
    job *in_hand; /* the worker has the matcher of its `slow_choice` */
} mask_worker;

void mask_worker_init(mask_worker *w, void (*on_done)(void *), void *context);
/* Waits for the mask in hand. Jobs may be recalled after this, and none sent. */
void mask_worker_stop(mask_worker *w);
void mask_worker_free(mask_worker *w);

/* Whether the job must sit out the next step. If one of its masks is slow, it is sent for that. */
bool mask_worker_keeps(mask_worker *w, job *j);
/* Takes a job back, so that it may be freed. False if the worker is at work on it. */
bool mask_worker_recall(mask_worker *w, job *j);
