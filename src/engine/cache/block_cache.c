#include "engine/cache/block_cache.h"

bool block_cache_init(block_cache *from, cache_kind kind, int32_t count, int32_t kept_limit) {
    *from = (block_cache){.kind = kind, .kept_limit = kept_limit};
    return count == 0 ||
           (block_pool_init(&from->pool, count) && prefix_cache_init(&from->prefixes, count));
}

void block_cache_free(block_cache *from) {
    block_pool_free(&from->pool);
    prefix_cache_free(&from->prefixes);
}

int32_t block_cache_take(block_cache *from) {
    int32_t block = block_pool_take(&from->pool);
    prefix_cache_forget(&from->prefixes, block);
    return block;
}

int32_t block_cache_continue(block_cache *from, prefix_match match, sequence *owner,
                             copy_list *copies) {
    if (block_pool_holders(&from->pool, match.block) == 0 &&
        from->prefixes.entries[match.block].count == match.length) {
        block_pool_share(&from->pool, match.block);
        return match.block;
    }
    int32_t block =
        block_cache_take(from); /* may be the match itself, if that was next to be evicted */
    if (block != match.block)
        copies->items[copies->count++] = (block_copy){from->kind, match.block, block, owner};
    return block;
}

int32_t block_cache_publish(block_cache *from, int32_t block, prefix_key key) {
    if (key.count == KV_BLOCK_TOKENS) {
        prefix_match twin = prefix_cache_find(&from->prefixes, key, block);
        if (twin.length == KV_BLOCK_TOKENS) {
            block_pool_share(&from->pool, twin.block);
            block_cache_discard(from, block);
            return twin.block;
        }
    }
    prefix_cache_store(&from->prefixes, block, key);
    return block;
}

static bool is_worth_keeping(const block_cache *from, int32_t block) {
    const prefix_entry *entry = &from->prefixes.entries[block];
    /* A state serves only its own position, so a later one does not stand in for it. */
    if (entry->count == 0 || entry->count == KV_BLOCK_TOKENS || from->kind == CACHE_STATE)
        return entry->count > 0;
    prefix_key key = {entry->parent, entry->tokens, entry->count, entry->is_long};
    return prefix_cache_find(&from->prefixes, key, block).length < entry->count;
}

void block_cache_keep(block_cache *from, int32_t block) {
    if (!is_worth_keeping(from, block)) {
        block_cache_discard(from, block);
        return;
    }
    block_pool_release(&from->pool, block, true);
    if (from->pool.kept > from->kept_limit) block_cache_spoil(from, from->pool.oldest_kept);
}

void block_cache_discard(block_cache *from, int32_t block) {
    if (block_pool_holders(&from->pool, block) == 1) prefix_cache_forget(&from->prefixes, block);
    block_pool_release(&from->pool, block, false);
}

void block_cache_renew(block_cache *from, int32_t block) {
    if (block == NO_BLOCK) return;
    block_pool_share(&from->pool, block);
    block_pool_release(&from->pool, block, true);
}

void block_cache_spoil(block_cache *from, int32_t block) {
    if (from->prefixes.entries[block].count == 0) return;
    block_pool_share(&from->pool, block);
    prefix_cache_forget(&from->prefixes, block);
    block_pool_release(&from->pool, block, false);
}

const char *block_cache_check(const block_cache *from) {
    const block_pool *pool = &from->pool;
    const prefix_entry *entries = from->prefixes.entries;
    if (pool->count == 0) return NULL;
    const char *fault = block_pool_check(pool);
    if (!fault) fault = prefix_cache_check(&from->prefixes);
    if (fault) return fault;
    for (int32_t block = pool->last_empty; block != NO_BLOCK; block = pool->blocks[block].older)
        if (entries[block].count > 0) return "an empty block is listed";
    for (int32_t block = pool->oldest_kept; block != NO_BLOCK; block = pool->blocks[block].newer)
        if (entries[block].count == 0) return "a kept block is not listed";
    for (int32_t block = 0; block < pool->touched; block++)
        if (block_pool_holders(pool, block) > 1 && entries[block].count != KV_BLOCK_TOKENS)
            return "a shared block is not full";
    return pool->kept > from->kept_limit ? "too many blocks are kept" : NULL;
}
