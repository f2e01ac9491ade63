#include "engine/speculation/lookup.h"

#include <stdlib.h>

#include "base/common.h"

enum {
    PAIR = 2,
    MOST_BUCKETS = 1 << 14,
    MOST_CANDIDATES = 64,
    LONGEST_MATCH = 64, /* a longer one is no better evidence */
};

/* Matches of up to `length` tokens, and how often they go on before this reply has shown it. */
static const struct {
    int32_t length;
    float prior;
} GRADES[LOOKUP_GRADES] = {{2, 0.25F},  {3, 0.4F},  {5, 0.55F},  {8, 0.7F},
                           {15, 0.82F}, {31, 0.9F}, {63, 0.95F}, {INT32_MAX, 0.97F}};

static int32_t grade_of(int32_t length) {
    int32_t grade = 0;
    while (length > GRADES[grade].length) grade++;
    return grade;
}

/* Of the pair before `position`. */
static int32_t *bucket_of(const lookup *l, const lathe_token *tokens, int32_t position) {
    uint64_t pair = (uint64_t)tokens[position - 2] << 32 | (uint64_t)tokens[position - 1];
    return &l->latest[(pair * 0x9e3779b97f4a7c15U >> 32) % (uint64_t)l->bucket_count];
}

static void index_next(lookup *l, const lathe_token *tokens) {
    int32_t position = l->seen++;
    if (position < PAIR) return;
    int32_t *bucket = bucket_of(l, tokens, position);
    l->earlier[position] = *bucket;
    *bucket = position;
}

/* Takes the longest match of the latest tokens, if it beats the one being followed. */
static void search(lookup *l, const lathe_token *tokens) {
    int32_t candidate = l->seen < PAIR ? 0 : *bucket_of(l, tokens, l->seen);
    for (int i = 0; candidate && i < MOST_CANDIDATES && l->length < LONGEST_MATCH; i++) {
        int32_t length = 0;
        while (length < min64(candidate, LONGEST_MATCH) &&
               tokens[candidate - 1 - length] == tokens[l->seen - 1 - length])
            length++;
        if (length >= PAIR && length > l->length) {
            l->source = candidate;
            l->length = length;
        }
        candidate = l->earlier[candidate];
    }
}

bool lookup_init(lookup *l, const lathe_token *prompt, int32_t count, int32_t limit) {
    int32_t bucket_count = min64(limit, MOST_BUCKETS);
    *l = (lookup){.latest = calloc((size_t)bucket_count, sizeof *l->latest),
                  .earlier = malloc((size_t)limit * sizeof *l->earlier),
                  .bucket_count = bucket_count};
    if (!l->latest || !l->earlier) return false;
    while (l->seen < count) index_next(l, prompt);
    return true;
}

void lookup_free(lookup *l) {
    free(l->latest);
    free(l->earlier);
}

void lookup_follow(lookup *l, const lathe_token *tokens, int32_t count) {
    while (l->seen < count) {
        if (l->length > 0) {
            bool hit = tokens[l->source++] == tokens[l->seen];
            acceptance_add(&l->outcomes[grade_of(l->length)], hit);
            l->length = hit ? l->length + 1 : 0;
        }
        index_next(l, tokens);
        search(l, tokens);
    }
}

draft_length lookup_draft_length(const lookup *l, const draft_costs *terms) {
    float chances[MAX_DRAFT_TOKENS] = {0};
    for (int32_t i = 0; l->length > 0 && i < terms->limit; i++) {
        int32_t grade = grade_of(l->length + i);
        chances[i] = acceptance_rate(&l->outcomes[grade], GRADES[grade].prior);
    }
    return draft_length_best(chances, terms);
}

void lookup_propose(const lookup *l, lathe_token *tokens, int32_t drafts) {
    /* One by one: a text that repeats itself closely copies from these very draft tokens. */
    for (int32_t i = 0; i < drafts; i++) tokens[l->seen + i] = tokens[l->source + i];
}
