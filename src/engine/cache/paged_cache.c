#include "engine/cache/paged_cache.h"

#include <stdlib.h>

#include "base/common.h"

/* Saving a state ends a turn early, which is not worth doing to spare fewer tokens than this. */
enum { CLOSEST_SAVES = 32 };

int32_t paged_cache_window_claim(int32_t window, int32_t token_count) {
    if (window == 0) return 0;
    /* Either end of the window may lie inside a block, and draft tokens may open another. */
    return min64(divide_up(window, KV_BLOCK_TOKENS) + 2,
                 divide_up(token_count, KV_BLOCK_TOKENS) + 1);
}

bool paged_cache_init(paged_cache *cache, const cache_sizes *sizes, int32_t max_sequences,
                      int32_t max_tokens) {
    const int32_t *counts = sizes->counts;
    /* A sequence may save its state and give way to another, which copies a block of each kind. */
    size_t most_copies = (size_t)max_sequences * (1 + CACHE_KIND_COUNT);
    *cache = (paged_cache){
        .window = sizes->window,
        .original_context = sizes->original_context,
        .keeps_states = sizes->keeps_states,
        .unclaimed = sizes->window ? counts[CACHE_WINDOW] - max_tokens / KV_BLOCK_TOKENS : 0,
        .copies.items = calloc(most_copies, sizeof *cache->copies.items)};
    return cache->copies.items &&
           block_cache_init(&cache->full, CACHE_FULL, counts[CACHE_FULL], counts[CACHE_FULL]) &&
           block_cache_init(&cache->windows, CACHE_WINDOW, counts[CACHE_WINDOW],
                            sizes->kept_window_blocks) &&
           block_cache_init(&cache->states, CACHE_STATE, counts[CACHE_STATE], sizes->kept_states);
}

void paged_cache_free(paged_cache *cache) {
    block_cache_free(&cache->full);
    block_cache_free(&cache->windows);
    block_cache_free(&cache->states);
    free(cache->copies.items);
}

/* What the sequence's block `index` holds before position `end`. */
static prefix_key key_of(const paged_cache *cache, const sequence *s, int32_t index, int32_t end) {
    int32_t start = index * KV_BLOCK_TOKENS;
    prefix_name parent =
        index == 0 ? s->group->root : cache->full.prefixes.entries[s->blocks[index - 1]].name;
    return (prefix_key){parent, s->tokens + start, min64(end - start, KV_BLOCK_TOKENS), s->is_long};
}

/* ---- Windows ---- */

static int32_t window_start(const paged_cache *cache, int32_t position) {
    return window_first_block(cache->window, position);
}

static void release_window_block(paged_cache *cache, sequence *s, int32_t index, bool is_wanted) {
    int32_t block = s->window_blocks[index];
    s->window_blocks[index] = NO_BLOCK;
    for (const int32_t *point = s->branch_points; point < s->branch_points + s->branch_point_count;
         point++)
        is_wanted |= index >= window_start(cache, *point) && index * KV_BLOCK_TOKENS < *point;
    /* The flag outlasts this holder, so that others who pass through do not undo a checkpoint. */
    bool *in_checkpoint = &cache->windows.prefixes.entries[block].in_checkpoint;
    *in_checkpoint |= is_wanted;
    (*in_checkpoint ? block_cache_keep : block_cache_discard)(&cache->windows, block);
}

void paged_cache_slide(paged_cache *cache, sequence *s, int32_t count) {
    if (!cache->window) return;
    int32_t end = divide_up(s->computed + count, KV_BLOCK_TOKENS);
    while (s->window_first < window_start(cache, s->computed))
        release_window_block(cache, s, s->window_first++, false);
    while (s->window_end > end)
        block_cache_discard(&cache->windows, s->window_blocks[--s->window_end]);
    while (s->window_end < end)
        s->window_blocks[s->window_end++] = block_cache_take(&cache->windows);
}

/* ---- States ---- */

