#include "hub/headers.h"

#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "hub/name.h"

enum { GGUF_U32 = 4, GGUF_STRING = 8, GGUF_ARRAY = 9, GGUF_NESTING = 8, GGUF_RANK = 4 };
enum { LARGEST_SETTING = 1 << 20 }; /* in bytes */

typedef struct walk {
    const uint8_t *data;
    uint64_t length, size;
    uint64_t at; /* past `length` once more bytes are needed */
    bool is_lost;
} walk;

static bool goes_on(const walk *w) { return !w->is_lost && w->at <= w->length; }

/* The items, or NULL if they are not all here. */
static const uint8_t *take(walk *w, uint64_t count, uint64_t item_bytes) {
    if (!goes_on(w)) return NULL;
    w->is_lost = count > (w->size - w->at) / item_bytes;
    if (!w->is_lost) w->at += count * item_bytes;
    return goes_on(w) ? w->data + w->at - count * item_bytes : NULL;
}

static uint64_t take_number(walk *w, size_t bytes) {
    uint64_t value = 0;
    const uint8_t *source = take(w, 1, bytes);
    if (source) memcpy(&value, source, bytes);
    return value;
}

static bool take_name_starting(walk *w, const char *start) {
    uint64_t length = take_number(w, 8);
    const uint8_t *name = take(w, length, 1);
    return name && length >= strlen(start) && memcmp(name, start, strlen(start)) == 0;
}

static void skip_values(walk *w, uint64_t type, uint64_t count, int depth) {
    static const uint8_t widths[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (type >= COUNT_OF(widths) || depth > GGUF_NESTING) {
        w->is_lost = true;
    } else if (widths[type]) {
        take(w, count, widths[type]);
    } else {
        for (uint64_t i = 0; i < count && goes_on(w); i++) {
            uint64_t item_type = type == GGUF_ARRAY ? take_number(w, 4) : 0;
            skip_values(w, item_type, take_number(w, 8), depth + 1);
        }
    }
}

static void add_span(const walk *w, uint64_t data_start, header_span span, buffer *spans) {
    if (data_start > w->size || span.end > w->size - data_start || span.start >= span.end ||
        span.end - span.start > LARGEST_SETTING)
        return;
    span.start += data_start;
    span.end += data_start;
    buffer_append(spans, &span, sizeof span);
}

/* Rotary factors are settings that GGUF keeps as vectors of floats. */
static void walk_tensors(walk *w, uint64_t count, uint64_t data_start, buffer *spans) {
    for (uint64_t i = 0; i < count && goes_on(w); i++) {
        bool is_rotary = take_name_starting(w, "rope_");
        uint64_t rank = take_number(w, 4), values = 1;
        w->is_lost |= rank > GGUF_RANK;
        for (uint64_t axis = 0; axis < rank && goes_on(w); axis++) values *= take_number(w, 8);
        take(w, 1, 4); /* its type */
        uint64_t offset = take_number(w, 8);
        if (spans && is_rotary && goes_on(w))
            add_span(w, data_start, (header_span){offset, offset + values * sizeof(float), 0},
                     spans);
    }
}

static void walk_gguf(walk *w, buffer *spans) {
    take(w, 2, 4); /* magic and version */
    uint64_t tensors = take_number(w, 8), settings = take_number(w, 8), alignment = 32;
    for (uint64_t i = 0; i < settings && goes_on(w); i++) {
        bool is_alignment = take_name_starting(w, "general.alignment");
        uint64_t type = take_number(w, 4);
        if (is_alignment && type == GGUF_U32)
            alignment = take_number(w, 4);
        else
            skip_values(w, type, 1, 0);
    }
    walk again = *w;
    walk_tensors(w, tensors, 0, NULL);
    if (goes_on(w) && alignment)
        walk_tensors(&again, tensors, (uint64_t)round_up((int64_t)w->at, (int64_t)alignment),
                     spans);
}

/* Every matrix may have these, so they are too scattered to fetch, yet zeros would be refused. */
static uint8_t filler_for(const char *name) {
    if (name_ends_with(name, "g_idx")) return 0xff;         /* -1: the columns are in order */
    return name_ends_with(name, "global_scale") ? 0x3f : 0; /* a divisor of about 0.75 */
}

/* compressed-tensors keeps a packed matrix's true shape in a tensor, and an n-gram embedding the
 * places of its heads in its table. */
static bool is_setting(const char *name) {
    return name_ends_with(name, "_shape") || strstr(name, ".ngram_heads_");
}

static void walk_safetensors(walk *w, buffer *spans) {
    uint64_t length = take_number(w, 8);
    const char *text = (const char *)take(w, length, 1);
    json_object *header = NULL;
    if (text && json_parse_text(text, length, &header, NULL) == LATHE_ERROR_MEMORY)
        spans->failed = true;
    if (json_object_is_type(header, json_type_object)) {
        json_object_object_foreach(header, name, entry) {
            const json_object *offsets = json_get_array(entry, "data_offsets");
            uint8_t filler = filler_for(name);
            if (json_length(offsets) != 2 || !(filler || is_setting(name))) continue;
            header_span span = {json_object_get_uint64(json_object_array_get_idx(offsets, 0)),
                                json_object_get_uint64(json_object_array_get_idx(offsets, 1)),
                                filler};
            add_span(w, w->at, span, spans);
        }
    }
    json_object_put(header);
}

uint64_t header_survey(const uint8_t *start, size_t length, uint64_t size, buffer *spans) {
    walk w = {.data = start, .length = length, .size = size};
    if (length >= 4 && memcmp(start, "GGUF", 4) == 0)
        walk_gguf(&w, spans);
    else
        walk_safetensors(&w, spans);
    return w.at;
}
