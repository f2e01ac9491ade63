/* Hands out the ids of cache blocks, and counts their holders.
 *
 * A block is in exactly one state: held; kept (unheld, but its contents may be wanted again); empty
 * (unheld, with nothing reusable); or untouched (never handed out, so it has cost no memory). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { NO_BLOCK = -1 };

typedef struct pool_block {
    int32_t holders;
    int32_t older, newer; /* neighbours among the kept; `older` also links the empty */
} pool_block;

typedef struct block_pool {
    pool_block *blocks; /* [count] */
    int32_t count;
    int32_t limit; /* ids from here on have no memory, and are not handed out */
    int32_t held, kept;
    int32_t touched; /* ids from here on are untouched */
    int32_t last_empty;
    int32_t oldest_kept, newest_kept;
} block_pool;

bool block_pool_init(block_pool *pool, int32_t count);
void block_pool_free(block_pool *pool);

static inline int32_t block_pool_available(const block_pool *pool) {
    return pool->limit - pool->held;
}

static inline int32_t block_pool_holders(const block_pool *pool, int32_t block) {
    return pool->blocks[block].holders;
}

/* An empty block, else an untouched one, else the one kept longest. One must be available. */
int32_t block_pool_take(block_pool *pool);
/* Adds a holder to a block that is held or kept. */
void block_pool_share(block_pool *pool, int32_t block);
/* `keep` matters only to the last holder. */
void block_pool_release(block_pool *pool, int32_t block, bool keep);

/* Told that a block's contents now belong to another id. */
typedef void block_mover(void *context, int32_t from, int32_t to);
/* Moves the held and kept blocks, which must fit, to ids below `limit`. */
void block_pool_set_limit(block_pool *pool, int32_t limit, block_mover *move, void *context);
/* Just after that: the id that a held block has now. */
static inline int32_t block_pool_moved_id(const block_pool *pool, int32_t block) {
    return block < pool->limit ? block : pool->blocks[block].older;
}

/* The first invariant that does not hold, or NULL. */
const char *block_pool_check(const block_pool *pool);
