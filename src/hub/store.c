#include "hub/store.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/digest.h"

/* Fails only if there is no place for a store. Those who read it then take it for empty. */
static lathe_status find_area(const char *area, disk_path *path, lathe_error *error) {
    disk_path data = disk_setting("XDG_DATA_HOME", disk_variable("HOME"), ".local/share");
    disk_path root = disk_setting("LATHE_HOME", data.text, "lathe");
    if (!*root.text)
        return FAIL(error, LATHE_ERROR_IO, "there is no place for models; set LATHE_HOME or HOME");
    *path = disk_format("%s/v1/%s", root.text, area);
    return LATHE_OK;
}

static lathe_status find_key(const char *area, const model_name *name, disk_path *path,
                             lathe_error *error) {
    TRY(find_area(area, path, error));
    disk_path key = disk_format("%s+%s+%s+%s", name->host, name->owner, name->model, name->tag);
    if (*name->revision) key = disk_format("%s@%s", key.text, name->revision);
    for (char *at = key.text; *at; at++)
        *at = (char)(*at == '/' ? '+' : tolower((unsigned char)*at));
    *path = disk_format("%s/%s", path->text, key.text);
    return LATHE_OK;
}

lathe_status store_home_of(const model_name *name, disk_path *home, lathe_error *error) {
    return find_key("models", name, home, error);
}

lathe_status store_blobs_folder(disk_path *folder, lathe_error *error) {
    return find_area("blobs", folder, error);
}

static disk_path version_folder(const char *home, const char *manifest_digest) {
    return disk_format("%s/%.12s", home, manifest_digest);
}

lathe_status store_folder_of(const manifest *model, disk_path *folder, lathe_error *error) {
    TRY(store_home_of(&model->name, folder, error));
    buffer text = {0};
    char digest[HUB_DIGEST_SIZE];
    bool made = manifest_write(model, &text, error) == LATHE_OK &&
                digest_sha256(text.data, text.length, digest);
    buffer_free(&text);
    if (!made) return FAIL_MEMORY(error);
    *folder = version_folder(folder->text, digest);
    return LATHE_OK;
}

/* Of the role's main file, or of its folder if that file holds its settings. "" if it has none. */
static disk_path path_of(const manifest *model, const char *folder, file_role role) {
    for (size_t i = 0; i < manifest_file_count(model); i++) {
        const manifest_file *file = manifest_file_at(model, i);
        if (file->role != role) continue;
        disk_path path = disk_format("%s/%s", folder, file->name);
        char *slash = strrchr(path.text, '/');
        if (slash && (!strcmp(slash, "/config.json") || !strcmp(slash, "/adapter_config.json")))
            *slash = '\0';
        return path;
    }
    return (disk_path){""};
}

lathe_model_files *store_model_files(const manifest *model, const char *folder) {
    disk_path path = path_of(model, folder, FILE_WEIGHTS);
    disk_path adapter = path_of(model, folder, FILE_ADAPTER),
              draft = path_of(model, folder, FILE_DRAFT);
    lathe_model_files files = {.size = sizeof files,
                               .path = path.text,
                               .adapter = *adapter.text ? adapter.text : NULL,
                               .draft = *draft.text ? draft.text : NULL};
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        model_files_set(&files, part, model->parts[part].data);
    return model_files_copy(&files);
}

static lathe_status read_model(const char *home, stored_model *model, lathe_error *error) {
    *model = (stored_model){0};
    disk_path path = disk_format("%s/manifest.json", home);
    buffer text = {0};
    lathe_status status = disk_read(path.text, &text, error);
    if (status == LATHE_OK) status = manifest_read(&text, &model->contents, error);
    if (status == LATHE_OK && !digest_sha256(text.data, text.length, model->entry.digest))
        status = FAIL_MEMORY(error);
    buffer_free(&text);
    /* A damaged model counts as missing, so that pulling it again mends it. */
    if (status == LATHE_ERROR_FORMAT || status == LATHE_ERROR_ARGUMENT)
        return LATHE_ERROR_NOT_FOUND;
    TRY(status);

    struct stat facts;
    if (stat(path.text, &facts) == 0) model->entry.modified = facts.st_mtime;
    name_spell(&model->contents.name, model->entry.name);
    model->entry.bytes = manifest_bytes(&model->contents);
    model->folder = version_folder(home, model->entry.digest);
    for (size_t i = 0; i < manifest_file_count(&model->contents); i++) {
        const manifest_file *file = manifest_file_at(&model->contents, i);
        path = disk_format("%s/%s", model->folder.text, file->name);
        if (!disk_has_file(path.text, file->size)) return LATHE_ERROR_NOT_FOUND;
    }
    return LATHE_OK;
}

