/* The socket that clients connect to. */
#pragma once

#include "lathe.h"

typedef struct listener {
    int socket;       /* does not block */
    char url[160];    /* with the port that the system chose */
    bool on_loopback; /* no other machine can reach it */
} listener;

lathe_status listener_open(const char *host, int port, listener *opened, lathe_error *error);
