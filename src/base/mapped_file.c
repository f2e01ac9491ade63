#include "base/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

/* Open files are listed, because dropping pages is harmless in a file and erases anything else. */
typedef struct listed_file {
    mapped_file file;
    struct listed_file *next;
} listed_file;

static listed_file *open_files;
static pthread_mutex_t open_files_lock = PTHREAD_MUTEX_INITIALIZER;

static lathe_status fail_from_errno(const char *action, const char *path, lathe_error *error) {
    if (errno == ENOENT || errno == ENOTDIR)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s: no such file", path);
    return FAIL(error, LATHE_ERROR_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

static lathe_status map_descriptor(int descriptor, const char *path, mapped_file *file,
                                   lathe_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) return fail_from_errno("read", path, error);
    if (!S_ISREG(facts.st_mode))
        return FAIL(error, LATHE_ERROR_IO, "cannot read %s: it is not a regular file", path);
    if (facts.st_size == 0) return LATHE_OK;
    void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return fail_from_errno("map", path, error);
    *file = (mapped_file){data, (size_t)facts.st_size, facts.st_dev, facts.st_ino};
    return LATHE_OK;
}

lathe_status mapped_file_open(const char *path, mapped_file **out, lathe_error *error) {
    *out = NULL;
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail_from_errno("open", path, error);
    listed_file *listed = calloc(1, sizeof *listed);
    lathe_status status =
        listed ? map_descriptor(descriptor, path, &listed->file, error) : FAIL_MEMORY(error);
    close(descriptor);
    if (status != LATHE_OK) {
        free(listed);
        return status;
    }
    pthread_mutex_lock(&open_files_lock);
    listed->next = open_files;
    open_files = listed;
    pthread_mutex_unlock(&open_files_lock);
    *out = &listed->file;
    return LATHE_OK;
}

void mapped_file_free(mapped_file *file) {
    if (!file) return;
    pthread_mutex_lock(&open_files_lock);
    listed_file **link = &open_files;
    while (&(*link)->file != file) link = &(*link)->next;
    listed_file *listed = *link;
    *link = listed->next;
    pthread_mutex_unlock(&open_files_lock);
    if (file->data) munmap((void *)file->data, file->size);
    free(listed);
}

bool mapped_file_holds(const void *bytes, size_t length) {
    bool held = false;
    pthread_mutex_lock(&open_files_lock);
    for (const listed_file *listed = open_files; listed && !held; listed = listed->next) {
        uintptr_t offset = (uintptr_t)bytes - (uintptr_t)listed->file.data;
        held = offset < listed->file.size && length <= listed->file.size - offset;
    }
    pthread_mutex_unlock(&open_files_lock);
    return held;
}
