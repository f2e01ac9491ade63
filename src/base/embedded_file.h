/* A file that mk/embed.mk builds into the program. */
#pragma once

#include <stddef.h>

typedef struct embedded_file {
    const char *name;
    size_t size;
    const unsigned char *bytes;
} embedded_file;
