/* A pattern's tree to an automaton, by way of a graph whose sets of places are the states.
 *
 * A lookahead makes a place of its own kind, a guard, which holds two such sets and steps both:
 * one for the lookahead, one for the rest of the pattern. It dissolves once the lookahead is
 * decided. */
#include "text/grammar/automata/regex.h"

#include <string.h>

enum { MAX_GUARD_NESTING = 64 };

typedef enum place_kind {
    PLACE_END,      /* accepts, and takes nothing more */
    PLACE_ANYTHING, /* accepts, whatever follows */
    PLACE_SET,      /* takes a character of `set`, then `next` */
    PLACE_FORK,     /* `next` or `other` */
    PLACE_START,    /* `next`, if nothing has been read */
    PLACE_LOOK,     /* `next`, if `other` matches */
    PLACE_GUARD,    /* the same under way: `next` and `other` number sets of places */
} place_kind;

/* The first two places, and the first two sets of places. */
enum { THE_END, ANYTHING };
enum { NO_PLACES, JUST_ANYTHING };

typedef struct place {
    place_kind kind;
    bool is_negated;
    uint32_t next, other;
    const character_set *set;
    uint32_t visit;
} place;

typedef struct graph {
    workspace *w;
    LIST(place) places;
    key_table sets, guards, calls, character_sets;
    id_list guard_places; /* [guards] */
    id_list call_places;  /* [calls] */
    alphabet letters;
    id_list found, to_visit; /* stacks that nested calls share */
    uint32_t visit;
    int nesting;
} graph;

static uint32_t add_place(graph *g, place added) {
    LIST_ADD(g->w, g->places, added);
    return g->places.count - 1;
}

static uint32_t add_fork(graph *g, uint32_t next, uint32_t other) {
    return add_place(g, (place){.kind = PLACE_FORK, .next = next, .other = other});
}

static uint32_t add_regex(graph *g, const regex *r, uint32_t next);

static uint32_t add_repeat(graph *g, const regex *r, uint32_t next) {
    const regex *child = r->children.items[0];
    uint32_t first = next;
    int32_t copies = r->min;
    if (r->max == REGEX_UNBOUNDED) {
        uint32_t loop = add_fork(g, next, next), body = add_regex(g, child, loop);
        g->places.items[loop].other = body;
        first = copies > 0 ? body : loop;
        copies--;
    }
    for (int32_t i = r->min; i < r->max; i++) first = add_fork(g, next, add_regex(g, child, first));
    for (int32_t i = 0; i < copies; i++) first = add_regex(g, child, first);
    return first;
}

/* A call that comes round again, with the same `next`, closes a loop. */
static uint32_t add_call(graph *g, const regex *r, uint32_t next) {
    uintptr_t key[] = {(uintptr_t)r, next};
    uint32_t id = key_table_add(g->w, &g->calls, key, sizeof key);
    if (id < g->call_places.count) return g->call_places.items[id];
    uint32_t entry = add_fork(g, next, next);
    LIST_ADD(g->w, g->call_places, entry);
    uint32_t body = add_regex(g, r->children.items[0], next);
    g->places.items[entry].next = g->places.items[entry].other = body;
    return entry;
}

