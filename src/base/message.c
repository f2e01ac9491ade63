#include "base/message.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

enum { LONGEST_WHOLE = 3 * 4096 }; /* two paths and a cause */

static bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

/* The cause comes after the name, so it is the middle that gives way. */
static void shorten(char *line, size_t size, const char *whole) {
    static const char gap[] = "...";
    size_t length = strlen(whole);
    if (length < size) {
        memcpy(line, whole, length + 1);
        return;
    }
    size_t head = (size - sizeof gap) / 2, tail = length - head;
    while (head > 0 && continues_character(whole[head])) head--;
    while (continues_character(whole[tail])) tail++;
    snprintf(line, size, "%.*s%s%s", (int)head, whole, gap, whole + tail);
}

static bool is_unprintable(utf8proc_int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}

void message_format(char *line, size_t size, const char *format, va_list arguments) {
    char whole[LONGEST_WHOLE];
    vsnprintf(whole, sizeof whole, format, arguments);
    shorten(line, size, whole);
    message_make_printable(line);
}

void message_make_printable(char *line) {
    utf8proc_uint8_t *at = (utf8proc_uint8_t *)line;
    while (*at) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate(at, -1, &character);
        if (length < 0) {
            *at++ = '?';
            continue;
        }
        if (is_unprintable(character)) memset(at, ' ', (size_t)length);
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
