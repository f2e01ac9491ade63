/* What the quantisation methods share: finding a matrix's parts, and checking that they fit. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "formats/safetensors/quantised.h"

enum { NAME_BYTES = 512, SMALLEST_BLOCK = 32, LARGEST_BLOCK = 128, NVFP4_GROUP = 16 };

/* ---- Failures ---- */

void joiner_refuse(joiner *j, const char *format, ...) {
    if (j->status != LATHE_OK) return;
    char way[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(way, sizeof way, format, arguments);
    va_end(arguments);
    j->status = FAIL(j->error, LATHE_ERROR_UNSUPPORTED,
                     "lathe does not read weights quantised %s; use the original model, or a GGUF, "
                     "MLX, AWQ, GPTQ, FP8 or NVFP4 copy",
                     way);
}

void joiner_reject(joiner *j, const tensor *part) {
    if (j->status != LATHE_OK) return;
    const tensor *codes = j->codes;
    if (part == codes)
        j->status =
            FAIL(j->error, LATHE_ERROR_FORMAT,
                 "tensor %s (%s [%s]) does not fit the model's quantisation "
                 "settings" DOWNLOAD_AGAIN,
                 codes->name, part_type(codes), shape_spell(codes->shape, codes->rank).text);
    else
        j->status =
            FAIL(j->error, LATHE_ERROR_FORMAT,
                 "tensor %s (%s [%s]) does not fit its weights, %s (%s [%s]), under the model's "
                 "quantisation settings" DOWNLOAD_AGAIN,
                 part->name, part_type(part), shape_spell(part->shape, part->rank).text,
                 codes->name, part_type(codes), shape_spell(codes->shape, codes->rank).text);
}

/* `count` items that the model file owns, or NULL after any failure. */
static void *allocate(joiner *j, size_t count, size_t size) {
    if (j->status != LATHE_OK) return NULL;
    void *memory = reader_allocate(j->source, count * size);
    if (!memory) j->status = FAIL_MEMORY(j->error);
    return memory;
}

/* ---- Parts ---- */

const char *part_type(const tensor *part) {
    return part->unsupported_type ? part->unsupported_type : block_info_of(part->type)->name;
}

bool part_is(const tensor *part, const char *type) { return strcmp(part_type(part), type) == 0; }

static void mark_taken(joiner *j, const tensor *part) {
    j->is_taken[part - model_file_tensor_at(j->source, 0)] = true;
}

bool joiner_begin(joiner *j, const char *ending) {
    size_t length = strlen(j->codes->name);
    if (!reader_ends_with(j->codes->name, ending) || length > NAME_BYTES / 2) return false;
    j->stem_length = (int)(length - strlen(ending));
    /* Having bytes bounds every size by that of the file. */
    if (j->codes->rank < 2 || j->codes->bytes == 0) joiner_reject(j, j->codes);
    return j->status == LATHE_OK;
}

const tensor *joiner_take(joiner *j, const char *ending) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s%s", j->stem_length, j->codes->name, ending);
    const tensor *part = j->status == LATHE_OK ? model_file_find_tensor(j->source, name) : NULL;
    if (part) mark_taken(j, part);
    return part;
}

const tensor *joiner_require(joiner *j, const char *ending) {
    const tensor *part = joiner_take(j, ending);
    if (!part && j->status == LATHE_OK)
        j->status =
            FAIL(j->error, LATHE_ERROR_FORMAT,
                 "tensor %.*s%s is missing, and %s cannot be read without it" DOWNLOAD_AGAIN,
                 j->stem_length, j->codes->name, ending, j->codes->name);
    return part;
}

tensor joiner_matrix(const joiner *j, int64_t columns) {
    tensor t = *j->codes;
    t.unsupported_type = NULL;
    t.shape[t.rank - 1] = columns;
    t.packing = (matrix_packing){PACKING_STREAMS, .group_rows = 1};
    return t;
}

bool part_fits(const tensor *part, const tensor *t, int64_t rows, int64_t columns) {
    tensor wanted = *t;
    wanted.shape[t->rank - 2] = rows;
    wanted.shape[t->rank - 1] = columns;
    return shapes_agree(part->shape, part->rank, wanted.shape, wanted.rank);
}

scale_format joiner_scale_format(joiner *j, const tensor *scales) {
    if (scales->unsupported_type) joiner_reject(j, scales);
    return scales->type == TYPE_F16    ? SCALE_F16
           : scales->type == TYPE_BF16 ? SCALE_BF16
                                       : SCALE_F32;
}

/* ---- Types ---- */

