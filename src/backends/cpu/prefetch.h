/* Asking for memory ahead of its use. An address may lie past its array, so is formed as a number.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

static inline const void *address_ahead(const void *base, size_t offset) {
    return (const void *)((uintptr_t)base + offset); // NOLINT(performance-no-int-to-ptr)
}

/* Into the second-level cache. Macros, because GCC drops a call whose only effect is a prefetch. */
#define prefetch(base, offset) __builtin_prefetch(address_ahead(base, offset), 0, 2)
/* Into the first-level cache. */
#define prefetch_near(base, offset) __builtin_prefetch(address_ahead(base, offset), 0, 3)
