/* A plan: a model's forward pass as a list of ops, written once and run by any back end.
 *
 * Ops read and write values. A value is a float matrix with one row for each token of the step,
 * written by exactly one op: value i is the output of ops[i]. A setting that is zero is off.
 *
 * A draft head's ops may follow the model's, as a second pass. A step runs one pass. Both have the
 * same blocks and working memory, and a matrix that both name is stored once. */
#pragma once

#include <stdbool.h>

#include "lathe.h"
#include "plan/weight.h"

/* In every file that can see an op, a switch must name each kind, even if it has a `default:`. So
 * the compiler lists the places that a new op has to be added to. */
#pragma GCC diagnostic warning "-Wswitch-enum"

typedef int32_t value_id;

typedef enum op_kind {
    OP_EMBED,       /* the table's row for each token */
    OP_ROWS,        /* the floats that the step brings; only as the first op of a pass */
    OP_NORM,        /* x / sqrt(mean(x^2) + epsilon) * gains, over each group of columns */
    OP_LINEAR,      /* matrix * x + bias */
    OP_ROTARY,      /* turns pairs of each head's columns by position * frequency */
    OP_ATTENTION,   /* of inputs q, k, v: caches k and v, then attends causally */
    OP_GATED_FFN,   /* down * activation(gate * x, up * x); it may lack the gate */
    OP_ADD,         /* of two inputs */
    OP_SELECT,      /* keeps the rows that the step asks about; later ops see only those */
    OP_SCALE,       /* x * factor, then perhaps a soft cap */
    OP_GATE,        /* activation(gate, x) of inputs gate and x; gate may be one column wide */
    OP_SLICE,       /* some of the input's columns */
    OP_CONCAT,      /* the columns of two or three inputs, side by side */
    OP_EXPERTS,     /* of inputs x and router logits: a weighted sum of the best experts */
    OP_CONVOLUTION, /* a short causal convolution along each column; recurrent */
    OP_DELTA_RULE,  /* of inputs qkv, a, b: the gated delta rule; recurrent */
    OP_SCAN,        /* of inputs xBC, dt, z: Mamba-2's selective scan and gated norm; recurrent */
    OP_HEAD_LINEAR, /* each head's columns times that head's matrix */
    OP_LATENT_ATTENTION, /* all heads attend causally to the same cached rows */
    OP_STREAMS,          /* work on rows that hold several residual streams */
    OP_NGRAMS,           /* rows of a table, found by hashing the last few tokens; recurrent */
    OP_LAYER_NORM,       /* (x - mean) / sqrt(variance + epsilon) * gains + biases */
    OP_POSITIONS,        /* adds a learned row for each token's position, and one for its type */
    /* These two need each of their sequences whole, in one step. */
    OP_SPAN_ATTENTION, /* of inputs q, k, v: attends both ways within a sequence, with no cache */
    OP_POOL, /* every row of a sequence becomes the mean of its rows, or the first of them */
} op_kind;

/* Where an op keeps what it remembers of a sequence. plan/step.h has their sizes. */
typedef enum cache_kind { CACHE_FULL, CACHE_WINDOW, CACHE_STATE, CACHE_KIND_COUNT } cache_kind;

/* How a gate g acts on a value x. */
typedef enum activation_kind {
    ACTIVATION_SILU,    /* g * sigmoid(g) * x */
    ACTIVATION_GELU,    /* g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2 * x */
    ACTIVATION_SIGMOID, /* sigmoid(g) * x */
    /* With g at most `limit` and x within +-`limit`: g * sigmoid(slope * g) * (x + 1) */
    ACTIVATION_CLAMPED,
    ACTIVATION_IDENTITY,     /* g * x */
    ACTIVATION_RELU_SQUARED, /* max(g, 0)^2 * x */
    ACTIVATION_GELU_ERF,     /* g * (1 + erf(g / sqrt(2))) / 2 * x */
} activation_kind;

typedef struct activation {
    activation_kind kind;
    float limit, slope;
} activation;

typedef struct embed_op {
    weight table;
} embed_op;

typedef struct norm_op {
    const float *gains; /* [group] */
    int32_t group;      /* the input's width, or a head's */
    float epsilon;
} norm_op;

typedef struct linear_op {
    weight matrix;
    const float *bias; /* [matrix.rows], or NULL */
} linear_op;

typedef struct rotary_op {
    const float *frequencies; /* [turned columns / 2]; layers that share them share the pointer */
    /* LongRoPE: every position of a sequence longer than `original_context` takes these instead.
     * NULL and 0 without it. */
    const float *long_frequencies;
    int32_t original_context;
    int32_t head_size;
    int32_t kept_columns; /* at the end of each head, copied and not turned */
    bool adjacent_pairs;  /* pairs are columns (2i, 2i + 1), not (i, i + turned columns / 2) */
    float magnitude;      /* multiplies the turned columns */
    int32_t shift;        /* added to each row's position */
} rotary_op;

