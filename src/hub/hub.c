/* Finding, listing and removing models, across lathe's store and Ollama's. */
#include "hub/hub.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json.h"
#include "hub/model_parts.h"
#include "hub/parameters.h"
#include "hub/sources/ollama.h"

/* lathe's own store comes first. Free found->contents either way. */
static lathe_status find_stored(const model_name *name, stored_model *found, lathe_error *error) {
    model_name meanings[NAME_MEANINGS];
    int count = name_meanings(name, meanings);
    for (int i = 0; i < 2 * count; i++) {
        lathe_status status = i < count ? store_find(&meanings[i], found, error)
                                        : ollama_store_find(&meanings[i - count], found, error);
        if (status != LATHE_ERROR_NOT_FOUND) return status;
        manifest_free(&found->contents);
    }
    return LATHE_ERROR_NOT_FOUND;
}

static lathe_status describe_model(const stored_model *found, hub_model *model,
                                   lathe_error *error) {
    const manifest *contents = &found->contents;
    memcpy(model->name, found->entry.name, sizeof model->name);
    memcpy(model->stored_name, model->name, sizeof model->name);
    if (contents->may_lack_parts)
        parameters_note_unused(model, "any TEMPLATE or MESSAGE (pull it again to get them)");
    return model_parts_take_stored(model, contents, found->folder.text, error);
}

lathe_status hub_check_name(const char *name, lathe_error *error) {
    return name_parse(name, &(model_name){0}, error);
}

lathe_status hub_find_stored(const char *name, stored_model *found, lathe_error *error) {
    model_name parsed;
    TRY(name_parse(name, &parsed, error));
    lathe_status status = find_stored(&parsed, found, error);
    if (status != LATHE_ERROR_NOT_FOUND) return status;
    return FAIL(error, status, "there is no stored model %s; see `lathe list`, or pull it", name);
}

lathe_status hub_find(const char *name, hub_model *model, lathe_error *error) {
    *model = (hub_model){0};
    stored_model found = {0};
    lathe_status status = hub_find_stored(name, &found, error);
    if (status == LATHE_OK) status = describe_model(&found, model, error);
    manifest_free(&found.contents);
    if (status != LATHE_OK) hub_model_free(model);
    return status;
}

json_object *hub_inspect(const lathe_model_files *files, lathe_error *error) {
    lathe_model_options options = {.size = sizeof options};
    lathe_model_files weights = *files;
    weights.adapter = NULL;
    char *text;
    if (lathe_inspect_files(&weights, &options, 0, &text, error) != LATHE_OK) return NULL;
    json_object *report = NULL;
    json_parse_text(text, strlen(text), &report, error);
    lathe_free(text);
    return report;
}

lathe_status hub_resolve(const char *name_or_path, hub_model *model, lathe_error *error) {
    *model = (hub_model){0};
    if (access(name_or_path, F_OK) == 0) {
        disk_path copy = disk_format("%s", name_or_path);
        snprintf(model->name, sizeof model->name, "%s", basename(copy.text));
        lathe_status status = model_parts_take_path(model, name_or_path, error);
        if (status != LATHE_OK) hub_model_free(model);
        return status;
    }
    int reason = errno;
    lathe_status status = hub_find(name_or_path, model, error);
    if (status != LATHE_ERROR_NOT_FOUND && status != LATHE_ERROR_ARGUMENT) return status;
    if (hub_looks_like_path(name_or_path))
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "cannot open %s: %s; check the path",
                    name_or_path, strerror(reason));
    return FAIL(error, LATHE_ERROR_NOT_FOUND,
                "%s is not a file, a folder or a stored model; check the path, or `lathe pull` it",
                name_or_path);
}

void hub_model_free(hub_model *model) {
    for (size_t i = 0; i < model->stop_count; i++) free(model->stops[i]);
    free(model->stops);
    free(model->files);
    free(model->license);
    *model = (hub_model){0};
}

/* A name that is in two stores is listed once, for the store in which hub_find meets it first. */
static lathe_status add_entry(void *context, const stored_model *model, lathe_error *error) {
    buffer *list = context;
    const hub_entry *entries = (const hub_entry *)list->data;
    for (size_t i = 0; i < list->length / sizeof *entries; i++)
        if (strcasecmp(entries[i].name, model->entry.name) == 0) return LATHE_OK;
    buffer_append(list, &model->entry, sizeof model->entry);
    return list->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static int compare_entries(const void *a, const void *b) {
    return strcasecmp(((const hub_entry *)a)->name, ((const hub_entry *)b)->name);
}

lathe_status hub_list(hub_entry **entries, size_t *count, lathe_error *error) {
    buffer list = {0};
    lathe_status status = store_each(add_entry, &list, error);
    if (status == LATHE_OK) status = ollama_store_each(add_entry, &list, error);
    if (status != LATHE_OK) buffer_free(&list);
    *entries = (hub_entry *)list.data;
    *count = list.length / sizeof **entries;
    if (*count) qsort(*entries, *count, sizeof **entries, compare_entries);
    return status;
}

lathe_status hub_remove(const char *name, lathe_error *error) {
    model_name parsed, meanings[NAME_MEANINGS];
    TRY(name_parse(name, &parsed, error));
    for (int i = 0, count = name_meanings(&parsed, meanings); i < count; i++) {
        lathe_status status = store_remove(&meanings[i], error);
        if (status != LATHE_ERROR_NOT_FOUND) return status;
    }
    stored_model found = {0};
    lathe_status status = find_stored(&parsed, &found, error);
    manifest_free(&found.contents);
    if (status == LATHE_ERROR_NOT_FOUND)
        return FAIL(error, status, "there is no stored model %s; see `lathe list`", name);
    if (!found.entry.in_ollama_store) return status;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "%s is in Ollama's store, which lathe never changes; use `ollama rm`", name);
}
