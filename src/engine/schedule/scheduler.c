#include "engine/schedule/scheduler.h"

#include <stdlib.h>

#include "base/common.h"

/* Below this many tokens, a chunk spends its time reading the cache instead of multiplying. */
enum { SMALLEST_CHUNK = 16 };
/* The oldest prompt is sure of one part in this many of a step's prompt tokens. */
enum { OLDEST_PROMPT_PARTS = 4 };

bool scheduler_init(scheduler *s, const scheduler_limits *limits) {
    *s = (scheduler){.limits = *limits,
                     .turns = calloc((size_t)limits->max_sequences, sizeof *s->turns)};
    return s->turns &&
           paged_cache_init(&s->cache, &limits->cache, limits->max_sequences, limits->max_tokens);
}

void scheduler_free(scheduler *s) {
    paged_cache_free(&s->cache);
    free(s->turns);
}

/* ---- The two lists, each in order of arrival ---- */

static void list_insert(sequence_list *list, sequence *added) {
    sequence *older = list->newest;
    while (older && older->arrival > added->arrival) older = older->older;
    added->older = older;
    added->newer = older ? older->newer : list->oldest;
    *(added->older ? &added->older->newer : &list->oldest) = added;
    *(added->newer ? &added->newer->older : &list->newest) = added;
    list->count++;
}

static void list_remove(sequence_list *list, sequence *removed) {
    *(removed->older ? &removed->older->newer : &list->oldest) = removed->newer;
    *(removed->newer ? &removed->newer->older : &list->newest) = removed->older;
    list->count--;
}

static void recount_batch(scheduler *s, int64_t batch) {
    int32_t running = 0;
    for (const sequence *each = s->running.oldest; each; each = each->newer)
        running += each->group->batch == batch;
    const sequence_list lists[] = {s->running, s->waiting};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const sequence *each = lists[i].oldest; each; each = each->newer)
            if (each->group->batch == batch) each->group->running = running;
}

static void move_to(scheduler *s, sequence *moved, sequence_state state) {
    if (moved->state != SEQUENCE_IDLE)
        list_remove(moved->state == SEQUENCE_RUNNING ? &s->running : &s->waiting, moved);
    moved->group->running += (state == SEQUENCE_RUNNING) - (moved->state == SEQUENCE_RUNNING);
    moved->state = state;
    if (state != SEQUENCE_IDLE)
        list_insert(state == SEQUENCE_RUNNING ? &s->running : &s->waiting, moved);
    if (moved->group->batch) recount_batch(s, moved->group->batch);
}

void scheduler_add(scheduler *s, sequence *added) {
    added->arrival = s->arrivals++;
    added->reply_began = INT64_MAX;
    added->prompt_count = added->token_count;
    move_to(s, added, SEQUENCE_WAITING);
}

void scheduler_remove(scheduler *s, sequence *removed, bool reusable) {
    if (s->on_milestone)
        s->on_milestone(s->milestone_context, removed,
                        reusable && removed->state == SEQUENCE_RUNNING);
    if (removed->state == SEQUENCE_RUNNING) paged_cache_detach(&s->cache, removed, reusable);
    move_to(s, removed, SEQUENCE_IDLE);
}

/* ---- Who holds blocks ---- */

void scheduler_requeue(scheduler *s, sequence *moved) {
    paged_cache_detach(&s->cache, moved, true);
    move_to(s, moved, SEQUENCE_WAITING);
}

static void requeue_outgrown(scheduler *s) {
    for (sequence *next = s->running.oldest; next;) {
        sequence *each = next;
        next = next->newer;
        if (paged_cache_is_outgrown(&s->cache, each, 0)) scheduler_requeue(s, each);
    }
}

static void preempt(scheduler *s, sequence *victim) {
    scheduler_requeue(s, victim);
    s->preemptions++;
}

static bool preempt_paused(scheduler *s) {
    sequence *victim = s->running.newest;
    while (victim && !victim->group->paused) victim = victim->older;
    if (victim) preempt(s, victim);
    return victim != NULL;
}

/* The newest sequence of the group that has most running. At least one must be. */
static sequence *first_to_yield(const scheduler *s) {
    sequence *chosen = s->running.newest;
    for (sequence *each = chosen; each; each = each->older)
        if (each->group->running > chosen->group->running) chosen = each;
    return chosen;
}

static void grow_running(scheduler *s) {
    for (sequence *growing = s->running.oldest; growing;) {
        if (growing->group->paused || paged_cache_grow(&s->cache, growing)) {
            growing = growing->newer;
        } else if (!preempt_paused(s)) {
            sequence *victim = first_to_yield(s);
            if (victim == growing) growing = growing->newer;
            preempt(s, victim);
        }
    }
}

