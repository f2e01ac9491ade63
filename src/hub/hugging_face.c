/* The Hugging Face hub's API, and its client's settings and cache. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"
#include "hub/hugging_face_files.h"
#include "hub/source.h"

enum { PAGE_LIMIT = 1000 };

static disk_path client_home(void) {
    disk_path caches = disk_setting("XDG_CACHE_HOME", disk_variable("HOME"), ".cache");
    return disk_setting("HF_HOME", caches.text, "huggingface");
}

static disk_path cached_copy(const manifest *model, const manifest_file *file) {
    disk_path home = client_home(), cache = disk_setting("HF_HUB_CACHE", home.text, "hub");
    return disk_format("%s/models--%s--%s/blobs/%s", cache.text, model->name.owner,
                       model->name.model, file->digest);
}

/* HF_TOKEN, or the one that `hf auth login` saved. */
static void find_token(buffer *token) {
    const char *text = disk_variable("HF_TOKEN");
    disk_path home = client_home(), path = disk_setting("HF_TOKEN_PATH", home.text, "token");
    buffer saved = {0};
    if (!text && disk_read(path.text, &saved, NULL) == LATHE_OK) text = saved.data;
    if (text) {
        text += strspn(text, " \t\r\n\xef\xbb\xbf");
        buffer_append(token, text, strcspn(text, " \t\r\n"));
    }
    buffer_free(&saved);
}

static lathe_status refuse_gated(const pull_job *job, lathe_error *error) {
    const model_name *name = &job->model.name;
    return FAIL(error, LATHE_ERROR_IO, "%s/%s is gated: ask for access at %s/%s/%s, %s",
                name->owner, name->model, job->http.base.data, name->owner, name->model,
                job->http.token.length ? "with the account that HF_TOKEN belongs to"
                                       : "then set HF_TOKEN");
}

static lathe_status explain(const pull_job *job, lathe_status status, const http_reply *reply,
                            lathe_error *error) {
    const model_name *name = &job->model.name;
    if (strcmp(reply->error_code, "GatedRepo") == 0) return refuse_gated(job, error);
    if (reply->code == 401 && job->http.token.length && !*reply->error_code)
        return FAIL(error, LATHE_ERROR_IO,
                    "Hugging Face did not accept your token for %s/%s; set HF_TOKEN to a valid one",
                    name->owner, name->model);
    /* A stranger is not told whether a repository is missing or private. */
    if (job->files_url.data || (reply->code != 401 && reply->code != 403 && reply->code != 404))
        return status;
    return FAIL(
        error, LATHE_ERROR_NOT_FOUND,
        "Hugging Face has no model %s/%s that you may read; check the spelling, set HF_TOKEN "
        "if it is private, or put " NAME_OLLAMA "/ first if it is Ollama's",
        name->owner, name->model);
}

/* Frees `url`. */
static lathe_status get_json(pull_job *job, buffer *url, json_object **body, http_reply *reply,
                             lathe_error *error) {
    *body = NULL;
    *reply = (http_reply){0};
    lathe_status status =
        url->failed ? FAIL_MEMORY(error) : http_get_json(&job->http, url->data, body, reply, error);
    buffer_free(url);
    return status == LATHE_OK ? status : explain(job, status, reply, error);
}

/* Every later request names this commit, so that the files belong together. */
static lathe_status find_commit(pull_job *job, char commit[HUB_DIGEST_SIZE], lathe_error *error) {
    model_name *name = &job->model.name, spelled;
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/%s/revision/main", job->http.base.data, name->owner,
                  name->model);
    json_object *repository;
    http_reply reply;
    TRY(get_json(job, &url, &repository, &reply, error));
    snprintf(commit, HUB_DIGEST_SIZE, "%s", json_get_string(repository, "sha", ""));
    /* The hub's own capitals name the folder in its client's cache. */
    if (name_parse(json_get_string(repository, "id", ""), &spelled, NULL) == LATHE_OK) {
        memcpy(spelled.tag, name->tag, sizeof spelled.tag);
        if (name_equal(&spelled, name)) *name = spelled;
    }
    json_object_put(repository);
    if (digest_is_valid(commit, DIGEST_GIT_DIGITS)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT, "refused the malformed commit \"%s\" of %s/%s", commit,
                name->owner, name->model);
}

