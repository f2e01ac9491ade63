#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "base/thread_pool.h"

enum { MOST_TASKS = 97, MOST_THREADS = 9 };

/* Not atomic, so that ThreadSanitizer sees a task run twice or a thread number shared. */
typedef struct tally {
    int runs[MOST_TASKS];
    int64_t by_thread[MOST_THREADS];
} tally;

static void count_task(void *context, int64_t task, int thread) {
    tally *t = context;
    t->runs[task]++;
    t->by_thread[thread]++;
}

static void every_task_runs_once(void **state) {
    (void)state;
    for (int threads = 1; threads <= MOST_THREADS; threads += 2) {
        thread_pool *pool;
        assert_int_equal(thread_pool_create(threads, &pool, NULL), LATHE_OK);
        for (int job = 0; job < 2000; job++) {
            tally t = {0};
            int count = job % (MOST_TASKS + 1);
            thread_pool_run(pool, count, count_task, &t);
            for (int i = 0; i < MOST_TASKS; i++) assert_int_equal(t.runs[i], i < count);
            for (int i = threads; i < MOST_THREADS; i++) assert_int_equal(t.by_thread[i], 0);
        }
        thread_pool_free(pool);
    }
}

/* Returns only once three threads are inside it together. */
static void meet(void *context, int64_t task, int thread) {
    (void)task;
    atomic_int *arrived = context;
    *arrived |= 1 << thread;
    while (*arrived != 7) sched_yield();
}

static void sleeping_threads_wake_for_a_job(void **state) {
    (void)state;
    thread_pool *pool;
    assert_int_equal(thread_pool_create(3, &pool, NULL), LATHE_OK);
    for (int job = 0; job < 3; job++) {
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
        atomic_int arrived = 0;
        thread_pool_run(pool, 3, meet, &arrived);
        assert_int_equal(arrived, 7);
    }
    thread_pool_free(pool);
}

static void default_count_respects_affinity(void **state) {
    (void)state;
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_in_range(thread_count_default(), 1, CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(thread_count_default(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleeping_threads_wake_for_a_job),
        cmocka_unit_test(default_count_respects_affinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
