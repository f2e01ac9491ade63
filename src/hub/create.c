#include "hub/create.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/common.h"
#include "base/companions.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "hub/model_parts.h"
#include "hub/parameters.h"
#include "hub/store.h"

static const char *const RECIPE_KEYS[FILE_ROLES] = {"files", "adapters", "draft_files"};
static const char *const ROLE_FOLDERS[FILE_ROLES] = {"", "adapter/", "draft/"};

typedef struct creation {
    json_object *recipe;
    hub_listener listener;
    manifest model;
    buffer sources;   /* of disk_path: where each of the model's files is now */
    disk_path folder; /* in which they have been put, or "" */
} creation;

static const char *source_at(const creation *c, size_t index) {
    return ((const disk_path *)c->sources.data)[index].text;
}

/* ---- Files ---- */

static lathe_status add_file(creation *c, file_role role, const char *name, const char *digest,
                             disk_path source, lathe_error *error) {
    struct stat facts;
    if (stat(source.text, &facts) != 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "there is no blob sha256:%s for %.200s; send it to /api/blobs first", digest,
                    name);
    if (manifest_add_file(&c->model, name, name, digest, facts.st_size, error) != LATHE_OK) {
        if (c->model.files.failed) return LATHE_ERROR_MEMORY;
        return error->status = LATHE_ERROR_ARGUMENT;
    }
    manifest_last_file(&c->model)->role = role;
    buffer_append(&c->sources, &source, sizeof source);
    return c->sources.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

/* The file that the model is opened by: a folder's settings, or else the largest of the weights. */
static const char *find_lead(json_object *files, file_role role) {
    const char *lead = "", *settings = role == FILE_ADAPTER ? "adapter_config.json" : "config.json";
    int64_t best = -1;
    json_object_iter file;
    json_object_object_foreachC(files, file) {
        if (name_ends_with(file.key, ".safetensors") && json_get(files, settings)) return settings;
        struct stat facts;
        const char *digits = blob_digits(json_get_string(files, file.key, ""));
        bool may_lead =
            digits && !is_companion_file(file.key) && !name_ends_with(file.key, ".json");
        int64_t size = may_lead && stat(blob_find(digits).text, &facts) == 0 ? facts.st_size : 0;
        if (size > best) lead = file.key;
        best = max64(best, size);
    }
    return lead;
}

static lathe_status add_blob(creation *c, file_role role, const char *name, lathe_error *error) {
    const char *digits =
        blob_digits(json_get_string(json_get(c->recipe, RECIPE_KEYS[role]), name, ""));
    if (!digits)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "%s must give %.200s a digest: sha256: and 64 hexadecimal digits",
                    RECIPE_KEYS[role], name);
    for (file_role other = FILE_ADAPTER; role == FILE_WEIGHTS && other < FILE_ROLES; other++)
        if (strncmp(name, ROLE_FOLDERS[other], strlen(ROLE_FOLDERS[other])) == 0) return LATHE_OK;
    return add_file(c, role, disk_format("%s%s", ROLE_FOLDERS[role], name).text, digits,
                    blob_find(digits), error);
}

static bool gives_files(const creation *c, file_role role) {
    const json_object *files = json_get_object(c->recipe, RECIPE_KEYS[role]);
    return files && json_object_object_length(files) > 0;
}

static lathe_status add_files(creation *c, const stored_model *base, file_role role,
                              lathe_error *error) {
    if (!gives_files(c, role)) {
        for (size_t i = 0; i < manifest_file_count(&base->contents); i++) {
            const manifest_file *file = manifest_file_at(&base->contents, i);
            if (file->role == role)
                TRY(add_file(c, role, file->name, file->digest,
                             disk_format("%s/%s", base->folder.text, file->name), error));
        }
        return LATHE_OK;
    }
    json_object *files = json_get(c->recipe, RECIPE_KEYS[role]);
    const char *lead = find_lead(files, role);
    TRY(add_blob(c, role, lead, error));
    json_object_iter file;
    json_object_object_foreachC(files, file) {
        if (strcmp(file.key, lead) != 0) TRY(add_blob(c, role, file.key, error));
    }
    return LATHE_OK;
}

