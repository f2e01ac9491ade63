/* An Ollama manifest lists layers by media type and digest. A manifest list offers several
 * manifests, one for each of Ollama's runners. */
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"
#include "hub/sources/ollama.h"

#define LAYER_TYPE "application/vnd.ollama.image."

static lathe_status refuse_variant(const manifest *model, const char *variant, const char *detail,
                                   lathe_error *error) {
    char name[HUB_NAME_SIZE];
    name_spell(&model->name, name);
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "%s is in a variant that only Ollama reads (%s%s); pull a GGUF copy of it from "
                "Hugging Face",
                name, variant, detail);
}

/* The digits of the entry's "sha256:..." digest. */
static lathe_status read_digest(const json_object *entry, const char **digits, lathe_error *error) {
    const char *text = json_get_string(entry, "digest", "");
    if (strncmp(text, "sha256:", 7) != 0 || !digest_is_valid(text + 7, DIGEST_SHA256_DIGITS))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "refused the malformed digest \"%.80s\" in an Ollama manifest", text);
    *digits = text + 7;
    return LATHE_OK;
}

static lathe_status read_blob(const json_object *entry, ollama_blobs blobs, buffer *contents,
                              lathe_error *error) {
    const char *expected;
    char actual[HUB_DIGEST_SIZE];
    TRY(read_digest(entry, &expected, error));
    buffer_truncate(contents, 0);
    TRY(blobs.read(blobs.context, expected, contents, error));
    if (!digest_sha256(contents->data, contents->length, actual)) return FAIL_MEMORY(error);
    if (strcmp(actual, expected) == 0) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "the blob sha256:%.12s does not match its digest; pull the model again", expected);
}

static lathe_status read_json_blob(const json_object *entry, ollama_blobs blobs,
                                   json_object **value, lathe_error *error) {
    buffer text = {0};
    lathe_status status = read_blob(entry, blobs, &text, error);
    if (status == LATHE_OK) status = json_parse_text(text.data, text.length, value, error);
    buffer_free(&text);
    return status;
}

static lathe_status add_file(const json_object *layer, const char *digest, file_role role,
                             manifest *model, lathe_error *error) {
    for (size_t i = 0; i < manifest_file_count(model); i++)
        if (manifest_file_at(model, i)->role == role)
            return refuse_variant(model, role == FILE_WEIGHTS ? "weights" : "adapters",
                                  " in several layers", error);
    char name[80], remote[80];
    snprintf(name, sizeof name, "sha256-%s", digest);
    snprintf(remote, sizeof remote, "sha256:%s", digest);
    TRY(manifest_add_file(model, name, remote, digest, json_get_integer(layer, "size", -1), error));
    manifest_file added = *manifest_last_file(model);
    added.role = role;
    manifest_file *place =
        role == FILE_WEIGHTS ? manifest_file_at(model, 0) : manifest_last_file(model);
    *manifest_last_file(model) = *place;
    *place = added;
    return LATHE_OK;
}

/* Texts travel as C strings and in JSON, either of which would lose what is not plain. */
static bool is_plain(const buffer *text) {
    int32_t character = 1;
    for (utf8proc_ssize_t at = 0, length = (utf8proc_ssize_t)text->length;
         character > 0 && at < length;)
        at += utf8proc_iterate((const uint8_t *)text->data + at, length - at, &character);
    return character > 0;
}

/* One that is missing or damaged does not keep a model from running. */
static lathe_status add_license(const json_object *layer, ollama_blobs blobs, manifest *model,
                                lathe_error *error) {
    buffer text = {0};
    lathe_status status = read_blob(layer, blobs, &text, error);
    if (status == LATHE_OK && text.length && is_plain(&text))
        buffer_printf(&model->license, "%s%s", model->license.length ? "\n" : "", text.data);
    buffer_free(&text);
    if (model->license.failed) return FAIL_MEMORY(error);
    return status == LATHE_ERROR_MEMORY || status == LATHE_ERROR_CANCELLED ? status : LATHE_OK;
}

static lathe_status read_part(const json_object *layer, ollama_blobs blobs, model_part part,
                              manifest *model, lathe_error *error) {
    buffer *text = &model->parts[part];
    TRY(read_blob(layer, blobs, text, error));
    if (is_plain(text)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "the manifest's %s layer is not UTF-8 text; create the model again",
                MODEL_PARTS[part].name);
}