/* Chooses what each query sees. Positions form groups of neighbours. A whole group's key is the
 * mean of its positions' keys, normalised, and then rotated as at its first position. Its score is
 * the sum over heads of max(0, query . key). A query sees the best whole groups, the earlier
 * winning a tie, and the positions after the last whole one. */
typedef struct indexer {
    int32_t heads, head_size; /* of its queries; it has one key for a position */
    int32_t group_size;       /* divides a block */
    int32_t chosen;           /* groups */
    norm_op norm;
    rotary_op rotary; /* its pairs are not adjacent */
} indexer;

typedef struct attention_op {
    int32_t cache_index; /* counts from 0 the attention ops that write a cache, of either kind */
    int32_t heads, kv_heads, head_size;
    float scale;        /* multiplies q . k */
    int32_t window;     /* a query sees this many positions, its own among them */
    const float *sinks; /* [heads] one more score in each softmax, with no value; or NULL */
    /* Its only input is q, and it reads the cache of the earlier op with this cache_index, whose
     * kv_heads and head_size it shares. Its window is no wider. */
    bool borrows_cache;
    float cap; /* a scaled score s becomes cap * tanh(s / cap) */
    /* Far queries are sharper: the scale is times 1 + growth * ln(1 + floor(position / period)). */
    float growth;
    int32_t growth_period;
    /* Or NULL. Its queries and keys are two more inputs. Of the settings from `window` on, no other
     * may be used with it. */
    const indexer *indexer;
} attention_op;

/* Where `gate` is left zero, it is ungated: down * activation(up * x, 1). */
typedef struct head_linear_op {
    const weight *matrices; /* [heads], alike in shape and type */
    int32_t heads;
} head_linear_op;

/* Its inputs are q[heads][latent_size], rotary_q[heads][rotary_size], a latent and a rotary key, of
 * which it caches the last two. A score is scale * (q . latent + rotary_q . rotary key), and the
 * values are the latents themselves. */
typedef struct latent_op {
    int32_t heads, latent_size, rotary_size;
    float scale;
} latent_op;

typedef struct gated_ffn_op {
    weight gate, up, down;
    const float *gate_bias, *up_bias, *down_bias; /* each [rows], or NULL */
    activation activation;
} gated_ffn_op;

static inline bool ffn_has_gate(const gated_ffn_op *ffn) { return ffn->gate.rows > 0; }

typedef struct scale_op {
    float factor;
    float cap; /* the result is cap * tanh(x * factor / cap) */
} scale_op;

typedef struct gate_op {
    activation activation;
} gate_op;

/* Out of every `period` columns, `count` from `first` on. */
typedef struct slice_op {
    int32_t first, count, period;
    /* [count], or NULL. With it, column i is the input's order[i], and `period` its width. */
    const int32_t *order;
} slice_op;

/* An expert's score is the softmax of the logits, or the sigmoid of its own. Those with the largest
 * scores are chosen, the lowest index winning a tie. Each one's share is its score, divided by the
 * sum of the chosen scores if `renormalise`. */
typedef struct experts_op {
    const gated_ffn_op *experts; /* [count], alike in shapes, types and activation */
    int32_t count, chosen;
    bool renormalise;
    const float *factors; /* [count] multiply the shares; or NULL */
    bool sigmoid_scores;
    const float *choice_biases; /* [count] are added to sigmoid scores for the choice alone */
    /* The experts form so many groups of neighbours, and only the best groups' may be chosen. A
     * group ranks by its best softmax score, or by the sum of its two best sigmoid scores. */
    int32_t groups, groups_chosen;
} experts_op;

enum { MAX_EXPERTS = 1 << 12, MAX_EXPERT_GROUPS = 32 }; /* far above any real model */
enum { MAX_CHOSEN_EXPERTS = 32, MAX_CONVOLUTION_TAPS = 8 };

/* Its state is the last convolution_history rows of its input. */
typedef struct convolution_op {
    const float *filters; /* [taps][width]; the last tap weighs the newest row */
    int32_t taps;
    const float *bias; /* [width], or NULL */
    bool is_linear;    /* otherwise SiLU follows */
    int32_t gap;       /* rows between two taps: the dilation, less one */
} convolution_op;

static inline int32_t convolution_history(const convolution_op *c) {
    return (c->taps - 1) * (c->gap + 1);
}

