/* The kernels and their arguments. Every pointer here is to device memory, and every function
 * only queues work. A launch depends on the step's counts alone, never on its tokens or positions,
 * so a recorded step can be replayed. */
#pragma once

#include "backends/cuda/products.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_BLOCK_TOKENS = 32, /* KV_BLOCK_TOKENS */
    CUDA_QUERY_LINES = 64,  /* pairs of token and query head that share one read of the cache */
    CUDA_NARROW_HEAD = 256, /* a wider head takes two warps, which halves the query lines */
    CUDA_MAX_HEAD_SIZE = 512,
    CUDA_FRAGMENT = 16,      /* the side of a tensor-core operand */
    CUDA_TOP_LOGPROBS = 20,  /* MAX_TOP_LOGPROBS */
    CUDA_MAX_OPERANDS = 3,   /* that one launch writes */
    CUDA_MAX_TAPS = 8,       /* MAX_CONVOLUTION_TAPS */
    CUDA_RUN_TOKENS = 32,    /* recurrent ops cut a sequence's new tokens into runs of this many */
    CUDA_LONG_SEQUENCE = 16, /* from this many new tokens, the delta rule takes whole runs */
    CUDA_RUN_KEY_SIZE = 128, /* the largest for which it does */
    CUDA_MAX_KEY_SIZE = 256,
};

/* That a block of attention may leave in cuda_split_space. */
enum { CUDA_SPLIT_FLOATS = CUDA_QUERY_LINES * (CUDA_NARROW_HEAD + 4) };

/* ---- What a step tells the device ---- */

typedef struct cuda_row {
    int32_t token; /* negative for token_from_last_step */
    int32_t position;
    int32_t block, window_block; /* of each cache, which take its key and value */
    int32_t earlier;             /* rows of its sequence in this step */
    int32_t is_long;             /* as in step_sequence */
} cuda_row;

/* Neighbouring rows of one sequence, which attend together or are a run. */
typedef struct cuda_tile {
    int32_t first_row, row_count, position;
    union {
        int32_t blocks_at; /* in the step's lists, where the id of block 0 would be */
        int32_t sequence;  /* for a run */
    };
} cuda_tile;

typedef struct cuda_sequence {
    int32_t first_row, row_count;
    int32_t state_from; /* -1 to start from zeros */
    int32_t state_to;
    int32_t long_runs_before; /* the runs of earlier long sequences; -1 if this one is not long */
} cuda_sequence;

typedef struct cuda_adjustment {
    int32_t token;
    float penalty, bias;
    float raw_logit; /* the kernel's own, to undo the adjustment */
} cuda_adjustment;

/* A step_output. Fields that end in _at are indexes into the step's lists. */
typedef struct cuda_request {
    uint64_t draw;
    float temperature, top_p, min_p;
    int32_t top_k, top_count, target;
    int32_t adjustments_at, adjustment_count;
    int32_t allowed_at; /* -1 allows all */
    bool sample, want_logprob, temperature_last;
} cuda_request;

typedef struct cuda_result {
    int32_t not_finite, token;
    float logprob;
    int32_t top_tokens[CUDA_TOP_LOGPROBS];
    float top_logprobs[CUDA_TOP_LOGPROBS];
} cuda_result;

/* ---- Work on each row ---- */

/* Column c of a row is values[row * stride + c / count * period + c % count]. */
typedef struct cuda_view {
    const float *values;
    int32_t stride, count, period;
    const int32_t *order; /* [count], or NULL; c is first replaced by order[c] */
} cuda_view;

/* The ops that need no matrix, in the order of these fields. Each is off where it is zero. */
typedef struct cuda_rowwise {
    cuda_view source;
    const int32_t *pick; /* [count] the source's rows to take */
    const float *shares; /* [count][mixed] weigh that many rows of the source into one */
    int32_t mixed;
    const float *gains; /* [group] */
    int32_t group;
    float epsilon;
    cuda_view gate;
    cuda_activation activation;
    const float *addend; /* [count][width] */
    bool scales;
    float factor, cap;
    float *out; /* [count][width]; NULL only to make operands of the source */
    int32_t width, count;
    cuda_operand operands[CUDA_MAX_OPERANDS]; /* of the output, each in one part */
    int32_t operand_count;
} cuda_rowwise;

void cuda_run_rowwise(cuda_device *device, const cuda_rowwise *rowwise);
/* Which that calls first. False, having done nothing, if the rows' shape does not suit it. */
bool cuda_run_in_lines(cuda_device *device, const cuda_rowwise *rowwise);
/* Writes an operand, in one part, from values[rows][width]. */
void cuda_stage(cuda_device *device, const float *values, const cuda_operand *operand);

