/* The methods that keep a matrix W by rows and name its other parts after it, as W_scale:
 * compressed-tensors, ModelOpt, transformers' FP8, FBGEMM, and gpt-oss's MXFP4. */
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "formats/safetensors/quantised.h"

/* ---- Settings ---- */

static bool is_one_of(const char *name, const char *const *known, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, known[i]) == 0) return true;
    return false;
}

void check_modelopt_settings(joiner *j) {
    static const char *const known[] = {
        "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"};
    const json_object *inner = json_get_object(j->settings, "quantization");
    const char *name = json_get_string(inner ? inner : j->settings, "quant_algo", "FP8");
    if (!is_one_of(name, known, COUNT_OF(known))) joiner_refuse(j, "by ModelOpt as %.80s", name);
}

/* A rotation of the weights is in the file already. One of activations would be ours to make. */
static void refuse_transforms(joiner *j) {
    const json_object *transforms = json_get(j->settings, "transform_config");
    json_object *groups = json_get_object(transforms, "config_groups");
    if (!groups) return;
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        const json_object *uses = json_get_array(group.val, "apply");
        for (size_t i = 0; i < json_length(uses); i++) {
            const char *place = json_get_string(json_object_array_get_idx(uses, i), "location", "");
            if (strcmp(place, "weight_input") != 0 && strcmp(place, "weight_output") != 0)
                joiner_refuse(j, "with a transform of activations (transform_config)");
        }
    }
}

void check_compressed_tensors_settings(joiner *j) {
    static const char *const known[] = {
        "dense",          "int-quantized",   "float-quantized",      "naive-quantized",
        "pack-quantized", "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized"};
    const char *format = json_get_string(j->settings, "format", "dense");
    const char *sparse =
        json_get_string(json_get(j->settings, "sparsity_config"), "format", "dense");
    if (strcmp(sparse, "dense") != 0) format = sparse;
    if (!is_one_of(format, known, COUNT_OF(known)))
        joiner_refuse(j, "by compressed-tensors in the format %.80s", format);
    refuse_transforms(j);
}

/* ---- Scales in floats ---- */

static bool is_tiled_by(const tensor *t, const tensor *scales, tile size) {
    int64_t rows = t->shape[t->rank - 2], columns = t->shape[t->rank - 1];
    if (size.rows < 1 || size.columns < 1 || size.rows > INT32_MAX || size.columns > INT32_MAX)
        return false;
    /* In a stack, no tile may be left unfinished where the next matrix starts. */
    if (t->rank > 2 && rows % size.rows != 0) return false;
    return part_fits(scales, t, divide_up(rows, size.rows), divide_up(columns, size.columns));
}

static tile listed_tile(const json_object *sizes) {
    if (json_length(sizes) != 2) return (tile){0, 0};
    return (tile){json_object_get_int64(json_object_array_get_idx(sizes, 0)),
                  json_object_get_int64(json_object_array_get_idx(sizes, 1))};
}

static void add_tile(joiner *j, tile size) {
    for (int i = 0; i < j->tile_count; i++)
        if (j->tiles[i].rows == size.rows && j->tiles[i].columns == size.columns) return;
    if (j->tile_count < MAX_STATED_TILES)
        j->tiles[j->tile_count++] = size;
    else
        joiner_refuse(j, "in over %d sizes of group (config_groups)", MAX_STATED_TILES);
}

void joiner_read_groups(joiner *j) {
    json_object *groups = json_get_object(j->settings, "config_groups");
    if (!groups) return;
    j->needs_zero_points = true;
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        const json_object *weights = json_get(group.val, "weights");
        const json_object *block = json_get_array(weights, "block_structure");
        add_tile(j, block ? listed_tile(block)
                          : (tile){1, json_get_integer(weights, "group_size", 0)});
        if (json_get_bool(weights, "symmetric", true)) j->needs_zero_points = false;
    }
}

/* compressed-tensors says by patterns which layers have which of its settings. Any that fits the
 * scales will do. Gives an empty tile if none does. */
static tile find_tile(const joiner *j, const tensor *t, const tensor *scales) {
    int64_t columns = t->shape[t->rank - 1];
    const json_object *stated = json_get_array(j->settings, "weight_block_size");
    const tile usual[] = {{t->shape[t->rank - 2], columns},
                          {1, columns},
                          stated ? listed_tile(stated) : (tile){128, 128}};
    for (int i = 0; i < j->tile_count; i++)
        if (is_tiled_by(t, scales, j->tiles[i])) return j->tiles[i];
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (is_tiled_by(t, scales, usual[i])) return usual[i];
    return (tile){0, 0};
}

/* False after a failure. */
static bool set_scales(joiner *j, tensor *t, const tensor *scales) {
    size_t bytes = (size_t)scale_bytes(joiner_scale_format(j, scales));
    tile size = find_tile(j, t, scales);
    if (size.rows == 0) joiner_reject(j, scales);
    if (size.rows == 0 || j->status != LATHE_OK) return false;
    int64_t groups = divide_up(t->shape[t->rank - 1], size.columns);
    t->packing.group_rows = size.rows;
    t->packing.group_columns = size.columns;
    t->packing.scales = (group_plane){scales->data, groups * bytes, bytes};
    return true;
}

/* Older files have them even where they are all zero. */
static void refuse_zero_points(joiner *j) {
    const tensor *zeros = joiner_take(j, "_zero_point");
    for (size_t i = 0; zeros && i < zeros->bytes; i++)
        if (zeros->data[i] != 0) joiner_refuse(j, "with unpacked zero points (%s)", zeros->name);
}

