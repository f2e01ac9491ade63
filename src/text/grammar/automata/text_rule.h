/* A run of characters that an automaton accepts, within bounds on its length, read byte by byte.
 * Length is counted, never unrolled. A byte is refused unless the run can still end well. */
#pragma once

#include "text/grammar/automata/automaton.h"

enum { UNLIMITED = NEVER - 1 };

typedef struct count_range {
    int32_t min, max; /* max may be UNLIMITED */
} count_range;

typedef enum escaping {
    UNESCAPED,
    AS_JSON,
    AS_PLAIN_JSON, /* with only the escapes that JSON requires */
    /* Python's strings have JSON's escapes and \', and need one only for their own quote. */
    AS_PYTHON_DOUBLE,
    AS_PYTHON_SINGLE,
} escaping;

static inline bool escaping_is_json(escaping how) { return how == AS_JSON || how == AS_PLAIN_JSON; }

static inline uint8_t escaping_quote(escaping how) { return how == AS_PYTHON_SINGLE ? '\'' : '"'; }

typedef struct text_rule {
    const automaton *language;
    count_range length;
    escaping escaping;
    /* [length.min + 1][state_count]: the shortest way to an end of at least so many characters */
    const int32_t *shortest;
} text_rule;

/* Its table goes in the workspace's kept memory. */
text_rule text_rule_make(workspace *w, const automaton *language, count_range length, escaping how);

/* Has no padding, so it may be compared as bytes. */
typedef struct text_cursor {
    uint16_t state;
    uint8_t phase, left; /* 0 between characters; else what is being read, and how much remains */
    uint32_t partial;    /* the bits of it so far */
    int32_t count;       /* characters read; with no upper bound, counted only to the lower */
} text_cursor;

#define TEXT_START ((text_cursor){.state = STATE_START})

static inline bool text_can_finish(const text_rule *rule, uint32_t state, int32_t count) {
    size_t owed = count < rule->length.min ? (size_t)(rule->length.min - count) : 0;
    return rule->shortest[owed * rule->language->state_count + state] <= rule->length.max - count;
}

static inline bool text_is_complete(const text_rule *rule, text_cursor at) {
    return at.phase == 0 && rule->language->shortest[at.state] == 0 && at.count >= rule->length.min;
}

/* Whether, for `characters` more, the upper bound can refuse nothing. */
static inline bool text_has_room(const text_rule *rule, text_cursor at, int32_t characters) {
    int64_t count = (int64_t)at.count + characters;
    if (count < rule->length.min) count = rule->length.min;
    return count + rule->language->farthest <= rule->length.max;
}

static inline bool text_take_character(const text_rule *rule, text_cursor *at, int32_t character) {
    uint32_t state = automaton_next(rule->language, at->state, character);
    int32_t count = at->count + (rule->length.max != UNLIMITED || at->count < rule->length.min);
    *at = (text_cursor){.state = (uint16_t)state, .count = count};
    return state != STATE_DEAD && text_can_finish(rule, state, count);
}

/* Whether the next byte may be 0x80 or more. */
bool text_may_leave_ascii(const text_rule *rule, text_cursor at);

/* A byte of an escape, or of a character that has several. */
bool text_take_part(const text_rule *rule, text_cursor *at, uint8_t byte);

/* After false, the cursor is of no use. */
static inline bool text_take_byte(const text_rule *rule, text_cursor *at, uint8_t byte) {
    if (at->phase != 0 || byte >= 0x80 || (rule->escaping && byte == '\\'))
        return text_take_part(rule, at, byte);
    if (rule->escaping && byte == escaping_quote(rule->escaping)) return false;
    if (escaping_is_json(rule->escaping) && byte < ' ') return false;
    return text_take_character(rule, at, byte);
}
