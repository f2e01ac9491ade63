#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "engine/speculation/shortlist.h"

enum { VOCABULARY = 15999, PART = 1000, LENGTH = 600 };

static lathe_token text[LENGTH];

static void write_text(int32_t first, int32_t end, int32_t lowest, int32_t span) {
    for (int32_t i = first; i < end; i++) text[i] = lowest + i * 7919 % span;
}

static void it_ends_where_the_text_does_but_for_a_stray_token(void **state) {
    (void)state;
    write_text(0, LENGTH, 0, 3 * PART);
    text[LENGTH - 9] = VOCABULARY - 1;
    assert_int_equal(shortlist_length(text, LENGTH, VOCABULARY, 0.2F), 3 * PART);
}

static void it_follows_a_change_of_language(void **state) {
    (void)state;
    write_text(0, LENGTH / 2, 9 * PART, 2 * PART);
    write_text(LENGTH / 2, LENGTH, 0, 2 * PART);
    assert_int_equal(shortlist_length(text, LENGTH / 2, VOCABULARY, 0.2F), 11 * PART);
    assert_int_equal(shortlist_length(text, LENGTH, VOCABULARY, 0.2F), 2 * PART);
}

static void it_is_whole_where_nothing_would_be_gained(void **state) {
    (void)state;
    write_text(0, LENGTH, 0, PART);
    assert_int_equal(shortlist_length(text, LENGTH, VOCABULARY, 0), VOCABULARY);
    assert_int_equal(shortlist_length(text, 1, VOCABULARY, 0.2F), VOCABULARY);
    write_text(0, LENGTH, 0, VOCABULARY);
    assert_int_equal(shortlist_length(text, LENGTH, VOCABULARY, 0.2F), VOCABULARY);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_ends_where_the_text_does_but_for_a_stray_token),
        cmocka_unit_test(it_follows_a_change_of_language),
        cmocka_unit_test(it_is_whole_where_nothing_would_be_gained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
