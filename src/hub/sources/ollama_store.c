/* Ollama's store, which lathe only reads:
 *
 *   manifests/HOST/OWNER/NAME/TAG       and, in newer releases, manifests-v2/ alike
 *   blobs/sha256-DIGEST */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"
#include "hub/sources/ollama.h"

enum { STORE_LIMIT = 3 };

typedef struct ollama_walk {
    const char *store;
    size_t name_offset; /* where HOST starts in a manifest's path */
    /* Either one model is wanted... */
    const model_name *wanted;
    stored_model *found;
    lathe_status outcome;
    /* ...or all are visited. */
    store_visitor *visit;
    void *context;
} ollama_walk;

/* The user's own store, then those of the system service. Returns how many. */
static int find_stores(disk_path stores[STORE_LIMIT]) {
    stores[0] = disk_setting("OLLAMA_MODELS", disk_variable("HOME"), ".ollama/models");
    if (disk_variable("OLLAMA_MODELS")) return 1;
    int count = *stores[0].text ? 1 : 0;
    stores[count++] = disk_format("/usr/share/ollama/.ollama/models");
    stores[count++] = disk_format("/var/lib/ollama");
    return count;
}

disk_path ollama_store_blob(const manifest_file *file) {
    disk_path stores[STORE_LIMIT];
    for (int i = 0, count = find_stores(stores); i < count; i++) {
        disk_path path = disk_format("%s/blobs/sha256-%s", stores[i].text, file->digest);
        if (disk_has_file(path.text, file->size)) return path;
    }
    return (disk_path){""};
}

static lathe_status read_blob(void *folder, const char *digest, buffer *contents,
                              lathe_error *error) {
    disk_path path = disk_format("%s/sha256-%s", (const char *)folder, digest);
    return disk_read(path.text, contents, error);
}

static lathe_status parse_model(const buffer *text, stored_model *model, lathe_error *error) {
    json_object *root;
    if (!digest_sha256(text->data, text->length, model->entry.digest)) return FAIL_MEMORY(error);
    TRY(json_parse_text(text->data, text->length, &root, error));
    lathe_status status = ollama_read_manifest(root, (ollama_blobs){read_blob, model->folder.text},
                                               &model->contents, error);
    json_object_put(root);
    TRY(status);
    const manifest_file *weights = manifest_file_at(&model->contents, 0);
    disk_path path = disk_format("%s/%s", model->folder.text, weights->name);
    model->entry.bytes = weights->size;
    if (disk_has_file(path.text, weights->size)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s is missing or cut short", path.text);
}

static lathe_status read_model(const char *store, const char *path, const model_name *name,
                               stored_model *model, lathe_error *error) {
    *model = (stored_model){.contents.name = *name,
                            .entry.in_ollama_store = true,
                            .folder = disk_format("%s/blobs", store)};
    name_spell(name, model->entry.name);
    struct stat facts;
    if (stat(path, &facts) == 0) model->entry.modified = facts.st_mtime;
    buffer text = {0};
    lathe_status status = disk_read(path, &text, error);
    if (status == LATHE_OK) status = parse_model(&text, model, error);
    buffer_free(&text);
    if (status == LATHE_OK || status == LATHE_ERROR_UNSUPPORTED || status == LATHE_ERROR_MEMORY)
        return status;
    error_prefix(error, "Ollama's copy of %s is unusable (try `lathe pull %s`)", model->entry.name,
                 model->entry.name);
    if (error) error->status = LATHE_ERROR_FORMAT;
    return LATHE_ERROR_FORMAT;
}

static bool name_from_path(const char *parts, model_name *name) {
    disk_path text = disk_format("%s", parts);
    char *last_slash = strrchr(text.text, '/');
    if (last_slash) *last_slash = ':';
    return name_parse(text.text, name, NULL) == LATHE_OK;
}

static lathe_status visit_manifest(void *context, const char *path, lathe_error *error) {
    ollama_walk *walk = context;
    model_name name;
    if (!name_from_path(path + walk->name_offset, &name)) return LATHE_OK;
    if (walk->wanted) {
        if (walk->outcome == LATHE_OK || !name_equal(&name, walk->wanted)) return LATHE_OK;
        manifest_free(&walk->found->contents);
        walk->outcome = read_model(walk->store, path, &name, walk->found, error);
        return LATHE_OK;
    }
    stored_model model;
    lathe_status status = read_model(walk->store, path, &name, &model, error);
    return store_visit_if_whole(status, &model, walk->visit, walk->context, error);
}

static lathe_status walk_stores(ollama_walk walk, lathe_error *error) {
    static const char *const layouts[] = {"manifests-v2", "manifests"};
    disk_path stores[STORE_LIMIT];
    for (int i = 0, count = find_stores(stores); i < count; i++) {
        for (size_t j = 0; j < COUNT_OF(layouts); j++) {
            disk_path manifests = disk_format("%s/%s", stores[i].text, layouts[j]);
            walk.store = stores[i].text;
            walk.name_offset = strlen(manifests.text) + 1;
            TRY(disk_walk(manifests.text, 4, visit_manifest, &walk, error));
        }
    }
    return walk.outcome;
}

lathe_status ollama_store_find(const model_name *name, stored_model *model, lathe_error *error) {
    *model = (stored_model){0};
    return walk_stores(
        (ollama_walk){.wanted = name, .found = model, .outcome = LATHE_ERROR_NOT_FOUND}, error);
}

lathe_status ollama_store_each(store_visitor *visit, void *context, lathe_error *error) {
    return walk_stores((ollama_walk){.visit = visit, .context = context}, error);
}
