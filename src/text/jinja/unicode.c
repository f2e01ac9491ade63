#include "text/jinja/unicode.h"

#include "base/common.h"
#include "text/utf8.h"

#include <utf8proc.h>

int32_t jinja_next_character(text t, size_t *at) {
    size_t start = (*at)++;
    while (*at < t.length && utf8_is_continuation(t.bytes[*at])) ++*at;
    int32_t character;
    utf8proc_ssize_t size = (utf8proc_ssize_t)(*at - start);
    bool is_whole = utf8proc_iterate((const uint8_t *)t.bytes + start, size, &character) == size;
    return is_whole ? character : 0xFFFD;
}

int32_t jinja_previous_character(text t, size_t *at) {
    t.length = *at;
    size_t start = *at = utf8_previous(t.bytes, *at);
    return jinja_next_character(t, &start);
}

int64_t jinja_character_count(context *c, text t) {
    jinja_spend_bytes(c, t.length);
    int64_t count = t.length > 0;
    for (size_t i = 1; i < t.length; i++) count += !utf8_is_continuation(t.bytes[i]);
    return count;
}

size_t jinja_character_offset(context *c, text t, int64_t index) {
    size_t start = index < 0 ? t.length : 0, at = start;
    for (; index < 0 && at > 0; index++) jinja_previous_character(t, &at);
    for (; index > 0 && at < t.length; index--) jinja_next_character(t, &at);
    jinja_spend(c, (int64_t)(at > start ? at - start : start - at) / 2);
    return at;
}

static bool in_categories(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= first && category <= last;
}

