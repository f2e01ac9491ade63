/* What a back end offers: it prepares a plan once, then runs steps. */
#pragma once

#include "base/common.h"
#include "base/memory.h"
#include "plan/step.h"

/* A plug-in exports `const backend *lathe_backend(int version)`, NULL for another version. */
enum { BACKEND_VERSION = 8 };

/* KV_Q8 holds each head's key, and each head's value, as int8 with one float scale. */
typedef enum kv_type { KV_F16, KV_Q8 } kv_type;

/* The part of a plan that a GPU leaves to the host. Counts are from the first layer on. */
typedef struct placement {
    bool tables;           /* those that are only looked up */
    int32_t expert_layers; /* whose routed experts stay */
    int32_t layers;        /* that stay whole */
} placement;

typedef struct runner_options {
    int32_t threads; /* 0 for the default */
    kv_type kv_type;
    int32_t max_tokens;    /* rows in a step */
    int32_t max_sequences; /* in a step */
    int32_t max_outputs;   /* in a step */
    int32_t context;       /* positions in a sequence */
    int64_t blocks;        /* wanted; a back end gives fewer if its memory is short */
    int64_t window_blocks; /* given in full, before `blocks`; or the load fails */
    int64_t states;        /* likewise */
    /* For a runner that shares the plan with another: [op_count], true for its own ops. It prepares
     * no weights or cache for the rest. NULL for all. */
    const bool *own_ops;
    uint64_t weight_memory; /* host bytes that the weights may take; 0 for what is available */
    /* What a GPU borrows for the ops that it lacks or has no room for; or NULL. It moves ops there
     * until it can cache `needed_blocks`, unless `is_placed` says to follow `placement`. */
    const struct backend *host;
    int64_t needed_blocks;
    bool is_placed;
    placement placement;
    bool no_graphs;
    memory_source *host_memory, *gpu_memory; /* NULL for whatever is free */
    /* If not 0, `blocks` get their memory from resize_cache, about this many bytes at a time. */
    int64_t cache_step_bytes;
    bool only_counts; /* take from the budgets and fill in the info; the runner can only be freed */
} runner_options;

typedef struct runner_info {
    char device[96]; /* such as "cpu (avx512-vnni)" */
    int32_t threads;
    int64_t blocks;
    int64_t cache_step;           /* in blocks; 0 if they all have their memory for good */
    uint64_t growing_block_bytes; /* the part of a block that resize_cache gives */
    uint64_t block_bytes;         /* over all layers that see the whole context */
    uint64_t window_block_bytes;  /* over all sliding layers */
    uint64_t state_bytes;         /* over all recurrent ops */
    uint64_t weight_bytes;
    uint64_t weight_bytes_per_step; /* for one token, which reads only its own experts */
    uint64_t mapped_bytes; /* of experts that did not fit, and are read from the file at each use */
    placement placement;
    uint64_t host_weight_bytes; /* that a GPU left to the host */
    int32_t conveys_from;       /* tokens in a step for which it borrows those; 0 for never */
    int32_t exact_tokens; /* if set, a token's bits are the same only in steps of up to this many */
    bool runs_ahead;      /* it makes use of step.goes_on */
    bool keeps_states;    /* it obeys step_sequence.kept_states */
    lathe_error warning;  /* for the user, unless its status is LATHE_OK */
} runner_info;

/* Lets the cache grow as `options` asks. */
static inline void runner_info_grow(runner_info *info, const runner_options *options,
                                    uint64_t block_bytes) {
    if (!options->cache_step_bytes || !block_bytes) return;
    info->cache_step = divide_up(options->cache_step_bytes, (int64_t)block_bytes);
    info->growing_block_bytes = block_bytes;
}

/* A prepared plan with its cache. Used by one thread at a time. */
typedef struct runner runner;

typedef struct backend {
    const char *name;
    /* Whether it has a kernel for this op. If only the op's shape is at fault, it says why in
     * `reason`, which may be NULL. */
    bool (*supports)(const op *o, lathe_error *reason);
    /* The plan outlives the runner. An op, type or shape that the back end lacks fails by name.
     * Host memory for the cache is committed only as blocks are first written. */
    lathe_status (*prepare)(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error);
    void (*free)(runner *r);
    /* Starts a step, allocating nothing. `s` and all it points to stay valid until `wait` returns.
     * Calls alternate: submit, wait, submit... */
    lathe_status (*submit)(runner *r, const step *s, lathe_error *error);
    lathe_status (*wait)(runner *r, step_result *results /* [output_count] */, lathe_error *error);
    /* Copies one block or state, in every layer of its kind, before the next step runs. */
    lathe_status (*copy_block)(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error);
    /* Between steps: these copy one block or state out to the host, and back in. It has the size
     * that runner_info gives its kind, and a layout that only the same build, device and options
     * understand. A back end may lack both. */
    lathe_status (*export_block)(runner *r, cache_kind kind, int32_t id, void *bytes,
                                 lathe_error *error);
    lathe_status (*import_block)(runner *r, cache_kind kind, int32_t id, const void *bytes,
                                 lathe_error *error);
    /* Between steps, if there is a cache_step: leaves memory behind only the first `blocks` full
     * blocks, which are whole steps or all. Returns how many have it: fewer if the device refused.
     * Only a back end that draws on the budgets has this. */
    int64_t (*resize_cache)(runner *r, int64_t blocks);
    /* For each op, the first op of the kernel that computes it: equal entries were fused. */
    void (*describe_fusion)(const runner *r, value_id *kernel_of /* [op_count] */);
    /* Only a back end with memory of its own has this: the bytes free now, or 0 if unknown. */
    uint64_t (*spare_memory)(void);

    bool runs_adapters; /* it obeys step_sequence.adapter */
    /* If it also has memory of its own: makes the adapter's `device_halves`, drawing on `memory`,
     * and frees them. Steps may be running meanwhile, but not another upload. */
    lathe_status (*upload_adapter)(runner *r, adapter *a, memory_source *memory,
                                   lathe_error *error);
    void (*release_adapter)(adapter *a);

    /* Only a back end on the host has these two, through which another borrows it for some ops.
     * value_rows is where a value's [rows][width] floats lie while it is alive. run_ops
     * computes a run of its own ops, all on one side of OP_SELECT, from the inputs that were put
     * there. */
    float *(*value_rows)(runner *r, value_id value);
    void (*run_ops)(runner *r, const step *s, value_id first, value_id end);
} backend;

/* For `prepare`: fails with the name and layer of the first op that `b` lacks. `own_ops` is as in
 * runner_options. */
lathe_status backend_check_ops(const backend *b, const plan *p, const bool *own_ops,
                               lathe_error *error);
/* The same for one op. */
lathe_status backend_check_op(const backend *b, const op *o, lathe_error *error);
