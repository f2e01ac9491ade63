#include "engine/cache/disk/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/error.h"
#include "base/free_space.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static const char FOLDER[] = "lathe-prefixes";
/* Its lock is the right to add and evict. It holds the entries' total size, or more. */
static const char USAGE[] = "usage";
/* Only the lock's holder writes it, so killed processes leave at most this one file behind. */
static const char INCOMING[] = "incoming";

enum { NAME_LENGTH = 2 * sizeof(prefix_name), DISK_BLOCK = 4096, BILLION = 1000000000 };
/* A process that was stopped while it held the lock must not stop this one. */
static const double LOCK_SECONDS = 2;

typedef struct file_name {
    char text[NAME_LENGTH + 1];
} file_name;

static file_name spell(prefix_name name) {
    file_name file;
    for (size_t i = 0; i < sizeof name.bytes; i++)
        snprintf(file.text + 2 * i, 3, "%02x", name.bytes[i]);
    return file;
}

static int open_in(const disk_store *store, const char *name, int flags) {
    return openat(store->folder, name, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
}

int64_t disk_store_footprint(size_t size) {
    return round_up((int64_t)(size + sizeof(prefix_name)), DISK_BLOCK);
}

int64_t disk_store_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * BILLION + now.tv_nsec;
}

/* ---- Making room ---- */

typedef struct listing {
    double age; /* seconds */
    int64_t bytes;
    file_name name;
} listing;

static int compare_ages(const void *a, const void *b) {
    double first = ((const listing *)a)->age, second = ((const listing *)b)->age;
    return (first < second) - (first > second);
}

