/* Writing JSON from a picture of it, with no tree in between. */
#pragma once

#include <time.h>

#include "base/buffer.h"
#include "base/json.h"

/* Appends `format`, in which ' stands for ", and
 *   %s, %.*s   a quoted string, or null for NULL; bytes that are not UTF-8 become U+FFFD
 *   %d, %lld   an integer
 *   %g         a number that reads back as the same float, or null if it is not finite */
void json_write(buffer *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Appends a comma, unless an array or an object has just been opened. */
void json_write_comma(buffer *out);
/* Text that is one JSON value already, kept as it is but on one line. */
void json_write_text(buffer *out, const char *text, size_t length);
/* A parsed value; NULL is null. */
void json_write_value(buffer *out, json_object *value);
/* A string, as RFC 3339 spells it. */
void json_write_time(buffer *out, time_t time);
/* Arrays of numbers, from a buffer of floats, a buffer of token ids, or bytes. */
void json_write_floats(buffer *out, const buffer *floats);
void json_write_tokens(buffer *out, const buffer *tokens);
void json_write_bytes(buffer *out, const char *bytes, size_t count);

/* The length of the character that starts `text`, or 0 if its bytes are not UTF-8. */
size_t json_character_length(const char *text, size_t length);
