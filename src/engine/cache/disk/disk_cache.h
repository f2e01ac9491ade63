/* Keeps a model's prefixes on disk, for after they are evicted and for later loads.
 *
 * A prefix is saved in the background once its prompt is done, and again when its sequence ends.
 * A new sequence is given its blocks as usual, and then sits out until the disk has filled what it
 * can. But for opening, all of this is for the engine's thread, and accepts NULL for no cache. */
#pragma once

#include "engine/cache/disk/store.h"
#include "engine/load/device.h"

typedef struct disk_cache disk_cache;

/* The host memory that it will take, about. */
int64_t disk_cache_memory(const model_spec *spec);

/* Opens the folder that the options name. Leaves NULL if they name none, or with a warning if the
 * disk is full. It comes before the long part of a load, and disk_cache_bind after. */
lathe_status disk_cache_open(const model_spec *spec, disk_cache **out, lathe_error *error);
lathe_status disk_cache_bind(disk_cache *cache, const model_spec *spec, const device *d,
                             lathe_error *error);
/* After disk_cache_stop, if it was started. */
void disk_cache_free(disk_cache *cache);

/* `rouse` is called from other threads when disk_cache_serve has work. */
lathe_status disk_cache_start(disk_cache *cache, scheduler *s, void (*rouse)(void *context),
                              void *context, lathe_error *error);
/* Once every sequence has been removed: waits until all is saved. */
void disk_cache_flush(disk_cache *cache);
/* After that, from any thread. */
void disk_cache_stop(disk_cache *cache);

/* Before a sequence is added whose prefixes may be saved and restored. */
void disk_cache_adopt(const disk_cache *cache, sequence *s);
/* Between steps, with no copies waiting: moves blocks in and out of memory. */
void disk_cache_serve(disk_cache *cache);
/* After the scheduler's choice: looks for the sequences that it has admitted. False if one of them
 * need not wait after all. */
bool disk_cache_search(disk_cache *cache);

/* From any thread. */
void disk_cache_report(const disk_cache *cache, lathe_activity *activity);