typedef struct relocation {
    prefix_cache *prefixes;
    block_mover *copy;
    void *context;
} relocation;

static void relocate(void *context, int32_t from, int32_t to) {
    const relocation *r = context;
    prefix_cache_move(r->prefixes, from, to);
    r->copy(r->context, from, to);
}

void scheduler_resize(scheduler *s, int32_t blocks, block_mover *copy, void *context) {
    block_cache *full = &s->cache.full;
    block_pool *pool = &full->pool;
    while (pool->held > blocks)
        if (!preempt_paused(s)) preempt(s, first_to_yield(s));
    while (pool->held + pool->kept > blocks) block_cache_spoil(full, pool->oldest_kept);
    block_pool_set_limit(pool, blocks, relocate, &(relocation){&full->prefixes, copy, context});
    for (sequence *each = s->running.oldest; each; each = each->newer)
        for (int32_t i = 0; i < each->block_count; i++)
            each->blocks[i] = block_pool_moved_id(pool, each->blocks[i]);
}

/* Whether the leader is about to compute tokens that the follower could then reuse. If so, it is
 * asked for a checkpoint where the two part. */
static bool leads(const scheduler *s, sequence *leader, const sequence *follower) {
    const sequence_group *group = leader->group;
    if (group->paused || !group->publish || !prefix_name_equals(group->root, follower->group->root))
        return false;
    if (leader->is_long != is_long_sequence(s->cache.original_context, follower->token_count))
        return false;
    /* A row's score is of the token after it, which the two must then have in common too. */
    int32_t ahead = follower->scoring && follower->scoring == leader->scoring;
    int32_t limit = ahead ? min64(leader->prompt_count, follower->prompt_count) - 1
                          : min64(leader->token_count - 1, follower->outputs_from);
    if (limit <= leader->computed) return false;
    int32_t common = prefix_common_length(leader->tokens, follower->tokens, limit + ahead) - ahead;
    bool is_worth_waiting =
        common >= leader->computed + (group == follower->group ? 1 : KV_BLOCK_TOKENS);
    if (is_worth_waiting) sequence_add_branch_point(leader, common);
    if (!paged_cache_is_recurrent(&s->cache)) return is_worth_waiting;
    return paged_cache_next_stop(&s->cache, leader) <= common;
}

static bool should_follow(const scheduler *s, const sequence *follower) {
    for (sequence *leader = s->running.oldest; leader; leader = leader->newer)
        if (leads(s, leader, follower)) return true;
    return false;
}

static bool try_admit(scheduler *s, sequence *admitted) {
    if (s->running.count == s->limits.max_sequences) return false;
    /* A spare block for each of the others, or their growth would soon throw this one out again. */
    if (!paged_cache_attach(&s->cache, admitted, s->running.count)) return false;
    if (admitted->outputs_from - admitted->computed < KV_BLOCK_TOKENS && !admitted->restoring)
        admitted->awaits_disk = false; /* it has too little to gain */
    move_to(s, admitted, SEQUENCE_RUNNING);
    return true;
}

static bool may_evict_unsaved(const scheduler *s, const sequence *candidate) {
    const block_pool *pool = &s->cache.full.pool;
    int64_t unsaved = min64(s->unsaved_blocks, pool->kept);
    return unsaved > 0 && divide_up(candidate->token_count, KV_BLOCK_TOKENS) >
                              block_pool_available(pool) - unsaved;
}

/* The victim's group is left with no fewer than the candidate's will have, so never takes the room
 * back. */
static bool make_room(scheduler *s, const sequence *candidate) {
    if (preempt_paused(s)) return true;
    sequence *victim = first_to_yield(s);
    if (!victim || victim->group->running < candidate->group->running + 2) return false;
    preempt(s, victim);
    return true;
}

/* Admits one more sequence, in order of arrival, of each group that has `share` running. Returns
 * the next share that a waiting group has; or INT32_MAX if there is none, or no more room. */
static int32_t admit_round(scheduler *s, int32_t share) {
    int32_t next_share = INT32_MAX;
    for (sequence *candidate = s->waiting.oldest, *next; candidate; candidate = next) {
        next = candidate->newer;
        const sequence_group *group = candidate->group;
        if (group->paused) continue;
        if (group->running == share && !should_follow(s, candidate)) {
            if (may_evict_unsaved(s, candidate)) return INT32_MAX;
            while (!try_admit(s, candidate))
                if (!make_room(s, candidate)) return INT32_MAX;
        }
        if (group->running > share) next_share = min64(next_share, group->running);
    }
    return next_share;
}

static void admit_waiting(scheduler *s) {
    for (int32_t share = 0; share != INT32_MAX;) share = admit_round(s, share);
}

/* ---- Who gets the step's tokens ---- */

typedef struct budget {
    int32_t tokens, outputs;
} budget;

