/* A thread that carries prefixes to the disk, or from it, one order at a time.
 *
 * Only the engine's thread may touch the cache. So the worker fills a tray, or says what to fill it
 * with, and waits for that thread to see to it between two steps. */
#pragma once

#include <pthread.h>

#include "engine/cache/disk/pieces.h"
#include "engine/cache/disk/store.h"

/* What both of a model's workers share. It does not change once they run. */
typedef struct disk_layout {
    disk_store *store;
    prefix_name fingerprint;
    cache_sizes sizes;
    size_t piece_bytes[CACHE_KIND_COUNT];
    void (*rouse)(void *context); /* the engine's thread */
    void *context;
} disk_layout;

typedef struct disk_order {
    struct disk_order *next;
    named_tokens prefix;
    piece *pieces; /* [checkpoint_piece_limit]: scratch */
    /* To save: the checkpoints' positions, latest first. */
    int32_t checkpoints[MAX_BRANCH_POINTS + 1];
    int32_t checkpoint_count;
    /* To restore: the tokens that memory has already. */
    int32_t known;
    /* The engine's own. */
    sequence *restored; /* NULL once it has left */
    bool has_imported;
} disk_order;

enum { TRAY_PIECES = 256 };

typedef struct tray {
    disk_order *order;
    piece pieces[TRAY_PIECES];
    uint8_t *places[TRAY_PIECES]; /* of their bytes */
    int32_t count;                /* the engine lowers it to those that it could move */
    size_t used;
} tray;

typedef struct disk_worker {
    const disk_layout *layout;
    bool saves; /* or else restores */
    uint8_t *memory;
    size_t memory_bytes;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    disk_order *orders; /* oldest first; the first is in hand */
    disk_order *finished;
    tray tray;
    bool is_waiting; /* the tray is the engine's */
    bool is_stopping;
} disk_worker;

/* The memory of one worker. */
size_t disk_worker_bytes(const size_t piece_bytes[CACHE_KIND_COUNT]);

/* For the first `count` tokens of a sequence. One allocation, or NULL. */
disk_order *disk_order_create(const disk_layout *layout, const sequence *s, int32_t count);

lathe_status disk_worker_start(disk_worker *w, const disk_layout *layout, bool saves,
                               lathe_error *error);
/* It must have no order. Accepts a zeroed worker, and one that failed to start. */
void disk_worker_stop(disk_worker *w);

void disk_worker_add(disk_worker *w, disk_order *order);
/* The tray, if it is the engine's; which must then hand it back. */
tray *disk_worker_tray(disk_worker *w);
void disk_worker_hand_back(disk_worker *w);
/* A list of orders, for the caller to free. */
disk_order *disk_worker_take_finished(disk_worker *w);
/* Waits until one of those two has something to give. It must have an order. */
void disk_worker_await(disk_worker *w);
