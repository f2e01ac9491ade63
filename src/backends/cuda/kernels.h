/* The kernels and their arguments. Every pointer here is to device memory, and every function
 * only queues work. A launch depends on the step's counts alone, never on its tokens or positions,
 * so a recorded step can be replayed. */
#pragma once

#include "backends/cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_CHUNK = 32,        /* a matrix's row is cut into chunks of this many columns */
    CUDA_DOT_TOKENS = 8,    /* larger steps use tensor cores */
    CUDA_TILE_SIDE = 128,   /* most matrix rows, and most tokens, in a tensor-core tile */
    CUDA_BLOCK_TOKENS = 32, /* KV_BLOCK_TOKENS */
    CUDA_QUERY_LINES = 64,  /* pairs of token and query head that share one read of the cache */
    CUDA_MAX_HEAD_SIZE = 256,
    CUDA_FRAGMENT = 16,     /* the side of a tensor-core operand */
    CUDA_TOP_LOGPROBS = 20, /* MAX_TOP_LOGPROBS */
    CUDA_MAX_PARTS = 3,
};

typedef enum cuda_layout {
    LAYOUT_CODES4,
    LAYOUT_CODES5,
    LAYOUT_CODES6, /* the one layout with a group scale for each half of a chunk */
    LAYOUT_CODES8,
    LAYOUT_TABLE4, /* indexes into a table of codes */
    LAYOUT_F16,
    LAYOUT_BF16,
    LAYOUT_F32,
} cuda_layout;

/* A repacked weight: up to four planes, each indexed by row * chunks + chunk.
 *
 * values     Floats, padded with zeros to whole chunks; or signed 8-bit codes; or 16 bytes whose
 *            byte i holds the low four bits of codes i and i + 16; or, for table indexes, those
 *            of columns 2i and 2i + 1.
 * high_bits  With code i = 4 * w + b: for 5 bits, bit w of byte b; for 6 bits, bits 2 * (w % 4) and
 *            the next of byte 4 * (w / 4) + b.
 * scales     For each block, an f16 scale and, with `has_mins`, an f16 scale of the minimums. With
 *            a table, a byte e that stands for 2^(e - 128).
 * groups     Two bytes: the group's scale and minimum or, for 6 bits, the scales of the two halves.
 *            NULL where a block is one chunk. */
typedef struct cuda_matrix {
    const uint8_t *values, *high_bits, *scales, *groups;
    cuda_layout layout;
    int32_t rows, chunks;
    int32_t block_shift; /* a block is 2^block_shift chunks */
    int32_t code_zero;
    int32_t has_mins;
    uint32_t table[4]; /* sixteen signed codes */
} cuda_matrix;

/* Room for kernels that split a sum over thread blocks, the last of which adds the parts up. */
typedef struct cuda_split_space {
    float *partials;    /* [blocks][CUDA_SPLIT_FLOATS] */
    uint32_t *arrivals; /* [blocks], zero between kernels */
    int32_t blocks;
} cuda_split_space;
enum { CUDA_SPLIT_FLOATS = CUDA_QUERY_LINES * (CUDA_MAX_HEAD_SIZE + 2) };

/* ---- What a step tells the device ---- */

typedef struct cuda_row {
    int32_t token; /* negative for token_from_last_step */
    int32_t position;
    int32_t block; /* of the cache, which takes its key and value */
} cuda_row;

/* Neighbouring rows of one sequence, which attend together. */
typedef struct cuda_query_tile {
    int32_t first_row, row_count, position;
    int32_t blocks_at; /* where the sequence's block ids start, in the step's lists */
} cuda_query_tile;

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
    bool sample, want_logprob;
} cuda_request;

typedef struct cuda_result {
    int32_t not_finite, token;
    float logprob;
    int32_t top_tokens[CUDA_TOP_LOGPROBS];
    float top_logprobs[CUDA_TOP_LOGPROBS];
} cuda_result;

/* ---- Matrix products ---- */

/* A product's input, with the work that is fused into reading it. */
typedef struct cuda_input {
    const float *values; /* [rows][width] */
    const float *up;     /* if set, the input is silu(values) * up */
    const float *gains;  /* [width]; if set, the input is normalised */
    const int32_t *pick; /* [count]; if set, the rows to take */
    float epsilon;
    int32_t width, count;
} cuda_input;

/* An input in the forms that products read. Rows are padded with zeros to whole chunks. */
typedef struct cuda_staged {
    int8_t *codes;      /* [CUDA_DOT_TOKENS][chunks][CUDA_CHUNK] */
    float *code_scales; /* [CUDA_DOT_TOKENS][chunks][4]: scale, the sum of each half, unused */
    float *floats;      /* [CUDA_DOT_TOKENS][chunks][CUDA_CHUNK] */
    uint16_t *halves;   /* [count][chunks][CUDA_CHUNK], scaled to stay in range */
    float *half_scales; /* [count] */
} cuda_staged;

typedef struct cuda_part {
    cuda_matrix matrix;
    const float *bias; /* [matrix.rows], or NULL */
    float *out;        /* [count][matrix.rows] */
} cuda_part;

/* Several matrices times one input, in one launch. */
typedef struct cuda_product {
    cuda_input input;
    cuda_part parts[CUDA_MAX_PARTS];
    int32_t part_count;
    bool accumulate; /* adds to `out`, which is the residual stream */
} cuda_product;

/* Writes the forms in `to` that are not NULL. */
void cuda_stage(cuda_device *device, const cuda_input *input, const cuda_staged *to);
/* For up to CUDA_DOT_TOKENS rows. */
void cuda_multiply_dots(cuda_device *device, const cuda_product *product, const cuda_staged *space);
void cuda_multiply_tiles(cuda_device *device, const cuda_product *product, const cuda_staged *space,
                         const cuda_split_space *split);

typedef struct cuda_embedding {
    cuda_matrix table;
    const cuda_row *rows;
    const cuda_result *last_results;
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
    const float *values;      /* [row_count][heads][head_size] */
    const float *gains;       /* [head_size], or NULL for no norm */
    const float *frequencies; /* [head_size / 2], or NULL for no rotation */
    float epsilon, magnitude;
    bool adjacent_pairs;
} cuda_heads;

typedef struct cuda_attention {
    cuda_heads queries, keys, values;
    cuda_cache cache;
    int32_t heads, kv_heads, head_size;
    float scale;
    const cuda_row *rows;
    const cuda_query_tile *tiles;
    const int32_t *lists;
    int32_t row_count, tile_count;
    /* f16 [kv_heads][row_count][heads / kv_heads][head_size rounded up to CUDA_FRAGMENT], with
     * CUDA_FRAGMENT more lines after it that may be read. */
    uint16_t *query_lines;
    float *out; /* [row_count][heads][head_size] */
} cuda_attention;

/* Normalises and rotates the heads, and writes the query lines and the cache. */
void cuda_store_heads(cuda_device *device, const cuda_attention *attention);
void cuda_attend(cuda_device *device, const cuda_attention *attention,
                 const cuda_split_space *split);

/* ---- Sampling ---- */

typedef struct cuda_sampling {
    float *logits; /* [count][vocabulary]; adjusted in place, then put back */
    const cuda_request *requests;
    int32_t *lists;
    cuda_result *results;
    int32_t vocabulary, count;
} cuda_sampling;

void cuda_sample(cuda_device *device, const cuda_sampling *sampling);

#ifdef __cplusplus
}
#endif