/* Input qkv is q[key_heads][key_size], k like q, then v[value_heads][value_size]; a and b have a
 * column for each value head. With q and k each divided by sqrt(sum of squares + 1e-6), and a state
 * S[key_size][value_size] for each value head, a token does:
 *
 *     S *= exp(decay_rate * softplus(a + step_bias))
 *     S += k (sigmoid(b) * (v - k S))
 *     out = q S / sqrt(key_size) */
typedef struct delta_rule_op {
    int32_t key_heads, value_heads, key_size, value_size;
    /* Value head h uses key head h % key_heads, not h / (value_heads / key_heads). */
    bool tiled_heads;
    const float *decay_rates; /* [value_heads], negative */
    const float *step_biases; /* [value_heads] */
} delta_rule_op;

/* Input xBC is x[heads][head_size], B[groups][state_size], then C like B; neighbouring heads share
 * a group. dt has a column for each head, and z is like x. With a state S[state_size][head_size]
 * for each head, a token does:
 *
 *     step = softplus(dt + step_bias)
 *     S = S exp(decay_rate * step) + B (step * x)
 *     y = (C S + skip * x) * silu(z)
 *
 * The result is y normalised as by OP_NORM over each `norm_group` columns. */
typedef struct scan_op {
    int32_t heads, head_size, groups, state_size;
    const float *decay_rates;         /* [heads], negative */
    const float *step_biases, *skips; /* [heads] */
    const float *gains;               /* [heads * head_size] */
    int32_t norm_group;
    float epsilon;
} scan_op;

static inline int32_t scan_input_width(const scan_op *scan) {
    return scan->heads * scan->head_size + 2 * scan->groups * scan->state_size;
}

/* The first input x is [count][size]; s counts its streams. */
typedef enum streams_work {
    STREAMS_NORM, /* each stream normalised as by OP_NORM, with gains of its own */
    STREAMS_MIX,  /* with gates like x: the mean of sigmoid(gates[s]) * x[s], one stream wide */
    STREAMS_ADD,  /* with y[size] and logits[count]: x[s] + streams_added_share(logits[s]) * y */
    /* With keys like x, and y[size]: streams_matched_share(x[s] . keys[s]) * y */
    STREAMS_MATCH,
} streams_work;

typedef struct streams_op {
    streams_work work;
    int32_t count, size;
    const float *gains; /* [count][size], for a norm */
    float epsilon;
} streams_op;

enum { MAX_NGRAM_ORDER = 8, MAX_NGRAM_HEADS = 256 };

/* For each n from 2 to `order`, the hash of the last n tokens is the exclusive or of each times its
 * multiplier, in 64 bits. Each of that n's heads takes row offset + hash mod size, and the result
 * is all heads' rows side by side. The separator stands for every token before the last separator,
 * and for those before the sequence. */
typedef struct ngram_op {
    const weight
        *shards; /* [shard_count]: the table, in runs of as many rows; the last has the rest */
    int32_t shard_count;
    int32_t order, heads_per_order;
    lathe_token separator;
    const int64_t *multipliers;     /* [order], the newest token's first */
    const int64_t *offsets, *sizes; /* [heads] */
} ngram_op;

typedef struct layer_norm_op {
    const float *gains, *biases; /* [width]; the biases may be NULL */
    float epsilon;
} layer_norm_op;

typedef struct positions_op {
    const float *positions; /* [position_count][width], or NULL */
    const float *types;     /* [type_count][width], or NULL. A pair's second text takes row 1 */
    int32_t position_count, type_count;
} positions_op;

typedef struct span_attention_op {
    int32_t heads, kv_heads, head_size;
    float scale;   /* multiplies q . k */
    int32_t reach; /* a query sees only keys that are at most this far away, on either side */
    /* [heads][2 * longest - 1], or NULL: added to a score, by the key's position less the query's.
     * No sequence is longer than `longest`. */
    const float *biases;
    int32_t longest;
} span_attention_op;

typedef struct pool_op {
    bool takes_first;
} pool_op;

enum { OP_MAX_INPUTS = 5 };

typedef struct op {
    op_kind kind;
    int32_t layer; /* for messages; -1 outside the layers */
    int32_t width; /* of its output */
    int32_t input_count;
    value_id inputs[OP_MAX_INPUTS];
    union {
        embed_op embed;
        norm_op norm;
        linear_op linear;
        rotary_op rotary;
        attention_op attention;
        head_linear_op head_linear;
        latent_op latent;
        gated_ffn_op gated_ffn;
        scale_op scale;
        gate_op gate;
        slice_op slice;
        experts_op experts;
        convolution_op convolution;
        delta_rule_op delta_rule;
        scan_op scan;
        streams_op streams;
        ngram_op ngrams;
        layer_norm_op layer_norm;
        positions_op positions;
        span_attention_op span_attention;
        pool_op pool;
    };
} op;

