#include "engine/mask_worker.h"

#include "base/thread.h"
#include "text/reply/reply.h"

void mask_worker_init(mask_worker *w, void (*on_done)(void *), void *context) {
    *w = (mask_worker){.on_done = on_done, .context = context};
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->changed, NULL);
}

/* One mask for each turn in the queue, so that a job with many choices starves no other. */
static void *work(void *argument) {
    mask_worker *w = argument;
    pthread_mutex_lock(&w->lock);
    while (!w->stopping) {
        job *j = w->in_hand = w->queue;
        if (!j) {
            pthread_cond_wait(&w->changed, &w->lock);
            continue;
        }
        w->queue = j->next_for_mask;
        pthread_mutex_unlock(&w->lock);
        grammar_matcher_prepare(j->slow_choice->reply->matcher);
        pthread_mutex_lock(&w->lock);
        w->in_hand = NULL;
        pthread_mutex_unlock(&w->lock);
        w->on_done(w->context);
        pthread_mutex_lock(&w->lock);
    }
    pthread_mutex_unlock(&w->lock);
    return NULL;
}

void mask_worker_stop(mask_worker *w) {
    pthread_mutex_lock(&w->lock);
    w->stopping = true;
    pthread_cond_signal(&w->changed);
    pthread_mutex_unlock(&w->lock);
    if (w->has_thread) pthread_join(w->thread, NULL);
    w->has_thread = false;
}

void mask_worker_free(mask_worker *w) {
    pthread_cond_destroy(&w->changed);
    pthread_mutex_destroy(&w->lock);
}

/* Where the job is in the queue, or else the queue's end. */
static job **place_of(mask_worker *w, const job *j) {
    job **place = &w->queue;
    while (*place && *place != j) place = &(*place)->next_for_mask;
    return place;
}

static bool is_away(mask_worker *w, const job *j) {
    if (!j->slow_choice) return false;
    pthread_mutex_lock(&w->lock);
    bool is_there = w->in_hand == j || *place_of(w, j);
    pthread_mutex_unlock(&w->lock);
    return is_there;
}

static choice *find_slow_choice(const job *j) {
    for (choice *c = j->choices; j->rules && c < j->choices + j->request->choices; c++)
        if (!c->finished && c->reply->matcher && grammar_matcher_is_slow(c->reply->matcher))
            return c;
    return NULL;
}

bool mask_worker_keeps(mask_worker *w, job *j) {
    if (is_away(w, j)) return true;
    j->slow_choice = find_slow_choice(j);
    if (!j->slow_choice) return false;
    if (!w->has_thread) w->has_thread = thread_start(&w->thread, work, w) == 0;
    if (!w->has_thread) return false; /* the step makes the mask itself, as it does any other */
    pthread_mutex_lock(&w->lock);
    j->next_for_mask = NULL;
    *place_of(w, j) = j;
    pthread_cond_signal(&w->changed);
    pthread_mutex_unlock(&w->lock);
    return true;
}

bool mask_worker_recall(mask_worker *w, job *j) {
    if (!j->slow_choice) return true;
    pthread_mutex_lock(&w->lock);
    job **place = place_of(w, j);
    if (*place) *place = j->next_for_mask;
    bool is_back = w->in_hand != j;
    pthread_mutex_unlock(&w->lock);
    return is_back;
}
