#include "text/grammar/automata/text_rule.h"

#include <string.h>

#include "base/common.h"
#include "text/utf8.h"

text_rule text_rule_make(workspace *w, const automaton *language, count_range length,
                         escaping how) {
    text_rule rule = {language, length, how, language->shortest};
    if (length.min == 0) return rule;
    size_t states = language->state_count, classes = language->letters.class_count;
    size_t cells = ((size_t)length.min + 1) * states;
    int32_t *table = workspace_allocate(w, cells, sizeof *table);
    workspace_spend(w, (int64_t)(cells * classes / 4));
    memcpy(table, language->shortest, states * sizeof *table);
    for (int32_t *row = table + states; row < table + cells; row += states) {
        const int32_t *above = row - states;
        for (size_t state = 0; state < states; state++) {
            int64_t best = NEVER;
            for (size_t class = 1; class < classes; class ++)
                best = min64(best, (int64_t)above[language->next[state * classes + class]] + 1);
            row[state] = (int32_t)best;
        }
    }
    rule.shortest = workspace_keep(w, table, cells, sizeof *table);
    return rule;
}

enum phase {
    BETWEEN_CHARACTERS,
    /* 2, 3 and 4: inside a character of so many bytes */
    AFTER_BACKSLASH = 5,
    IN_FIRST_UNIT, /* of \uXXXX */
    BEFORE_SECOND_BACKSLASH,
    BEFORE_SECOND_U,
    IN_SECOND_UNIT, /* of a surrogate pair */
};

enum { FIRST_HIGH = 0xD800, FIRST_LOW = 0xDC00, LAST_LOW = 0xDFFF };

/* Whether some character from `first` to `last` may come next. */
static bool any_may_come(const text_rule *rule, const text_cursor *at, int64_t first,
                         int64_t last) {
    if (first > last) return false;
    const alphabet *letters = &rule->language->letters;
    const uint16_t *next = rule->language->next + at->state * letters->class_count;
    for (uint32_t i = alphabet_find(letters, (int32_t)first);
         i < letters->interval_count && letters->intervals[i].first <= last; i++)
        if (text_can_finish(rule, next[letters->intervals[i].class], at->count + 1)) return true;
    return false;
}

bool text_may_leave_ascii(const text_rule *rule, text_cursor at) {
    return at.phase != BETWEEN_CHARACTERS || any_may_come(rule, &at, 0x80, LAST_CHARACTER);
}

