/* The memory behind a plan's caches on the GPU. Windows and states are allocated whole. Where the
 * KV cache may grow, each layer has addresses for all its blocks, and memory for the first few. */
#pragma once

#include "backends/cuda/resident.h"

/* `info` has the blocks and the step. A failure sticks to the device. */
void cache_memory_open(resident_plan *r, const runner_options *options, const runner_info *info);
/* As backend.resize_cache. No queued work may use the blocks that go. */
int64_t cache_memory_resize(resident_plan *r, int64_t blocks);
void cache_memory_free(resident_plan *r);
