/* Quantised safetensors: joining a matrix's codes, scales and zero points into one tensor.
 * Private to this folder. */
#pragma once

#include "formats/reader.h"

/* The values that share a scale. */
typedef struct tile {
    int64_t rows, columns;
} tile;

enum { MAX_STATED_TILES = 64 };

/* The first failure is kept in `status`; after it nothing is found and nothing is added. */
typedef struct joiner {
    model_file *source;
    json_object *settings; /* of the quantisation */
    bool *is_taken;        /* [tensor count] it is part of a joined tensor, or of no use */
    buffer joined;         /* tensor[] */
    lathe_status status;
    lathe_error *error;

    /* What the settings' config_groups say, whichever layers they are for. */
    tile tiles[MAX_STATED_TILES]; /* [tile_count], all different */
    int tile_count;
    bool needs_zero_points;

    /* The current matrix. Its parts' names share their first stem_length bytes. */
    const tensor *codes;
    int stem_length;
} joiner;

/* Called for each tensor as j->codes. If it holds a matrix's codes, joins that matrix. */
typedef void join_function(joiner *j);
join_function join_mlx, join_gptq, join_awq, join_scaled, join_mxfp4_blocks;

/* Sets `tiles` and `needs_zero_points`. */
void joiner_read_groups(joiner *j);

/* Each refuses the variants of its method that lathe does not read. */
void check_gptq_settings(joiner *j);
void check_awq_settings(joiner *j);
void check_compressed_tensors_settings(joiner *j);
void check_modelopt_settings(joiner *j);

/* Fails because the model is quantised in the way that the arguments describe. */
void joiner_refuse(joiner *j, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Fails because `part` does not suit the current matrix. */
void joiner_reject(joiner *j, const tensor *part);

/* Whether the codes' name has this ending. What precedes it is then the stem. */
bool joiner_begin(joiner *j, const char *ending);
/* The part with this ending, or NULL. The second fails if there is none. */
const tensor *joiner_take(joiner *j, const char *ending);
const tensor *joiner_require(joiner *j, const char *ending);

const char *part_type(const tensor *part); /* as safetensors spells it */
bool part_is(const tensor *part, const char *type);

/* A matrix, or a stack of them, of the codes' shape but for its last size. */
tensor joiner_matrix(const joiner *j, int64_t columns);
/* Whether `part` has `rows` by `columns` entries for each matrix of the stack `t`. Sizes of 1 are
 * ignored, as writers disagree about them. */
bool part_fits(const tensor *part, const tensor *t, int64_t rows, int64_t columns);
/* Fails unless the part holds floats. */
scale_format joiner_scale_format(joiner *j, const tensor *scales);

/* Each of these sets t->type, and what the packing says of its arguments. */

/* A group of 0 is a whole row. */
void joiner_set_integers(joiner *j, tensor *t, int64_t bits, int64_t group, const tensor *scales);
void joiner_set_mxfp4(joiner *j, tensor *t, const tensor *exponents);
/* Matrix i is also multiplied by (factor * whole[i]) ^ power; `whole` may be NULL. */
void joiner_set_nvfp4(joiner *j, tensor *t, const tensor *scales, const tensor *whole, float factor,
                      int power);

/* Sets the column order from each column's group, which may be NULL. */
void joiner_order_columns(joiner *j, tensor *t, const tensor *groups);
/* Adds `t` under the stem and this ending. */
void joiner_add(joiner *j, tensor t, const char *ending);
