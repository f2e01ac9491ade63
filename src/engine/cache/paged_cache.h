/* Gives sequences their blocks and states, fresh or from the prefix cache.
 *
 * Full blocks name the prefixes, and the other two kinds are listed under those names. What a
 * sequence needs of those two to resume at a position is a checkpoint: the window's blocks before
 * it, and the state exactly there. Checkpoints are kept at its branch points and where it ends. */
#pragma once

#include "base/common.h"
#include "engine/cache/block_cache.h"

typedef struct cache_sizes {
    int32_t window;                   /* the plan's */
    int32_t counts[CACHE_KIND_COUNT]; /* 0 for a kind that the plan lacks, but for CACHE_FULL */
    int32_t kept_window_blocks, kept_states; /* the most that checkpoints may take of those */
    int32_t original_context;                /* the plan's */
    bool keeps_states;                       /* as in runner_info */
} cache_sizes;

typedef struct paged_cache {
    block_cache full, windows, states;
    int32_t window, original_context;
    bool keeps_states;
    int32_t unclaimed; /* window blocks */
    copy_list copies;
} paged_cache;

/* The first block that the token at `position` reads. */
static inline int32_t window_first_block(int32_t window, int32_t position) {
    return max64(position + 1 - window, 0) / KV_BLOCK_TOKENS;
}

/* The most window blocks that a sequence of this length holds, beside those of a step's chunk. */
int32_t paged_cache_window_claim(int32_t window, int32_t token_count);

/* For steps of up to `max_sequences` and `max_tokens`. Call paged_cache_free even if this fails. */
bool paged_cache_init(paged_cache *cache, const cache_sizes *sizes, int32_t max_sequences,
                      int32_t max_tokens);
void paged_cache_free(paged_cache *cache);

static inline bool paged_cache_is_recurrent(const paged_cache *cache) {
    return cache->states.pool.count > 0;
}

/* Whether a rejected draft token spoils the one state that its turn leaves. */
static inline bool paged_cache_reruns_misses(const paged_cache *cache) {
    return paged_cache_is_recurrent(cache) && !cache->keeps_states;
}

/* Whether `more` tokens would take an attached sequence past LongRoPE's original context. Nothing
 * that it has cached then holds any longer, and it must be attached afresh. */
static inline bool paged_cache_is_outgrown(const paged_cache *cache, const sequence *s,
                                           int32_t more) {
    return is_long_sequence(cache->original_context, s->token_count + more) != s->is_long;
}

/* Gives a sequence room for all its tokens, and sets `computed` to what the cache already holds.
 * Fails, holding nothing, unless `spare` full blocks would still be available afterwards. */
bool paged_cache_attach(paged_cache *cache, sequence *s, int32_t spare);
/* Makes room for tokens added since. False if the cache ran out. */
bool paged_cache_grow(paged_cache *cache, sequence *s);
/* Gives it the blocks to run its last token and `count` more, unless that would take one of the
 * last `spare` full blocks, or outgrow its cache. */
bool paged_cache_reserve(paged_cache *cache, sequence *s, int32_t count, int32_t spare);
/* The same for `count` draft tokens, which also need states to run into: one each if the runner
 * keeps states, and otherwise one in all. */
bool paged_cache_reserve_drafts(paged_cache *cache, sequence *s, int32_t count, int32_t spare);
/* How many draft tokens have a state to run into, without evicting a checkpoint. */
int32_t paged_cache_draft_room(const paged_cache *cache);
/* Leaves it with just the window blocks that running the next `count` tokens needs. */
void paged_cache_slide(paged_cache *cache, sequence *s, int32_t count);
/* Records that `count` more of its tokens were run. If they were not the `whole_turn` and the cache
 * reruns misses, the sequence stays where it was. */
void paged_cache_advance(paged_cache *cache, sequence *s, int32_t count, bool whole_turn);
/* Takes it back to position 0, with its full blocks. It must be detached before it runs again. */
void paged_cache_rewind(paged_cache *cache, sequence *s);
/* Takes everything back. Unless `reusable`, what only this sequence held is forgotten. */
void paged_cache_detach(paged_cache *cache, sequence *s, bool reusable);

/* The next position at which its state is to be saved, where a turn must end; or INT32_MAX. */
int32_t paged_cache_next_stop(const paged_cache *cache, const sequence *s);
/* Saves its state if it stands at such a position. */
void paged_cache_save_state(paged_cache *cache, sequence *s);
/* Records that a copy was not made. Its owner must be detached as not reusable. */
void paged_cache_copy_failed(paged_cache *cache, const block_copy *copy);

/* The first invariant that does not hold, or NULL. */
const char *paged_cache_check(const paged_cache *cache);
