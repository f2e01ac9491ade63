/* Large regions of memory, straight from the system. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeroed, page-aligned, and committed only as it is touched. NULL on failure. `huge` asks for huge
 * pages, which suit a region that will be used whole. */
void *region_reserve(size_t bytes, bool huge);
void region_free(void *region, size_t bytes);
/* Gives the system back the whole pages past the first `kept` bytes. They may be used again. */
void region_trim(void *region, size_t bytes, size_t kept);

/* Drops the resident pages of a read-only mapped file; they come back if read again. Does nothing
 * to bytes that are not in a file mapped by mapped_file_open. */
void region_release_file_pages(const void *bytes, size_t length);
/* Starts reading just these pages from their file, and does not wait. */
void region_request_file_pages(const void *bytes, size_t length);

/* What this process could still use, within the machine's and its container's limits. */
uint64_t memory_available(void);
/* What it has touched, but for the pages of files. */
uint64_t memory_in_use(void);

typedef enum memory_use {
    MEMORY_FIXED,  /* held until the model is freed */
    MEMORY_SHARED, /* for a cache that gives it back when another model needs it */
} memory_use;

/* A budget, which a load draws on before it touches memory. */
typedef struct memory_source {
    uint64_t (*room)(struct memory_source *source, memory_use use);
    /* For fixed use; a negative size gives some back. False, taking nothing, if it has too few. */
    bool (*take)(struct memory_source *source, int64_t bytes);
} memory_source;

/* Without a budget, there is whatever the host has free. */
static inline uint64_t memory_room(memory_source *source, memory_use use) {
    return source ? source->room(source, use) : memory_available();
}

static inline bool memory_take(memory_source *source, int64_t bytes) {
    return !source || source->take(source, bytes);
}
