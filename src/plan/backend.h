/* What a back end offers: it prepares a plan once, then runs steps. */
#pragma once

#include "plan/step.h"

/* A plug-in exports `const backend *lathe_backend(int version)`, NULL for another version. */
enum { BACKEND_VERSION = 1 };

/* KV_Q8 holds each head's key, and each head's value, as int8 with one float scale. */
typedef enum kv_type { KV_F16, KV_Q8 } kv_type;

typedef struct runner_options {
    int32_t threads; /* 0 for the default */
    kv_type kv_type;
    int32_t max_tokens;    /* rows in a step */
    int32_t max_sequences; /* in a step */
    int32_t max_outputs;   /* in a step */
    int32_t context;       /* positions in a sequence */
    int64_t blocks;        /* wanted; a back end gives fewer if its memory is short */
} runner_options;

typedef struct runner_info {
    char device[96]; /* such as "cpu (avx512-vnni)" */
    int32_t threads;
    int64_t blocks;
    uint64_t block_bytes; /* over all layers */
    uint64_t weight_bytes;
    uint64_t weight_bytes_per_step;
} runner_info;

/* A prepared plan with its cache. Used by one thread at a time. */
typedef struct runner runner;

typedef struct backend {
    const char *name;
    /* The plan outlives the runner. An op, type or shape that the back end lacks fails by name.
     * Host memory for the cache is committed only as blocks are first written. */
    lathe_status (*prepare)(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error);
    void (*free)(runner *r);
    /* Starts a step, allocating nothing. `s` and all it points to stay valid until `wait` returns.
     * Calls alternate: submit, wait, submit... */
    lathe_status (*submit)(runner *r, const step *s, lathe_error *error);
    lathe_status (*wait)(runner *r, step_result *results /* [output_count] */, lathe_error *error);
    /* Copies one block of the cache, in every layer, before the next step runs. */
    lathe_status (*copy_block)(runner *r, int32_t from, int32_t to, lathe_error *error);
    /* For each op, the first op of the kernel that computes it: equal entries were fused. */
    void (*describe_fusion)(const runner *r, value_id *kernel_of /* [op_count] */);
} backend;
