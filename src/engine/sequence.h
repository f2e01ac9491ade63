/* A sequence, as the bookkeeping sees it: some tokens, and the blocks that cache them. */
#pragma once

#include "engine/prefix_cache.h"

/* What the sequences of one request have in common. */
typedef struct sequence_group {
    prefix_name root;
    bool publish; /* list its blocks in the prefix cache */
    bool paused;  /* nobody is reading its output */
} sequence_group;

typedef enum sequence_state { SEQUENCE_IDLE, SEQUENCE_WAITING, SEQUENCE_RUNNING } sequence_state;

/* computed <= outputs_from <= token_count. Only a running sequence holds blocks. */
typedef struct sequence {
    const sequence_group *group;
    lathe_token *tokens; /* [token_count], with room to grow */
    int32_t token_count;
    int32_t computed;     /* leading tokens whose keys and values are in its blocks */
    int32_t outputs_from; /* each position from here on still owes an output, so must be run */
    int32_t *blocks;      /* [block_count], with room to grow */
    int32_t block_count;

    /* The scheduler's own. */
    sequence_state state;
    int64_t arrival;
    struct sequence *older, *newer;
} sequence;

static inline int32_t sequence_pending(const sequence *s) { return s->token_count - s->computed; }
