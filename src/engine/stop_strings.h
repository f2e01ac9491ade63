/* Finding stop strings in a reply that arrives a token at a time. Each string is matched as Knuth,
 * Morris and Pratt do, so no byte is read again, however much text is held back. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct stop_pattern {
    const char *text;
    int32_t length;
    /* [length]: of text[0..i], the length of the longest shorter start that is also its end */
    int32_t *borders;
} stop_pattern;

/* What the choices of a request share. Starts as {0}. */
typedef struct stop_set {
    stop_pattern *strings; /* [count] */
    int32_t count;
} stop_set;

/* Keeps the pointer, and ignores an empty string. False if memory ran out. */
bool stop_set_add(stop_set *set, const char *text);
void stop_set_free(stop_set *set);

/* How far one reply has got. */
typedef struct stop_search {
    const stop_set *set;
    int32_t *matched; /* [set->count] leading bytes of each string, with which the text ends */
    size_t held;      /* the most of those */
} stop_search;

/* Once the set is complete. Call stop_search_free even if this fails. */
bool stop_search_init(stop_search *search, const stop_set *set);
void stop_search_free(stop_search *search);

typedef struct stop_scan {
    size_t safe;      /* leading bytes that belong to the reply whatever follows */
    const char *stop; /* the stop string that starts there, or NULL */
} stop_scan;

/* Says whether a match counts. */
typedef struct stop_judge {
    bool (*allows)(void *context, stop_scan match);
    void *context;
} stop_judge;

/* `text` is what the last call held back, then what has come since. Without a match, the bytes
 * after `safe` are the start of some stop string, and must be held back. Of several
 * matches that count, the leftmost wins. All strings are UTF-8, so no character is cut. */
stop_scan stop_search_scan(stop_search *search, const char *text, size_t length, stop_judge judge);
/* For when the text that was held back has been sent after all. */
void stop_search_restart(stop_search *search);
