/* A plan as it lives on the GPU: weights, working memory, caches, and every kernel's arguments but
 * those that a step decides. What the GPU has no room for lives in a runner on the host. */
#pragma once

#include "backends/cuda/feed_forward.h"
#include "backends/cuda/latent.h"
#include "backends/cuda/load/weights.h"
#include "backends/cuda/packet.h"
#include "backends/cuda/working.h"

/* One op's share of a cache. */
typedef struct cache_part {
    cache_kind kind;
    size_t bytes;    /* of one block or state; 0 if the op has none of its own */
    uint8_t *memory; /* [blocks or states][bytes] */
} cache_part;

/* How the parts of the KV cache get their memory. */
typedef struct cache_growth {
    size_t page_bytes;
    int64_t step; /* blocks; 0 if they are allocated whole */
    int64_t most_blocks;
    int64_t steps; /* that have memory now */
} cache_growth;

/* The core of a task says which of these it uses. */
typedef struct task_arguments {
    union {
        cuda_embedding embedding;
        cuda_product product;
        cuda_rotation rotation;
        cuda_streams streams;
        cuda_concat concat;
        struct {
            cuda_attention attention;
            cuda_head_linear head_linear;
            cuda_latent latent;
            cuda_indexer indexer;
        };
        cuda_convolution convolution;
        cuda_delta_rule delta_rule;
        cuda_scan scan;
        struct {
            feed_forward feed_forward;
            cuda_rowwise rowwise;
        };
    };
    value_id addend; /* or -1 */
} task_arguments;

/* One way to share the plan between the GPU and the host. */
typedef struct plan_cut {
    bool *on_host; /* [op_count] */
    fused_plan fused;
    task_arguments *arguments; /* [fused.task_count] */
    cuda_operand *operands;    /* [op_count], as the latest step that was queued left them */
} plan_cut;

typedef struct resident_plan {
    const plan *plan;
    cuda_device device;
    plan_cut usual, conveyed;
    plan_cut *cut; /* of the step in hand */
    weight_store weights;
    uint64_t unread_bytes; /* of tables and experts that one token does not read */
    working_memory work;
    cuda_split_space split;
    int32_t *samples; /* [max_outputs] */
    cuda_stretch *stretches;
    step_packet packet;
    cache_part *caches;    /* [op_count] */
    uint8_t *cache_memory; /* of the parts that do not grow */
    cache_growth growth;
    uint64_t fixed_bytes; /* on the GPU, but for the KV cache */
    uint64_t block_bytes; /* of that cache's layers on the GPU */
    int32_t spare_states; /* after those that were asked for, to run ahead into */

    float *adapter_scratch; /* NULL until an adapter is uploaded */
    memory_source *gpu_memory;

    const backend *host;
    runner *host_runner; /* NULL if the GPU has every op */
    conveyor conveyor;
    int32_t conveys_from; /* tokens in a step; 0 for never */
} resident_plan;

static inline float *resident_rows(const resident_plan *r, value_id value) {
    return working_value(&r->work, &r->cut->fused, value);
}

/* `r` starts zeroed, stays where it is, and is freed even after a failure. */
lathe_status resident_load(resident_plan *r, const plan *p, const runner_options *options,
                           runner_info *info, lathe_error *error);
void resident_free(resident_plan *r);