static int64_t row_length(const joiner *j) { return j->codes->shape[j->codes->rank - 1]; }

/* ---- The types ---- */

static void join_fp8(joiner *j) {
    /* Despite its name, the first multiplies too. */
    const tensor *scales = joiner_take(j, "_scale_inv");
    if (!scales) scales = joiner_require(j, "_scale");
    if (!scales) return;
    if (scales->unsupported_type)
        joiner_refuse(j, "to FP8 with %s scales, as %s is", part_type(scales), j->codes->name);
    tensor t = joiner_matrix(j, row_length(j));
    if (!set_scales(j, &t, scales)) return;
    t.type = TYPE_FP8;
    t.packing.fp8_scales = joiner_scale_format(j, scales);
    int64_t group = t.packing.group_columns;
    if (group < row_length(j) && group % block_info_of(t.type)->block_values != 0)
        joiner_refuse(j, "to FP8 in blocks of %d columns", (int)group);
    refuse_zero_points(j);
    joiner_add(j, t, "");
}

static void join_fp4(joiner *j) {
    const tensor *scales = joiner_require(j, "_scale");
    if (!scales) return;
    tensor t = joiner_matrix(j, 2 * row_length(j));
    const tensor *multiplier = joiner_take(j, "_scale_2"); /* ModelOpt's */
    if (multiplier)
        joiner_set_nvfp4(j, &t, scales, multiplier, 1, 1);
    else if (part_is(scales, "F8_E4M3"))
        joiner_set_nvfp4(j, &t, scales, joiner_require(j, "_global_scale"), 1, -1);
    else
        joiner_set_mxfp4(j, &t, scales);
    joiner_add(j, t, "");
}

static void join_int8(joiner *j) {
    const tensor *scales = joiner_require(j, "_scale");
    tensor t = joiner_matrix(j, row_length(j));
    if (!scales || !set_scales(j, &t, scales)) return;
    joiner_set_integers(j, &t, 8, t.packing.group_columns, scales);
    t.packing.codes_are_signed = true;
    refuse_zero_points(j);
    joiner_add(j, t, "");
}

/* The last number in W_shape, or 0. */
static int64_t stated_columns(const tensor *shape) {
    size_t bytes = part_is(shape, "I64") ? 8 : part_is(shape, "I32") ? 4 : 0;
    int64_t columns = 0;
    if (bytes && shape->bytes) memcpy(&columns, shape->data + shape->bytes - bytes, bytes);
    return columns;
}

/* Codes and zero points are both stored with half their range added. */
static void join_packed_integers(joiner *j) {
    const tensor *scales = joiner_require(j, "_scale"), *shape = joiner_require(j, "_shape");
    if (!scales || !shape) return;
    int64_t columns = stated_columns(shape), row_bits = 32 * row_length(j);
    if (columns < 1 || row_bits % columns != 0) {
        joiner_reject(j, shape);
        return;
    }
    tensor t = joiner_matrix(j, columns);
    if (!set_scales(j, &t, scales)) return;
    int64_t bits = row_bits / columns, groups = divide_up(columns, t.packing.group_columns);
    joiner_set_integers(j, &t, bits, t.packing.group_columns, scales);
    const tensor *zeros = (j->needs_zero_points ? joiner_require : joiner_take)(j, "_zero_point");
    if (zeros && !part_is(zeros, "I8")) {
        int64_t zero_bits = t.shape[t.rank - 2] * bits;
        if (!part_is(zeros, "I32") || !part_fits(zeros, &t, divide_up(zero_bits, 32), groups) ||
            (t.rank > 2 && zero_bits % 32 != 0))
            joiner_reject(j, zeros);
        t.packing.zeros = (group_plane){zeros->data, groups * sizeof(int32_t), sizeof(int32_t)};
    } else {
        refuse_zero_points(j);
    }
    joiner_order_columns(j, &t, joiner_take(j, "_g_idx"));
    joiner_add(j, t, "");
}

void join_scaled(joiner *j) {
    const tensor *codes = j->codes;
    bool is_packed = reader_ends_with(codes->name, ".weight_packed");
    /* A stack of experts has no ".weight" in its name. */
    if (!is_packed && !reader_ends_with(codes->name, ".weight") &&
        !reader_ends_with(codes->name, "_proj"))
        return;
    if (!joiner_begin(j, is_packed ? "_packed" : "")) return;
    if (part_is(codes, "F8_E4M3"))
        join_fp8(j);
    else if (part_is(codes, "U8"))
        join_fp4(j);
    else if (part_is(codes, "I8"))
        join_int8(j);
    else if (part_is(codes, "I32") && is_packed)
        join_packed_integers(j);
}

/* W_blocks is [experts][rows][blocks][16]. */
void join_mxfp4_blocks(joiner *j) {
    if (!part_is(j->codes, "U8") || !joiner_begin(j, "_blocks")) return;
    if (j->codes->rank != 4 || row_length(j) != 16) joiner_reject(j, j->codes);
    const tensor *exponents = joiner_require(j, "_scales");
    if (!exponents) return;
    tensor t = joiner_matrix(j, 0);
    t.rank = 3;
    t.shape[2] *= 32;
    joiner_set_mxfp4(j, &t, exponents);
    joiner_add(j, t, "");
}
