/* Which rows of its table an n-gram embedding takes. Every back end must agree on them exactly. */
#pragma once

#include "plan/plan.h"

/* The tokens before the next one, the latest first. The op's state is its first `order` - 1. */
typedef struct ngram_history {
    lathe_token tokens[MAX_NGRAM_ORDER - 1];
} ngram_history;

static inline int32_t ngram_heads(const ngram_op *ngrams) {
    return (ngrams->order - 1) * ngrams->heads_per_order;
}

/* `state` is NULL at the start of a sequence. */
ngram_history ngram_history_load(const ngram_op *ngrams, const void *state);
void ngram_history_store(const ngram_op *ngrams, const ngram_history *history, void *state);

/* Fills rows[heads] for this token, which then joins the history. */
void ngram_advance(const ngram_op *ngrams, ngram_history *history, lathe_token token,
                   int64_t *rows);

/* The table's row, as a matrix of one. */
weight ngram_row(const ngram_op *ngrams, int64_t row);
