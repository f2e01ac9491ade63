/* A growing run of bytes, for text and for arrays. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Starts as {0}. After any successful append, a zero byte follows the data. A failed allocation
 * sets `failed` and turns later appends into no-ops, so a writer checks once, at the end. */
typedef struct buffer {
    char *data;
    size_t length;
    size_t capacity;
    bool failed;
} buffer;

/* Adds `length` unset bytes and returns them, or NULL. */
void *buffer_extend(buffer *b, size_t length);
void buffer_append(buffer *b, const void *bytes, size_t length);
void buffer_append_string(buffer *b, const char *string);
void buffer_printf(buffer *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buffer_truncate(buffer *b, size_t length);
void buffer_free(buffer *b);