/* A state is listed with the tokens of the block in which it ends. */
static prefix_key state_key(const paged_cache *cache, const sequence *s) {
    return key_of(cache, s, (s->computed - 1) / KV_BLOCK_TOKENS, s->computed);
}

static bool has_new_state(const paged_cache *cache, const sequence *s) {
    if (!s->group->publish || s->computed == 0) return false;
    prefix_key key = state_key(cache, s);
    return prefix_cache_find_whole(&cache->states.prefixes, key).length < key.count;
}

static void keep_state(paged_cache *cache, const sequence *s, int32_t state) {
    prefix_cache_store(&cache->states.prefixes, state, state_key(cache, s));
    block_cache_keep(&cache->states, state);
}

static void copy_state(paged_cache *cache, int32_t from, int32_t to, sequence *owner) {
    cache->copies.items[cache->copies.count++] = (block_copy){CACHE_STATE, from, to, owner};
}

int32_t paged_cache_next_stop(const paged_cache *cache, const sequence *s) {
    int32_t stop = INT32_MAX;
    if (cache->states.kept_limit == 0 || !s->group->publish) return stop;
    for (const int32_t *point = s->branch_points; point < s->branch_points + s->branch_point_count;
         point++)
        if (*point >= s->computed && *point >= s->saved_at + CLOSEST_SAVES)
            stop = min64(stop, *point);
    return stop;
}

void paged_cache_save_state(paged_cache *cache, sequence *s) {
    if (s->computed != paged_cache_next_stop(cache, s)) return;
    s->saved_at = s->computed;
    if (!has_new_state(cache, s)) return;
    int32_t saved = block_cache_take(&cache->states);
    copy_state(cache, s->recurrent_state, saved, s);
    keep_state(cache, s, saved);
}

static void resume_state(paged_cache *cache, sequence *s) {
    s->saved_at = s->computed;
    if (s->computed == 0) {
        s->recurrent_state = block_cache_take(&cache->states);
        return;
    }
    int32_t saved = prefix_cache_find_whole(&cache->states.prefixes, state_key(cache, s)).block;
    block_pool_share(&cache->states.pool, saved); /* which also makes it the last to be evicted */
    s->recurrent_state = block_cache_take(&cache->states);
    copy_state(cache, saved, s->recurrent_state, s);
    block_cache_keep(&cache->states, saved);
}

/* ---- Resuming ---- */

/* How many of its tokens the full blocks hold. Notes the blocks in its table, holding none. */
static int32_t match_full_blocks(const paged_cache *cache, sequence *s) {
    for (int32_t i = 0;; i++) {
        prefix_match match = prefix_cache_find(&cache->full.prefixes,
                                               key_of(cache, s, i, s->outputs_from), NO_BLOCK);
        if (match.length < KV_BLOCK_TOKENS) return i * KV_BLOCK_TOKENS + match.length;
        s->blocks[i] = match.block;
    }
}

/* The latest position, up to `matched`, for which there is a checkpoint. */
static int32_t find_checkpoint(const paged_cache *cache, const sequence *s, int32_t matched) {
    int32_t best = 0;
    int32_t unbroken_from = 0; /* the window blocks from here to block i are all present */
    for (int32_t i = 0; i * KV_BLOCK_TOKENS < matched; i++) {
        prefix_key key = key_of(cache, s, i, matched);
        if (cache->window)
            key.count = prefix_cache_find(&cache->windows.prefixes, key, NO_BLOCK).length;
        int32_t length = paged_cache_is_recurrent(cache)
                             ? prefix_cache_find_whole(&cache->states.prefixes, key).length
                             : key.count;
        int32_t position = i * KV_BLOCK_TOKENS + length;
        if (length > 0 && (!cache->window || window_start(cache, position) >= unbroken_from))
            best = position;
        if (key.count < KV_BLOCK_TOKENS) unbroken_from = i + 1;
    }
    return best;
}

