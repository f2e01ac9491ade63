/* The state of one compilation or rendering: its memory, its bounds and the text being written.
 *
 * A failure jumps straight to the entry point, which frees everything the context holds. So no
 * function in this folder returns an error, and none may hold memory that the context lacks. */
#pragma once

#include "base/buffer.h"
#include "text/jinja/jinja.h"

#include <setjmp.h>
#include <string.h>

enum { ORIGIN_TEMPLATE, ORIGIN_USER, ORIGIN_RESULT = JINJA_FROM_RESULT };

/* Spare space on both sides of a concatenation, so that adding to it again copies only what is
 * added. Bytes in [low, high) are taken and never change. */
typedef struct room {
    char *low, *high;
    size_t capacity;
    _Alignas(max_align_t) char data[]; /* [capacity]; for text, then its origins [capacity] */
} room;

/* A view of immutable UTF-8. */
typedef struct text {
    const char *bytes;      /* [length] */
    const uint8_t *origins; /* [length], or NULL if the template wrote it all */
    size_t length;
    room *room; /* that the bytes lie in, or NULL */
} text;

typedef struct allocation allocation;

typedef struct context {
    jmp_buf on_failure;
    lathe_error *error;
    lathe_status failure_status;
    int line;
    int depth, max_depth;
    int64_t steps;
    bool has_overrun; /* its steps or its memory */

    allocation *newest;
    size_t allocation_count, pinned_count, allocated_bytes;

    /* The output, and above it the strings under construction, innermost last. */
    buffer bytes, origins;
    size_t longest_text; /* that they have held; they never shrink, so it is in allocated_bytes */
} context;

_Noreturn void jinja_fail(context *c, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* For "%.*s" in a message. */
#define TEXT_ARGUMENTS(t) (int)((t).length < 400 ? (t).length : 400), (t).bytes

void jinja_spend(context *c, int64_t steps);
static inline void jinja_spend_bytes(context *c, size_t bytes) {
    jinja_spend(c, 1 + (int64_t)(bytes / 16));
}
/* Every recursive function brackets itself with these. */
void jinja_enter(context *c);
static inline void jinja_leave(context *c) { c->depth--; }

/* ---- Memory ---- */

/* Zeroed. */
void *jinja_allocate(context *c, size_t count, size_t size);
/* Returns an array with space for item number `count`. The array must have grown only this way. */
void *jinja_grow(context *c, const void *items, size_t count, size_t size);
/* Frees all but the oldest `count` allocations. A loop does this after each pass. */
void jinja_release(context *c, size_t count);
/* Exempts all that exists from release: a value has been stored where it outlives its pass. */
static inline void jinja_pin(context *c) { c->pinned_count = c->allocation_count; }
void jinja_free_allocations(allocation *newest);

typedef struct run {
    const void *start;
    size_t size;
    room *room;
} run;
/* Where `left` and then `right` can lie side by side, if possible without moving one of them.
 * Copies nothing. A new room holds `planes` arrays. */
char *jinja_place(context *c, run left, run right, size_t planes, room **chosen);

/* ---- Writing text ---- */

static inline text text_of(const char *string) {
    return (text){.bytes = string, .length = strlen(string)};
}
static inline text text_part(text t, size_t start, size_t end) {
    return (text){t.bytes + start, t.origins ? t.origins + start : NULL, end - start, t.room};
}
static inline bool text_equal(text a, text b) {
    return a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0;
}
static inline bool text_is(text t, const char *string) { return text_equal(t, text_of(string)); }
static inline uint8_t text_origin(text t, size_t at) {
    return t.origins ? t.origins[at] : ORIGIN_TEMPLATE;
}

/* A string is built by jinja_begin, any number of writes, and jinja_end. Such pairs nest. */
static inline size_t jinja_begin(const context *c) { return c->bytes.length; }
void jinja_write(context *c, text t);
void jinja_write_as(context *c, text t, uint8_t origin);
void jinja_write_string(context *c, const char *string);
void jinja_write_repeated(context *c, text t, int64_t count);
void jinja_write_character(context *c, int32_t character, uint8_t origin);
void jinja_printf(context *c, uint8_t origin, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A zero byte follows the result. */
text jinja_end(context *c, size_t begin);
