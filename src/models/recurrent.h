/* Parts of the layers that carry a state from token to token, for models that mix them with
 * attention. */
#pragma once

#include "models/decoder.h"

/* For a family whose GGUF marks each layer without attention by having no KV heads. */
bool recurrent_gguf_layer_attends(decoder *d);
/* Tells conversion which kind the current layer is. */
void recurrent_note_layer(decoder *d, bool attends);

/* config.json has a setting for it. In GGUF, the tensor's presence says it. */
bool recurrent_has_bias(decoder *d, const char *setting_key, names part, bool otherwise);

/* A short convolution of x, which has `width` columns. `shape` is filled in with the rest. */
value_id recurrent_convolve(decoder *d, value_id x, int64_t width, names part, setting taps,
                            bool has_bias, convolution_op shape);

enum { PROJECTION_PIECES = 3 };

/* One matrix from the model's width, whose rows give several values. */
void recurrent_project(decoder *d, value_id x, names part, bool has_bias,
                       const int32_t widths[PROJECTION_PIECES], value_id out[PROJECTION_PIECES]);

/* What config.json calls the parts of a Mamba-2 layer. */
typedef struct mamba_names {
    const char *module;
    const char *heads, *groups, *state_size, *taps, *convolution_bias, *projection_bias;
} mamba_names;

/* A whole Mamba-2 mixer, of `inner` columns between its projections. */
value_id recurrent_mamba(decoder *d, value_id x, const mamba_names *keys, int64_t inner);