/* A layer is obeyed, or known to leave a text's answer as it is, or refused. */
static lathe_status read_layer(const json_object *layer, ollama_blobs blobs, manifest *model,
                               lathe_error *error) {
    static const struct {
        const char *type;
        model_part part;
    } parts[] = {{LAYER_TYPE "system", PART_SYSTEM},
                 {LAYER_TYPE "params", PART_PARAMETERS},
                 {LAYER_TYPE "messages", PART_MESSAGES},
                 {LAYER_TYPE "template", PART_TEMPLATE},
                 {LAYER_TYPE "prompt", PART_TEMPLATE}};
    static const char *const harmless[] = {LAYER_TYPE "projector", LAYER_TYPE "draft",
                                           LAYER_TYPE "embed"};
    const char *type = json_get_string(layer, "mediaType", ""), *digest;
    TRY(read_digest(layer, &digest, error));
    if (!strcmp(type, LAYER_TYPE "model"))
        return add_file(layer, digest, FILE_WEIGHTS, model, error);
    if (!strcmp(type, LAYER_TYPE "adapter"))
        return add_file(layer, digest, FILE_ADAPTER, model, error);
    if (!strcmp(type, LAYER_TYPE "license")) return add_license(layer, blobs, model, error);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (!strcmp(type, parts[i].type))
            return read_part(layer, blobs, parts[i].part, model, error);
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (!strcmp(type, harmless[i])) return LATHE_OK;
    if (!strcmp(type, LAYER_TYPE "tensor"))
        return refuse_variant(model, "a layer for each tensor", "", error);
    return refuse_variant(model, "a layer of the unknown type ", type, error);
}

static lathe_status read_config_parts(const json_object *config, manifest *model,
                                      lathe_error *error) {
    static const model_part parts[] = {PART_RENDERER, PART_PARSER};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const char *name = json_get_string(config, MODEL_PARTS[parts[i]].name, "");
        if (*name) buffer_append_string(&model->parts[parts[i]], name);
        if (model->parts[parts[i]].failed) return FAIL_MEMORY(error);
    }
    return LATHE_OK;
}

static lathe_status check_config(const json_object *config, const manifest *model,
                                 lathe_error *error) {
    const char *format = json_get_string(config, "model_format", "");
    if (*format && strcmp(format, "gguf") != 0)
        return refuse_variant(model, "the format ", format, error);
    if (!manifest_file_count(model) || manifest_file_at(model, 0)->role != FILE_WEIGHTS)
        return refuse_variant(model, "no weights, as in a cloud model", "", error);
    return LATHE_OK;
}

static lathe_status read_layers(const json_object *root, ollama_blobs blobs, manifest *model,
                                lathe_error *error) {
    const json_object *layers = json_get_array(root, "layers");
    for (size_t i = 0; i < json_length(layers); i++)
        TRY(read_layer(json_object_array_get_idx(layers, i), blobs, model, error));
    const json_object *entry = json_get_object(root, "config");
    json_object *config = NULL;
    if (*json_get_string(entry, "digest", "")) TRY(read_json_blob(entry, blobs, &config, error));
    lathe_status status = check_config(config, model, error);
    if (status == LATHE_OK) status = read_config_parts(config, model, error);
    json_object_put(config);
    return status;
}

/* A list's entry is the manifest itself, or the digest of a blob that holds it. */
static lathe_status read_choice(const json_object *entry, ollama_blobs blobs, manifest *model,
                                lathe_error *error) {
    if (json_length(json_get_array(entry, "layers")))
        return read_layers(entry, blobs, model, error);
    json_object *child;
    TRY(read_json_blob(entry, blobs, &child, error));
    lathe_status status = read_layers(child, blobs, model, error);
    json_object_put(child);
    return status;
}

lathe_status ollama_read_manifest(const json_object *root, ollama_blobs blobs, manifest *model,
                                  lathe_error *error) {
    const json_object *choices = json_get_array(root, "manifests");
    if (!choices) return read_layers(root, blobs, model, error);
    /* llama.cpp's files are plain GGUF. A store holds only the entries that were pulled. */
    for (int want_plain = 1; want_plain >= 0; want_plain--) {
        for (size_t i = 0; i < json_length(choices); i++) {
            const json_object *entry = json_object_array_get_idx(choices, i);
            const char *runner = json_get_string(entry, "runner", "");
            bool plain = strcmp(runner, "llamacpp") == 0;
            if (plain != want_plain || strcmp(runner, "mlx") == 0) continue;
            lathe_status status = read_choice(entry, blobs, model, error);
            if (status != LATHE_ERROR_NOT_FOUND || manifest_file_count(model)) return status;
        }
    }
    return refuse_variant(model, "a manifest list with no GGUF entry", "", error);
}
