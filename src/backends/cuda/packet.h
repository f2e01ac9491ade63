/* A step, written out as one run of bytes that a single copy takes to the device. */
#pragma once

#include "backends/cuda/kernels.h"
#include "plan/backend.h"

typedef struct step_packet {
    uint8_t *host;   /* pinned */
    uint8_t *device; /* where the kernels read it */
    size_t capacity, length;
    int32_t vocabulary;
    int32_t tile_rows; /* the most in a query tile */
    /* Of the latest step. The pointers are into `device`, and depend on the three counts alone. */
    int32_t row_count, tile_count, output_count;
    const cuda_request *requests; /* [output_count] */
    const int32_t *picks;         /* [output_count]: the row of each */
    const cuda_row *rows;         /* [row_count] */
    const cuda_query_tile *tiles; /* [tile_count] */
    int32_t *lists;               /* block ids, adjustments and masks */
} step_packet;

size_t packet_capacity(const runner_options *options, int32_t vocabulary);
/* Fills packet->host. */
lathe_status packet_write(step_packet *packet, const step *s, lathe_error *error);
