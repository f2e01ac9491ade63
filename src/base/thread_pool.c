#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/thread.h"

/* Jobs within a step are microseconds apart, far less than a wake-up costs. So a waiting thread
 * spins, then yields in case there are more threads than cores, and only then sleeps. */
enum { SPINS_BEFORE_YIELD = 256, SPINS_BEFORE_SLEEP = 4096, CACHE_LINE = 64 };

typedef struct worker {
    alignas(CACHE_LINE) atomic_int_fast64_t next_task;
    int64_t end_task;
    thread_pool *pool;
    pthread_t thread;
} worker;

struct thread_pool {
    /* Odd while a job is open. A job never waits for a worker that has not joined it, so a thread
     * that lost its core between jobs holds nobody up. */
    alignas(CACHE_LINE) atomic_uint_fast64_t epoch;
    thread_task *task;
    void *context;
    int threads;
    atomic_bool stopping;
    alignas(CACHE_LINE) atomic_int joined;
    alignas(CACHE_LINE) atomic_int sleeping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    worker workers[]; /* [threads]; the first is the caller */
};

static void wait_briefly(int spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_tasks(thread_pool *pool, int thread) {
    for (int i = 0; i < pool->threads; i++) {
        worker *owner = &pool->workers[(thread + i) % pool->threads];
        while (atomic_load_explicit(&owner->next_task, memory_order_relaxed) < owner->end_task) {
            int64_t task = atomic_fetch_add_explicit(&owner->next_task, 1, memory_order_relaxed);
            if (task < owner->end_task) pool->task(pool->context, task, thread);
        }
    }
}

static uint64_t wait_for_new_epoch(thread_pool *pool, uint64_t seen) {
    for (int spins = 0; spins < SPINS_BEFORE_SLEEP; spins++) {
        uint64_t epoch = pool->epoch;
        if (epoch != seen) return epoch;
        wait_briefly(spins);
    }
    pthread_mutex_lock(&pool->mutex);
    pool->sleeping++;
    while (pool->epoch == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
    pool->sleeping--;
    pthread_mutex_unlock(&pool->mutex);
    return pool->epoch;
}

static void *worker_main(void *argument) {
    worker *self = argument;
    thread_pool *pool = self->pool;
    for (uint64_t epoch = 0; !pool->stopping;) {
        epoch = wait_for_new_epoch(pool, epoch);
        if (epoch % 2 == 0 || pool->stopping) continue;
        pool->joined++;
        if (pool->epoch == epoch) run_tasks(pool, (int)(self - pool->workers));
        pool->joined--;
    }
    return NULL;
}

static void announce_epoch(thread_pool *pool) {
    pool->epoch++;
    if (!pool->sleeping) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

void thread_pool_run(thread_pool *pool, int64_t count, thread_task *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    for (int i = 0; i < pool->threads; i++) {
        worker *w = &pool->workers[i];
        atomic_store_explicit(&w->next_task, count * i / pool->threads, memory_order_relaxed);
        w->end_task = count * (i + 1) / pool->threads;
    }
    announce_epoch(pool);
    run_tasks(pool, 0);
    pool->epoch++;
    for (int spins = 0; pool->joined; spins += spins < SPINS_BEFORE_YIELD) wait_briefly(spins);
}

lathe_status thread_pool_create(int threads, thread_pool **out, lathe_error *error) {
    size_t bytes = sizeof(thread_pool) + (size_t)threads * sizeof(worker);
    thread_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return FAIL_MEMORY(error);
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        worker *w = &pool->workers[pool->threads];
        w->pool = pool;
        int problem = thread_start(&w->thread, worker_main, w);
        if (!problem) continue;
        thread_pool_free(pool);
        return FAIL(error, LATHE_ERROR_MEMORY, "cannot start %d threads: %s; ask for fewer",
                    threads, strerror(problem));
    }
    *out = pool;
    return LATHE_OK;
}

void thread_pool_free(thread_pool *pool) {
    if (!pool) return;
    pool->stopping = true;
    announce_epoch(pool);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
