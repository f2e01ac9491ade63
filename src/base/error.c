#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

/* Messages quote names from files and requests, and may be cut short. Whatever those held, the
 * result is one line of valid UTF-8 that is safe on a terminal and in JSON. */
static void make_printable(char *message) {
    utf8proc_uint8_t *at = (utf8proc_uint8_t *)message;
    while (*at) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate(at, -1, &character);
        if (length < 0) {
            *at++ = '?';
            continue;
        }
        if (utf8proc_category(character) == UTF8PROC_CATEGORY_CC) memset(at, ' ', (size_t)length);
        at += length;
    }
}

void error_set(lathe_error *error, lathe_status status, const char *format, ...) {
    if (!error) return;
    char message[sizeof error->message]; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    make_printable(message);
    error->status = status;
    memcpy(error->message, message, sizeof message);
}

void error_prefix(lathe_error *error, const char *format, ...) {
    if (!error) return;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_set(error, error->status, "%s: %s", context, error->message);
}
