/* The kernels and their arguments. Every pointer here is to device memory, and every function
 * only queues work. A launch depends on the step's counts alone, never on its tokens or positions,
 * so a recorded step can be replayed. */
#pragma once

#include "backends/cuda/blas.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    CUDA_CHUNK = 32,        /* a matrix's row is cut into chunks of this many columns */
    CUDA_STRIP = 8,         /* rows of a matrix that are stored together */
    CUDA_DOT_TOKENS = 8,    /* larger steps always use tensor cores */
    CUDA_BLOCK_TOKENS = 32, /* KV_BLOCK_TOKENS */
    CUDA_QUERY_LINES = 64,  /* pairs of token and query head that share one read of the cache */
    CUDA_NARROW_HEAD = 256, /* a wider head takes two warps, which halves the query lines */
    CUDA_MAX_HEAD_SIZE = 512,
    CUDA_FRAGMENT = 16,     /* the side of a tensor-core operand */
    CUDA_TOP_LOGPROBS = 20, /* MAX_TOP_LOGPROBS */
    CUDA_MAX_PARTS = 4,
    CUDA_MAX_EXPERTS = 4096,
    CUDA_MAX_TAPS = 8,       /* MAX_CONVOLUTION_TAPS */
    CUDA_RUN_TOKENS = 32,    /* recurrent ops cut a sequence's new tokens into runs of this many */
    CUDA_LONG_SEQUENCE = 16, /* from this many new tokens, the delta rule takes whole runs */
    CUDA_RUN_KEY_SIZE = 128, /* the largest for which it does */
    CUDA_MAX_KEY_SIZE = 256,
};

typedef enum cuda_layout {
    LAYOUT_CODES2, /* unsigned codes of this many bits */
    LAYOUT_CODES3,
    LAYOUT_CODES4,
    LAYOUT_CODES5,
    LAYOUT_CODES6,
    LAYOUT_CODES8,
    LAYOUT_TABLE4, /* indexes into a table of codes */
    LAYOUT_E4M3,
    LAYOUT_F16, /* from here on, there are no scales */
    LAYOUT_BF16,
    LAYOUT_F32,
} cuda_layout;

/* From byte `start` of a strip: [cell][CUDA_STRIP][bytes], where a cell serves 2^shift chunks. */
typedef struct cuda_plane {
    int32_t start, bytes, shift;
} cuda_plane;

typedef enum cuda_scale_form { SCALES_F16, SCALES_TOP_OF_F32, SCALES_EXPONENT } cuda_scale_form;
typedef enum cuda_group_form { GROUPS_BYTES, GROUPS_NIBBLES, GROUPS_E4M3 } cuda_group_form;

/* In each half of a chunk, value = scale * group_scale * (code - zero) - min_scale * group_min.
 * Types differ in where those lie, so each is picked from its cell by a byte permutation. */
typedef struct cuda_scaling {
    cuda_scale_form scale_form;
    cuda_group_form group_form;
    /* __byte_perm's selectors, which put a scale at the top of a word. Past its cell are zeros. */
    uint32_t scale_pick, min_scale_pick;
    uint32_t wide_min_mask; /* all ones if, in place of those zeros, comes the cell of groups */
    /* The byte of the cell, or one of the two below. Group scales are stored plus 128. A byte of
     * nibbles has a scale below a minimum, and they are spread to bytes i and i + 2 first. */
    uint32_t group_scale_at[2], group_min_at[2];
    float zero;
} cuda_scaling;
enum { CUDA_NO_GROUP_MIN = 4, CUDA_NO_GROUP_SCALE = 6 };

/* A repacked weight. Its rows are interleaved in strips of CUDA_STRIP, so that a warp's reads are
 * contiguous. A strip has up to four planes:
 *
 * values     First, in cells of 16 bytes: floats, padded with zeros to whole chunks, or codes. Word
 *            w of a chunk's codes has columns 4w, 4w + 2, 4w + 1 and 4w + 3 in its bytes. Four low
 *            bits lie at bit 4 * (w / 4) of the bytes of word w % 4. Two, in cells of 8 bytes, lie
 *            at bit 2 * (w % 4) of word w / 4. Table indexes are nibbles, in the codes' order.
 * high bits  Two, as above; or one, at bit w of the bytes of a single word.
 * scales     A block's scale, then that of its minimums if they have their own.
 * groups     The small scales and minimums of a chunk, or a block's zero point; or a 32-bit scale
 *            of minimums, which would make the other cell too wide.
 *
 * Each expert starts a new strip, and `rows` counts those of one. */
