/* Opening a model's files, in any format. Calls in this folder run one way: from here to the reader
 * of each format, and from those to reader.c and model_file.c. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/json.h"
#include "base/model_files.h"
#include "base/sized_struct.h"
#include "formats/reader.h"

static lathe_status read_path(model_file *source, const char *path, lathe_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0) {
        if (errno == ENOENT || errno == ENOTDIR)
            return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s: no such file or folder", path);
        return FAIL(error, LATHE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    }
    if (S_ISDIR(facts.st_mode)) return folder_read(source, path, NULL, error);
    if (!reader_ends_with(path, ".safetensors")) return reader_read_file(source, path, error);
    const char *slash = strrchr(path, '/');
    const char *folder = slash ? reader_copy_string(source, path, (size_t)(slash + 1 - path)) : ".";
    if (!folder) return FAIL_MEMORY(error);
    return folder_read(source, folder, slash ? slash + 1 : path, error);
}

static lathe_status gather_parts(model_file *source, lathe_model_files files, lathe_error *error) {
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        if (!model_files_get(&files, part))
            model_files_set(&files, part,
                            json_get_string(source->config, MODEL_PARTS[part].key, NULL));
    source->parts = model_files_copy(&files);
    return source->parts ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status model_file_open_all(const lathe_model_files *given, model_file **out,
                                 lathe_error *error) {
    *out = NULL;
    lathe_model_files files = {0};
    if (given) TRY(sized_struct_read(&files, sizeof files, given, "lathe_model_files", error));
    if (!files.path) return FAIL(error, LATHE_ERROR_ARGUMENT, "path is NULL: name a model");
    model_file *source = calloc(1, sizeof *source);
    if (!source) return FAIL_MEMORY(error);
    lathe_status status = read_path(source, files.path, error);
    if (status == LATHE_OK) status = gather_parts(source, files, error);
    if (status == LATHE_OK)
        *out = source;
    else
        model_file_free(source);
    return status;
}

lathe_status model_file_open(const char *path, model_file **out, lathe_error *error) {
    return model_file_open_all(MODEL_FILES_AT(path), out, error);
}

lathe_status lathe_model_files_read(const lathe_model_files *given, lathe_model_files **files,
                                    lathe_error *error) {
    if (!files) return FAIL(error, LATHE_ERROR_ARGUMENT, "files is NULL: pass its address");
    *files = NULL;
    model_file *source;
    TRY(model_file_open_all(given, &source, error));
    *files = source->parts;
    source->parts = NULL;
    model_file_free(source);
    return LATHE_OK;
}
