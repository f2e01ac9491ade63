/* A sequence, as the bookkeeping sees it: some tokens, and the blocks that cache them. */
#pragma once

#include "engine/cache/prefix_cache.h"

/* What the sequences of one request have in common. */
typedef struct sequence_group {
    prefix_name root;
    const adapter *adapter; /* or NULL */
    bool publish;           /* list its blocks in the prefix cache */
    bool paused;            /* nobody is reading its output */
    int64_t batch;          /* as in lathe_request */
    int32_t running; /* of its sequences, or its whole batch's, as the scheduler counts them */
    int32_t second_start, unpooled_count; /* as in lathe_input */
} sequence_group;

typedef enum sequence_state { SEQUENCE_IDLE, SEQUENCE_WAITING, SEQUENCE_RUNNING } sequence_state;

enum { MAX_BRANCH_POINTS = 16 };

/* computed <= outputs_from <= token_count. Only a running sequence holds blocks. */
typedef struct sequence {
    sequence_group *group;
    lathe_token *tokens; /* [token_count], with room to grow */
    int32_t token_count;
    int32_t computed;     /* leading tokens whose keys and values are in its blocks */
    int32_t outputs_from; /* each position from here on still owes an output, so must be run */
    int32_t *blocks;      /* [block_count], with room to grow */
    int32_t block_count;
    bool is_long; /* as in step_sequence; settled when it is given its blocks */

    /* For sliding layers. It holds entries window_first..window_end - 1 of the table. */
    int32_t *window_blocks;
    int32_t window_first, window_end;
    int32_t window_claim; /* the most that it can hold, beside those of a step's chunk */
    /* For recurrent ops. */
    int32_t recurrent_state; /* as it is after `computed` tokens */
    /* During a turn with draft tokens: that one, and then the `spare_states` that they run into. */
    int32_t turn_states[1 + KV_BLOCK_TOKENS];
    int32_t spare_states;
    int32_t saved_at; /* the position of its latest checkpoint */
    /* Positions at which a later request is likely to branch off, so are worth a checkpoint. */
    int32_t branch_points[MAX_BRANCH_POINTS];
    int32_t branch_point_count;
    int32_t first_message_end; /* one of the branch points, or 0 */

    /* 0, unless it scores its prompt. Sequences with the same number can use each other's scores.
     */
    int32_t scoring;
    /* For the cache on disk. */
    bool uses_disk;
    bool awaits_disk; /* it gets no turn until that has been searched */
    struct disk_order *restoring;

    /* The scheduler's own. */
    int32_t prompt_count;
    sequence_state state;
    int64_t arrival;
    int64_t reply_began; /* how many had arrived when its prompt was done; INT64_MAX until then */
    struct sequence *older, *newer;
} sequence;

/* With room for `limit` tokens in all. Call sequence_free even if this fails. */
bool sequence_init(sequence *s, sequence_group *group, const lathe_token *tokens, int32_t count,
                   int32_t limit);
void sequence_free(sequence *s);

/* Does nothing if the position is marked already, or there is no room for more. */
void sequence_add_branch_point(sequence *s, int32_t position);

static inline int32_t sequence_pending(const sequence *s) { return s->token_count - s->computed; }
