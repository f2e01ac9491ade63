/* The bookkeeping alone, over a pretend cache in which each position holds a hash of its prefix. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/schedule/scheduler.h"
#include "engine_rig.h"

enum { LONGEST = 2048, MAX_BLOCKS = 256, CLIENTS = 12, MOST_DRAFT_TOKENS = 15 };

typedef struct client {
    sequence sequence;
    sequence_group group;
    lathe_token tokens[LONGEST];
    int32_t blocks[LONGEST / KV_BLOCK_TOKENS], window_blocks[LONGEST / KV_BLOCK_TOKENS];
    int32_t final_count;
    int32_t next_output;
} client;

static struct {
    scheduler scheduler;
    uint64_t caches[CACHE_KIND_COUNT][MAX_BLOCKS][KV_BLOCK_TOKENS]; /* a state uses one entry */
    client clients[CLIENTS];
    uint64_t seed;
    bool drafts;
    int64_t accepted_drafts, rejected_drafts;
} world;

static const scheduler_limits ROOMY = {8, 512, 72, 64, .cache.counts = {MAX_BLOCKS}};

static void begin(scheduler_limits limits, uint64_t seed) {
    scheduler_free(&world.scheduler);
    memset(&world, 0, sizeof world);
    world.seed = seed;
    assert_true(scheduler_init(&world.scheduler, &limits));
}

static uint32_t below(uint32_t limit) { return random_below(&world.seed, limit); }

/* With whatever tokens the client already has. */
static void submit_in(sequence_group *group, client *c, int32_t count, int32_t reply,
                      int32_t outputs_from) {
    c->sequence = (sequence){.group = group,
                             .tokens = c->tokens,
                             .token_count = count,
                             .outputs_from = outputs_from,
                             .blocks = c->blocks,
                             .window_blocks = c->window_blocks};
    c->final_count = count + reply;
    c->next_output = outputs_from;
    scheduler_add(&world.scheduler, &c->sequence);
}

static void submit(client *c, int32_t count, int32_t reply, int32_t outputs_from) {
    c->group = (sequence_group){.publish = true};
    submit_in(&c->group, c, count, reply, outputs_from);
}

/* One request, whose choices are the clients from `first` on. */
static void submit_choices(sequence_group *group, int first, int choices, int32_t count,
                           int32_t reply) {
    *group = (sequence_group){.publish = true};
    for (client *c = world.clients + first; c < world.clients + first + choices; c++) {
        rig_fill(c->tokens, (size_t)count, (uint64_t)first);
        submit_in(group, c, count, reply, count - 1);
    }
}

static client *submit_text(int index, uint64_t text, int32_t count, int32_t reply) {
    client *c = &world.clients[index];
    rig_fill(c->tokens, (size_t)count, text);
    submit(c, count, reply, count - 1);
    return c;
}

/* Writes a new position, or checks an old one. */
static void visit(cache_kind kind, const int32_t *table, int32_t p, bool is_new, uint64_t hash) {
    int32_t block = table[p / KV_BLOCK_TOKENS];
    if (block < 0 || block >= world.scheduler.limits.cache.counts[kind])
        fail_msg("position %d has no block of kind %d", p, kind);
    uint64_t *slot = &world.caches[kind][block][p % KV_BLOCK_TOKENS];
    if (is_new) *slot = hash;
    if (*slot != hash) fail_msg("position %d holds another prefix in a block of kind %d", p, kind);
}

/* Returns how many outputs it gave. */
static int32_t run_turn(const turn *t) {
    const client *c = (client *)t->sequence;
    const paged_cache *cache = &world.scheduler.cache;
    step_sequence rows = turn_as_step(&world.scheduler, t);
    int32_t end = rows.position + rows.token_count;
    assert_false(c->sequence.group->paused);
    assert_in_range(t->count, 1, sequence_pending(&c->sequence));
    int32_t original = cache->original_context;
    assert_int_equal(rows.is_long, original && c->sequence.token_count + t->drafts > original);
    uint64_t hash = 1 + rows.is_long;
    for (int32_t p = 0; p < end; p++) {
        if (paged_cache_is_recurrent(cache) && p > 0 && p == rows.position)
            visit(CACHE_STATE, &rows.state_from, 0, false, hash);
        hash = hash * 1000003 + (uint64_t)c->tokens[p];
        visit(CACHE_FULL, rows.blocks, p, p >= rows.position, hash);
        if (cache->window && p > rows.position - cache->window)
            visit(CACHE_WINDOW, rows.window_blocks, p, p >= rows.position, hash);
    }
    if (paged_cache_is_recurrent(cache)) visit(CACHE_STATE, &rows.state_to, 0, true, hash);
    assert_int_equal(c->sequence.outputs_from, c->next_output);
    return max64(end - c->next_output, 0);
}

