/* Dividing the characters into classes. */
#include "text/grammar/automata/automaton.h"
#include "text/utf8.h"

typedef LIST(interval) interval_list;

/* Of two intervals that start together, the later stands. */
static void add_interval(workspace *w, interval_list *list, int32_t first, uint32_t class) {
    if (first > LAST_CHARACTER) return;
    if (list->count > 0 && list->items[list->count - 1].first == first) list->count--;
    if (list->count > 0 && list->items[list->count - 1].class == class) return;
    LIST_ADD(w, *list, {first, class});
}

static alphabet without_surrogates(workspace *w, interval_list list) {
    static const interval TEXT[] = {{0, 1}, {0xD800, 0}, {0xE000, 1}};
    return alphabet_join(w, (alphabet){list.items, list.count, 0}, (alphabet){TEXT, 3, 2});
}

alphabet alphabet_of_set(workspace *w, character_set set) {
    interval_list list = {0};
    add_interval(w, &list, 0, 1);
    for (uint32_t i = 0; i < set.count; i++) {
        add_interval(w, &list, set.items[i].first, 2);
        add_interval(w, &list, set.items[i].last + 1, 1);
    }
    return without_surrogates(w, list);
}

alphabet alphabet_of_words(workspace *w, const span *words, size_t count) {
    id_list characters = {0};
    for (size_t i = 0; i < count; i++)
        for (size_t at = 0; at < words[i].length; at += utf8_length(words[i].bytes[at]))
            LIST_ADD(w, characters, (uint32_t)utf8_character(words[i].bytes + at));
    workspace_spend(w, 16 * (int64_t)characters.count);
    id_list_sort(&characters);
    interval_list list = {0};
    add_interval(w, &list, 0, 1);
    for (uint32_t i = 0; i < characters.count; i++) {
        add_interval(w, &list, (int32_t)characters.items[i], 2 + i);
        add_interval(w, &list, (int32_t)characters.items[i] + 1, 1);
    }
    return without_surrogates(w, list);
}

static int32_t end_of(const alphabet *letters, uint32_t index) {
    return index + 1 < letters->interval_count ? letters->intervals[index + 1].first
                                               : LAST_CHARACTER + 1;
}

alphabet alphabet_join(workspace *w, alphabet a, alphabet b) {
    key_table pairs = {0};
    key_table_add(w, &pairs, NULL, 0); /* class 0 */
    interval_list list = {0};
    uint32_t i = 0, j = 0;
    for (int32_t first = 0; i < a.interval_count && j < b.interval_count;) {
        uint32_t pair[2] = {a.intervals[i].class, b.intervals[j].class};
        add_interval(w, &list, first,
                     pair[0] && pair[1] ? key_table_add(w, &pairs, pair, sizeof pair) : 0);
        int32_t a_end = end_of(&a, i), b_end = end_of(&b, j);
        first = a_end < b_end ? a_end : b_end;
        i += a_end == first;
        j += b_end == first;
    }
    return (alphabet){list.items, list.count, pairs.entries.count};
}