static lathe_status add_page(const pull_job *job, const json_object *page, json_object *tree,
                             lathe_error *error) {
    for (size_t i = 0; i < json_length(page); i++) {
        json_object *entry = json_object_array_get_idx(page, i);
        if (strcmp(json_get_string(entry, "type", ""), "file") != 0) continue;
        /* A gated repository lists its files to anyone, but with the digests starred out. */
        if (*json_get_string(json_get_object(entry, "lfs"), "oid", "") == '*')
            return refuse_gated(job, error);
        if (json_object_array_add(tree, entry) != 0) return FAIL_MEMORY(error);
        json_object_get(entry);
    }
    return LATHE_OK;
}

static lathe_status list_files(pull_job *job, const char *commit, json_object *tree,
                               lathe_error *error) {
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/%s/tree/%s?recursive=true", job->http.base.data,
                  job->model.name.owner, job->model.name.model, commit);
    for (int pages = 1;; pages++) {
        json_object *page;
        http_reply reply;
        TRY(get_json(job, &url, &page, &reply, error));
        lathe_status status = add_page(job, page, tree, error);
        json_object_put(page);
        if (status != LATHE_OK || !*reply.next_page) return status;
        if (pages == PAGE_LIMIT)
            return FAIL(error, LATHE_ERROR_FORMAT, "the list of files has over %d pages", pages);
        /* A mirror may pass on the address of the hub behind it, which the user chose to avoid. */
        const char *path = strstr(reply.next_page, "/api/models/");
        if (!path) return FAIL(error, LATHE_ERROR_FORMAT, "refused the page %s", reply.next_page);
        buffer_printf(&url, "%s%s", job->http.base.data, path);
    }
}

static lathe_status choose_files(pull_job *job, const json_object *tree, lathe_error *error) {
    bool whole = hugging_face_entry(tree, "model.safetensors");
    bool sharded = !whole && hugging_face_entry(tree, HUGGING_FACE_INDEX);
    if (!name_has_default_tag(&job->model.name) || !(whole || sharded))
        return hugging_face_choose_gguf(tree, &job->model, error);
    if (whole) return hugging_face_choose_folder(tree, NULL, &job->model, error);

    buffer url = {0};
    buffer_printf(&url, "%s" HUGGING_FACE_INDEX, job->files_url.data);
    json_object *index;
    http_reply reply;
    TRY(get_json(job, &url, &index, &reply, error));
    lathe_status status = hugging_face_choose_folder(tree, index, &job->model, error);
    json_object_put(index);
    return status;
}

static bool is_offline(void) {
    const char *value = disk_variable("HF_HUB_OFFLINE");
    return value && (!strcmp(value, "1") || !strcasecmp(value, "true") ||
                     !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static lathe_status describe(pull_job *job, lathe_error *error) {
    if (is_offline())
        return FAIL(error, LATHE_ERROR_IO, "HF_HUB_OFFLINE is set; unset it to download models");
    const char *endpoint = disk_variable("HF_ENDPOINT");
    http_set_base(&job->http, endpoint ? endpoint : "https://huggingface.co");
    find_token(&job->http.token);
    if (job->http.base.failed || job->http.token.failed) return FAIL_MEMORY(error);

    char commit[HUB_DIGEST_SIZE];
    TRY(find_commit(job, commit, error));
    buffer_printf(&job->files_url, "%s/%s/%s/resolve/%s/", job->http.base.data,
                  job->model.name.owner, job->model.name.model, commit);
    json_object *tree = json_object_new_array();
    lathe_status status =
        tree && !job->files_url.failed ? list_files(job, commit, tree, error) : FAIL_MEMORY(error);
    if (status == LATHE_OK) status = choose_files(job, tree, error);
    json_object_put(tree);
    return status;
}

const hub_source hugging_face_source = {NAME_HUGGING_FACE, describe, cached_copy, explain};
