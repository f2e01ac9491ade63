#include "text/grammar/lru.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { BUCKETS = 4096 };

struct lru {
    pthread_mutex_t lock;
    size_t bytes, max_bytes;
    stored ring; /* its `older` is the newest object, and its `newer` the oldest */
    stored *buckets[BUCKETS];
};

lru *lru_create(size_t max_bytes) {
    lru *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    pthread_mutex_init(&s->lock, NULL);
    s->max_bytes = max_bytes;
    s->ring.newer = s->ring.older = &s->ring;
    return s;
}

void stored_release(stored *object) {
    if (!object || atomic_fetch_sub(&object->references, 1) > 1) return;
    free((char *)object->key.bytes);
    object->destroy(object);
}

/* The link that points at the key's object, or the NULL that ends its bucket. */
static stored **find_link(lru *s, span key, uint64_t hash) {
    stored **link = &s->buckets[hash % BUCKETS];
    while (*link && !((*link)->hash == hash && span_equals((*link)->key, key)))
        link = &(*link)->next_in_bucket;
    return link;
}

static void leave_ring(stored *object) {
    object->newer->older = object->older;
    object->older->newer = object->newer;
}

static void enter_ring(lru *s, stored *object) {
    object->newer = &s->ring;
    object->older = s->ring.older;
    object->older->newer = s->ring.older = object;
}

static void shrink(lru *s, size_t bytes) {
    for (stored *oldest = s->ring.newer, *next; s->bytes > bytes; oldest = next) {
        next = oldest->newer;
        leave_ring(oldest);
        *find_link(s, oldest->key, oldest->hash) = oldest->next_in_bucket;
        s->bytes -= oldest->bytes;
        stored_release(oldest);
    }
}

void lru_free(lru *s) {
    if (!s) return;
    shrink(s, 0);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

size_t lru_bytes(lru *s) {
    pthread_mutex_lock(&s->lock);
    size_t bytes = s->bytes;
    pthread_mutex_unlock(&s->lock);
    return bytes;
}

stored *lru_find(lru *s, span key) {
    uint64_t hash = XXH3_64bits(key.bytes, key.length);
    pthread_mutex_lock(&s->lock);
    stored *object = *find_link(s, key, hash);
    if (object) {
        stored_retain(object);
        leave_ring(object);
        enter_ring(s, object);
    }
    pthread_mutex_unlock(&s->lock);
    return object;
}

void lru_add(lru *s, span key, stored *object) {
    atomic_init(&object->references, 1);
    object->bytes += key.length;
    char *copy = object->bytes <= s->max_bytes ? malloc(key.length) : NULL;
    if (!copy) return;
    object->key = (span){memcpy(copy, key.bytes, key.length), key.length};
    object->hash = XXH3_64bits(key.bytes, key.length);
    pthread_mutex_lock(&s->lock);
    stored **link = find_link(s, key, object->hash);
    if (!*link) { /* unless another thread made the same meanwhile */
        *link = object;
        stored_retain(object);
        enter_ring(s, object);
        s->bytes += object->bytes;
        shrink(s, s->max_bytes);
    }
    pthread_mutex_unlock(&s->lock);
}
