/* A pull, from the name to the published model. */
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/fetch.h"
#include "hub/store.h"

typedef struct copy_search {
    const manifest_file *wanted;
    fetch_places *places;
} copy_search;

static lathe_status search_model(void *context, const stored_model *model, lathe_error *error) {
    (void)error;
    copy_search *search = context;
    for (size_t i = 0; i < manifest_file_count(&model->contents); i++) {
        const manifest_file *file = manifest_file_at(&model->contents, i);
        if (strcmp(file->digest, search->wanted->digest) != 0) continue;
        disk_path path = disk_format("%s/%s", model->folder.text, file->name);
        if (strcmp(path.text, search->places->target.text) != 0) search->places->local_copy = path;
    }
    return LATHE_OK;
}

/* The same bytes may be in the hub client's cache, an older version, or another stored model. */
static lathe_status find_places(const manifest *model, const hub_source *source,
                                const manifest_file *file, fetch_places *places,
                                lathe_error *error) {
    disk_path home, folder;
    TRY(store_home_of(&model->name, &home, error));
    TRY(store_folder_of(model, &folder, error));
    places->target = disk_format("%s/%s", folder.text, file->name);
    places->partial = disk_format("%s/%s.partial", home.text, file->digest);
    places->local_copy = source->cached_copy(model, file);
    if (disk_has_file(places->local_copy.text, file->size)) return LATHE_OK;
    return store_each(search_model, &(copy_search){file, places}, error);
}

/* So that a long download does not start only to fail near its end. */
static lathe_status check_space(const manifest *model, const hub_source *source, int store_file,
                                lathe_error *error) {
    double needed = 0;
    for (size_t i = 0; i < manifest_file_count(model); i++) {
        const manifest_file *file = manifest_file_at(model, i);
        fetch_places places;
        TRY(find_places(model, source, file, &places, error));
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
            (hub_progress){HUB_STAGE_WAITING, first->name, first->digest, 0, first->size};
        TRY(http_pause(&job->http, 0.1, error));
    }
    return status;
}

static lathe_status fill_store(pull_job *job, const hub_source *source, lathe_error *error) {
    for (size_t i = 0; i < manifest_file_count(&job->model); i++) {
        const manifest_file *file = manifest_file_at(&job->model, i);
        fetch_places places;
        TRY(find_places(&job->model, source, file, &places, error));
        TRY(fetch_file(job, source, file, &places, error));
    }
    return store_commit(&job->model, error);
}

static lathe_status pull_from(pull_job *job, const hub_source *source, lathe_error *error) {
    TRY(http_report(&job->http, error));
    TRY(source->describe(job, error));
    int lock;
    TRY(wait_for_lock(job, &lock, error));
    lathe_status status = check_space(&job->model, source, lock, error);
    if (status == LATHE_OK) status = fill_store(job, source, error);
    close(lock);
    return status;
}

lathe_status hub_pull(const char *name, hub_progress_callback *callback, void *context,
                      lathe_error *error) {
    static const hub_source *const sources[] = {&hugging_face_source, &ollama_source, NULL};
    pull_job job = {.http = {.callback = callback, .callback_context = context}};
    TRY(name_parse(name, &job.model.name, error));
    for (size_t i = 0; sources[i]; i++) {
        if (!name_has_host(&job.model.name, sources[i]->host)) continue;
        lathe_status status = pull_from(&job, sources[i], error);
        http_client_free(&job.http);
        manifest_free(&job.model);
        buffer_free(&job.files_url);
        return status;
    }
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "lathe pulls from " NAME_HUGGING_FACE " and " NAME_OLLAMA ", not from %s; for a "
                "mirror, set HF_ENDPOINT or LATHE_OLLAMA_REGISTRY",
                job.model.name.host);
}