typedef struct cuda_matrix {
    const uint8_t *strips;
    /* For each strip, the exponent bits of a float. Divided by it, the weights suit f16's range. */
    const uint8_t *units;
    cuda_layout layout;
    int32_t rows, chunks, strip_bytes;
    cuda_plane high_bits, scales, groups;
    cuda_scaling scaling;
    uint32_t table[4]; /* sixteen codes */
} cuda_matrix;

/* Room for kernels that split a sum over thread blocks, the last of which adds the parts up. */
typedef struct cuda_split_space {
    float *partials;    /* [blocks][CUDA_SPLIT_FLOATS] */
    uint32_t *arrivals; /* [blocks], zero between kernels */
    int32_t blocks;
} cuda_split_space;
enum { CUDA_SPLIT_FLOATS = CUDA_QUERY_LINES * (CUDA_NARROW_HEAD + 4) };

/* ---- What a step tells the device ---- */

typedef struct cuda_row {
    int32_t token; /* negative for token_from_last_step */
    int32_t position;
    int32_t block, window_block; /* of each cache, which take its key and value */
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
    bool sample, want_logprob;
} cuda_request;

typedef struct cuda_result {
    int32_t not_finite, token;
    float logprob;
    int32_t top_tokens[CUDA_TOP_LOGPROBS];
    float top_logprobs[CUDA_TOP_LOGPROBS];
} cuda_result;

/* ---- Work on each row ---- */

/* As activation_kind and activation in plan/plan.h, which C++ cannot read. */
typedef enum cuda_gating { GATING_SILU, GATING_GELU, GATING_SIGMOID, GATING_CLAMPED } cuda_gating;
typedef struct cuda_activation {
    cuda_gating kind;
    float limit, slope;
} cuda_activation;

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
    float *out; /* [count][width] */
    int32_t width, count;
} cuda_rowwise;

void cuda_run_rowwise(cuda_device *device, const cuda_rowwise *rowwise);

typedef struct cuda_turn {
    const float *frequencies; /* [pairs] */
    int32_t pairs;            /* at the start of each head; 0 for no rotation */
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
} cuda_rotation;

void cuda_rotate(cuda_device *device, const cuda_rotation *rotation);

/* ---- Matrix products ---- */

/* A product's input, with the work that is fused into reading it. */
typedef struct cuda_input {
    const float *values; /* [count][width] */
    const float *up;     /* if set, the input is activation(values, up) */
    cuda_activation activation;
    const float *gains; /* [width]; if set, the input is normalised */
    float epsilon;
    int32_t width, count;
} cuda_input;

/* An input in the forms that products read. Rows are padded with zeros to whole chunks. */
typedef struct cuda_staged {
    int8_t *codes;      /* [count][chunks][CUDA_CHUNK], in the order of a matrix's codes */
    float *code_scales; /* [count][chunks][4]: scale, the sum of each half, unused */
    float *floats;      /* [count][chunks][CUDA_CHUNK] */
    uint16_t *halves;   /* [count][chunks][CUDA_CHUNK], scaled to stay in range */
    float *factors;     /* [count], by which a row's products are still to be multiplied */
} cuda_staged;

/* The scratch that products share. */
typedef struct cuda_product_space {
    cuda_staged staged;
    cuda_split_space split;
    cuda_blas *blas; /* on the host; or NULL */
    uint16_t *panel; /* with `blas`, the most cuda_panel_bytes of any matrix but an expert's */
} cuda_product_space;

bool cuda_wants_blas(const cuda_device *device, int32_t tokens);
size_t cuda_panel_bytes(const cuda_device *device, const cuda_matrix *matrix);

typedef struct cuda_part {
    cuda_matrix matrix;
    const float *bias; /* [experts][matrix.rows], or NULL */
    float *out;        /* [count or visits][matrix.rows] */
} cuda_part;

/* A run of `order` whose visits are all to one expert. */
typedef struct cuda_expert_tile {
    int32_t expert, first, count;
} cuda_expert_tile;

/* Which expert each row of a product's output is for. Visit t * chosen + j is that of token t to
 * its j-th expert. Dots follow `experts`; tiles follow `order` and `tiles`. */
typedef struct cuda_visits {
    int32_t *experts;        /* [count]; NULL for a product without experts */
    int32_t *order;          /* [count] the visits, grouped by expert */
    cuda_expert_tile *tiles; /* [tile_count], the spare ones empty */
    int32_t count, tile_count;
    int32_t tile_size; /* 0 if they are not grouped */
    int32_t per_input; /* visit v multiplies input row v / per_input */
} cuda_visits;

