/* The models in memory. One is loaded on first use, and unloaded when it has been idle for its
 * keep-alive time or when another needs the room. Names that share their files, template and a
 * context share a model, whatever their adapters. Any thread may call these; the pool's lock is
 * never held across a load or an unload. */
#pragma once

#include "server/models/catalog.h"

enum { MODEL_POOL_LIMIT = 64 };

typedef struct model_pool model_pool;

model_pool *model_pool_new(const server_options *options);
/* Every model must have been released. */
void model_pool_free(model_pool *pool);

/* Blocks until the model is in memory, or `is_wanted` (which may be NULL) returns false. */
lathe_status model_pool_acquire(model_pool *pool, const catalog_model *wanted,
                                bool (*is_wanted)(void *context), void *context,
                                lathe_model **model, lathe_error *error);
/* `keep_alive_seconds` is negative for ever, and NAN to keep the model's present time. A model
 * from the command line heeds no positive one. */
void model_pool_release(model_pool *pool, const lathe_model *model, double keep_alive_seconds);
/* Whether a load is waiting for this model's requests to end, to take its place. */
bool model_pool_is_in_the_way(model_pool *pool, const lathe_model *model);
/* Unloads a model: before returning if it is idle, otherwise once it is. */
void model_pool_unload(model_pool *pool, const hub_model *source);
/* Unloads the least recently used idle model, unless one has gone `since` that time. False if none
 * has or can. */
bool model_pool_unload_idle(model_pool *pool, double since);

/* The context that a model is served with. Until it is loaded, this is the one that it will be
 * given if memory allows. 0 if its file cannot be read. */
int32_t model_pool_context(model_pool *pool, const hub_model *source);

typedef struct model_status {
    char name[HUB_NAME_SIZE];
    double seconds_left; /* until it is unloaded; may be infinite */
    uint64_t bytes;
    lathe_activity load;
    int32_t context, block_tokens;
    int users;
    bool on_gpu;
} model_status;

/* Returns how many are loaded. */
size_t model_pool_list(model_pool *pool, model_status statuses[MODEL_POOL_LIMIT]);