static void draft_at_random(turn *t) {
    client *c = (client *)t->sequence;
    int32_t count =
        min64(below(MOST_DRAFT_TOKENS + 1), c->final_count - c->sequence.token_count - 1);
    if (sequence_pending(&c->sequence) > 1 || count < 1) return;
    for (int32_t i = 0; i < count; i++)
        c->tokens[c->sequence.token_count + i] = (lathe_token)below(2);
    scheduler_add_drafts(&world.scheduler, t, count);
}

static void record_turn(const turn *t) {
    client *c = (client *)t->sequence;
    sequence *s = &c->sequence;
    int32_t right = below(2) ? t->drafts : (int32_t)below((uint32_t)t->drafts + 1);
    int32_t end = s->computed + t->count + right;
    world.accepted_drafts += right;
    world.rejected_drafts += t->drafts - right;
    s->token_count += right;
    c->next_output = max64(c->next_output, end);
    if (end == s->token_count) {
        c->tokens[end] = right < t->drafts ? !c->tokens[end] : (lathe_token)below(2);
        s->token_count++;
    }
    scheduler_advance(&world.scheduler, t, t->count + right);
    if (s->token_count >= c->final_count) scheduler_remove(&world.scheduler, s, true);
}

/* Returns how many tokens it ran. */
static int32_t run_step(void) {
    scheduler *s = &world.scheduler;
    scheduler_choose(s);
    for (const block_copy *copy = s->cache.copies.items;
         copy < s->cache.copies.items + s->cache.copies.count; copy++)
        memmove(world.caches[copy->kind][copy->to], world.caches[copy->kind][copy->from],
                sizeof **world.caches);
    for (turn *t = s->turns; world.drafts && t < s->turns + s->turn_count; t++) draft_at_random(t);
    int32_t tokens = 0;
    int32_t outputs = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        outputs += run_turn(t);
        tokens += t->count + t->drafts;
    }
    assert_true(tokens <= s->limits.max_tokens && outputs <= s->limits.max_outputs);
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) record_turn(t);
    const char *fault = scheduler_check(s);
    if (fault) fail_msg("%s", fault);
    return tokens;
}

static int32_t run_all(void) {
    int32_t total = 0;
    for (int32_t tokens; (tokens = run_step()) > 0;) total += tokens;
    assert_int_equal(world.scheduler.waiting.count + world.scheduler.running.count, 0);
    const paged_cache *cache = &world.scheduler.cache;
    assert_int_equal(cache->full.pool.held + cache->windows.pool.held + cache->states.pool.held, 0);
    return total;
}

/* Prompts are mostly cut from other clients' tokens, so every kind of overlap comes up. */
static void submit_at_random(client *c, int32_t context) {
    int32_t count = 1 + (int32_t)below((uint32_t)context - 1);
    memmove(c->tokens, world.clients[below(CLIENTS)].tokens, (size_t)count * sizeof *c->tokens);
    if (below(2)) c->tokens[below((uint32_t)count)] = (lathe_token)below(3);
    submit(c, count, 1 + (int32_t)below((uint32_t)(context - count)),
           below(5) ? count - 1 : (int32_t)below((uint32_t)count));
    for (uint32_t branch_points = below(4); branch_points > 0; branch_points--)
        sequence_add_branch_point(&c->sequence, (int32_t)below((uint32_t)count));
    if (below(8)) return;
    c->group.root = prefix_cache_new_root(&world.scheduler.cache.full.prefixes);
    c->group.publish = below(2);
}

static bool someone_can_run(void) {
    for (const client *c = world.clients; c < world.clients + CLIENTS; c++)
        if (c->sequence.state != SEQUENCE_IDLE && !c->sequence.group->paused) return true;
    return false;
}

