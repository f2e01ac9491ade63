/* Texts from a file of lines or of JSON lines, one at a time, so that it may have any length. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"

typedef struct record {
    buffer text;
    json_object *id; /* the JSON object's, or NULL */
    size_t line;     /* from 1 */
} record;

void record_free(record *r);

/* Set the first two fields and zero the rest, then open it. Close it either way. */
typedef struct record_reader {
    const char *format; /* "lines", "jsonl", or NULL to go by the first line */
    const char *field;  /* the member that holds the text; NULL for "text" */
    const char *name;
    FILE *file;
    uint64_t bytes_read, bytes; /* the second is 0 if unknown */
    size_t line;
} record_reader;

/* NULL and "-" are standard input. */
lathe_status records_open(record_reader *reader, const char *path, lathe_error *error);
/* `out` starts as {0}, and is freed either way. Its line stays 0 at the end of the file. */
lathe_status records_next(record_reader *reader, record *out, lathe_error *error);
void records_close(record_reader *reader);
