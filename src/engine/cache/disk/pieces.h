/* A prefix as the disk holds it: in pieces, each one block or one state.
 *
 * A piece is named after all the tokens up to its end. So a checkpoint inside a block has that
 * block's first part as a piece of its own, and outlives whatever came after it. */
#pragma once

#include "engine/cache/paged_cache.h"
#include "plan/backend.h"

typedef struct piece {
    cache_kind kind;
    int32_t end; /* the position after its last token */
} piece;

/* Some tokens, with the names of their prefixes. */
typedef struct named_tokens {
    const lathe_token *tokens; /* [count] */
    int32_t count;
    bool is_long;
    prefix_name *parents; /* [count / KV_BLOCK_TOKENS + 1]: of each block, so the root first */
} named_tokens;

/* Fills in the parents after the first. */
void named_tokens_chain(named_tokens *prefix);
prefix_key piece_key(const named_tokens *prefix, piece p);
prefix_name piece_name(prefix_name fingerprint, const named_tokens *prefix, piece p);

/* What resuming at `position` needs beside the whole full blocks before it: the state, the window,
 * and the full block that it cuts. Returns their number, which is at most checkpoint_piece_limit.
 */
int32_t checkpoint_pieces(const cache_sizes *sizes, int32_t position, piece *pieces);
int32_t checkpoint_piece_limit(const cache_sizes *sizes, int32_t token_count);

/* The two below are for the engine's thread, between steps. */
typedef struct piece_port {
    paged_cache *cache;
    const backend *backend;
    runner *runner;
} piece_port;

/* False if the cache no longer has it. */
bool piece_export(const piece_port *port, const named_tokens *prefix, piece p, void *bytes);
/* Lists a piece of a running sequence's prefix. Full blocks go into the sequence's own, in order.
 * It is rewound, and must be attached afresh to find them. */
bool piece_import(const piece_port *port, sequence *s, const named_tokens *prefix, piece p,
                  const void *bytes);
