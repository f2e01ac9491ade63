#include "backends/mlx/lanes.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"

enum {
    SPARE_LANES = 4,  /* for sequences that sit a step out, or come back with another turn */
    IDLE_STEPS = 64,  /* after which a lane's sequence is taken to have ended */
    LEAST_GROWTH = 8, /* blocks */
};

static size_t head_block_bytes(const lane_part *part) {
    return KV_BLOCK_TOKENS * (part->columns * mx_type_bytes(part->type));
}

int32_t lanes_add_part(lane_set *set, mx_type type, int32_t heads, int32_t columns) {
    lane_part *parts = realloc(set->parts, (set->part_count + 1) * sizeof *parts);
    if (!parts) return -1;
    set->parts = parts;
    parts[set->part_count] = (lane_part){type, heads, columns, set->block_bytes};
    set->block_bytes += heads * head_block_bytes(&parts[set->part_count]);
    return set->part_count++;
}

lathe_status lanes_init(lane_set *set, int32_t window, int64_t blocks, int32_t max_sequences,
                        lathe_error *error) {
    if (set->part_count == 0 || blocks == 0) return LATHE_OK;
    set->window = window;
    set->block_count = blocks;
    set->pool = region_reserve(blocks * set->block_bytes, false);
    set->homes = calloc((size_t)blocks, sizeof *set->homes);
    set->lanes = calloc((size_t)max_sequences + SPARE_LANES, sizeof *set->lanes);
    set->of_sequence = (lane **)calloc((size_t)max_sequences, sizeof(lane *));
    if (!set->pool || !set->homes || !set->lanes || !set->of_sequence) return FAIL_MEMORY(error);
    for (; set->lane_count < max_sequences + SPARE_LANES; set->lane_count++) {
        lane *l = &set->lanes[set->lane_count];
        l->arrays = (mx_array **)calloc((size_t)set->part_count, sizeof(mx_array *));
        if (!l->arrays) return FAIL_MEMORY(error);
    }
    return LATHE_OK;
}

static void clear_lane(const lane_set *set, lane *l) {
    for (int32_t i = 0; i < set->part_count; i++) mx_hold(&l->arrays[i], NULL);
    free(l->slots);
    l->slots = NULL;
    l->first = l->capacity = l->end = 0;
    l->last_step = 0;
}

void lanes_free(lane_set *set) {
    for (int32_t i = 0; i < set->lane_count; i++) {
        clear_lane(set, &set->lanes[i]);
        free((void *)set->lanes[i].arrays);
    }
    if (set->pool) region_free(set->pool, set->block_count * set->block_bytes);
    free(set->parts);
    free(set->homes);
    free(set->lanes);
    free((void *)set->of_sequence);
}

/* ---- Copying blocks ---- */

/* Consecutive blocks of one part, for each head. `start` is NULL if MLX has failed. */
typedef struct span {
    uint8_t *start;
    size_t head_stride;
} span;

static span span_in(mx_array *array, const lane_part *part, int32_t capacity, int32_t slot) {
    uint8_t *data = mx_data(array);
    size_t bytes = head_block_bytes(part);
    return (span){data ? data + slot * bytes : NULL, capacity * bytes};
}

static span span_of(const lane_set *set, int32_t block, block_home place, int32_t part_index) {
    const lane_part *part = &set->parts[part_index];
    const lane *l = place.lane;
    if (l) return span_in(l->arrays[part_index], part, l->capacity, place.index - l->first);
    return (span){set->pool + block * set->block_bytes + part->offset, head_block_bytes(part)};
}

static void copy_span(const lane_part *part, span to, span from, int32_t blocks) {
    for (int32_t head = 0; to.start && from.start && head < part->heads; head++)
        memcpy(to.start + head * to.head_stride, from.start + head * from.head_stride,
               blocks * head_block_bytes(part));
}

/* From the home of block `from`, to a lane or to the pool's room for block `to`. */
static void copy_from_home(const lane_set *set, int32_t from, int32_t to, block_home place) {
    for (int32_t i = 0; i < set->part_count; i++)
        copy_span(&set->parts[i], span_of(set, to, place, i),
                  span_of(set, from, set->homes[from], i), 1);
}

