/* GGUF's NVFP4 and F8_E4M3. Their matrix X.weight is multiplied by the tensor X.scale, which has
 * one number, or one for each expert. The two become one tensor, as they would in a folder. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/reader.h"

enum { NUMBER_OF_NVFP4 = 40, NUMBER_OF_F8_E4M3 = 43 };

bool gguf_set_scaled_type(tensor *t, uint32_t number) {
    static const float ONE = 1; /* the converter leaves out such scales */
    int64_t columns = tensor_matrix(t).columns;
    if (number == NUMBER_OF_NVFP4 && columns % GGUF_NVFP4_VALUES == 0) {
        t->type = TYPE_NVFP4;
        t->packing = (matrix_packing){.kind = PACKING_GGUF_NVFP4};
        t->bytes = (size_t)reader_value_count(t) / GGUF_NVFP4_VALUES * GGUF_NVFP4_BYTES;
    } else if (number == NUMBER_OF_F8_E4M3 && columns % 32 == 0) {
        t->type = TYPE_FP8;
        t->packing = (matrix_packing){.kind = PACKING_STREAMS,
                                      .group_rows = INT64_MAX,
                                      .group_columns =
                                          round_up(columns, block_info_of(TYPE_FP8)->block_values),
                                      .scales.data = (const uint8_t *)&ONE,
                                      .fp8_scales = SCALE_F32};
        t->bytes = (size_t)reader_value_count(t);
    } else if (number == NUMBER_OF_NVFP4 || number == NUMBER_OF_F8_E4M3) {
        t->unsupported_type = number == NUMBER_OF_NVFP4
                                  ? "NVFP4 in rows that are no multiple of 64"
                                  : "F8_E4M3 in rows that are no multiple of 32";
    } else {
        return false;
    }
    return true;
}

/* Gives `matrix` a copy of its scales, and leaves ones in their place. */
static lathe_status move_scales(model_file *source, tensor *matrix, tensor *scales,
                                lathe_error *error) {
    int64_t count = reader_value_count(scales), rows = tensor_row_count(matrix);
    bool has_one_each = matrix->rank == 3 && count == matrix->shape[0];
    if (scales->unsupported_type || scales->type != TYPE_F32 || rows == 0 ||
        (count != 1 && !has_one_each))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "tensor %s should hold one F32 number for each matrix of %s" DOWNLOAD_AGAIN,
                    scales->name, matrix->name);
    float *values = reader_allocate(source, 2 * (size_t)count * sizeof *values);
    if (!values) return FAIL_MEMORY(error);
    block_decode(TYPE_F32, scales->data, values, count);
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return FAIL(error, LATHE_ERROR_FORMAT, "tensor %s holds no usable scale" DOWNLOAD_AGAIN,
                        scales->name);
        values[count + i] = 1;
    }
    scales->data = (const uint8_t *)(values + count);
    if (matrix->type == TYPE_NVFP4) {
        matrix->packing.matrix_scales = values;
        matrix->packing.matrix_rows = rows / count;
    } else {
        matrix->packing.scales = (group_plane){(const uint8_t *)values, sizeof *values, 0};
        matrix->packing.group_rows = rows / count;
    }
    return LATHE_OK;
}

/* The NVFP4 or F8_E4M3 matrix that this tensor scales, or NULL. */
static tensor *matrix_scaled_by(model_file *source, const tensor *t) {
    if (!reader_ends_with(t->name, ".scale")) return NULL;
    char name[256];
    snprintf(name, sizeof name, "%.*s.weight", (int)(strlen(t->name) - strlen(".scale")), t->name);
    tensor *found = (tensor *)model_file_find_tensor(source, name);
    return found && (found->type == TYPE_NVFP4 || found->type == TYPE_FP8) ? found : NULL;
}

/* These say how the maker's own kernels round activations and the KV cache. */
static bool scales_no_weight(const tensor *t) {
    return reader_ends_with(t->name, ".input_scale") || reader_ends_with(t->name, ".k_scale") ||
           reader_ends_with(t->name, ".v_scale");
}

lathe_status gguf_join_scales(model_file *source, lathe_error *error) {
    tensor *tensors = (tensor *)source->tensors.data;
    size_t count = model_file_tensor_count(source), kept = 0;
    bool *is_spent = reader_allocate(source, count + 1);
    if (!is_spent) return FAIL_MEMORY(error);
    /* Gemma 4 has a factor for each expert whatever its type, so that tensor must stay. */
    const char *architecture = json_get_string(source->config, "general.architecture", "");
    bool has_factors = strcmp(architecture, "gemma4") == 0;
    for (size_t i = 0; i < count; i++) {
        tensor *t = &tensors[i], *matrix = matrix_scaled_by(source, t);
        if (matrix) TRY(move_scales(source, matrix, t, error));
        bool stays = has_factors && reader_ends_with(t->name, "ffn_down_exps.scale");
        is_spent[i] = (matrix && !stays) || scales_no_weight(t);
    }
    for (size_t i = 0; i < count; i++)
        if (!is_spent[i]) tensors[kept++] = tensors[i];
    source->tensors.length = kept * sizeof *tensors;
    return LATHE_OK;
}
