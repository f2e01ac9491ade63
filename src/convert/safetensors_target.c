/* Writing a Hugging Face folder, with its weights in one safetensors file. */
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "convert/target.h"

/* Tensors follow one another with no gaps, so the widest types go first, and all stay aligned. */
static const size_t VALUE_BYTES[] = {8, 4, 2, 1};
enum { WIDTH_COUNT = 4 };

static block_type stored_type(block_type wanted, int64_t columns, bool is_portable) {
    (void)columns, (void)is_portable;
    return wanted == TYPE_F32 || wanted == TYPE_F16 ? wanted : TYPE_BF16;
}

static size_t value_bytes(const output_tensor *t) {
    if (t->holds_int64) return sizeof(int64_t);
    return t->type == TYPE_MXFP4 ? 1 : block_row_bytes(t->type, 1);
}

/* Tensors' names are ours, and need no escapes. */
static void put_header(buffer *header, const output_model *model) {
    uint64_t offset = 0;
    buffer_append_string(header, "{\"__metadata__\":{\"format\":\"pt\"}");
    for (int width = 0; width < WIDTH_COUNT; width++) {
        for (size_t i = 0; i < output_tensor_count(model); i++) {
            const output_tensor *t = output_tensor_at(model, i);
            if (value_bytes(t) != VALUE_BYTES[width]) continue;
            buffer_printf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", t->name,
                          t->holds_int64        ? "I64"
                          : value_bytes(t) == 1 ? "U8"
                                                : block_info_of(t->type)->name);
            for (int axis = 0; axis < t->rank; axis++)
                buffer_printf(header, "%s%" PRId64, axis ? "," : "", t->shape[axis]);
            uint64_t end = offset + output_tensor_bytes(t);
            buffer_printf(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset, end);
            offset = end;
        }
    }
    buffer_append_string(header, "}");
    buffer_printf(header, "%*s", (int)(-header->length % 8), "");
}

static lathe_status write_weights(const output_model *model, output *out, lathe_error *error) {
    TRY(output_start_file(out, "model.safetensors", error));
    buffer header = {0};
    put_header(&header, model);
    uint64_t length = header.length;
    lathe_status status =
        header.failed ? FAIL_MEMORY(error) : output_write(out, &length, sizeof length, error);
    if (status == LATHE_OK) status = output_write(out, header.data, header.length, error);
    buffer_free(&header);
    TRY(status);
    for (int width = 0; width < WIDTH_COUNT; width++)
        for (size_t i = 0; i < output_tensor_count(model); i++)
            if (value_bytes(output_tensor_at(model, i)) == VALUE_BYTES[width])
                TRY(output_write_tensor(out, output_tensor_at(model, i), error));
    return LATHE_OK;
}

static lathe_status write_file(output *out, const char *name, json_object *content,
                               lathe_error *error) {
    TRY(output_start_file(out, name, error));
    if (json_object_is_type(content, json_type_string))
        return output_write(out, json_object_get_string(content),
                            (size_t)json_object_get_string_len(content), error);
    int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    size_t length;
    const char *text = json_object_to_json_string_length(content, style, &length);
    if (!text) return FAIL_MEMORY(error);
    TRY(output_write(out, text, length, error));
    return output_write(out, "\n", 1, error);
}

static lathe_status write_folder(const output_model *model, output *out, lathe_error *error) {
    TRY(write_file(out, "config.json", model->settings, error));
    json_object_iter file;
    json_object_object_foreachC(model->files, file) TRY(write_file(out, file.key, file.val, error));
    return write_weights(model, out, error);
}

const target safetensors_target = {
    .name = "safetensors", .stored_type = stored_type, .write = write_folder};
