/* Putting a file or folder in place whole, or not at all.
 *
 * It is written inside a hidden folder beside its destination, and then renamed. That folder is
 * locked while in use, so one that a killed process left is cleared by the next attempt. */
#pragma once

#include "formats/model_file.h"

enum { STAGING_PATH_BYTES = 4096 };

typedef struct staging {
    const model_file *source; /* never to be replaced */
    bool is_folder, may_replace;
    char destination[STAGING_PATH_BYTES];
    char hidden[STAGING_PATH_BYTES];
    char path[STAGING_PATH_BYTES]; /* to write at; a folder exists already */
    bool is_locked;
    int lock; /* the hidden folder's descriptor */
} staging;

/* Set the first three fields and zero the rest. Call staging_end even if this fails. */
lathe_status staging_begin(staging *s, const char *destination, lathe_error *error);
lathe_status staging_publish(staging *s, lathe_error *error);
/* Removes whatever was not published, and what it replaced. */
void staging_end(staging *s);
