/* Finding the model in a folder. */
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/companions.h"
#include "base/error.h"
#include "base/json.h"
#include "formats/reader.h"

#define INDEX_NAME "model.safetensors.index.json"

typedef struct listing {
    const char *folder;
    struct dirent **entries; /* [count], sorted */
    int count;
} listing;

/* Hidden names include the "._" companions that macOS leaves in archives and on USB drives. */
static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

static bool has_file(const listing *files, const char *name) {
    for (int i = 0; i < files->count; i++)
        if (strcmp(files->entries[i]->d_name, name) == 0) return true;
    return false;
}

static bool are_parts_of_one(const char *name, const char *other) {
    part_name part, other_part;
    return reader_parse_part_name(name, &part) && reader_parse_part_name(other, &other_part) &&
           part.stem_length == other_part.stem_length && part.count == other_part.count &&
           strncmp(name, other, (size_t)part.stem_length) == 0;
}

/* The names of up to two different models with this extension; NULL where there are fewer. */
static void find_models(const listing *files, const char *extension, const char *found[2]) {
    found[0] = found[1] = NULL;
    for (int i = 0; i < files->count && !found[1]; i++) {
        const char *name = files->entries[i]->d_name;
        if (!reader_ends_with(name, extension) || is_companion_file(name)) continue;
        if (!found[0])
            found[0] = name;
        else if (!are_parts_of_one(found[0], name))
            found[1] = name;
    }
}

static lathe_status fail_several(const listing *files, const char *found[2], lathe_error *error) {
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "%s holds more than one model (%s, %s); give the path of the file to use",
                files->folder, found[0], found[1]);
}

/* ---- Safetensors ---- */

static lathe_status read_shard(model_file *source, const char *name, lathe_error *error) {
    char path[PATH_BYTES];
    TRY(reader_join(source->folder, name, path, error));
    lathe_status status = safetensors_read(source, path, error);
    if (status != LATHE_ERROR_NOT_FOUND) return status;
    return FAIL(error, status, "%s, a part of this model, is missing; download it to that folder",
                path);
}

/* `seen` is the set of files that have been read. */
static lathe_status read_listed_shards(model_file *source, json_object *weight_map,
                                       json_object *seen, lathe_error *error) {
    json_object_object_foreach(weight_map, tensor_name, shard) {
        const char *name =
            json_object_is_type(shard, json_type_string) ? json_object_get_string(shard) : "";
        if (!*name || strchr(name, '/'))
            return FAIL(error, LATHE_ERROR_FORMAT,
                        INDEX_NAME
                        " does not place tensor %s in a file of its folder" DOWNLOAD_AGAIN,
                        tensor_name);
        if (json_object_object_get_ex(seen, name, NULL)) continue;
        if (json_object_object_add(seen, name, NULL) != 0) return FAIL_MEMORY(error);
        TRY(read_shard(source, name, error));
    }
    return LATHE_OK;
}

/* mlx-lm's converters may copy the index of the model that they started from. It is stale if none
 * of its files is here, and a part of another set is. */
static bool is_stale(json_object *weight_map, const listing *files) {
    const char *found[2];
    part_name part;
    find_models(files, ".safetensors", found);
    if (!found[0] || found[1] || !reader_parse_part_name(found[0], &part)) return false;
    json_object_iter place;
    json_object_object_foreachC(weight_map, place) {
        const char *name = json_get_string(weight_map, place.key, "");
        if (has_file(files, name) || are_parts_of_one(found[0], name)) return false;
    }
    return true;
}

/* Reads nothing if the index is stale. */
static lathe_status read_indexed_shards(model_file *source, const listing *files, bool *was_stale,
                                        lathe_error *error) {
    json_object *index;
    TRY(model_file_read_json(source, INDEX_NAME, &index, error));
    json_object *weight_map = json_get_object(index, "weight_map");
    json_object *seen = json_object_new_object();
    lathe_status status = LATHE_OK;
    *was_stale = weight_map && is_stale(weight_map, files);
    if (!weight_map)
        status = FAIL(error, LATHE_ERROR_FORMAT, INDEX_NAME " has no weight_map" DOWNLOAD_AGAIN);
    else if (!*was_stale)
        status = seen ? read_listed_shards(source, weight_map, seen, error) : FAIL_MEMORY(error);
    json_object_put(seen);
    json_object_put(index);
    return status;
}

