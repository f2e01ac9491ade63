#include "convert/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "convert/recoder.h"

struct output {
    const staging *place;
    const lathe_convert_options *options;
    recoder *recoder;
    int file; /* -1 if none is open */
    uint64_t file_bytes;
    uint64_t done_bytes, total_bytes; /* of tensors */
    output_watcher *watch;
    void *watch_context;
};

static lathe_status fail_from_errno(const output *out, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_IO, "cannot write %s: %s", out->place->destination,
                strerror(errno));
}

/* The bytes reach the disk before the name does. */
static lathe_status end_file(output *out, lathe_error *error) {
    if (out->file < 0) return LATHE_OK;
    if (fsync(out->file) != 0) return fail_from_errno(out, error);
    int closed = close(out->file);
    out->file = -1;
    return closed == 0 ? LATHE_OK : fail_from_errno(out, error);
}

static lathe_status create_file(output *out, const char *path, lathe_error *error) {
    TRY(end_file(out, error));
    out->file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    out->file_bytes = 0;
    return out->file < 0 ? fail_from_errno(out, error) : LATHE_OK;
}

lathe_status output_start_file(output *out, const char *name, lathe_error *error) {
    char path[2 * STAGING_PATH_BYTES];
    const char *slash = strchr(name, '/');
    if (slash) {
        snprintf(path, sizeof path, "%s/%.*s", out->place->path, (int)(slash - name), name);
        if (mkdir(path, 0777) != 0 && errno != EEXIST) return fail_from_errno(out, error);
    }
    snprintf(path, sizeof path, "%s/%s", out->place->path, name);
    return create_file(out, path, error);
}

lathe_status output_write(output *out, const void *bytes, size_t length, lathe_error *error) {
    if (out->watch) out->watch(out->watch_context, bytes, length);
    for (size_t done = 0; done < length;) {
        ssize_t written = write(out->file, (const char *)bytes + done, length - done);
        if (written < 0 && errno != EINTR) return fail_from_errno(out, error);
        if (written > 0) done += (size_t)written;
    }
    out->file_bytes += length;
    return LATHE_OK;
}

lathe_status output_align(output *out, size_t alignment, lathe_error *error) {
    static const char zeros[64];
    return output_write(out, zeros, (alignment - out->file_bytes % alignment) % alignment, error);
}

void output_watch(output *out, output_watcher *watch, void *context) {
    out->watch = watch;
    out->watch_context = context;
}

static lathe_status report(output *out, uint64_t more_bytes, lathe_error *error) {
    const lathe_convert_options *options = out->options;
    out->done_bytes += more_bytes;
    if (!options->progress ||
        options->progress(options->context, out->done_bytes, out->total_bytes))
        return LATHE_OK;
    return FAIL(error, LATHE_ERROR_CANCELLED, "the conversion was cancelled");
}

lathe_status output_write_tensor(output *out, const output_tensor *t, lathe_error *error) {
    for (int64_t row = 0; row < output_tensor_rows(t);) {
        recoded_rows made;
        TRY(recoder_run(out->recoder, t, row, &made, error));
        TRY(output_write(out, made.bytes, made.length, error));
        TRY(report(out, made.length, error));
        row += made.rows;
    }
    return LATHE_OK;
}

lathe_status output_write_model(const target *format, const output_model *model,
                                const staging *place, const lathe_convert_options *options,
                                lathe_error *error) {
    output out = {.place = place, .options = options, .file = -1};
    for (size_t i = 0; i < output_tensor_count(model); i++)
        out.total_bytes += output_tensor_bytes(output_tensor_at(model, i));
    const output_tensor *copied = format->copies_tied_head ? output_model_tied_table(model) : NULL;
    if (copied) out.total_bytes += output_tensor_bytes(copied);
    lathe_status status = recoder_create(options->threads, &out.recoder, error);
    if (status == LATHE_OK) status = report(&out, 0, error);
    if (status == LATHE_OK && !place->is_folder) status = create_file(&out, place->path, error);
    if (status == LATHE_OK) status = format->write(model, &out, error);
    if (status == LATHE_OK) status = end_file(&out, error);
    if (status == LATHE_OK) status = report(&out, 0, error); /* flushing can take a while */
    if (out.file >= 0) close(out.file);
    recoder_free(out.recoder);
    return status;
}
