#include "plan/ngrams.h"

#include <string.h>

static size_t history_bytes(const ngram_op *ngrams) {
    return (size_t)(ngrams->order - 1) * sizeof(lathe_token);
}

ngram_history ngram_history_load(const ngram_op *ngrams, const void *state) {
    ngram_history history;
    for (int i = 0; i < MAX_NGRAM_ORDER - 1; i++) history.tokens[i] = ngrams->separator;
    if (state) memcpy(history.tokens, state, history_bytes(ngrams));
    return history;
}

void ngram_history_store(const ngram_op *ngrams, const ngram_history *history, void *state) {
    memcpy(state, history->tokens, history_bytes(ngrams));
}

void ngram_advance(const ngram_op *ngrams, ngram_history *history, lathe_token token,
                   int64_t *rows) {
    uint64_t hash = (uint64_t)token * (uint64_t)ngrams->multipliers[0];
    for (int32_t back = 1, head = 0; back < ngrams->order; back++) {
        hash ^= (uint64_t)history->tokens[back - 1] * (uint64_t)ngrams->multipliers[back];
        for (int32_t i = 0; i < ngrams->heads_per_order; i++, head++) {
            int64_t size = ngrams->sizes[head], remainder = (int64_t)hash % size;
            rows[head] = ngrams->offsets[head] + remainder + (remainder < 0 ? size : 0);
        }
    }
    if (token == ngrams->separator) {
        *history = ngram_history_load(ngrams, NULL);
        return;
    }
    memmove(history->tokens + 1, history->tokens, sizeof history->tokens - sizeof token);
    history->tokens[0] = token;
}

weight ngram_row(const ngram_op *ngrams, int64_t row) {
    int64_t rows = ngrams->shards->rows;
    return weight_pick_rows(ngrams->shards[row / rows], row % rows, 1, 1);
}
