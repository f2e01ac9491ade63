/* A pattern's text to its tree. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "text/grammar/automata/regex.h"
#include "text/utf8.h"

enum { MAX_NESTING = 100, MAX_COUNT = 1 << 30, NOT_ONE_CHARACTER = -1 };

typedef struct parser {
    workspace *w;
    const char *at, *end;
    int depth;
    bool ignores_case, dot_takes_all;
    LIST(interval) categories; /* Unicode's general categories, once a \p needs them */
} parser;

static bool take(parser *p, const char *text) {
    size_t length = strlen(text);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, text, length) != 0) return false;
    p->at += length;
    return true;
}

static bool next_is_one_of(const parser *p, const char *bytes) {
    return p->at < p->end && *p->at && strchr(bytes, *p->at);
}

static int32_t take_character(parser *p) {
    if (p->at == p->end) workspace_fail(p->w, "it ends too soon");
    int32_t character = utf8_character(p->at);
    p->at += utf8_length(*p->at);
    return character;
}

/* ---- Sets of characters ---- */

static int compare_ranges(const void *a, const void *b) {
    return ((const character_range *)a)->first - ((const character_range *)b)->first;
}

static character_set merged(workspace *w, character_set set) {
    if (set.count < 2) return set;
    workspace_spend(w, 16 * (int64_t)set.count);
    qsort(set.items, set.count, sizeof *set.items, compare_ranges);
    uint32_t last = 0;
    for (uint32_t i = 1; i < set.count; i++) {
        if (set.items[i].first > set.items[last].last + 1)
            set.items[++last] = set.items[i];
        else if (set.items[i].last > set.items[last].last)
            set.items[last].last = set.items[i].last;
    }
    set.count = last + 1;
    return set;
}

/* `ranges` are sorted, with no overlaps. */
static void add_ranges(workspace *w, character_set *set, const character_range *ranges,
                       size_t count, bool inverted) {
    int32_t gap = 0;
    for (size_t i = 0; i < count; i++) {
        if (!inverted)
            LIST_ADD(w, *set, ranges[i]);
        else if (ranges[i].first > gap)
            LIST_ADD(w, *set, {gap, ranges[i].first - 1});
        gap = ranges[i].last + 1;
    }
    if (inverted && gap <= LAST_CHARACTER) LIST_ADD(w, *set, {gap, LAST_CHARACTER});
}

static void add_other_cases(parser *p, character_set *set) {
    enum { LAST_CASED = 0x1E943 };
    for (uint32_t i = 0, count = set->count; i < count; i++) {
        character_range range = set->items[i];
        for (int32_t c = range.first; c <= range.last && c <= LAST_CASED; c++) {
            workspace_spend(p->w, 2);
            int32_t other = utf8proc_tolower(c) != c ? utf8proc_tolower(c) : utf8proc_toupper(c);
            /* Engines disagree about the few letters, such as the Kelvin sign, that cross over. */
            if ((other < range.first || other > range.last) && (other < 128) == (c < 128))
                LIST_ADD(p->w, *set, {other, other});
        }
    }
}

regex *regex_new(workspace *w, regex_kind kind) {
    regex *made = workspace_allocate(w, 1, sizeof *made);
    made->kind = kind;
    return made;
}

regex *regex_of_set(workspace *w, character_set set, bool inverted) {
    set = merged(w, set);
    regex *made = regex_new(w, REGEX_SET);
    add_ranges(w, &made->set, set.items, set.count, inverted);
    return made;
}

static regex *set_regex(parser *p, character_set set, bool inverted) {
    if (p->ignores_case) add_other_cases(p, &set);
    return regex_of_set(p->w, set, inverted);
}

static void list_categories(parser *p) {
    workspace_spend(p->w, LAST_CHARACTER / 2);
    uint32_t last = UINT32_MAX;
    for (int32_t c = 0; c <= LAST_CHARACTER; c++) {
        uint32_t category = utf8proc_category(c);
        if (category != last) LIST_ADD(p->w, p->categories, {c, category});
        last = category;
    }
}

static span short_category_name(span name) {
    static const char *const NAMES[][2] = {
        {"Letter", "L"},
        {"Lowercase_Letter", "Ll"},
        {"Uppercase_Letter", "Lu"},
        {"Mark", "M"},
        {"Number", "N"},
        {"Decimal_Number", "Nd"},
        {"digit", "Nd"},
        {"Punctuation", "P"},
        {"Symbol", "S"},
        {"Separator", "Z"},
    };
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strlen(NAMES[i][0]) == name.length && memcmp(NAMES[i][0], name.bytes, name.length) == 0)
            return (span){NAMES[i][1], strlen(NAMES[i][1])};
    return name;
}