/* Gives the place where `r` begins; after it comes `next`. */
static uint32_t add_regex(graph *g, const regex *r, uint32_t next) {
    workspace_spend(g->w, 2);
    uint32_t first = next, known = g->character_sets.entries.count;
    switch (r->kind) {
    case REGEX_SET:
        if (key_table_add(g->w, &g->character_sets, r->set.items,
                          r->set.count * sizeof *r->set.items) == known)
            g->letters = alphabet_join(g->w, g->letters, alphabet_of_set(g->w, r->set));
        return add_place(g, (place){.kind = PLACE_SET, .next = next, .set = &r->set});
    case REGEX_SEQUENCE:
        for (uint32_t i = r->children.count; i-- > 0;)
            first = add_regex(g, r->children.items[i], first);
        return first;
    case REGEX_CHOICE:
        first = add_regex(g, r->children.items[0], next);
        for (uint32_t i = 1; i < r->children.count; i++)
            first = add_fork(g, first, add_regex(g, r->children.items[i], next));
        return first;
    case REGEX_REPEAT: return add_repeat(g, r, next);
    case REGEX_CALL: return add_call(g, r, next);
    case REGEX_START: return add_place(g, (place){.kind = PLACE_START, .next = next});
    case REGEX_END:
        if (next == THE_END || next == ANYTHING) return THE_END;
        return add_place(g, (place){.kind = PLACE_LOOK, .next = next, .other = THE_END});
    default:
        return add_place(g, (place){.kind = PLACE_LOOK,
                                    .is_negated = r->kind == REGEX_NOT_AHEAD,
                                    .next = next,
                                    .other = add_regex(g, r->children.items[0], ANYTHING)});
    }
}

/* ---- Sets of places ---- */

static id_list places_of(const graph *g, uint32_t set) {
    const table_entry *entry = &g->sets.entries.items[set];
    return (id_list){.items = (uint32_t *)entry->key, .count = entry->length / sizeof(uint32_t)};
}

/* Makes a set of what has been found since `base`. */
static uint32_t close_set(graph *g, uint32_t base) {
    if (g->found.count == base) return NO_PLACES;
    id_list places = {.items = g->found.items + base, .count = g->found.count - base};
    g->found.count = base;
    workspace_spend(g->w, 8 * (int64_t)places.count);
    id_list_sort(&places);
    if (places.items[0] == ANYTHING || (places.count > 1 && places.items[1] == ANYTHING))
        return JUST_ANYTHING;
    return key_table_add(g->w, &g->sets, places.items, places.count * sizeof *places.items);
}

static void find_guarded(graph *g, bool is_negated, uint32_t look, uint32_t rest) {
    if (rest == NO_PLACES) return;
    if (look == NO_PLACES || look == JUST_ANYTHING) {
        if ((look == JUST_ANYTHING) == is_negated) return;
        id_list places = places_of(g, rest);
        for (uint32_t i = 0; i < places.count; i++) LIST_ADD(g->w, g->found, places.items[i]);
        return;
    }
    uint32_t key[] = {is_negated, look, rest};
    uint32_t guard = key_table_add(g->w, &g->guards, key, sizeof key);
    if (guard == g->guard_places.count)
        LIST_ADD(g->w, g->guard_places,
                 add_place(g, (place){PLACE_GUARD, is_negated, .next = rest, .other = look}));
    LIST_ADD(g->w, g->found, g->guard_places.items[guard]);
}

static void nest(graph *g) {
    if (++g->nesting > MAX_GUARD_NESTING)
        workspace_fail(g->w, "a lookahead or $ inside a repetition is too involved");
}

static uint32_t set_from(graph *g, uint32_t first, bool at_start);

/* Finds the places that wait for a character, or accept, from `first` on. */
static void find_from(graph *g, uint32_t first, bool at_start, uint32_t visit) {
    uint32_t base = g->to_visit.count;
    LIST_ADD(g->w, g->to_visit, first);
    while (g->to_visit.count > base) {
        uint32_t id = g->to_visit.items[--g->to_visit.count];
        place here = g->places.items[id];
        workspace_spend(g->w, 1);
        if (here.visit == visit) continue;
        g->places.items[id].visit = visit;
        if (here.kind == PLACE_FORK) {
            LIST_ADD(g->w, g->to_visit, here.next);
            LIST_ADD(g->w, g->to_visit, here.other);
        } else if (here.kind == PLACE_START) {
            if (at_start) LIST_ADD(g->w, g->to_visit, here.next);
        } else if (here.kind == PLACE_LOOK) {
            uint32_t look = set_from(g, here.other, at_start);
            find_guarded(g, here.is_negated, look, set_from(g, here.next, at_start));
        } else {
            LIST_ADD(g->w, g->found, id);
        }
    }
}

