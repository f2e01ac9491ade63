/* Divides memory among the three kinds of cache and the checkpoints. */
#pragma once

#include "engine/load/model_spec.h"
#include "engine/schedule/scheduler.h"

/* What the caches may take, out of the bytes that are free before the weights are loaded. */
int64_t cache_budget_on_host(const plan *p, int64_t available);
int64_t cache_budget_on_gpu(const plan *p, int64_t available);

/* Sizes the windows and states in limits->cache, out of `spare_bytes`, for sequences of up to
 * `context` tokens. Unless the caller asked for a number, it lowers limits->max_sequences to what
 * has room for a state. Returns the bytes that they take. */
int64_t cache_budget_divide(const model_spec *spec, int64_t spare_bytes, int32_t context,
                            scheduler_limits *limits);
/* Keeps fewer checkpoints if the back end has padded them, so that their budget still holds. */
void cache_budget_settle(const model_spec *spec, const runner_info *info, cache_sizes *cache);
