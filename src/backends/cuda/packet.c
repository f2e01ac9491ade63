#include "backends/cuda/packet.h"

#include <string.h>

#include "base/common.h"
#include "base/error.h"

/* In a whole step. There is about one for each distinct token of each penalised sequence. */
enum { MAX_ADJUSTMENTS = 1 << 21 };

static size_t mask_bytes(int32_t vocabulary) { return divide_up(vocabulary, 32) * sizeof(int32_t); }

step_packet packet_for(const plan *p, const runner_options *options) {
    int32_t vocabulary = p->ops[p->logits].width;
    size_t block_ids = divide_up(options->context, KV_BLOCK_TOKENS) * (p->window ? 2 : 1);
    size_t adjustments = min64((int64_t)options->max_outputs * vocabulary, MAX_ADJUSTMENTS);
    int32_t routers = 0;
    for (value_id value = 0; value < p->op_count; value++)
        routers += p->ops[value].kind == OP_EXPERTS;
    size_t rows = routers * sizeof(int32_t) +
                  options->max_tokens * (sizeof(cuda_row) + CACHE_KIND_COUNT * sizeof(cuda_tile) +
                                         (p->is_recurrent ? sizeof(cuda_sequence) : 0)) +
                  options->max_outputs * sizeof(int32_t) +
                  options->max_sequences * block_ids * sizeof(int32_t);
    size_t requests = options->max_outputs * (sizeof(cuda_request) + mask_bytes(vocabulary)) +
                      adjustments * sizeof(cuda_adjustment) + _Alignof(cuda_request);
    return (step_packet){.capacity = 2 * rows + requests,
                         .rows_capacity = rows,
                         .vocabulary = vocabulary,
                         .window = p->window,
                         .routers = routers};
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

/* ---- Rows ---- */

/* In a step of few rows each attends alone, as it would in a step of its own. */
static int32_t tile_rows(const step_packet *packet, cache_kind kind) {
    bool is_alone = kind != CACHE_STATE && packet->row_count <= CUDA_FEW_ROWS;
    return is_alone ? packet->tile_rows[kind] > 0 : packet->tile_rows[kind];
}

static int32_t count_tiles(const step_packet *packet, cache_kind kind,
                           const step_sequence *sequence) {
    int32_t size = tile_rows(packet, kind);
    return size ? (int32_t)divide_up(sequence->token_count, size) : 0;
}

/* Returns where the id of block 0 would be. Those that have slid out of every window are left out.
 */
static int32_t add_blocks(step_packet *packet, cache_kind kind, const step_sequence *sequence) {
    bool slides = kind == CACHE_WINDOW;
    int64_t first =
        slides ? max64(sequence->position + 1 - packet->window, 0) / KV_BLOCK_TOKENS : 0;
    int64_t end = divide_up(sequence->position + sequence->token_count, KV_BLOCK_TOKENS);
    const int32_t *blocks = slides ? sequence->window_blocks : sequence->blocks;
    return add_list(packet, blocks + first, (end - first) * sizeof *blocks) - (int32_t)first;
}

/* Returns the place after its last. */
static cuda_tile *cut_into_tiles(const step_sequence *sequence, int32_t first_row, int32_t size,
                                 cuda_tile tile, cuda_tile *next) {
    for (int32_t i = 0; i < sequence->token_count; i += size) {
        tile.first_row = first_row + i;
        tile.row_count = (int32_t)min64(size, sequence->token_count - i);
        tile.position = sequence->position + i;
        *next++ = tile;
    }
    return next;
}

static void write_tiles(step_packet *packet, cache_kind kind, const step *s) {
    cuda_tile *next = on_host(packet, packet->tiles[kind]);
    for (int32_t n = 0, row = 0; n < s->sequence_count; row += s->sequences[n++].token_count) {
        cuda_tile tile = {.blocks_at = add_blocks(packet, kind, &s->sequences[n])};
        next = cut_into_tiles(&s->sequences[n], row, tile_rows(packet, kind), tile, next);
    }
}

/* Has no sequences if the step has no such round. */
static cuda_recurrence write_round(step_packet *packet, const step *s, int32_t index) {
    cuda_recurrence round = {.row_count = s->token_count};
    for (int32_t n = 0; n < s->sequence_count; n++)
        round.sequence_count += s->sequences[n].kept_count >= index;
    round.sequences = take(packet, round.sequence_count * sizeof *round.sequences);
    round.runs = take(packet, 0);
    cuda_sequence *sequences = on_host(packet, round.sequences);
    for (int32_t n = 0, row = 0, count = 0, long_runs = 0; n < s->sequence_count;
         row += s->sequences[n++].token_count) {
        if (s->sequences[n].kept_count < index) continue;
        step_sequence piece = step_sequence_piece(&s->sequences[n], index);
        int32_t first_row = row + piece.position - s->sequences[n].position;
        int32_t runs = count_tiles(packet, CACHE_STATE, &piece);
        bool is_long = piece.token_count >= CUDA_LONG_SEQUENCE;
        sequences[count] =
            (cuda_sequence){first_row, piece.token_count,
                            piece.position ? packet_slot_of(packet, piece.state_from) : -1,
                            packet_slot_of(packet, piece.state_to), is_long ? long_runs : -1};
        cut_into_tiles(&piece, first_row, tile_rows(packet, CACHE_STATE),
                       (cuda_tile){.sequence = count++},
                       on_host(packet, take(packet, runs * sizeof(cuda_tile))));
        round.run_count += runs;
        round.long_sequences += is_long;
        if (is_long) long_runs += runs;
    }
    return round;
}

static void write_rounds(step_packet *packet, const step *s) {
    packet->round_count = 0;
    if (!packet->tile_rows[CACHE_STATE] || s->pass != PASS_MODEL) return;
    for (int32_t i = 0; i < PACKET_MAX_ROUNDS; i++, packet->round_count++) {
        packet->rounds[i] = write_round(packet, s, i);
        if (packet->rounds[i].sequence_count == 0) return;
    }
}

static void write_places(step_packet *packet, const step *s) {
    cuda_row *rows = on_host(packet, packet->rows);
    for (int32_t n = 0, row = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++, row++) {
            int32_t position = sequence->position + i, block = position / KV_BLOCK_TOKENS;
            rows[row] = (cuda_row){.token = s->tokens[row],
                                   .position = position,
                                   .earlier = i,
                                   .is_long = sequence->is_long};
            if (packet->tile_rows[CACHE_FULL]) rows[row].block = sequence->blocks[block];
            if (packet->window) rows[row].window_block = sequence->window_blocks[block];
        }
    }
}

