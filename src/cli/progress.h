/* Showing a download. */
#pragma once

#include "lathe.h"

typedef struct size_text {
    char text[16];
} size_text;

/* In decimal units, as the hubs give them: "269 MB". */
size_text progress_format_size(double bytes);

/* hub_pull, with a bar when standard error is a terminal and a line for each file otherwise. */
lathe_status progress_pull(const char *name, lathe_error *error);
