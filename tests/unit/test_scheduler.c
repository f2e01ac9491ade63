/* The bookkeeping alone, over a pretend cache in which each position holds a hash of its prefix. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/scheduler.h"
#include "engine_rig.h"

enum { LONGEST = 2048, MAX_BLOCKS = 256, CLIENTS = 12 };

typedef struct client {
    sequence sequence;
    sequence_group group;
    lathe_token tokens[LONGEST];
    int32_t blocks[LONGEST / KV_BLOCK_TOKENS];
    int32_t final_count;
    int32_t next_output;
} client;

static struct {
    scheduler scheduler;
    uint64_t cache[MAX_BLOCKS][KV_BLOCK_TOKENS];
    client clients[CLIENTS];
    uint64_t seed;
} world;

static const scheduler_limits ROOMY = {8, 512, 72, 64, {.counts = {MAX_BLOCKS}}};

static void begin(scheduler_limits limits, uint64_t seed) {
    scheduler_free(&world.scheduler);
    memset(&world, 0, sizeof world);
    world.seed = seed;
    assert_true(scheduler_init(&world.scheduler, &limits));
}

static uint32_t below(uint32_t limit) { return random_below(&world.seed, limit); }

/* With whatever tokens the client already has. */
static void submit(client *c, int32_t count, int32_t reply, int32_t outputs_from) {
    c->group = (sequence_group){.publish = true};
    c->sequence = (sequence){.group = &c->group,
                             .tokens = c->tokens,
                             .token_count = count,
                             .outputs_from = outputs_from,
                             .blocks = c->blocks};
    c->final_count = count + reply;
    c->next_output = outputs_from;
    scheduler_add(&world.scheduler, &c->sequence);
}

static client *submit_text(int index, uint64_t text, int32_t count, int32_t reply) {
    client *c = &world.clients[index];
    rig_fill(c->tokens, (size_t)count, text);
    submit(c, count, reply, count - 1);
    return c;
}

/* Returns how many outputs it gave. */
static int32_t run_turn(const turn *t) {
    client *c = (client *)t->sequence;
    int32_t start = c->sequence.computed;
    assert_false(c->group.paused);
    assert_in_range(t->count, 1, sequence_pending(&c->sequence));
    uint64_t hash = 1;
    for (int32_t p = 0; p < start + t->count; p++) {
        hash = hash * 1000003 + (uint64_t)c->tokens[p];
        uint64_t *slot = &world.cache[c->blocks[p / KV_BLOCK_TOKENS]][p % KV_BLOCK_TOKENS];
        if (p >= start) *slot = hash;
        if (*slot != hash) fail_msg("position %d holds another prefix", p);
    }
    assert_int_equal(c->sequence.outputs_from, c->next_output);
    int32_t outputs = max64(start + t->count - c->next_output, 0);
    c->next_output += outputs;
    return outputs;
}

/* Returns how many tokens it ran. */
static int32_t run_step(void) {
    scheduler *s = &world.scheduler;
    scheduler_choose(s);
    for (const block_copy *copy = s->cache.copies.items;
         copy < s->cache.copies.items + s->cache.copies.count; copy++)
        memcpy(world.cache[copy->to], world.cache[copy->from], sizeof *world.cache);
    int32_t tokens = 0;
    int32_t outputs = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        outputs += run_turn(t);
        tokens += t->count;
    }
    assert_true(tokens <= s->limits.max_tokens && outputs <= s->limits.max_outputs);
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        client *c = (client *)t->sequence;
        scheduler_advance(s, t, t->count);
        if (sequence_pending(&c->sequence) > 0) continue;
        c->tokens[c->sequence.token_count++] = (lathe_token)below(2);
        if (c->sequence.token_count >= c->final_count) scheduler_remove(s, &c->sequence, true);
    }
    const char *fault = scheduler_check(s);
    if (fault) fail_msg("%s", fault);
    return tokens;
}

static int32_t run_all(void) {
    int32_t total = 0;
    for (int32_t tokens; (tokens = run_step()) > 0;) total += tokens;
    assert_int_equal(world.scheduler.waiting.count + world.scheduler.running.count, 0);
    assert_int_equal(world.scheduler.cache.full.pool.held, 0);
    return total;
}

/* Prompts are mostly cut from other clients' tokens, so every kind of overlap comes up. */
static void submit_at_random(client *c, int32_t context) {
    int32_t count = 1 + (int32_t)below((uint32_t)context - 1);
    memmove(c->tokens, world.clients[below(CLIENTS)].tokens, (size_t)count * sizeof *c->tokens);
    if (below(2)) c->tokens[below((uint32_t)count)] = (lathe_token)below(3);
    submit(c, count, 1 + (int32_t)below((uint32_t)(context - count)),
           below(5) ? count - 1 : (int32_t)below((uint32_t)count));
    if (below(8)) return;
    c->group.root = prefix_cache_new_root(&world.scheduler.cache.full.prefixes);
    c->group.publish = below(2);
}

static bool someone_can_run(void) {
    for (const client *c = world.clients; c < world.clients + CLIENTS; c++)
        if (c->sequence.state != SEQUENCE_IDLE && !c->group.paused) return true;
    return false;
}

