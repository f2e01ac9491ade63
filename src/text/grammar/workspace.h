/* The memory, the work limit and the failures of one compilation.
 *
 * Nothing is freed singly, so a failure can jump straight out: code that takes a workspace never
 * checks for one. Allocation counts as work, so one limit bounds both time and memory. */
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "lathe.h"

/* Starts as {0}. */
typedef struct arena {
    struct arena_block *newest;
    size_t bytes;
} arena;

void arena_free(arena *memory);

/* Any number of requests may compile at once, so only a few may be large, in memory or in work; the
 * rest of the large wait, and the small never do. The large are turned away while requests hold too
 * much in grammars already. */
enum { GATE_SMALL_BYTES = 1 << 20, GATE_SMALL_WORK = 1 << 20, GATE_PLACES = 4 };

typedef struct workspace_gate {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    int inside, waiting;
    atomic_size_t held_bytes; /* by the grammars that exist, and their matchers' charts */
    size_t max_held_bytes;
} workspace_gate;

#define WORKSPACE_GATE_INITIALIZER \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER }

typedef struct workspace {
    workspace_gate *gate;
    arena scratch;            /* lasts for the compilation */
    arena kept;               /* lasts as long as the grammar */
    int64_t work, work_limit; /* a unit is a few nanoseconds, or four bytes */
    jmp_buf *handler;
    lathe_error failure;
    bool is_inside_gate;
} workspace;

/* Frees the scratch, and gives up any place at the gate. */
void workspace_finish(workspace *w);

/* Runs `task` with at most `allowance` more work. False, with `failure` set, if it fails. Running
 * out of memory, or being turned away, ends the outermost attempt. */
bool workspace_try(workspace *w, int64_t allowance, void (*task)(void *), void *argument);
_Noreturn void workspace_fail(workspace *w, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Passes on the failure of an attempt. */
_Noreturn void workspace_fail_again(workspace *w);

static inline void workspace_spend(workspace *w, int64_t work) {
    w->work += work;
    if (w->work > w->work_limit) workspace_fail(w, "it is too large or too complex");
}

/* Zeroed scratch. */
void *workspace_allocate(workspace *w, size_t count, size_t size) __attribute__((returns_nonnull));
/* A copy in `kept`. */
void *workspace_keep(workspace *w, const void *items, size_t count, size_t size)
    __attribute__((returns_nonnull));
char *workspace_print(workspace *w, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* ---- Growing arrays in scratch. They start as {0} ---- */

#define LIST(type)                \
    struct {                      \
        __typeof__(type) *items;  \
        uint32_t count, capacity; \
    }

void *workspace_grow(workspace *w, const void *items, uint32_t *capacity, size_t size)
    __attribute__((returns_nonnull));

#define LIST_ADD(w, list, ...)                                                                   \
    do {                                                                                         \
        __typeof__(*(list).items) added_ = __VA_ARGS__;                                          \
        if (!(list).items || (list).count == (list).capacity)                                    \
            (list).items =                                                                       \
                workspace_grow((w), (list).items, &(list).capacity, sizeof(__typeof__(added_))); \
        (list).items[(list).count++] = added_;                                                   \
    } while (0)

typedef LIST(uint32_t) id_list;

/* Sorts, and drops repeats. */
void id_list_sort(id_list *ids);

/* ---- Numbering distinct keys from 0. A table starts as {0} ---- */

typedef struct table_entry {
    const void *key; /* a copy, aligned for any integer */
    uint32_t length, hash;
    const void *value; /* the caller's; NULL at first */
} table_entry;

typedef struct key_table {
    LIST(table_entry) entries;
    uint32_t *slots; /* [slot_count]: an entry's number plus one */
    uint32_t slot_count;
} key_table;

/* The key's number. That of a new key is the count of entries before the call. */
uint32_t key_table_add(workspace *w, key_table *table, const void *key, size_t length);
