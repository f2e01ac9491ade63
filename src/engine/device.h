/* Choosing a back end, sizing its steps and cache, and preparing a plan on it. */
#pragma once

#include "engine/blueprint.h"
#include "engine/scheduler.h"

typedef struct device {
    const backend *backend;
    runner *runner;
    runner_info info;
    scheduler_limits limits;
    int32_t context;
} device;

/* On the back end that b->options.device names, or on `forced` if that is not NULL. */
lathe_status device_open(device *d, const blueprint *b, const backend *forced, lathe_error *error);
/* Accepts a zeroed device, and one that failed to open. */
void device_close(device *d);
