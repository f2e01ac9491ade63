/* Lines of text for the caller: errors' messages, and those of its log. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

/* Messages quote names from files and requests. Whatever those held, the result is one line of
 * valid UTF-8 that is safe on a terminal and in JSON. If it is too long, it loses its middle. */
void message_format(char *line, size_t size, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));

typedef void log_callback(void *context, bool is_warning, const char *line);

/* Gives such a line to `log`, which may be NULL. */
void message_log(log_callback *log, void *context, bool is_warning, const char *format,
                 va_list arguments) __attribute__((format(printf, 4, 0)));

/* Control characters and line breaks become spaces, and bytes that are not UTF-8 become "?". */
void message_make_printable(char *line);