/* After \p or \P. */
static void add_category(parser *p, character_set *set, bool inverted) {
    bool has_braces = take(p, "{");
    span name = {p->at, 0};
    do take_character(p);
    while (has_braces && !next_is_one_of(p, "}"));
    name.length = (size_t)(p->at - name.bytes);
    p->at += has_braces;
    name = short_category_name(name);

    if (p->categories.count == 0) list_categories(p);
    workspace_spend(p->w, p->categories.count);
    character_set members = {0};
    for (uint32_t i = 0; i < p->categories.count && name.length <= 2; i++) {
        const interval *run = &p->categories.items[i];
        int32_t last = i + 1 < p->categories.count ? run[1].first - 1 : LAST_CHARACTER;
        if (memcmp(utf8proc_category_string(run->first), name.bytes, name.length) == 0)
            LIST_ADD(p->w, members, {run->first, last});
    }
    if (members.count == 0)
        workspace_fail(p->w, "\\p{%.*s} is not supported; general categories such as \\p{Lu} are",
                       (int)name.length, name.bytes);
    add_ranges(p->w, set, members.items, members.count, inverted);
}

/* ---- Escapes ---- */

static int32_t take_hex(parser *p, int fewest, int most) {
    int32_t value = 0;
    int digits = 0;
    for (; digits < most && next_is_one_of(p, "0123456789abcdefABCDEF"); digits++, p->at++)
        value = value * 16 + (*p->at <= '9' ? *p->at - '0' : (*p->at | 32) - 'a' + 10);
    if (digits < fewest || value > LAST_CHARACTER)
        workspace_fail(p->w, "it has a bad hexadecimal escape");
    return value;
}

static int32_t take_code(parser *p, int digits) {
    if (!take(p, "{")) return take_hex(p, digits, digits);
    int32_t value = take_hex(p, 1, 6);
    if (!take(p, "}")) workspace_fail(p->w, "it has a bad hexadecimal escape");
    return value;
}

static int32_t take_unicode_escape(parser *p) {
    int32_t high = take_code(p, 4);
    const char *after = p->at;
    if (high >> 10 == 0xD800 >> 10 && take(p, "\\u")) {
        int32_t low = take_code(p, 4);
        if (low >> 10 == 0xDC00 >> 10) return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
    }
    p->at = after;
    return high;
}

