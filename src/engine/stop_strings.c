#include "engine/stop_strings.h"

#include <stdlib.h>
#include <string.h>

/* How much of the string is matched once `byte` follows a match of its first `matched` bytes. */
static int32_t advance(const stop_pattern *s, int32_t matched, char byte) {
    while (matched > 0 && s->text[matched] != byte) matched = s->borders[matched - 1];
    return matched + (s->text[matched] == byte);
}

bool stop_set_add(stop_set *set, const char *text) {
    if (!*text) return true;
    stop_pattern *strings = realloc(set->strings, ((size_t)set->count + 1) * sizeof *strings);
    if (!strings) return false;
    set->strings = strings;
    size_t length = strlen(text);
    stop_pattern added = {text, (int32_t)length, calloc(length, sizeof *added.borders)};
    if (!added.borders) return false;
    for (size_t i = 1; i < length; i++)
        added.borders[i] = advance(&added, added.borders[i - 1], text[i]);
    strings[set->count++] = added;
    return true;
}

void stop_set_free(stop_set *set) {
    for (int32_t i = 0; i < set->count; i++) free(set->strings[i].borders);
    free(set->strings);
}

bool stop_search_init(stop_search *search, const stop_set *set) {
    *search = (stop_search){.set = set};
    if (set->count == 0) return true;
    search->matched = calloc((size_t)set->count, sizeof *search->matched);
    return search->matched != NULL;
}

void stop_search_free(stop_search *search) { free(search->matched); }

void stop_search_restart(stop_search *search) {
    for (int32_t i = 0; i < search->set->count; i++) search->matched[i] = 0;
    search->held = 0;
}

stop_scan stop_search_scan(stop_search *search, const char *text, size_t length, stop_judge judge) {
    stop_scan best = {length, NULL};
    size_t held = 0;
    for (int32_t i = 0; i < search->set->count; i++) {
        const stop_pattern *s = &search->set->strings[i];
        int32_t matched = search->matched[i];
        for (size_t at = search->held; at < length; at++) {
            matched = advance(s, matched, text[at]);
            if (matched < s->length) continue;
            stop_scan match = {at + 1 - (size_t)matched, s->text};
            if (match.safe < best.safe && judge.allows(judge.context, match)) best = match;
            matched = s->borders[matched - 1];
        }
        search->matched[i] = matched;
        if ((size_t)matched > held) held = (size_t)matched;
    }
    search->held = held;
    return best.stop ? best : (stop_scan){length - held, NULL};
}