/* Fills `table` from entry `first` with blocks that hold the computed tokens. Returns its end. */
static int32_t resume_blocks(paged_cache *cache, block_cache *from, sequence *s, int32_t *table,
                             int32_t first) {
    int32_t i = first;
    for (; i * KV_BLOCK_TOKENS < s->computed; i++) {
        prefix_match match =
            prefix_cache_find(&from->prefixes, key_of(cache, s, i, s->computed), NO_BLOCK);
        if (match.length == KV_BLOCK_TOKENS) {
            table[i] = match.block;
            block_pool_share(&from->pool, match.block);
        } else {
            table[i] = block_cache_continue(from, match, s, &cache->copies);
        }
    }
    return i;
}

/* Counts the checkpoint at a position that the sequence has skipped as used, if there is one. */
static void renew_checkpoint(paged_cache *cache, const sequence *s, int32_t position) {
    if (position == 0 || position >= s->computed) return;
    int32_t last = (position - 1) / KV_BLOCK_TOKENS;
    block_cache *windows = &cache->windows, *states = &cache->states;
    for (int32_t i = window_start(cache, position); cache->window && i <= last; i++) {
        prefix_key key = key_of(cache, s, i, position);
        block_cache_renew(windows, prefix_cache_find(&windows->prefixes, key, NO_BLOCK).block);
    }
    if (!paged_cache_is_recurrent(cache)) return;
    prefix_key key = key_of(cache, s, last, position);
    block_cache_renew(states, prefix_cache_find_whole(&states->prefixes, key).block);
}

bool paged_cache_attach(paged_cache *cache, sequence *s, int32_t spare) {
    s->is_long = is_long_sequence(cache->original_context, s->token_count);
    int32_t matched = match_full_blocks(cache, s);
    int32_t start = find_checkpoint(cache, s, matched);
    int32_t needed = divide_up(s->token_count, KV_BLOCK_TOKENS);
    for (int32_t i = 0; i < start / KV_BLOCK_TOKENS; i++)
        needed -= block_pool_holders(&cache->full.pool, s->blocks[i]) > 0;
    if (needed + spare > block_pool_available(&cache->full.pool) ||
        paged_cache_window_claim(cache->window, s->token_count) > cache->unclaimed)
        return false;

    s->computed = start;
    s->spare_states = 0;
    sequence_add_branch_point(s, matched); /* where one request branched off, others will */
    s->block_count = resume_blocks(cache, &cache->full, s, s->blocks, 0);
    if (cache->window) {
        s->window_first = window_start(cache, start);
        for (int32_t i = 0; i < s->window_first; i++) s->window_blocks[i] = NO_BLOCK;
        s->window_end = resume_blocks(cache, &cache->windows, s, s->window_blocks, s->window_first);
    }
    if (paged_cache_is_recurrent(cache)) resume_state(cache, s);
    /* Or a long chat would push out the system prompt's, which the next chat starts from. */
    renew_checkpoint(cache, s, s->first_message_end);
    return paged_cache_grow(cache, s);
}

/* ---- Running and leaving ---- */

bool paged_cache_grow(paged_cache *cache, sequence *s) {
    int32_t more = paged_cache_window_claim(cache->window, s->token_count) - s->window_claim;
    if (more > cache->unclaimed) return false;
    cache->unclaimed -= more;
    s->window_claim += more;
    while (s->block_count * KV_BLOCK_TOKENS < s->token_count) {
        if (block_pool_available(&cache->full.pool) == 0) return false;
        s->blocks[s->block_count++] = block_cache_take(&cache->full);
    }
    return true;
}

bool paged_cache_reserve(paged_cache *cache, sequence *s, int32_t count, int32_t spare) {
    if (paged_cache_is_outgrown(cache, s, count)) return false;
    bool needs_block = s->block_count * KV_BLOCK_TOKENS < s->token_count + count;
    if (needs_block && block_pool_available(&cache->full.pool) <= spare) return false;
    if (needs_block) s->blocks[s->block_count++] = block_cache_take(&cache->full);
    paged_cache_slide(cache, s, 1 + count);
    return true;
}

