#include "engine/cache/cache_share.h"

#include <inttypes.h>

#include "base/common.h"
#include "base/error.h"

/* For each sequence: the block that it opens next, and the one that admission keeps spare. */
enum { SPARE_BLOCKS = 2 };

/* In blocks, until it is rounded. */
static void add_sequence(cache_demand *demand, sequence *each, bool shares_prompt) {
    int64_t blocks = divide_up(each->token_count, KV_BLOCK_TOKENS);
    double since = choice_of(each)->job->queued_at;
    if (demand->oldest == 0 || since < demand->since) {
        demand->oldest = blocks;
        demand->since = since;
    } else if (since == demand->since) {
        demand->oldest = max64(demand->oldest, blocks);
    }
    demand->longest = max64(demand->longest, blocks);
    int64_t had = shares_prompt
                      ? (int64_t)choice_of(each)->job->request->prompt_count / KV_BLOCK_TOKENS
                      : each->block_count;
    demand->active += max64(blocks - had, 0) + SPARE_BLOCKS;
}

static int64_t in_bytes(const cache_share *share, const block_pool *pool, int64_t blocks) {
    return min64(round_up(blocks, share->step), pool->count) * share->block_bytes;
}

static cache_demand demand_of(const cache_share *share, const scheduler *s) {
    const block_pool *pool = &s->cache.full.pool;
    cache_demand demand = {.active = pool->held};
    int32_t counted = 0;
    for (sequence *each = s->running.oldest; each; each = each->newer) {
        if (each->group->paused) continue;
        add_sequence(&demand, each, false);
        counted++;
    }
    /* One more than can run, in case the oldest of all is waiting. */
    for (sequence *each = s->waiting.oldest; each && counted <= s->limits.max_sequences;
         each = each->newer) {
        if (each->group->paused) continue;
        add_sequence(&demand, each, each->older && each->older->group == each->group);
        counted++;
    }
    return (cache_demand){.oldest = in_bytes(share, pool, demand.oldest),
                          .since = demand.since,
                          .longest = in_bytes(share, pool, demand.longest),
                          .active = in_bytes(share, pool, demand.active),
                          .wanted = in_bytes(share, pool, max64(demand.active + pool->kept, 1))};
}

static bool is_same(cache_demand a, cache_demand b) {
    return a.oldest == b.oldest && a.since == b.since && a.longest == b.longest &&
           a.active == b.active && a.wanted == b.wanted;
}

/* Only a broken device fails to copy, and the next step reports that. */
static void move_block(void *context, int32_t from, int32_t to) {
    const cache_share *share = context;
    share->backend->copy_block(share->runner, CACHE_FULL, from, to, NULL);
}

static void resize(cache_share *share, scheduler *s, int32_t blocks) {
    bool shrinks = blocks < s->cache.full.pool.limit;
    if (shrinks) scheduler_resize(s, blocks, move_block, share);
    int32_t given = (int32_t)share->backend->resize_cache(share->runner, blocks);
    if (!shrinks) scheduler_resize(s, given, move_block, share);
    if (shrinks || given < blocks)
        account_report(share->account, given * share->block_bytes, given < blocks);
}

void cache_share_update(cache_share *share, scheduler *s) {
    if (!share->account) return;
    cache_demand demand = demand_of(share, s);
    while (share->account->has_news || !is_same(demand, share->asked)) {
        share->asked = demand;
        cache_grant grant = account_ask(share->account, demand);
        share->reach = grant.reach / share->block_bytes * KV_BLOCK_TOKENS;
        int32_t blocks = (int32_t)(grant.size / share->block_bytes);
        if (blocks != s->cache.full.pool.limit) resize(share, s, blocks);
    }
}

bool cache_share_confine(const cache_share *share, job *j) {
    if (!share->account || j->length_limit <= share->reach) return true;
    int32_t longest = 0;
    for (const choice *c = j->choices; c < j->choices + j->request->choices; c++)
        if (!c->finished) longest = max64(longest, c->sequence.token_count);
    if (longest > share->reach) {
        error_set(&j->error, LATHE_ERROR_MEMORY,
                  "the request has %d tokens, but other models and programs now leave memory to "
                  "cache only %" PRId64 ": try again later, or send fewer",
                  longest, share->reach);
        return false;
    }
    /* No sooner, as the memory may have come back by then. */
    if (longest + KV_BLOCK_TOKENS >= share->reach) j->length_limit = (int32_t)share->reach;
    return true;
}