/* Several matrices times one input, in one launch. */
typedef struct cuda_product {
    cuda_input input;
    cuda_part parts[CUDA_MAX_PARTS];
    int32_t part_count;
    const float *addend; /* shaped like the only part's output; or NULL */
    cuda_visits visits;
} cuda_product;

/* These choose the kernels that suit the batch. */
void cuda_multiply(cuda_device *device, const cuda_product *product,
                   const cuda_product_space *space);
/* `narrow` reads the two parts of `widen` through a gate. Their own outputs may go unwritten. */
void cuda_feed_forward(cuda_device *device, const cuda_product *widen, const cuda_product *narrow,
                       const cuda_product_space *space);

/* Routes each token, and runs its experts. A cuda_rowwise then mixes their outputs. */
typedef struct cuda_experts {
    const float *logits;  /* [count][expert_count] */
    const float *factors; /* [expert_count], or NULL */
    float *shares;        /* [count][chosen] */
    cuda_visits visits;   /* only its pointers are set */
    cuda_product widen, narrow;
    int32_t expert_count, chosen, count;
    bool renormalise;
} cuda_experts;

enum { CUDA_SMALLEST_TILE = 8 };

/* Each expert that is visited may end in a tile that is not full. */
static inline int32_t cuda_most_expert_tiles(int32_t visits, int32_t experts, int32_t tile_size) {
    return visits / tile_size + (visits < experts ? visits : experts);
}

void cuda_run_experts(cuda_device *device, const cuda_experts *experts,
                      const cuda_product_space *space);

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
    const float *values; /* [row_count][heads][head_size] */
    const float *gains;  /* [head_size], or NULL for no norm */
    float epsilon;
    cuda_turn turn;
} cuda_heads;

typedef struct cuda_attention {
    cuda_heads queries, keys, values; /* the last two are zero if the cache is borrowed */
    cuda_cache cache;
    int32_t heads, kv_heads, head_size;
    int32_t context;    /* the most positions in a sequence */
    int32_t window;     /* 0 for none */
    const float *sinks; /* [heads], or NULL */
    float scale;
    const cuda_row *rows;
    const cuda_tile *tiles;
    const int32_t *lists;
    int32_t row_count, tile_count;
    /* f16 [kv_heads][row_count][heads / kv_heads][head_size rounded up to CUDA_FRAGMENT] */
    uint16_t *query_lines;
    float *out; /* [row_count][heads][head_size] */
} cuda_attention;

/* Normalises and rotates the heads, and writes the query lines and the cache. */
void cuda_store_heads(cuda_device *device, const cuda_attention *attention);
void cuda_attend_prompts(cuda_device *device, const cuda_attention *attention,
                         const cuda_split_space *split);
/* Does the work of both, for a step in which each sequence has one row. */
void cuda_attend_tokens(cuda_device *device, const cuda_attention *attention,
                        const cuda_split_space *split);

/* ---- Recurrent ops ---- */

/* What they share. */
typedef struct cuda_recurrence {
    float *states; /* [state id][the op's floats] */
    const cuda_sequence *sequences;
    const cuda_tile *runs;
    int32_t sequence_count, run_count;
    int32_t long_sequences;
} cuda_recurrence;

/* A state is [taps - 1][width]. */
typedef struct cuda_convolution {
    cuda_recurrence recurrence;
    const float *values;  /* [rows][width], like `out` */
    const float *filters; /* [taps][width] */
    float *out;
    int32_t width, taps;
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

/* ---- Sampling ---- */

enum { CUDA_STRETCH_TOKENS = 256 };

/* What one warp found in a stretch of a row. Index 0 is of the raw logits, and 1 of the scores that
 * are sampled from. Tokens are held with their scores, as ranks.cuh defines. */
typedef struct cuda_stretch {
    uint64_t best[2];
    uint64_t luckiest; /* the token that the draw would pick if the stretch were all */
    float total[2];    /* of the weights, that of the best being 1 */
} cuda_stretch;

typedef struct cuda_sampling {
    float *logits; /* [count][vocabulary]; adjusted in place, then put back */
    const cuda_request *requests;
    int32_t *lists;
    cuda_result *results;
    cuda_stretch *stretches; /* [count][stretches in the vocabulary] */
    int32_t vocabulary, count;
} cuda_sampling;

void cuda_sample(cuda_device *device, const cuda_sampling *sampling);

#ifdef __cplusplus
}
#endif