/* ---- Texts ---- */

static lathe_status check_types(const json_object *recipe, lathe_error *error) {
    static const struct {
        const char *key;
        json_type type;
    } MEMBERS[] = {{"from", json_type_string},        {"template", json_type_string},
                   {"renderer", json_type_string},    {"parser", json_type_string},
                   {"system", json_type_string},      {"quantize", json_type_string},
                   {"files", json_type_object},       {"adapters", json_type_object},
                   {"draft_files", json_type_object}, {"parameters", json_type_object},
                   {"messages", json_type_array}};
    for (size_t i = 0; i < COUNT_OF(MEMBERS); i++) {
        json_object *value = json_get(recipe, MEMBERS[i].key);
        if (value && !json_object_is_type(value, MEMBERS[i].type))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "%s must be a JSON %s", MEMBERS[i].key,
                        json_type_to_name(MEMBERS[i].type));
        if (json_object_is_type(value, json_type_string) &&
            strlen(json_object_get_string(value)) != (size_t)json_object_get_string_len(value))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "%s holds a zero byte", MEMBERS[i].key);
    }
    return LATHE_OK;
}

static void set_text(buffer *part, const char *text) {
    buffer_free(part);
    if (text) buffer_append_string(part, text);
    part->failed |= !text;
}

static void set_license(buffer *license, json_object *given) {
    if (json_object_is_type(given, json_type_string))
        set_text(license, json_object_get_string(given));
    if (json_length(given)) buffer_free(license);
    for (size_t i = 0; i < json_length(given); i++) {
        const char *text = json_object_get_string(json_object_array_get_idx(given, i));
        buffer_printf(license, "%s%s", i ? "\n" : "", text ? text : "");
    }
}

static lathe_status add_texts(creation *c, const manifest *base, lathe_error *error) {
    /* A converted file has parts of its own, over which parameters are laid too. */
    lathe_model_files *own = NULL;
    json_object *parameters = json_get(c->recipe, "parameters");
    bool has_parameters = parameters && json_object_object_length(parameters) > 0;
    if (has_parameters && !base->parts[PART_PARAMETERS].data)
        lathe_model_files_read(MODEL_FILES_AT(source_at(c, 0)), &own, NULL);
    buffer *parts = c->model.parts;
    if (own && own->parameters) set_text(&parts[PART_PARAMETERS], own->parameters);
    lathe_free(own);

    for (model_part part = 0; part < MODEL_PART_COUNT; part++) {
        const char *text =
            json_get_string(c->recipe, MODEL_PARTS[part].name, base->parts[part].data);
        if (text && *text) set_text(&parts[part], text);
    }
    if (has_parameters) parameters_lay_over(&parts[PART_PARAMETERS], parameters);
    json_object *messages = json_get(c->recipe, "messages");
    if (json_length(messages))
        set_text(&parts[PART_MESSAGES], json_object_to_json_string(messages));
    if (base->license.data) set_text(&c->model.license, base->license.data);
    set_license(&c->model.license, json_get(c->recipe, "license"));
    bool failed = c->model.license.failed;
    for (model_part part = 0; part < MODEL_PART_COUNT; part++) failed |= parts[part].failed;
    return failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status describe(creation *c, stored_model *base, lathe_error *error) {
    TRY(check_types(c->recipe, error));
    TRY(parameters_check_ranges(json_get(c->recipe, "parameters"), error));
    const char *from = json_get_string(c->recipe, "from", "");
    if (!*from == !gives_files(c, FILE_WEIGHTS))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "give either from or files");
    if (*from) TRY(hub_find_stored(from, base, error));
    for (file_role role = 0; role < FILE_ROLES; role++) TRY(add_files(c, base, role, error));
    if (!manifest_file_count(&c->model) || manifest_file_at(&c->model, 0)->role != FILE_WEIGHTS)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "files names no model");
    return add_texts(c, &base->contents, error);
}

