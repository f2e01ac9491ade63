#include "hub/preview.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/companions.h"
#include "base/error.h"
#include "base/memory.h"
#include "hub/headers.h"
#include "hub/places.h"
#include "hub/store.h"

enum {
    SHORTEST_READ = 64 << 10, /* and the widest gap between two spans that one request covers */
    LONGEST_GUESS = 4 << 20,  /* past what a header is known to need */
    HEADER_LIMIT = 256 << 20,
    MOST_OTHERS = 32, /* files that are tried in place of one that is refused */
};

typedef struct previewer {
    pull_job *job;
    const hub_source *source;
    const manifest *model;
    hub_preview *preview;
    int obstacle; /* the errno of a temporary folder that cannot hold the preview; or 0 */
} previewer;

/* Ollama's registry names its one GGUF file by its digest. */
bool preview_is_weights(const manifest_file *file) {
    return name_ends_with(file->name, ".gguf") || name_ends_with(file->name, ".safetensors") ||
           name_ends_with(file->name, ".apr") || !strncmp(file->name, "sha256-", strlen("sha256-"));
}

void hub_preview_close(hub_preview *preview) {
    if (preview->folder) disk_remove(preview->folder, NULL);
    free(preview->folder);
    free(preview->files);
    *preview = (hub_preview){0};
}

/* ---- Making one ---- */

static lathe_status meet_obstacle(previewer *p) {
    p->obstacle = errno ? errno : EIO;
    return LATHE_ERROR_IO;
}

typedef struct hollow_file {
    previewer *owner;
    const char *url;
    int descriptor;
    buffer bytes;
} hollow_file;

static lathe_status fetch_range(hollow_file *h, http_range range, lathe_error *error) {
    pull_job *job = h->owner->job;
    http_reply reply = {0};
    lathe_status status = http_get_range(&job->http, h->url, range, &h->bytes, &reply, error);
    return status == LATHE_OK ? status : h->owner->source->explain(job, status, &reply, error);
}

/* Writes the bytes out, and forgets them. */
static lathe_status put_bytes(hollow_file *h, uint64_t offset) {
    if (lseek(h->descriptor, (off_t)offset, SEEK_SET) < 0 ||
        !disk_write_all(h->descriptor, h->bytes.data, h->bytes.length))
        return meet_obstacle(h->owner);
    buffer_truncate(&h->bytes, 0);
    return LATHE_OK;
}

/* A GGUF header does not state its length, so it is read in growing pieces. */
static lathe_status copy_header(hollow_file *h, uint64_t size, buffer *spans, lathe_error *error) {
    for (int64_t needed = size > 0; needed > (int64_t)h->bytes.length && needed <= HEADER_LIMIT;) {
        int64_t have = (int64_t)h->bytes.length;
        int64_t guess = have + min64(max64(have, SHORTEST_READ), LONGEST_GUESS);
        TRY(fetch_range(h, (http_range){have, min64(max64(needed, guess), (int64_t)size)}, error));
        needed =
            (int64_t)header_survey((const uint8_t *)h->bytes.data, h->bytes.length, size, spans);
    }
    return spans->failed ? FAIL_MEMORY(error) : put_bytes(h, 0);
}

static lathe_status copy_spans(hollow_file *h, const header_span *spans, size_t count,
                               lathe_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (spans[i].filler) continue;
        http_range range = {spans[i].start, spans[i].end};
        for (; i + 1 < count && spans[i + 1].start >= range.end &&
               spans[i + 1].end - range.start <= SHORTEST_READ;
             i++)
            range.end = spans[i + 1].end;
        TRY(fetch_range(h, range, error));
        TRY(put_bytes(h, range.start));
    }
    for (size_t i = 0; i < count; i++) {
        if (!spans[i].filler) continue;
        if (!buffer_extend(&h->bytes, spans[i].end - spans[i].start)) return FAIL_MEMORY(error);
        memset(h->bytes.data, spans[i].filler, h->bytes.length);
        TRY(put_bytes(h, spans[i].start));
    }
    return LATHE_OK;
}

static lathe_status add_hollow_file(previewer *p, const manifest_file *file, const char *path,
                                    lathe_error *error) {
    buffer url = {0}, spans = {0};
    buffer_append_string(&url, p->job->files_url.data);
    http_append_path(&url, file->remote);
    hollow_file h = {p, url.data, open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600), {0}};
    lathe_status status = LATHE_OK;
    if (h.descriptor < 0 || ftruncate(h.descriptor, (off_t)file->size) != 0)
        status = meet_obstacle(p);
    if (status == LATHE_OK)
        status = url.failed ? FAIL_MEMORY(error) : copy_header(&h, file->size, &spans, error);
    if (status == LATHE_OK)
        status = copy_spans(&h, (const header_span *)spans.data, spans.length / sizeof(header_span),
                            error);
    if (h.descriptor >= 0) close(h.descriptor);
    buffer_free(&h.bytes);
    buffer_free(&spans);
    buffer_free(&url);
    return status;
}

