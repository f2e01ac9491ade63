/* The engine's blocks of one cache_kind, as MLX can read them without copying.
 *
 * MLX's attention needs a sequence's keys in one array. So each running sequence has a lane: arrays
 * that hold its blocks in order, which steps extend in place. A block's home is the lane that last
 * wrote it, until that lane is reused or drops it; only then is it copied to the pool, which is
 * plain memory that costs nothing until it is used. A sequence that starts from cached blocks takes
 * over the lane that has them, or else copies them once into a new one. The host makes the copies,
 * between steps, in the memory that it shares with the GPU.
 *
 * Steps do not name their sequences, so lanes are recognised by the blocks that they hold. */
#pragma once

#include "backends/mlx/library.h"
#include "plan/step.h"

/* One array of each lane: [1, heads, capacity * KV_BLOCK_TOKENS, columns]. */
typedef struct lane_part {
    mx_type type;
    int32_t heads, columns;
    size_t offset; /* in a block of the pool */
} lane_part;

/* Versions count a block's writes, from 1. A slot is current if it has the latest. */
typedef struct lane_slot {
    int32_t block;
    uint64_t version;
} lane_slot;

typedef struct lane {
    mx_array **arrays; /* [part_count] */
    lane_slot *slots;  /* [capacity] */
    int32_t first;     /* index in the sequence's table of the block in slot 0 */
    int32_t capacity;  /* 0 if the lane is unused */
    int32_t end;       /* the position after its last step */
    int64_t last_step;
} lane;

typedef struct block_home {
    lane *lane;    /* NULL for the pool */
    int32_t index; /* in the table of the lane's sequence */
    uint64_t version;
} block_home;

typedef struct lane_set {
    int32_t window; /* 0 for CACHE_FULL */
    lane_part *parts;
    int32_t part_count;
    size_t block_bytes;
    int64_t block_count;
    uint8_t *pool;     /* [block_count][block_bytes] */
    block_home *homes; /* [block_count] */
    lane *lanes;
    int32_t lane_count;
    lane **of_sequence; /* [max_sequences], in the current step */
    int64_t step;
} lane_set;

/* Before lanes_init. Returns the part's index, or -1 without memory. */
int32_t lanes_add_part(lane_set *set, mx_type type, int32_t heads, int32_t columns);
lathe_status lanes_init(lane_set *set, int32_t window, int64_t blocks, int32_t max_sequences,
                        lathe_error *error);
void lanes_free(lane_set *set);

/* Gives each sequence a lane with all that it will read, and room for what it will write. Failing
 * changes no block's contents. */
lathe_status lanes_place(lane_set *set, const step *s, lathe_error *error);
/* Notes that the placed step will write its blocks. */
void lanes_commit(lane_set *set, const step *s);
/* Whether the lanes of the last step hold just the blocks of this one, sequence by sequence. */
bool lanes_are_placed(const lane_set *set, const step *s);
void lanes_copy_block(lane_set *set, int32_t from, int32_t to);

/* Where a position lies along the third axis of a lane's arrays. */
static inline int32_t lane_row(const lane *l, int32_t position) {
    return position - l->first * KV_BLOCK_TOKENS;
}
