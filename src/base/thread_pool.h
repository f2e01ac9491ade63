/* Threads that share out the tasks of one job at a time. */
#pragma once

#include "lathe.h"

typedef struct thread_pool thread_pool;

/* `thread` is below the pool's size, and no two tasks that run at once share it. */
typedef void thread_task(void *context, int64_t task, int thread);

/* Physical cores that this process may use, within its affinity and its container's quota. */
int thread_count_default(void);
/* The same on Linux, by the folders proc and sys that lie in `root`. */
int thread_count_under(const char *root);

/* `threads` counts the caller of thread_pool_run. */
lathe_status thread_pool_create(int threads, thread_pool **out, lathe_error *error);
void thread_pool_free(thread_pool *pool);

/* Runs tasks 0..count-1 and returns when all are done. Each thread starts on its own run of
 * consecutive tasks, which suits the prefetcher, and then helps the others with theirs. */
void thread_pool_run(thread_pool *pool, int64_t count, thread_task *task, void *context);
