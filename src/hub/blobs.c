#include "hub/blobs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/free_space.h"
#include "hub/digest.h"
#include "hub/sources/ollama.h"

enum { WAITING_SECONDS = 24 * 60 * 60, COPY_BYTES = 1 << 20 };

const char *blob_digits(const char *text) {
    bool is_sha256 = strncmp(text, "sha256:", 7) == 0 || strncmp(text, "sha256-", 7) == 0;
    return is_sha256 && digest_is_valid(text + 7, DIGEST_SHA256_DIGITS) ? text + 7 : NULL;
}

static disk_path waiting_path(const char *digest) {
    disk_path folder;
    if (store_blobs_folder(&folder, NULL) != LATHE_OK) return (disk_path){""};
    return disk_format("%s/sha256-%s", folder.text, digest);
}

void blob_stop_waiting(const char *digest) { unlink(waiting_path(digest).text); }

/* ---- Finding ---- */

static bool is_same_file(const char *path, const struct stat *wanted) {
    struct stat facts;
    return stat(path, &facts) == 0 && facts.st_dev == wanted->st_dev &&
           facts.st_ino == wanted->st_ino;
}

/* For the file with `digest`, or else for the digest of `file`. */
typedef struct blob_search {
    const struct stat *file;
    char digest[HUB_DIGEST_SIZE];
    disk_path path;
} blob_search;

static lathe_status search_model(void *context, const stored_model *model, lathe_error *error) {
    (void)error;
    blob_search *search = context;
    for (size_t i = 0; !*search->path.text && i < manifest_file_count(&model->contents); i++) {
        const manifest_file *file = manifest_file_at(&model->contents, i);
        disk_path path = disk_format("%s/%s", model->folder.text, file->name);
        if (search->file ? !digest_is_valid(file->digest, DIGEST_SHA256_DIGITS) ||
                               !is_same_file(path.text, search->file)
                         : strcmp(file->digest, search->digest) != 0)
            continue;
        search->path = path;
        memcpy(search->digest, file->digest, sizeof search->digest);
    }
    return LATHE_OK;
}

static void search_stores(blob_search *search) {
    store_each(search_model, search, NULL);
    if (!*search->path.text) ollama_store_each(search_model, search, NULL);
}

disk_path blob_find(const char *digest) {
    blob_search search = {0};
    snprintf(search.digest, sizeof search.digest, "%s", digest);
    search_stores(&search);
    if (*search.path.text) return search.path;
    disk_path waiting = waiting_path(digest);
    /* A client that is told of it does not send it, so the next upload must not clear it away. */
    utimensat(AT_FDCWD, waiting.text, NULL, 0);
    return access(waiting.text, F_OK) == 0 ? waiting : search.path;
}

bool blob_identify(const char *path, char digest[HUB_DIGEST_SIZE]) {
    struct stat facts;
    blob_search search = {.file = &facts};
    if (stat(path, &facts) == 0) search_stores(&search);
    memcpy(digest, search.digest, sizeof search.digest);
    return *digest;
}

/* ---- Writing ---- */

struct blob_writer {
    int file;
    EVP_MD_CTX *hash;
    disk_path partial;
};

static lathe_status remove_if_old(void *context, const char *path, lathe_error *error) {
    (void)context, (void)error;
    struct stat facts;
    if (stat(path, &facts) == 0 && time(NULL) - facts.st_mtime > WAITING_SECONDS)
        disk_remove(path, NULL);
    return LATHE_OK;
}