/* As tight as scheduler.h allows, or a little more. Returns the context. */
static int32_t begin_at_random(uint64_t seed, bool slides, bool is_recurrent) {
    int32_t slots = 1 + (int32_t)(seed % 7);
    int32_t blocks = 1 + (int32_t)(seed % 23);
    int32_t context = min64(blocks, 6) * KV_BLOCK_TOKENS;
    scheduler_limits limits = {slots, slots + 1 + (int32_t)(seed % 97),
                               slots + 5 + (int32_t)(seed % 3) * 20, 24, .cache.counts = {blocks}};
    cache_sizes *cache = &limits.cache;
    if (slides) {
        cache->window = 1 + (int32_t)(seed * 31 % 101);
        cache->kept_window_blocks = (int32_t)(seed % 13);
        cache->counts[CACHE_WINDOW] = paged_cache_window_claim(cache->window, context) +
                                      limits.max_tokens / KV_BLOCK_TOKENS + (int32_t)(seed % 19);
    }
    if (is_recurrent) {
        cache->kept_states = (int32_t)(seed % 11);
        cache->counts[CACHE_STATE] = slots + 1 + (int32_t)(seed % 5) * 2;
    }
    if (seed % 3 == 0) cache->original_context = 1 + (int32_t)(seed * 17 % (uint64_t)context);
    begin(limits, seed);
    world.drafts = seed % 2;
    return context;
}

static void move_block(void *moves, int32_t from, int32_t to) {
    memcpy(world.caches[CACHE_FULL][to], world.caches[CACHE_FULL][from], sizeof **world.caches);
    ++*(int64_t *)moves;
}

/* Down to anything and up to at least a context, losing all that lay past the smaller size. */
static void resize_at_random(int32_t context, int64_t *moves) {
    scheduler *s = &world.scheduler;
    int32_t most = s->cache.full.pool.count, least = (int32_t)below((uint32_t)most + 1);
    scheduler_resize(s, least, move_block, moves);
    memset(world.caches[CACHE_FULL][least], 0, (size_t)(most - least) * sizeof **world.caches);
    const char *fault = scheduler_check(s);
    if (fault) fail_msg("%s", fault);
    scheduler_resize(s, max64(1 + below((uint32_t)most), context / KV_BLOCK_TOKENS), move_block,
                     moves);
}

static void any_traffic_keeps_the_invariants(bool slides, bool is_recurrent) {
    int64_t preemptions = 0;
    int64_t copies = 0;
    int64_t drafts = 0;
    int64_t moves = 0;
    for (uint64_t seed = 0; seed < (getenv("LATHE_TEST_FULL") ? 2500 : 150); seed++) {
        int32_t context = begin_at_random(seed, slides, is_recurrent);
        sequence_group several[2] = {0};
        for (int i = 0; seed % 4 < 2 && i < 2; i++)
            submit_choices(&several[i], 5 * i, 5, context / 3, context / 2);
        for (int round = 0; round < 400; round++) {
            client *c = &world.clients[below(CLIENTS)];
            if (c->sequence.state == SEQUENCE_IDLE)
                submit_at_random(c, context);
            else if (below(20) == 0)
                scheduler_remove(&world.scheduler, &c->sequence, below(2));
            else
                c->group.paused = below(5) == 0;
            if (seed % 4 == 1 && below(10) == 0) resize_at_random(context, &moves);
            bool expected = someone_can_run();
            assert_int_equal(run_step() > 0, expected);
            copies += world.scheduler.cache.copies.count;
        }
        for (int i = 0; i < CLIENTS; i++) world.clients[i].group.paused = false;
        run_all();
        preemptions += world.scheduler.preemptions;
        drafts += min64(world.accepted_drafts, world.rejected_drafts);
    }
    assert_true(preemptions > 100 && copies > 100 && drafts > 100 && moves > 100);
}

static void any_traffic_with_full_attention(void **state) {
    (void)state;
    any_traffic_keeps_the_invariants(false, false);
}

static void any_traffic_with_a_window(void **state) {
    (void)state;
    any_traffic_keeps_the_invariants(true, false);
}

static void any_traffic_with_a_state(void **state) {
    (void)state;
    any_traffic_keeps_the_invariants(false, true);
}

