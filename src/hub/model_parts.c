#include "hub/model_parts.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/model_files.h"
#include "hub/digest.h"
#include "hub/parameters.h"
#include "hub/store.h"

/* The server finds a stored model for each request, and reading its header takes milliseconds. So
 * the hashes of paths whose files hold no parts, which is nearly all, are remembered. */
static _Atomic uint64_t bare_paths[64];

/* Leaves `*own` NULL if the file holds no parts. */
static lathe_status read_own_parts(const char *path, bool is_stored, lathe_model_files **own,
                                   lathe_error *error) {
    uint64_t hash = XXH3_64bits(path, strlen(path));
    _Atomic uint64_t *known = &bare_paths[hash % COUNT_OF(bare_paths)];
    if (is_stored && *known == hash) return LATHE_OK;
    lathe_status status = lathe_model_files_read(MODEL_FILES_AT(path), own, NULL);
    if (status != LATHE_OK) return status == LATHE_ERROR_MEMORY ? FAIL_MEMORY(error) : LATHE_OK;
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        if (model_files_get(*own, part)) return LATHE_OK;
    *known = hash;
    lathe_free(*own);
    *own = NULL;
    return LATHE_OK;
}

/* Stored files go by their digests, so a model made FROM another shares its load. */
static lathe_status digest_load(hub_model *model, const manifest *contents, lathe_error *error) {
    const char *obeyed[] = {model->files->go_template, model->files->renderer,
                            model->files->parser};
    buffer text = {0};
    if (!contents) buffer_printf(&text, "%s\n", model->files->path);
    for (size_t i = 0; contents && i < manifest_file_count(contents); i++) {
        const manifest_file *file = manifest_file_at(contents, i);
        if (file->role != FILE_ADAPTER)
            buffer_printf(&text, "%d %s %s\n", file->role, file->digest, file->name);
    }
    for (size_t i = 0; i < COUNT_OF(obeyed); i++)
        buffer_append(&text, obeyed[i] ? obeyed[i] : "", obeyed[i] ? strlen(obeyed[i]) + 1 : 1);
    bool made = !text.failed && digest_sha256(text.data, text.length, model->load_digest);
    buffer_free(&text);
    return made ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status check_messages(const hub_model *model, lathe_error *error) {
    const char *text = model->files->messages;
    json_object *messages = NULL;
    if (json_parse_text(text, strlen(text), &messages, NULL) == LATHE_ERROR_MEMORY)
        return FAIL_MEMORY(error);
    bool is_sound = json_object_is_type(messages, json_type_array);
    for (size_t i = 0; i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        is_sound &=
            json_get_string(message, "role", NULL) && json_get_string(message, "content", NULL);
    }
    json_object_put(messages);
    if (is_sound) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "the MESSAGE lines of %s are not a JSON list of roles and contents; create or "
                "pull it again",
                model->name);
}

/* `contents` is NULL for a model that is not stored. */
static lathe_status take(hub_model *model, const lathe_model_files *given, const manifest *contents,
                         lathe_error *error) {
    lathe_model_files files = *given, *own = NULL;
    TRY(read_own_parts(given->path, contents != NULL, &own, error));
    for (model_part part = 0; own && part < MODEL_PART_COUNT; part++)
        if (!model_files_get(&files, part))
            model_files_set(&files, part, model_files_get(own, part));
    model->files = model_files_copy(&files);
    lathe_free(own);
    if (!model->files) return FAIL_MEMORY(error);
    if (model->files->messages) TRY(check_messages(model, error));
    if (model->files->parameters) TRY(parameters_read(model, error));
    return digest_load(model, contents, error);
}

lathe_status model_parts_take_path(hub_model *model, const char *path, lathe_error *error) {
    return take(model, MODEL_FILES_AT(path), NULL, error);
}

lathe_status model_parts_take_stored(hub_model *model, const manifest *contents, const char *folder,
                                     lathe_error *error) {
    if (contents->license.data && !(model->license = strdup(contents->license.data)))
        return FAIL_MEMORY(error);
    lathe_model_files *files = store_model_files(contents, folder);
    lathe_status status = files ? take(model, files, contents, error) : FAIL_MEMORY(error);
    free(files);
    return status;
}
