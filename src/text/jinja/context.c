#include "text/jinja/context.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

struct allocation {
    allocation *older;
    size_t size;
    _Alignas(max_align_t) char data[];
};

void jinja_fail(context *c, const char *format, ...) {
    char cause[448];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    /* A template's own message may span lines, or have been cut inside a character. */
    for (char *at = cause; *at;) {
        int32_t character;
        utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)at, -1, &character);
        if (size < 0 || character < ' ') *at = ' ';
        at += size < 0 ? 1 : size;
    }
    error_set(c->error, c->failure_status, "template line %d: %s", c->line, cause);
    longjmp(c->on_failure, 1);
}

static _Noreturn void fail_memory(context *c) {
    c->failure_status = LATHE_ERROR_MEMORY;
    jinja_fail(c, "out of memory");
}

void jinja_spend(context *c, int64_t steps) {
    if (steps > JINJA_MAX_STEPS - c->steps) {
        c->has_overrun = true;
        jinja_fail(c, "the template ran past its limit of %d steps", JINJA_MAX_STEPS);
    }
    c->steps += steps;
}

void jinja_enter(context *c) {
    jinja_spend(c, 1);
    if (++c->depth > c->max_depth)
        jinja_fail(c, "nesting or recursion goes past the limit of %d levels", c->max_depth);
}

static void check_memory(context *c, size_t count, size_t size) {
    size_t added, total;
    if (__builtin_mul_overflow(count, size, &added) ||
        __builtin_add_overflow(added, c->allocated_bytes, &total) ||
        total > JINJA_MAX_MEMORY_BYTES) {
        c->has_overrun = true;
        jinja_fail(c, "the template needs more than its limit of %d MiB of memory",
                   JINJA_MAX_MEMORY_BYTES >> 20);
    }
}

void *jinja_allocate(context *c, size_t count, size_t size) {
    check_memory(c, count, size);
    jinja_spend_bytes(c, count * size / 4);
    size_t total = sizeof(allocation) + count * size;
    allocation *added = calloc(1, total);
    if (!added) fail_memory(c);
    added->older = c->newest;
    added->size = total;
    c->newest = added;
    c->allocation_count++;
    c->allocated_bytes += total;
    return added->data;
}

void *jinja_grow(context *c, const void *items, size_t count, size_t size) {
    enum { SMALLEST = 4 };
    if (count == 0) return jinja_allocate(c, SMALLEST, size);
    bool is_full = count >= SMALLEST && (count & (count - 1)) == 0;
    if (!is_full) return (void *)items;
    return memcpy(jinja_allocate(c, 2 * count, size), items, count * size);
}

void jinja_release(context *c, size_t count) {
    while (c->allocation_count > count && c->allocation_count > c->pinned_count) {
        allocation *released = c->newest;
        c->newest = released->older;
        c->allocation_count--;
        c->allocated_bytes -= released->size;
        free(released);
    }
}

void jinja_free_allocations(allocation *newest) {
    while (newest) {
        allocation *older = newest->older;
        free(newest);
        newest = older;
    }
}

char *jinja_place(context *c, run left, run right, size_t planes, room **chosen) {
    room *r = left.room;
    if (r && (const char *)left.start + left.size == r->high &&
        right.size <= (size_t)(r->data + r->capacity - r->high)) {
        r->high += right.size;
        *chosen = r;
        return (char *)left.start;
    }
    r = right.room;
    if (r && right.start == r->low && left.size <= (size_t)(r->low - r->data)) {
        r->low -= left.size;
        *chosen = r;
        return r->low;
    }
    size_t size = left.size + right.size;
    size_t spare = size / 2 / sizeof(max_align_t) * sizeof(max_align_t);
    size_t capacity = size + 2 * spare;
    r = jinja_allocate(c, 1, sizeof *r + planes * capacity);
    r->capacity = capacity;
    r->low = r->data + spare;
    r->high = r->low + size;
    *chosen = r;
    return r->low;
}

/* Adds `length` bytes of one origin to the text being written, and returns them unset. */
static char *extend(context *c, size_t length, uint8_t origin) {
    size_t spare = c->longest_text - c->bytes.length;
    if (length > spare) {
        check_memory(c, length - spare, 2);
        c->longest_text += length - spare;
        c->allocated_bytes += 2 * (length - spare);
    }
    jinja_spend_bytes(c, length / 2);
    char *bytes = buffer_extend(&c->bytes, length);
    uint8_t *origins = buffer_extend(&c->origins, length);
    if (!bytes || !origins) fail_memory(c);
    memset(origins, origin, length);
    return bytes;
}

void jinja_write_as(context *c, text t, uint8_t origin) {
    if (t.length) memcpy(extend(c, t.length, origin), t.bytes, t.length);
}

void jinja_write(context *c, text t) {
    size_t start = c->origins.length;
    jinja_write_as(c, t, ORIGIN_TEMPLATE);
    if (t.origins && t.length) memcpy(c->origins.data + start, t.origins, t.length);
}

void jinja_write_string(context *c, const char *string) { jinja_write(c, text_of(string)); }

void jinja_write_repeated(context *c, text t, int64_t count) {
    if (count <= 0 || t.length == 0) return;
    check_memory(c, (size_t)count, 2 * t.length);
    for (int64_t i = 0; i < count; i++) jinja_write(c, t);
}

void jinja_write_character(context *c, int32_t character, uint8_t origin) {
    uint8_t bytes[4];
    if (!utf8proc_codepoint_valid(character)) jinja_fail(c, "invalid character code %d", character);
    size_t length = (size_t)utf8proc_encode_char(character, bytes);
    jinja_write_as(c, (text){.bytes = (const char *)bytes, .length = length}, origin);
}

void jinja_printf(context *c, uint8_t origin, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    jinja_spend(c, 4 + (int64_t)length); /* digits are slow to work out */
    char *bytes = extend(c, length, origin);
    va_start(arguments, format);
    vsnprintf(bytes, length + 1, format, arguments);
    va_end(arguments);
}

text jinja_end(context *c, size_t begin) {
    size_t length = c->bytes.length - begin;
    if (length == 0) return text_of("");
    char *bytes = jinja_allocate(c, 1, 2 * length + 1);
    uint8_t *origins = (uint8_t *)bytes + length + 1;
    memcpy(bytes, c->bytes.data + begin, length);
    memcpy(origins, c->origins.data + begin, length);
    buffer_truncate(&c->bytes, begin);
    buffer_truncate(&c->origins, begin);
    return (text){.bytes = bytes, .origins = origins, .length = length};
}
