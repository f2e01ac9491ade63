/* Gives sequences their blocks, from the pool or from the prefix cache.
 *
 * Only full blocks are ever shared. A block that matches in part is copied, or taken over if nobody
 * holds it, so a sequence is always the one holder of the block that it writes. */
#pragma once

#include "engine/sequence.h"

typedef struct paged_cache {
    block_pool pool;
    prefix_cache prefixes; /* lists every kept block, and no empty one */
} paged_cache;

/* To be made before the next step, in the order given. `from` is NO_BLOCK if there is none. */
typedef struct block_copy {
    int32_t from, to;
    sequence *owner;
} block_copy;

bool paged_cache_init(paged_cache *cache, int32_t block_count);
void paged_cache_free(paged_cache *cache);

/* Gives a sequence blocks for all its tokens, and sets `computed` to what they already hold. Fails,
 * holding nothing, unless `spare` blocks would still be available afterwards. */
bool paged_cache_attach(paged_cache *cache, sequence *s, int32_t spare, block_copy *copy);
/* Makes room for tokens added since. False if the pool ran out. */
bool paged_cache_grow(paged_cache *cache, sequence *s);
/* Records that `count` more of its tokens were computed. */
void paged_cache_advance(paged_cache *cache, sequence *s, int32_t count);
/* Takes its blocks back. Unless `reusable`, what only this sequence held is forgotten. */
void paged_cache_detach(paged_cache *cache, sequence *s, bool reusable);

/* The first invariant that does not hold, or NULL. */
const char *paged_cache_check(const paged_cache *cache);
