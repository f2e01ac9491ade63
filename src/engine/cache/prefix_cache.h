/* Finds the blocks that already hold a prefix of some tokens.
 *
 * Listed blocks form a tree: each names the prefix that comes before it. */
#pragma once

#include "engine/cache/block_pool.h"
#include "engine/cache/prefix_name.h"
#include "plan/step.h"

typedef struct prefix_entry {
    prefix_name parent, name; /* it has a name of its own once it is full */
    int32_t count; /* of tokens whose keys and values the block holds; 0 if it is not listed */
    int32_t previous, next; /* in its bucket */
    bool in_checkpoint;     /* of a window block: worth keeping once it has slid out */
    bool is_long;           /* as in prefix_key */
    lathe_token tokens[KV_BLOCK_TOKENS];
} prefix_entry;

typedef struct prefix_cache {
    prefix_entry *entries; /* [block_count], by block id */
    int32_t *buckets;      /* [block_count], by a hash of the parent and the first token */
    int32_t block_count;
    uint64_t private_roots;
} prefix_cache;

/* Up to a block's worth of tokens, and the prefix before them. */
typedef struct prefix_key {
    prefix_name parent;
    const lathe_token *tokens;
    int32_t count;
    bool is_long; /* as in step_sequence: the same tokens then give other keys and values */
} prefix_key;

typedef struct prefix_match {
    int32_t block;
    int32_t length; /* 0 for no match */
} prefix_match;

bool prefix_cache_init(prefix_cache *cache, int32_t block_count);
void prefix_cache_free(prefix_cache *cache);

/* An empty prefix that nobody else can find. */
static inline prefix_name prefix_cache_new_root(prefix_cache *cache) {
    return prefix_name_root((prefix_origin){.private_to = ++cache->private_roots});
}

/* How many leading tokens are equal, up to `limit`. */
int32_t prefix_common_length(const lathe_token *a, const lathe_token *b, int32_t limit);

/* Of the blocks other than `except`, the one that holds most of the key's tokens. */
prefix_match prefix_cache_find(const prefix_cache *cache, prefix_key key, int32_t except);
/* The same, of the blocks that hold nothing after the tokens that match. */
prefix_match prefix_cache_find_whole(const prefix_cache *cache, prefix_key key);
/* Lists a block, or lengthens what it is listed with. */
void prefix_cache_store(prefix_cache *cache, int32_t block, prefix_key key);
/* Does nothing if the block is not listed. */
void prefix_cache_forget(prefix_cache *cache, int32_t block);

/* Gives a block's entry, with its name, to one that is not listed. */
void prefix_cache_move(prefix_cache *cache, int32_t from, int32_t to);

/* The first invariant that does not hold, or NULL. */
const char *prefix_cache_check(const prefix_cache *cache);
