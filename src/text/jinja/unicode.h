/* Python's string operations, which count characters, over UTF-8 that keeps its origins. */
#pragma once

#include "text/jinja/context.h"

#define NOT_FOUND SIZE_MAX
enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };

/* Decodes the character at *at and steps past it. A damaged one reads as U+FFFD. */
int32_t jinja_next_character(text t, size_t *at);
/* Steps *at back by a character and decodes it. */
int32_t jinja_previous_character(text t, size_t *at);
int64_t jinja_character_count(context *c, text t);
/* The byte where character `index` starts, counting from the end if negative; clamped. */
size_t jinja_character_offset(context *c, text t, int64_t index);

bool jinja_is_space(int32_t character);
bool jinja_is_alpha(int32_t character);
bool jinja_is_decimal(int32_t character);
bool jinja_is_numeric(int32_t character);
bool jinja_is_alphanumeric(int32_t character);
bool jinja_is_lower(int32_t character);
bool jinja_is_upper(int32_t character);
bool jinja_is_printable(int32_t character);

typedef enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE,       /* str.title: a word starts after anything but a cased letter */
    CASE_TITLE_WORDS, /* the title filter: after white space, a hyphen or an opening bracket */
    CASE_SWAP,
    CASE_FOLD,
} letter_case;
text jinja_change_case(context *c, text t, letter_case wanted);
/* str.islower and str.isupper. */
bool jinja_has_case(context *c, text t, letter_case wanted);

/* Byte offsets, or NOT_FOUND. */
size_t jinja_find(context *c, text t, text wanted, size_t from);
size_t jinja_find_last(context *c, text t, text wanted);

text jinja_concatenate(context *c, text left, text right);
/* `characters` is NULL for white space. */
text jinja_strip(context *c, text t, const text *characters, int sides);
/* A negative `count` replaces all. */
text jinja_replace(context *c, text t, text old, text replacement, int64_t count);
text jinja_escape_html(context *c, text t);
