/* Reading the user's text. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/error.h"
#include "cli/cli.h"

enum { INPUT_LIMIT_MIB = 1024 };

static const char *name_of(const char *path) { return path ? path : "standard input"; }

lathe_status cli_read_bytes(const char *path, buffer *bytes, lathe_error *error) {
    if (!path && isatty(STDIN_FILENO)) cli_note("reading from the terminal; Ctrl-D ends the input");
    FILE *file = path ? fopen(path, "rb") : stdin;
    if (!file) return FAIL(error, LATHE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    const size_t limit = (size_t)INPUT_LIMIT_MIB << 20;
    char chunk[1 << 16];
    size_t length;
    do {
        length = fread(chunk, 1, sizeof chunk, file);
        buffer_append(bytes, chunk, length);
    } while (length == sizeof chunk && bytes->length <= limit && !bytes->failed);
    int failure = ferror(file) ? errno : 0;
    if (path) fclose(file);
    if (failure)
        return FAIL(error, LATHE_ERROR_IO, "cannot read %s: %s", name_of(path), strerror(failure));
    if (bytes->length > limit)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "%s is over the limit of %d MiB; give a part of it", name_of(path),
                    INPUT_LIMIT_MIB);
    return bytes->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status cli_check_text(const char *name, const char *text, size_t length, lathe_error *error) {
    return cli_check_text_from(name, 1, text, length, error);
}

lathe_status cli_check_text_from(const char *name, size_t line, const char *text, size_t length,
                                 lathe_error *error) {
    for (size_t at = 0; at < length;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width = utf8proc_iterate((const utf8proc_uint8_t *)text + at,
                                                  (utf8proc_ssize_t)(length - at), &character);
        if (width < 0 || character == 0)
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "%s is not UTF-8 text (byte 0x%02x on line %zu); save it as UTF-8", name,
                        (unsigned char)text[at], line);
        line += character == '\n';
        at += (size_t)width;
    }
    return LATHE_OK;
}

const char *cli_skip_mark(const char *text) {
    return text && strncmp(text, "\xef\xbb\xbf", 3) == 0 ? text + 3 : text;
}

lathe_status cli_read_text(const char *path, buffer *text, lathe_error *error) {
    TRY(cli_read_bytes(path, text, error));
    size_t mark = (size_t)(cli_skip_mark(text->data) - text->data);
    memmove(text->data, text->data + mark, text->length - mark);
    buffer_truncate(text, text->length - mark);
    return cli_check_text(name_of(path), text->data, text->length, error);
}
