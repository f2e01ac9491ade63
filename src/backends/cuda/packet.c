#include "backends/cuda/packet.h"

#include <string.h>

#include "base/common.h"
#include "base/error.h"

/* In a whole step. There is about one for each distinct token of each penalised sequence. */
enum { MAX_ADJUSTMENTS = 1 << 21 };

static size_t mask_bytes(int32_t vocabulary) { return divide_up(vocabulary, 32) * sizeof(int32_t); }

size_t packet_capacity(const runner_options *options, int32_t vocabulary) {
    size_t blocks = divide_up(options->context, KV_BLOCK_TOKENS);
    size_t adjustments = min64((int64_t)options->max_outputs * vocabulary, MAX_ADJUSTMENTS);
    return options->max_tokens * (sizeof(cuda_row) + sizeof(cuda_query_tile)) +
           options->max_outputs *
               (sizeof(cuda_request) + sizeof(int32_t) + mask_bytes(vocabulary)) +
           options->max_sequences * blocks * sizeof(int32_t) +
           adjustments * sizeof(cuda_adjustment);
}

/* Returns where the device will find the next `bytes`. */
static void *take(step_packet *packet, size_t bytes) {
    packet->length += bytes;
    return packet->device + packet->length - bytes;
}

static void *on_host(const step_packet *packet, const void *on_device) {
    return packet->host + ((const uint8_t *)on_device - packet->device);
}

/* Returns the list's index. `items` may be NULL, to leave it unset. */
static int32_t add_list(step_packet *packet, const void *items, size_t bytes) {
    int32_t *list = take(packet, bytes);
    if (items) memcpy(on_host(packet, list), items, bytes);
    return (int32_t)(list - packet->lists);
}

static void write_sequences(step_packet *packet, const step *s) {
    cuda_row *rows = on_host(packet, packet->rows);
    cuda_query_tile *tile = on_host(packet, packet->tiles);
    int32_t row = 0;
    for (int32_t n = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        int64_t blocks = divide_up(sequence->position + sequence->token_count, KV_BLOCK_TOKENS);
        int32_t blocks_at = add_list(packet, sequence->blocks, blocks * sizeof(int32_t));
        for (int32_t i = 0; i < sequence->token_count; i++, row++) {
            int32_t position = sequence->position + i;
            int32_t tile_rows = (int32_t)min64(packet->tile_rows, sequence->token_count - i);
            rows[row] =
                (cuda_row){s->tokens[row], position, sequence->blocks[position / KV_BLOCK_TOKENS]};
            if (i % packet->tile_rows == 0)
                *tile++ = (cuda_query_tile){row, tile_rows, position, blocks_at};
        }
    }
}

static cuda_request write_request(step_packet *packet, const step_output *output) {
    const sampling *settings = &output->sampling;
    cuda_request request = {.draw = settings->draw,
                            .temperature = settings->temperature,
                            .top_p = settings->top_p,
                            .min_p = settings->min_p,
                            .top_k = settings->top_k,
                            .top_count = output->top_count,
                            .target = output->target,
                            .allowed_at = -1,
                            .sample = output->sample,
                            .want_logprob = output->want_logprob};
    if (!output->sample) return request;
    if (settings->allowed)
        request.allowed_at = add_list(packet, settings->allowed, mask_bytes(packet->vocabulary));
    request.adjustment_count = settings->adjustment_count;
    request.adjustments_at =
        add_list(packet, NULL, settings->adjustment_count * sizeof(cuda_adjustment));
    cuda_adjustment *changes = on_host(packet, packet->lists + request.adjustments_at);
    for (int32_t i = 0; i < settings->adjustment_count; i++) {
        const logit_adjustment *change = &settings->adjustments[i];
        changes[i] = (cuda_adjustment){change->token, change->penalty, change->bias, 0};
    }
    return request;
}

lathe_status packet_write(step_packet *packet, const step *s, lathe_error *error) {
    int64_t adjustments = 0;
    for (int32_t i = 0; i < s->output_count; i++)
        if (s->outputs[i].sample) adjustments += s->outputs[i].sampling.adjustment_count;
    if (adjustments > MAX_ADJUSTMENTS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the running requests penalise or bias %lld tokens, and CUDA takes %d at once: "
                    "run fewer together",
                    (long long)adjustments, MAX_ADJUSTMENTS);

    packet->length = 0;
    packet->row_count = s->token_count;
    packet->output_count = s->output_count;
    packet->tile_count = 0;
    for (int32_t n = 0; n < s->sequence_count; n++)
        packet->tile_count += (int32_t)divide_up(s->sequences[n].token_count, packet->tile_rows);
    /* Requests come first, as they alone need more than four bytes' alignment. */
    packet->requests = take(packet, s->output_count * sizeof *packet->requests);
    packet->picks = take(packet, s->output_count * sizeof *packet->picks);
    packet->rows = take(packet, s->token_count * sizeof *packet->rows);
    packet->tiles = take(packet, packet->tile_count * sizeof *packet->tiles);
    packet->lists = take(packet, 0);

    write_sequences(packet, s);
    cuda_request *requests = on_host(packet, packet->requests);
    int32_t *picks = on_host(packet, packet->picks);
    for (int32_t i = 0; i < s->output_count; i++) {
        picks[i] = s->outputs[i].row;
        requests[i] = write_request(packet, &s->outputs[i]);
    }
    return LATHE_OK;
}
