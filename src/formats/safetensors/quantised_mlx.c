/* MLX: X.weight holds each row's codes in 32-bit words, beside X.scales and perhaps X.biases. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "formats/safetensors/quantised.h"

/* A layer's own settings replace the model's whole, and do not add to them. */
static const json_object *layer_settings(const joiner *j) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%.*s", j->stem_length, j->codes->name);
    const json_object *own = json_get_object(j->settings, path);
    return own ? own : j->settings;
}

static void join_affine(joiner *j, const tensor *scales, int64_t row_bits) {
    const json_object *settings = layer_settings(j);
    int64_t bits = json_get_integer(settings, "bits", 4);
    int64_t group = json_get_integer(settings, "group_size", 64);
    scale_format format = joiner_scale_format(j, scales);
    block_type type = block_type_affine(bits, group, format);
    if (type == TYPE_COUNT)
        joiner_refuse(j, "by MLX to %" PRId64 " bits in groups of %" PRId64, bits, group);
    const tensor *biases = joiner_require(j, ".biases");
    if (!biases) return;
    if (row_bits % (bits * group) != 0) joiner_reject(j, j->codes);
    tensor t = joiner_matrix(j, row_bits / bits);
    int64_t rows = t.shape[t.rank - 2], groups = row_bits / bits / group;
    if (!part_fits(scales, &t, rows, groups)) joiner_reject(j, scales);
    if (!part_fits(biases, &t, rows, groups) || !part_is(biases, part_type(scales)))
        joiner_reject(j, biases);
    size_t bytes = (size_t)scale_bytes(format);
    t.type = type;
    t.packing.group_columns = group;
    t.packing.scales = (group_plane){scales->data, groups * bytes, bytes};
    t.packing.offsets = biases->data;
    joiner_add(j, t, ".weight");
}

void join_mlx(joiner *j) {
    if (!part_is(j->codes, "U32") || !joiner_begin(j, ".weight")) return;
    const tensor *scales = joiner_require(j, ".scales");
    if (!scales) return;
    int64_t row_bits = 32 * j->codes->shape[j->codes->rank - 1];
    const char *mode = json_get_string(layer_settings(j), "mode", "affine");
    tensor t = joiner_matrix(j, row_bits / 4);
    if (strcmp(mode, "affine") == 0) {
        join_affine(j, scales, row_bits);
    } else if (strcmp(mode, "mxfp4") == 0) {
        joiner_set_mxfp4(j, &t, scales);
        joiner_add(j, t, ".weight");
    } else if (strcmp(mode, "nvfp4") == 0) {
        /* The global scale is the greatest weight: that of the largest scale and code. */
        joiner_set_nvfp4(j, &t, scales, joiner_take(j, ".global_scale"), 1.0F / (448 * 6), 1);
        joiner_add(j, t, ".weight");
    } else {
        joiner_refuse(j, "by MLX in the mode %.80s", mode);
    }
}