/* Lengthens a turn by up to `wanted` tokens. */
static void grant(const scheduler *s, turn *t, int32_t wanted, budget *left) {
    int32_t start = t->sequence->computed + t->count;
    int32_t end = min64(t->sequence->token_count, paged_cache_next_stop(&s->cache, t->sequence));
    int32_t without_output = max64(t->sequence->outputs_from - start, 0);
    int32_t count =
        min64(min64(wanted, end - start), min64(left->tokens, without_output + left->outputs));
    t->count += count;
    left->tokens -= count;
    left->outputs -= max64(count - without_output, 0);
}

static int compare_pending(const void *a, const void *b) {
    const sequence *first = ((const turn *)a)->sequence;
    const sequence *second = ((const turn *)b)->sequence;
    int32_t difference = sequence_pending(first) - sequence_pending(second);
    return difference ? difference : first->arrival < second->arrival ? -1 : 1;
}

/* The prompt with the least left to do takes all that it can, then the next, which makes the mean
 * wait for a first token least. The oldest has its part before that, and each becomes the oldest in
 * time, so none starves. `prompts` starts in order of arrival. */
static void share_among_prompts(const scheduler *s, turn *prompts, int32_t count, budget *left) {
    grant(s, &prompts[0], max64(left->tokens / OLDEST_PROMPT_PARTS, SMALLEST_CHUNK), left);
    qsort(prompts, (size_t)count, sizeof *prompts, compare_pending);
    for (int32_t i = 0; i < count; i++) grant(s, &prompts[i], left->tokens, left);
}

/* Small steps keep replies flowing, but are slow at prefill. So a reply that has overtaken
 * several prompts, as the first of a burst does, bears a chunk for each of them. Prompts that come
 * once it is flowing add nothing. `turns` holds the replies, and then the prompts up to `count`. */
static int64_t tokens_beside_replies(const scheduler *s, int32_t replies, int32_t count) {
    int64_t first_began = INT64_MAX, overtaken = 0;
    for (int32_t i = 0; i < replies; i++)
        first_began = min64(first_began, s->turns[i].sequence->reply_began);
    for (int32_t i = replies; i < count; i++)
        overtaken += s->turns[i].sequence->arrival < first_began;
    return max64(overtaken, 1) * s->limits.shared_chunk;
}

static bool sits_out(const sequence *s) { return s->group->paused || s->awaits_disk; }

static void choose_turns(scheduler *s) {
    budget left = {s->limits.max_tokens, s->limits.max_outputs};
    int32_t count = 0;
    for (sequence *each = s->running.oldest; each; each = each->newer) {
        if (sits_out(each) || sequence_pending(each) > 1) continue;
        s->turns[count] = (turn){.sequence = each};
        grant(s, &s->turns[count++], 1, &left);
    }
    int32_t replies = count;
    for (sequence *each = s->running.oldest; each; each = each->newer)
        if (!sits_out(each) && sequence_pending(each) > 1)
            s->turns[count++] = (turn){.sequence = each};
    if (replies > 0) left.tokens = min64(left.tokens, tokens_beside_replies(s, replies, count));
    if (count > replies) share_among_prompts(s, s->turns + replies, count - replies, &left);

    s->turn_count = 0;
    for (int32_t i = 0; i < count; i++)
        if (s->turns[i].count > 0) s->turns[s->turn_count++] = s->turns[i];
}

/* The oldest sequence always runs. Later ones fill the room that it leaves. */
static void pack_whole_turns(scheduler *s) {
    int32_t room = s->limits.packed_tokens;
    s->turn_count = 0;
    for (sequence *each = s->running.oldest; each && room > 0; each = each->newer) {
        if (sits_out(each) || (s->turn_count > 0 && each->token_count > room)) continue;
        s->turns[s->turn_count++] = (turn){each, .count = each->token_count};
        room -= each->token_count;
    }
}

void scheduler_choose(scheduler *s) {
    s->cache.copies.count = 0;
    /* The last turns may have been chosen and never run. */
    for (sequence *each = s->running.oldest; each; each = each->newer)
        paged_cache_slide(&s->cache, each, 0);
    requeue_outgrown(s);
    grow_running(s);
    for (sequence *each = s->running.oldest; each; each = each->newer)
        paged_cache_save_state(&s->cache, each);
    admit_waiting(s);
    (s->limits.packed_tokens ? pack_whole_turns : choose_turns)(s);
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++)
        paged_cache_slide(&s->cache, t->sequence, t->count);
}

bool scheduler_add_drafts(scheduler *s, turn *t, int32_t count) {
    int32_t rows = count;
    for (const turn *each = s->turns; each < s->turns + s->turn_count; each++)
        rows += each->count + each->drafts;
    if (rows > min64(s->limits.max_tokens, s->limits.max_outputs)) return false;
    /* A block that another sequence is about to need is not worth a draft token. */
    if (!paged_cache_reserve_drafts(&s->cache, t->sequence, count, s->running.count - 1))
        return false;
    t->drafts = count;
    return true;
}