static void any_traffic_with_a_window_and_a_state(void **state) {
    (void)state;
    any_traffic_keeps_the_invariants(true, true);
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
    begin((scheduler_limits){8, 64, 72, 64, .cache.counts = {MAX_BLOCKS}}, 0);
    client *long_prompt = submit_text(0, 0, 640, 1);
    for (uint64_t round = 0; round < 40; round++) {
        for (int i = 1; i < 8; i++)
            if (world.clients[i].sequence.state == SEQUENCE_IDLE)
                submit_text(i, 8 * round + (uint64_t)i, 30, 1);
        run_step();
    }
    assert_int_equal(long_prompt->sequence.token_count, 641);
}

static void equal_prompts_end_in_order_of_arrival(void **state) {
    (void)state;
    begin(ROOMY, 0);
    for (int i = 0; i < 8; i++) submit_text(i, (uint64_t)i, ROOMY.max_tokens, 1);
    for (int round = 0; round < 8; round++) {
        assert_int_equal(run_step(), ROOMY.max_tokens);
        for (int i = 0; i < 8; i++)
            assert_int_equal(world.clients[i].sequence.token_count,
                             ROOMY.max_tokens + (i <= round));
    }
}

static void the_shortest_prompt_goes_first_after_a_quarter_for_the_oldest(void **state) {
    (void)state;
    begin(ROOMY, 0);
    client *oldest = submit_text(0, 0, 2000, 1);
    client *longer = submit_text(1, 1, 900, 1);
    client *middling = submit_text(2, 2, 600, 1);
    client *shortest = submit_text(3, 3, 300, 1);
    assert_int_equal(run_step(), ROOMY.max_tokens);
    assert_int_equal(oldest->sequence.computed, ROOMY.max_tokens / 4);
    assert_int_equal(shortest->sequence.token_count, 301);
    assert_int_equal(middling->sequence.computed, ROOMY.max_tokens * 3 / 4 - 300);
    assert_int_equal(longer->sequence.computed, 0);
}

static void a_burst_of_prompts_keeps_its_large_steps(void **state) {
    (void)state;
    begin((scheduler_limits){CLIENTS, 512, 72, 64, .cache.counts = {MAX_BLOCKS}}, 0);
    for (int i = 0; i < 10; i++) submit_text(i, (uint64_t)i, 512, 50);
    assert_int_equal(run_step(), 512);
    assert_int_equal(run_step(), 512);
    int steps = 2;
    for (; world.clients[9].sequence.token_count == 512; steps++) run_step();
    assert_in_range(steps, 10, 25); /* in chunks of 64, it would be 73 */
}

static void a_burst_does_not_slow_a_reply_that_is_flowing(void **state) {
    (void)state;
    begin(ROOMY, 0);
    submit_text(0, 0, 10, 500);
    run_step();
    for (int i = 1; i < 8; i++) submit_text(i, (uint64_t)i, 200, 1);
    for (int i = 0; i < 20; i++) assert_int_equal(run_step(), 1 + ROOMY.shared_chunk);
}

/* Whether it is slots or blocks that they have taken. */
static void a_newcomer_does_not_wait_for_many_choices(void **state) {
    (void)state;
    const scheduler_limits tight[] = {{4, 512, 72, 64, .cache.counts = {MAX_BLOCKS}},
                                      {CLIENTS, 512, 72, 64, .cache.counts = {8}}};
    for (size_t i = 0; i < COUNT_OF(tight); i++) {
        begin(tight[i], 0);
        sequence_group many;
        submit_choices(&many, 0, 10, 10, 100);
        for (int round = 0; round < 5; round++) run_step();
        assert_int_equal(many.running, 4);
        const client *newcomer = submit_text(10, 99, 40, 50);
        for (int round = 1; round <= 50; round++) {
            run_step();
            assert_int_equal(newcomer->sequence.token_count, 40 + round);
        }
        run_all();
    }
}

static void a_newcomer_does_not_wait_for_a_batch(void **state) {
    (void)state;
    begin((scheduler_limits){4, 512, 72, 64, .cache.counts = {MAX_BLOCKS}}, 0);
    for (client *c = world.clients; c < world.clients + 10; c++) {
        rig_fill(c->tokens, 10, (uint64_t)(c - world.clients));
        c->group = (sequence_group){.publish = true, .batch = 7};
        submit_in(&c->group, c, 10, 100, 9);
    }
    for (int round = 0; round < 5; round++) run_step();
    assert_int_equal(world.scheduler.running.count, 4);
    const client *newcomer = submit_text(10, 99, 40, 50);
    for (int round = 1; round <= 50; round++) {
        run_step();
        assert_int_equal(newcomer->sequence.token_count, 40 + round);
    }
    run_all();
    assert_int_equal(world.scheduler.preemptions, 1);
}

