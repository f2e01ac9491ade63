/* models--OWNER--NAME/refs/REVISION names a folder in snapshots/, whose files are links to
 * blobs/DIGEST, or else plain files. */
#include "hub/sources/hugging_face_cache.h"

#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json_edit.h"
#include "base/mapped_file.h"
#include "hub/digest.h"

#define FOLDER_PREFIX "models--"
#define UNKNOWN_DIGEST "0000000000000000000000000000000000000000"

enum { SNAPSHOT_DEPTH = 4 };

disk_path hugging_face_home(void) {
    disk_path caches = disk_setting("XDG_CACHE_HOME", disk_variable("HOME"), ".cache");
    return disk_setting("HF_HOME", caches.text, "huggingface");
}

static disk_path cache_root(void) {
    disk_path home = hugging_face_home();
    const char *variable = disk_variable("HF_HUB_CACHE") ? "HF_HUB_CACHE" : "HUGGINGFACE_HUB_CACHE";
    return disk_setting(variable, home.text, "hub");
}

static disk_path repository_folder(const model_name *name) {
    disk_path root = cache_root();
    return disk_format("%s/" FOLDER_PREFIX "%s--%s", root.text, name->owner, name->model);
}

disk_path hugging_face_cached_copy(const manifest *model, const manifest_file *file) {
    disk_path folder = repository_folder(&model->name);
    return disk_format("%s/blobs/%s", folder.text, file->digest);
}

disk_path hugging_face_snapshot(const model_name *name, const char *commit) {
    disk_path folder = repository_folder(name);
    return disk_format("%s/snapshots/%s", folder.text, commit);
}

static lathe_status adopt_capitals(void *context, const char *path, lathe_error *error) {
    (void)error;
    model_name *name = context;
    disk_path wanted = repository_folder(name);
    if (strcasecmp(path, wanted.text) != 0) return LATHE_OK;
    const char *owner = strrchr(path, '/') + 1 + strlen(FOLDER_PREFIX);
    size_t owner_length = strlen(name->owner);
    memcpy(name->owner, owner, owner_length);
    memcpy(name->model, owner + owner_length + strlen("--"), strlen(name->model));
    return LATHE_OK;
}

typedef struct snapshot_walk {
    size_t prefix_length; /* of the snapshot's own path, with its slash */
    json_object *tree;
} snapshot_walk;

static lathe_status add_entry(void *context, const char *path, lathe_error *error) {
    const snapshot_walk *walk = context;
    disk_path target = {""};
    struct stat facts;
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode)) return LATHE_OK;
    if (readlink(path, target.text, sizeof target.text - 1) < 0)
        target = disk_format(UNKNOWN_DIGEST);
    const char *slash = strrchr(target.text, '/');
    json_object *entry = json_object_new_object();
    TRY(json_edit_append(walk->tree, entry, error));
    TRY(json_edit_set(entry, "path", json_object_new_string(path + walk->prefix_length), error));
    TRY(json_edit_set(entry, "size", json_object_new_int64(facts.st_size), error));
    return json_edit_set(entry, "oid", json_object_new_string(slash ? slash + 1 : target.text),
                         error);
}

lathe_status hugging_face_list_cached(model_name *name, disk_path *snapshot, json_object *tree,
                                      lathe_error *error) {
    disk_path root = cache_root();
    TRY(disk_walk(root.text, 1, adopt_capitals, name, error));
    disk_path folder = repository_folder(name);
    disk_path head = disk_format("%s/refs/%s", folder.text, name_revision(name));
    buffer saved = {0};
    const char *commit =
        disk_read(head.text, &saved, NULL) == LATHE_OK ? saved.data : name->revision;
    *snapshot = hugging_face_snapshot(name, commit);
    bool found = digest_is_valid(commit, DIGEST_GIT_DIGITS) && access(snapshot->text, F_OK) == 0;
    buffer_free(&saved);
    if (!found)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "there is no %s/%s at %s", name->owner,
                    name->model, name_revision(name));
    snapshot_walk walk = {strlen(snapshot->text) + 1, tree};
    for (int depth = 1; depth <= SNAPSHOT_DEPTH; depth++)
        TRY(disk_walk(snapshot->text, depth, add_entry, &walk, error));
    return LATHE_OK;
}

lathe_status hugging_face_fill_digests(manifest *model, const char *snapshot, lathe_error *error) {
    for (size_t i = 0; i < manifest_file_count(model); i++) {
        manifest_file *file = manifest_file_at(model, i);
        if (strcmp(file->digest, UNKNOWN_DIGEST) != 0) continue;
        disk_path path = disk_format("%s/%s", snapshot, file->remote);
        mapped_file *contents;
        TRY(mapped_file_open(path.text, &contents, error));
        bool made = digest_sha256(contents->data, contents->size, file->digest);
        mapped_file_free(contents);
        if (!made) return FAIL_MEMORY(error);
    }
    return LATHE_OK;
}
