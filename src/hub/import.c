/* From a path on this machine to the blobs of a recipe. */
#include <ctype.h>
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "hub/create.h"
#include "hub/name.h"

typedef struct import {
    json_object *files;
    hub_listener listener;
    size_t name_offset; /* in a path of the folder */
    const char *part;   /* of a split file, whose others are wanted; or NULL */
} import;

static lathe_status import_file(const import *job, const char *path, const char *name,
                                lathe_error *error) {
    char digest[HUB_DIGEST_SIZE];
    if (!blob_identify(path, digest)) TRY(blob_copy(path, NULL, job->listener, digest, error));
    return json_edit_set(job->files, name,
                         json_object_new_string(disk_format("sha256:%s", digest).text), error);
}

/* Where "00002" starts in NAME-00002-of-00003.gguf; or 0. */
static size_t part_number_at(const char *name) {
    size_t length = strlen(name), ending = strlen("00002-of-00003.gguf");
    bool is_part = length > ending && name_ends_with(name, ".gguf") &&
                   strncmp(name + length - ending + 5, "-of-", 4) == 0;
    return is_part ? length - ending : 0;
}

static bool is_wanted(const import *job, const char *name) {
    if (job->part) {
        size_t at = part_number_at(job->part);
        return part_number_at(name) == at && strncmp(name, job->part, at) == 0 &&
               strcmp(name + at + 5, job->part + at + 5) == 0;
    }
    /* Other folders hold a trainer's checkpoints, or copies for other programs. */
    if (strchr(name, '/') && !isdigit((unsigned char)*name) &&
        strncmp(name, "additional_chat_templates/", strlen("additional_chat_templates/")) != 0)
        return false;
    static const char *const ENDINGS[] = {".safetensors", ".json", ".jinja", ".model", ".txt"};
    for (size_t i = 0; i < COUNT_OF(ENDINGS); i++)
        if (name_ends_with(name, ENDINGS[i])) return true;
    return false;
}

static lathe_status visit(void *context, const char *path, lathe_error *error) {
    const import *job = context;
    const char *name = path + job->name_offset;
    return is_wanted(job, name) ? import_file(job, path, name, error) : LATHE_OK;
}

static lathe_status find_weights(void *found, const char *path, lathe_error *error) {
    (void)error;
    *(bool *)found |= name_ends_with(path, ".safetensors");
    return LATHE_OK;
}

static lathe_status import_folder(import *job, const char *folder, lathe_error *error) {
    bool has_weights = job->part;
    disk_walk(folder, 1, find_weights, &has_weights, NULL);
    if (!has_weights)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the folder %s has no safetensors file; for a GGUF file, give its own path",
                    folder);
    job->name_offset = strlen(folder) + 1;
    TRY(disk_walk(folder, 1, visit, job, error));
    return job->part ? LATHE_OK : disk_walk(folder, 2, visit, job, error);
}

lathe_status hub_import(const char *path, json_object *recipe, const char *key,
                        hub_listener listener, lathe_error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "cannot open %s: %s", path, strerror(errno));
    if (!json_get(recipe, key)) TRY(json_edit_set(recipe, key, json_object_new_object(), error));
import job = {json_get(recipe, key), .listener = listener };
    if (S_ISDIR(facts.st_mode)) return import_folder(&job, path, error);
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (part_number_at(name)) job.part = name;
    if (!job.part && !name_ends_with(name, ".safetensors"))
        return import_file(&job, path, name + strspn(name, "."), error);
    disk_path copy = disk_format("%s", path);
    return import_folder(&job, dirname(copy.text), error);
}

lathe_status hub_start_from(const hub_model *model, json_object *recipe, hub_listener listener,
                            lathe_error *error) {
    if (*model->stored_name)
        return json_edit_set(recipe, "from", json_object_new_string(model->stored_name), error);
    json_object_object_del(recipe, "from");
    if (model->files->adapter)
        TRY(hub_import(model->files->adapter, recipe, "adapters", listener, error));
    return hub_import(model->files->path, recipe, "files", listener, error);
}
