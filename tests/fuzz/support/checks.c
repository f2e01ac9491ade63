#include <string.h>

#include "base/json.h"
#include "fuzz.h"
#include "text/utf8.h"

void fuzz_fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

bool fuzz_is_utf8(const char *text, size_t length) {
    return utf8_valid_length(text, length) == length;
}

bool fuzz_is_json(const char *text, size_t length) {
    json_object *value;
    lathe_status status = json_parse_text(text, length, &value, NULL);
    json_object_put(value);
    return status == LATHE_OK;
}

bool fuzz_succeeded(lathe_status status, const lathe_error *error) {
    if (status == LATHE_OK) return true;
    REQUIRE(error->status == status);
    REQUIRE(*error->message && !strchr(error->message, '\n'));
    REQUIRE(fuzz_is_utf8(error->message, strlen(error->message)));
    return false;
}

uint8_t fuzz_take_byte(fuzz_input *input) {
    if (!input->size) return 0;
    input->size--;
    return *input->data++;
}

char *fuzz_take_text(fuzz_input *input) {
    const uint8_t *end = input->size ? memchr(input->data, '\f', input->size) : NULL;
    size_t length = end ? (size_t)(end - input->data) : input->size;
    char *text = strndup(length ? (const char *)input->data : "", length);
    REQUIRE(text);
    input->data += length;
    input->size -= length;
    fuzz_take_byte(input);
    return text;
}
