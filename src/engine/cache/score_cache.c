#include "engine/cache/score_cache.h"

#include "base/common.h"
#include "base/memory.h"

enum { CONTEXTS = 16, MOST_TOKENS = 1 << 16 };

static int32_t block_count(int32_t context) {
    return divide_up(min64((int64_t)CONTEXTS * context, MOST_TOKENS), KV_BLOCK_TOKENS);
}

static size_t score_bytes(int32_t blocks) {
    return (size_t)blocks * KV_BLOCK_TOKENS * sizeof(token_score);
}

int64_t score_cache_bytes(int32_t context) {
    int32_t blocks = block_count(context);
    return (int64_t)(score_bytes(blocks) + blocks * sizeof(prefix_entry));
}

bool score_cache_init(score_cache *cache, int32_t context) {
    int32_t blocks = block_count(context);
    if (!block_cache_init(&cache->blocks, CACHE_FULL, blocks, blocks)) return false;
    cache->scores = region_reserve(score_bytes(blocks), false);
    return cache->scores != NULL;
}

void score_cache_free(score_cache *cache) {
    if (cache->scores) region_free(cache->scores, score_bytes(cache->blocks.pool.count));
    block_cache_free(&cache->blocks);
}

score_cursor score_cursor_of(const sequence *s, int32_t top_count, int32_t original_context) {
    const int32_t start[] = {top_count, s->tokens[0]};
    return (score_cursor){.tokens = s->tokens + 1,
                          .count = s->token_count - 1,
                          .is_long = is_long_sequence(original_context, s->token_count),
                          .parent = prefix_name_add(s->group->root, start, sizeof start)};
}

/* The next token, with those before it in its block. */
static prefix_key next_key(const score_cursor *cursor) {
    int32_t earlier = cursor->done % KV_BLOCK_TOKENS;
    return (prefix_key){cursor->parent, cursor->tokens + cursor->done - earlier, earlier + 1,
                        cursor->is_long};
}

static void advance(score_cursor *cursor, prefix_key key) {
    cursor->done++;
    if (key.count == KV_BLOCK_TOKENS)
        cursor->parent = prefix_name_extend(key.parent, key.tokens, key.count, key.is_long);
}

static token_score *scores_of(const score_cache *cache, int32_t block) {
    return cache->scores + (int64_t)block * KV_BLOCK_TOKENS;
}

const token_score *score_cache_recall(score_cache *cache, score_cursor *cursor) {
    if (cursor->done == cursor->count) return NULL;
    prefix_key key = next_key(cursor);
    prefix_match match = prefix_cache_find(&cache->blocks.prefixes, key, NO_BLOCK);
    if (match.length < key.count) return NULL;
    block_cache_renew(&cache->blocks, match.block);
    advance(cursor, key);
    return scores_of(cache, match.block) + key.count - 1;
}

/* A held block that starts with the matched scores, and has no others. */
static int32_t continue_block(score_cache *cache, prefix_match match) {
    block_cache *blocks = &cache->blocks;
    if (match.length > 0 && blocks->prefixes.entries[match.block].count == match.length) {
        block_pool_share(&blocks->pool, match.block);
        return match.block;
    }
    int32_t block = block_cache_take(blocks);
    if (match.length > 0)
        memmove(scores_of(cache, block), scores_of(cache, match.block),
                (size_t)match.length * sizeof(token_score));
    return block;
}

void score_cache_record(score_cache *cache, score_cursor *cursor, const step_result *result) {
    block_cache *blocks = &cache->blocks;
    prefix_key key = next_key(cursor);
    /* A longer prompt's end would evict its start. */
    bool fits = cursor->done / KV_BLOCK_TOKENS < blocks->pool.count;
    advance(cursor, key);
    prefix_match match = prefix_cache_find(&blocks->prefixes, key, NO_BLOCK);
    if (!fits || match.length != key.count - 1)
        return; /* it is known, or those before it are lost */
    int32_t block = continue_block(cache, match);
    token_score *score = scores_of(cache, block) + match.length;
    score->logprob = result->logprob;
    memcpy(score->top, result->top, sizeof score->top);
    prefix_cache_store(&blocks->prefixes, block, key);
    block_pool_release(&blocks->pool, block, true);
}
