/* The part of libmlx that this back end uses, for C.
 *
 * An array is a node of a graph, and is computed only when it is started or read. Every call but
 * mx_open belongs between mx_enter and mx_leave. The first failure makes later calls do nothing and
 * give NULL, and mx_leave reports it, so code that builds a graph checks nothing. An array that a
 * call returns lasts until the next mx_sweep or mx_leave; mx_hold keeps it for longer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lathe.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mx_array mx_array;

typedef enum mx_type { MX_U8, MX_U32, MX_I32, MX_U64, MX_F16, MX_BF16, MX_F32 } mx_type;

static inline size_t mx_type_bytes(mx_type type) {
    return type == MX_U8 ? 1 : type == MX_U64 ? 8 : type == MX_F16 || type == MX_BF16 ? 2 : 4;
}

typedef struct mx_shape {
    int32_t rank;
    int32_t sizes[4]; /* in a reshape, one may be -1 for whatever is left */
} mx_shape;

#define SHAPE(...) ((mx_shape){sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t), {__VA_ARGS__}})

/* ---- The device ---- */

/* Chooses the device, once for the process, and gives its name: Metal's GPU on macOS, else "cpu".
 */
lathe_status mx_open(const char **name, lathe_error *error);
/* Threads take turns: all models share one stream. */
void mx_enter(void);
lathe_status mx_leave(lathe_error *error);
/* What the device's memory has room for, beside the arrays that exist. */
uint64_t mx_spare_bytes(void);
/* Gives the buffers that MLX keeps for reuse back to the system. */
void mx_trim(void);

/* ---- Lifetimes and evaluation ---- */

void mx_sweep(void);
/* Lets go of what `slot` held, and holds `value`, which may be NULL. */
void mx_hold(mx_array **slot, const mx_array *value);
/* Lists an array for the next mx_start. */
void mx_want(const mx_array *a);
/* Sweeps, so that MLX may write over inputs that nothing holds, and starts what is wanted. */
void mx_start(void);
/* Waits until the device is idle and has let go of its inputs. */
void mx_finish(void);
/* Waits for one array, and leaves the device at work on what was started after it. */
void mx_wait(mx_array *a);
/* Waits for an array, which must be contiguous. The host and the GPU share these bytes. */
void *mx_data(mx_array *a);

/* ---- Making and rearranging. A negative axis counts from the end. ---- */

mx_array *mx_empty(mx_type type, mx_shape shape);
mx_array *mx_copy_of(mx_type type, mx_shape shape, const void *values);
mx_array *mx_full(mx_type type, mx_shape shape, float value);
mx_array *mx_scalar(mx_type type, float value);
mx_array *mx_range(mx_type type, int32_t first, int32_t end);
mx_type mx_type_of(const mx_array *a);
mx_array *mx_cast(const mx_array *a, mx_type type);
mx_array *mx_reshape(const mx_array *a, mx_shape shape);
mx_array *mx_swap_axes(const mx_array *a, int first, int second);
/* A view, not a copy. */
mx_array *mx_slice(const mx_array *a, int axis, int32_t first, int32_t count);
/* In order, and in a buffer not much larger than itself. */
mx_array *mx_contiguous(const mx_array *a);
mx_array *mx_join(mx_array *const *arrays, int32_t count, int axis);
mx_array *mx_pad_columns(const mx_array *a, int32_t zeros);
/* `a` with `update` from `first` on. In place, if nothing else holds `a` when this is started. */
mx_array *mx_overwrite(const mx_array *a, const mx_array *update, int axis, int32_t first);
mx_array *mx_take_rows(const mx_array *a, const mx_array *indexes);
/* Each row of `indexes` names columns of the same row of `a`. */
mx_array *mx_take_columns(const mx_array *a, const mx_array *indexes);
mx_array *mx_put_columns(const mx_array *a, const mx_array *indexes, const mx_array *values);

/* ---- Arithmetic. Operands are broadcast, and promoted to the wider type. ---- */