void joiner_set_integers(joiner *j, tensor *t, int64_t bits, int64_t group, const tensor *scales) {
    int64_t columns = t->shape[t->rank - 1], block = LARGEST_BLOCK;
    if (group == 0 || group >= columns) group = round_up(columns, LARGEST_BLOCK);
    while (block > SMALLEST_BLOCK && group % block != 0) block /= 2;
    t->type = block_type_zero_point(bits, block, joiner_scale_format(j, scales));
    t->packing.group_columns = group;
    if (t->type == TYPE_COUNT || group % block != 0)
        joiner_refuse(j, "to %" PRId64 " bits in groups of %" PRId64 ", as %s is", bits, group,
                      j->codes->name);
}

static void set_byte_scales(joiner *j, tensor *t, const tensor *scales, int64_t group) {
    int64_t columns = t->shape[t->rank - 1];
    if (columns % group != 0 || !part_fits(scales, t, t->shape[t->rank - 2], columns / group))
        joiner_reject(j, scales);
    t->packing.group_columns = group;
    t->packing.scales = (group_plane){scales->data, (size_t)(columns / group), 1};
}

void joiner_set_mxfp4(joiner *j, tensor *t, const tensor *exponents) {
    t->type = TYPE_MXFP4;
    if (!part_is(exponents, "U8") && !part_is(exponents, "F8_E8M0")) joiner_reject(j, exponents);
    set_byte_scales(j, t, exponents, block_info_of(t->type)->block_values);
}

void joiner_set_nvfp4(joiner *j, tensor *t, const tensor *scales, const tensor *whole, float factor,
                      int power) {
    t->type = TYPE_NVFP4;
    if (!part_is(scales, "U8") && !part_is(scales, "F8_E4M3")) joiner_reject(j, scales);
    set_byte_scales(j, t, scales, NVFP4_GROUP);
    if (!whole) return;
    if (whole->unsupported_type || !part_fits(whole, t, 1, 1)) joiner_reject(j, whole);
    t->packing.matrix_rows = t->shape[t->rank - 2];
    int64_t count = tensor_row_count(t) / t->packing.matrix_rows;
    float *values = allocate(j, (size_t)count, sizeof *values);
    if (!values) return;
    block_decode(whole->type, whole->data, values, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = power < 0 ? 1 / (factor * values[i]) : factor * values[i];
        if (!isfinite(values[i]))
            j->status = FAIL(j->error, LATHE_ERROR_FORMAT,
                             "tensor %s holds no usable scale" DOWNLOAD_AGAIN, whole->name);
    }
    t->packing.matrix_scales = values;
}

/* ---- Act-order ---- */

static int64_t group_of(const tensor *groups, int64_t column) {
    int32_t group;
    memcpy(&group, groups->data + column * sizeof group, sizeof group);
    return group;
}

/* compressed-tensors leaves -1 throughout where it has not reordered. */
static bool is_in_order(const tensor *groups, int64_t size) {
    bool is_unset = group_of(groups, 0) == -1;
    for (int64_t column = 0; column < groups->shape[0]; column++)
        if (group_of(groups, column) != (is_unset ? -1 : column / size)) return false;
    return true;
}

void joiner_order_columns(joiner *j, tensor *t, const tensor *groups) {
    int64_t columns = t->shape[t->rank - 1], size = t->packing.group_columns;
    if (!groups) return;
    if (!part_is(groups, "I32") || groups->rank != 1 || groups->shape[0] != columns ||
        columns > INT32_MAX)
        joiner_reject(j, groups);
    if (j->status != LATHE_OK || is_in_order(groups, size)) return;
    int64_t count = divide_up(columns, size);
    int32_t *order = allocate(j, (size_t)(columns + count), sizeof *order);
    if (!order) return;
    int32_t *filled = memset(order + columns, 0, count * sizeof *order); /* [count] */
    for (int32_t column = 0; column < columns; column++) {
        int64_t group = group_of(groups, column);
        if (group < 0 || group >= count || filled[group] == min64(size, columns - group * size)) {
            joiner_reject(j, groups);
            return;
        }
        order[group * size + filled[group]++] = column;
    }
    t->packing.column_order = order;
}

void joiner_add(joiner *j, tensor t, const char *ending) {
    size_t bytes = (size_t)j->stem_length + strlen(ending) + 1;
    char *name = allocate(j, bytes, 1);
    if (!name) return;
    snprintf(name, bytes, "%.*s%s", j->stem_length, j->codes->name, ending);
    t.name = name;
    /* Image towers have such rows, and only using them is an error. */
    if (t.shape[t.rank - 1] % SMALLEST_BLOCK != 0)
        t.unsupported_type = "\"quantised, in rows that are no multiple of 32\"";
    mark_taken(j, j->codes);
    buffer_append(&j->joined, &t, sizeof t);
}
