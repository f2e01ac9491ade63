#include "hub/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/mapped_file.h"

disk_path disk_format(const char *format, ...) {
    disk_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

const char *disk_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

disk_path disk_setting(const char *variable, const char *base, const char *suffix) {
    const char *value = disk_variable(variable), *home = disk_variable("HOME");
    /* Service files and .env files pass a tilde on unexpanded. */
    if (value && home && strncmp(value, "~/", 2) == 0) return disk_format("%s%s", home, value + 1);
    if (value) return disk_format("%s", value);
    return base && *base ? disk_format("%s/%s", base, suffix) : (disk_path){""};
}

void disk_describe_failure(lathe_error *error, const char *action, const char *path) {
    bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    bool forbidden = errno == EACCES || errno == EROFS || errno == ENOTDIR;
    error_set(error, LATHE_ERROR_IO, "cannot %s %s: %s%s", action, path, strerror(errno),
              full        ? "; free some space and pull again to resume, or set LATHE_HOME"
              : forbidden ? "; set LATHE_HOME to a folder that you can write to"
                          : "");
}

lathe_status disk_read(const char *path, buffer *contents, lathe_error *error) {
    mapped_file *file;
    TRY(mapped_file_open(path, &file, error));
    buffer_append(contents, file->data, file->size);
    mapped_file_free(file);
    return contents->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

bool disk_write_all(int file, const void *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t written = write(file, (const char *)bytes + done, length - done);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) done += (size_t)written;
    }
    return true;
}

lathe_status disk_replace(const char *path, const char *text, lathe_error *error) {
    disk_path draft = disk_format("%s.new", path);
    int file = open(draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file < 0) return FAIL_DISK(error, "write", path);
    bool done = disk_write_all(file, text, strlen(text)) && fsync(file) == 0 &&
                rename(draft.text, path) == 0;
    lathe_status status = done ? LATHE_OK : FAIL_DISK(error, "write", path);
    close(file);
    return status;
}

bool disk_has_file(const char *path, uint64_t size) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && (uint64_t)facts.st_size == size;
}

lathe_status disk_make_parents(const char *path, lathe_error *error) {
    disk_path copy = disk_format("%s", path);
    for (char *slash = copy.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(copy.text, 0777) != 0 && errno != EEXIST)
            return FAIL_DISK(error, "make the folder", copy.text);
    }
    return LATHE_OK;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

lathe_status disk_remove(const char *path, lathe_error *error) {
    if (nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT) return LATHE_OK;
    return FAIL_DISK(error, "remove", path);
}

lathe_status disk_walk(const char *folder, int depth, disk_visitor *visit, void *context,
                       lathe_error *error) {
    if (depth == 0) return visit(context, folder, error);
    DIR *entries = opendir(folder);
    if (!entries) return LATHE_OK;
    lathe_status status = LATHE_OK;
    for (struct dirent *entry; status == LATHE_OK && (entry = readdir(entries));) {
        if (entry->d_name[0] == '.') continue;
        disk_path path = disk_format("%s/%s", folder, entry->d_name);
        status = disk_walk(path.text, depth - 1, visit, context, error);
    }
    closedir(entries);
    return status;
}

void disk_hide_folder(char *message, const char *folder) {
    for (char *at; (at = strstr(message, folder));) {
        const char *rest = at + strlen(folder);
        rest += strspn(rest, "/: ");
        memmove(at, rest, strlen(rest) + 1);
    }
}