static uint32_t set_from(graph *g, uint32_t first, bool at_start) {
    uint32_t base = g->found.count;
    nest(g);
    find_from(g, first, at_start, ++g->visit);
    g->nesting--;
    return close_set(g, base);
}

static bool set_has(const character_set *set, int32_t character) {
    uint32_t low = 0, high = set->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (set->items[middle].last < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->count && set->items[low].first <= character;
}

static uint32_t set_after(graph *g, uint32_t set, int32_t character) {
    if (set == JUST_ANYTHING) return set;
    uint32_t base = g->found.count, visit = ++g->visit;
    id_list places = places_of(g, set);
    workspace_spend(g->w, places.count);
    nest(g);
    for (uint32_t i = 0; i < places.count; i++) {
        place here = g->places.items[places.items[i]];
        if (here.kind == PLACE_SET && set_has(here.set, character)) {
            find_from(g, here.next, false, visit);
        } else if (here.kind == PLACE_GUARD) {
            uint32_t rest = set_after(g, here.next, character);
            if (rest != NO_PLACES)
                find_guarded(g, here.is_negated, set_after(g, here.other, character), rest);
        }
    }
    g->nesting--;
    return close_set(g, base);
}

static bool step(void *context, void *state, int32_t character) {
    uint32_t *set = state;
    *set = set_after(context, *set, character);
    return *set != NO_PLACES;
}

static bool accepts(void *context, const void *state) {
    const graph *g = context;
    id_list places = places_of(g, *(const uint32_t *)state);
    workspace_spend(g->w, places.count);
    for (uint32_t i = 0; i < places.count; i++) {
        const place *here = &g->places.items[places.items[i]];
        if (here->kind == PLACE_END || here->kind == PLACE_ANYTHING) return true;
        if (here->kind == PLACE_GUARD && accepts(context, &here->next) &&
            accepts(context, &here->other) != here->is_negated)
            return true;
    }
    return false;
}

const automaton *regex_compile(workspace *w, const regex *tree, bool anywhere) {
    graph g = {.w = w, .letters = alphabet_of_set(w, (character_set){0})};
    add_place(&g, (place){.kind = PLACE_END});
    uint32_t anything = add_place(&g, (place){.kind = PLACE_ANYTHING});
    key_table_add(w, &g.sets, NULL, 0);
    key_table_add(w, &g.sets, &anything, sizeof anything);

    uint32_t first = add_regex(&g, tree, anywhere ? ANYTHING : THE_END);
    if (anywhere) first = add_regex(&g, regex_parse(w, (span){"[^]*", 4}), first);
    uint32_t start = set_from(&g, first, true);
    return automaton_explore(w,
                             &(machine){g.letters, &start, sizeof start, &g, step, accepts, false});
}

count_range regex_take_length(regex *tree, bool anywhere) {
    const count_range any = {0, UNLIMITED};
    if (tree->children.count != 1) return any;
    regex **first = tree->children.items[0]->children.items;
    size_t count = tree->children.items[0]->children.count;
    bool is_anchored =
        count >= 2 && first[0]->kind == REGEX_START && first[count - 1]->kind == REGEX_END;
    if (anywhere && !is_anchored) return any;
    regex *repeat = NULL;
    int32_t singles = 0;
    for (size_t i = is_anchored; i < count - is_anchored; i++) {
        if (first[i]->kind == REGEX_SET)
            singles++;
        else if (!repeat && first[i]->kind == REGEX_REPEAT &&
                 first[i]->children.items[0]->kind == REGEX_SET)
            repeat = first[i];
        else
            return any;
    }
    if (!repeat || repeat->max == REGEX_UNBOUNDED) return any;
    count_range length = {singles + repeat->min, singles + repeat->max};
    repeat->min = 0;
    repeat->max = REGEX_UNBOUNDED;
    return length;
}
