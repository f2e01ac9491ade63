/* Starting on the next step while the host is still busy with this one's results.
 *
 * The next step is foreseen as the same sequences one position on, each fed its sample. Its forward
 * pass writes only working memory, spare states, and a position of the cache that nothing has
 * filled. So if another step is submitted in its place, there is nothing to undo. If it is claimed,
 * its spare states change places with those that it was to end in. */
#pragma once

#include "backends/cuda/packet.h"

typedef struct run_ahead {
    int32_t max_sequences;
    int32_t *state_slots; /* [first_spare + max_sequences]; NULL without states */
    int32_t first_spare;
    step step;
    lathe_token *tokens;      /* [max_sequences] */
    step_sequence *sequences; /* [max_sequences] */
    uint8_t *rows;            /* the step's packet */
    size_t length;            /* of those; 0 if no step has been started */
} run_ahead;

/* `h` starts zeroed, and is freed even after a failure. */
lathe_status run_ahead_open(run_ahead *h, step_packet *packet, int32_t max_sequences,
                            int64_t states, lathe_error *error);
void run_ahead_free(run_ahead *h);

/* Writes out the step that follows `s`, which the caller then sends and queues. */
void run_ahead_foresee(run_ahead *h, step_packet *packet, const step *s);
/* Whether `s` is the step that was started, given the last one's `results`. If so, the packet is
 * left as if `s` had been written to it. */
bool run_ahead_claim(run_ahead *h, step_packet *packet, const step *s, const cuda_result *results);
