#include "hub/fetch.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/digest.h"

/* Content networks refuse to send tens of gigabytes in one answer. */
#define LONGEST_RANGE ((uint64_t)4 << 30)

typedef struct fetch {
    pull_job *job;
    const hub_source *source;
    const manifest_file *file;
    const fetch_places *places;
    EVP_MD_CTX *digest;
    uint64_t length;    /* of what has gone into the digest */
    int partial;        /* open for appending, while a file arrives */
    bool expects_range; /* the next bytes are the first of an answer to a resumed request */
} fetch;

static lathe_status report(fetch *f, hub_stage stage, lathe_error *error) {
    f->job->http.progress =
        (hub_progress){stage, f->file->name, f->file->digest, f->length, f->file->size, NULL};
    return http_report(&f->job->http, error);
}

static lathe_status restart_digest(fetch *f, lathe_error *error) {
    f->length = 0;
    return digest_start(f->digest, f->file->digest, f->file->size) ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status add_to_digest(fetch *f, const char *bytes, size_t length, hub_stage stage,
                                  lathe_error *error) {
    if (length > f->file->size - f->length)
        return FAIL(error, LATHE_ERROR_FORMAT, "%s is longer than the hub said; pull again later",
                    f->file->name);
    if (!EVP_DigestUpdate(f->digest, bytes, length)) return FAIL_MEMORY(error);
    f->length += length;
    return report(f, stage, error);
}

static lathe_status check_digest(fetch *f, lathe_error *error) {
    char actual[HUB_DIGEST_SIZE];
    if (!digest_finish(f->digest, actual)) return FAIL_MEMORY(error);
    if (f->length == f->file->size && strcmp(actual, f->file->digest) == 0) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "%s does not match its digest, and was discarded; pull again, and check any proxy",
                f->file->name);
}

/* Starts the digest afresh with a file's bytes, copying them to `copy` unless that is negative. */
static lathe_status read_file(fetch *f, const char *path, int copy, lathe_error *error) {
    TRY(restart_digest(f, error));
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return FAIL_DISK(error, "read", path);
    lathe_status status = LATHE_OK;
    char chunk[1 << 16];
    for (ssize_t length; status == LATHE_OK && (length = read(file, chunk, sizeof chunk));) {
        if (length < 0)
            status = FAIL_DISK(error, "read", path);
        else if (copy >= 0 && !disk_write_all(copy, chunk, (size_t)length))
            status = FAIL_DISK(error, "write", f->file->name);
        else
            status = add_to_digest(f, chunk, (size_t)length, HUB_STAGE_CHECKING, error);
    }
    close(file);
    return status;
}

static lathe_status empty_partial(fetch *f, lathe_error *error) {
    if (ftruncate(f->partial, 0) != 0) return FAIL_DISK(error, "empty", f->places->partial.text);
    return restart_digest(f, error);
}

static lathe_status take_bytes(void *context, const http_reply *reply, const char *bytes,
                               size_t length, lathe_error *error) {
    fetch *f = context;
    if (f->expects_range && reply->code != 206) TRY(empty_partial(f, error));
    f->expects_range = false;
    if (!disk_write_all(f->partial, bytes, length)) return FAIL_DISK(error, "write", f->file->name);
    return add_to_digest(f, bytes, length, HUB_STAGE_DOWNLOADING, error);
}

/* Keeps asking for the rest, for as long as each try gets further than any before it. */
static lathe_status download_rest(fetch *f, const char *url, lathe_error *error) {
    uint64_t furthest = f->length;
    for (int failures = 0; f->length < f->file->size;) {
        TRY(report(f, HUB_STAGE_DOWNLOADING, error));
        f->expects_range = f->length > 0;
        http_reply reply;
        http_range range = {f->length, 0};
        if (f->file->size - f->length > LONGEST_RANGE) range.end = f->length + LONGEST_RANGE;
        lathe_status status = http_get(&f->job->http, url, range, take_bytes, f, &reply, error);
        if (f->length > furthest) {
            furthest = f->length;
            failures = 0;
        }
        if (status == LATHE_OK && reply.code == 206 && f->length > range.start) continue;
        if (status == LATHE_OK) break;
        status = http_back_off(&f->job->http, status, &reply, ++failures, error);
        if (status != LATHE_OK) return f->source->explain(f->job, status, &reply, error);
    }
    return check_digest(f, error);
}

