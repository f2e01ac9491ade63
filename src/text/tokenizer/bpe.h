/* Byte-pair encoding: one word in, tokens out, by merging the best-ranked neighbours first. */
#pragma once

#include "text/tokenizer/vocabulary.h"

enum { BPE_DIRECT_CHARACTERS = 0x180 }; /* covers the byte-level alphabet */

typedef struct bpe_merge {
    lathe_token left, right, result;
    uint32_t rank; /* the lowest merges first; among equals, the leftmost */
} bpe_merge;

typedef struct bpe_model {
    const vocabulary *words;
    lathe_token unknown; /* for a character with no token; with NO_TOKEN it is left out */
    bool fuse_unknown;   /* a run of such characters gives one token */
    bool ignore_merges;  /* a word that is in the vocabulary is taken whole */

    buffer merges;   /* bpe_merge[] */
    uint32_t *slots; /* [slot_mask + 1]: an open-addressed table of indexes in `merges`, plus one */
    size_t slot_mask;
    lathe_token character_tokens[BPE_DIRECT_CHARACTERS];
    lathe_token byte_tokens[256];
} bpe_model;

/* To build a model: set the first four fields, add the merges, then call bpe_finish. */
lathe_status bpe_add_merge(bpe_model *model, const char *left, size_t left_length,
                           const char *right, size_t right_length, lathe_error *error);
/* The same, from "left right". */
lathe_status bpe_add_merge_line(bpe_model *model, const char *line, size_t length,
                                lathe_error *error);
/* SentencePiece lists no merges: any two neighbours that spell a token merge, best score first. */
void bpe_add_scored_merges(bpe_model *model, const float *scores);
lathe_status bpe_finish(bpe_model *model, lathe_error *error);
void bpe_free(bpe_model *model);
/* Best first. The caller frees them; NULL if there is no memory. */
bpe_merge *bpe_sorted_merges(const bpe_model *model, size_t *count);

/* Working memory, kept from word to word. Starts as {0}. */
typedef struct bpe_scratch {
    buffer letters, symbols, candidates;
} bpe_scratch;
void bpe_scratch_free(bpe_scratch *scratch);

/* `word` is valid UTF-8, under 2 GiB. Appends to `tokens`, never a control token but `unknown`. */
lathe_status bpe_encode(const bpe_model *model, const char *word, size_t length,
                        bpe_scratch *scratch, buffer *tokens, lathe_error *error);
