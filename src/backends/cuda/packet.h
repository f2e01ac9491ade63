/* A step, written out as two runs of bytes that a copy each takes to the device: its rows when it
 * is submitted, and its requests when it is waited for, by when their masks are known. The second
 * copy runs beside the forward pass, and also brings the next step's rows if those are foreseen. */
#pragma once

#include "backends/cuda/kernels.h"
#include "plan/backend.h"

/* Recurrent ops run once for each round, over that piece of each sequence which has so many. */
enum { PACKET_MAX_ROUNDS = 1 + KV_BLOCK_TOKENS };

typedef struct step_packet {
    uint8_t *host;   /* pinned */
    uint8_t *device; /* where the kernels read it */
    size_t capacity, rows_capacity, length;
    int32_t vocabulary, window;
    int32_t routers; /* each has a flag at the start of `device`, which a step clears */
    /* The most in a tile of each kind, a state's tiles being runs. 0 if no kernel reads them. */
    int32_t tile_rows[CACHE_KIND_COUNT];
    const int32_t *state_slots; /* where each state id is kept; NULL for at its own number */

    /* Of the latest step. The pointers are into `device`; up to `lists`, they depend on the counts
     * alone. */
    int32_t row_count, output_count, sequence_count;
    int32_t tile_counts[CACHE_KIND_COUNT];
    const int32_t *picks;                      /* [output_count]: the row of each */
    const cuda_row *rows;                      /* [row_count] */
    const cuda_tile *tiles[CACHE_KIND_COUNT];  /* of attention */
    cuda_recurrence rounds[PACKET_MAX_ROUNDS]; /* without their states */
    int32_t round_count;
    int32_t *lists;               /* block ids, adjustments and masks */
    const cuda_request *requests; /* [output_count] */
    cuda_handover next;
} step_packet;

static inline int32_t packet_slot_of(const step_packet *packet, int32_t state) {
    return packet->state_slots ? packet->state_slots[state] : state;
}

/* Without its memory and its tile_rows. */
step_packet packet_for(const plan *p, const runner_options *options);
/* Into the first `length` bytes of `host`, for the caller to upload. */
void packet_write_rows(step_packet *packet, const step *s);
/* The last step's sampling must be over. */
lathe_status packet_send_requests(step_packet *packet, cuda_device *device, const step *s,
                                  const uint8_t *next_rows, size_t next_length, lathe_error *error);
