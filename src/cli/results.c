#include "cli/results.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/name.h"

static const char *volatile unfinished; /* the file to remove if the program is stopped */

static void abandon(int number) {
    if (unfinished) unlink(unfinished);
    signal(number, SIG_DFL);
    raise(number);
}

static lathe_status fail_to_write(const results *out, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_IO, "cannot write %s: %s", out->path ? out->path : "the output",
                strerror(errno));
}

/* Of one length whatever the shape, so that it can be written again once the rows are counted. */
static bool write_npy_header(const results *out) {
    static const char magic[] = "\x93NUMPY\x01\x00\x76\x00"; /* version 1.0, and 118 more bytes */
    char columns[16] = "", header[118];
    if (out->columns) snprintf(columns, sizeof columns, " %d", out->columns);
    snprintf(header, sizeof header, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu,%s)}",
             out->rows, columns);
    return fseek(out->file, 0, SEEK_SET) == 0 && fwrite(magic, sizeof magic - 1, 1, out->file) &&
           fprintf(out->file, "%-117s\n", header) > 0;
}

lathe_status results_open(results *out, const char *path, lathe_error *error) {
    out->file = stdout;
    if (!path || strcmp(path, "-") == 0) return LATHE_OK;
    out->path = path;
    out->is_npy = name_ends_with(path, ".npy");
    struct stat about;
    if (lstat(path, &about) != 0 || S_ISREG(about.st_mode)) /* a link or a device stays one */
        buffer_printf(&out->partial_path, "%s.%ld.partial", path, (long)getpid());
    if (out->partial_path.failed) return FAIL_MEMORY(error);
    unfinished = out->partial_path.data;
    const int stops[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof stops / sizeof *stops; i++)
        if (signal(stops[i], abandon) == SIG_IGN) signal(stops[i], SIG_IGN);
    out->file = fopen(unfinished ? unfinished : path, "wb");
    return out->file && (!out->is_npy || write_npy_header(out)) ? LATHE_OK
                                                                : fail_to_write(out, error);
}

lathe_status results_add_row(results *out, const void *bytes, size_t length, lathe_error *error) {
    out->rows++;
    if (out->is_npy)
        fwrite(bytes, 1, length, out->file);
    else
        cli_write_text(out->file, bytes, length);
    return ferror(out->file) ? fail_to_write(out, error) : LATHE_OK;
}

lathe_status results_close(results *out, lathe_status status, lathe_error *error) {
    if (status == LATHE_OK && out->is_npy && !write_npy_header(out))
        status = fail_to_write(out, error);
    if (out->file && out->file != stdout && fclose(out->file) != 0 && status == LATHE_OK)
        status = fail_to_write(out, error);
    const char *partial = out->partial_path.data;
    if (partial && status == LATHE_OK && rename(partial, out->path) != 0)
        status = fail_to_write(out, error);
    if (partial && status != LATHE_OK) unlink(partial);
    unfinished = NULL;
    buffer_free(&out->partial_path);
    return status;
}