static void any_traffic_keeps_the_invariants(void **state) {
    (void)state;
    int64_t preemptions = 0;
    int64_t copies = 0;
    for (uint64_t seed = 0; seed < (getenv("LATHE_TEST_FULL") ? 5000 : 200); seed++) {
        int32_t slots = 1 + (int32_t)(seed % 7);
        int32_t blocks = 1 + (int32_t)(seed % 23);
        int32_t context = min64(blocks, 6) * KV_BLOCK_TOKENS;
        begin(
            (scheduler_limits){
                slots, slots + 1 + (int32_t)(seed % 97), slots + 5, 24, {.counts = {blocks}}},
            seed);
        for (int round = 0; round < 400; round++) {
            client *c = &world.clients[below(CLIENTS)];
            if (c->sequence.state == SEQUENCE_IDLE)
                submit_at_random(c, context);
            else if (below(20) == 0)
                scheduler_remove(&world.scheduler, &c->sequence, below(2));
            else
                c->group.paused = below(5) == 0;
            bool expected = someone_can_run();
            assert_int_equal(run_step() > 0, expected);
            copies += world.scheduler.cache.copies.count;
        }
        for (int i = 0; i < CLIENTS; i++) world.clients[i].group.paused = false;
        run_all();
        preemptions += world.scheduler.preemptions;
    }
    assert_true(preemptions > 100 && copies > 100);
}

static void a_long_prompt_holds_nobody_up(void **state) {
    (void)state;
    begin(ROOMY, 0);
    client *streaming = submit_text(0, 1, 10, 500);
    run_step();
    client *long_prompt = submit_text(1, 2, 2000, 1);
    assert_int_equal(run_step(), 1 + ROOMY.shared_chunk);
    client *newcomer = submit_text(2, 3, 20, 5);
    assert_int_equal(run_step(), 1 + ROOMY.shared_chunk);
    assert_int_equal(streaming->sequence.token_count, 13);
    assert_int_equal(newcomer->sequence.token_count, 21);
    assert_int_equal(long_prompt->sequence.computed, 2 * ROOMY.shared_chunk - 20);
}

static void short_prompts_do_not_starve_a_long_one(void **state) {
    (void)state;
    begin((scheduler_limits){8, 64, 72, 64, {.counts = {MAX_BLOCKS}}}, 0);
    client *long_prompt = submit_text(0, 0, 640, 1);
    for (uint64_t round = 0; round < 40; round++) {
        for (int i = 1; i < 8; i++)
            if (world.clients[i].sequence.state == SEQUENCE_IDLE)
                submit_text(i, 8 * round + (uint64_t)i, 30, 1);
        run_step();
    }
    assert_int_equal(long_prompt->sequence.token_count, 641);
}

static void prompts_that_come_together_end_together(void **state) {
    (void)state;
    begin(ROOMY, 0);
    for (int i = 0; i < 8; i++) submit_text(i, (uint64_t)i, 256, 10);
    for (int i = 0; i < 4; i++) assert_int_equal(run_step(), ROOMY.max_tokens);
    assert_int_equal(run_step(), 8);
}

static void a_common_prefix_is_computed_once(void **state) {
    (void)state;
    begin(ROOMY, 0);
    for (int i = 0; i < 6; i++) submit_text(i, 7, 1000, 1)->tokens[990] = 300 + i;
    assert_int_equal(run_all(), 990 + 6 * 10);
}

static void the_least_recently_used_prefix_goes_first(void **state) {
    (void)state;
    begin((scheduler_limits){8, 512, 72, 64, {.counts = {6}}}, 0);
    const struct {
        uint64_t text;
        int32_t computed;
    } requests[] = {{1, 64}, {2, 64}, {1, 1}, {3, 64}, {4, 64}, {1, 1}, {2, 64}};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        submit_text(0, requests[i].text, 64, 1);
        assert_int_equal(run_all(), requests[i].computed);
    }
}

static void memory_is_touched_only_for_something_new(void **state) {
    (void)state;
    begin(ROOMY, 0);
    for (uint64_t i = 0; i < 50; i++) {
        submit_text(0, 0, 100, 1);
        run_all();
        submit_text(0, i + 1, 100, 1)->group.publish = false;
        run_all();
    }
    assert_int_equal(world.scheduler.cache.full.pool.touched, 8);
}

static void the_checker_notices_damage(void **state) {
    (void)state;
    begin(ROOMY, 0);
    client *c = submit_text(0, 0, 100, 5);
    run_step();
    block_pool_share(&world.scheduler.cache.full.pool, c->blocks[0]);
    assert_string_equal(scheduler_check(&world.scheduler), "a block's count is wrong");
    block_pool_release(&world.scheduler.cache.full.pool, c->blocks[1], false);
    assert_string_equal(scheduler_check(&world.scheduler), "an empty block is listed");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_traffic_keeps_the_invariants),
        cmocka_unit_test(a_long_prompt_holds_nobody_up),
        cmocka_unit_test(short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(prompts_that_come_together_end_together),
        cmocka_unit_test(a_common_prefix_is_computed_once),
        cmocka_unit_test(the_least_recently_used_prefix_goes_first),
        cmocka_unit_test(memory_is_touched_only_for_something_new),
        cmocka_unit_test(the_checker_notices_damage),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    scheduler_free(&world.scheduler);
    return failures;
}
