/* Asking for memory ahead of its use. An address may lie past its array, so is formed as a number.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

static inline const void *address_ahead(const void *base, size_t offset) {
    return (const void *)((uintptr_t)base + offset); // NOLINT(performance-no-int-to-ptr)
}

/* How far ahead weights are asked for, in bytes. IN_STREAMS asks for the next window of pages
 * instead, through all of them together, which suits hardware that follows a stream in each. */
enum { IN_STREAMS = 0, USUAL_DISTANCE = 8192 };
typedef struct reading {
    int32_t one_token, few_tokens;
} reading;

/* What a kernel asks for while it multiplies a strip: as many bytes as it reads. */
typedef struct read_ahead {
    const uint8_t *from;
    /* With a `window` of 0, they lie in a row at `from`. Otherwise that many bytes at `from` are
     * cut into streams that advance together, and `done` of them have been asked for. */
    size_t window, done;
} read_ahead;

/* Into the second-level cache. Macros, because GCC drops a call whose only effect is a prefetch. */
#define prefetch(base, offset) __builtin_prefetch(address_ahead(base, offset), 0, 2)
/* Into the first-level cache. */
#define prefetch_near(base, offset) __builtin_prefetch(address_ahead(base, offset), 0, 3)
