/* The blocks of one kind of cache: who holds each, and which prefix it holds.
 *
 * Only full blocks are ever shared. A block that matches in part is copied, or taken over if nobody
 * holds it, so a sequence is always the one holder of the block that it writes. */
#pragma once

#include "engine/cache/sequence.h"

typedef struct shelf {
    cache_kind kind;
    block_pool pool;
    prefix_cache prefixes; /* lists every kept block, and no empty one */
    int32_t kept_limit;
} shelf;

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

/* A kind that the model lacks has a `count` of 0. Call shelf_free even if this fails. */
bool shelf_init(shelf *from, cache_kind kind, int32_t count, int32_t kept_limit);
void shelf_free(shelf *from);

/* A block with nothing in it. One must be available. */
int32_t shelf_take(shelf *from);
/* A block for `owner` alone that starts with the matched tokens. One must be available. */
int32_t shelf_continue(shelf *from, prefix_match match, sequence *owner, copy_list *copies);
/* Lists what a block now holds. If it has filled up with the same tokens as another, it is
 * exchanged for that one, which is returned. That saves a block, and keeps all continuations of a
 * prefix under one name. */
int32_t shelf_publish(shelf *from, int32_t block, prefix_key key);

/* Lets go of a block, which stays findable if it holds something that no other does. */
void shelf_keep(shelf *from, int32_t block);
/* Lets go of a block, which is forgotten unless it has another holder. */
void shelf_discard(shelf *from, int32_t block);
/* Makes a listed block the last to be evicted. Does nothing for NO_BLOCK. */
void shelf_renew(shelf *from, int32_t block);
/* Forgets a block whose contents cannot be trusted, whether it is held, kept or empty. */
void shelf_spoil(shelf *from, int32_t block);

/* The first invariant that does not hold, or NULL. */
const char *shelf_check(const shelf *from);
