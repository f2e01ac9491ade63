/* The Hugging Face hub's API, and its client's settings. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "hub/digest.h"
#include "hub/sources/hugging_face_cache.h"
#include "hub/sources/hugging_face_files.h"
#include "hub/sources/source.h"
#include "hub/store.h"

enum { PAGE_LIMIT = 1000, LONGEST_TIMEOUT = 24 * 60 * 60 };

static bool is_switched_on(const char *variable) {
    const char *value = disk_variable(variable);
    return value && (!strcmp(value, "1") || !strcasecmp(value, "true") ||
                     !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static const char *offline_variable(void) {
    return disk_variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
}

/* 0 if it is not set. */
static long timeout_in(const char *variable) {
    const char *value = disk_variable(variable);
    return value ? min64(max64(strtol(value, NULL, 10), 0), LONGEST_TIMEOUT) : 0;
}

/* HF_TOKEN, or the one that `hf auth login` saved. */
static void find_token(buffer *token) {
    if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return;
    const char *text = disk_variable("HF_TOKEN");
    if (!text) text = disk_variable("HUGGING_FACE_HUB_TOKEN");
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
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND, "%s/%s has no branch, tag or commit %s",
                    name->owner, name->model, name_revision(name));
    if (reply->code == 401 && job->http.token_was_refused)
        return FAIL(error, LATHE_ERROR_IO,
                    "Hugging Face did not accept your token for %s/%s; check the name, and set "
                    "HF_TOKEN to a valid one or run `hf auth login`",
                    name->owner, name->model);
    if (strcmp(reply->error_code, "GatedRepo") == 0) return refuse_gated(job, error);
    /* A stranger is not told whether a repository is missing or private. */
    if (job->files_url.data || (reply->code != 401 && reply->code != 403 && reply->code != 404))
        return status;
    return FAIL(
        error, LATHE_ERROR_NOT_FOUND,
        "Hugging Face has no model %s/%s%s%s that you may read; check the spelling, set HF_TOKEN "
        "if it is private, or put " NAME_OLLAMA "/ first if it is Ollama's",
        name->owner, name->model, *name->revision ? "@" : "", name->revision);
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
static lathe_status find_commit(pull_job *job, char commit[HUB_DIGEST_SIZE], http_reply *reply,
                                lathe_error *error) {
    model_name *name = &job->model.name, spelled;
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/%s/revision/", job->http.base.data, name->owner,
                  name->model);
    for (const char *at = name_revision(name); *at; at++)
        buffer_printf(&url, *at == '/' ? "%%%02X" : "%c", *at);
    json_object *repository;
    TRY(get_json(job, &url, &repository, reply, error));
    snprintf(commit, HUB_DIGEST_SIZE, "%s", json_get_string(repository, "sha", ""));
    /* The hub's own capitals name the folder in its client's cache. */
    if (name_parse(json_get_string(repository, "id", ""), &spelled, NULL) == LATHE_OK) {
        memcpy(spelled.tag, name->tag, sizeof spelled.tag);
        memcpy(spelled.revision, name->revision, sizeof spelled.revision);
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

static lathe_status describe_from_cache(pull_job *job, lathe_error *error) {
    TRY(hugging_face_list_cached(&job->model.name, &job->snapshot, job->tree, error));
    TRY(choose_files(job, job->tree, job->snapshot.text, error));
    return hugging_face_fill_digests(&job->model, job->snapshot.text, error);
}

/* The store comes first, as the cache may hold an older version. A failure leaves no trace. */
static bool find_local_version(pull_job *job) {
    model_name name = job->model.name, meanings[NAME_MEANINGS];
    for (int i = 0, count = name_meanings(&name, meanings); i < count && !job->keeps_stored; i++) {
        stored_model found;
        job->keeps_stored = store_find(&meanings[i], &found, NULL) == LATHE_OK;
        manifest_free(&found.contents);
    }
    if (job->keeps_stored || describe_from_cache(job, NULL) == LATHE_OK) return true;
    manifest_free(&job->model);
    job->model.name = name;
    json_object_array_del_idx(job->tree, 0, json_length(job->tree));
    return false;
}

static lathe_status set_up_client(http_client *http, lathe_error *error) {
    const char *endpoint = disk_variable("HF_ENDPOINT");
    http_set_base(http, endpoint ? endpoint : "https://huggingface.co");
    find_token(&http->token);
    http->text_timeout = timeout_in("HF_HUB_ETAG_TIMEOUT");
    http->file_timeout = timeout_in("HF_HUB_DOWNLOAD_TIMEOUT");
    return http->base.failed || http->token.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status describe_from_hub(pull_job *job, lathe_error *error) {
    TRY(set_up_client(&job->http, error));
    /* Someone who has the model does not sit through every retry. */
    int retries = job->http.retries;
    job->http.retries = retries > 0;
    char commit[HUB_DIGEST_SIZE];
    http_reply reply;
    lathe_status status = find_commit(job, commit, &reply, error);
    job->http.retries = retries;
    if (status == LATHE_ERROR_IO && reply.worth_retrying) {
        if (find_local_version(job))
            return http_warn(&job->http, error,
                             "%s is not available, so the version in %s is used, which may be old",
                             job->http.base.data,
                             job->keeps_stored ? "the store" : "the Hugging Face cache");
        TRY(http_back_off(&job->http, status, &reply, 2, error));
        status = find_commit(job, commit, &reply, error);
    }
    TRY(status);
    job->snapshot = hugging_face_snapshot(&job->model.name, commit);
    buffer_printf(&job->files_url, "%s/%s/%s/resolve/%s/", job->http.base.data,
                  job->model.name.owner, job->model.name.model, commit);
    if (job->files_url.failed) return FAIL_MEMORY(error);
    TRY(list_files(job, commit, job->tree, error));
    return choose_files(job, job->tree, NULL, error);
}

static lathe_status describe(pull_job *job, lathe_error *error) {
    job->tree = json_object_new_array();
    if (!job->tree) return FAIL_MEMORY(error);
    if (!is_switched_on(offline_variable())) return describe_from_hub(job, error);
    lathe_status status = describe_from_cache(job, error);
    if (status != LATHE_OK)
        error_prefix(error, "unset %s to download, as the Hugging Face cache falls short",
                     offline_variable());
    return status;
}

static lathe_status list_others(const pull_job *job, buffer *manifests, lathe_error *error) {
    return hugging_face_list_others(job->tree, &job->model, manifests, error);
}

const hub_source hugging_face_source = {NAME_HUGGING_FACE, describe, hugging_face_cached_copy,
                                        explain, list_others};
