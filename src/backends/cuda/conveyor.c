#include "backends/cuda/conveyor.h"

#include <math.h>
#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"

enum { ALIGNMENT = 256, TIMED_BYTES = 32 << 20, TIMINGS = 3 };
/* Where pinning has a limit, this is left under it for what a model cannot run without. */
enum { OTHER_PINNED_BYTES = 128 << 20 };

lathe_status conveyor_open(conveyor *c, cuda_device *device, int32_t most_loads,
                           lathe_error *error) {
    *c = (conveyor){.device = device, .ends = calloc((size_t)most_loads + 1, sizeof *c->ends)};
    return c->ends ? LATHE_OK : FAIL_MEMORY(error);
}

void conveyor_free(conveyor *c) {
    for (int dock = 0; dock < CONVEYOR_DOCKS; dock++) {
        cuda_transfer_close(&c->transfers[dock]);
        cuda_release(c->docks[dock]);
    }
    cuda_release_pinned(c->pinned);
    free(c->ends);
    *c = (conveyor){.device = c->device};
}

/* ---- Loading ---- */

static uint64_t start_of(const conveyor *c, int32_t index) {
    return index ? c->ends[index - 1] : 0;
}

void conveyor_rewind(conveyor *c) {
    c->count = 0;
    c->ends[0] = 0;
    for (int dock = 0; dock < CONVEYOR_DOCKS; dock++) c->dock_bytes[dock] = 0;
}

cargo conveyor_add(conveyor *c, size_t bytes) {
    uint64_t at = c->ends[c->count];
    c->ends[c->count] += round_up((int64_t)bytes, ALIGNMENT);
    if (!c->pinned) return (cargo){0};
    uint8_t *dock = c->docks[c->count % CONVEYOR_DOCKS];
    return (cargo){c->pinned + at, dock + (at - start_of(c, c->count))};
}

int32_t conveyor_end_load(conveyor *c) {
    uint64_t bytes = c->ends[c->count] - start_of(c, c->count);
    if (bytes == 0) return 0;
    uint64_t *dock_bytes = &c->dock_bytes[c->count % CONVEYOR_DOCKS];
    if (bytes > *dock_bytes) *dock_bytes = bytes;
    c->ends[c->count + 1] = c->ends[c->count];
    return ++c->count;
}

uint64_t conveyor_device_bytes(const conveyor *c) { return c->dock_bytes[0] + c->dock_bytes[1]; }

bool conveyor_pin(conveyor *c) {
    void *others = cuda_try_pinning(c->device, OTHER_PINNED_BYTES);
    if (others) c->pinned = cuda_try_pinning(c->device, c->ends[c->count]);
    cuda_release_pinned(others);
    return c->pinned;
}

void conveyor_open_docks(conveyor *c) {
    for (int dock = 0; dock < CONVEYOR_DOCKS; dock++) {
        if (c->dock_bytes[dock]) c->docks[dock] = cuda_allocate(c->device, c->dock_bytes[dock]);
        cuda_transfer_open(c->device, &c->transfers[dock]);
    }
}

double conveyor_seconds_for(conveyor *c, uint64_t bytes) {
    uint64_t timed = min64((int64_t)c->ends[0], TIMED_BYTES);
    double least = INFINITY;
    for (int i = 0; i < TIMINGS; i++) {
        double start = seconds_now();
        cuda_upload(c->device, c->docks[0], c->pinned, timed);
        cuda_wait(c->device, NULL);
        least = fmin(least, seconds_now() - start);
    }
    return least * (double)bytes / (double)timed;
}

/* ---- Steps ---- */

static void send_load(conveyor *c, int32_t index) {
    if (index >= c->count) return;
    int dock = index % CONVEYOR_DOCKS;
    uint64_t start = start_of(c, index);
    cuda_transfer_start(c->device, &c->transfers[dock], c->docks[dock], c->pinned + start,
                        c->ends[index] - start);
}

void conveyor_begin_step(conveyor *c) {
    for (int32_t index = 0; index < CONVEYOR_DOCKS; index++) send_load(c, index);
}

void conveyor_multiply(conveyor *c, cuda_product *product, const cuda_split_space *split) {
    int32_t index = product->load - 1;
    if (product->load) cuda_transfer_await(c->device, &c->transfers[index % CONVEYOR_DOCKS]);
    cuda_multiply(c->device, product, split);
    if (product->load) send_load(c, index + CONVEYOR_DOCKS);
}
