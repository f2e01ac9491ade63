/* Starting a thread. */
#pragma once

#include <pthread.h>

/* pthread_create, with the 8 MiB of stack that Linux gives by default and macOS does not. */
static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    int code = pthread_attr_init(&attributes);
    if (code) return code;
    pthread_attr_setstacksize(&attributes, 8 << 20);
    code = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return code;
}
