/* Shared objects, found by key, within a bound on their bytes. The least recently used goes first;
 * one that is still held lives on until it is released. Any thread may call these. */
#pragma once

#include <stdatomic.h>

#include "text/grammar/automata/automaton.h"

/* The first member of each such object. Its maker sets `bytes` and `destroy`. */
typedef struct stored {
    size_t bytes;
    void (*destroy)(struct stored *);
    atomic_int references;
    span key;
    uint64_t hash;
    struct stored *newer, *older, *next_in_bucket;
} stored;

typedef struct lru lru;

/* NULL if out of memory. */
lru *lru_create(size_t max_bytes);
void lru_free(lru *s);
size_t lru_bytes(lru *s);

/* Gives the caller a reference, or NULL. */
stored *lru_find(lru *s, span key);
/* Gives the caller the first reference to `object`, and keeps another if it can. */
void lru_add(lru *s, span key, stored *object);

static inline void stored_retain(stored *object) { atomic_fetch_add(&object->references, 1); }
void stored_release(stored *object);
