/* The n-gram embedding. Its table stays in its file, and only the rows in use are ever read. */
#pragma once

#include "backends/cpu/recurrent.h"

size_t ngrams_shared_bytes(const ngram_op *ngrams, int tokens);

/* `tokens` are those of the call's rows. */
void ngrams_run(const workspace *w, const recurrent_call *call, const lathe_token *tokens);
