/* Reporting a failure to the caller. */
#pragma once

#include "lathe.h"

/* Writes the status and a one-line message to `error`, which may be NULL. */
void error_set(lathe_error *error, lathe_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message that is already in `error`. */
void error_prefix(lathe_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* `return FAIL(error, status, format, ...)`. A macro, so that analysers see the status. */
#define FAIL(error, status, ...) (error_set((error), (status), __VA_ARGS__), (status))
#define FAIL_MEMORY(error) FAIL((error), LATHE_ERROR_MEMORY, "out of memory")

/* Returns a failed call's status from a function that has nothing to release. */
#define TRY(call)                              \
    do {                                       \
        lathe_status tried_ = (call);          \
        if (tried_ != LATHE_OK) return tried_; \
    } while (0)
