#include "hub/sources/hugging_face_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/companions.h"
#include "base/error.h"
#include "base/json.h"

static const char *path_at(const json_object *tree, size_t index) {
    return json_get_string(json_object_array_get_idx(tree, index), "path", "");
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const json_object *hugging_face_entry(const json_object *tree, const char *path) {
    for (size_t i = 0; i < json_length(tree); i++)
        if (strcmp(path_at(tree, i), path) == 0) return json_object_array_get_idx(tree, i);
    return NULL;
}

static lathe_status add_file(const json_object *tree, const char *path, const char *name,
                             manifest *model, lathe_error *error) {
    for (size_t i = 0; i < manifest_file_count(model); i++)
        if (strcmp(manifest_file_at(model, i)->remote, path) == 0) return LATHE_OK;
    const json_object *entry = hugging_face_entry(tree, path);
    if (!entry)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s/%s lacks %s; look for a whole copy of the model, or a GGUF one",
                    model->name.owner, model->name.model, path);
    /* For a file in Git LFS, the entry's own digest is only that of the pointer. */
    const json_object *large = json_get_object(entry, "lfs"), *facts = large ? large : entry;
    return manifest_add_file(model, name, path, json_get_string(facts, "oid", ""),
                             json_get_integer(facts, "size", -1), error);
}

/* ---- Safetensors folders ---- */

/* mlx-lm's converters may copy the index of the model that they started from. */
static bool is_stale(const json_object *tree, const json_object *places) {
    json_object_iter tensor;
    json_object_object_foreachC(places, tensor) {
        if (hugging_face_entry(tree, json_get_string(places, tensor.key, ""))) return false;
    }
    return true;
}

/* The number of parts that a model-00001-of-00003.safetensors states; 0 without exactly one. */
static int count_numbered_shards(const json_object *tree) {
    static const char start[] = "model-00001-of-";
    int count = 0;
    for (size_t i = 0; i < json_length(tree); i++) {
        const char *path = path_at(tree, i);
        if (strncmp(path, start, strlen(start)) != 0) continue;
        const char *digits = path + strlen(start);
        if (strspn(digits, "0123456789") != 5 || strcmp(digits + 5, ".safetensors") != 0) continue;
        if (count) return 0;
        count = (int)strtol(digits, NULL, 10);
    }
    return count;
}

static lathe_status add_shards(const json_object *tree, const json_object *index, manifest *model,
                               lathe_error *error) {
    json_object *places = json_get_object(index, "weight_map");
    if (!places || !json_object_object_length(places))
        return FAIL(error, LATHE_ERROR_FORMAT, HUGGING_FACE_INDEX " has no weight_map");
    int numbered = is_stale(tree, places) ? count_numbered_shards(tree) : 0;
    for (int part = 1; part <= numbered; part++) {
        char shard[64];
        snprintf(shard, sizeof shard, "model-%05d-of-%05d.safetensors", part, numbered);
        TRY(add_file(tree, shard, shard, model, error));
    }
    if (numbered) return LATHE_OK;
    TRY(add_file(tree, HUGGING_FACE_INDEX, HUGGING_FACE_INDEX, model, error));
    json_object_iter tensor;
    json_object_object_foreachC(places, tensor) {
        const char *shard = json_get_string(places, tensor.key, "");
        TRY(add_file(tree, shard, shard, model, error));
    }
    return LATHE_OK;
}

/* sentence-transformers keeps each module in a folder such as 2_Dense. */
static bool is_module_file(const char *path) {
    static const char *const endings[] = {"_Pooling/config.json", "_LogitScore/config.json",
                                          "_Dense/config.json", "_Dense/model.safetensors"};
    size_t digits = strspn(path, "0123456789");
    for (size_t i = 0; digits > 0 && i < COUNT_OF(endings); i++)
        if (strcmp(path + digits, endings[i]) == 0) return true;
    return false;
}

lathe_status hugging_face_choose_folder(const json_object *tree, const json_object *index,
                                        manifest *model, lathe_error *error) {
    static const char *const optional[] = {
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "additional_chat_templates/tool_use.jinja",
        "hf_quant_config.json",
        "quantize_config.json",
        "quant_config.json",
        "added_tokens.json",
    };
    TRY(add_file(tree, "config.json", "config.json", model, error));
    /* An early BERT has only its vocabulary, and EAGLE's draft heads have nothing. */
    bool has_only_vocabulary =
        !hugging_face_entry(tree, "tokenizer.json") && hugging_face_entry(tree, "vocab.txt");
    const char *tokenizer = has_only_vocabulary ? "vocab.txt" : "tokenizer.json";
    if (hugging_face_entry(tree, tokenizer) || !strcasestr(model->name.model, "eagle"))
        TRY(add_file(tree, tokenizer, tokenizer, model, error));
    for (size_t i = 0; i < COUNT_OF(optional); i++)
        if (hugging_face_entry(tree, optional[i]))
            TRY(add_file(tree, optional[i], optional[i], model, error));
    for (size_t i = 0; i < json_length(tree); i++)
        if (is_module_file(path_at(tree, i)))
            TRY(add_file(tree, path_at(tree, i), path_at(tree, i), model, error));
    if (index) return add_shards(tree, index, model, error);
    return add_file(tree, "model.safetensors", "model.safetensors", model, error);
}

