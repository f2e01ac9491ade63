/* Deterministic automata over characters, not bytes: one serves for raw and for escaped text, and
 * a class such as \p{L} costs no more states than [a-z]. */
#pragma once

#include <string.h>

#include "text/grammar/workspace.h"

enum {
    LAST_CHARACTER = 0x10FFFF,
    AUTOMATON_MAX_STATES = 60000,
    STATE_DEAD = 0,
    STATE_START = 1,
    STATE_MIXED = 0xFFFF,
    NEVER = INT32_MAX, /* the distance to an end that cannot be reached */
};

typedef struct span {
    const char *bytes;
    size_t length;
} span;
typedef LIST(span) span_list;

static inline span span_of(const char *text) { return (span){text, strlen(text)}; }
static inline bool span_equals(span a, span b) {
    return a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0;
}

/* By bytes, a prefix first; repeats are dropped. */
void span_list_sort(workspace *w, span_list *spans);
bool span_list_has(span_list sorted, span sought);

/* Plain characters are those that no string's quoting or markup gives a meaning to. Most tokens
 * have no others, and a mask can allow those tokens all at once. */
static inline bool character_is_plain(int32_t c) {
    return c >= ' ' && c != '"' && c != '\\' && c != '<' && c != 0x2028 && c != 0x2029;
}

/* ---- Alphabets: the characters, in classes that an automaton does not tell apart ---- */

typedef struct character_range {
    int32_t first, last;
} character_range;
typedef LIST(character_range) character_set;

typedef struct interval {
    int32_t first; /* it runs up to the next one's */
    uint32_t class;
} interval;

/* Class 0 is that of the surrogates, which no text has. */
typedef struct alphabet {
    const interval *intervals; /* [interval_count], from character 0 up */
    uint32_t interval_count, class_count;
} alphabet;

/* Two classes: in the set, which is sorted and has no overlaps, and outside it. */
alphabet alphabet_of_set(workspace *w, character_set set);
/* A class for each character that the words have, and one for the rest. */
alphabet alphabet_of_words(workspace *w, const span *words, size_t count);
/* Tells apart whatever either does. */
alphabet alphabet_join(workspace *w, alphabet a, alphabet b);

static inline uint32_t alphabet_find(const alphabet *letters, int32_t character) {
    uint32_t low = 0, high = letters->interval_count;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        if (letters->intervals[middle].first <= character)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* ---- Automata. They live in the workspace's kept memory ---- */

/* How freely a state chooses its next character. */
typedef enum breadth {
    BREADTH_LITERAL, /* among its literals alone */
    BREADTH_CLASS,   /* also from a class, such as [a-z] */
    BREADTH_WIDE,    /* from nearly all of Unicode, as in [^,] */
    BREADTH_ANY,     /* whatever text may follow */
} breadth;

typedef struct automaton {
    alphabet letters;
    uint16_t ascii_classes[128];
    uint32_t state_count;
    const uint16_t *next;    /* [state_count][class_count]; every live state can reach an end */
    const int32_t *shortest; /* [state_count]: characters to the nearest end; 0 accepts */
    int32_t farthest;        /* the largest of those, among live states that a character leads to */
    const uint16_t *after_plain; /* [state_count]: where all plain characters go, or STATE_MIXED */
    const bool *takes_any_plain; /* [state_count]: no run of plain characters is refused */
    const uint8_t *breadths;     /* [state_count] */
    /* Characters that are spelled out, as in yes|no: each leads where no other does, but for its
     * other case. Those of a state run from its first_literal up to the next state's. */
    const int32_t *literals;
    const uint32_t *first_literal; /* [state_count + 1] */
    uint64_t digest[2];            /* of all the above */
} automaton;

static inline uint32_t automaton_next(const automaton *a, uint32_t state, int32_t character) {
    uint32_t class = character < 128
                         ? a->ascii_classes[character]
                         : a->letters.intervals[alphabet_find(&a->letters, character)].class;
    return a->next[state * a->letters.class_count + class];
}

static inline bool automaton_is_empty(const automaton *a) {
    return a->shortest[STATE_START] == NEVER;
}

enum { MACHINE_MAX_STATE_BYTES = 32 };

/* An automaton given as code. States are compared as bytes, so they have no padding. */
typedef struct machine {
    alphabet letters;
    const void *start;
    size_t state_size;
    void *context;
    bool (*step)(void *context, void *state, int32_t character); /* false refuses it */
    bool (*accepts)(void *context, const void *state);
    bool has_no_literals; /* as in a range of numbers, whose digits nobody spelled out */
} machine;

/* Tabulates every state that the machine can reach. */
const automaton *automaton_explore(workspace *w, const machine *source);

const automaton *automaton_intersect(workspace *w, const automaton *a, const automaton *b);
const automaton *automaton_subtract(workspace *w, const automaton *a, const automaton *b);
/* Any text but these. */
const automaton *automaton_other_than(workspace *w, span_list words);
/* Any text that, with `marker` after it, has the marker nowhere sooner. */
const automaton *automaton_before(workspace *w, span marker);

/* `text` is valid UTF-8, as are the words and marker above. */
bool automaton_matches(const automaton *a, span text);
