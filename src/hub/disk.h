/* Paths, folders and small files. */
#pragma once

#include <limits.h>

#include "base/buffer.h"
#include "lathe.h"

/* One byte too long for the system, so a path that was cut short is refused, never misread. */
typedef struct disk_path {
    char text[PATH_MAX + 1];
} disk_path;

disk_path disk_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* An environment variable, or NULL if it is unset or empty. */
const char *disk_variable(const char *name);
/* $variable, or else base/suffix. "" if there is neither. */
disk_path disk_setting(const char *variable, const char *base, const char *suffix);

/* Reports errno, for "cannot ACTION PATH". */
void disk_describe_failure(lathe_error *error, const char *action, const char *path);
#define FAIL_DISK(error, action, path) \
    (disk_describe_failure((error), (action), (path)), LATHE_ERROR_IO)

/* Cuts a folder of the store's, which means nothing to the user, from the paths in a message. */
void disk_hide_folder(char *message, const char *folder);

/* Appends a file to `contents`. LATHE_ERROR_NOT_FOUND if there is none. */
lathe_status disk_read(const char *path, buffer *contents, lathe_error *error);
bool disk_write_all(int file, const void *bytes, size_t length);
/* Readers see the old contents or the new, even after a power cut. One writer at a time. */
lathe_status disk_replace(const char *path, const char *text, lathe_error *error);

bool disk_has_file(const char *path, uint64_t size);
/* Makes the folders that lead to `path`. */
lathe_status disk_make_parents(const char *path, lathe_error *error);
/* Removes a file, or a folder with its contents. Links are not followed. */
lathe_status disk_remove(const char *path, lathe_error *error);

/* Calls `visit` for everything exactly `depth` levels below `folder`, until it fails. A folder that
 * is missing or cannot be read counts as empty. */
typedef lathe_status disk_visitor(void *context, const char *path, lathe_error *error);
lathe_status disk_walk(const char *folder, int depth, disk_visitor *visit, void *context,
                       lathe_error *error);
