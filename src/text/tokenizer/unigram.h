/* Unigram: one word in, tokens out, by the split whose scores have the highest sum. */
#pragma once

#include "text/tokenizer/vocabulary.h"

typedef struct unigram_model {
    const vocabulary *words;
    double *scores; /* [words->count] */
    double lowest_score;
} unigram_model;

/* Every score starts as zero. */
lathe_status unigram_init(unigram_model *model, const vocabulary *words, lathe_error *error);
lathe_status unigram_set_score(unigram_model *model, lathe_token token, double score,
                               lathe_error *error);
void unigram_free(unigram_model *model);

/* `word` is valid UTF-8, under 2 GiB. A run of characters with no token gives one `unknown`.
 * `scratch` is working memory, kept from word to word. */
lathe_status unigram_encode(const unigram_model *model, lathe_token unknown, const char *word,
                            size_t length, buffer *scratch, buffer *tokens, lathe_error *error);