static void requests_with_many_choices_share_the_slots_equally(void **state) {
    (void)state;
    begin((scheduler_limits){5, 512, 72, 64, .cache.counts = {MAX_BLOCKS}}, 0);
    sequence_group first, second;
    submit_choices(&first, 0, 6, 10, 100);
    for (int round = 0; round < 5; round++) run_step();
    submit_choices(&second, 6, 6, 10, 100);
    for (int round = 0; round < 50; round++) run_step();
    assert_int_equal(first.running, 3);
    assert_int_equal(second.running, 2);
    assert_int_equal(world.scheduler.preemptions, 2);
    run_all();
}

static void a_common_prefix_is_computed_once(void **state) {
    (void)state;
    begin(ROOMY, 0);
    for (int i = 0; i < 6; i++) submit_text(i, 7, 1000, 1)->tokens[990] = 300 + i;
    assert_int_equal(run_all(), 990 + 6 * 10);
}

static void a_sequence_that_outgrows_the_original_context_is_computed_again(void **state) {
    (void)state;
    scheduler_limits limits = ROOMY;
    limits.cache.original_context = 100;
    begin(limits, 0);
    submit_text(0, 7, 90, 20);
    assert_int_equal(run_all(), 100 + 109);
    assert_int_equal(world.scheduler.preemptions, 0);
    /* Both forms of the prefix are now cached. */
    for (int32_t count = 100; count <= 101; count++) {
        submit(&world.clients[0], count, 1, count - 1);
        lathe_token next = world.clients[0].tokens[count];
        assert_int_equal(run_all(), 1);
        world.clients[0].tokens[count] = next;
    }
}

static void no_step_is_foreseen_across_the_original_context(void **state) {
    (void)state;
    scheduler_limits limits = ROOMY;
    limits.cache.original_context = 100;
    begin(limits, 0);
    const client *c = submit_text(0, 7, 97, 20);
    for (run_step(); c->sequence.token_count < 104; run_step()) {
        scheduler_choose(&world.scheduler);
        if (sequence_pending(&c->sequence) > 1) continue;
        assert_int_equal(scheduler_look_ahead(&world.scheduler), c->sequence.token_count != 100);
    }
}

static void the_least_recently_used_prefix_goes_first(void **state) {
    (void)state;
    begin((scheduler_limits){8, 512, 72, 64, .cache.counts = {6}}, 0);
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
        cmocka_unit_test(any_traffic_with_full_attention),
        cmocka_unit_test(any_traffic_with_a_window),
        cmocka_unit_test(any_traffic_with_a_state),
        cmocka_unit_test(any_traffic_with_a_window_and_a_state),
        cmocka_unit_test(a_long_prompt_holds_nobody_up),
        cmocka_unit_test(short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(equal_prompts_end_in_order_of_arrival),
        cmocka_unit_test(the_shortest_prompt_goes_first_after_a_quarter_for_the_oldest),
        cmocka_unit_test(a_burst_of_prompts_keeps_its_large_steps),
        cmocka_unit_test(a_burst_does_not_slow_a_reply_that_is_flowing),
        cmocka_unit_test(a_newcomer_does_not_wait_for_many_choices),
        cmocka_unit_test(a_newcomer_does_not_wait_for_a_batch),
        cmocka_unit_test(requests_with_many_choices_share_the_slots_equally),
        cmocka_unit_test(a_common_prefix_is_computed_once),
        cmocka_unit_test(a_sequence_that_outgrows_the_original_context_is_computed_again),
        cmocka_unit_test(no_step_is_foreseen_across_the_original_context),
        cmocka_unit_test(the_least_recently_used_prefix_goes_first),
        cmocka_unit_test(memory_is_touched_only_for_something_new),
        cmocka_unit_test(the_checker_notices_damage),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    scheduler_free(&world.scheduler);
    return failures;
}
