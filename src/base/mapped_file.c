#include "base/mapped_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"

/* Open files are listed, because dropping pages is harmless in a file and erases anything else. */
typedef struct listed_file {
    mapped_file file; /* first, so that its pointer is also this one's */
    int descriptor;   /* which follows the file through renaming */
    struct timespec written_at;
    atomic_bool has_changed;
    struct listed_file *next;
} listed_file;

static listed_file *open_files;
static pthread_mutex_t open_files_lock = PTHREAD_MUTEX_INITIALIZER;

static listed_file *file_at(const void *address) {
    listed_file *listed = open_files;
    while (listed && (uintptr_t)address - (uintptr_t)listed->file.data >= listed->file.size)
        listed = listed->next;
    return listed;
}

/* ---- Reading past the end of a file that has shrunk ---- */

static struct sigaction earlier_action;
static bool is_guarded;

/* The lock is safe here: the fault is this thread's own, and no holder reads a mapping. */
static bool replace_with_zeros(const void *address) {
    pthread_mutex_lock(&open_files_lock);
    listed_file *listed = file_at(address);
    if (listed) listed->has_changed = true;
    bool is_replaced = listed && mmap((void *)listed->file.data, listed->file.size, PROT_READ,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    pthread_mutex_unlock(&open_files_lock);
    return is_replaced;
}

static void on_bus_error(int number, siginfo_t *facts, void *context) {
    int saved = errno;
    bool is_fault = facts->si_code == BUS_ADRERR || facts->si_code == BUS_OBJERR;
    bool is_ours = is_fault && replace_with_zeros(facts->si_addr);
    errno = saved;
    if (is_ours) return;
    if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        sigaction(number, &earlier_action, NULL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, facts, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

static void guard(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!is_guarded) is_guarded = sigaction(SIGBUS, &action, &earlier_action) == 0;
}

/* So that the library can be unloaded. A handler that came later may pass signals on to ours. */
static void stop_guarding(void) {
    struct sigaction now;
    if (sigaction(SIGBUS, NULL, &now) == 0 && now.sa_sigaction == on_bus_error)
        is_guarded = sigaction(SIGBUS, &earlier_action, NULL) != 0;
}

/* ---- Opening ---- */

static struct timespec time_of_writing(const struct stat *facts) {
#ifdef __APPLE__
    return facts->st_mtimespec;
#else
    return facts->st_mtim;
#endif
}

static lathe_status fail_from_errno(const char *action, const char *path, lathe_error *error) {
    if (errno == ENOENT || errno == ENOTDIR)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s: no such file", path);
    return FAIL(error, LATHE_ERROR_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

static lathe_status map_descriptor(int descriptor, const char *path, listed_file *listed,
                                   lathe_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) return fail_from_errno("read", path, error);
    if (!S_ISREG(facts.st_mode))
        return FAIL(error, LATHE_ERROR_IO, "cannot read %s: it is not a regular file", path);
    listed->descriptor = descriptor;
    listed->written_at = time_of_writing(&facts);
    if (facts.st_size == 0) return LATHE_OK;
    void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return fail_from_errno("map", path, error);
    listed->file = (mapped_file){data, (size_t)facts.st_size, facts.st_dev, facts.st_ino};
    return LATHE_OK;
}

lathe_status mapped_file_open(const char *path, mapped_file **out, lathe_error *error) {
    *out = NULL;
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail_from_errno("open", path, error);
    listed_file *listed = calloc(1, sizeof *listed);
    lathe_status status =
        listed ? map_descriptor(descriptor, path, listed, error) : FAIL_MEMORY(error);
    if (status != LATHE_OK) {
        close(descriptor);
        free(listed);
        return status;
    }
    pthread_mutex_lock(&open_files_lock);
    guard();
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
    if (!open_files) stop_guarding();
    pthread_mutex_unlock(&open_files_lock);
    if (file->data) munmap((void *)file->data, file->size);
    close(listed->descriptor);
    free(listed);
}

/* A write sets the time before it changes a byte. */
bool mapped_file_has_changed(const mapped_file *file) {
    listed_file *listed = (listed_file *)file;
    struct stat facts;
    if (fstat(listed->descriptor, &facts) != 0) return listed->has_changed;
    struct timespec now = time_of_writing(&facts), then = listed->written_at;
    if ((size_t)facts.st_size != file->size || now.tv_sec != then.tv_sec ||
        now.tv_nsec != then.tv_nsec)
        listed->has_changed = true;
    return listed->has_changed;
}

bool mapped_file_version(const mapped_file *file, int64_t version[MAPPED_FILE_VERSION_SIZE]) {
    enum { COARSEST_CLOCK_SECONDS = 2 };
    struct stat facts = {0};
    bool is_known = fstat(((const listed_file *)file)->descriptor, &facts) == 0;
    /* Unlike the time of writing, no program can set this one. */
#ifdef __APPLE__
    struct timespec changed = facts.st_ctimespec;
#else
    struct timespec changed = facts.st_ctim;
#endif
    struct timespec written = time_of_writing(&facts);
    const int64_t numbers[MAPPED_FILE_VERSION_SIZE] = {
        (int64_t)facts.st_dev, (int64_t)facts.st_ino, facts.st_size,  written.tv_sec,
        written.tv_nsec,       changed.tv_sec,        changed.tv_nsec};
    memcpy(version, numbers, sizeof numbers);
    return is_known && changed.tv_sec + COARSEST_CLOCK_SECONDS < time(NULL) &&
           !mapped_file_has_changed(file);
}

bool mapped_file_holds(const void *bytes, size_t length) {
    pthread_mutex_lock(&open_files_lock);
    const listed_file *listed = file_at(bytes);
    bool held =
        listed && length <= listed->file.size - ((uintptr_t)bytes - (uintptr_t)listed->file.data);
    pthread_mutex_unlock(&open_files_lock);
    return held;
}
