/* Checking UTF-8, and stepping through text that has passed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <utf8proc.h>

/* The offset of the first invalid byte, or `length`. */
static inline size_t utf8_valid_length(const char *string, size_t length) {
    size_t at = 0;
    while (at < length) {
        int32_t character;
        const uint8_t *bytes = (const uint8_t *)string + at;
        ptrdiff_t size = *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, length - at, &character);
        if (size < 0) break;
        at += (size_t)size;
    }
    return at;
}

static inline bool utf8_is_continuation(char byte) { return ((uint8_t)byte & 0xC0) == 0x80; }

static inline size_t utf8_length(char first_byte) {
    uint8_t byte = (uint8_t)first_byte;
    return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

static inline int32_t utf8_character(const char *string) {
    size_t length = utf8_length(string[0]);
    if (length == 1) return (uint8_t)string[0];
    int32_t character = string[0] & (0x7F >> length);
    for (size_t i = 1; i < length; i++) character = character << 6 | (string[i] & 0x3F);
    return character;
}

/* The start of the character that ends at `offset`, which is above zero. */
static inline size_t utf8_previous(const char *string, size_t offset) {
    do offset--;
    while (offset > 0 && utf8_is_continuation(string[offset]));
    return offset;
}
