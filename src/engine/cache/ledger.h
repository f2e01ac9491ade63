/* One ledger of memory for each device, which all the models of the process share.
 *
 * A model's account has a fixed part (weights, scratch, windows and states), which it takes before
 * it touches them, and a KV cache, which grows and shrinks. What the fixed parts leave is divided
 * among the caches: first what each one's oldest request needs, in order of age, so that the oldest
 * of all always advances; then, evenly, what their other requests need; then, evenly, what they
 * keep for prefix reuse. Plain bookkeeping: each cache's own thread does the resizing. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/memory.h"

/* Sizes of a cache, in bytes and in whole steps. */
typedef struct cache_demand {
    int64_t oldest;  /* to run its oldest request... */
    double since;    /* ...which came at this time */
    int64_t longest; /* to run its longest */
    int64_t active;  /* to run them all */
    int64_t wanted;  /* to evict nothing either */
} cache_demand;

typedef struct cache_terms {
    int64_t step;     /* it grows by this many bytes at a time... */
    int64_t most;     /* ...up to this many */
    int64_t promised; /* no other model may load unless the caches can still have this many */
} cache_terms;

typedef enum account_kind {
    ACCOUNT_REAL,
    ACCOUNT_TRIAL,       /* it sees what a real one would, and takes nothing from the others */
    ACCOUNT_TRIAL_ALONE, /* the same, as if there were no others */
} account_kind;

/* Its fields are the ledger's, under its lock. */
typedef struct account {
    memory_source source;  /* for a back end; first, so that its pointer is also the account's */
    struct ledger *ledger; /* NULL unless it is open */
    struct account *next;
    account_kind kind;
    bool is_loading;
    int64_t fixed;
    int64_t assumed; /* a trial's owner may set this, before it takes any: bytes to count as gone */

    cache_terms terms;
    cache_demand demand;
    int64_t held, share;  /* what its cache has, and what it is to have */
    atomic_bool has_news; /* it should call account_ask */
    void (*rouse)(void *context);
    void *context;
} account;

typedef struct ledger {
    bool is_host;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t (*free_bytes)(void);
    int64_t limit; /* the user's, or 0 */
    int64_t capacity;
    double measured_at;
    bool was_refused; /* by the device, since then */
    account *accounts;
} ledger;

#define LEDGER_INITIALIZER(host) \
    { .is_host = (host), .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER }

extern ledger host_ledger, gpu_ledger;

/* `a` stays where it is until it is closed. `free_bytes` measures the device. */
void account_open(account *a, ledger *l, account_kind kind, uint64_t (*free_bytes)(void));
/* Once its memory has been freed. Accepts a zeroed account. */
void account_close(account *a);
/* Ends its load. `terms` are all 0 unless it has a cache that grows. */
void account_settle(account *a, cache_terms terms);
/* The size of step that suits the device. */
int64_t account_step_bytes(account *a);
/* The device has refused a load that had taken its memory. Starts the account afresh, with a
 * quarter less to be had. */
void account_retry(account *a);

/* `rouse`, which may be NULL, is called from any thread when the account has news. */
void account_watch(account *a, void (*rouse)(void *context), void *context);

typedef struct cache_grant {
    int64_t size;  /* that the cache must have now */
    int64_t reach; /* that it could have if no other model were busy */
} cache_grant;

/* Never waits. A cache that gets less than its share has news once there is more. */
cache_grant account_ask(account *a, cache_demand demand);
/* The cache has shrunk to its grant or, if `was_refused`, the device let it grow only so far. */
void account_report(account *a, int64_t size, bool was_refused);