/* ---- GGUF files, and APR files, which are chosen in the same way ---- */

/* STEM.gguf, or STEM-00001-of-00003.gguf and its fellows. */
typedef struct gguf_set {
    char stem[MANIFEST_PATH_SIZE];
    const char *path; /* of the file that it was read from */
    int parts;        /* 0 when it is not split */
} gguf_set;

/* APR's only where it is asked for by name, or is all that there is. */
static const char *choose_extension(const json_object *tree, const char *tag) {
    bool has_gguf = false, has_apr = false;
    for (size_t i = 0; i < json_length(tree); i++) {
        has_gguf |= name_ends_with(path_at(tree, i), ".gguf");
        has_apr |= name_ends_with(path_at(tree, i), ".apr");
    }
    return has_apr && (!has_gguf || name_ends_with(tag, ".apr")) ? ".apr" : ".gguf";
}

/* False for anything but a language model's weights. */
static bool read_gguf_set(const char *path, const char *extension, gguf_set *set) {
    if (!name_ends_with(path, extension) || strlen(path) >= sizeof set->stem ||
        is_companion_file(last_part(path)))
        return false;
    size_t length = strlen(path) - strlen(extension), numbering = strlen("-00001-of-00003");
    const char *tail = length > numbering ? path + length - numbering : "";
    bool split = !strcmp(extension, ".gguf") && *tail == '-' &&
                 strspn(tail + 1, "0123456789") == 5 && !strncmp(tail + 6, "-of-", 4) &&
                 strspn(tail + 10, "0123456789") == 5;
    *set = (gguf_set){.path = path, .parts = split ? (int)strtol(tail + 10, NULL, 10) : 0};
    memcpy(set->stem, path, split ? length - numbering : length);
    return true;
}

/* As a whole word, so that Q4_K does not find Q4_K_M, nor F16 find BF16. */
static bool has_tag(const gguf_set *set, const char *tag) {
    if (strcasecmp(last_part(set->path), tag) == 0) return true;
    for (const char *at = set->stem; (at = strcasestr(at, tag)); at++)
        if ((at == set->stem || strchr("-._/", at[-1])) && strchr("-./", at[strlen(tag)]))
            return true;
    return false;
}

/* Among sets with the tag (any, for NULL), the one with the plainest name, and whole rather than
 * split. Returns whether there is one; `has_rival` tells of another with a different stem. */
static bool find_set(const json_object *tree, const char *tag, gguf_set *best, bool *has_rival) {
    const char *extension = choose_extension(tree, tag ? tag : "");
    bool found = *has_rival = false;
    for (size_t i = 0; i < json_length(tree); i++) {
        gguf_set set;
        if (!read_gguf_set(path_at(tree, i), extension, &set) || (tag && !has_tag(&set, tag)))
            continue;
        bool same = found && strcmp(set.stem, best->stem) == 0;
        *has_rival |= found && !same;
        if (!found || strlen(set.stem) < strlen(best->stem) || (same && !set.parts)) *best = set;
        found = true;
    }
    return found;
}

static lathe_status refuse_tag(const json_object *tree, const model_name *name, const char *tag,
                               lathe_error *error) {
    const char *extension = choose_extension(tree, tag);
    buffer tags = {0};
    for (size_t i = 0; i < json_length(tree); i++) {
        gguf_set set;
        if (!read_gguf_set(path_at(tree, i), extension, &set)) continue;
        const char *word = set.stem + strlen(set.stem);
        while (word > set.stem && !strchr("-./", word[-1])) word--;
        char item[MANIFEST_PATH_SIZE + 2];
        snprintf(item, sizeof item, " %s,", word);
        if (!tags.data || !strstr(tags.data, item)) buffer_append_string(&tags, item);
    }
    if (tags.length)
        error_set(error, LATHE_ERROR_NOT_FOUND, "%s/%s has no %s file; add one of its tags:%.*s",
                  name->owner, name->model, tag, (int)tags.length - 1, tags.data);
    else
        error_set(error, LATHE_ERROR_NOT_FOUND, "%s/%s has %s", name->owner, name->model,
                  name_has_default_tag(name)
                      ? "neither model.safetensors nor GGUF files; look for a GGUF copy of it"
                      : "no GGUF files; leave out the tag, or look for a GGUF copy of it");
    buffer_free(&tags);
    return LATHE_ERROR_NOT_FOUND;
}

