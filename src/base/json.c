#include "base/json.h"

#include <errno.h>
#include <json-c/json_visit.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/buffer.h"
#include "base/error.h"

static lathe_status fail_at(const char *text, size_t offset, const char *cause,
                            lathe_error *error) {
    size_t line = 1, column = 1;
    for (size_t i = 0; i < offset; i++) {
        line += text[i] == '\n';
        column = text[i] == '\n' ? 1 : column + 1;
    }
    return FAIL(error, LATHE_ERROR_FORMAT, "invalid JSON at line %zu, column %zu: %s", line, column,
                cause);
}

/* json-c's own check lets surrogates and overlong forms through. */
static lathe_status check_encoding(const char *text, size_t length, lathe_error *error) {
    const uint8_t *bytes = (const uint8_t *)text;
    for (size_t at = 0; at < length; at++) {
        if (bytes[at] > 0 && bytes[at] < 0x80) continue;
        int32_t character;
        ptrdiff_t size = utf8proc_iterate(bytes + at, (ptrdiff_t)(length - at), &character);
        if (size < 2)
            return fail_at(text, at, "it is not UTF-8 text; save or send it as UTF-8", error);
        at += (size_t)size - 1;
    }
    return LATHE_OK;
}

static lathe_status parse(const char *text, size_t length, json_object **out, lathe_error *error) {
    json_tokener *tokener = json_tokener_new_ex(JSON_MAX_DEPTH);
    if (!tokener) return FAIL_MEMORY(error);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    errno = 0;
    json_object *value = json_tokener_parse_ex(tokener, text, (int)length);
    if (!value && errno == ENOMEM) { /* json-c 0.16 has no error for this, and claims success */
        json_tokener_free(tokener);
        return FAIL_MEMORY(error);
    }
    size_t end = json_tokener_get_parse_end(tokener);
    /* A zero byte tells json-c that no more is coming. */
    if (json_tokener_get_error(tokener) == json_tokener_continue)
        value = json_tokener_parse_ex(tokener, "", 1);
    enum json_tokener_error outcome = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (outcome == json_tokener_success && end < length)
        outcome = json_tokener_error_parse_unexpected;
    if (outcome != json_tokener_success) {
        json_object_put(value);
        return fail_at(text, end < length ? end : length, json_tokener_error_desc(outcome), error);
    }
    *out = value;
    return LATHE_OK;
}

enum { ESCAPE_BYTES = 6 };

