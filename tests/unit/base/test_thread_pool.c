/* Every task runs once, and threads neither stall a job nor spin without one. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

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
        alarm(60);
        thread_pool_run(pool, 3, meet, &arrived);
        alarm(0);
        assert_int_equal(arrived, 7);
    }
    thread_pool_free(pool);
}

/* Threads that only spun would use the whole of every pause. */
static void an_idle_pool_stops_using_the_processor(void **state) {
    (void)state;
    thread_pool *pool;
    assert_int_equal(thread_pool_create(MOST_THREADS, &pool, NULL), LATHE_OK);
    thread_pool_run(pool, MOST_TASKS, count_task, &(tally){0});
    int quiet_pauses = 0;
    for (int pause = 0; pause < 500 && quiet_pauses < 5; pause++) {
        clock_t before = clock();
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
        quiet_pauses = clock() - before < CLOCKS_PER_SEC / 1000 ? quiet_pauses + 1 : 0;
    }
    thread_pool_free(pool);
    assert_int_equal(quiet_pauses, 5);
}

/* Any thread but the caller stalls in its first task, until all the other tasks have begun. */
static void stall_unless_caller(void *context, int64_t task, int thread) {
    (void)task;
    atomic_int *begun = context;
    ++*begun;
    while (thread != 0 && *begun < MOST_TASKS) sched_yield();
}

/* As when there are more threads than cores. Were its share left to it, the job would never end. */
static void others_take_the_tasks_of_a_stalled_thread(void **state) {
    (void)state;
    thread_pool *pool;
    assert_int_equal(thread_pool_create(MOST_THREADS, &pool, NULL), LATHE_OK);
    alarm(60);
    atomic_int begun = 0;
    thread_pool_run(pool, MOST_TASKS, stall_unless_caller, &begun);
    alarm(0);
    assert_int_equal(begun, MOST_TASKS);
    thread_pool_free(pool);
}

typedef struct masks {
    sigset_t of_thread[2];
    atomic_int arrived;
} masks;

/* Waits for the other task, so that each thread runs one. */
static void note_mask(void *context, int64_t task, int thread) {
    (void)task;
    masks *m = context;
    pthread_sigmask(SIG_BLOCK, NULL, &m->of_thread[thread]);
    for (m->arrived++; m->arrived < 2;) sched_yield();
}

/* Or a program that blocks SIGTERM to wait for it would be killed through a worker. */
static void workers_take_no_signals_but_their_own_faults(void **state) {
    (void)state;
    thread_pool *pool = NULL;
    assert_int_equal(thread_pool_create(2, &pool, NULL), LATHE_OK);
    masks m = {0};
    thread_pool_run(pool, 2, note_mask, &m);
    thread_pool_free(pool);
    assert_false(sigismember(&m.of_thread[0], SIGTERM));
    assert_true(sigismember(&m.of_thread[1], SIGTERM));
    assert_false(sigismember(&m.of_thread[1], SIGBUS));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleeping_threads_wake_for_a_job),
        cmocka_unit_test(an_idle_pool_stops_using_the_processor),
        cmocka_unit_test(others_take_the_tasks_of_a_stalled_thread),
        cmocka_unit_test(workers_take_no_signals_but_their_own_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
