/* Remembers the scores of prompts' tokens. The KV cache alone cannot spare a request that scores
 * its prompt any work, as each position owes it an output. */
#pragma once

#include "engine/cache/block_cache.h"

typedef struct token_score {
    float logprob;
    lathe_logprob top[MAX_TOP_LOGPROBS];
} token_score;

/* Listed as the KV cache's blocks are, but with each prompt's second token first. */
typedef struct score_cache {
    block_cache blocks;
    token_score *scores; /* [blocks][KV_BLOCK_TOKENS]; committed as it is used */
} score_cache;

/* A prompt's place in the cache. */
typedef struct score_cursor {
    const lathe_token *tokens; /* [count]: those that have scores */
    int32_t count;
    bool is_long;
    int32_t done;       /* scores recalled or recorded so far */
    prefix_name parent; /* of the block that has the next */
} score_cursor;

/* The most memory that one takes, beside a KV cache for contexts of this length. */
int64_t score_cache_bytes(int32_t context);
/* Call score_cache_free even if this fails. */
bool score_cache_init(score_cache *cache, int32_t context);
void score_cache_free(score_cache *cache);

/* At the start of a sequence's prompt, for scores with so many of the likeliest tokens. */
score_cursor score_cursor_of(const sequence *s, int32_t top_count, int32_t original_context);
/* The next token's score, which lasts until the next call; or NULL, leaving the cursor. */
const token_score *score_cache_recall(score_cache *cache, score_cursor *cursor);
void score_cache_record(score_cache *cache, score_cursor *cursor, const step_result *result);
