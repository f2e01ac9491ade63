/* Opening a LoRA adapter: PEFT's folder, or a GGUF file. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "formats/reader.h"

#define SETTINGS_NAME "adapter_config.json"
#define WEIGHTS_NAME "adapter_model.safetensors"

/* `weights` is the path of the safetensors file, or NULL for the usual one. */
static lathe_status read_folder(model_file *source, const char *weights, lathe_error *error) {
    if (!source->folder) return FAIL_MEMORY(error);
    source->format = FORMAT_HUGGING_FACE;
    TRY(model_file_read_json(source, SETTINGS_NAME, &source->config, error));
    if (!json_object_is_type(source->config, json_type_object))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "its folder has no " SETTINGS_NAME
                    " with its settings; give the folder that PEFT saved, or a GGUF file");
    char usual[PATH_BYTES];
    TRY(reader_join(source->folder, WEIGHTS_NAME, usual, error));
    if (!weights && access(usual, F_OK) != 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "its folder has no " WEIGHTS_NAME
                    "; if it has a .bin file, save the adapter again with PEFT's save_pretrained");
    TRY(safetensors_read(source, weights ? weights : usual, error));
    return reader_index_tensors(source, source->folder, error);
}

static lathe_status read_adapter(model_file *source, const char *path, lathe_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "there is no such file or folder");
    if (S_ISDIR(facts.st_mode)) {
        source->folder = reader_copy_string(source, path, strlen(path));
        return read_folder(source, NULL, error);
    }
    bool is_weights = reader_ends_with(path, ".safetensors");
    if (!is_weights && !reader_ends_with(path, SETTINGS_NAME))
        return reader_read_file(source, path, error);
    const char *slash = strrchr(path, '/');
    source->folder = slash ? reader_copy_string(source, path, (size_t)(slash + 1 - path)) : ".";
    return read_folder(source, is_weights ? path : NULL, error);
}

lathe_status model_file_open_adapter(const char *path, model_file **out, lathe_error *error) {
    *out = calloc(1, sizeof **out);
    return *out ? read_adapter(*out, path, error) : FAIL_MEMORY(error);
}