/* ---- In the store ---- */

static lathe_status place_files(creation *c, lathe_error *error) {
    TRY(store_folder_of(&c->model, &c->folder, error));
    for (size_t i = 0; i < manifest_file_count(&c->model); i++) {
        const manifest_file *file = manifest_file_at(&c->model, i);
        disk_path target = disk_format("%s/%s", c->folder.text, file->name);
        if (disk_has_file(target.text, file->size)) continue;
        TRY(disk_make_parents(target.text, error));
        char digest[HUB_DIGEST_SIZE];
        if (linkat(AT_FDCWD, source_at(c, i), AT_FDCWD, target.text, AT_SYMLINK_FOLLOW) != 0)
            TRY(blob_copy(source_at(c, i), target.text, c->listener, digest, error));
    }
    return LATHE_OK;
}

/* The folder may be that of the version in use, if nothing has changed. */
static void remove_folder(const creation *c, const char *folder) {
    stored_model current;
    bool is_used = store_find(&c->model.name, &current, NULL) == LATHE_OK &&
                   strcmp(current.folder.text, folder) == 0;
    manifest_free(&current.contents);
    if (*folder && !is_used) disk_remove(folder, NULL);
}

static bool report_conversion(void *context, uint64_t done, uint64_t total) {
    hub_progress progress = {HUB_STAGE_CHECKING, "quantising", .completed = done, .total = total};
    return hub_tell(((creation *)context)->listener, progress, NULL) == LATHE_OK;
}

/* Puts one GGUF file in place of the weights. */
static lathe_status use_converted(creation *c, const char *path, lathe_error *error) {
    char digest[HUB_DIGEST_SIZE];
    TRY(blob_copy(path, NULL, c->listener, digest, error));
    buffer old_files = c->model.files, old_sources = c->sources;
    c->model.files = c->sources = (buffer){0};
    lathe_status status = add_file(c, FILE_WEIGHTS, "model.gguf", digest, blob_find(digest), error);
    for (size_t i = 0; status == LATHE_OK && i < old_files.length / sizeof(manifest_file); i++) {
        const manifest_file *file = (const manifest_file *)old_files.data + i;
        if (file->role != FILE_WEIGHTS)
            status = add_file(c, file->role, file->name, file->digest,
                              ((const disk_path *)old_sources.data)[i], error);
    }
    buffer_free(&old_files);
    buffer_free(&old_sources);
    if (status == LATHE_OK) status = place_files(c, error);
    blob_stop_waiting(digest);
    return status;
}

static lathe_status quantise(creation *c, const char *type, lathe_error *error) {
    lathe_model_files *files = store_model_files(&c->model, c->folder.text);
    if (!files) return FAIL_MEMORY(error);
    disk_path input = c->folder, output = disk_format("%s.gguf", input.text);
    lathe_convert_options options = {sizeof options, type, .replace = true,
                                     .progress = report_conversion, .context = c};
    lathe_status status = lathe_convert(files->path, output.text, &options, error);
    free(files);
    if (status == LATHE_OK) status = use_converted(c, output.text, error);
    unlink(output.text);
    remove_folder(c, input.text);
    return status;
}

/* ---- Finding now what would otherwise fail at the first request ---- */

static lathe_status warn(const creation *c, const char *warning, lathe_error *error) {
    return hub_tell(c->listener, (hub_progress){HUB_STAGE_WARNING, .warning = warning}, error);
}