lathe_status store_find(const model_name *name, stored_model *model, lathe_error *error) {
    disk_path home;
    *model = (stored_model){0};
    if (store_home_of(name, &home, NULL) != LATHE_OK) return LATHE_ERROR_NOT_FOUND;
    return read_model(home.text, model, error);
}

lathe_status store_visit_if_whole(lathe_status read, stored_model *model, store_visitor *visit,
                                  void *context, lathe_error *error) {
    lathe_status status = read == LATHE_ERROR_MEMORY ? read : LATHE_OK;
    if (read == LATHE_OK) status = visit(context, model, error);
    manifest_free(&model->contents);
    return status;
}

typedef struct store_walk {
    store_visitor *visit;
    void *context;
} store_walk;

static lathe_status visit_home(void *context, const char *home, lathe_error *error) {
    const store_walk *walk = context;
    stored_model model;
    lathe_status status = read_model(home, &model, error);
    return store_visit_if_whole(status, &model, walk->visit, walk->context, error);
}

lathe_status store_each(store_visitor *visit, void *context, lathe_error *error) {
    disk_path models;
    if (find_area("models", &models, NULL) != LATHE_OK) return LATHE_OK;
    return disk_walk(models.text, 1, visit_home, &(store_walk){visit, context}, error);
}

lathe_status store_lock(const model_name *name, int *lock, lathe_error *error) {
    disk_path path;
    TRY(find_key("locks", name, &path, error));
    TRY(disk_make_parents(path.text, error));
    *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*lock < 0) return FAIL_DISK(error, "make", path.text);
    /* Unlike POSIX's locks, flock also keeps out this process's other threads. */
    if (flock(*lock, LOCK_EX | LOCK_NB) == 0) return LATHE_OK;
    lathe_status status =
        errno == EWOULDBLOCK ? FAIL(error, LATHE_ERROR_BUSY,
                                    "%s is being pulled or created; stop that or wait", name->model)
                             : FAIL_DISK(error, "lock", path.text);
    close(*lock);
    return status;
}

static lathe_status remove_if_stale(void *current, const char *path, lathe_error *error) {
    if (strcmp(path, current) == 0 || name_ends_with(path, "/manifest.json")) return LATHE_OK;
    return disk_remove(path, error);
}

lathe_status store_commit(const manifest *model, lathe_error *error) {
    disk_path home, folder;
    TRY(store_home_of(&model->name, &home, error));
    TRY(store_folder_of(model, &folder, error));
    disk_path path = disk_format("%s/manifest.json", home.text);
    buffer text = {0};
    lathe_status status = manifest_write(model, &text, error);
    if (status == LATHE_OK) status = disk_replace(path.text, text.data, error);
    buffer_free(&text);
    TRY(status);
    return disk_walk(home.text, 1, remove_if_stale, folder.text, error);
}

lathe_status store_remove(const model_name *name, lathe_error *error) {
    disk_path home;
    TRY(store_home_of(name, &home, error));
    if (access(home.text, F_OK) != 0) return LATHE_ERROR_NOT_FOUND;
    int lock;
    TRY(store_lock(name, &lock, error));
    disk_path path = disk_format("%s/manifest.json", home.text);
    lathe_status status = disk_remove(path.text, error);
    if (status == LATHE_OK) status = disk_remove(home.text, error);
    close(lock);
    return status;
}