typedef enum mx_unary_op {
    MX_NEGATE,
    MX_ABS,
    MX_EXP,
    MX_LOG,
    MX_TANH,
    MX_SIGMOID,
    MX_IS_NAN,
    /* These work along each row. A row's one result keeps its axis, and ties keep their order. */
    MX_ROW_MAX,
    MX_ROW_ARGMAX,
    MX_ROW_SUM,
    MX_ROW_RUNNING_SUM,
    MX_ROW_SOFTMAX,
    MX_ROW_SORT,
    MX_ROW_ARGSORT,
} mx_unary_op;

typedef enum mx_binary_op {
    MX_ADD,
    MX_SUBTRACT,
    MX_MULTIPLY,
    MX_DIVIDE,
    MX_FLOOR_DIVIDE,
    MX_MIN,
    MX_MAX,
    MX_LOG_ADD_EXP,
    MX_GREATER,
    MX_AT_LEAST,
    MX_AND,
    MX_XOR,
    MX_SHIFT_RIGHT,
} mx_binary_op;

mx_array *mx_unary(mx_unary_op op, const mx_array *a);
mx_array *mx_binary(mx_binary_op op, const mx_array *a, const mx_array *b);
mx_array *mx_where(const mx_array *condition, const mx_array *yes, const mx_array *no);
mx_array *mx_sum(const mx_array *a, int axis);

/* A formula works element by element, on its inputs and constants alone. It is traced once for each
 * set of input types, and a GPU runs it as one kernel. */
typedef mx_array *mx_formula(mx_array *const *inputs);
mx_array *mx_fuse(mx_formula *formula, mx_array *const *inputs, int32_t count);

#define FUSED(formula, ...)                       \
    mx_fuse(formula, (mx_array *[]){__VA_ARGS__}, \
            sizeof((mx_array *[]){__VA_ARGS__}) / sizeof(mx_array *))

/* ---- Matrices ---- */

typedef enum mx_mode { MX_FLOATS, MX_AFFINE, MX_MXFP4, MX_NVFP4 } mx_mode;

typedef struct mx_layout {
    mx_mode mode;
    int32_t bits, group; /* 0 for floats */
} mx_layout;

enum { MX_CODES, MX_SCALES, MX_OFFSETS, MX_PARTS };

/* [..., rows, columns]. Floats have only the first part, and only MX_AFFINE has the last. */
typedef struct mx_matrix {
    mx_layout layout;
    mx_array *parts[MX_PARTS];
} mx_matrix;

mx_matrix mx_quantise(const mx_array *a, mx_layout layout);
mx_array *mx_dequantise(const mx_matrix *m, mx_type type);
/* Each row of x against each row of m. The result has the type of x. */
mx_array *mx_product(const mx_array *x, const mx_matrix *m);
/* The same, against the matrices of a stack that `chosen` names. */
mx_array *mx_gathered_product(const mx_array *x, const mx_matrix *stack, const mx_array *chosen,
                              bool is_sorted);
/* For each row of `shares`, that blend of the rows of a quantised matrix. */
mx_array *mx_blend_rows(const mx_array *shares, const mx_matrix *m);

/* ---- MLX's fused ops ---- */

mx_array *mx_rms_norm(const mx_array *x, const mx_array *gains, float epsilon);
/* x is [rows, heads, 1, size]. The angle is a row's position over a pair's divisor. */
mx_array *mx_rotary(const mx_array *x, int32_t turned_columns, bool adjacent_pairs,
                    const mx_array *positions, const mx_array *divisors);
/* Each is [1, heads, positions, size], and the last query is at the last key. `window` may be 0 and
 * `sinks` NULL. */
mx_array *mx_attention(const mx_array *q, const mx_array *k, const mx_array *v, float scale,
                       int32_t window, const mx_array *sinks);
/* x is [1, rows, width] and `filters` [width, taps, 1]. The result has taps - 1 fewer rows. */
mx_array *mx_convolve_columns(const mx_array *x, const mx_array *filters);

enum { MX_DELTA_Q, MX_DELTA_K, MX_DELTA_V, MX_DELTA_DECAY, MX_DELTA_STRENGTH, MX_DELTA_INPUTS };

/* Inputs are [1, rows, heads, size], the last two without a size. `*state` is NULL for zeros, and
 * becomes the state after the last row. */
mx_array *mx_delta_rule(mx_array *const inputs[MX_DELTA_INPUTS], mx_array **state);

#ifdef __cplusplus
}
#endif
