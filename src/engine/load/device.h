/* Choosing a back end, sizing its steps and cache, and preparing a plan on it. */
#pragma once

#include "engine/cache/ledger.h"
#include "engine/load/model_spec.h"
#include "engine/schedule/scheduler.h"

/* No model is loaded at the cost of another's context, up to this many tokens. */
enum { ASSURED_CONTEXT = 32768 };

typedef struct device {
    const backend *backend;
    const plan *plan; /* the spec's, with its draft head or without */
    runner *runner;
    runner_info info;
    scheduler_limits limits;
    int32_t context;
    account host, gpu;
    account *cache_account; /* one of those, if the KV cache grows and shrinks */
    bool reads_files;       /* in its steps */
} device;

/* On the back end that b->options.device names, or on `forced` if that is not NULL. `d` stays
 * where it is, and has its whole cache until it is closed. */
lathe_status device_open(device *d, const model_spec *spec, const backend *forced,
                         lathe_error *error);
/* The same for an engine, whose cache_share sizes the cache. A trial's runner cannot be used. */
lathe_status device_open_shared(device *d, const model_spec *spec, const backend *forced,
                                account_kind kind, lathe_error *error);
/* A trial of a model that has a draft. The draft has its memory first, as in a load. */
lathe_status device_try_with_draft(device *d, const model_spec *spec, const model_spec *draft,
                                   account_kind kind, lathe_error *error);
/* Accepts a zeroed device, and one that failed to open. */
void device_close(device *d);