void packet_write_rows(step_packet *packet, const step *s) {
    packet->length = packet->routers * sizeof(int32_t);
    memset(packet->host, 0, packet->length);
    packet->row_count = s->token_count;
    packet->output_count = s->output_count;
    packet->sequence_count = s->sequence_count;
    packet->picks = take(packet, s->output_count * sizeof *packet->picks);
    packet->rows = take(packet, s->token_count * sizeof *packet->rows);
    for (cache_kind kind = 0; kind < CACHE_STATE; kind++) {
        packet->tile_counts[kind] = 0;
        for (int32_t n = 0; n < s->sequence_count; n++)
            packet->tile_counts[kind] += count_tiles(packet, kind, &s->sequences[n]);
        packet->tiles[kind] = take(packet, packet->tile_counts[kind] * sizeof(cuda_tile));
    }
    write_rounds(packet, s);
    packet->lists = take(packet, 0);

    int32_t *picks = on_host(packet, packet->picks);
    for (int32_t i = 0; i < s->output_count; i++) picks[i] = s->outputs[i].row;
    write_places(packet, s);
    for (cache_kind kind = 0; kind < CACHE_STATE; kind++)
        if (packet->tile_rows[kind]) write_tiles(packet, kind, s);
}

/* ---- Requests ---- */

static cuda_request write_request(step_packet *packet, const step_output *output) {
    const sampling *settings = &output->sampling;
    cuda_request request = {.draw = settings->draw,
                            .temperature = settings->temperature,
                            .temperature_last = settings->temperature_last,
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

lathe_status packet_send_requests(step_packet *packet, cuda_device *device, const step *s,
                                  const uint8_t *next_rows, size_t next_length,
                                  lathe_error *error) {
    int64_t adjustments = 0;
    for (int32_t i = 0; i < s->output_count; i++)
        if (s->outputs[i].sample) adjustments += s->outputs[i].sampling.adjustment_count;
    if (adjustments > MAX_ADJUSTMENTS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the running requests penalise or bias %lld tokens, and CUDA takes %d at once: "
                    "run fewer together",
                    (long long)adjustments, MAX_ADJUSTMENTS);

    /* Clear of any rows, which the forward pass is reading. */
    size_t start = packet->length =
        round_up((int64_t)packet->rows_capacity, _Alignof(cuda_request));
    packet->requests = take(packet, s->output_count * sizeof *packet->requests);
    cuda_request *requests = on_host(packet, packet->requests);
    for (int32_t i = 0; i < s->output_count; i++)
        requests[i] = write_request(packet, &s->outputs[i]);
    packet->next =
        (cuda_handover){packet->lists + add_list(packet, next_rows, next_length),
                        (int32_t *)packet->device, (int32_t)(next_length / sizeof(int32_t))};
    cuda_upload_aside(device, packet->device + start, packet->host + start, packet->length - start);
    return LATHE_OK;
}
