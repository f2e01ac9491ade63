/* The ledger alone, with pretend caches on a pretend GPU. */
#include <pthread.h>
#include <sched.h>

#include "base/common.h"
#include "engine/cache/ledger.h"
#include "engine_rig.h"

enum { MARGIN = 256 << 20, ROOM = 1000, STEP = 10, MODELS = 4 };

static ledger gpu = LEDGER_INITIALIZER(false);
static struct model {
    account account;
    cache_demand demand;
    int64_t size, reach;
} models[MODELS];

static uint64_t plenty(void) { return (uint64_t)1 << 40; }

static int begin(void **state) {
    (void)state;
    gpu.limit = MARGIN + ROOM;
    for (struct model *m = models; m < models + MODELS; m++) {
        *m = (struct model){0};
        account_open(&m->account, &gpu, ACCOUNT_REAL, plenty);
        account_settle(&m->account, (cache_terms){STEP, ROOM, .promised = 100});
    }
    return 0;
}

static int end(void **state) {
    (void)state;
    for (int i = 0; i < MODELS; i++) account_close(&models[i].account);
    return 0;
}

static void ask(struct model *m) {
    cache_grant grant = account_ask(&m->account, m->demand);
    bool shrinks = grant.size < m->size;
    m->size = grant.size;
    m->reach = grant.reach;
    if (shrinks) account_report(&m->account, grant.size, false);
    int64_t total = 0;
    for (int i = 0; i < MODELS; i++) total += models[i].size;
    assert_in_range(total, 0, ROOM);
}

/* As engines do, only those with news ask again. */
static void hear_news(void) {
    for (int i = 0, turns = 0; i < MODELS; i++) {
        if (!models[i].account.has_news) continue;
        ask(&models[i]);
        assert_true(++turns < 100);
        i = -1;
    }
}

static void want(int index, int64_t oldest, double since, int64_t active, int64_t wanted) {
    models[index].demand = (cache_demand){oldest, since, oldest, active, wanted};
    ask(&models[index]);
    hear_news();
}

static void idle_memory_is_lent_and_given_back(void **state) {
    (void)state;
    want(0, 0, 0, 0, ROOM);
    assert_int_equal(models[0].size, ROOM);
    want(1, 0, 0, 0, ROOM); /* prefixes against prefixes */
    assert_true(models[0].size == ROOM / 2 && models[1].size == ROOM / 2);
    want(1, 100, 1, 900, ROOM); /* requests against prefixes */
    assert_true(models[0].size == 100 && models[1].size == 900);
}

static void the_oldest_request_of_all_has_what_it_needs(void **state) {
    (void)state;
    want(0, 800, 2, 800, 800);
    want(1, 700, 1, 700, 700);
    assert_true(models[0].size == 300 && models[1].size == 700);
    want(1, 700, 3, 700, 700);
    assert_true(models[0].size == 800 && models[1].size == 200);
}

static void any_demands_settle_within_the_room(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 1; round < 20000; round++) {
        int64_t sizes[3] = {0};
        for (int i = (int)random_below(&seed, 3); i < 3; i++)
            sizes[i] = min64(sizes[i ? i - 1 : 0] + STEP * (int64_t)random_below(&seed, 70), ROOM);
        double since = random_below(&seed, 1000) + round / 1e6;
        want((int)random_below(&seed, MODELS), sizes[0], since, sizes[1], sizes[2]);
        const struct model *oldest = NULL;
        int64_t total = 0, short_of = 0;
        for (const struct model *m = models; m < models + MODELS; m++) {
            if (m->demand.oldest && (!oldest || m->demand.since < oldest->demand.since)) oldest = m;
            total += m->size;
            short_of += m->size < m->demand.wanted;
        }
        assert_true(!oldest || oldest->size >= oldest->demand.oldest);
        assert_true(short_of == 0 || total > ROOM - MODELS * STEP);
    }
}

static atomic_bool has_taken;

static void *take_600(void *loading) {
    has_taken = memory_take(loading, 600);
    return NULL;
}

static void a_load_waits_for_caches_and_keeps_promises(void **state) {
    (void)state;
    want(0, 0, 0, 0, ROOM);
    account loading, trial;
    account_open(&loading, &gpu, ACCOUNT_REAL, plenty);
    assert_int_equal(memory_room(&loading.source, MEMORY_FIXED), MARGIN + ROOM - 100);
    assert_false(memory_take(&loading.source, MARGIN + ROOM - 99));
    hear_news();
    pthread_t thread;
    pthread_create(&thread, NULL, take_600, &loading.source);
    while (!models[0].account.has_news) sched_yield();
    assert_false(has_taken);
    hear_news();
    pthread_join(thread, NULL);
    assert_true(has_taken && models[0].size == 400 && models[0].reach == 400);

    account_open(&trial, &gpu, ACCOUNT_TRIAL_ALONE, plenty);
    assert_true(memory_take(&trial.source, MARGIN + ROOM));
    hear_news();
    assert_int_equal(models[0].size, 400);
    account_close(&trial);
    account_close(&loading);
    hear_news();
    assert_int_equal(models[0].size, ROOM);
}

static void a_refusal_lowers_the_reach(void **state) {
    (void)state;
    want(0, 500, 1, 500, 500);
    account_report(&models[0].account, models[0].size = 300, true);
    hear_news();
    assert_true(models[0].size == 300 && models[0].reach == 300);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(idle_memory_is_lent_and_given_back, begin, end),
        cmocka_unit_test_setup_teardown(the_oldest_request_of_all_has_what_it_needs, begin, end),
        cmocka_unit_test_setup_teardown(any_demands_settle_within_the_room, begin, end),
        cmocka_unit_test_setup_teardown(a_load_waits_for_caches_and_keeps_promises, begin, end),
        cmocka_unit_test_setup_teardown(a_refusal_lowers_the_reach, begin, end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
