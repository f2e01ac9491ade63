/* Waiting on a condition until a time on the clock of seconds_now. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "base/common.h"

static inline void deadline_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* False once the deadline has passed. */
static inline bool deadline_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                 double deadline) {
    struct timespec time = {.tv_sec = (time_t)deadline};
    time.tv_nsec = (long)((deadline - (double)time.tv_sec) * 1e9);
    return pthread_cond_timedwait(condition, lock, &time) == 0;
}
