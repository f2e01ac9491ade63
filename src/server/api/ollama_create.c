/* Ollama's API: the routes that make models. A client gives names and digests, never a path. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json_edit.h"
#include "hub/create.h"
#include "server/api/dialects.h"
#include "server/api/ollama_models.h"
#include "server/json_writer.h"
#include "server/models/catalog.h"
#include "server/request_limits.h"

/* ---- Blobs ---- */

/* NULL, with the problem set, if the path ends in no digest. */
static const char *digest_in(const char *path, problem *p) {
    const char *digits = blob_digits(path + strlen("/api/blobs/"));
    if (!digits)
        problem_set(p, STATUS_BAD_REQUEST, "digest", "must be sha256: and 64 hexadecimal digits");
    return digits;
}

static bool check_room(const blob_writer *writer, uint64_t bytes, problem *p) {
    return (double)bytes <= blob_writer_room(writer) ||
           problem_set(p, STATUS_TOO_LARGE, "body",
                       "would fill the server's disk; free some space there, or set LATHE_HOME to "
                       "a folder on a larger disk");
}

static void write_upload(void *writer, const char *bytes, size_t length, problem *p) {
    lathe_error error;
    if (check_room(writer, length, p) && blob_writer_add(writer, bytes, length, &error) != LATHE_OK)
        problem_from_error(p, NULL, &error);
}

static void free_upload(void *writer) { blob_writer_free(writer); }

bool ollama_blob_receive(const char *path, uint64_t bytes, http_upload *upload, problem *p) {
    if (!digest_in(path, p)) return false;
    blob_writer *writer;
    lathe_error error;
    if (blob_writer_open(&writer, &error) != LATHE_OK) return problem_from_error(p, NULL, &error);
    *upload = (http_upload){write_upload, free_upload, .context = writer};
    return check_room(writer, bytes, p);
}

void ollama_blob_keep(exchange *x) {
    const char *digest = digest_in(x->path, &x->problem);
    lathe_error error;
    if (!digest || !http_upload_finish(&x->upload, &x->problem)) return;
    if (blob_writer_keep(x->upload.context, digest, &error) == LATHE_OK)
        x->success = STATUS_CREATED;
    else
        problem_from_error(&x->problem, "body", &error);
}

void ollama_blob_exists(exchange *x) {
    const char *digest = digest_in(x->path, &x->problem);
    if (digest && !*blob_find(digest).text)
        problem_set(&x->problem, STATUS_NOT_FOUND, NULL, "there is no blob sha256:%s", digest);
}

/* ---- Models ---- */

typedef struct create_report {
    exchange *x;
    bool stream;
} create_report;

static bool report_progress(void *context, const hub_progress *progress) {
    const create_report *report = context;
    exchange *x = report->x;
    bool is_warning = progress->stage == HUB_STAGE_WARNING;
    if (!report->stream || (!is_warning && seconds_now() - x->flushed < LIMIT_QUIET_SECONDS))
        return exchange_is_wanted(x);
    disk_path status = is_warning ? disk_format("warning: %s", progress->warning)
                                  : disk_format("%s: %.0f%%", progress->file,
                                                100.0 * (double)progress->completed /
                                                    (double)max64((int64_t)progress->total, 1));
    json_write(&x->out, "{'status':%s}\n", status.text);
    return exchange_flush(x);
}

static bool check_not_served(exchange *x, const char *field, const char *name) {
    catalog_model model;
    catalog_find(x->service->options, name, &model, &(problem){0});
    bool is_served = model.is_served;
    catalog_model_free(&model);
    return !is_served ||
           field_fail(&x->body, field, "%s is on the server's command line, so it stays", name);
}

/* The only paths that are read are those of the server's own command line. */
static bool create(exchange *x, const char *name, const char *from, json_object *recipe,
                   bool stream) {
    hub_listener listener = {report_progress, &(create_report){x, stream}};
    catalog_model base = {0};
    if (*from && !catalog_find(x->service->options, from, &base, &x->problem)) return false;
    lathe_error error;
    lathe_status status = *from ? hub_start_from(&base.source, recipe, listener, &error) : LATHE_OK;
    if (status == LATHE_OK) status = hub_create(name, recipe, listener, &error);
    catalog_model_free(&base);
    return status == LATHE_OK || problem_from_error(&x->problem, NULL, &error);
}

static bool is_missing(const exchange *x, const char *name) {
    catalog_model model;
    problem p = {0};
    catalog_find(x->service->options, name, &model, &p);
    catalog_model_free(&model);
    return p.status == STATUS_NOT_FOUND;
}

static void read_recipe(fields *body) {
    static const char *const MEMBERS[] = {"files",      "adapters", "draft_files", "template",
                                          "system",     "renderer", "parser",      "license",
                                          "parameters", "messages", "quantize",    "requires"};
    for (size_t i = 0; i < COUNT_OF(MEMBERS); i++) field_any(body, MEMBERS[i]);
    field_refuse(body, "remote_host", "cloud models");
    field_refuse(body, "draft_quantize", "quantising a draft");
    field_refuse(body, "path", "a Modelfile on the server's disk");
    field_refuse(body, "modelfile", "a Modelfile's text, which Ollama dropped too");
    json_object *type = field_any(body, "quantization"); /* its older name */
    if (type && !json_get(body->object, "quantize") &&
        json_edit_set(body->object, "quantize", json_object_get(type), NULL) != LATHE_OK)
        problem_out_of_memory(body->problem);
}

void ollama_create(exchange *x) {
    const char *name = ollama_require_name(&x->body);
    /* A copy, as the recipe's own is replaced. */
    disk_path from = disk_format("%s", field_string(&x->body, "from", ""));
    bool stream = field_bool(&x->body, "stream", true);
    read_recipe(&x->body);
    if (x->problem.status || !check_not_served(x, "model", name)) return;
    fields_list_unread(&x->body);
    buffer warnings = {0};
    if (*from.text && is_missing(x, from.text)) {
        if (hub_looks_like_path(from.text))
            field_fail(&x->body, "from", "must name a model; send a file through /api/blobs");
        else
            ollama_pull_model(x, from.text, stream, &warnings);
    }
    if (!x->problem.status && create(x, name, from.text, x->body.object, stream))
        ollama_write_success(x, &warnings);
    buffer_free(&warnings);
}

void ollama_copy(exchange *x) {
    const char *source = field_required_string(&x->body, "source");
    const char *destination = field_required_string(&x->body, "destination");
    if (!*source || !*destination)
        field_fail(&x->body, *source ? "destination" : "source", "is required");
    if (x->problem.status || !check_not_served(x, "destination", destination)) return;
    fields_list_unread(&x->body);
    json_object *recipe = json_object_new_object();
    if (!recipe)
        problem_out_of_memory(&x->problem);
    else if (create(x, destination, source, recipe, false))
        json_write(&x->out, "{}");
    json_object_put(recipe);
}
