/* The search for stop strings, against one that reads all the unsent text again each time. */
#include <string.h>

#include "engine/stop_strings.h"
#include "engine_rig.h"

enum { STOPS = 4, LONGEST_STOP = 9, LONGEST_PIECE = 5 };

/* One place in three is no place to stop. `context` is how many bytes have been sent. */
static bool allows(void *context, stop_scan match) {
    return (*(size_t *)context + match.safe) % 3 != 0;
}

static stop_scan scan_plainly(const stop_set *set, const char *text, size_t length, size_t *sent) {
    size_t safe = length;
    for (size_t start = 0; start < length; start++) {
        for (const stop_pattern *s = set->strings; s < set->strings + set->count; s++) {
            size_t rest = length - start, whole = strlen(s->text);
            if (memcmp(text + start, s->text, rest < whole ? rest : whole) != 0) continue;
            stop_scan match = {start, s->text};
            if (whole <= rest && allows(sent, match)) return match;
            if (whole > rest && start < safe) safe = start;
        }
    }
    return (stop_scan){safe, NULL};
}

/* Mostly one letter, so that strings overlap themselves and each other. */
static void fill(char *text, size_t length, uint64_t *seed) {
    for (size_t i = 0; i < length; i++) text[i] = "aaabbc"[random_below(seed, 6)];
}

static void any_pieces_give_the_leftmost_stop(void **state) {
    (void)state;
    int found = 0, held = 0;
    for (uint64_t trial = 0; trial < 2000; trial++) {
        uint64_t seed = trial;
        char stops[STOPS][LONGEST_STOP + 1] = {0}, text[LONGEST_STOP + LONGEST_PIECE];
        stop_set set = {0};
        for (uint64_t i = 0; i < trial % (STOPS + 1); i++) {
            fill(stops[i], random_below(&seed, LONGEST_STOP + 1), &seed);
            assert_true(stop_set_add(&set, stops[i]));
        }
        stop_search search;
        assert_true(stop_search_init(&search, &set));
        for (size_t length = 0, sent = 0, round = 0; round < 100; round++) {
            size_t piece = random_below(&seed, LONGEST_PIECE + 1);
            fill(text + length, piece, &seed);
            length += piece;
            stop_scan scan = stop_search_scan(&search, text, length, (stop_judge){allows, &sent});
            stop_scan expected = scan_plainly(&set, text, length, &sent);
            assert_int_equal(scan.safe, expected.safe);
            assert_ptr_equal(scan.stop, expected.stop);
            if (scan.stop || random_below(&seed, 20) == 0) {
                stop_search_restart(&search);
                scan.safe = length;
            }
            sent += scan.safe;
            length -= scan.safe;
            memmove(text, text + scan.safe, length);
            found += scan.stop != NULL;
            held += length > 3;
        }
        stop_search_free(&search);
        stop_set_free(&set);
    }
    assert_true(found > 1000 && held > 1000);
}

/* That is what keeps long stop strings from slowing a step. */
static void held_text_is_not_read_again(void **state) {
    (void)state;
    stop_set set = {0};
    stop_search search;
    stop_judge judge = {allows, &(size_t){0}};
    assert_true(stop_set_add(&set, "aaaaz") && stop_search_init(&search, &set));
    assert_int_equal(stop_search_scan(&search, "aaaa", 4, judge).safe, 0);
    stop_scan scan = stop_search_scan(&search, "????az", 6, judge);
    assert_int_equal(scan.safe, 1);
    assert_string_equal(scan.stop, "aaaaz");
    stop_search_free(&search);
    stop_set_free(&set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_pieces_give_the_leftmost_stop),
        cmocka_unit_test(held_text_is_not_read_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
