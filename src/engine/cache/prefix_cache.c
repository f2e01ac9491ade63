#include "engine/cache/prefix_cache.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/common.h"

bool prefix_cache_init(prefix_cache *cache, int32_t block_count) {
    *cache = (prefix_cache){.entries = calloc((size_t)block_count, sizeof *cache->entries),
                            .buckets = calloc((size_t)block_count, sizeof *cache->buckets),
                            .block_count = block_count};
    if (!cache->entries || !cache->buckets) return false;
    for (int32_t i = 0; i < block_count; i++) cache->buckets[i] = NO_BLOCK;
    return true;
}

void prefix_cache_free(prefix_cache *cache) {
    free(cache->entries);
    free(cache->buckets);
}

/* Only the first token is hashed, so that blocks which match in part share a bucket. */
static int32_t *bucket_of(const prefix_cache *cache, prefix_name parent, lathe_token first) {
    uint64_t hash = XXH3_64bits_withSeed(parent.bytes, sizeof parent.bytes, (uint64_t)first);
    return &cache->buckets[hash % (uint64_t)cache->block_count];
}

int32_t prefix_common_length(const lathe_token *a, const lathe_token *b, int32_t limit) {
    int32_t length = 0;
    while (length < limit && a[length] == b[length]) length++;
    return length;
}

static prefix_match find(const prefix_cache *cache, prefix_key key, int32_t except, bool whole) {
    prefix_match best = {NO_BLOCK, 0};
    int32_t block = key.count > 0 ? *bucket_of(cache, key.parent, key.tokens[0]) : NO_BLOCK;
    for (; block != NO_BLOCK && best.length < key.count; block = cache->entries[block].next) {
        const prefix_entry *entry = &cache->entries[block];
        if (!prefix_name_equals(entry->parent, key.parent) || entry->is_long != key.is_long ||
            block == except)
            continue;
        int32_t length =
            prefix_common_length(entry->tokens, key.tokens, min64(key.count, entry->count));
        if (length > best.length && (!whole || length == entry->count))
            best = (prefix_match){block, length};
    }
    return best;
}

prefix_match prefix_cache_find(const prefix_cache *cache, prefix_key key, int32_t except) {
    return find(cache, key, except, false);
}

prefix_match prefix_cache_find_whole(const prefix_cache *cache, prefix_key key) {
    return find(cache, key, NO_BLOCK, true);
}

void prefix_cache_store(prefix_cache *cache, int32_t block, prefix_key key) {
    prefix_entry *entry = &cache->entries[block];
    if (entry->count == 0) {
        int32_t *bucket = bucket_of(cache, key.parent, key.tokens[0]);
        *entry = (prefix_entry){
            .parent = key.parent, .previous = NO_BLOCK, .next = *bucket, .is_long = key.is_long};
        if (*bucket != NO_BLOCK) cache->entries[*bucket].previous = block;
        *bucket = block;
    }
    memcpy(entry->tokens, key.tokens, (size_t)key.count * sizeof *key.tokens);
    entry->count = key.count;
    if (key.count == KV_BLOCK_TOKENS)
        entry->name = prefix_name_extend(key.parent, key.tokens, key.count, key.is_long);
}

void prefix_cache_forget(prefix_cache *cache, int32_t block) {
    prefix_entry *entry = &cache->entries[block];
    if (entry->count == 0) return;
    if (entry->previous == NO_BLOCK)
        *bucket_of(cache, entry->parent, entry->tokens[0]) = entry->next;
    else
        cache->entries[entry->previous].next = entry->next;
    if (entry->next != NO_BLOCK) cache->entries[entry->next].previous = entry->previous;
    entry->count = 0;
}

void prefix_cache_move(prefix_cache *cache, int32_t from, int32_t to) {
    prefix_entry *entry = &cache->entries[to];
    *entry = cache->entries[from];
    cache->entries[from].count = 0;
    if (entry->count == 0) return;
    if (entry->previous == NO_BLOCK)
        *bucket_of(cache, entry->parent, entry->tokens[0]) = to;
    else
        cache->entries[entry->previous].next = to;
    if (entry->next != NO_BLOCK) cache->entries[entry->next].previous = to;
}

const char *prefix_cache_check(const prefix_cache *cache) {
    int32_t unseen = 0;
    for (int32_t i = 0; i < cache->block_count; i++) unseen += cache->entries[i].count > 0;
    for (int32_t i = 0; i < cache->block_count; i++) {
        int32_t previous = NO_BLOCK;
        for (int32_t block = cache->buckets[i]; block != NO_BLOCK;) {
            const prefix_entry *entry = &cache->entries[block];
            if (entry->count == 0 || unseen-- == 0) return "a bucket holds an unlisted block";
            if (entry->previous != previous) return "a bucket's links are broken";
            if (bucket_of(cache, entry->parent, entry->tokens[0]) != &cache->buckets[i])
                return "a block is in the wrong bucket";
            previous = block;
            block = entry->next;
        }
    }
    return unseen == 0 ? NULL : "a listed block is in no bucket";
}
