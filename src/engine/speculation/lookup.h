/* Prompt lookup: proposes that a sequence goes on as it did where its latest tokens last appeared.
 *
 * Every token of the reply shows whether the draft token for it would have been right, so the
 * acceptance rate is learnt at no cost, even while nothing is being drafted. */
#pragma once

#include "engine/speculation/draft_length.h"
#include "lathe.h"

enum { LOOKUP_GRADES = 8 };

typedef struct lookup {
    /* Chains of the positions that follow the same pair of tokens, latest first; 0 ends one. */
    int32_t *latest;  /* [bucket_count], by a hash of the pair */
    int32_t *earlier; /* [the sequence's limit], by position */
    int32_t bucket_count;
    int32_t seen;   /* tokens read so far */
    int32_t source; /* the position of the token that is expected to come next */
    int32_t length; /* of the match before `source`; 0 if there is none */
    acceptance outcomes[LOOKUP_GRADES]; /* by the match's length */
} lookup;

/* For a sequence that starts with `prompt` and grows to `limit` tokens. Call lookup_free even if
 * this fails. */
bool lookup_init(lookup *l, const lathe_token *prompt, int32_t count, int32_t limit);
void lookup_free(lookup *l);

/* Reads the tokens that were added since the last call. */
void lookup_follow(lookup *l, const lathe_token *tokens, int32_t count);
/* How many draft tokens are worth making. */
draft_length lookup_draft_length(const lookup *l, const draft_costs *terms);
/* Writes that many draft tokens after the tokens that were read. */
void lookup_propose(const lookup *l, lathe_token *tokens, int32_t drafts);
