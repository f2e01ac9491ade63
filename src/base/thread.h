/* Starting a thread. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* Signals are for the caller's threads, whose waits they are meant to interrupt. But a thread's
 * own faults, if blocked, would kill the program without running its handlers. */
static inline sigset_t thread_foreign_signals(void) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t signals;
    sigfillset(&signals);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&signals, faults[i]);
    return signals;
}

/* pthread_create, with those blocked, and the 8 MiB of stack that Linux gives by default and macOS
 * does not. */
static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    int code = pthread_attr_init(&attributes);
    if (code) return code;
    pthread_attr_setstacksize(&attributes, 8 << 20);
    sigset_t blocked = thread_foreign_signals(), before;
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    code = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return code;
}
