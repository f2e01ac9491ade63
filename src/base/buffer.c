#include "base/buffer.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *buffer_extend(buffer *b, size_t length) {
    if (length >= SIZE_MAX / 4 - b->length) b->failed = true;
    if (b->failed) return NULL;
    size_t needed = b->length + length + 1;
    if (needed > b->capacity) {
        size_t capacity = needed > 2 * b->capacity ? needed + 31 : 2 * b->capacity;
        char *data = realloc(b->data, capacity);
        if (!data) {
            b->failed = true;
            return NULL;
        }
        b->data = data;
        b->capacity = capacity;
    }
    char *added = b->data + b->length;
    b->length += length;
    b->data[b->length] = '\0';
    return added;
}

void buffer_append(buffer *b, const void *bytes, size_t length) {
    void *added = buffer_extend(b, length);
    if (added && length) memcpy(added, bytes, length);
}

void buffer_append_string(buffer *b, const char *string) {
    buffer_append(b, string, strlen(string));
}

void buffer_printf(buffer *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *added = buffer_extend(b, (size_t)length);
    if (!added) return;
    va_start(arguments, format);
    vsnprintf(added, (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void buffer_truncate(buffer *b, size_t length) {
    if (length >= b->length) return;
    b->length = length;
    b->data[length] = '\0';
}

void buffer_free(buffer *b) {
    free(b->data);
    *b = (buffer){0};
}
