/* The adapters that are in memory for one loaded model. The pool's lock guards them. */
#pragma once

#include "lathe.h"

/* Idle ones beyond this many are freed, the least recently used first. */
enum { MOST_IDLE_ADAPTERS = 64 };

typedef struct adapted_model {
    struct adapted_model *next; /* the most recently used is first */
    lathe_model *model;
    uint64_t version;
    int users;
} adapted_model;

/* Tells one adapter from another, and from what was at its path before a trainer saved again. */
uint64_t adapted_version_of(const char *path);

/* Makes it the most recently used. NULL if there is none. */
adapted_model *adapted_use(adapted_model **list, uint64_t version);
adapted_model *adapted_holding(adapted_model *list, const lathe_model *model); /* or NULL */
/* Takes out the idle ones after the first `kept`, and returns them as a list. */
adapted_model *adapted_take_idle(adapted_model **list, int kept);
void adapted_free_all(adapted_model *list);
