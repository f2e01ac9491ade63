/* Chooses what each step runs. Plain bookkeeping: no thread, no tensor.
 *
 * Requests are admitted in order of arrival, once the pool can hold all their tokens. Those with
 * several sequences share equally what room is left. When the pool runs out, a paused sequence, or
 * else the newest of the request that has most, gives its blocks back and waits to be recomputed.
 * The oldest request therefore always advances, provided that one whole context fits the pool.
 * The requests of a batch count as one. */
#pragma once

#include "engine/cache/paged_cache.h"

typedef struct scheduler_limits {
    int32_t max_sequences;
    int32_t max_tokens;   /* in a step; more than max_sequences */
    int32_t max_outputs;  /* in a step; more than max_sequences */
    int32_t shared_chunk; /* prompt tokens in a step that also carries someone's reply */
    /* If set, no sequence is ever cut, and a step takes several only up to this many tokens. */
    int32_t packed_tokens;
    /* Room for one whole context. States: more than max_sequences. Window blocks: a context's
     * claim, and one for each KV_BLOCK_TOKENS of max_tokens. */
    cache_sizes cache;
} scheduler_limits;

typedef struct sequence_list {
    sequence *oldest, *newest;
    int32_t count;
} sequence_list;

/* A sequence's part in a step: its next `count` tokens, then any draft tokens that lie after them.
 */
typedef struct turn {
    sequence *sequence;
    int32_t count, drafts;
} turn;

/* The position after its last row. */
static inline int32_t turn_end(const turn *t) {
    return t->sequence->computed + t->count + t->drafts;
}

typedef struct scheduler {
    scheduler_limits limits;
    paged_cache cache;
    sequence_list waiting, running;
    int64_t arrivals, preemptions;

    /* If set, told when a sequence has finished its prompt, and just before it is removed.
     * `is_sound` says whether what it has computed may be reused. */
    void (*on_milestone)(void *context, sequence *reached, bool is_sound);
    void *milestone_context;
    /* The newest kept blocks, up to this many, are on their way to the disk. No sequence is
     * admitted at their cost. */
    int64_t unsaved_blocks;

    /* What scheduler_choose chose, with cache.copies. */
    turn *turns; /* [turn_count] */
    int32_t turn_count;
} scheduler;

step_sequence turn_as_step(const scheduler *chooser, const turn *t);

/* Call scheduler_free even if this fails. */
bool scheduler_init(scheduler *s, const scheduler_limits *limits);
void scheduler_free(scheduler *s);

void scheduler_add(scheduler *s, sequence *added);
/* Does nothing to an idle sequence. Unless `reusable`, what it computed is not offered again. */
void scheduler_remove(scheduler *s, sequence *removed, bool reusable);

/* Has a running sequence start again from whatever the cache holds at the next choice. */
void scheduler_requeue(scheduler *s, sequence *moved);

/* Between steps: confines the full blocks to ids below `blocks`. Kept blocks go first, the least
 * recently used before others, and then sequences. `copy` must move those that stay. */
void scheduler_resize(scheduler *s, int32_t blocks, block_mover *copy, void *context);

/* Chooses the copies and turns of the next step. No turns means that nothing can run. */
void scheduler_choose(scheduler *s);
/* Lengthens a chosen turn, whose one token is the sequence's last, by up to KV_BLOCK_TOKENS
 * draft tokens, once the copies have been made. False if there is no room to spare. Such a turn
 * must then be recorded, or its sequence removed, before the next choice. */
bool scheduler_add_drafts(scheduler *s, turn *t, int32_t count);
/* Gives each chosen turn, whose one token is its sequence's last, the blocks for the token after
 * it, once the copies have been made. False if there is no room to spare. It gives no state: a back
 * end that runs a recurrent model ahead has spare ones of its own. */
bool scheduler_look_ahead(scheduler *s);
/* Records that a turn was run, and that its first `kept` rows held real tokens. A sequence left
 * with nothing pending must then be given another token, or be removed. */
void scheduler_advance(scheduler *s, const turn *done, int32_t kept);

/* The first invariant that does not hold, or NULL. */
const char *scheduler_check(const scheduler *s);
