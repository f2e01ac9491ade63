/* Telling a GGUF file from an APR file. */
#include "base/error.h"
#include "formats/reader.h"

/* Its first bytes decide, since a file in a store may have any name. */
lathe_status reader_read_file(model_file *source, const char *path, lathe_error *error) {
    mapped_file *file;
    TRY(mapped_file_open(path, &file, error));
    bool is_apr = reader_file_starts_with(file, "APR") ||
                  (reader_ends_with(path, ".apr") && !reader_file_starts_with(file, "GGUF"));
    mapped_file_free(file);
    return is_apr ? apr_read(source, path, error) : gguf_read(source, path, error);
}
