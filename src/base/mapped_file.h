/* Files mapped for reading.
 *
 * Another program may overwrite one, or cut it short, at any time. Reading it then gives other
 * bytes, or zeros, and never a signal: ask mapped_file_has_changed before trusting what was read.
 */
#pragma once

#include <sys/types.h>

#include "lathe.h"

typedef struct mapped_file {
    const uint8_t *data; /* [size], not zero-ended; NULL for an empty file */
    size_t size;
    dev_t device; /* with the next, which file it is */
    ino_t inode;
} mapped_file;

/* Fails with LATHE_ERROR_NOT_FOUND if there is no such file. Messages name the path. */
lathe_status mapped_file_open(const char *path, mapped_file **out, lathe_error *error);
void mapped_file_free(mapped_file *file);

/* Whether it has been written to since it was opened. Once true, it stays so. */
bool mapped_file_has_changed(const mapped_file *file);

enum { MAPPED_FILE_VERSION_SIZE = 7 };
/* Numbers that stand for its contents, as they change with any write. False if it has changed since
 * it was opened, or so lately that another write might get the same times. */
bool mapped_file_version(const mapped_file *file, int64_t version[MAPPED_FILE_VERSION_SIZE]);

/* Whether these bytes lie inside a file that is mapped now. */
bool mapped_file_holds(const void *bytes, size_t length);
