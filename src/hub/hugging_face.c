/* The Hugging Face hub's API, and its client's settings. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"
#include "hub/hugging_face_cache.h"
#include "hub/hugging_face_files.h"
#include "hub/source.h"

enum { PAGE_LIMIT = 1000 };

/* HF_TOKEN, or the one that `hf auth login` saved. */
static void find_token(buffer *token) {
    const char *text = disk_variable("HF_TOKEN");
    disk_path home = hugging_face_home(), path = disk_setting("HF_TOKEN_PATH", home.text, "token");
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

/* From the hub, or from the cached `snapshot` if there is one. */
static lathe_status read_index(pull_job *job, const char *snapshot, json_object **index,
                               lathe_error *error) {
    buffer text = {0};
    if (!snapshot) {
        buffer_printf(&text, "%s" HUGGING_FACE_INDEX, job->files_url.data);
        return get_json(job, &text, index, &(http_reply){0}, error);
    }
    disk_path path = disk_format("%s/" HUGGING_FACE_INDEX, snapshot);
    lathe_status status = disk_read(path.text, &text, error);
    if (status == LATHE_OK) status = json_parse_text(text.data, text.length, index, error);
    buffer_free(&text);
    return status;
}

static lathe_status choose_files(pull_job *job, const json_object *tree, const char *snapshot,
                                 lathe_error *error) {
    bool whole = hugging_face_entry(tree, "model.safetensors");
    bool sharded = !whole && hugging_face_entry(tree, HUGGING_FACE_INDEX);
    if (!name_has_default_tag(&job->model.name) || !(whole || sharded))
        return hugging_face_choose_gguf(tree, &job->model, error);
    json_object *index = NULL;
    if (sharded) TRY(read_index(job, snapshot, &index, error));
    lathe_status status = hugging_face_choose_folder(tree, index, &job->model, error);
    json_object_put(index);
    return status;
}

static bool is_offline(void) {
    const char *value = disk_variable("HF_HUB_OFFLINE");
    return value && (!strcmp(value, "1") || !strcasecmp(value, "true") ||
                     !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static lathe_status describe_from_hub(pull_job *job, json_object *tree, lathe_error *error) {
    const char *endpoint = disk_variable("HF_ENDPOINT");
    http_set_base(&job->http, endpoint ? endpoint : "https://huggingface.co");
    find_token(&job->http.token);
    if (job->http.base.failed || job->http.token.failed) return FAIL_MEMORY(error);

    char commit[HUB_DIGEST_SIZE];
    TRY(find_commit(job, commit, error));
    buffer_printf(&job->files_url, "%s/%s/%s/resolve/%s/", job->http.base.data,
                  job->model.name.owner, job->model.name.model, commit);
    if (job->files_url.failed) return FAIL_MEMORY(error);
    TRY(list_files(job, commit, tree, error));
    return choose_files(job, tree, NULL, error);
}

static lathe_status describe_from_cache(pull_job *job, json_object *tree, lathe_error *error) {
    disk_path snapshot;
    lathe_status status = hugging_face_list_cached(&job->model.name, &snapshot, tree, error);
    if (status == LATHE_OK) status = choose_files(job, tree, snapshot.text, error);
    if (status != LATHE_OK)
        error_prefix(error,
                     "unset HF_HUB_OFFLINE to download, as the Hugging Face cache falls short");
    return status;
}

static lathe_status describe(pull_job *job, lathe_error *error) {
    json_object *tree = json_object_new_array();
    if (!tree) return FAIL_MEMORY(error);
    lathe_status status =
        is_offline() ? describe_from_cache(job, tree, error) : describe_from_hub(job, tree, error);
    json_object_put(tree);
    return status;
}

const hub_source hugging_face_source = {NAME_HUGGING_FACE, describe, hugging_face_cached_copy,
                                        explain};
