/* Ollama's registry: /v2/OWNER/NAME/manifests/TAG, and /v2/OWNER/NAME/blobs/sha256:DIGEST. */
#include <string.h>

#include "base/error.h"
#include "hub/sources/ollama.h"
#include "hub/sources/source.h"

static disk_path cached_copy(const manifest *model, const manifest_file *file) {
    (void)model;
    return ollama_store_blob(file);
}

static lathe_status explain(const pull_job *job, lathe_status status, const http_reply *reply,
                            lathe_error *error) {
    char name[HUB_NAME_SIZE];
    name_spell(&job->model.name, name);
    if (reply->code == 404 && !job->files_url.data)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "Ollama's registry has no model %s; check the spelling and the tag, or write "
                    "owner/name for a model on Hugging Face",
                    name);
    if (reply->code == 401 || reply->code == 412)
        return FAIL(error, LATHE_ERROR_IO,
                    "the registry gives %s only to Ollama (HTTP status %ld); `ollama pull` it, and "
                    "lathe will run it in place",
                    name, reply->code);
    return status;
}

static lathe_status read_blob(void *context, const char *digest, buffer *contents,
                              lathe_error *error) {
    pull_job *job = context;
    buffer url = {0};
    buffer_printf(&url, "%ssha256:%s", job->files_url.data, digest);
    http_reply reply;
    lathe_status status = url.failed ? FAIL_MEMORY(error)
                                     : http_get_text(&job->http, url.data, contents, &reply, error);
    buffer_free(&url);
    return status;
}

static lathe_status get_manifest(pull_job *job, json_object **root, lathe_error *error) {
    const model_name *name = &job->model.name;
    buffer url = {0};
    buffer_printf(&url, "%s/v2/%s/%s/manifests/%s", job->http.base.data, name->owner, name->model,
                  name->tag);
    if (url.failed) return FAIL_MEMORY(error);
    http_reply reply = {0};
    job->http.accept = "application/vnd.ollama.manifest.list.v2+json, "
                       "application/vnd.docker.distribution.manifest.v2+json";
    lathe_status status = http_get_json(&job->http, url.data, root, &reply, error);
    job->http.accept = NULL;
    buffer_free(&url);
    return status == LATHE_OK ? status : explain(job, status, &reply, error);
}

static lathe_status describe(pull_job *job, lathe_error *error) {
    const char *address = disk_variable("LATHE_OLLAMA_REGISTRY");
    if (address && strcmp(address, "off") == 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "%s would come from Ollama's registry, but LATHE_OLLAMA_REGISTRY is off",
                    job->model.name.model);
    http_set_base(&job->http, address ? address : "https://registry.ollama.ai");
    if (job->http.base.failed) return FAIL_MEMORY(error);

    json_object *root;
    TRY(get_manifest(job, &root, error));
    buffer_printf(&job->files_url, "%s/v2/%s/%s/blobs/", job->http.base.data, job->model.name.owner,
                  job->model.name.model);
    lathe_status status =
        job->files_url.failed
            ? FAIL_MEMORY(error)
            : ollama_read_manifest(root, (ollama_blobs){read_blob, job}, &job->model, error);
    json_object_put(root);
    return status;
}

const hub_source ollama_source = {NAME_OLLAMA, describe, cached_copy, explain, NULL};