void lanes_copy_block(lane_set *set, int32_t from, int32_t to) {
    if (!set->pool) return;
    copy_from_home(set, from, to, (block_home){0});
    set->homes[to] = (block_home){.version = set->homes[to].version + 1};
}

/* Empties a slot. If a block was at home there, it moves to the pool. */
static void vacate(lane_set *set, lane *l, int32_t index) {
    lane_slot *slot = &l->slots[index - l->first];
    block_home *home = &set->homes[slot->block];
    if (slot->version && home->lane == l && home->index == index) {
        copy_from_home(set, slot->block, slot->block, (block_home){0});
        home->lane = NULL;
    }
    slot->version = 0;
}

static void retire(lane_set *set, lane *l) {
    for (int32_t index = l->first; index < l->first + l->capacity; index++) vacate(set, l, index);
    clear_lane(set, l);
}

/* ---- Finding a sequence's lane ---- */

/* Indexes in a sequence's table: it reads from `first` to `filled`, and writes up to `end`. */
typedef struct reach {
    const int32_t *table;
    int32_t first, filled, end;
} reach;

static int32_t first_block_seen(const lane_set *set, int32_t position) {
    return set->window ? (int32_t)max64(position + 1 - set->window, 0) / KV_BLOCK_TOKENS : 0;
}

static reach reach_of(const lane_set *set, const step_sequence *s) {
    return (reach){set->window ? s->window_blocks : s->blocks, first_block_seen(set, s->position),
                   (int32_t)divide_up(s->position, KV_BLOCK_TOKENS),
                   (int32_t)divide_up(s->position + s->token_count, KV_BLOCK_TOKENS)};
}

static bool holds(const lane_set *set, const lane *l, int32_t index, int32_t block) {
    if (index < l->first || index >= l->first + l->capacity) return false;
    const lane_slot *slot = &l->slots[index - l->first];
    return slot->version && slot->block == block && slot->version == set->homes[block].version;
}

static bool is_taken(const lane_set *set, const lane *l) { return l->last_step == set->step; }

/* The lane that wrote the sequence's last position, and has gone no further than draft tokens do.
 */
static lane *continued_lane(const lane_set *set, const step_sequence *s) {
    reach r = reach_of(set, s);
    lane *l = r.filled > r.first ? set->homes[r.table[r.filled - 1]].lane : NULL;
    return l && !is_taken(set, l) && abs(l->end - s->position) < KV_BLOCK_TOKENS ? l : NULL;
}

/* The lane with most of the sequence's blocks, if those are at least half of its own. */
static lane *similar_lane(const lane_set *set, const step_sequence *s) {
    reach r = reach_of(set, s);
    lane *best = NULL;
    int32_t most = 0;
    for (lane *l = set->lanes; l < set->lanes + set->lane_count; l++) {
        if (!l->capacity || is_taken(set, l)) continue;
        int32_t shared = 0;
        for (int32_t i = r.first; i < r.filled; i++) shared += holds(set, l, i, r.table[i]);
        int64_t own = divide_up(l->end, KV_BLOCK_TOKENS) - first_block_seen(set, l->end);
        if (shared <= most || 2 * shared < own) continue;
        best = l;
        most = shared;
    }
    return best;
}

static lane *empty_lane(lane_set *set) {
    lane *oldest = set->lanes;
    for (lane *l = set->lanes; l < set->lanes + set->lane_count; l++)
        if (l->last_step < oldest->last_step) oldest = l;
    retire(set, oldest);
    return oldest;
}

/* ---- Filling it ---- */

static void retire_idle(lane_set *set, int64_t steps) {
    for (lane *l = set->lanes; l < set->lanes + set->lane_count; l++)
        if (l->capacity && set->step - l->last_step >= steps) retire(set, l);
}