static bool take_utf8(const text_rule *rule, text_cursor *at, uint8_t byte) {
    static const int32_t SMALLEST[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    if (at->phase == BETWEEN_CHARACTERS) {
        if (byte < 0xC2 || byte > 0xF4) return false;
        at->phase = at->left = (uint8_t)utf8_length((char)byte);
        at->partial = byte & (0x7F >> at->phase);
    } else {
        if (!utf8_is_continuation((char)byte)) return false;
        at->partial = at->partial << 6 | (byte & 0x3F);
    }
    if (--at->left == 0) return text_take_character(rule, at, (int32_t)at->partial);
    int64_t first = (int64_t)at->partial << 6 * at->left, last = first + (1 << 6 * at->left) - 1;
    return any_may_come(rule, at, max64(first, SMALLEST[at->phase]), min64(last, LAST_CHARACTER));
}

/* ---- Escapes ----
 *
 * A model that begins an escape has one character in mind. If the pattern forbids that one, it is
 * led on to spell another, which it never meant. So where a pattern narrows the choice, only those
 * escapes are offered that JSON cannot do without. */

static const char SHORT_ESCAPES[] = "\"\\bfnrt", SHORT_MEANINGS[] = "\"\\\b\f\n\r\t";

static bool may_come(const text_rule *rule, const text_cursor *at, int32_t character) {
    return text_can_finish(rule, automaton_next(rule->language, at->state, character),
                           at->count + 1);
}

static breadth breadth_at(const text_rule *rule, const text_cursor *at) {
    return rule->escaping == AS_PLAIN_JSON ? BREADTH_CLASS : rule->language->breadths[at->state];
}

/* Whether some character from `first` to `last` may come next, as \uXXXX. */
static bool any_may_be_coded(const text_rule *rule, const text_cursor *at, int64_t first,
                             int64_t last) {
    if (breadth_at(rule, at) == BREADTH_ANY) return any_may_come(rule, at, first, last);
    if (breadth_at(rule, at) == BREADTH_WIDE)
        return any_may_come(rule, at, max64(first, '~' + 1), last) ||
               any_may_come(rule, at, first, min64(last, ' ' - 1));
    for (int32_t c = (int32_t)first; c <= min64(last, ' ' - 1); c++) {
        if (!may_come(rule, at, c) || memchr(SHORT_MEANINGS, c, sizeof SHORT_MEANINGS - 1))
            continue;
        /* \s has a vertical tab in it, which nobody who writes \s is asking for. */
        if (c != '\v' || !may_come(rule, at, ' ')) return true;
    }
    return false;
}

static bool slash_may_be_escaped(const text_rule *rule, const text_cursor *at) {
    return breadth_at(rule, at) >= BREADTH_WIDE && may_come(rule, at, '/');
}

static bool any_may_be_escaped(const text_rule *rule, const text_cursor *at) {
    for (const char *meaning = SHORT_MEANINGS; *meaning; meaning++)
        if (may_come(rule, at, *meaning)) return true;
    if (!escaping_is_json(rule->escaping) && may_come(rule, at, '\'')) return true;
    return slash_may_be_escaped(rule, at) || any_may_be_coded(rule, at, 0, LAST_CHARACTER);
}

static int64_t character_of_pair(int64_t high, int64_t low) {
    return 0x10000 + (high - FIRST_HIGH) * 0x400 + (low - FIRST_LOW);
}

static bool take_hex_digit(const text_rule *rule, text_cursor *at, uint8_t byte) {
    uint8_t letter = byte | 32;
    if ((byte < '0' || byte > '9') && (letter < 'a' || letter > 'f')) return false;
    at->partial = at->partial << 4 | (uint32_t)(byte <= '9' ? byte - '0' : letter - 'a' + 10);
    at->left--;
    uint32_t units = at->partial << 4 * at->left;
    int64_t first = units & 0xFFFF, last = first + (1 << 4 * at->left) - 1;
    if (at->phase == IN_SECOND_UNIT) {
        first = character_of_pair(units >> 16, max64(first, FIRST_LOW));
        last = character_of_pair(units >> 16, min64(last, LAST_LOW));
        if (at->left == 0) return text_take_character(rule, at, (int32_t)first);
        return any_may_come(rule, at, first, last);
    }
    if (any_may_be_coded(rule, at, first, last))
        return at->left > 0 || text_take_character(rule, at, (int32_t)first);
    if (at->left == 0) at->phase = BEFORE_SECOND_BACKSLASH;
    return any_may_be_coded(rule, at, character_of_pair(max64(first, FIRST_HIGH), FIRST_LOW),
                            character_of_pair(min64(last, FIRST_LOW - 1), LAST_LOW));
}

bool text_take_part(const text_rule *rule, text_cursor *at, uint8_t byte) {
    switch (at->phase) {
    case BETWEEN_CHARACTERS:
        if (byte != '\\') return take_utf8(rule, at, byte);
        at->phase = AFTER_BACKSLASH;
        return any_may_be_escaped(rule, at);
    case AFTER_BACKSLASH: {
        const char *escape = memchr(SHORT_ESCAPES, byte, sizeof SHORT_ESCAPES - 1);
        if (escape) return text_take_character(rule, at, SHORT_MEANINGS[escape - SHORT_ESCAPES]);
        if (byte == '\'')
            return !escaping_is_json(rule->escaping) && text_take_character(rule, at, byte);
        if (byte == '/')
            return slash_may_be_escaped(rule, at) && text_take_character(rule, at, '/');
        at->phase = IN_FIRST_UNIT;
        at->left = 4;
        return byte == 'u' && any_may_be_coded(rule, at, 0, LAST_CHARACTER);
    }
    case BEFORE_SECOND_BACKSLASH: at->phase = BEFORE_SECOND_U; return byte == '\\';
    case BEFORE_SECOND_U:
        at->phase = IN_SECOND_UNIT;
        at->left = 4;
        return byte == 'u';
    case IN_FIRST_UNIT:
    case IN_SECOND_UNIT: return take_hex_digit(rule, at, byte);
    default: return take_utf8(rule, at, byte);
    }
}