static lathe_status add_file(previewer *p, const manifest_file *file, lathe_error *error) {
    fetch_places places;
    TRY(places_find(p->job, p->source, p->model, file, &places, error));
    places.target = disk_format("%s/%s", p->preview->folder, file->name);
    places.partial = disk_format("%s/.partial", p->preview->folder);
    if (!preview_is_weights(file)) return fetch_file(p->job, p->source, file, &places, error);
    TRY(disk_make_parents(places.target.text, error));
    if (p->job->files_url.length) return add_hollow_file(p, file, places.target.text, error);
    /* With no hub, the whole file is in the cache. */
    char whole[PATH_MAX];
    bool is_linked =
        realpath(places.local_copy.text, whole) && symlink(whole, places.target.text) == 0;
    return is_linked ? LATHE_OK : meet_obstacle(p);
}

/* Not in the store, which may be on a disk whose files cannot have holes. */
static lathe_status make_preview(previewer *p, lathe_error *error) {
    const char *temporary = disk_variable("TMPDIR");
    disk_path folder = disk_format("%s/lathe-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(folder.text)) return meet_obstacle(p);
    p->preview->folder = strdup(folder.text);
    if (!p->preview->folder) {
        rmdir(folder.text);
        return FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < manifest_file_count(p->model); i++)
        TRY(add_file(p, manifest_file_at(p->model, i), error));
    p->preview->files = store_model_files(p->model, folder.text);
    return p->preview->files ? LATHE_OK : FAIL_MEMORY(error);
}

/* ---- The verdict ---- */

/* Whether the model is of a kind that runs. `verdict` may still blame this machine. */
static bool can_run(const hub_preview *preview, lathe_error *verdict) {
    bool has_room;
    verdict->status = lathe_model_fits(preview->files, NULL, &has_room, verdict);
    if (verdict->status != LATHE_OK && strstr(verdict->message, ONLY_A_DRAFT_HEAD))
        verdict->status = LATHE_OK;
    if (verdict->status == LATHE_OK) return true;
    disk_hide_folder(verdict->message, preview->folder);
    return verdict->status == LATHE_ERROR_MEMORY || verdict->status == LATHE_ERROR_DEVICE;
}

/* A reason that is not about one tensor, and that two files share, is the model's own. */
static bool holds_for_every_file(const char *reason, const char *other) {
    const char *cause = strstr(reason, ": "), *other_cause = strstr(other, ": ");
    return !strstr(reason, "tensor ") && cause && other_cause && !strcmp(cause, other_cause);
}

/* Leaves `name` empty if no other file of the repository is found to run. */
static void find_other(pull_job *job, const hub_source *source, const char *reason,
                       char name[HUB_NAME_SIZE]) {
    buffer list = {0};
    bool goes_on = source->list_others && source->list_others(job, &list, NULL) == LATHE_OK;
    manifest *others = (manifest *)list.data;
    for (size_t i = 0; i < list.length / sizeof *others; i++) {
        hub_preview preview = {0};
        lathe_error verdict;
        goes_on =
            goes_on && i < MOST_OTHERS &&
            make_preview(&(previewer){job, source, &others[i], &preview, 0}, NULL) == LATHE_OK;
        if (goes_on && can_run(&preview, &verdict)) name_spell(&others[i].name, name);
        goes_on = goes_on && !*name && !holds_for_every_file(reason, verdict.message);
        hub_preview_close(&preview);
        manifest_free(&others[i]);
    }
    buffer_free(&list);
}

static lathe_status judge(pull_job *job, const hub_source *source, const hub_preview *preview,
                          lathe_error *error) {
    char name[HUB_NAME_SIZE], other[HUB_NAME_SIZE] = "";
    name_spell(&job->model.name, name);
    lathe_error verdict;
    if (!can_run(preview, &verdict)) {
        find_other(job, source, verdict.message, other);
        return FAIL(error, verdict.status, "%s would not run%s%s%s, so no weights were fetched: %s",
                    name, *other ? " (" : "", other, *other ? " would)" : "", verdict.message);
    }
    if (verdict.status != LATHE_OK)
        return http_warn(&job->http, error, "%s would not load on this machine now: %s", name,
                         verdict.message);
    /* Experts can be read from their file at each use, so such a model does load. */
    double bytes = (double)manifest_bytes(&job->model), available = (double)memory_available();
    if (bytes <= available) return LATHE_OK;
    return http_warn(&job->http, error,
                     "%s takes %.1f GB and %.1f GB of memory is free: expect slow replies, unless "
                     "a GPU holds the rest",
                     name, bytes / 1e9, available / 1e9);
}

lathe_status preview_check(pull_job *job, const hub_source *source, hub_preview *preview,
                           lathe_error *error) {
    /* An APR file is opened only with the checksum of all of it. */
    if (name_ends_with(manifest_file_at(&job->model, 0)->name, ".apr")) return LATHE_OK;
    previewer p = {job, source, &job->model, preview, 0};
    job->http.hides_files = true;
    lathe_status status = make_preview(&p, error);
    if (status == LATHE_OK) status = judge(job, source, preview, error);
    job->http.hides_files = false;
    job->http.progress = (hub_progress){.stage = HUB_STAGE_MANIFEST};
    if (!p.obstacle) return status;
    return http_warn(
        &job->http, error,
        "cannot tell whether the model would run, for lack of a temporary file: %s; check TMPDIR",
        strerror(p.obstacle));
}
