/* What all requests share. */
#pragma once

#include "server/server.h"

typedef struct service {
    const server_options *options;
    struct model_pool *pool;
    struct metrics *metrics;
    struct transport *transport;

    /* Only the loop's thread touches the rest. */
    struct channel *channels; /* of the exchanges in progress, as a list */
    size_t exchange_count;
    size_t body_bytes; /* of all of them */
    bool on_loopback;
    bool is_ready; /* the command line's models are loaded */
} service;

void service_log(const server_options *options, bool is_warning, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