int32_t paged_cache_draft_room(const paged_cache *cache) {
    if (!paged_cache_is_recurrent(cache) || !cache->keeps_states) return INT32_MAX;
    return block_pool_available(&cache->states.pool) - cache->states.pool.kept;
}

bool paged_cache_reserve_drafts(paged_cache *cache, sequence *s, int32_t count, int32_t spare) {
    int32_t states = !paged_cache_is_recurrent(cache) ? 0 : cache->keeps_states ? count : 1;
    if (block_pool_available(&cache->states.pool) < states) return false;
    if (!paged_cache_reserve(cache, s, count, spare)) return false;
    s->turn_states[0] = s->recurrent_state;
    while (s->spare_states < states)
        s->turn_states[++s->spare_states] = block_cache_take(&cache->states);
    return true;
}

/* Of the turn's states, the sequence goes on from the one at `index`. */
static void settle_states(paged_cache *cache, sequence *s, int32_t index) {
    if (s->spare_states == 0) return;
    s->recurrent_state = s->turn_states[index];
    for (int32_t i = 0; i <= s->spare_states; i++)
        if (i != index) block_cache_discard(&cache->states, s->turn_states[i]);
    s->spare_states = 0;
}

void paged_cache_advance(paged_cache *cache, sequence *s, int32_t count, bool whole_turn) {
    settle_states(cache, s, cache->keeps_states ? count - 1 : whole_turn);
    if (paged_cache_reruns_misses(cache) && !whole_turn) count = 0;
    int32_t first = s->computed / KV_BLOCK_TOKENS;
    s->computed += count;
    for (int32_t i = first; s->group->publish && count > 0 && i * KV_BLOCK_TOKENS < s->computed;
         i++) {
        prefix_key key = key_of(cache, s, i, s->computed);
        s->blocks[i] = block_cache_publish(&cache->full, s->blocks[i], key);
        if (cache->window)
            s->window_blocks[i] = block_cache_publish(&cache->windows, s->window_blocks[i], key);
    }
    paged_cache_slide(cache, s, 0);
}

void paged_cache_rewind(paged_cache *cache, sequence *s) {
    while (s->window_first < s->window_end)
        release_window_block(cache, s, s->window_first++, false);
    s->computed = s->window_first = s->window_end = 0;
}

void paged_cache_detach(paged_cache *cache, sequence *s, bool reusable) {
    settle_states(cache, s, 0);
    if (paged_cache_is_recurrent(cache)) {
        if (reusable && has_new_state(cache, s))
            keep_state(cache, s, s->recurrent_state);
        else
            block_cache_discard(&cache->states, s->recurrent_state);
    }
    /* Last block first, so that a prefix outlives its continuations. */
    for (int32_t i = s->window_end - 1; i >= s->window_first; i--) {
        if (reusable)
            release_window_block(cache, s, i, true);
        else
            block_cache_discard(&cache->windows, s->window_blocks[i]);
    }
    for (int32_t i = s->block_count - 1; i >= 0; i--)
        (reusable ? block_cache_keep : block_cache_discard)(&cache->full, s->blocks[i]);
    cache->unclaimed += s->window_claim;
    s->computed = s->block_count = s->window_first = s->window_end = s->window_claim = 0;
}

void paged_cache_copy_failed(paged_cache *cache, const block_copy *copy) {
    /* Other copies go to their owner's blocks, which are not listed until they have been run. */
    if (copy->kind == CACHE_STATE) block_cache_spoil(&cache->states, copy->to);
}

const char *paged_cache_check(const paged_cache *cache) {
    const char *fault = block_cache_check(&cache->full);
    if (!fault) fault = block_cache_check(&cache->windows);
    if (!fault) fault = block_cache_check(&cache->states);
    return !fault && cache->unclaimed < 0 ? "too many window blocks are claimed" : fault;
}