/* One file, or all the parts that its name implies. */
static lathe_status read_named_shards(model_file *source, const char *name, lathe_error *error) {
    part_name part;
    if (!reader_parse_part_name(name, &part)) return read_shard(source, name, error);
    for (int number = 1; number <= part.count; number++) {
        char shard[PATH_BYTES];
        reader_part_path(name, &part, number, shard);
        TRY(read_shard(source, shard, error));
    }
    return LATHE_OK;
}

static lathe_status fail_no_weights(const listing *files, lathe_error *error) {
    for (int i = 0; i < files->count; i++) {
        const char *name = files->entries[i]->d_name;
        if (reader_ends_with(name, ".pth") ||
            (strstr(name, "pytorch_model") && reader_ends_with(name, ".bin")))
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "%s has only PyTorch weights (%s); use a safetensors or GGUF copy of the "
                        "model, or save it again with transformers' save_pretrained",
                        files->folder, name);
    }
    return FAIL(error, LATHE_ERROR_NOT_FOUND,
                "%s holds no .safetensors or .gguf weights; give the folder or file that does",
                files->folder);
}

static lathe_status read_weights(model_file *source, const listing *files, const char *chosen,
                                 lathe_error *error) {
    part_name part;
    if (chosen && !(reader_parse_part_name(chosen, &part) && has_file(files, INDEX_NAME)))
        return read_named_shards(source, chosen, error);
    if (!chosen && has_file(files, "model.safetensors"))
        return read_shard(source, "model.safetensors", error);
    if (has_file(files, INDEX_NAME)) {
        bool was_stale;
        TRY(read_indexed_shards(source, files, &was_stale, error));
        if (!was_stale) return LATHE_OK;
    }
    const char *found[2];
    find_models(files, ".safetensors", found);
    if (found[1]) return fail_several(files, found, error);
    return found[0] ? read_named_shards(source, found[0], error) : fail_no_weights(files, error);
}

static lathe_status read_hugging_face(model_file *source, const listing *files, const char *chosen,
                                      lathe_error *error) {
    source->format = FORMAT_HUGGING_FACE;
    source->folder = reader_copy_string(source, files->folder, strlen(files->folder));
    if (!source->folder) return FAIL_MEMORY(error);
    TRY(model_file_read_json(source, "config.json", &source->config, error));

    lathe_error *reason = &source->weights_error;
    if (!source->config && has_file(files, "adapter_config.json"))
        error_set(reason, LATHE_ERROR_UNSUPPORTED,
                  "%s holds an adapter, not a whole model; name its base model, and give this with "
                  "--lora",
                  files->folder);
    else if (read_weights(source, files, chosen, reason) == LATHE_OK &&
             reader_index_tensors(source, files->folder, reason) == LATHE_OK)
        quantised_join(source, reason);
    if (reason->status == LATHE_OK) return LATHE_OK;
    buffer_truncate(&source->tensors, 0);
    /* A tokenizer is of use without weights, so the failure can wait until they are asked for. */
    bool has_tokenizer =
        has_file(files, "tokenizer.json") || has_file(files, "tokenizer_config.json");
    return has_tokenizer ? LATHE_OK : model_file_require_weights(source, error);
}

static lathe_status read_listing(model_file *source, const listing *files, const char *chosen,
                                 lathe_error *error) {
    const char *safetensors[2], *singles[2];
    find_models(files, ".safetensors", safetensors);
    find_models(files, ".gguf", singles);
    if (!singles[0]) find_models(files, ".apr", singles);
    if (chosen || safetensors[0] || !singles[0])
        return read_hugging_face(source, files, chosen, error);
    if (singles[1]) return fail_several(files, singles, error);
    char path[PATH_BYTES];
    TRY(reader_join(files->folder, singles[0], path, error));
    return reader_read_file(source, path, error);
}

lathe_status folder_read(model_file *source, const char *folder, const char *weights,
                         lathe_error *error) {
    listing files = {.folder = folder};
    files.count = scandir(folder, &files.entries, is_visible, alphasort);
    if (files.count < 0)
        return FAIL(error, LATHE_ERROR_IO, "cannot list %s: %s", folder, strerror(errno));
    lathe_status status = read_listing(source, &files, weights, error);
    for (int i = 0; i < files.count; i++) free(files.entries[i]);
    free(files.entries);
    return status;
}
