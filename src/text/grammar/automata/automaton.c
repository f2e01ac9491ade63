#include "text/grammar/automata/automaton.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "text/utf8.h"

static int compare_spans(const void *left, const void *right) {
    const span *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

void span_list_sort(workspace *w, span_list *spans) {
    if (spans->count < 2) return;
    workspace_spend(w, 32 * (int64_t)spans->count);
    qsort(spans->items, spans->count, sizeof *spans->items, compare_spans);
    uint32_t kept = 1;
    for (uint32_t i = 1; i < spans->count; i++)
        if (compare_spans(&spans->items[i], &spans->items[kept - 1]) != 0)
            spans->items[kept++] = spans->items[i];
    spans->count = kept;
}

bool span_list_has(span_list sorted, span sought) {
    return sorted.count > 0 &&
           bsearch(&sought, sorted.items, sorted.count, sizeof sought, compare_spans);
}

/* ---- Tabulating ---- */

/* `distances` comes with 0 for the goals and NEVER for the rest. Only `usable` classes are
 * followed, or all if it is NULL. */
static void measure_distances(workspace *w, const automaton *a, const bool *usable,
                              int32_t *distances) {
    uint32_t classes = a->letters.class_count;
    id_list *sources = workspace_allocate(w, a->state_count, sizeof *sources);
    uint32_t *queue = workspace_allocate(w, a->state_count, sizeof *queue), queued = 0;
    for (uint32_t state = 0; state < a->state_count; state++) {
        if (distances[state] == 0) queue[queued++] = state;
        for (uint32_t class = 1; class < classes; class ++) {
            id_list *list = &sources[a->next[state * classes + class]];
            bool is_listed = list->count > 0 && list->items[list->count - 1] == state;
            if (!is_listed && (!usable || usable[class])) LIST_ADD(w, *list, state);
        }
    }
    for (uint32_t done = 0; done < queued; done++) {
        id_list list = sources[queue[done]];
        for (uint32_t i = 0; i < list.count; i++) {
            if (distances[list.items[i]] != NEVER) continue;
            distances[list.items[i]] = distances[queue[done]] + 1;
            queue[queued++] = list.items[i];
        }
    }
}

static const bool *classes_with_plain_characters(workspace *w, const alphabet *letters) {
    bool *has_plain = workspace_allocate(w, letters->class_count, sizeof *has_plain);
    for (uint32_t i = 0; i < letters->interval_count; i++) {
        int32_t c = letters->intervals[i].first;
        while (!character_is_plain(c)) c++;
        if (i + 1 == letters->interval_count || c < letters->intervals[i + 1].first)
            has_plain[letters->intervals[i].class] = true;
    }
    return has_plain;
}

static void study_plain_text(workspace *w, automaton *a) {
    const bool *has_plain = classes_with_plain_characters(w, &a->letters);
    uint32_t classes = a->letters.class_count;
    uint16_t *after = workspace_allocate(w, a->state_count, sizeof *after);
    int32_t *to_refusal = workspace_allocate(w, a->state_count, sizeof *to_refusal);
    for (uint32_t state = STATE_START; state < a->state_count; state++) {
        to_refusal[state] = NEVER;
        after[state] = (uint16_t)automaton_next(a, state, ' ');
        for (uint32_t class = 1; class < classes; class ++)
            if (has_plain[class] && a->next[state * classes + class] != after[state])
                after[state] = STATE_MIXED;
    }
    measure_distances(w, a, has_plain, to_refusal);
    bool *takes_any = workspace_allocate(w, a->state_count, sizeof *takes_any);
    for (uint32_t state = 0; state < a->state_count; state++)
        takes_any[state] = to_refusal[state] == NEVER;
    a->after_plain = workspace_keep(w, after, a->state_count, sizeof *after);
    a->takes_any_plain = workspace_keep(w, takes_any, a->state_count, sizeof *takes_any);
}

typedef struct class_census {
    int32_t size, example;
} class_census;

static const class_census *count_classes(workspace *w, const alphabet *letters) {
    class_census *classes = workspace_allocate(w, letters->class_count, sizeof *classes);
    for (uint32_t i = 0; i < letters->interval_count; i++) {
        interval each = letters->intervals[i];
        bool is_last = i + 1 == letters->interval_count;
        classes[each.class].example = each.first;
        classes[each.class].size +=
            (is_last ? LAST_CHARACTER + 1 : letters->intervals[i + 1].first) - each.first;
    }
    return classes;
}

typedef LIST(int32_t) character_list;

/* `arrivals` has a zero for each state, before and after. */
static breadth study_state(workspace *w, const automaton *a, uint32_t state,
                           const class_census *classes, int32_t *arrivals,
                           character_list *literals) {
    enum { WIDE_CHARACTERS = 0x100000, MAX_BESIDE_LITERALS = 256 };
    uint32_t class_count = a->letters.class_count;
    const uint16_t *next = a->next + (size_t)state * class_count;
    int32_t live = 0, spelled = 0;
    bool stays = a->shortest[state] == 0;
    for (uint32_t class = 1; class < class_count; class ++) {
        stays &= next[class] == state;
        if (next[class] == STATE_DEAD) continue;
        arrivals[next[class]] += classes[class].size;
        live += classes[class].size;
    }
    for (uint32_t class = 1; literals && live <= MAX_BESIDE_LITERALS && class < class_count;
         class ++) {
        int32_t c = classes[class].example, other_case = c ^ ('a' - 'A');
        bool is_pair = arrivals[next[class]] == 2 && c < 128 && isalpha(c) &&
                       automaton_next(a, state, other_case) == next[class];
        if (!is_pair && (arrivals[next[class]] != 1 || c < ' ')) continue;
        LIST_ADD(w, *literals, c);
        if (classes[class].size == 2) LIST_ADD(w, *literals, other_case);
        spelled += classes[class].size;
    }
    for (uint32_t class = 1; class < class_count; class ++) arrivals[next[class]] = 0;
    if (live >= WIDE_CHARACTERS) return stays ? BREADTH_ANY : BREADTH_WIDE;
    return spelled == live ? BREADTH_LITERAL : BREADTH_CLASS;
}

static void study_choices(workspace *w, automaton *a, bool has_literals) {
    const class_census *classes = count_classes(w, &a->letters);
    int32_t *arrivals = workspace_allocate(w, a->state_count, sizeof *arrivals);
    uint8_t *breadths = workspace_allocate(w, a->state_count, sizeof *breadths);
    uint32_t *first = workspace_allocate(w, a->state_count + 1, sizeof *first);
    character_list literals = {0};
    for (uint32_t state = STATE_START; state < a->state_count; state++) {
        breadths[state] =
            (uint8_t)study_state(w, a, state, classes, arrivals, has_literals ? &literals : NULL);
        first[state + 1] = literals.count;
    }
    a->breadths = workspace_keep(w, breadths, a->state_count, sizeof *breadths);
    a->literals = workspace_keep(w, literals.items, literals.count, sizeof *a->literals);
    a->first_literal = workspace_keep(w, first, a->state_count + 1, sizeof *first);
}

static void take_digest(automaton *a) {
    XXH128_hash_t parts[] = {
        XXH3_128bits(a->letters.intervals, a->letters.interval_count * sizeof(interval)),
        XXH3_128bits(a->next, (size_t)a->state_count * a->letters.class_count * sizeof *a->next),
        XXH3_128bits(a->shortest, a->state_count * sizeof *a->shortest),
    };
    XXH128_hash_t whole = XXH3_128bits(parts, sizeof parts);
    a->digest[0] = whole.low64;
    a->digest[1] = whole.high64;
}

const automaton *automaton_explore(workspace *w, const machine *source) {
    alphabet letters = source->letters;
    if (letters.class_count > UINT16_MAX) workspace_fail(w, "it has too many different characters");
    int32_t *examples = workspace_allocate(w, letters.class_count, sizeof *examples);
    for (uint32_t i = 0; i < letters.interval_count; i++)
        examples[letters.intervals[i].class] = letters.intervals[i].first;

    key_table states = {0};
    key_table_add(w, &states, NULL, 0); /* STATE_DEAD */
    key_table_add(w, &states, source->start, source->state_size);
    LIST(uint16_t) next = {0};
    LIST(int32_t) shortest = {0};
    for (uint32_t state = 0; state < states.entries.count; state++) {
        if (states.entries.count > AUTOMATON_MAX_STATES)
            workspace_fail(w, "it needs more than %d states", AUTOMATON_MAX_STATES);
        const void *from = states.entries.items[state].key;
        bool accepts = state != STATE_DEAD && source->accepts(source->context, from);
        LIST_ADD(w, shortest, accepts ? 0 : NEVER);
        for (uint32_t class = 0; class < letters.class_count; class ++) {
            uint64_t to[MACHINE_MAX_STATE_BYTES / sizeof(uint64_t)];
            bool is_live = state != STATE_DEAD && class != 0 &&
                           source->step(source->context, memcpy(to, from, source->state_size),
                                        examples[class]);
            LIST_ADD(w, next, is_live ? key_table_add(w, &states, to, source->state_size) : 0);
        }
    }

    automaton a = {.letters = letters, .state_count = shortest.count, .next = next.items};
    measure_distances(w, &a, NULL, shortest.items);
    for (uint32_t i = 0; i < next.count; i++) {
        int32_t distance = shortest.items[next.items[i]];
        if (distance == NEVER)
            next.items[i] = STATE_DEAD;
        else if (distance > a.farthest)
            a.farthest = distance;
    }
    for (int32_t c = 0; c < 128; c++)
        a.ascii_classes[c] = (uint16_t)letters.intervals[alphabet_find(&letters, c)].class;
    a.letters.intervals =
        workspace_keep(w, letters.intervals, letters.interval_count, sizeof(interval));
    a.next = workspace_keep(w, next.items, next.count, sizeof *a.next);
    a.shortest = workspace_keep(w, shortest.items, shortest.count, sizeof *a.shortest);
    study_plain_text(w, &a);
    study_choices(w, &a, !source->has_no_literals);
    take_digest(&a);
    return workspace_keep(w, &a, 1, sizeof a);
}

bool automaton_matches(const automaton *a, span text) {
    uint32_t state = STATE_START;
    for (size_t at = 0; at < text.length; at += utf8_length(text.bytes[at]))
        state = automaton_next(a, state, utf8_character(text.bytes + at));
    return a->shortest[state] == 0;
}

/* ---- Two automata side by side ---- */

typedef struct pairing {
    const automaton *a, *b;
    bool b_accepts;
} pairing;

static bool step_pair(void *context, void *state, int32_t character) {
    const pairing *p = context;
    uint32_t *states = state;
    states[0] = automaton_next(p->a, states[0], character);
    states[1] = automaton_next(p->b, states[1], character);
    return states[0] != STATE_DEAD && (states[1] != STATE_DEAD || !p->b_accepts);
}

static bool pair_accepts(void *context, const void *state) {
    const pairing *p = context;
    const uint32_t *states = state;
    return p->a->shortest[states[0]] == 0 && (p->b->shortest[states[1]] == 0) == p->b_accepts;
}

static bool has_literals(const automaton *a) { return a->first_literal[a->state_count] > 0; }

static const automaton *explore_pair(workspace *w, pairing p) {
    uint32_t start[2] = {STATE_START, STATE_START};
    return automaton_explore(w, &(machine){alphabet_join(w, p.a->letters, p.b->letters), start,
                                           sizeof start, &p, step_pair, pair_accepts,
                                           !has_literals(p.a) && !has_literals(p.b)});
}

const automaton *automaton_intersect(workspace *w, const automaton *a, const automaton *b) {
    return explore_pair(w, (pairing){a, b, true});
}

const automaton *automaton_subtract(workspace *w, const automaton *a, const automaton *b) {
    return explore_pair(w, (pairing){a, b, false});
}

/* ---- Any text but some words ---- */

/* The sorted words that begin with the `depth` bytes read; all zero once none does. */
typedef struct word_range {
    uint32_t first, end, depth;
} word_range;

static bool word_goes_on_with(span word, uint32_t depth, int32_t character) {
    return word.length > depth && utf8_character(word.bytes + depth) == character;
}

static bool step_words(void *context, void *state, int32_t character) {
    const span *words = context;
    word_range *range = state;
    uint32_t first = range->first;
    while (first < range->end && !word_goes_on_with(words[first], range->depth, character)) first++;
    uint32_t end = first;
    while (end < range->end && word_goes_on_with(words[end], range->depth, character)) end++;
    if (first == end)
        *range = (word_range){0};
    else
        *range = (word_range){
            first, end, range->depth + (uint32_t)utf8_length(words[first].bytes[range->depth])};
    return true;
}

static bool is_no_word(void *context, const void *state) {
    const span *words = context;
    const word_range *range = state;
    return range->first == range->end || words[range->first].length != range->depth;
}

const automaton *automaton_other_than(workspace *w, span_list words) {
    span_list sorted = {0};
    for (uint32_t i = 0; i < words.count; i++) LIST_ADD(w, sorted, words.items[i]);
    span_list_sort(w, &sorted);
    alphabet letters = alphabet_of_words(w, sorted.items, sorted.count);
    for (uint32_t i = 0; i < sorted.count; i++)
        workspace_spend(w, (int64_t)sorted.items[i].length * letters.class_count);
    word_range start = {0, sorted.count, 0};
    return automaton_explore(
        w, &(machine){letters, &start, sizeof start, sorted.items, step_words, is_no_word, true});
}

/* ---- Text before a marker. The state is how many of its bytes the text ends with ---- */

static uint32_t match_byte(const span *marker, uint32_t matched, char byte) {
    for (uint32_t kept = matched + 1; kept-- > 0;)
        if (marker->bytes[kept] == byte &&
            memcmp(marker->bytes, marker->bytes + matched - kept, kept) == 0)
            return kept + 1;
    return 0;
}

static bool stays_short_of(const span *marker, uint32_t *matched, span text) {
    for (size_t i = 0; i < text.length; i++) {
        *matched = match_byte(marker, *matched, text.bytes[i]);
        if (*matched == marker->length) return false;
    }
    return true;
}

static bool step_marker(void *context, void *state, int32_t character) {
    uint8_t bytes[4];
    size_t length = (size_t)utf8proc_encode_char(character, bytes);
    return stays_short_of(context, state, (span){(const char *)bytes, length});
}

static bool marker_may_follow(void *context, const void *state) {
    const span *marker = context;
    uint32_t matched = *(const uint32_t *)state;
    return stays_short_of(marker, &matched, (span){marker->bytes, marker->length - 1});
}

const automaton *automaton_before(workspace *w, span marker) {
    enum { MAX_MARKER_BYTES = 256 };
    if (marker.length == 0 || marker.length > MAX_MARKER_BYTES)
        workspace_fail(w, "a marker must have from 1 to %d bytes", MAX_MARKER_BYTES);
    uint32_t start = 0;
    return automaton_explore(w, &(machine){alphabet_of_words(w, &marker, 1), &start, sizeof start,
                                           &marker, step_marker, marker_may_follow, true});
}