/* Returns their total size, or -1. */
static int64_t list_entries(const disk_store *store, buffer *entries) {
    int descriptor = open_in(store, ".", O_RDONLY | O_DIRECTORY);
    DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!folder) {
        if (descriptor >= 0) close(descriptor);
        return -1;
    }
    int64_t total = 0;
    double now = (double)time(NULL);
    for (const struct dirent *each; (each = readdir(folder));) {
        struct stat facts;
        if (strspn(each->d_name, "0123456789abcdef") != NAME_LENGTH ||
            strlen(each->d_name) != NAME_LENGTH ||
            fstatat(store->folder, each->d_name, &facts, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        listing entry = {.age = now - (double)facts.st_mtim.tv_sec -
                                (double)facts.st_mtim.tv_nsec / BILLION,
                         .bytes = round_up(min64(facts.st_size, store->limit + 1), DISK_BLOCK)};
        memcpy(entry.name.text, each->d_name, sizeof entry.name.text);
        buffer_append(entries, &entry, sizeof entry);
        total += entry.bytes;
    }
    closedir(folder);
    return entries->failed ? -1 : total;
}

static int64_t spare_bytes(const disk_store *store) {
    double spare = free_space_to_spare(store->folder);
    return spare < (double)store->limit ? (int64_t)spare : store->limit;
}

/* Counts the entries afresh and, if `more` bytes do not fit, evicts enough to make counts rare.
 * Returns the total with those bytes, or -1 if there is no room for them. */
static int64_t make_room(const disk_store *store, int64_t more) {
    unlinkat(store->folder, INCOMING, 0);
    buffer entries = {0};
    int64_t used = list_entries(store, &entries);
    int64_t room = min64(store->limit, used + spare_bytes(store));
    if (used > 0 && used + more > room) {
        listing *all = (listing *)entries.data;
        size_t count = entries.length / sizeof *all;
        qsort(all, count, sizeof *all, compare_ages);
        for (size_t i = 0; i < count && used + more > room - room / 16; i++)
            if (unlinkat(store->folder, all[i].name.text, 0) == 0) used -= all[i].bytes;
    }
    buffer_free(&entries);
    return used >= 0 && used + more <= room ? used + more : -1;
}

/* Returns the descriptor of USAGE, whose closing gives the lock back; or -1. */
static int lock(const disk_store *store) {
    int usage = open_in(store, USAGE, O_RDWR | O_CREAT);
    double deadline = seconds_now() + LOCK_SECONDS;
    while (usage >= 0 && flock(usage, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || seconds_now() > deadline) {
            close(usage);
            return -1;
        }
        nanosleep(&(struct timespec){.tv_nsec = BILLION / 2000}, NULL);
    }
    return usage;
}

/* The total is kept twice, once inverted, so that a damaged one is noticed. */
static bool record_usage(int usage, int64_t used) {
    const int64_t record[] = {used, ~used};
    return pwrite(usage, record, sizeof record, 0) == sizeof record && used >= 0;
}

/* Before the bytes are written, so that a killed process can only leave the total too high. */
static bool claim(const disk_store *store, int usage, int64_t bytes) {
    int64_t record[2];
    bool fits = pread(usage, record, sizeof record, 0) == sizeof record &&
                record[0] == ~record[1] && record[0] >= 0 && record[0] <= store->limit - bytes &&
                bytes <= spare_bytes(store);
    return record_usage(usage, fits ? record[0] + bytes : make_room(store, bytes));
}

/* ---- Opening ---- */

static bool make_folders(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool exists = access(path, F_OK) == 0 || mkdir(path, 0700) == 0 || errno == EEXIST;
        *slash = '/';
        if (!exists) return false;
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST;
}

lathe_status disk_store_open(disk_store *store, const char *path, int64_t limit,
                             lathe_error *error) {
    *store = (disk_store){.folder = -1, .limit = limit};
    char own[PATH_MAX];
    errno = ENAMETOOLONG;
    if (snprintf(own, sizeof own, "%s/%s", path, FOLDER) < (int)sizeof own && make_folders(own))
        store->folder = open(own, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
    struct stat facts;
    if (store->folder < 0 || fstat(store->folder, &facts) != 0) {
        bool is_full = errno == ENOSPC || errno == EDQUOT;
        return FAIL(error, is_full ? LATHE_ERROR_BUSY : LATHE_ERROR_IO,
                    "cannot keep a cache in %s: %s", own, strerror(errno));
    }
    if (facts.st_uid != geteuid() || facts.st_mode & (S_IRWXG | S_IRWXO))
        return FAIL(error, LATHE_ERROR_IO,
                    "cannot keep a cache in %s, as it is open to other users: remove it, or name "
                    "another folder",
                    own);
    if (faccessat(store->folder, ".", W_OK, AT_EACCESS) != 0)
        return FAIL(error, LATHE_ERROR_IO, "cannot keep a cache in %s: %s", own, strerror(errno));
    int usage = lock(store);
    if (usage < 0) return LATHE_OK;
    record_usage(usage, make_room(store, 0)); /* the limit may be lower than it was */
    close(usage);
    return LATHE_OK;
}

void disk_store_close(disk_store *store) {
    if (store->folder >= 0) close(store->folder);
}

/* ---- Entries ---- */

/* It covers the name, so that no entry passes for another. */
static prefix_name checksum(prefix_name name, const void *bytes, size_t size) {
    XXH128_hash_t hash = XXH3_128bits(bytes, size);
    return prefix_name_add(name, &hash, sizeof hash);
}

static bool stamp_file(const disk_store *store, const char *name, int64_t stamp) {
    struct timespec time = {.tv_sec = stamp / BILLION, .tv_nsec = stamp % BILLION};
    return utimensat(store->folder, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) ==
           0;
}

bool disk_store_has(const disk_store *store, prefix_name name) {
    file_name file = spell(name);
    struct stat facts;
    return fstatat(store->folder, file.text, &facts, AT_SYMLINK_NOFOLLOW) == 0;
}

bool disk_store_restamp(const disk_store *store, prefix_name name, int64_t stamp) {
    file_name file = spell(name);
    return stamp_file(store, file.text, stamp);
}

static FILE *open_stream(const disk_store *store, const char *name, int flags, const char *mode) {
    int descriptor = open_in(store, name, flags);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, mode);
    if (!stream && descriptor >= 0) close(descriptor);
    return stream;
}

bool disk_store_read(disk_store *store, prefix_name name, void *bytes, size_t size) {
    file_name file = spell(name);
    FILE *stream = open_stream(store, file.text, O_RDONLY, "rb");
    if (!stream && (errno == ENOENT || errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return false;
    prefix_name sum;
    bool is_whole = stream && fread(bytes, 1, size, stream) == size &&
                    fread(&sum, sizeof sum, 1, stream) == 1 && fgetc(stream) == EOF;
    if (stream) fclose(stream);
    if (is_whole && prefix_name_equals(sum, checksum(name, bytes, size))) {
        store->read_bytes += (int64_t)size;
        return true;
    }
    unlinkat(store->folder, file.text, 0);
    store->errors++;
    return false;
}

static bool write_incoming(const disk_store *store, const void *bytes, size_t size,
                           prefix_name sum) {
    unlinkat(store->folder, INCOMING, 0);
    FILE *stream = open_stream(store, INCOMING, O_WRONLY | O_CREAT | O_EXCL, "wb");
    if (!stream) return false;
    bool is_whole =
        fwrite(bytes, 1, size, stream) == size && fwrite(&sum, sizeof sum, 1, stream) == 1;
    return fclose(stream) == 0 && is_whole;
}

bool disk_store_write(disk_store *store, prefix_name name, const void *bytes, size_t size,
                      int64_t stamp) {
    file_name file = spell(name);
    prefix_name sum = checksum(name, bytes, size);
    int usage = lock(store);
    bool is_written = usage >= 0 && claim(store, usage, disk_store_footprint(size)) &&
                      write_incoming(store, bytes, size, sum) &&
                      stamp_file(store, INCOMING, stamp) &&
                      renameat(store->folder, INCOMING, store->folder, file.text) == 0;
    if (usage >= 0 && !is_written) unlinkat(store->folder, INCOMING, 0);
    if (usage >= 0) close(usage);
    if (is_written)
        store->written_bytes += (int64_t)size;
    else
        store->errors++;
    return is_written;
}
