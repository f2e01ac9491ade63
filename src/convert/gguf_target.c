/* Writing GGUF, version 3. */
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "convert/target.h"
#include "formats/gguf/gguf_types.h"

enum { ALIGNMENT = 32 }; /* the default, so no key states it */

/* A K-quant that does not fit a row gives way to a type with more bits, as in llama.cpp. */
static block_type stored_type(block_type wanted, int64_t columns, bool is_portable) {
    (void)is_portable;
    if (gguf_number_of_type(wanted) >= 0 && columns % block_info_of(wanted)->block_values == 0)
        return wanted;
    return wanted == TYPE_Q4_K ? TYPE_Q5_0 : wanted == TYPE_Q5_K ? TYPE_Q5_1 : TYPE_Q8_0;
}

static void put_integer(buffer *header, uint64_t value, size_t bytes) {
    buffer_append(header, &value, bytes);
}

static void put_string(buffer *header, const char *text, size_t length) {
    put_integer(header, length, 8);
    buffer_append(header, text, length);
}

/* llama.cpp insists on the types that its converter uses: counts are unsigned, and the items of
 * lists are signed. VALUE_TYPE_COUNT for what GGUF has no type for. */
static value_type type_of(const json_object *value, bool is_item) {
    int64_t integer = json_object_get_int64(value);
    switch (json_object_get_type(value)) {
    case json_type_boolean: return VALUE_BOOL;
    case json_type_double: return VALUE_F32;
    case json_type_string: return VALUE_STRING;
    case json_type_array: return VALUE_ARRAY;
    case json_type_int:
        if (!is_item && integer >= 0) return integer <= UINT32_MAX ? VALUE_U32 : VALUE_U64;
        return integer == (int32_t)integer ? VALUE_I32 : VALUE_I64;
    case json_type_null:
    case json_type_object:
    default: return VALUE_TYPE_COUNT;
    }
}

/* Of a list that mixes kinds of number, the widest. */
static value_type item_type(const json_object *list) {
    value_type type = VALUE_STRING;
    for (size_t i = 0; i < json_length(list); i++) {
        value_type next = type_of(json_object_array_get_idx(list, i), true);
        if (i == 0 || next == VALUE_F32 || (next == VALUE_I64 && type == VALUE_I32)) type = next;
    }
    return type == VALUE_TYPE_COUNT ? VALUE_I32 : type;
}

/* The lists that llama.cpp reads only as unsigned 64-bit numbers. */
static bool is_hash_constant(const char *key) {
    return strstr(key, ".ple.layer_multipliers") || strstr(key, ".ple.head_");
}

static void put_value(buffer *header, const char *key, json_object *value, value_type type) {
    if (type == VALUE_STRING) {
        put_string(header, json_object_get_string_len(value) ? json_object_get_string(value) : "",
                   (size_t)json_object_get_string_len(value));
    } else if (type == VALUE_ARRAY) {
        value_type items = item_type(value);
        if ((items == VALUE_I32 || items == VALUE_I64) && is_hash_constant(key)) items = VALUE_U64;
        if (items == VALUE_I32 && strstr(key, ".precompiled_charsmap")) items = VALUE_U8;
        put_integer(header, items, 4);
        put_integer(header, json_length(value), 8);
        for (size_t i = 0; i < json_length(value); i++)
            put_value(header, key, json_object_array_get_idx(value, i), items);
    } else if (type == VALUE_F32) {
        float real = (float)json_object_get_double(value);
        buffer_append(header, &real, sizeof real);
    } else if (type == VALUE_U64) {
        put_integer(header, json_object_get_uint64(value), 8);
    } else {
        put_integer(header, (uint64_t)json_object_get_int64(value),
                    type == VALUE_BOOL || type == VALUE_U8 ? 1
                    : type == VALUE_I64                    ? 8
                                                           : 4);
    }
}

static void put_settings(buffer *header, const json_object *settings) {
    json_object_iter member;
    uint64_t count = 0;
    json_object_object_foreachC(settings, member) {
        count += type_of(member.val, false) != VALUE_TYPE_COUNT;
    }
    put_integer(header, count, 8);
    json_object_object_foreachC(settings, member) {
        value_type type = type_of(member.val, false);
        if (type == VALUE_TYPE_COUNT) continue;
        put_string(header, member.key, strlen(member.key));
        put_integer(header, type, 4);
        put_value(header, member.key, member.val, type);
    }
}

static void put_tensor_list(buffer *header, const output_model *model) {
    int64_t offset = 0;
    for (size_t i = 0; i < output_tensor_count(model); i++) {
        const output_tensor *t = output_tensor_at(model, i);
        put_string(header, t->name, strlen(t->name));
        put_integer(header, (uint64_t)t->rank, 4);
        for (int axis = t->rank - 1; axis >= 0; axis--)
            put_integer(header, (uint64_t)t->shape[axis], 8);
        put_integer(header, (uint64_t)gguf_number_of_type(t->type), 4);
        put_integer(header, (uint64_t)offset, 8);
        offset += round_up((int64_t)output_tensor_bytes(t), ALIGNMENT);
    }
}

static lathe_status write_gguf(const output_model *model, output *out, lathe_error *error) {
    buffer header = {0};
    buffer_append_string(&header, "GGUF");
    put_integer(&header, 3, 4);
    put_integer(&header, output_tensor_count(model), 8);
    put_settings(&header, model->settings);
    put_tensor_list(&header, model);
    lathe_status status =
        header.failed ? FAIL_MEMORY(error) : output_write(out, header.data, header.length, error);
    buffer_free(&header);
    TRY(status);
    for (size_t i = 0; i < output_tensor_count(model); i++) {
        TRY(output_align(out, ALIGNMENT, error));
        TRY(output_write_tensor(out, output_tensor_at(model, i), error));
    }
    return output_align(out, ALIGNMENT, error);
}

const target gguf_target = {.name = "GGUF",
                            .extension = ".gguf",
                            .has_gguf_names = true,
                            .stored_type = stored_type,
                            .write = write_gguf};
