/* Ollama's API: the routes that list, describe, fetch and remove models. */
#include "server/api/ollama_models.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "hub/modelfile.h"
#include "server/api/dialects.h"
#include "server/json_writer.h"
#include "server/models/model_pool.h"

/* Clients compare this with the release of Ollama that brought each feature. This one has the
 * Responses API, which Codex asks for, and Anthropic's. */
static const char API_VERSION[] = "0.14.0";
static const double FOR_EVER_SECONDS = 100 * 365.25 * 86400;
static const double PROGRESS_INTERVAL_SECONDS = 0.1;

void ollama_version(exchange *x) {
    json_write(&x->out, "{'version':%s,'lathe_version':%s}", API_VERSION, lathe_version());
}

/* Older clients say "name". */
static const char *read_name(fields *body) {
    const char *name = field_string(body, "model", "");
    return *name ? name : field_string(body, "name", "");
}

/* ---- Listing ---- */

/* `report` is NULL for a model that lathe cannot read. It is still listed, so it can be removed. */
static void write_details(buffer *out, const json_object *report) {
    double parameters = json_get_number(report, "parameters", 0);
    char size[32];
    if (parameters >= 1e9)
        snprintf(size, sizeof size, "%.1fB", parameters / 1e9);
    else
        snprintf(size, sizeof size, "%.2fM", parameters / 1e6);
    const char *family = json_get_string(report, "family", "");
    json_write(out,
               "'details':{'parent_model':'','format':%s,'family':%s,'families':[%s],"
               "'parameter_size':%s,'quantization_level':%s}",
               json_get_string(report, "format", ""), family, family, report ? size : "",
               json_get_string(report, "quantization", ""));
}

/* Leaves the object open. */
static void start_listed(exchange *x, const hub_entry *entry) {
    catalog_model model;
    json_object *report = NULL;
    if (catalog_find(x->service->options, entry->name, &model, &(problem){0}))
        report = hub_inspect(model.source.files, NULL);
    catalog_model_free(&model);
    long long bytes = (long long)entry->bytes;
    json_write_comma(&x->out);
    json_write(&x->out, "{'name':%s,'model':%s,'digest':%s,'size':%lld,", entry->name, entry->name,
               entry->digest, bytes ? bytes : json_get_integer(report, "weight_bytes", 0));
    write_details(&x->out, report);
    json_object_put(report);
}

void ollama_tags(exchange *x) {
    hub_entry *entries;
    size_t count;
    if (!catalog_list(x->service->options, &entries, &count, &x->problem)) return;
    json_write(&x->out, "{'models':[");
    for (size_t i = 0; i < count; i++) {
        start_listed(x, &entries[i]);
        json_write(&x->out, ",'modified_at':");
        json_write_time(&x->out, entries[i].modified);
        json_write(&x->out, "}");
    }
    json_write(&x->out, "]}");
    free(entries);
}

void ollama_ps(exchange *x) {
    model_status loaded[MODEL_POOL_LIMIT];
    size_t count = model_pool_list(x->service->pool, loaded);
    json_write(&x->out, "{'models':[");
    for (const model_status *model = loaded; model < loaded + count; model++) {
        hub_entry entry = catalog_entry(x->service->options, model->name);
        entry.bytes = model->bytes;
        start_listed(x, &entry);
        json_write(&x->out, ",'size_vram':%lld,'context_length':%d,'expires_at':",
                   model->on_gpu ? (long long)model->bytes : 0, model->context);
        json_write_time(&x->out, time(NULL) + (time_t)fmin(model->seconds_left, FOR_EVER_SECONDS));
        json_write(&x->out, "}");
    }
    json_write(&x->out, "]}");
}

/* ---- Describing ---- */

/* FROM gives the model's name, as a client is told no path. */
static void write_modelfile(buffer *out, const hub_model *model) {
    const lathe_model_files *files = model->files;
    buffer whole = {0}, parameters = {0};
    modelfile_write(&whole, model, model->name);
    modelfile_list_parameters(&parameters, files->parameters);
    json_write(out, ",'modelfile':%s,'parameters':%s", whole.data,
               parameters.length ? parameters.data : "");
    out->failed |= whole.failed || parameters.failed;
    buffer_free(&whole);
    buffer_free(&parameters);
    if (model->license) json_write(out, ",'license':%s", model->license);
    if (files->renderer) json_write(out, ",'renderer':%s", files->renderer);
    if (files->parser) json_write(out, ",'parser':%s", files->parser);
    if (!files->messages) return;
    json_write(out, ",'messages':");
    json_write_text(out, files->messages, strlen(files->messages));
}

