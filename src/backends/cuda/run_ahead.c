#include "backends/cuda/run_ahead.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

lathe_status run_ahead_open(run_ahead *h, step_packet *packet, int32_t max_sequences,
                            int64_t states, lathe_error *error) {
    if (max_sequences == 0) return LATHE_OK;
    h->max_sequences = max_sequences;
    h->tokens = calloc((size_t)max_sequences, sizeof *h->tokens);
    h->sequences = calloc((size_t)max_sequences, sizeof *h->sequences);
    h->rows = malloc(packet->rows_capacity);
    if (!h->tokens || !h->sequences || !h->rows) return FAIL_MEMORY(error);
    for (int32_t i = 0; i < max_sequences; i++) h->tokens[i] = token_from_last_step(i);
    if (packet->tile_rows[CACHE_STATE]) {
        h->first_spare = (int32_t)states;
        packet->state_slots = h->state_slots = calloc(states + max_sequences, sizeof(int32_t));
        if (!h->state_slots) return FAIL_MEMORY(error);
        for (int32_t i = 0; i < states + max_sequences; i++) h->state_slots[i] = i;
    }
    return LATHE_OK;
}

void run_ahead_free(run_ahead *h) {
    free(h->state_slots);
    free(h->tokens);
    free(h->sequences);
    free(h->rows);
}

void run_ahead_foresee(run_ahead *h, step_packet *packet, const step *s) {
    h->step = *s;
    h->step.tokens = h->tokens;
    h->step.sequences = h->sequences;
    for (int32_t i = 0; i < s->sequence_count; i++) {
        h->sequences[i] = s->sequences[i];
        h->sequences[i].position++;
        h->sequences[i].state_from = s->sequences[i].state_to;
        h->sequences[i].state_to = h->first_spare + i;
    }
    /* The packet's own bytes may still be waiting to be uploaded. */
    uint8_t *own = packet->host;
    packet->host = h->rows;
    packet_write_rows(packet, &h->step);
    packet->host = own;
    h->length = packet->length;
}

bool run_ahead_claim(run_ahead *h, step_packet *packet, const step *s, const cuda_result *results) {
    size_t length = h->length;
    h->length = 0;
    if (length == 0 || s->trace || s->pass != PASS_MODEL || s->rows || step_has_adapters(s) ||
        s->token_count != h->step.token_count || s->sequence_count != h->step.sequence_count ||
        s->output_count != h->step.output_count)
        return false;
    for (int32_t i = 0; i < s->token_count; i++)
        if (s->tokens[i] != h->tokens[i] && s->tokens[i] != results[i].token) return false;
    /* Kernels know of a step only through its counts and its packet. */
    step same = *s;
    same.tokens = h->tokens;
    same.sequences = h->sequences;
    for (int32_t i = 0; i < s->sequence_count; i++) {
        h->sequences[i] = s->sequences[i];
        h->sequences[i].state_to = h->first_spare + i;
    }
    packet_write_rows(packet, &same);
    if (packet->length != length || memcmp(packet->host, h->rows, length) != 0) return false;
    for (int32_t i = 0; h->state_slots && i < s->sequence_count; i++) {
        int32_t *spare = &h->state_slots[h->first_spare + i], filled = *spare;
        *spare = h->state_slots[s->sequences[i].state_to];
        h->state_slots[s->sequences[i].state_to] = filled;
    }
    return true;
}
