#include "hub/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"

enum { FILE_LIMIT = 4096 };
#define FILE_SIZE_LIMIT ((int64_t)1 << 48) /* so that no sum of sizes overflows */

static const char *const ROLE_NAMES[FILE_ROLES] = {"weights", "adapter", "draft"};

/* Relative, with no empty or hidden part (so no ".."), and nothing that a terminal acts on. */
static bool is_safe_path(const char *path) {
    for (const char *at = path;; at++) {
        bool starts_part = at == path || at[-1] == '/';
        if (starts_part && (*at == '.' || *at == '/' || !*at)) return false;
        if (!*at) return at - path < MANIFEST_PATH_SIZE;
        if (*at == '\\' || *at == 0x7f || (unsigned char)*at < ' ') return false;
    }
}

lathe_status manifest_add_file(manifest *model, const char *name, const char *remote,
                               const char *digest, int64_t size, lathe_error *error) {
    if (!digest_is_valid(digest, DIGEST_SHA256_DIGITS) &&
        !digest_is_valid(digest, DIGEST_GIT_DIGITS))
        return FAIL(error, LATHE_ERROR_FORMAT, "refused the malformed digest \"%.80s\" of %s",
                    digest, name);
    if (!is_safe_path(name) || !is_safe_path(remote))
        return FAIL(error, LATHE_ERROR_FORMAT, "refused the unsafe file name \"%s\"", remote);
    if (size < 0 || size > FILE_SIZE_LIMIT)
        return FAIL(error, LATHE_ERROR_FORMAT, "refused the impossible size of %s", name);
    if (manifest_file_count(model) == FILE_LIMIT)
        return FAIL(error, LATHE_ERROR_FORMAT, "the model has over %d files", FILE_LIMIT);
    manifest_file file = {.size = (uint64_t)size};
    snprintf(file.name, sizeof file.name, "%s", name);
    snprintf(file.remote, sizeof file.remote, "%s", remote);
    snprintf(file.digest, sizeof file.digest, "%s", digest);
    buffer_append(&model->files, &file, sizeof file);
    return model->files.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

uint64_t manifest_bytes(const manifest *model) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < manifest_file_count(model); i++)
        bytes += manifest_file_at(model, i)->size;
    return bytes;
}

static void write_string(buffer *text, const char *before, const char *string) {
    json_object *value = json_object_new_string(string);
    const char *quoted =
        value ? json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE) : NULL;
    if (quoted)
        buffer_printf(text, "%s%s", before, quoted);
    else
        text->failed = true;
    json_object_put(value);
}

lathe_status manifest_write(const manifest *model, buffer *text, lathe_error *error) {
    char name[HUB_NAME_SIZE];
    name_spell(&model->name, name);
    write_string(text, "{\n  \"name\": ", name);
    if (name_has_host(&model->name, NAME_OLLAMA))
        buffer_append_string(text, ",\n  \"has_every_part\": true");
    for (model_part part = 0; part < MODEL_PART_COUNT; part++) {
        if (!model->parts[part].data) continue;
        write_string(text, ",\n  ", MODEL_PARTS[part].name);
        write_string(text, ": ", model->parts[part].data);
    }
    if (model->license.data) write_string(text, ",\n  \"license\": ", model->license.data);
    buffer_append_string(text, ",\n  \"files\": [");
    for (size_t i = 0; i < manifest_file_count(model); i++) {
        const manifest_file *file = manifest_file_at(model, i);
        write_string(text, i ? ",\n    {\"name\": " : "\n    {\"name\": ", file->name);
        if (file->role != FILE_WEIGHTS) write_string(text, ", \"role\": ", ROLE_NAMES[file->role]);
        buffer_printf(text, ", \"size\": %" PRIu64 ", \"digest\": \"%s\"}", file->size,
                      file->digest);
    }
    buffer_append_string(text, "\n  ]\n}\n");
    return text->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status read_members(const json_object *root, manifest *model, lathe_error *error) {
    TRY(name_parse(json_get_string(root, "name", ""), &model->name, error));
    for (model_part part = 0; part < MODEL_PART_COUNT; part++) {
        const char *text = json_get_string(root, MODEL_PARTS[part].name, NULL);
        if (text) buffer_append_string(&model->parts[part], text);
        if (model->parts[part].failed) return FAIL_MEMORY(error);
    }
    const char *license = json_get_string(root, "license", NULL);
    if (license) buffer_append_string(&model->license, license);
    if (model->license.failed) return FAIL_MEMORY(error);
    model->may_lack_parts =
        name_has_host(&model->name, NAME_OLLAMA) && !json_get_bool(root, "has_every_part", false);
    const json_object *files = json_get_array(root, "files");
    if (!json_length(files)) return FAIL(error, LATHE_ERROR_FORMAT, "it lists no files");
    for (size_t i = 0; i < json_length(files); i++) {
        const json_object *file = json_object_array_get_idx(files, i);
        const char *name = json_get_string(file, "name", "");
        TRY(manifest_add_file(model, name, name, json_get_string(file, "digest", ""),
                              json_get_integer(file, "size", -1), error));
        for (file_role role = 0; i && role < FILE_ROLES; role++)
            if (!strcmp(json_get_string(file, "role", ""), ROLE_NAMES[role]))
                manifest_last_file(model)->role = role;
    }
    return LATHE_OK;
}

lathe_status manifest_read(const buffer *text, manifest *model, lathe_error *error) {
    json_object *root;
    TRY(json_parse_text(text->data, text->length, &root, error));
    lathe_status status = read_members(root, model, error);
    json_object_put(root);
    return status;
}

void manifest_free(manifest *model) {
    buffer_free(&model->files);
    buffer_free(&model->license);
    for (model_part part = 0; part < MODEL_PART_COUNT; part++) buffer_free(&model->parts[part]);
    *model = (manifest){0};
}