/* The file's own metadata, and for any format the GGUF keys that clients size prompts by. So the
 * context is the one that is served. */
static void write_model_info(buffer *out, const json_object *report, int32_t context) {
    static const char *const KEYS[][2] = {{"embedding_length", "width"}, {"block_count", "layers"}};
    json_object *metadata = json_get_object(report, "metadata");
    const char *family = json_get_string(report, "family", "");
    char context_key[128];
    snprintf(context_key, sizeof context_key, "%s.context_length",
             json_get_string(metadata, "general.architecture", family));
    json_write(out, ",'model_info':{%s:%d,", context_key, context);
    if (json_get(metadata, "general.architecture")) {
        json_object_iter member;
        json_object_object_foreachC(metadata, member) {
            if (!strcmp(member.key, "general.parameter_count") || !strcmp(member.key, context_key))
                continue;
            json_write(out, "%s:", member.key);
            json_write_value(out, member.val);
            json_write(out, ",");
        }
    } else {
        json_write(out, "'general.architecture':%s,", family);
        for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
            char key[128];
            snprintf(key, sizeof key, "%s.%s", family, KEYS[i][0]);
            json_write(out, "%s:%lld,", key, (long long)json_get_integer(report, KEYS[i][1], 0));
        }
    }
    json_write(out, "'general.parameter_count':%lld}",
               (long long)json_get_integer(report, "parameters", 0));
}

/* As in Ollama, a file that names its pooling is an embedding model. */
static bool is_for_embeddings(const json_object *report) {
    const json_object *metadata = json_get_object(report, "metadata");
    char key[128];
    snprintf(key, sizeof key, "%s.pooling_type",
             json_get_string(metadata, "general.architecture", ""));
    return json_get_integer(metadata, key, 0) > 0;
}

static void write_abilities(buffer *out, const json_object *report,
                            const lathe_tokenizer *tokenizer) {
    const char *source = lathe_chat_template(tokenizer);
    lathe_token *tokens = NULL;
    size_t count;
    lathe_status inserting = lathe_infill_prompt(tokenizer, "", "", &tokens, &count, NULL);
    out->failed |= inserting == LATHE_ERROR_MEMORY;
    lathe_free(tokens);
    json_write(out, ",'template':%s,'capabilities':", source ? source : "");
    const char *purpose = json_get_string(report, "purpose", "completion");
    if (is_for_embeddings(report) || strcmp(purpose, "completion") != 0) {
        json_write(out, "[%s]", strcmp(purpose, "rerank") == 0 ? purpose : "embedding");
        return;
    }
    unsigned abilities = lathe_chat_abilities(tokenizer);
    json_write(out, "['completion'");
    if (abilities & LATHE_CHAT_CALLS) json_write(out, ",'tools'");
    if (inserting == LATHE_OK) json_write(out, ",'insert'");
    if (abilities & LATHE_CHAT_REASONS) json_write(out, ",'thinking'");
    json_write(out, "]");
}

/* --chat-template and --reply-format show only in a loaded model's tokenizer. A stored model is not
 * loaded for that, since some clients ask about every model in the list. */
static lathe_status describe_template(exchange *x, const catalog_model *model,
                                      const json_object *report, lathe_error *error) {
    const lathe_model_options *options = &x->service->options->model;
    if (model->is_served && (options->chat_template || options->reply_format)) {
        lathe_model *loaded;
        TRY(model_pool_acquire(x->service->pool, model, NULL, NULL, &loaded, error));
        write_abilities(&x->out, report, lathe_model_tokenizer(loaded));
        model_pool_release(x->service->pool, loaded, NAN);
        return LATHE_OK;
    }
    lathe_tokenizer *tokenizer;
    TRY(lathe_tokenizer_open_files(model->source.files, &tokenizer, error));
    write_abilities(&x->out, report, tokenizer);
    lathe_tokenizer_free(tokenizer);
    return LATHE_OK;
}