/* What lies between the products of a feed-forward without a gate. */
typedef struct cuda_inner {
    const float *values;        /* [tokens or visits][output.width] */
    const int32_t *slot_visits; /* of experts in tiles; or NULL */
    int32_t sharers;            /* neighbouring rows with one stretch: few tokens' visits; or 1 */
    cuda_activation activation; /* with an x of 1 */
    bool is_relu_squared;       /* instead, as that form cannot state it */
    cuda_operand output;        /* in one part */
} cuda_inner;

void cuda_activate(cuda_device *device, const cuda_inner *inner);

typedef struct cuda_concat {
    const float *parts[3]; /* each [count][its width]; the last may have none */
    int32_t widths[3];
    float *out; /* [count][width] */
    int32_t width, count;
} cuda_concat;

void cuda_concatenate(cuda_device *device, const cuda_concat *concat);

typedef struct cuda_turn {
    const float *frequencies;      /* [pairs] */
    const float *long_frequencies; /* the same, for rows that are long; or NULL */
    int32_t pairs;                 /* at the start of each head; 0 for no rotation */
    float magnitude;
    bool adjacent_pairs;
} cuda_turn;

/* For a rotation that attention cannot take in. */
typedef struct cuda_rotation {
    const float *values; /* [count][width], like `out` */
    float *out;
    const cuda_row *rows;
    cuda_turn turn;
    int32_t head_size, width, count;
    int32_t shift; /* as in rotary_op */
} cuda_rotation;

void cuda_rotate(cuda_device *device, const cuda_rotation *rotation);

typedef enum cuda_streams_work {
    CUDA_STREAMS_NORM,
    CUDA_STREAMS_MIX,
    CUDA_STREAMS_ADD,
    CUDA_STREAMS_MATCH,
} cuda_streams_work;

/* As streams_op describes it, on `count` rows. */
typedef struct cuda_streams {
    cuda_streams_work work;
    const float *inputs[3];
    const float *gains;
    float epsilon;
    float *out;
    int32_t streams, size, count;
} cuda_streams;

void cuda_work_on_streams(cuda_device *device, const cuda_streams *job);

typedef struct cuda_embedding {
    cuda_matrix table;
    const uint8_t *remainders; /* strips that make f16 up to the file's floats; or NULL */
    const cuda_row *rows;
    const int32_t *last_samples;
    float *out; /* [count][width] */
    int32_t width, count;
} cuda_embedding;

void cuda_embed(cuda_device *device, const cuda_embedding *embedding);

/* ---- Attention ---- */

/* One layer's cache is [block][kv_head] slabs. A slab is keys[CUDA_BLOCK_TOKENS][head_size], then
 * values of that shape, as f16; or as int8, followed by a float scale for each key and value. */
typedef struct cuda_cache {
    uint8_t *slabs;
    int32_t slab_bytes;
    bool quantised;
} cuda_cache;

/* A projection's output, and what is done to each of its heads before attention. */
typedef struct cuda_heads {
    const float *values; /* [row_count][heads][head_size] */
    const float *gains;  /* [head_size], or NULL for no norm */
    float epsilon;
    cuda_turn turn;
} cuda_heads;

typedef struct cuda_attention {
    cuda_heads sources[3]; /* of queries, keys and values; the last two are zero if it borrows */
    cuda_cache cache;
    int32_t heads, kv_heads, head_size;
    int32_t context;          /* the most positions in a sequence */
    int32_t window;           /* 0 for none */
    const float *sinks;       /* [heads], or NULL */
    float scale, cap, growth; /* as in attention_op */
    int32_t growth_period;
    const cuda_row *rows;
    const cuda_tile *tiles;
    const int32_t *lists;
    int32_t row_count, tile_count;
    /* f16 [kv_heads][row_count][heads / kv_heads][head_size rounded up to CUDA_FRAGMENT] */
    uint16_t *query_lines;
    float *out;          /* [row_count][heads][head_size] */
    cuda_operand output; /* without gains; only cuda_attend_tokens writes it */
} cuda_attention;

/* Normalises and rotates the heads, and writes the query lines and the cache. */
void cuda_store_heads(cuda_device *device, const cuda_attention *attention);
void cuda_attend_prompts(cuda_device *device, const cuda_attention *attention,
                         const cuda_split_space *split);
