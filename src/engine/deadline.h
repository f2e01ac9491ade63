/* Waiting on a condition until a time on the clock of seconds_now. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "base/common.h"

static inline struct timespec timespec_of(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - (double)whole) * 1e9)};
}

static inline void deadline_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* False once the deadline has passed. */
static inline bool deadline_wait(pthread_cond_t *condition, pthread_mutex_t *lock,
                                 double deadline) {
#ifdef __APPLE__ /* a condition has no choice of clock there, but can wait for a span */
    double left = deadline - seconds_now();
    if (left <= 0) return false;
    struct timespec span = timespec_of(left);
    return pthread_cond_timedwait_relative_np(condition, lock, &span) == 0;
#else
    struct timespec time = timespec_of(deadline);
    return pthread_cond_timedwait(condition, lock, &time) == 0;
#endif
}
