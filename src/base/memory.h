/* Large regions of memory, straight from the system. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeroed, page-aligned, and committed only as it is touched. NULL on failure. `huge` asks for huge
 * pages, which suit a region that will be used whole. */
void *region_reserve(size_t bytes, bool huge);
void region_free(void *region, size_t bytes);

/* Drops the resident pages of a read-only mapped file; they come back if read again. Does nothing
 * to bytes that are not in a file mapped by mapped_file_open. */
void region_release_file_pages(const void *bytes, size_t length);

/* What this process could still use, within the machine's and its container's limits. */
uint64_t memory_available(void);
