/* Finding stop strings in a reply that arrives a token at a time. */
#pragma once

#include <stddef.h>

typedef struct stop_scan {
    size_t safe;      /* leading bytes that belong to the reply whatever follows */
    const char *stop; /* the stop string that starts there, or NULL */
} stop_scan;

/* `text` is all that has not been sent yet. Without a match, the bytes after `safe` are the start
 * of some stop string, and must be held back. All strings are UTF-8, so no character is cut. */
stop_scan stop_strings_scan(const char *text, size_t length, const char *const *stops,
                            size_t stop_count);