static lathe_status check_template(const creation *c, const lathe_model_files *files,
                                   lathe_error *error) {
    lathe_tokenizer *tokenizer;
    TRY(lathe_tokenizer_open_files(files, &tokenizer, error));
    const char *given = json_get_string(c->recipe, "template", ""),
               *used = lathe_chat_template(tokenizer);
    char *text = NULL;
    lathe_status status = LATHE_OK;
    if (*given || *json_get_string(c->recipe, "renderer", ""))
        status = lathe_chat_text(tokenizer,
                                 "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}",
                                 &text, NULL, error);
    if (status == LATHE_OK && *given && strcmp(given, used) != 0)
        status = warn(c,
                      files->renderer
                          ? "the TEMPLATE is not used, as a RENDERER comes first"
                          : "the TEMPLATE is not used, as the model's own provides for tools or "
                            "reasoning; as in Ollama, PARSER passthrough makes it come first",
                      error);
    lathe_free(text);
    lathe_tokenizer_free(tokenizer);
    return status;
}

static lathe_status check_model(const creation *c, const hub_model *model, lathe_error *error) {
    bool has_room; /* only a fault of the files counts: another machine's memory may do */
    lathe_status status = lathe_model_fits(
        model->files, &(lathe_model_options){sizeof(lathe_model_options), .device = "cpu"},
        &has_room, error);
    if (status != LATHE_OK && status != LATHE_ERROR_MEMORY) return status;
    TRY(check_template(c, model->files, error));
    if (!*model->unused) return LATHE_OK;
    return warn(c, disk_format("these parameters have no effect here: %s", model->unused).text,
                error);
}

static lathe_status check(const creation *c, lathe_error *error) {
    hub_model model = {0};
    name_spell(&c->model.name, model.name);
    lathe_status status = model_parts_take_stored(&model, &c->model, c->folder.text, error);
    if (status == LATHE_OK) status = check_model(c, &model, error);
    hub_model_free(&model);
    if (status == LATHE_OK || status == LATHE_ERROR_MEMORY || status == LATHE_ERROR_CANCELLED)
        return status;
    disk_hide_folder(error->message, c->folder.text);
    return error->status = LATHE_ERROR_ARGUMENT;
}

static lathe_status build(creation *c, lathe_error *error) {
    TRY(place_files(c, error));
    const char *type = json_get_string(c->recipe, "quantize", "");
    if (*type) TRY(quantise(c, type, error));
    bool is_copy = json_object_object_length(c->recipe) == 1 && json_get(c->recipe, "from");
    if (!is_copy) TRY(check(c, error));
    return store_commit(&c->model, error);
}

static lathe_status create_locked(creation *c, lathe_error *error) {
    stored_model base = {0};
    lathe_status status = describe(c, &base, error);
    manifest_free(&base.contents);
    if (status == LATHE_OK) status = build(c, error);
    if (status == LATHE_OK) {
        hub_discard_imports(c->recipe);
        return status;
    }
    remove_folder(c, c->folder.text);
    disk_path home;
    if (store_home_of(&c->model.name, &home, NULL) == LATHE_OK) rmdir(home.text);
    return status;
}

lathe_status hub_create(const char *name, json_object *recipe, hub_listener listener,
                        lathe_error *error) {
    creation c = {recipe, .listener = listener};
    int lock;
    TRY(name_parse(name, &c.model.name, error));
    TRY(store_lock(&c.model.name, &lock, error));
    lathe_status status = create_locked(&c, error);
    close(lock);
    manifest_free(&c.model);
    buffer_free(&c.sources);
    return status;
}

void hub_discard_imports(const json_object *recipe) {
    for (file_role role = 0; role < FILE_ROLES; role++) {
        json_object *files = json_get_object(recipe, RECIPE_KEYS[role]);
        if (!files) continue;
        json_object_iter file;
        json_object_object_foreachC(files, file) {
            const char *digits = blob_digits(json_get_string(files, file.key, ""));
            if (digits) blob_stop_waiting(digits);
        }
    }
}
