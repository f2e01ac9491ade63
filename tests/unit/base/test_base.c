/* Memory regions, mapped files, JSON parsing and messages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#include <cmocka.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "base/memory.h"
#include "base/message.h"

static void test_large_regions_are_aligned_and_lazy(void **state) {
    (void)state;
    size_t bytes = ((size_t)64 << 30) + 5;
    uint8_t *region = region_reserve(bytes, true);
    assert_non_null(region);
    assert_int_equal((uintptr_t)region % (2 << 20), 0);
    assert_int_equal(region[0] + region[bytes - 1], 0);
    region_free(region, bytes);
    assert_null(region_reserve(SIZE_MAX - 1, false));
    assert_in_range(memory_available(), 1, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

static void test_releasing_pages_loses_nothing(void **state) {
    (void)state;
    static uint8_t bytes[1 << 16];
    memset(bytes, 7, sizeof bytes);
    char path[] = "/tmp/lathe-mapped-XXXXXX";
    int descriptor = mkstemp(path);
    assert_int_equal(write(descriptor, bytes, sizeof bytes), sizeof bytes);
    close(descriptor);
    mapped_file *file;
    assert_int_equal(mapped_file_open(path, &file, NULL), LATHE_OK);
    unlink(path);
    assert_true(mapped_file_holds(file->data + 1, file->size - 1));
    assert_false(mapped_file_holds(file->data + 1, file->size));
    region_release_file_pages(file->data + 1, file->size - 1);
    region_release_file_pages(bytes, sizeof bytes);
    assert_memory_equal(file->data, bytes, sizeof bytes);
    mapped_file_free(file);
    assert_int_equal(mapped_file_open(path, &file, NULL), LATHE_ERROR_NOT_FOUND);
}

static void test_json_values(void **state) {
    (void)state;
    static const char text[] = "\xef\xbb\xbf{\"n\": 3, \"x\": 0.5, \"s\": \"é\", \"a\": [1]}\r\n";
    json_object *json;
    assert_int_equal(json_parse_text(text, strlen(text), &json, NULL), LATHE_OK);
    assert_int_equal(json_get_integer(json, "n", 0), 3);
    assert_int_equal(json_get_integer(json, "x", -1), -1);
    assert_true(json_get_number(json, "n", 0) + json_get_number(json, "x", 0) == 3.5);
    assert_string_equal(json_get_string(json, "s", ""), "é");
    assert_int_equal(json_length(json_get_array(json, "a")), 1);
    assert_null(json_get(json_get(json, "a"), "n"));
    assert_null(json_get(NULL, "n"));
    json_object_put(json);
    assert_int_equal(json_parse_text("123", 2, &json, NULL), LATHE_OK);
    assert_int_equal(json_object_get_int(json), 12);
    json_object_put(json);
}

static void test_every_escaped_pair_is_its_character(void **state) {
    (void)state;
    for (int32_t offset = 0; offset < 0x100000; offset += 0x3ff) {
        int high = 0xd800 + (offset >> 10), low = 0xdc00 + (offset & 0x3ff);
        char character[5] = "", text[64], expected[64];
        utf8proc_encode_char(0x10000 + offset, (uint8_t *)character);
        snprintf(text, sizeof text, "\"\\u%x\\u%x \\\\u%x\\n\\u%X\\u%X\"", high, low, high, high,
                 low);
        snprintf(expected, sizeof expected, "%s \\u%x\n%s", character, high, character);
        json_object *json;
        assert_int_equal(json_parse_text(text, strlen(text), &json, NULL), LATHE_OK);
        assert_string_equal(json_object_get_string(json), expected);
        json_object_put(json);
    }
}

static void test_bad_json(void **state) {
    (void)state;
    static const char *const texts[] = {"", " ", "{", "[1,]", "{} x", "\"\xff\"", "\"open"};
    json_object *json;
    lathe_error error;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_int_equal(json_parse_text(texts[i], strlen(texts[i]), &json, NULL),
                         LATHE_ERROR_FORMAT);
    assert_int_equal(json_parse_text("{}\0{}", 5, &json, NULL), LATHE_ERROR_FORMAT);
    /* A surrogate, an overlong slash, and UTF-16 with and without its mark. */
    static const char others[][7] = {"\"\xed\xa0\x80\" ", "\"\xc0\xaf\"  ", "\xff\xfe{\0}",
                                     "{\0}\0\n"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        assert_int_equal(json_parse_text(others[i], 6, &json, &error), LATHE_ERROR_FORMAT);
        assert_non_null(strstr(error.message, "not UTF-8"));
    }
    char deep[4 * JSON_MAX_DEPTH];
    memset(deep, '[', sizeof deep / 2);
    memset(deep + sizeof deep / 2, ']', sizeof deep / 2);
    assert_int_equal(json_parse_text(deep, sizeof deep, &json, NULL), LATHE_ERROR_FORMAT);
    assert_int_equal(json_parse_text("[1,\n 2 x]", 9, &json, &error), LATHE_ERROR_FORMAT);
    assert_non_null(strstr(error.message, "line 2, column 4"));
}

static void expect_line(void *expected, bool is_warning, const char *line) {
    function_called();
    assert_true(is_warning);
    assert_string_equal(line, expected);
}

__attribute__((format(printf, 2, 3))) static void warn(char *expected, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    message_log(expect_line, expected, true, format, arguments);
    va_end(arguments);
}

static void test_a_logged_name_stays_one_printable_line(void **state) {
    (void)state;
    expect_function_call(expect_line);
    warn("left out é [2J x?", "left out %s", "é\x1b[2J\nx\xff");
    expect_function_call(expect_line);
    warn("a   b   c", "%s", "a\u2028b\u2029c");
}

static void test_a_long_name_leaves_room_for_the_cause(void **state) {
    (void)state;
    enum { LETTERS = 2000 };
    char path[2 * LETTERS + 1] = "";
    for (size_t i = 0; i < LETTERS; i++) memcpy(path + 2 * i, "é", sizeof "é");
    for (const char *const *verb = (const char *[]){"open", "map", NULL}; *verb; verb++) {
        lathe_error error;
        error_set(&error, LATHE_ERROR_IO, "cannot %s %s: it is a folder", *verb, path);
        assert_memory_equal(error.message, "cannot ", strlen("cannot "));
        assert_non_null(strstr(error.message, "é...é"));
        error_prefix(&error, "in %s", path);
        assert_memory_equal(error.message, "in é", strlen("in é"));
        assert_string_equal(strrchr(error.message, ':'), ": it is a folder");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_large_regions_are_aligned_and_lazy),
        cmocka_unit_test(test_releasing_pages_loses_nothing),
        cmocka_unit_test(test_json_values),
        cmocka_unit_test(test_every_escaped_pair_is_its_character),
        cmocka_unit_test(test_bad_json),
        cmocka_unit_test(test_a_logged_name_stays_one_printable_line),
        cmocka_unit_test(test_a_long_name_leaves_room_for_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
