#include "server/scores.h"

#include "base/common.h"

void score_list_add(score_list *list, const lathe_event *event, int top_count, int64_t offset) {
    scored_token score = {.chosen = {event->token, event->logprob},
                          .offset = offset,
                          .first_top = list->top.length / sizeof *event->top,
                          .top_count = (int)min64(top_count, event->top_count)};
    if (score.top_count)
        buffer_append(&list->top, event->top, (size_t)score.top_count * sizeof *event->top);
    if (!list->top.failed) buffer_append(&list->tokens, &score, sizeof score);
}

void score_list_clear(score_list *list) {
    buffer_truncate(&list->tokens, 0);
    buffer_truncate(&list->top, 0);
}

void score_list_free(score_list *list) {
    buffer_free(&list->tokens);
    buffer_free(&list->top);
}
