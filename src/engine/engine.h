/* The engine: a thread that runs all of a model's requests together, step by step. */
#pragma once

#include "engine/cache/cache_share.h"
#include "engine/cache/disk/disk_cache.h"
#include "engine/speculation/speculation.h"
#include "plan/backend.h"

typedef struct engine engine;

typedef struct engine_options {
    const backend *backend;
    runner *runner;   /* outlives the engine, and is used only by its thread */
    const plan *plan; /* the runner's */
    double (*step_clock)(void);
    job_model model;
    scheduler_limits limits;
    bool uses_lookup;
    bool runs_ahead;
    int32_t exact_tokens; /* as in runner_info */
    drafter *drafter;     /* or NULL; it outlives the engine too */
    disk_cache *disk;     /* likewise */
    cache_share memory;
    const model_file *files; /* that the runner reads in its steps, or NULL */
    int32_t max_waiting;
    int64_t window_block_bytes, state_bytes;
} engine_options;

lathe_status engine_start(const engine_options *options, engine **out, lathe_error *error);
/* Waits for the step in progress. */
void engine_free(engine *e);

/* These two may be called from any thread. */
lathe_status engine_submit(engine *e, const job_order *order, lathe_stream **stream,
                           lathe_error *error);
lathe_activity engine_load(engine *e);
