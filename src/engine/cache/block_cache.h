/* The blocks of one kind of cache: who holds each, and which prefix it holds.
 *
 * Only full blocks are ever shared. A block that matches in part is copied, or taken over if nobody
 * holds it, so a sequence is always the one holder of the block that it writes. */
#pragma once

#include "engine/cache/sequence.h"

typedef struct block_cache {
    cache_kind kind;
    block_pool pool;
    prefix_cache prefixes; /* lists every kept block, and no empty one */
    int32_t kept_limit;
} block_cache;

/* To be made before the next step, in the order given. */
typedef struct block_copy {
    cache_kind kind;
    int32_t from, to;
    sequence *owner;
} block_copy;

typedef struct copy_list {
    block_copy *items; /* [count], with room for what one step can need */
    int32_t count;
} copy_list;

/* A kind that the model lacks has a `count` of 0. Call block_cache_free even if this fails. */
bool block_cache_init(block_cache *from, cache_kind kind, int32_t count, int32_t kept_limit);
void block_cache_free(block_cache *from);

/* A block with nothing in it. One must be available. */
int32_t block_cache_take(block_cache *from);
/* A block for `owner` alone that starts with the matched tokens. One must be available. */
int32_t block_cache_continue(block_cache *from, prefix_match match, sequence *owner,
                             copy_list *copies);
/* Lists what a block now holds. If it has filled up with the same tokens as another, it is
 * exchanged for that one, which is returned. That saves a block, and keeps all continuations of a
 * prefix under one name. */
int32_t block_cache_publish(block_cache *from, int32_t block, prefix_key key);

/* Lets go of a block, which stays findable if it holds something that no other does. */
void block_cache_keep(block_cache *from, int32_t block);
/* Lets go of a block, which is forgotten unless it has another holder. */
void block_cache_discard(block_cache *from, int32_t block);
/* Makes a listed block the last to be evicted. Does nothing for NO_BLOCK. */
void block_cache_renew(block_cache *from, int32_t block);
/* Forgets a block whose contents cannot be trusted, whether it is held, kept or empty. */
void block_cache_spoil(block_cache *from, int32_t block);

/* The first invariant that does not hold, or NULL. */
const char *block_cache_check(const block_cache *from);
