#include "server/models/catalog.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/digest.h"

/* Ollama's clients add ":latest" to a name with no tag. */
static const hub_model *find_served(const server_options *options, const char *name) {
    for (size_t i = 0; i < options->served_count; i++) {
        const hub_model *served = &options->served[i];
        size_t length = strlen(served->name);
        if (strncasecmp(name, served->name, length) != 0) continue;
        if (!name[length] || !strcasecmp(name + length, ":latest")) return served;
    }
    return NULL;
}

static bool name_only_model(const server_options *options, char name[HUB_NAME_SIZE], problem *p) {
    if (options->served_count == 1) {
        memcpy(name, options->served[0].name, HUB_NAME_SIZE);
        return true;
    }
    hub_entry *entries;
    size_t count;
    if (!catalog_list(options, &entries, &count, p)) return false;
    if (count == 1) memcpy(name, entries[0].name, HUB_NAME_SIZE);
    free(entries);
    return count == 1 ||
           problem_set(p, STATUS_BAD_REQUEST, "model",
                       "is required, as the server has %zu models; /v1/models lists them", count);
}

/* An update removes the files of the version that the server started with. */
static catalog_model present_version(const hub_model *served) {
    catalog_model model = {.is_served = true};
    model.owns_source = *served->stored_name && access(served->files->path, F_OK) != 0 &&
                        hub_find(served->stored_name, &model.source, &(lathe_error){0}) == LATHE_OK;
    if (!model.owns_source) model.source = *served;
    memcpy(model.source.name, served->name, HUB_NAME_SIZE);
    return model;
}

static bool find_model(const server_options *options, const char *name, catalog_model *model,
                       problem *p) {
    *model = (catalog_model){0};
    char only[HUB_NAME_SIZE];
    if (!name || !*name) {
        if (!name_only_model(options, only, p)) return false;
        name = only;
    }
    const hub_model *served = find_served(options, name);
    if (served) {
        *model = present_version(served);
        return true;
    }
    lathe_error error;
    lathe_status status = hub_find(name, &model->source, &error);
    model->owns_source = status == LATHE_OK;
    if (status == LATHE_OK) return true;
    if (status != LATHE_ERROR_ARGUMENT && status != LATHE_ERROR_NOT_FOUND)
        return problem_from_error(p, "model", &error);
    if (!p->status) p->code = "model_not_found";
    return problem_set(p, STATUS_NOT_FOUND, "model",
                       "\"%.200s\" not found; pull it first, or name one that /v1/models lists",
                       name);
}

bool catalog_find(const server_options *options, const char *name, catalog_model *model,
                  problem *p) {
    if (!find_model(options, name, model, p)) return false;
    const char *path = model->source.files->path, *last_slash = strrchr(path, '/');
    snprintf(p->model_folder, sizeof p->model_folder, "%.*s",
             last_slash ? (int)(last_slash - path) + 1 : 0, path);
    return true;
}

void catalog_model_free(catalog_model *model) {
    if (model->owns_source) hub_model_free(&model->source);
    *model = (catalog_model){0};
}

/* A file has no manifest, so a digest of its name and age stands in: clients use it as a key. */
static hub_entry entry_of_served(const hub_model *served) {
    hub_entry entry = {0};
    memcpy(entry.name, served->name, HUB_NAME_SIZE);
    struct stat file;
    if (!stat(served->files->path, &file)) {
        entry.modified = file.st_mtime;
        entry.bytes = S_ISREG(file.st_mode) ? (uint64_t)file.st_size : 0;
    }
    char identity[HUB_NAME_SIZE + 32];
    int length =
        snprintf(identity, sizeof identity, "%s %lld", entry.name, (long long)entry.modified);
    digest_sha256(identity, (size_t)length, entry.digest);
    return entry;
}

bool catalog_list(const server_options *options, hub_entry **entries, size_t *count, problem *p) {
    hub_entry *stored;
    size_t stored_count;
    lathe_error error;
    if (hub_list(&stored, &stored_count, &error) != LATHE_OK) {
        problem_from_error(p, NULL, &error);
        return false;
    }
    hub_entry *all = calloc(options->served_count + stored_count + 1, sizeof *all);
    if (!all) {
        free(stored);
        problem_out_of_memory(p);
        return false;
    }
    *count = options->served_count;
    for (size_t i = 0; i < options->served_count; i++)
        all[i] = entry_of_served(&options->served[i]);
    for (size_t i = 0; i < stored_count; i++) {
        const hub_model *served = find_served(options, stored[i].name);
        if (!served)
            all[(*count)++] = stored[i];
        else if (!strcmp(served->name, stored[i].name)) /* or else an alias hides it */
            all[served - options->served] = stored[i];
    }
    free(stored);
    *entries = all;
    return true;
}

hub_entry catalog_entry(const server_options *options, const char *name) {
    hub_entry found = {0}, *entries;
    snprintf(found.name, sizeof found.name, "%s", name);
    size_t count;
    if (!catalog_list(options, &entries, &count, &(problem){0})) return found;
    for (size_t i = 0; i < count; i++)
        if (!strcmp(entries[i].name, name)) found = entries[i];
    free(entries);
    return found;
}
