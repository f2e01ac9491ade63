/* Bringing the weights that the GPU has no room for to it, while a prompt runs.
 *
 * They wait in pinned host memory, in the GPU's layout. A load is the matrices of one product.
 * Loads take turns in two docks on the GPU, so one arrives while the other is in use. */
#pragma once

#include "backends/cuda/products.h"

enum { CONVEYOR_DOCKS = 2 };

/* Like the weights, it is counted first, and filled once it has been allocated. */
typedef struct conveyor {
    cuda_device *device;
    uint8_t *pinned;
    uint64_t *ends; /* [count + 1] in `pinned`; the last is of the load that is being added to */
    int32_t count;
    uint8_t *docks[CONVEYOR_DOCKS];
    uint64_t dock_bytes[CONVEYOR_DOCKS];
    cuda_transfer transfers[CONVEYOR_DOCKS];
} conveyor;

/* Bytes of a load, as the host writes them and as kernels read them. NULL while counting. */
typedef struct cargo {
    uint8_t *on_host, *on_device;
} cargo;

/* `c` is freed even after a failure. */
lathe_status conveyor_open(conveyor *c, cuda_device *device, int32_t most_loads,
                           lathe_error *error);
void conveyor_free(conveyor *c);

/* Loads are added in the order in which a step uses them. */
void conveyor_rewind(conveyor *c);
cargo conveyor_add(conveyor *c, size_t bytes);
/* Returns the load's number, from 1; or 0 if nothing was added to it. */
int32_t conveyor_end_load(conveyor *c);
uint64_t conveyor_device_bytes(const conveyor *c);
/* Ends the counting. False if the host will not pin that much. */
bool conveyor_pin(conveyor *c);
void conveyor_open_docks(conveyor *c);

/* Of the link, measured now. */
double conveyor_seconds_for(conveyor *c, uint64_t bytes);

/* A step that begins so must run every product that has a load. */
void conveyor_begin_step(conveyor *c);
/* cuda_multiply, once the product's load has arrived, if it has one. */
void conveyor_multiply(conveyor *c, cuda_product *product, const cuda_split_space *split);