void ollama_show(exchange *x) {
    const char *name = read_name(&x->body);
    fields_list_unread(&x->body);
    catalog_model model;
    if (x->problem.status || !catalog_find(x->service->options, name, &model, &x->problem)) return;
    lathe_error error;
    json_object *report = hub_inspect(model.source.files, &error);
    if (report) {
        json_write(&x->out, "{'modified_at':");
        json_write_time(&x->out, catalog_entry(x->service->options, model.source.name).modified);
        json_write(&x->out, ",'system':%s,",
                   model.source.files->system ? model.source.files->system : "");
        write_details(&x->out, report);
        write_modelfile(&x->out, &model.source);
        write_model_info(&x->out, report, model_pool_context(x->service->pool, &model.source));
    }
    if (report && describe_template(x, &model, report, &error) == LATHE_OK)
        json_write(&x->out, "}");
    else
        problem_from_error(&x->problem, "model", &error);
    json_object_put(report);
    catalog_model_free(&model);
}

/* ---- Pulling and removing ---- */

typedef struct pull_report {
    exchange *x;
    bool stream;
    buffer *warnings;
    double last_sent;
} pull_report;

static bool report_progress(void *context, const hub_progress *progress) {
    pull_report *report = context;
    exchange *x = report->x;
    bool too_soon = seconds_now() - report->last_sent < PROGRESS_INTERVAL_SECONDS;
    bool is_news = progress->stage == HUB_STAGE_FILE_DONE || progress->stage == HUB_STAGE_WARNING;
    if (!report->stream && progress->stage == HUB_STAGE_WARNING) {
        service_log(x->service->options, true, "%s", progress->warning);
        if (report->warnings->length) json_write(report->warnings, ",");
        json_write(report->warnings, "%s", progress->warning);
    }
    if (!report->stream || (too_soon && !is_news)) return exchange_is_wanted(x);
    report->last_sent = seconds_now();
    if (progress->stage == HUB_STAGE_MANIFEST) {
        json_write(&x->out, "{'status':'pulling manifest'}\n");
    } else if (progress->stage == HUB_STAGE_WARNING) {
        char status[sizeof(lathe_error) + 16];
        snprintf(status, sizeof status, "warning: %s", progress->warning);
        json_write(&x->out, "{'status':%s}\n", status);
    } else {
        char status[32], digest[HUB_DIGEST_SIZE + 8];
        snprintf(status, sizeof status, "pulling %.12s", progress->digest);
        snprintf(digest, sizeof digest, "sha256:%s", progress->digest);
        json_write(&x->out, "{'status':%s,'digest':%s,'total':%lld,'completed':%lld}\n", status,
                   digest, (long long)progress->total, (long long)progress->completed);
    }
    return exchange_flush(x);
}

const char *ollama_require_name(fields *body) {
    const char *name = read_name(body);
    if (!*name) field_fail(body, "model", "is required");
    return name;
}

bool ollama_pull_model(exchange *x, const char *name, bool stream, buffer *warnings) {
    pull_report report = {.x = x, .stream = stream, .warnings = warnings};
    lathe_error error;
    return hub_pull(name, false, report_progress, &report, &error) == LATHE_OK ||
           problem_from_error(&x->problem, "model", &error);
}

void ollama_write_success(exchange *x, const buffer *warnings) {
    json_write(&x->out, "{'status':'success'");
    if (warnings->length && !warnings->failed)
        buffer_printf(&x->out, ",\"warnings\":[%s]", warnings->data);
    json_write(&x->out, "}\n");
}

void ollama_pull(exchange *x) {
    const char *name = ollama_require_name(&x->body);
    bool stream = field_bool(&x->body, "stream", true);
    if (x->problem.status) return;
    fields_list_unread(&x->body);
    buffer warnings = {0};
    if (ollama_pull_model(x, name, stream, &warnings)) ollama_write_success(x, &warnings);
    buffer_free(&warnings);
}

void ollama_delete(exchange *x) {
    const char *name = ollama_require_name(&x->body);
    if (x->problem.status) return;
    fields_list_unread(&x->body);
    /* A name that is not found may still be an unfinished download. */
    catalog_model model;
    bool found = catalog_find(x->service->options, name, &model, &(problem){0});
    lathe_error error;
    if (model.is_served)
        field_fail(&x->body, "model", "%s is on the server's command line, so it stays", name);
    else if (hub_remove(name, &error) != LATHE_OK)
        problem_from_error(&x->problem, "model", &error);
    else if (found)
        model_pool_unload(x->service->pool, &model.source);
    json_write(&x->out, "{}");
    catalog_model_free(&model);
}
