#include "engine/cache/block_pool.h"

#include <assert.h>
#include <stdlib.h>

bool block_pool_init(block_pool *pool, int32_t count) {
    *pool = (block_pool){.blocks = calloc((size_t)count, sizeof *pool->blocks),
                         .count = count,
                         .limit = count,
                         .last_empty = NO_BLOCK,
                         .oldest_kept = NO_BLOCK,
                         .newest_kept = NO_BLOCK};
    return pool->blocks != NULL;
}

void block_pool_free(block_pool *pool) { free(pool->blocks); }

static void stop_keeping(block_pool *pool, int32_t block) {
    int32_t older = pool->blocks[block].older;
    int32_t newer = pool->blocks[block].newer;
    *(older == NO_BLOCK ? &pool->oldest_kept : &pool->blocks[older].newer) = newer;
    *(newer == NO_BLOCK ? &pool->newest_kept : &pool->blocks[newer].older) = older;
    pool->kept--;
}

static void start_keeping(block_pool *pool, int32_t block) {
    int32_t older = pool->newest_kept;
    pool->blocks[block].older = older;
    pool->blocks[block].newer = NO_BLOCK;
    *(older == NO_BLOCK ? &pool->oldest_kept : &pool->blocks[older].newer) = block;
    pool->newest_kept = block;
    pool->kept++;
}

int32_t block_pool_take(block_pool *pool) {
    assert(block_pool_available(pool) > 0);
    int32_t block = pool->last_empty;
    if (block != NO_BLOCK) {
        pool->last_empty = pool->blocks[block].older;
    } else if (pool->touched < pool->limit) {
        block = pool->touched++;
    } else {
        block = pool->oldest_kept;
        stop_keeping(pool, block);
    }
    pool->blocks[block].holders = 1;
    pool->held++;
    return block;
}

void block_pool_share(block_pool *pool, int32_t block) {
    if (pool->blocks[block].holders++ > 0) return;
    stop_keeping(pool, block);
    pool->held++;
}

void block_pool_release(block_pool *pool, int32_t block, bool keep) {
    assert(pool->blocks[block].holders > 0);
    if (--pool->blocks[block].holders > 0) return;
    pool->held--;
    if (keep) {
        start_keeping(pool, block);
    } else {
        pool->blocks[block].older = pool->last_empty;
        pool->last_empty = block;
    }
}

/* A kept block stays at its place in the order. */
static void move_to_empty(block_pool *pool, int32_t from, block_mover *move, void *context) {
    int32_t to = pool->last_empty;
    pool->last_empty = pool->blocks[to].older;
    pool_block moved = pool->blocks[to] = pool->blocks[from];
    pool->blocks[from].holders = 0;
    pool->blocks[from].older = to;
    if (moved.holders == 0) {
        *(moved.older == NO_BLOCK ? &pool->oldest_kept : &pool->blocks[moved.older].newer) = to;
        *(moved.newer == NO_BLOCK ? &pool->newest_kept : &pool->blocks[moved.newer].older) = to;
    }
    move(context, from, to);
}

void block_pool_set_limit(block_pool *pool, int32_t limit, block_mover *move, void *context) {
    assert(pool->held + pool->kept <= limit && limit <= pool->count);
    pool->limit = limit;
    if (pool->touched <= limit) return;
    for (int32_t *link = &pool->last_empty; *link != NO_BLOCK;) {
        if (*link >= limit)
            *link = pool->blocks[*link].older;
        else
            link = &pool->blocks[*link].older;
    }
    for (int32_t block = limit; block < pool->touched; block++)
        if (pool->blocks[block].holders) move_to_empty(pool, block, move, context);
    for (int32_t block = pool->oldest_kept; block != NO_BLOCK; block = pool->blocks[block].newer)
        if (block >= limit) move_to_empty(pool, block, move, context);
    pool->touched = limit;
}

const char *block_pool_check(const block_pool *pool) {
    if (pool->touched > pool->limit) return "a block past the limit is in use";
    const pool_block *blocks = pool->blocks;
    int32_t seen = 0;
    for (int32_t block = 0; block < pool->touched; block++) seen += blocks[block].holders > 0;
    if (seen != pool->held) return "the count of held blocks is wrong";

    for (int32_t block = pool->last_empty; block != NO_BLOCK; block = blocks[block].older)
        if (blocks[block].holders || ++seen > pool->touched) return "an empty block is in use";

    if (seen + pool->kept != pool->touched) return "the count of kept blocks is wrong";
    int32_t older = NO_BLOCK;
    for (int32_t block = pool->oldest_kept; block != NO_BLOCK; block = blocks[block].newer) {
        if (blocks[block].holders || ++seen > pool->touched) return "a kept block is in use";
        if (blocks[block].older != older) return "the list of kept blocks is broken";
        older = block;
    }
    if (older != pool->newest_kept) return "the list of kept blocks ends in the wrong place";
    return seen == pool->touched ? NULL : "a block is lost";
}