/* Of the \u escape at `at`, or 0 if there is none. */
static int32_t escaped_unit(const char *at, const char *end) {
    if (end - at < ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u') return 0;
    return (int32_t)strtol((char[]){at[2], at[3], at[4], at[5], 0}, NULL, 16);
}

/* json-c 0.16 joins a pair of escapes, and then takes the character for a surrogate if its low 16
 * bits are one's. Copies valid JSON with those written as UTF-8, unless it has none. */
static void unescape_misread_pairs(const char *text, size_t length, buffer *copy) {
    const char *copied = text, *end = text + length;
    for (const char *at = text; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
        int32_t high = escaped_unit(at, end);
        int32_t low = high >> 10 == 0x36 ? escaped_unit(at + ESCAPE_BYTES, end) : 0;
        if (low >> 10 != 0x37) continue;
        int32_t character = 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
        if ((character & 0xf800) != 0xd800) continue;
        uint8_t bytes[4];
        buffer_append(copy, copied, (size_t)(at - copied));
        buffer_append(copy, bytes, (size_t)utf8proc_encode_char(character, bytes));
        copied = at + 2 * ESCAPE_BYTES;
    }
    if (copied != text) buffer_append(copy, copied, (size_t)(end - copied));
}

/* json-c clamps an integer to 64 bits, but keeps the text of any other number. So a longer integer
 * is parsed with this after it, which is then cut from that text. */
static const char NO_EXPONENT[] = "E-000";

static size_t count_digits(const char *at, const char *end) {
    size_t count = 0;
    while (at + count < end && at[count] >= '0' && at[count] <= '9') count++;
    return count;
}

static bool passes_64_bits(const char *digits, size_t count, bool is_negative) {
    const char *most = is_negative ? "9223372036854775808" : "18446744073709551615";
    return count > strlen(most) || (count == strlen(most) && memcmp(digits, most, count) > 0);
}

/* Copies the text with those integers marked, unless it has none. */
static void mark_long_integers(const char *text, size_t length, buffer *copy) {
    const char *copied = text, *end = text + length;
    bool in_string = false;
    for (const char *at = text; at < end; at++) {
        in_string ^= *at == '"';
        at += in_string && *at == '\\' && at + 1 < end;
        if (in_string || (*at != '-' && !count_digits(at, at + 1))) continue;
        const char *digits = at + (*at == '-');
        size_t count = count_digits(digits, end);
        bool is_long = passes_64_bits(digits, count, digits > at) && *digits != '0';
        for (at = digits + count; at < end && strchr(".eE+-0123456789", *at); at++) is_long = false;
        if (is_long) {
            buffer_append(copy, copied, (size_t)(at - copied));
            buffer_append_string(copy, NO_EXPONENT);
            copied = at;
        }
        at--;
    }
    if (copied != text) buffer_append(copy, copied, (size_t)(end - copied));
}

/* NOLINTBEGIN(readability-non-const-parameter): the signature is json-c's */
static int unmark_long_integer(json_object *value, int flags, json_object *parent, const char *key,
                               size_t *index, void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    char *text = (char *)json_number_text(value);
    char *after = text ? text + strspn(text, "-0123456789") : NULL;
    if (after && strcmp(after, NO_EXPONENT) == 0) *after = 0;
    return JSON_C_VISIT_RETURN_CONTINUE;
}
/* NOLINTEND(readability-non-const-parameter) */

static lathe_status parse_keeping_digits(const char *text, size_t length, json_object **out,
                                         lathe_error *error) {
    buffer copy = {0};
    mark_long_integers(text, length, &copy);
    if (!copy.data && !copy.failed) return parse(text, length, out, error);
    lathe_status status = copy.failed || copy.length >= INT_MAX
                              ? FAIL_MEMORY(error)
                              : parse(copy.data, copy.length, out, error);
    buffer_free(&copy);
    if (status == LATHE_OK) json_c_visit(*out, 0, unmark_long_integer, NULL);
    return status;
}

lathe_status json_parse_text(const char *text, size_t length, json_object **out,
                             lathe_error *error) {
    *out = NULL;
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) {
        text += 3;
        length -= 3;
    }
    if (length == 0) return FAIL(error, LATHE_ERROR_FORMAT, "invalid JSON: the text is empty");
    if (length >= INT_MAX) return FAIL(error, LATHE_ERROR_FORMAT, "JSON text is limited to 2 GB");
    TRY(check_encoding(text, length, error));
    TRY(parse_keeping_digits(text, length, out, error));
    buffer copy = {0};
    unescape_misread_pairs(text, length, &copy);
    if (!copy.data && !copy.failed) return LATHE_OK;
    json_object_put(*out);
    *out = NULL;
    lathe_status status =
        copy.failed ? FAIL_MEMORY(error) : parse_keeping_digits(copy.data, copy.length, out, error);
    buffer_free(&copy);
    return status;
}

json_object *json_get(const json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

static json_object *member_of_type(const json_object *object, const char *key, json_type type) {
    json_object *member = json_get(object, key);
    return json_object_is_type(member, type) ? member : NULL;
}

json_object *json_get_object(const json_object *object, const char *key) {
    return member_of_type(object, key, json_type_object);
}

json_object *json_get_array(const json_object *object, const char *key) {
    return member_of_type(object, key, json_type_array);
}

const char *json_get_string(const json_object *object, const char *key, const char *otherwise) {
    json_object *member = member_of_type(object, key, json_type_string);
    return member ? json_object_get_string(member) : otherwise;
}

int64_t json_get_integer(const json_object *object, const char *key, int64_t otherwise) {
    json_object *member = member_of_type(object, key, json_type_int);
    return member ? json_object_get_int64(member) : otherwise;
}

double json_get_number(const json_object *object, const char *key, double otherwise) {
    json_object *member = json_get(object, key);
    return json_is_number(member) ? json_object_get_double(member) : otherwise;
}

bool json_get_bool(const json_object *object, const char *key, bool otherwise) {
    json_object *member = member_of_type(object, key, json_type_boolean);
    return member ? json_object_get_boolean(member) : otherwise;
}

bool json_is_number(const json_object *value) {
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

const char *json_number_text(json_object *value) {
    return json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
}

size_t json_length(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}