static lathe_status download(fetch *f, lathe_error *error) {
    if (!f->job->files_url.length)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "the cached copy of %s is damaged; pull again when the hub can be reached, "
                    "with HF_HUB_OFFLINE unset",
                    f->file->name);
    buffer url = {0};
    buffer_append_string(&url, f->job->files_url.data);
    http_append_path(&url, f->file->remote);
    lathe_status status =
        url.failed ? FAIL_MEMORY(error) : read_file(f, f->places->partial.text, -1, error);
    bool resumed = f->length > 0 || status == LATHE_ERROR_FORMAT;
    if (status == LATHE_OK) status = download_rest(f, url.data, error);
    if (status == LATHE_ERROR_FORMAT && resumed) { /* the old bytes may have been at fault */
        status = empty_partial(f, error);
        if (status == LATHE_OK) status = download_rest(f, url.data, error);
    }
    buffer_free(&url);
    return status;
}

static lathe_status copy_local(fetch *f, lathe_error *error) {
    TRY(empty_partial(f, error));
    TRY(read_file(f, f->places->local_copy.text, f->partial, error));
    return check_digest(f, error);
}

/* Fills the partial file, and gives it the target's name if it passes. */
static lathe_status arrive(fetch *f, lathe_status (*fill)(fetch *, lathe_error *),
                           lathe_error *error) {
    const char *partial = f->places->partial.text;
    f->partial = open(partial, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (f->partial < 0) return FAIL_DISK(error, "write", partial);
    lathe_status status = fill(f, error);
    if (status == LATHE_OK &&
        (fsync(f->partial) != 0 || rename(partial, f->places->target.text) != 0))
        status = FAIL_DISK(error, "write", f->file->name);
    if (status == LATHE_ERROR_FORMAT) unlink(partial);
    close(f->partial);
    return status;
}

/* LATHE_ERROR_FORMAT if the file is missing or damaged. */
static lathe_status check_file(fetch *f, const char *path, lathe_error *error) {
    if (!disk_has_file(path, f->file->size) || access(path, R_OK) != 0) return LATHE_ERROR_FORMAT;
    TRY(read_file(f, path, -1, error));
    return check_digest(f, error);
}

static lathe_status obtain(fetch *f, lathe_error *error) {
    const char *target = f->places->target.text, *local = f->places->local_copy.text;
    lathe_status status = check_file(f, target, error);
    if (status != LATHE_ERROR_FORMAT) return status;
    TRY(disk_make_parents(target, error));
    unlink(target);

    status = check_file(f, local, error);
    if (status == LATHE_ERROR_FORMAT) return arrive(f, download, error);
    TRY(status);
    /* A hard link costs no space, and outlives the other name. It cannot cross file systems. */
    if (linkat(AT_FDCWD, local, AT_FDCWD, target, AT_SYMLINK_FOLLOW) == 0) return LATHE_OK;
    return arrive(f, copy_local, error);
}

lathe_status fetch_file(pull_job *job, const hub_source *source, const manifest_file *file,
                        const fetch_places *places, lathe_error *error) {
    fetch f = {job, source, file, places, .digest = EVP_MD_CTX_new()};
    lathe_status status = f.digest ? obtain(&f, error) : FAIL_MEMORY(error);
    EVP_MD_CTX_free(f.digest);
    TRY(status);
    return report(&f, HUB_STAGE_FILE_DONE, error);
}