static lathe_status start_writer(blob_writer *writer, lathe_error *error) {
    disk_path folder;
    TRY(store_blobs_folder(&folder, error));
    disk_walk(folder.text, 1, remove_if_old, NULL, NULL);
    writer->hash = EVP_MD_CTX_new();
    if (!writer->hash || !EVP_DigestInit_ex(writer->hash, EVP_sha256(), NULL))
        return FAIL_MEMORY(error);
    unsigned long long unique; /* mkstemp would keep the file from the store's other readers */
    if (getentropy(&unique, sizeof unique) != 0)
        return FAIL_DISK(error, "name a file in", folder.text);
    writer->partial = disk_format("%s/%llx.partial", folder.text, unique);
    TRY(disk_make_parents(writer->partial.text, error));
    writer->file = open(writer->partial.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return writer->file < 0 ? FAIL_DISK(error, "write", writer->partial.text) : LATHE_OK;
}

lathe_status blob_writer_open(blob_writer **writer, lathe_error *error) {
    *writer = calloc(1, sizeof **writer);
    if (!*writer) return FAIL_MEMORY(error);
    (*writer)->file = -1;
    lathe_status status = start_writer(*writer, error);
    if (status == LATHE_OK) return status;
    blob_writer_free(*writer);
    *writer = NULL;
    return status;
}

lathe_status blob_writer_add(blob_writer *writer, const void *bytes, size_t length,
                             lathe_error *error) {
    if (!EVP_DigestUpdate(writer->hash, bytes, length)) return FAIL_MEMORY(error);
    if (disk_write_all(writer->file, bytes, length)) return LATHE_OK;
    return FAIL_DISK(error, "write", writer->partial.text);
}

double blob_writer_room(const blob_writer *writer) { return free_space_to_spare(writer->file); }

static lathe_status move_to(const blob_writer *writer, const char *target, lathe_error *error) {
    if (fsync(writer->file) == 0 && rename(writer->partial.text, target) == 0) return LATHE_OK;
    return FAIL_DISK(error, "write", target);
}

static lathe_status keep_if_new(const blob_writer *writer, const char *digest, lathe_error *error) {
    disk_path waiting = waiting_path(digest), found = blob_find(digest);
    bool is_stored = *found.text && strcmp(found.text, waiting.text) != 0;
    return is_stored ? LATHE_OK : move_to(writer, waiting.text, error);
}

lathe_status blob_writer_keep(blob_writer *writer, const char *expected, lathe_error *error) {
    char digest[HUB_DIGEST_SIZE];
    if (!digest_finish(writer->hash, digest)) return FAIL_MEMORY(error);
    if (strcmp(digest, expected) == 0) return keep_if_new(writer, digest, error);
    return FAIL(error, LATHE_ERROR_ARGUMENT, "the bytes have the digest sha256:%s, not sha256:%s",
                digest, expected);
}

void blob_writer_free(blob_writer *writer) {
    if (!writer) return;
    if (writer->file >= 0) {
        close(writer->file);
        unlink(writer->partial.text);
    }
    EVP_MD_CTX_free(writer->hash);
    free(writer);
}

/* ---- Copying ---- */

lathe_status hub_tell(hub_listener listener, hub_progress progress, lathe_error *error) {
    if (!listener.callback || listener.callback(listener.context, &progress)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_CANCELLED, "the model is no longer wanted");
}

static lathe_status add_file(blob_writer *writer, int file, const char *path, hub_listener listener,
                             lathe_error *error) {
    struct stat facts;
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is not a plain file", path);
    const char *slash = strrchr(path, '/');
    hub_progress progress = {HUB_STAGE_CHECKING, slash ? slash + 1 : path,
                             .total = (uint64_t)facts.st_size};
    char *chunk = malloc(COPY_BYTES);
    lathe_status status = chunk ? LATHE_OK : FAIL_MEMORY(error);
    for (ssize_t length; status == LATHE_OK && (length = read(file, chunk, COPY_BYTES));) {
        if (length < 0) {
            if (errno != EINTR)
                status = FAIL(error, LATHE_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
            continue;
        }
        progress.completed += (uint64_t)length;
        status = blob_writer_add(writer, chunk, (size_t)length, error);
        if (status == LATHE_OK) status = hub_tell(listener, progress, error);
    }
    free(chunk);
    return status;
}

lathe_status blob_copy(const char *path, const char *target, hub_listener listener,
                       char digest[HUB_DIGEST_SIZE], lathe_error *error) {
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return FAIL(error, LATHE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    blob_writer *writer;
    lathe_status status = blob_writer_open(&writer, error);
    if (status == LATHE_OK) status = add_file(writer, file, path, listener, error);
    if (status == LATHE_OK && !digest_finish(writer->hash, digest)) status = FAIL_MEMORY(error);
    if (status == LATHE_OK)
        status = target ? move_to(writer, target, error) : keep_if_new(writer, digest, error);
    blob_writer_free(writer);
    close(file);
    return status;
}