typedef enum pass_kind { PASS_MODEL, PASS_DRAFT } pass_kind;

/* The ops that one step runs: from `first` to `logits`. */
typedef struct plan_pass {
    value_id first, select, hidden, logits;
} plan_pass;

/* Immutable once built. It owns its ops and what they point to, apart from the weights' bytes. */
typedef struct plan {
    op *ops;
    int32_t op_count;
    int32_t cache_count;      /* attention ops that write a cache */
    int32_t window;           /* the widest of any attention op; 0 if none slides */
    bool is_recurrent;        /* some op keeps a state */
    int32_t original_context; /* that of its rotary ops with long frequencies; or 0 */
    value_id select;          /* the one OP_SELECT of the model's pass */
    value_id hidden;          /* the final normalised state, after `select` */
    value_id logits;          /* the last op of that pass */
    plan_pass draft;          /* all 0 without a head; its logits are as wide as the model's */
    /* What the head takes from the model's pass, as wide as the head's input rows and `hidden`. It
     * comes before `select` if the head has a cache to fill. */
    value_id features;
    /* [op_count]: the last op that reads each value; itself if none does, or READ_BY_CALLER. */
    const value_id *last_reads;
    struct plan_storage *storage;
} plan;

enum { READ_BY_CALLER = INT32_MAX }; /* the hidden state and the logits outlive every op */

static inline bool plan_has_head(const plan *p) { return p->draft.first > 0; }

static inline plan_pass plan_pass_of(const plan *p, pass_kind kind) {
    return kind == PASS_DRAFT ? p->draft : (plan_pass){0, p->select, p->hidden, p->logits};
}

/* Whether the value has a row for each output of the step, not for each token. */
static inline bool plan_is_selected(const plan *p, value_id value) {
    return value >= (value > p->logits ? p->draft.select : p->select);
}

/* Whether the head keeps keys and values of its own, and so must see every position. */
static inline bool plan_head_has_cache(const plan *p) {
    return plan_has_head(p) && p->features < p->select;
}

static inline const float *rotary_frequencies(const rotary_op *rotary, bool is_long) {
    return is_long && rotary->long_frequencies ? rotary->long_frequencies : rotary->frequencies;
}

static inline cache_kind attention_cache_kind(const attention_op *attention) {
    return attention->window ? CACHE_WINDOW : CACHE_FULL;
}

/* ---- What is true of an op on every back end ---- */

const char *op_kind_name(op_kind kind);

enum { OP_MAX_MATRICES = 3 };

typedef struct op_weights {
    const weight *table; /* in which it looks rows up; or NULL */
    /* That it multiplies by: a linear op's one; or gate (if any), up and down. */
    const weight *matrices[OP_MAX_MATRICES];
    int32_t matrix_count;
    int32_t sets, sets_read; /* of such matrices, and those that a token uses */
} op_weights;

/* `set` picks the expert, the head or the table's shard, and is otherwise 0. All sets' matrices are
 * alike in shapes and types. */
op_weights op_weights_of(const op *o, int32_t set);

/* What an op keeps of a sequence. All is zero if it keeps nothing, as when it borrows a cache. */
typedef struct op_cache {
    cache_kind kind;
    int32_t kv_heads, head_size; /* of each position's keys, and of its values */
    int64_t state_floats;
    int64_t index_values;  /* of an indexer, in each block; never quantised */
    bool keys_hold_values; /* so only they are kept */
} op_cache;

op_cache op_cache_of(const op *o);
static inline int op_cache_copies(op_cache cache) { return cache.keys_hold_values ? 1 : 2; }
static inline int64_t op_state_floats(const op *o) { return op_cache_of(o).state_floats; }

/* Whether a row's result depends on its token, its position or the rest of its sequence. */
bool op_reads_sequence(const op *o);

/* What multiplies q . k for a query at this position. */
float attention_scale_at(const attention_op *attention, int32_t position);

/* 2 sigmoid(logit / count) */
float streams_added_share(const streams_op *streams, float logit);
/* The sigmoid of the signed square root of product / sqrt(size). */
float streams_matched_share(const streams_op *streams, float product);

/* The op that writes the cache which this one reads: itself, unless it borrows. */
value_id plan_cache_writer(const plan *p, const attention_op *attention);

/* The op of the model's pass whose table or matrix an op of the head shares; or else itself. */
value_id plan_weight_owner(const plan *p, value_id value);

void plan_free(plan *p);
