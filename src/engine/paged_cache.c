#include "engine/paged_cache.h"

#include "base/common.h"

bool paged_cache_init(paged_cache *cache, int32_t block_count) {
    *cache = (paged_cache){0};
    return block_pool_init(&cache->pool, block_count) &&
           prefix_cache_init(&cache->prefixes, block_count);
}

void paged_cache_free(paged_cache *cache) {
    block_pool_free(&cache->pool);
    prefix_cache_free(&cache->prefixes);
}

/* The prefix that comes before the sequence's block `index`. */
static prefix_name parent_of(const paged_cache *cache, const sequence *s, int32_t index) {
    return index == 0 ? s->group->root : cache->prefixes.entries[s->blocks[index - 1]].name;
}

/* The best match, in a block other than `except`, for what block `index` holds before `end`. */
static prefix_match find_match(const paged_cache *cache, const sequence *s, int32_t index,
                               int32_t end, int32_t except) {
    int32_t start = index * KV_BLOCK_TOKENS;
    return prefix_cache_find(&cache->prefixes, parent_of(cache, s, index), s->tokens + start,
                             min64(end - start, KV_BLOCK_TOKENS), except);
}

static int32_t take_block(paged_cache *cache) {
    int32_t block = block_pool_take(&cache->pool);
    prefix_cache_forget(&cache->prefixes, block);
    return block;
}

/* Gives the sequence a block of its own that starts with the matched tokens. */
static void attach_partial(paged_cache *cache, sequence *s, prefix_match match, block_copy *copy) {
    int32_t block = match.block;
    if (block_pool_holders(&cache->pool, block) == 0 &&
        cache->prefixes.entries[block].count == match.length) {
        block_pool_share(&cache->pool, block);
    } else {
        block = take_block(cache); /* may be the match itself, if that was next to be evicted */
        if (block != match.block) *copy = (block_copy){match.block, block, s};
    }
    s->blocks[s->block_count++] = block;
    s->computed += match.length;
}

bool paged_cache_attach(paged_cache *cache, sequence *s, int32_t spare, block_copy *copy) {
    int32_t needed = divide_up(s->token_count, KV_BLOCK_TOKENS);
    int32_t whole = 0;
    prefix_match match = find_match(cache, s, 0, s->outputs_from, NO_BLOCK);
    while (match.length == KV_BLOCK_TOKENS) {
        needed -= block_pool_holders(&cache->pool, match.block) > 0;
        s->blocks[whole++] = match.block;
        match = find_match(cache, s, whole, s->outputs_from, NO_BLOCK);
    }
    if (needed + spare > block_pool_available(&cache->pool)) return false;

    for (int32_t i = 0; i < whole; i++) block_pool_share(&cache->pool, s->blocks[i]);
    s->block_count = whole;
    s->computed = whole * KV_BLOCK_TOKENS;
    copy->from = NO_BLOCK;
    if (match.length > 0) attach_partial(cache, s, match, copy);
    return paged_cache_grow(cache, s);
}

bool paged_cache_grow(paged_cache *cache, sequence *s) {
    while (s->block_count * KV_BLOCK_TOKENS < s->token_count) {
        if (block_pool_available(&cache->pool) == 0) return false;
        s->blocks[s->block_count++] = take_block(cache);
    }
    return true;
}

static void discard_block(paged_cache *cache, int32_t block) {
    if (block_pool_holders(&cache->pool, block) == 1) prefix_cache_forget(&cache->prefixes, block);
    block_pool_release(&cache->pool, block, false);
}

/* A block that fills up with the same tokens as another is exchanged for it. That saves a block,
 * and keeps all continuations of a prefix under one name. */
static void publish_block(paged_cache *cache, sequence *s, int32_t index) {
    int32_t start = index * KV_BLOCK_TOKENS;
    int32_t count = min64(s->computed - start, KV_BLOCK_TOKENS);
    if (count == KV_BLOCK_TOKENS) {
        prefix_match twin = find_match(cache, s, index, s->computed, s->blocks[index]);
        if (twin.length == KV_BLOCK_TOKENS) {
            block_pool_share(&cache->pool, twin.block);
            discard_block(cache, s->blocks[index]);
            s->blocks[index] = twin.block;
            return;
        }
    }
    prefix_cache_store(&cache->prefixes, s->blocks[index], parent_of(cache, s, index),
                       s->tokens + start, count);
}

void paged_cache_advance(paged_cache *cache, sequence *s, int32_t count) {
    int32_t first = s->computed / KV_BLOCK_TOKENS;
    s->computed += count;
    if (!s->group->publish) return;
    for (int32_t i = first; i * KV_BLOCK_TOKENS < s->computed; i++) publish_block(cache, s, i);
}

/* Whether the sequence's block `index` holds something that no other block does. */
static bool is_worth_keeping(const paged_cache *cache, const sequence *s, int32_t index) {
    int32_t count = cache->prefixes.entries[s->blocks[index]].count;
    if (count == 0 || count == KV_BLOCK_TOKENS) return count > 0;
    int32_t end = index * KV_BLOCK_TOKENS + count;
    return find_match(cache, s, index, end, s->blocks[index]).length < count;
}

void paged_cache_detach(paged_cache *cache, sequence *s, bool reusable) {
    /* Last block first, so that a prefix outlives its continuations. */
    for (int32_t i = s->block_count - 1; i >= 0; i--) {
        if (reusable && is_worth_keeping(cache, s, i))
            block_pool_release(&cache->pool, s->blocks[i], true);
        else
            discard_block(cache, s->blocks[i]);
    }
    s->block_count = 0;
    s->computed = 0;
}

const char *paged_cache_check(const paged_cache *cache) {
    const block_pool *pool = &cache->pool;
    const prefix_entry *entries = cache->prefixes.entries;
    const char *fault = block_pool_check(pool);
    if (!fault) fault = prefix_cache_check(&cache->prefixes);
    if (fault) return fault;
    for (int32_t block = pool->last_empty; block != NO_BLOCK; block = pool->blocks[block].older)
        if (entries[block].count > 0) return "an empty block is listed";
    for (int32_t block = pool->oldest_kept; block != NO_BLOCK; block = pool->blocks[block].newer)
        if (entries[block].count == 0) return "a kept block is not listed";
    for (int32_t block = 0; block < pool->touched; block++)
        if (block_pool_holders(pool, block) > 1 && entries[block].count != KV_BLOCK_TOKENS)
            return "a shared block is not full";
    return NULL;
}
