/* GPTQ and AWQ, which store a matrix by columns. Both have X.scales[groups][rows], and the zero
 * points as X.qzeros[groups][words]. They differ in X.qweight. */
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/json.h"
#include "formats/safetensors/quantised.h"

/* Of a setting that has had two names. */
static const char *text_setting(const joiner *j, const char *key, const char *other_key,
                                const char *otherwise) {
    return json_get_string(j->settings, key, json_get_string(j->settings, other_key, otherwise));
}

static int64_t integer_setting(const joiner *j, const char *key, const char *other_key,
                               int64_t otherwise) {
    return json_get_integer(j->settings, key, json_get_integer(j->settings, other_key, otherwise));
}

static const char *gptq_format(const joiner *j) {
    if (json_get_bool(j->settings, "is_marlin_format", false)) return "marlin";
    return text_setting(j, "checkpoint_format", "format", "gptq");
}

void check_gptq_settings(joiner *j) {
    const char *format = gptq_format(j);
    if (strcmp(format, "gptq") != 0 && strcmp(format, "gptq_v2") != 0)
        joiner_refuse(j, "by GPTQ in the format %.80s", format);
}

void check_awq_settings(joiner *j) {
    const char *version = text_setting(j, "version", "format", "gemm");
    int64_t bits = integer_setting(j, "bits", "w_bit", 4);
    if (strcasecmp(version, "gemm") != 0) joiner_refuse(j, "by AWQ in the version %.80s", version);
    if (bits != 4) joiner_refuse(j, "by AWQ to %" PRId64 " bits", bits);
}

/* GPTQModel's "dynamic" gives layers their own settings by patterns. The shapes say the same. */
static bool differs_by_layer(const joiner *j) {
    const json_object *patterns = json_get_object(j->settings, "dynamic");
    return patterns && json_object_object_length(patterns) > 0;
}

static bool has_shape(const tensor *part, int64_t first, int64_t second) {
    return part->rank == 2 && part->shape[0] == first && part->shape[1] == second;
}

/* A layer's own group is a power of two, or the row. The last of `count` may be unfinished. */
static int64_t group_for(int64_t columns, int64_t count) {
    int64_t group = 1;
    while (group < columns && divide_up(columns, group) > count) group *= 2;
    return group;
}

/* `t` has its shape and kind. */
static void join_groups(joiner *j, tensor t, int64_t bits, const tensor *zeros) {
    const tensor *scales = joiner_require(j, ".scales");
    if (!scales) return;
    int64_t rows = t.shape[0], columns = t.shape[1];
    int64_t group = max64(integer_setting(j, "group_size", "q_group_size", 128), 0);
    if (group == 0 || group > columns) group = columns;
    if (differs_by_layer(j) && scales->shape[0] != divide_up(columns, group))
        group = group_for(columns, scales->shape[0]);
    int64_t groups = divide_up(columns, group), words = divide_up(rows * bits, 32);
    if (!has_shape(scales, groups, rows)) joiner_reject(j, scales);
    if (!has_shape(zeros, groups, words) || !part_is(zeros, "I32")) joiner_reject(j, zeros);
    joiner_set_integers(j, &t, bits, group, scales);
    size_t bytes = (size_t)scale_bytes(joiner_scale_format(j, scales));
    t.packing.file_rows = rows;
    t.packing.scales = (group_plane){scales->data, bytes, rows * bytes};
    t.packing.zeros = (group_plane){zeros->data, sizeof(int32_t), words * sizeof(int32_t)};
    if (t.packing.kind == PACKING_GPTQ) joiner_order_columns(j, &t, joiner_take(j, ".g_idx"));
    joiner_add(j, t, ".weight");
}

/* Returns the zero points, or NULL if there is nothing to join. */
static const tensor *begin(joiner *j) {
    if (!joiner_begin(j, ".qweight")) return NULL;
    if (!part_is(j->codes, "I32") || j->codes->rank != 2) joiner_reject(j, j->codes);
    return joiner_require(j, ".qzeros");
}

void join_gptq(joiner *j) {
    const tensor *zeros = begin(j);
    if (!zeros) return;
    int64_t row_bits = 32 * j->codes->shape[0], rows = j->codes->shape[1];
    int64_t bits = json_get_integer(j->settings, "bits", 4);
    if (differs_by_layer(j) && zeros->bytes) bits = 32 * zeros->shape[1] / rows;
    if (bits != 2 && bits != 3 && bits != 4 && bits != 8) {
        joiner_refuse(j, "by GPTQ to %" PRId64 " bits", bits);
        return;
    }
    if (row_bits % bits != 0) joiner_reject(j, j->codes);
    tensor t = joiner_matrix(j, row_bits / bits);
    t.shape[0] = rows;
    t.packing.kind = PACKING_GPTQ;
    t.packing.zeros_lack_one = strcmp(gptq_format(j), "gptq") == 0;
    join_groups(j, t, bits, zeros);
}

void join_awq(joiner *j) {
    const tensor *zeros = begin(j);
    if (!zeros) return;
    tensor t = joiner_matrix(j, j->codes->shape[0]);
    t.shape[0] = 8 * j->codes->shape[1];
    t.packing.kind = PACKING_AWQ;
    join_groups(j, t, 4, zeros);
}
