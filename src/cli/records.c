#include "cli/records.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/name.h"

enum { LINE_LIMIT_MIB = 64 };

void record_free(record *r) {
    buffer_free(&r->text);
    json_object_put(r->id);
    *r = (record){0};
}

lathe_status records_open(record_reader *reader, const char *path, lathe_error *error) {
    if (path && strcmp(path, "-") == 0) path = NULL;
    if (!path && isatty(STDIN_FILENO)) cli_note("reading from the terminal; Ctrl-D ends the input");
    reader->name = path ? path : "standard input";
    reader->file = path ? fopen(path, "rb") : stdin;
    if (!reader->file)
        return FAIL(error, LATHE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    struct stat about;
    if (fstat(fileno(reader->file), &about) == 0 && S_ISREG(about.st_mode))
        reader->bytes = (uint64_t)about.st_size;
    bool is_json = reader->field || name_ends_with(reader->name, ".jsonl") ||
                   name_ends_with(reader->name, ".json");
    if (!reader->format && is_json) reader->format = "jsonl";
    return LATHE_OK;
}

void records_close(record_reader *reader) {
    if (reader->file && reader->file != stdin) fclose(reader->file);
}

static void drop_mark(buffer *line) {
    size_t mark = (size_t)(cli_skip_mark(line->data) - line->data);
    memmove(line->data, line->data + mark, line->length - mark);
    buffer_truncate(line, line->length - mark);
}

/* A line ends with LF, CRLF or CR. */
static lathe_status read_line(record_reader *reader, record *out, lathe_error *error) {
    buffer *line = &out->text;
    buffer_truncate(line, 0);
    int byte;
    while ((byte = getc_unlocked(reader->file)) != EOF && byte != '\n' && byte != '\r') {
        if (line->length >> 20 == LINE_LIMIT_MIB)
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "%s: line %zu is over the limit of %d MiB; split it", reader->name,
                        reader->line + 1, LINE_LIMIT_MIB);
        buffer_append(line, &(char){(char)byte}, 1);
        if (line->failed) break;
    }
    int next = byte == '\r' ? getc_unlocked(reader->file) : '\n';
    if (next != '\n') ungetc(next, reader->file);
    if (ferror(reader->file))
        return FAIL(error, LATHE_ERROR_IO, "cannot read %s: %s", reader->name, strerror(errno));
    if (!buffer_extend(line, 0)) return FAIL_MEMORY(error);
    reader->bytes_read += line->length + (byte != EOF);
    drop_mark(line); /* files that were joined have one at the start of each */
    out->line = byte == EOF && line->length == 0 ? 0 : ++reader->line;
    return cli_check_text_from(reader->name, out->line, line->data, line->length, error);
}

static lathe_status take_members(const record_reader *reader, json_object *value, record *out,
                                 lathe_error *error) {
    const char *field = reader->field ? reader->field : "text";
    json_object *text =
        json_object_is_type(value, json_type_string) ? value : json_get(value, field);
    if (!json_object_is_type(text, json_type_string))
        return FAIL(
            error, LATHE_ERROR_ARGUMENT,
            "there is no string \"%.60s\"; name the member that holds the text with --field",
            field);
    buffer_truncate(&out->text, 0);
    buffer_append(&out->text, json_object_get_string(text),
                  (size_t)json_object_get_string_len(text));
    out->id = json_object_get(json_get(value, json_get(value, "id") ? "id" : "_id"));
    return out->text.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status records_next(record_reader *reader, record *out, lathe_error *error) {
    const char *start;
    do { /* A blank line of text is kept, so that the results stay in step with the lines. */
        TRY(read_line(reader, out, error));
        start = out->text.data + strspn(out->text.data, " \t");
    } while (out->line && !*start && reader->format && strcmp(reader->format, "jsonl") == 0);
    if (!reader->format && *start) reader->format = *start == '{' ? "jsonl" : "lines";
    if (!out->line || !reader->format || strcmp(reader->format, "lines") == 0) return LATHE_OK;
    json_object *value = NULL;
    lathe_status status = json_parse_text(out->text.data, out->text.length, &value, error);
    if (status == LATHE_ERROR_FORMAT)
        error_prefix(error, "it is not one JSON value (for plain text, give --format lines)");
    if (status == LATHE_OK) status = take_members(reader, value, out, error);
    json_object_put(value);
    if (status != LATHE_OK) error_prefix(error, "%s, line %zu", reader->name, out->line);
    return status;
}
