#include "server/json_writer.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

#include "lathe.h"

size_t json_character_length(const char *text, size_t length) {
    utf8proc_int32_t character;
    utf8proc_ssize_t used =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, &character);
    return used > 0 ? (size_t)used : 0;
}

/* Python's splitlines breaks at these too, so clients built on it would cut an event in two. */
static const char *escape_of_line_break(const char *character, size_t length) {
    if (length == 2 && !memcmp(character, "\xc2\x85", 2)) return "\\u0085";
    if (length == 3 && !memcmp(character, "\xe2\x80\xa8", 3)) return "\\u2028";
    if (length == 3 && !memcmp(character, "\xe2\x80\xa9", 3)) return "\\u2029";
    return *character == '\n' ? "\\n" : NULL;
}

static bool is_plain(unsigned char byte) {
    return byte >= ' ' && byte < 0x80 && byte != '"' && byte != '\\';
}

static void write_string(buffer *out, const char *text, size_t length) {
    if (!text) {
        buffer_append_string(out, "null");
        return;
    }
    buffer_append_string(out, "\"");
    for (size_t at = 0; at < length;) {
        size_t start = at;
        while (at < length && is_plain((unsigned char)text[at])) at++;
        buffer_append(out, text + start, at - start);
        if (at == length) break;
        unsigned char byte = (unsigned char)text[at];
        size_t size = json_character_length(text + at, length - at);
        const char *escape = size ? escape_of_line_break(text + at, size) : "\\ufffd";
        if (escape)
            buffer_append_string(out, escape);
        else if (byte == '"' || byte == '\\')
            buffer_printf(out, "\\%c", byte);
        else if (byte < ' ')
            buffer_printf(out, "\\u%04x", byte);
        else
            buffer_append(out, text + at, size);
        at += size ? size : 1;
    }
    buffer_append_string(out, "\"");
}

static void write_number(buffer *out, double value) {
    if (isfinite(value))
        buffer_printf(out, "%.9g", value);
    else
        buffer_append_string(out, "null");
}

/* `directive` follows the percent sign. Returns its length. */
static size_t write_argument(buffer *out, const char *directive, va_list *arguments) {
    switch (*directive) {
    case 's': {
        const char *text = va_arg(*arguments, const char *);
        write_string(out, text, text ? strlen(text) : 0);
        return 1;
    }
    case '.': {
        int length = va_arg(*arguments, int);
        const char *text = va_arg(*arguments, const char *);
        write_string(out, text ? text : "", (size_t)length);
        return 3;
    }
    case 'd': buffer_printf(out, "%d", va_arg(*arguments, int)); return 1;
    case 'l': buffer_printf(out, "%lld", va_arg(*arguments, long long)); return 3;
    default:
        assert(*directive == 'g');
        write_number(out, va_arg(*arguments, double));
        return 1;
    }
}

void json_write(buffer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    while (*format) {
        size_t plain = strcspn(format, "%'");
        buffer_append(out, format, plain);
        format += plain;
        if (*format == '%') {
            format += 1 + write_argument(out, format + 1, &arguments);
        } else if (*format) {
            buffer_append_string(out, "\"");
            format++;
        }
    }
    va_end(arguments);
}

void json_write_comma(buffer *out) {
    if (out->length && !strchr("[{", out->data[out->length - 1])) json_write(out, ",");
}

void json_write_text(buffer *out, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        size_t size = json_character_length(text + at, length - at);
        bool is_spacing = text[at] == '\n' || text[at] == '\r'; /* a string cannot hold these */
        const char *other = is_spacing ? " "
                            : size     ? escape_of_line_break(text + at, size)
                                       : "\\ufffd";
        if (other)
            buffer_append_string(out, other);
        else
            buffer_append(out, text + at, size);
        at += size ? size : 1;
    }
}

void json_write_value(buffer *out, json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (text) json_write_text(out, text, strlen(text));
    out->failed |= !text;
}

void json_write_time(buffer *out, time_t time) {
    struct tm parts;
    char text[64] = "";
    if (gmtime_r(&time, &parts)) strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    json_write(out, "%s", text);
}

void json_write_floats(buffer *out, const buffer *floats) {
    const float *values = (const float *)floats->data;
    size_t count = floats->length / sizeof *values;
    json_write(out, "[");
    for (size_t i = 0; i < count; i++) json_write(out, i ? ",%g" : "%g", values[i]);
    json_write(out, "]");
}

void json_write_tokens(buffer *out, const buffer *tokens) {
    const lathe_token *values = (const lathe_token *)tokens->data;
    size_t count = tokens->length / sizeof *values;
    json_write(out, "[");
    for (size_t i = 0; i < count; i++) json_write(out, i ? ",%d" : "%d", values[i]);
    json_write(out, "]");
}

void json_write_bytes(buffer *out, const char *bytes, size_t count) {
    json_write(out, "[");
    for (size_t i = 0; i < count; i++) json_write(out, i ? ",%d" : "%d", (unsigned char)bytes[i]);
    json_write(out, "]");
}
