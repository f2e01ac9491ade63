/* A pull, from the name to the published model. */
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/places.h"
#include "hub/preview.h"
#include "hub/store.h"

/* So that a long download does not start only to fail near its end. */
static lathe_status check_space(const pull_job *job, const hub_source *source, int store_file,
                                lathe_error *error) {
    const manifest *model = &job->model;
    double needed = 0;
    for (size_t i = 0; i < manifest_file_count(model); i++) {
        const manifest_file *file = manifest_file_at(model, i);
        fetch_places places;
        TRY(places_find(job, source, model, file, &places, error));
        if (disk_has_file(places.target.text, file->size) ||
            disk_has_file(places.local_copy.text, file->size))
            continue;
        struct stat partial;
        needed += (double)file->size;
        if (stat(places.partial.text, &partial) == 0) needed -= (double)partial.st_size;
    }
    struct statvfs disk;
    if (fstatvfs(store_file, &disk) != 0 || !disk.f_blocks) return LATHE_OK;
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    if (needed <= available) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_IO,
                "%s needs %.2f GB more but the disk has %.2f GB free; free some space, or set "
                "LATHE_HOME to a folder on a larger disk",
                model->name.model, needed / 1e9, available / 1e9);
}

static lathe_status wait_for_lock(pull_job *job, int *lock, lathe_error *error) {
    lathe_status status;
    while ((status = store_lock(&job->model.name, lock, error)) == LATHE_ERROR_BUSY) {
        const manifest_file *first = manifest_file_at(&job->model, 0);
        job->http.progress =
            (hub_progress){HUB_STAGE_WAITING, first->name, first->digest, 0, first->size, NULL};
        TRY(http_pause(&job->http, 0.1, error));
    }
    return status;
}

/* Takes over the small files of the preview, and closes it before the long part. */
static lathe_status fill_store(pull_job *job, const hub_source *source, hub_preview *preview,
                               lathe_error *error) {
    for (size_t i = 0; i < manifest_file_count(&job->model); i++) {
        const manifest_file *file = manifest_file_at(&job->model, i);
        fetch_places places;
        TRY(places_find(job, source, &job->model, file, &places, error));
        if (preview_is_weights(file)) hub_preview_close(preview);
        if (preview->files) places.local_copy = disk_format("%s/%s", preview->folder, file->name);
        TRY(fetch_file(job, source, file, &places, error));
    }
    return store_commit(&job->model, error);
}

/* Whether this very version has been pulled before. */
static bool is_stored(const manifest *model) {
    stored_model found;
    disk_path folder;
    bool same = store_find(&model->name, &found, NULL) == LATHE_OK &&
                store_folder_of(model, &folder, NULL) == LATHE_OK &&
                strcmp(folder.text, found.folder.text) == 0;
    manifest_free(&found.contents);
    return same;
}

static lathe_status download(pull_job *job, const hub_source *source, hub_preview *preview,
                             lathe_error *error) {
    int lock;
    TRY(wait_for_lock(job, &lock, error));
    lathe_status status = check_space(job, source, lock, error);
    if (status == LATHE_OK) status = fill_store(job, source, preview, error);
    close(lock);
    return status;
}

/* The caller ends the job either way. */
static lathe_status start_job(const char *name, pull_job *job, const hub_source **source,
                              lathe_error *error) {
    static const hub_source *const sources[] = {&hugging_face_source, &ollama_source, NULL};
    job->http.retries = http_usual_retries();
    TRY(name_parse(name, &job->model.name, error));
    for (size_t i = 0; sources[i]; i++) {
        if (!name_has_host(&job->model.name, sources[i]->host)) continue;
        *source = sources[i];
        TRY(http_report(&job->http, error));
        return sources[i]->describe(job, error);
    }
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "lathe pulls from " NAME_HUGGING_FACE " and " NAME_OLLAMA ", not from %s; for a "
                "mirror, set HF_ENDPOINT or LATHE_OLLAMA_REGISTRY",
                job->model.name.host);
}

static void end_job(pull_job *job) {
    http_client_free(&job->http);
    manifest_free(&job->model);
    buffer_free(&job->files_url);
    json_object_put(job->tree);
}

lathe_status hub_pull(const char *name, bool force, hub_progress_callback *callback, void *context,
                      lathe_error *error) {
    pull_job job = {.http = {.callback = callback, .callback_context = context}};
    const hub_source *source = NULL;
    hub_preview preview = {0};
    lathe_status status = start_job(name, &job, &source, error);
    if (status == LATHE_OK && !job.keeps_stored) {
        if (!force && !is_stored(&job.model)) status = preview_check(&job, source, &preview, error);
        if (status == LATHE_OK) status = download(&job, source, &preview, error);
    }
    hub_preview_close(&preview);
    end_job(&job);
    return status;
}

lathe_status hub_preview_open(const char *name, hub_progress_callback *callback, void *context,
                              hub_preview *preview, lathe_error *error) {
    pull_job job = {.http = {.callback = callback, .callback_context = context}};
    const hub_source *source = NULL;
    lathe_status status = start_job(name, &job, &source, error);
    if (status == LATHE_OK && !job.keeps_stored)
        status = preview_check(&job, source, preview, error);
    if (status == LATHE_OK && !preview->files)
        status = FAIL(error, LATHE_ERROR_UNSUPPORTED,
                      "%s can be read only once it is here; `lathe pull` it", name);
    end_job(&job);
    return status;
}