/* An APR file may rely on these to lie beside it. */
static lathe_status add_apr_files(const json_object *tree, const gguf_set *set, manifest *model,
                                  lathe_error *error) {
    static const char *const companions[] = {"config.json", "generation_config.json",
                                             "tokenizer.json", "tokenizer_config.json",
                                             "chat_template.jinja"};
    TRY(add_file(tree, set->path, last_part(set->path), model, error));
    int folder_length = (int)(last_part(set->path) - set->path);
    for (size_t i = 0; i < COUNT_OF(companions); i++) {
        char path[MANIFEST_PATH_SIZE + 32];
        snprintf(path, sizeof path, "%s.%s", set->stem, companions[i]);
        if (!hugging_face_entry(tree, path))
            snprintf(path, sizeof path, "%.*s%s", folder_length, set->path, companions[i]);
        if (hugging_face_entry(tree, path)) TRY(add_file(tree, path, companions[i], model, error));
    }
    return LATHE_OK;
}

static lathe_status add_gguf_files(const json_object *tree, const gguf_set *set, manifest *model,
                                   lathe_error *error) {
    if (!set->parts) return add_file(tree, set->path, last_part(set->path), model, error);
    for (int part = 1; part <= set->parts; part++) {
        char path[MANIFEST_PATH_SIZE + 32];
        snprintf(path, sizeof path, "%s-%05d-of-%05d.gguf", set->stem, part, set->parts);
        TRY(add_file(tree, path, last_part(path), model, error));
    }
    return LATHE_OK;
}

/* The lower, the better: the model's own type, then Q8_0, which loses nothing, then the smallest.
 */
static int64_t rank_of_head(const json_object *entry, const gguf_set *head, const char *tag) {
    const json_object *large = json_get_object(entry, "lfs");
    if (has_tag(head, tag)) return -2;
    return has_tag(head, "Q8_0") ? -1 : json_get_integer(large ? large : entry, "size", INT64_MAX);
}

static lathe_status add_draft_head(const json_object *tree, const char *tag, manifest *model,
                                   lathe_error *error) {
    const char *best = NULL;
    int64_t best_rank = INT64_MAX;
    for (size_t i = 0; i < json_length(tree); i++) {
        gguf_set head = {.path = path_at(tree, i)};
        size_t length = strlen(head.path);
        if (!is_own_head_file(last_part(head.path)) || !name_ends_with(head.path, ".gguf") ||
            strstr(head.path, "-of-0") || length >= sizeof head.stem)
            continue;
        memcpy(head.stem, head.path, length - strlen(".gguf"));
        int64_t rank = rank_of_head(json_object_array_get_idx(tree, i), &head, tag);
        if (rank >= best_rank) continue;
        best = head.path;
        best_rank = rank;
    }
    if (!best) return LATHE_OK;
    TRY(add_file(tree, best, last_part(best), model, error));
    manifest_file_at(model, manifest_file_count(model) - 1)->role = FILE_DRAFT;
    return LATHE_OK;
}

lathe_status hugging_face_choose_gguf(const json_object *tree, manifest *model,
                                      lathe_error *error) {
    bool untagged = name_has_default_tag(&model->name), has_rival;
    const char *tag = untagged ? NAME_DEFAULT_QUANTISATION : model->name.tag;
    gguf_set set;
    if (find_set(tree, tag, &set, &has_rival)) {
        if (untagged) snprintf(model->name.tag, NAME_PART_SIZE, NAME_DEFAULT_QUANTISATION);
    } else if (!untagged || !find_set(tree, NULL, &set, &has_rival) || has_rival) {
        return refuse_tag(tree, &model->name, tag, error);
    }
    if (name_ends_with(set.path, ".apr")) return add_apr_files(tree, &set, model, error);
    TRY(add_gguf_files(tree, &set, model, error));
    return add_draft_head(tree, tag, model, error);
}

static bool comes_before(const manifest *a, const manifest *b, uint64_t wanted) {
    uint64_t first = manifest_bytes(a), second = manifest_bytes(b);
    return first >= wanted && second >= wanted ? first < second : first > second;
}

lathe_status hugging_face_list_others(const json_object *tree, const manifest *chosen,
                                      buffer *manifests, lathe_error *error) {
    const manifest_file *last = manifest_file_at(chosen, manifest_file_count(chosen) - 1);
    uint64_t wanted = manifest_bytes(chosen) - (last->role == FILE_DRAFT ? last->size : 0);
    for (size_t i = 0; i < json_length(tree); i++) {
        gguf_set set;
        const char *path = path_at(tree, i), *tag = last_part(path);
        if (!read_gguf_set(path, ".gguf", &set) || strlen(tag) >= NAME_PART_SIZE ||
            (set.parts && !strstr(tag, "-00001-of-")) ||
            !strcmp(path, manifest_file_at(chosen, 0)->remote))
            continue;
        manifest other = {.name = chosen->name};
        snprintf(other.name.tag, sizeof other.name.tag, "%s", tag);
        if (add_gguf_files(tree, &set, &other, NULL) != LATHE_OK ||
            !buffer_extend(manifests, sizeof other)) {
            manifest_free(&other);
            continue;
        }
        manifest *list = (manifest *)manifests->data;
        size_t at = manifests->length / sizeof other - 1;
        for (; at && comes_before(&other, &list[at - 1], wanted); at--) list[at] = list[at - 1];
        list[at] = other;
    }
    return manifests->failed ? FAIL_MEMORY(error) : LATHE_OK;
}
