/* The log-probabilities of a run of tokens, each with its likeliest alternatives. */
#pragma once

#include "base/buffer.h"
#include "lathe.h"

typedef struct scored_token {
    lathe_logprob chosen; /* its logprob is NAN for a prompt's first token */
    int64_t offset;       /* characters of the reply before it */
    size_t first_top;     /* in the list's `top` */
    int top_count;
} scored_token;

/* Starts as {0}. */
typedef struct score_list {
    buffer tokens; /* scored_token[] */
    buffer top;    /* lathe_logprob[] */
} score_list;

/* Keeps the event's token, and at most `top_count` of its alternatives. */
void score_list_add(score_list *list, const lathe_event *event, int top_count, int64_t offset);
void score_list_clear(score_list *list);
void score_list_free(score_list *list);

static inline bool score_list_failed(const score_list *list) {
    return list->tokens.failed || list->top.failed;
}
static inline size_t score_count(const score_list *list) {
    return list->tokens.length / sizeof(scored_token);
}
static inline const scored_token *score_at(const score_list *list, size_t index) {
    return (const scored_token *)list->tokens.data + index;
}
static inline lathe_logprob score_top(const score_list *list, const scored_token *score, int rank) {
    return ((const lathe_logprob *)list->top.data)[score->first_top + (size_t)rank];
}