/* Gives the lane new arrays from the sequence's first block on, with room to grow. */
static lathe_status move_lane(lane_set *set, lane *l, reach r, lathe_error *error) {
    int32_t capacity = r.end - r.first + (int32_t)max64(LEAST_GROWTH, (r.end - r.first) / 8);
    uint64_t more_bytes = max64(capacity - l->capacity, 0) * set->block_bytes;
    if (more_bytes > mx_spare_bytes()) retire_idle(set, 1);
    if (more_bytes > mx_spare_bytes())
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "MLX has no memory left for the running sequences, each of which holds its "
                    "whole context: send fewer long requests at once");
    lane_slot *slots = calloc((size_t)capacity, sizeof *slots);
    if (!slots) return FAIL_MEMORY(error);
    int32_t kept_first = (int32_t)max64(r.first, l->first);
    int32_t kept = (int32_t)min64(r.filled, l->first + l->capacity) - kept_first;
    for (int32_t index = l->first; index < l->first + l->capacity; index++)
        if (index >= kept_first && index < kept_first + kept)
            slots[index - r.first] = l->slots[index - l->first];
        else
            vacate(set, l, index);
    for (int32_t i = 0; i < set->part_count; i++) {
        const lane_part *part = &set->parts[i];
        mx_array *moved =
            mx_empty(part->type, SHAPE(1, part->heads, capacity * KV_BLOCK_TOKENS, part->columns));
        if (kept > 0)
            copy_span(part, span_in(moved, part, capacity, kept_first - r.first),
                      span_in(l->arrays[i], part, l->capacity, kept_first - l->first), kept);
        mx_hold(&l->arrays[i], moved);
    }
    free(l->slots);
    l->slots = slots;
    l->first = r.first;
    l->capacity = capacity;
    return LATHE_OK;
}

static lathe_status fill_lane(lane_set *set, lane *l, const step_sequence *s, lathe_error *error) {
    reach r = reach_of(set, s);
    /* Never written to the brim: MLX would swap the whole array for the update's own view. */
    if (r.first < l->first || r.end >= l->first + l->capacity) TRY(move_lane(set, l, r, error));
    for (int32_t index = r.first; index < r.end; index++) {
        int32_t block = r.table[index];
        if (holds(set, l, index, block)) continue;
        vacate(set, l, index);
        if (index >= r.filled) continue;
        copy_from_home(set, block, block, (block_home){l, index, 0});
        l->slots[index - l->first] = (lane_slot){block, set->homes[block].version};
    }
    return LATHE_OK;
}

lathe_status lanes_place(lane_set *set, const step *s, lathe_error *error) {
    if (!set->pool) return LATHE_OK;
    set->step++;
    /* First those that carry on, so that no newcomer takes their lanes. */
    for (int32_t i = 0; i < s->sequence_count; i++) {
        set->of_sequence[i] = continued_lane(set, &s->sequences[i]);
        if (set->of_sequence[i]) set->of_sequence[i]->last_step = set->step;
    }
    for (int32_t i = 0; i < s->sequence_count; i++) {
        lane **chosen = &set->of_sequence[i];
        if (!*chosen) *chosen = similar_lane(set, &s->sequences[i]);
        if (!*chosen) *chosen = empty_lane(set);
        (*chosen)->last_step = set->step;
    }
    retire_idle(set, IDLE_STEPS);
    for (int32_t i = 0; i < s->sequence_count; i++)
        TRY(fill_lane(set, set->of_sequence[i], &s->sequences[i], error));
    return LATHE_OK;
}

void lanes_commit(lane_set *set, const step *s) {
    for (int32_t i = 0; set->pool && i < s->sequence_count; i++) {
        const step_sequence *sequence = &s->sequences[i];
        lane *l = set->of_sequence[i];
        reach r = reach_of(set, sequence);
        for (int32_t index = sequence->position / KV_BLOCK_TOKENS; index < r.end; index++) {
            block_home *home = &set->homes[r.table[index]];
            *home = (block_home){l, index, home->version + 1};
            l->slots[index - l->first] = (lane_slot){r.table[index], home->version};
        }
        l->end = sequence->position + sequence->token_count;
    }
}

bool lanes_are_placed(const lane_set *set, const step *s) {
    for (int32_t i = 0; set->pool && i < s->sequence_count; i++) {
        reach r = reach_of(set, &s->sequences[i]);
        for (int32_t index = r.first; index < r.end; index++)
            if (!holds(set, set->of_sequence[i], index, r.table[index])) return false;
    }
    return true;
}
