#include "base/message.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

void message_format(char *line, size_t size, const char *format, va_list arguments) {
    vsnprintf(line, size, format, arguments);
    utf8proc_uint8_t *at = (utf8proc_uint8_t *)line;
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

void message_log(log_callback *log, void *context, bool is_warning, const char *format,
                 va_list arguments) {
    if (!log) return;
    char line[1024];
    message_format(line, sizeof line, format, arguments);
    log(context, is_warning, line);
}