bool jinja_is_space(int32_t character) {
    if (character < 0x80)
        return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ');
    return character == 0x85 ||
           in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool jinja_is_alpha(int32_t character) {
    return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool jinja_is_decimal(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_ND;
}

bool jinja_is_numeric(int32_t character) {
    return in_categories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool jinja_is_alphanumeric(int32_t character) {
    return jinja_is_alpha(character) || jinja_is_numeric(character);
}

bool jinja_is_lower(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_LL;
}

bool jinja_is_upper(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_LU;
}

bool jinja_is_printable(int32_t character) {
    return character == ' ' || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

static bool is_cased(int32_t character) {
    return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

static void write_lower(context *c, int32_t character, bool ends_word, uint8_t origin) {
    enum {
        DOTTED_CAPITAL_I = 0x130,
        DOT_ABOVE = 0x307,
        CAPITAL_SIGMA = 0x3A3,
        FINAL_SIGMA = 0x3C2
    };
    bool is_final_sigma = character == CAPITAL_SIGMA && ends_word;
    jinja_write_character(c, is_final_sigma ? FINAL_SIGMA : utf8proc_tolower(character), origin);
    if (character == DOTTED_CAPITAL_I) jinja_write_character(c, DOT_ABOVE, origin);
}

/* Letters with no single capital, such as the sharp s and ligatures, expand as folding does. */
static void write_expanded(context *c, int32_t character, letter_case wanted, uint8_t origin) {
    int32_t parts[4];
    int boundary = 0;
    utf8proc_ssize_t count =
        utf8proc_decompose_char(character, parts, COUNT_OF(parts), UTF8PROC_CASEFOLD, &boundary);
    if (count < 1 || (wanted != CASE_FOLD && (count == 1 || jinja_is_upper(character)))) {
        parts[0] = character;
        count = 1;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        if (wanted == CASE_UPPER) parts[i] = utf8proc_toupper(parts[i]);
        if (wanted == CASE_TITLE && i == 0) parts[i] = utf8proc_totitle(parts[i]);
        jinja_write_character(c, parts[i], origin);
    }
}

/* `previous` is negative at the start of the text. */
static letter_case case_of_character(letter_case wanted, int32_t previous, int32_t character) {
    switch (wanted) {
    case CASE_CAPITALIZE: return previous < 0 ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE: return previous < 0 || !is_cased(previous) ? CASE_TITLE : CASE_LOWER;
    case CASE_TITLE_WORDS: {
        bool follows_mark = previous > 0 && previous < 0x80 && strchr("-({[<", previous);
        return previous < 0 || follows_mark || jinja_is_space(previous) ? CASE_UPPER : CASE_LOWER;
    }
    case CASE_SWAP: return jinja_is_lower(character) ? CASE_UPPER : CASE_LOWER;
    default: return wanted;
    }
}

text jinja_change_case(context *c, text t, letter_case wanted) {
    size_t begin = jinja_begin(c);
    int32_t previous = -1;
    for (size_t at = 0; at < t.length;) {
        uint8_t origin = text_origin(t, at);
        int32_t character = jinja_next_character(t, &at);
        letter_case chosen = case_of_character(wanted, previous, character);
        if (chosen == CASE_LOWER) {
            size_t next = at;
            bool ends_word = previous >= 0 && is_cased(previous) &&
                             (at == t.length || !is_cased(jinja_next_character(t, &next)));
            write_lower(c, character, ends_word, origin);
        } else {
            write_expanded(c, character, chosen, origin);
        }
        previous = character;
    }
    return jinja_end(c, begin);
}

bool jinja_has_case(context *c, text t, letter_case wanted) {
    jinja_spend(c, (int64_t)t.length);
    bool found = false;
    for (size_t at = 0; at < t.length;) {
        int32_t character = jinja_next_character(t, &at);
        if (!is_cased(character)) continue;
        if (!(wanted == CASE_LOWER ? jinja_is_lower : jinja_is_upper)(character)) return false;
        found = true;
    }
    return found;
}

size_t jinja_find(context *c, text t, text wanted, size_t from) {
    if (wanted.length > t.length - from) return NOT_FOUND;
    if (wanted.length == 0) return from;
    const char *found = memmem(t.bytes + from, t.length - from, wanted.bytes, wanted.length);
    size_t at = found ? (size_t)(found - t.bytes) : t.length;
    jinja_spend_bytes(c, at - from + wanted.length);
    return found ? at : NOT_FOUND;
}

size_t jinja_find_last(context *c, text t, text wanted) {
    if (wanted.length > t.length) return NOT_FOUND;
    for (size_t at = t.length - wanted.length + 1; at-- > 0;) {
        jinja_spend_bytes(c, wanted.length);
        if (memcmp(t.bytes + at, wanted.bytes, wanted.length) == 0) return at;
    }
    return NOT_FOUND;
}

static void copy_into_room(context *c, char *to, const room *r, text t) {
    if (to == t.bytes) return;
    jinja_spend_bytes(c, t.length);
    memcpy(to, t.bytes, t.length);
    /* Unused space is zeroed, which reads as ORIGIN_TEMPLATE. */
    if (t.origins) memcpy(to + r->capacity, t.origins, t.length);
}

text jinja_concatenate(context *c, text left, text right) {
    if (left.length == 0) return right;
    if (right.length == 0) return left;
    room *r;
    char *bytes = jinja_place(c, (run){left.bytes, left.length, left.room},
                              (run){right.bytes, right.length, right.room}, 2, &r);
    copy_into_room(c, bytes, r, left);
    copy_into_room(c, bytes + left.length, r, right);
    return (text){bytes, (const uint8_t *)bytes + r->capacity, left.length + right.length, r};
}

static bool is_stripped(context *c, int32_t character, const text *characters) {
    jinja_spend(c, 1 + (characters ? (int64_t)characters->length : 0));
    if (!characters) return jinja_is_space(character);
    for (size_t at = 0; at < characters->length;)
        if (jinja_next_character(*characters, &at) == character) return true;
    return false;
}

text jinja_strip(context *c, text t, const text *characters, int sides) {
    size_t start = 0, end = t.length;
    for (size_t at = start; (sides & SIDE_LEFT) && at < end; start = at)
        if (!is_stripped(c, jinja_next_character(t, &at), characters)) break;
    for (size_t at = end; (sides & SIDE_RIGHT) && at > start; end = at)
        if (!is_stripped(c, jinja_previous_character(t, &at), characters)) break;
    return text_part(t, start, end);
}

text jinja_replace(context *c, text t, text old, text replacement, int64_t count) {
    size_t begin = jinja_begin(c), copied = 0;
    for (size_t from = 0; count != 0; count -= count > 0) {
        size_t found = jinja_find(c, t, old, from);
        if (found == NOT_FOUND) break;
        jinja_write(c, text_part(t, copied, found));
        jinja_write(c, replacement);
        from = copied = found + old.length;
        if (old.length > 0) continue;
        if (from == t.length) break;
        jinja_next_character(t, &from);
    }
    jinja_write(c, text_part(t, copied, t.length));
    return jinja_end(c, begin);
}

text jinja_escape_html(context *c, text t) {
    static const char *const ENTITIES[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    size_t begin = jinja_begin(c);
    for (size_t at = 0; at < t.length; at++) {
        const char *entity = ENTITIES[(uint8_t)t.bytes[at]];
        jinja_write_as(c, entity ? text_of(entity) : text_part(t, at, at + 1), text_origin(t, at));
    }
    return jinja_end(c, begin);
}