/* Does the work of both, for tiles of one row: in a step of few rows, or of one for each sequence.
 * Sets the `parts` of its output. */
void cuda_attend_tokens(cuda_device *device, cuda_attention *attention,
                        const cuda_split_space *split);

enum { CUDA_SPARSE_SPAN = 256, CUDA_SPARSE_WAVE = 64 }; /* positions, and rows */

/* As plan.h's indexer. A block's keys, and then its groups' keys, are f16 lines that are dealt out
 * to the ends of its slabs. */
typedef struct cuda_indexer {
    const float *queries, *keys; /* [row_count][heads][head_size], [row_count][head_size] */
    const float *gains;
    float epsilon;
    cuda_turn turn;
    int32_t heads, head_size, group_size;
    int32_t chosen, most_groups, spans; /* within the longest sequence */
    int32_t lines_offset, lines_in_slab;
    /* These are for the rows of one wave. */
    float *scores;    /* [row][most_groups] */
    int32_t *choices; /* [row][chosen] */
    float *partials;  /* [row][attention's heads][spans][2 + its head_size] */
} cuda_indexer;

/* Also does the work of cuda_store_heads. */
void cuda_attend_sparsely(cuda_device *device, const cuda_attention *attention,
                          const cuda_indexer *indexer);

/* ---- Recurrent ops ---- */

/* What they share. */
typedef struct cuda_recurrence {
    float *states; /* [state id][the op's floats] */
    const cuda_sequence *sequences;
    const cuda_tile *runs;
    int32_t row_count, sequence_count, run_count;
    int32_t long_sequences;
} cuda_recurrence;

/* A state is [taps - 1][width]. */
typedef struct cuda_convolution {
    cuda_recurrence recurrence;
    const float *values;  /* [rows][width], like `out` */
    const float *filters; /* [taps][width] */
    float *out;
    int32_t width, taps;
    const float *bias; /* [width], or NULL */
    bool is_linear;
} cuda_convolution;

void cuda_convolve(cuda_device *device, const cuda_convolution *convolution);

/* A state is [value_heads][value_size][key_size], both sizes rounded up to CUDA_FRAGMENT. */
typedef struct cuda_delta_rule {
    cuda_recurrence recurrence;
    const float *qkv, *a, *b;
    const float *decay_rates, *step_biases;
    float *out;
    uint8_t *summaries; /* [runs of long sequences][value_heads], of cuda_summary_bytes each */
    int32_t key_heads, value_heads, key_size, value_size;
    bool tiled_heads;
} cuda_delta_rule;

/* 0 if keys of this size always go token by token. */
size_t cuda_summary_bytes(int32_t key_size);
void cuda_run_delta_rule(cuda_device *device, const cuda_delta_rule *rule);

/* As scan_op. A state is [heads][head_size][state_size], the last at most CUDA_MAX_KEY_SIZE. */
typedef struct cuda_scan {
    cuda_recurrence recurrence;
    const float *xbc, *dt, *z;
    const float *decay_rates, *step_biases, *skips, *gains;
    float *out;
    int32_t heads, head_size, groups, state_size, norm_group;
    float epsilon;
} cuda_scan;

void cuda_run_scan(cuda_device *device, const cuda_scan *scan);

/* ---- Sampling ---- */

enum { CUDA_STRETCH_TOKENS = 256 };

/* What one warp found in a stretch of a row. Index 0 is of the raw logits, and 1 of the scores that
 * are sampled from. Tokens are held with their scores, as ranks.cuh defines. */
typedef struct cuda_stretch {
    uint64_t best[2];
    uint64_t luckiest; /* the token that the draw would pick if the stretch were all */
    float total[2];    /* of the weights, that of the best being 1 */
} cuda_stretch;

/* The next step's part of the packet, which takes this one's place once the forward pass is over.
 */
typedef struct cuda_handover {
    const int32_t *from;
    int32_t *to;
    int32_t words;
} cuda_handover;

typedef struct cuda_sampling {
    float *logits; /* [count][vocabulary]; adjusted in place, then put back */
    const cuda_request *requests;
    int32_t *lists;
    cuda_result *results;    /* pinned host memory, which spares a copy */
    int32_t *samples;        /* [count], for the next step */
    cuda_stretch *stretches; /* [count][stretches in the vocabulary] */
    int32_t vocabulary, count;
    cuda_handover next;
} cuda_sampling;

void cuda_sample(cuda_device *device, const cuda_sampling *sampling);

#ifdef __cplusplus
}
#endif
