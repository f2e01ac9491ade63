/* A folder of entries, each a file that holds some bytes and their checksum. It is bounded in size,
 * private to its user, and may be shared by any number of threads and processes.
 *
 * An entry appears whole or not at all. Nothing is synced: what a power cut tears fails its
 * checksum. The entries with the oldest stamps make room for new ones. */
#pragma once

#include <stdatomic.h>

#include "engine/cache/prefix_name.h"

typedef struct disk_store {
    int folder;    /* a descriptor, or -1 */
    int64_t limit; /* bytes */
    atomic_llong read_bytes, written_bytes, errors;
} disk_store;

/* Keeps to a folder of its own inside `path`, and makes both if need be. A full disk gives
 * LATHE_ERROR_BUSY. Call disk_store_close even if this fails. */
lathe_status disk_store_open(disk_store *store, const char *path, int64_t limit,
                             lathe_error *error);
void disk_store_close(disk_store *store);

/* What an entry of this size counts for against the limit. */
int64_t disk_store_footprint(size_t size);
/* The present time, as a stamp: nanoseconds since 1970. */
int64_t disk_store_now(void);

bool disk_store_has(const disk_store *store, prefix_name name);
/* False if there is no such entry. */
bool disk_store_restamp(const disk_store *store, prefix_name name, int64_t stamp);
/* False unless the entry is just what was written under this name. A damaged one is removed. */
bool disk_store_read(disk_store *store, prefix_name name, void *bytes, size_t size);
bool disk_store_write(disk_store *store, prefix_name name, const void *bytes, size_t size,
                      int64_t stamp);