/* After a backslash. Gives the character, or adds a class of them to `set`. */
static int32_t take_escape(parser *p, character_set *set) {
    static const character_range DIGITS[] = {{'0', '9'}};
    static const character_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const character_range SPACES[] = {
        {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
        {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF},
    };
    int32_t c = take_character(p);
    switch (c) {
    case 'd':
    case 'D': add_ranges(p->w, set, DIGITS, COUNT_OF(DIGITS), c == 'D'); return NOT_ONE_CHARACTER;
    case 'w':
    case 'W': add_ranges(p->w, set, WORD, COUNT_OF(WORD), c == 'W'); return NOT_ONE_CHARACTER;
    case 's':
    case 'S': add_ranges(p->w, set, SPACES, COUNT_OF(SPACES), c == 'S'); return NOT_ONE_CHARACTER;
    case 'p':
    case 'P': add_category(p, set, c == 'P'); return NOT_ONE_CHARACTER;
    case 'b': return '\b';
    case 'f': return '\f';
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    case 'v': return '\v';
    case 'x': return take_code(p, 2);
    case 'u': return take_unicode_escape(p);
    default: break;
    }
    if (c == '0' && !next_is_one_of(p, "0123456789")) return 0;
    if (c == 'c' && p->at < p->end && (*p->at | 32) >= 'a' && (*p->at | 32) <= 'z')
        return *p->at++ % 32;
    if (c == 'k' || (c >= '0' && c <= '9'))
        workspace_fail(p->w, "back-references and octal escapes are not supported");
    if ((c | 32) >= 'a' && (c | 32) <= 'z') workspace_fail(p->w, "\\%c is not supported", c);
    return c;
}

static int32_t take_member(parser *p, character_set *set) {
    return take(p, "\\") ? take_escape(p, set) : take_character(p);
}

/* ---- The tree ---- */

static regex *parse_class(parser *p) {
    bool inverted = take(p, "^");
    character_set set = {0};
    while (!take(p, "]")) {
        if (p->at == p->end) workspace_fail(p->w, "a [ is not closed");
        if (take(p, "[:alpha:]") || take(p, "[:alnum:]") || take(p, "[:digit:]") ||
            take(p, "[:upper:]") || take(p, "[:lower:]") || take(p, "[:space:]") ||
            take(p, "[:punct:]") || take(p, "[:xdigit:]"))
            workspace_fail(p->w, "POSIX classes such as [:alpha:] are not supported");
        int32_t first = take_member(p, &set), last = first;
        if (first == NOT_ONE_CHARACTER) continue;
        if (p->end - p->at >= 2 && p->at[1] != ']' && take(p, "-")) last = take_member(p, &set);
        if (last == NOT_ONE_CHARACTER) { /* as in [+-\d] */
            LIST_ADD(p->w, set, {'-', '-'});
            last = first;
        }
        if (last < first) workspace_fail(p->w, "a range in [] runs backwards");
        LIST_ADD(p->w, set, {first, last});
    }
    return set_regex(p, set, inverted);
}

static regex *parse_choice(parser *p);

static regex *parse_group(parser *p) {
    regex *look = NULL;
    if (take(p, "?=")) {
        look = regex_new(p->w, REGEX_AHEAD);
    } else if (take(p, "?!")) {
        look = regex_new(p->w, REGEX_NOT_AHEAD);
    } else if (take(p, "?<=") || take(p, "?<!")) {
        workspace_fail(p->w, "lookbehind is not supported");
    } else if (take(p, "?P=")) {
        workspace_fail(p->w, "back-references are not supported");
    } else if (take(p, "?<") || take(p, "?P<")) {
        while (take_character(p) != '>') continue;
    } else if (!take(p, "?:") && take(p, "?")) {
        workspace_fail(p->w, "this kind of (? group is not supported");
    }
    if (++p->depth > MAX_NESTING)
        workspace_fail(p->w, "groups nest more than %d deep", MAX_NESTING);
    regex *inner = parse_choice(p);
    p->depth--;
    if (!take(p, ")")) workspace_fail(p->w, "a ( is not closed");
    if (!look) return inner;
    LIST_ADD(p->w, look->children, inner);
    return look;
}

static regex *parse_atom(parser *p) {
    static const character_range LINE_ENDS[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    if (take(p, "(")) return parse_group(p);
    if (take(p, "[")) return parse_class(p);
    if (take(p, "^") || take(p, "\\A")) return regex_new(p->w, REGEX_START);
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z")) return regex_new(p->w, REGEX_END);
    if (take(p, "\\b") || take(p, "\\B")) workspace_fail(p->w, "word boundaries are not supported");
    if (next_is_one_of(p, "*+?")) workspace_fail(p->w, "a %c has nothing to repeat", *p->at);
    character_set set = {0};
    if (take(p, ".")) {
        add_ranges(p->w, &set, LINE_ENDS, p->dot_takes_all ? 0 : COUNT_OF(LINE_ENDS), false);
        return set_regex(p, set, true);
    }
    int32_t character = take_member(p, &set);
    if (character != NOT_ONE_CHARACTER) LIST_ADD(p->w, set, {character, character});
    return set_regex(p, set, false);
}

static int32_t take_count(parser *p) {
    int64_t count = REGEX_UNBOUNDED;
    for (; next_is_one_of(p, "0123456789"); p->at++)
        count = min64(max64(count, 0) * 10 + (*p->at - '0'), MAX_COUNT);
    return (int32_t)count;
}

/* A brace that opens no count is an ordinary character. */
static bool take_quantifier(parser *p, int32_t *min, int32_t *max) {
    const char *start = p->at;
    if (next_is_one_of(p, "*+?")) {
        *min = *p->at == '+';
        *max = *p->at++ == '?' ? 1 : REGEX_UNBOUNDED;
        return true;
    }
    if (!take(p, "{")) return false;
    *min = take_count(p);
    *max = take(p, ",") ? take_count(p) : *min;
    if ((*min == REGEX_UNBOUNDED && *max == REGEX_UNBOUNDED) || !take(p, "}")) {
        p->at = start;
        return false;
    }
    if (*min == REGEX_UNBOUNDED) *min = 0;
    if (*max != REGEX_UNBOUNDED && *max < *min) workspace_fail(p->w, "a count runs backwards");
    return true;
}

static regex *parse_repeat(parser *p) {
    regex *atom = parse_atom(p);
    int32_t min, max;
    if (!take_quantifier(p, &min, &max)) return atom;
    regex *repeat = regex_new(p->w, REGEX_REPEAT);
    repeat->min = min;
    repeat->max = max;
    LIST_ADD(p->w, repeat->children, atom);
    take(p, "?"); /* laziness changes which match is found, not whether one is */
    if (take_quantifier(p, &min, &max))
        workspace_fail(p->w, "possessive and doubled quantifiers are not supported");
    return repeat;
}

static regex *parse_choice(parser *p) {
    regex *choice = regex_new(p->w, REGEX_CHOICE);
    do {
        regex *sequence = regex_new(p->w, REGEX_SEQUENCE);
        while (p->at < p->end && !next_is_one_of(p, "|)"))
            LIST_ADD(p->w, sequence->children, parse_repeat(p));
        LIST_ADD(p->w, choice->children, sequence);
    } while (take(p, "|"));
    return choice;
}

regex *regex_parse(workspace *w, span pattern) {
    if (utf8_valid_length(pattern.bytes, pattern.length) != pattern.length)
        workspace_fail(w, "it is not valid UTF-8");
    parser p = {.w = w, .at = pattern.bytes, .end = pattern.bytes + pattern.length};
    bool has_both_flags = take(&p, "(?is)") || take(&p, "(?si)");
    p.ignores_case = has_both_flags || take(&p, "(?i)");
    p.dot_takes_all = has_both_flags || take(&p, "(?s)");
    regex *tree = parse_choice(&p);
    if (p.at < p.end) workspace_fail(w, "a ) has no (");
    return tree;
}
