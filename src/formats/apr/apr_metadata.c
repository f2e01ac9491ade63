/* An APR file's JSON. The tokenizer's arrays can have 800,000 items, and making a JSON object of
 * each would be most of the time of opening the file. So they are lifted out of the text first. */
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "formats/apr/apr_private.h"

const apr_key APR_ARRAYS[APR_ARRAY_COUNT] = {
    [APR_VOCABULARY] = {"tokenizer.vocabulary", "tokenizer.ggml.tokens"},
    [APR_MERGES] = {"tokenizer.merges", "tokenizer.ggml.merges"},
    [APR_SCORES] = {"tokenizer.scores", "tokenizer.ggml.scores"},
    [APR_TOKEN_TYPES] = {"tokenizer.token_type", "tokenizer.ggml.token_type"},
};

typedef struct scanner {
    apr_reader *r;
    const char *at, *end;
    buffer items; /* of the array that is being read */
    buffer rest;  /* the text so far, with null for each array that was lifted */
} scanner;

static char peek(scanner *s) {
    while (s->at < s->end && (*s->at == ' ' || *s->at == '\n' || *s->at == '\r' || *s->at == '\t'))
        s->at++;
    return s->at < s->end ? *s->at : '\0';
}

static bool accept(scanner *s, char wanted) {
    if (peek(s) != wanted) return false;
    s->at++;
    return true;
}

/* From past the opening quote to past the closing one. Gives what lies between, as it is spelled.
 */
static string_view scan_string(scanner *s, bool *has_escapes) {
    const char *start = s->at, *at = start;
    *has_escapes = false;
    for (; at < s->end && *at != '"'; at++) {
        if (*at != '\\' || at + 1 == s->end) continue;
        *has_escapes = true;
        at++;
    }
    s->at = at + (at < s->end);
    return (string_view){start, (size_t)(at - start)};
}

/* The value at `start`, which ends where the scanner stands; or NULL. */
static json_object *parse_item(scanner *s, const char *start) {
    json_object *item;
    lathe_status status = json_parse_text(start, (size_t)(s->at - start), &item, NULL);
    s->items.failed |= status == LATHE_ERROR_MEMORY;
    return item;
}

static bool read_string(scanner *s) {
    if (!accept(s, '"')) return false;
    bool has_escapes;
    string_view text = scan_string(s, &has_escapes);
    if (has_escapes) {
        json_object *item = parse_item(s, text.data - 1);
        if (!item) return false;
        text.length = (size_t)json_object_get_string_len(item);
        text.data = reader_copy_string(s->r->source, json_object_get_string(item), text.length);
        s->items.failed |= !text.data;
        json_object_put(item);
    }
    buffer_append(&s->items, &text, sizeof text);
    return true;
}

/* Such as -12 or 12.0, which nearly all scores are. */
static bool read_whole_number(const char *at, const char *end, double *value) {
    if (end - at > 2 && memcmp(end - 2, ".0", 2) == 0) end -= 2;
    bool is_negative = at < end && *at == '-';
    at += is_negative;
    if (at == end || end - at > 15) return false;
    for (*value = 0; at < end && *at >= '0' && *at <= '9'; at++) *value = 10 * *value + (*at - '0');
    if (is_negative) *value = -*value;
    return at == end;
}

static bool read_number(scanner *s, bool is_integer) {
    peek(s);
    const char *start = s->at;
    while (s->at != s->end && !strchr(",] \t\r\n", *s->at)) s->at++;
    double value;
    if (!read_whole_number(start, s->at, &value)) {
        json_object *item = is_integer ? NULL : parse_item(s, start);
        bool is_number = json_is_number(item);
        value = json_object_get_double(item);
        json_object_put(item);
        if (!is_number) return false;
    }
    if (!is_integer) {
        buffer_append(&s->items, &(float){(float)value}, sizeof(float));
        return true;
    }
    if (value < INT32_MIN || value > INT32_MAX) return false;
    buffer_append(&s->items, &(int32_t){(int32_t)value}, sizeof(int32_t));
    return true;
}

/* From past the opening bracket. */
static lathe_status read_array(scanner *s, int which) {
    bool has_strings = which == APR_VOCABULARY || which == APR_MERGES, is_valid = true;
    metadata_array array = {0};
    if (!accept(s, ']')) {
        do {
            is_valid = has_strings ? read_string(s) : read_number(s, which == APR_TOKEN_TYPES);
            if (++array.count > MAX_ARRAY_ITEMS)
                return FAIL(s->r->error, LATHE_ERROR_UNSUPPORTED,
                            "%s has over %d items in its %s, which is the limit", s->r->path,
                            MAX_ARRAY_ITEMS, APR_ARRAYS[which].apr);
        } while (is_valid && accept(s, ','));
        if (s->items.failed) return FAIL_MEMORY(s->r->error);
        if (!is_valid || !accept(s, ']'))
            return FAIL(s->r->error, LATHE_ERROR_FORMAT,
                        "%s is corrupt: its %s is not a JSON array of %s" DOWNLOAD_AGAIN,
                        s->r->path, APR_ARRAYS[which].apr, has_strings ? "strings" : "numbers");
    }
    void *items = reader_keep(s->r->source, &s->items);
    if (!items) return FAIL_MEMORY(s->r->error);
    if (has_strings) array.strings = items;
    if (which == APR_SCORES) array.floats = items;
    if (which == APR_TOKEN_TYPES) array.integers = items;
    s->r->arrays[which] = array;
    return LATHE_OK;
}

static int find_array(string_view key) {
    for (int i = 0; i < APR_ARRAY_COUNT; i++)
        if (reader_view_is(key, APR_ARRAYS[i].apr)) return i;
    return -1;
}

/* Follows only strings and depth: json-c checks what is left. */
static lathe_status lift_arrays(scanner *s) {
    const char *copied = s->at;
    for (int64_t depth = 0; s->at < s->end;) {
        char next = *s->at++;
        depth += (next == '{' || next == '[') - (next == '}' || next == ']');
        if (next != '"') continue;
        bool has_escapes;
        int which = find_array(scan_string(s, &has_escapes));
        if (which < 0 || depth != 1 || !accept(s, ':') || peek(s) != '[') continue;
        buffer_append(&s->rest, copied, (size_t)(s->at++ - copied));
        buffer_append_string(&s->rest, "null");
        TRY(read_array(s, which));
        copied = s->at;
    }
    buffer_append(&s->rest, copied, (size_t)(s->end - copied));
    return s->rest.failed ? FAIL_MEMORY(s->r->error) : LATHE_OK;
}

static lathe_status parse(scanner *s) {
    apr_reader *r = s->r;
    TRY(lift_arrays(s));
    string_view rest = {s->rest.data, s->rest.length};
    return reader_parse_header(r->path, "metadata", rest, &r->metadata, r->error);
}

lathe_status apr_parse_metadata(apr_reader *r, string_view text) {
    scanner s = {.r = r, .at = text.data, .end = text.data + text.length};
    lathe_status status = parse(&s);
    buffer_free(&s.items);
    buffer_free(&s.rest);
    return status;
}

lathe_status apr_share(apr_reader *r, const char *key, json_object *value) {
    return value ? apr_supply(r, key, json_object_get(value)) : LATHE_OK;
}

lathe_status apr_supply(apr_reader *r, const char *key, json_object *value) {
    if (!json_get(r->source->config, key))
        return json_edit_set(r->source->config, key, value, r->error);
    json_object_put(value);
    return LATHE_OK;
}