bool scheduler_look_ahead(scheduler *s) {
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        /* A window gives a spare block back after the step, and may then get another. */
        if (s->cache.window && t->sequence->token_count % KV_BLOCK_TOKENS == 0) return false;
        if (!paged_cache_reserve(&s->cache, t->sequence, 1, s->running.count - 1)) return false;
    }
    return true;
}

void scheduler_advance(scheduler *s, const turn *done, int32_t kept) {
    sequence *advanced = done->sequence;
    bool was_in_prompt = advanced->computed < advanced->prompt_count;
    advanced->outputs_from = max64(advanced->outputs_from, advanced->computed + kept);
    paged_cache_advance(&s->cache, advanced, kept, kept == done->count + done->drafts);
    if (s->on_milestone && was_in_prompt && advanced->computed >= advanced->prompt_count)
        s->on_milestone(s->milestone_context, advanced, true);
    if (sequence_pending(advanced) <= 1)
        advanced->reply_began = min64(advanced->reply_began, s->arrivals);
}

step_sequence turn_as_step(const scheduler *chooser, const turn *t) {
    const sequence *s = t->sequence;
    return (step_sequence){.token_count = t->count + t->drafts,
                           .position = s->computed,
                           .blocks = s->blocks,
                           .window_blocks = s->window_blocks,
                           .state_from = s->recurrent_state,
                           .state_to = s->spare_states ? s->turn_states[s->spare_states]
                                                       : s->recurrent_state,
                           .kept_states = s->turn_states,
                           .kept_count = chooser->cache.keeps_states ? s->spare_states : 0,
                           .is_long = s->is_long,
                           .second_start = s->group->second_start,
                           .unpooled_count = s->group->unpooled_count,
                           .adapter = s->group->adapter};
}

/* ---- Invariants ---- */

static const char *check_list(const sequence_list *list, sequence_state state) {
    int32_t count = 0;
    for (const sequence *each = list->oldest; each; each = each->newer, count++) {
        if (each->state != state) return "a sequence is in the wrong list";
        if (each->newer && each->newer->arrival <= each->arrival) return "a list is out of order";
        if (each->computed > each->outputs_from || each->outputs_from >= each->token_count)
            return "a sequence has skipped an output, or has nothing left to run";
        if (each->computed > each->block_count * KV_BLOCK_TOKENS) return "tokens have no block";
        if (state == SEQUENCE_WAITING && each->block_count) return "a waiting sequence has blocks";
    }
    return count == list->count ? NULL : "a list's count is wrong";
}

/* Entries first..end - 1 of `ids` are the sequence's. */
typedef struct holding {
    const int32_t *ids;
    int32_t first, end;
} holding;

static holding holding_of(const sequence *s, cache_kind kind) {
    if (kind == CACHE_FULL) return (holding){s->blocks, 0, s->block_count};
    if (kind == CACHE_WINDOW) return (holding){s->window_blocks, s->window_first, s->window_end};
    return (holding){&s->recurrent_state, 0, 1};
}

static const char *check_holders(const scheduler *s, const block_cache *from) {
    const block_pool *pool = &from->pool;
    if (pool->count == 0) return NULL;
    int32_t *holders = calloc((size_t)pool->count, sizeof *holders);
    if (!holders) return "out of memory";
    const char *fault = NULL;
    for (const sequence *each = s->running.oldest; each; each = each->newer) {
        holding held = holding_of(each, from->kind);
        for (int32_t i = held.first; i < held.end; i++) {
            holders[held.ids[i]]++;
            bool is_written = from->kind == CACHE_STATE || i >= each->computed / KV_BLOCK_TOKENS;
            if (is_written && block_pool_holders(pool, held.ids[i]) > 1)
                fault = "a sequence would write to a shared block";
        }
    }
    for (int32_t block = 0; block < pool->count; block++)
        if (holders[block] != block_pool_holders(pool, block)) fault = "a block's count is wrong";
    free(holders);
    return fault;
}

const char *scheduler_check(const scheduler *s) {
    if (s->running.count > s->limits.max_sequences) return "too many sequences are running";
    const char *fault = paged_cache_check(&s->cache);
    if (!fault) fault = check_list(&s->waiting, SEQUENCE_WAITING);
    if (!fault) fault = check_list(&s->running, SEQUENCE_RUNNING);
    if (!fault) fault = check_holders(s, &s->cache.full);
    if (!fault) fault = check_holders(s, &s->cache.windows);
    return fault ? fault : check_holders(s, &s->cache.states);
}
