/* Keeps a model's KV cache at the size that the ledger gives it. For the engine's thread. */
#pragma once

#include "engine/cache/ledger.h"
#include "engine/job.h"
#include "engine/schedule/scheduler.h"
#include "plan/backend.h"

typedef struct cache_share {
    account *account; /* NULL if the cache has one size */
    const backend *backend;
    runner *runner;
    int64_t block_bytes; /* in the account's ledger */
    int64_t step;        /* blocks */

    cache_demand asked;
    int64_t reach; /* the longest sequence that the other models leave room for */
} cache_share;

/* Between steps: tells the ledger what the scheduler's sequences need, and resizes the cache. While
 * nothing changes, it takes no lock. */
void cache_share_update(cache_share *share, scheduler *s);
/* Ends a reply at the reach, as at a full context. False if it failed the job, for being past it.
 */
bool cache_share_confine(const cache_share *share, job *j);
