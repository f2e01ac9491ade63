/* What is true of an indexer on every back end: its groups' keys, and which groups it chooses. */
#pragma once

#include "plan/step.h"

/* Of the groups that end at or before this position. */
static inline int32_t indexer_whole_groups(const indexer *x, int32_t position) {
    return (position + 1) / x->group_size;
}

/* How many positions a query sees. */
static inline int32_t indexer_seen_count(const indexer *x, int32_t position) {
    int32_t groups = indexer_whole_groups(x, position);
    return position + 1 - (groups > x->chosen ? groups - x->chosen : 0) * x->group_size;
}

/* The position of the `i`th of them. `chosen` is not read unless some groups are dropped. */
static inline int32_t indexer_seen_position(const indexer *x, const int32_t *chosen,
                                            int32_t position, int32_t i) {
    int32_t dropped = position + 1 - indexer_seen_count(x, position);
    if (!dropped || i >= x->chosen * x->group_size) return i + dropped;
    return chosen[i / x->group_size] * x->group_size + i % x->group_size;
}

/* Turns the sum of the keys of the group that starts at `position` into the group's key. */
void indexer_pool(const indexer *x, int32_t position, bool is_long, float *key);

/* Lists the x->chosen best of `count` groups in rising order. There are more than that, and no
 * score is negative. */
void indexer_choose(const indexer *x, const float *scores, int32_t count, int32_t *chosen);
