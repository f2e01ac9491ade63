#include "engine/model.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "base/thread.h"
#include "text/chat/written_tools.h"
#include "text/reply/rules.h"

enum { DEFAULT_MAX_WAITING = 1024 };

typedef struct tokenizer_task {
    lathe_model *model;
    lathe_status status;
    lathe_error error;
    double seconds;
} tokenizer_task;

static void *load_tokenizer(void *argument) {
    tokenizer_task *task = argument;
    const model_spec *spec = &task->model->spec;
    double start = seconds_now();
    task->status = tokenizer_load(spec->source, spec->options.chat_template,
                                  &task->model->tokenizer, &task->error);
    task->seconds = seconds_now() - start;
    return NULL;
}

/* Neither needs the other, and both take a while, so they load side by side. */
static lathe_status load_tokenizer_and_device(lathe_model *model, const backend *forced,
                                              lathe_error *error) {
    tokenizer_task task = {.model = model};
    pthread_t thread;
    int code = thread_start(&thread, load_tokenizer, &task);
    if (code != 0) return FAIL(error, LATHE_ERROR_IO, "cannot start a thread: %s", strerror(code));
    lathe_status status =
        device_open_shared(&model->device, &model->spec, forced, ACCOUNT_REAL, error);
    pthread_join(thread, NULL);
    if (status != LATHE_OK) return status;
    if (task.status != LATHE_OK) return FAIL(error, task.status, "%s", task.error.message);
    model_spec_log(&model->spec, false, "meanwhile loaded the tokenizer in %.2f s", task.seconds);
    return LATHE_OK;
}

/* In this order, a draft that does not fit the model is refused before the long part of the load,
 * and has its memory before the model's cache takes what is left. */
static lathe_status load_with_draft(lathe_model *model, const backend *forced, lathe_error *error) {
    const model_spec *spec = &model->spec;
    TRY(tokenizer_load(spec->source, spec->options.chat_template, &model->tokenizer, error));
    TRY(drafter_open(spec, model->tokenizer, forced, &model->drafter, error));
    return device_open_shared(&model->device, spec, forced, ACCOUNT_REAL, error);
}

static lathe_model_info describe(const model_traits *traits, const device *d) {
    return (lathe_model_info){.family = traits->family,
                              .device = d->info.device,
                              .vocabulary = traits->vocabulary,
                              .width = traits->output_width,
                              .context = d->context,
                              .threads = d->info.threads,
                              .block_tokens = KV_BLOCK_TOKENS,
                              .kv_tokens = d->info.blocks * KV_BLOCK_TOKENS,
                              .kv_bytes_per_token = d->info.block_bytes / KV_BLOCK_TOKENS,
                              .weight_bytes = d->info.weight_bytes,
                              .weight_bytes_per_step = d->info.weight_bytes_per_step};
}

static void log_context(const model_spec *spec, const lathe_model_info *info) {
    if (spec->traits.is_encoder) return; /* it has no cache */
    model_spec_log(spec, false,
                   "context of %d tokens; shared cache of %" PRId64 " tokens, up to %.0f MB",
                   info->context, info->kv_tokens,
                   (double)info->kv_tokens * (double)info->kv_bytes_per_token / 1e6);
    if (info->context > spec->traits.context)
        model_spec_log(spec, true,
                       "the model was made for %d tokens: expect poor answers past that",
                       spec->traits.context);
    if (info->context < spec->traits.context && spec->options.context == 0)
        model_spec_log(spec, spec->options.kv_tokens == 0,
                       "the context is %d tokens, not the model's %d, to fit the cache",
                       info->context, spec->traits.context);
}

static void log_checkpoints(const model_spec *spec, const device *d) {
    if (!spec->plan->window && !spec->plan->is_recurrent) return;
    const cache_sizes *cache = &d->limits.cache;
    double block_mb = (double)d->info.window_block_bytes / 1e6;
    double state_mb = (double)d->info.state_bytes / 1e6;
    double all = cache->counts[CACHE_WINDOW] * block_mb + cache->counts[CACHE_STATE] * state_mb;
    double kept = cache->kept_window_blocks * block_mb + cache->kept_states * state_mb;
    model_spec_log(spec, false,
                   "windows and states of up to %d sequences take up to %.0f MB, and their "
                   "checkpoints up to %.0f MB",
                   d->limits.max_sequences, all - kept, kept);
    double one = paged_cache_window_claim(cache->window, d->context) * block_mb + state_mb;
    if (kept < one && spec->options.checkpoint_bytes >= 0)
        model_spec_log(spec, true,
                       "a checkpoint takes %.1f MB, more than their budget: each turn of a "
                       "conversation may be read again from its start; raise --checkpoint-mb",
                       one);
}

static lathe_status start(lathe_model *model, lathe_error *error) {
    const model_spec *spec = &model->spec;
    device *d = &model->device;
    model->info = describe(&spec->traits, d);
    written_tools_note_format(model->tokenizer, spec->options.reply_format);
    TRY(reply_language_create(model->tokenizer, spec->traits.vocabulary, spec->options.reply_format,
                              &model->language, error));
    log_context(spec, &model->info);
    log_checkpoints(spec, d);
    if (plan_has_head(d->plan))
        model_spec_log(spec, false, "a draft head guesses wherever that pays");
    if (d->info.mapped_bytes)
        model_spec_log(
            spec, true,
            "%.0f MB of experts do not fit in memory, and are read from the file at each "
            "use: expect slower replies",
            (double)d->info.mapped_bytes / 1e6);
    TRY(disk_cache_bind(model->disk, spec, d, error));
    engine_options options = {.backend = d->backend,
                              .runner = d->runner,
                              .plan = d->plan,
                              .step_clock = spec->step_clock,
                              .model = {.tokenizer = model->tokenizer,
                                        .vocabulary = spec->traits.vocabulary,
                                        .width = spec->traits.output_width,
                                        .context = d->context,
                                        .traits = &spec->traits},
                              .limits = d->limits,
                              .uses_lookup = !spec->options.no_lookup,
                              .runs_ahead = d->info.runs_ahead,
                              .exact_tokens = d->info.exact_tokens,
                              .drafter = model->drafter,
                              .disk = model->disk,
                              .memory = {.account = d->cache_account,
                                         .backend = d->backend,
                                         .runner = d->runner,
                                         .block_bytes = (int64_t)d->info.growing_block_bytes,
                                         .step = d->info.cache_step},
                              .files = d->reads_files ? spec->source : NULL,
                              .max_waiting = spec->options.max_waiting,
                              .window_block_bytes = (int64_t)d->info.window_block_bytes,
                              .state_bytes = (int64_t)d->info.state_bytes};
    if (options.max_waiting == 0) options.max_waiting = DEFAULT_MAX_WAITING;
    return engine_start(&options, &model->engine, error);
}

lathe_status model_prepare(lathe_model *model, const backend *forced, lathe_error *error) {
    const char *format_name = model->spec.options.reply_format;
    /* A mistyped name is refused before the long part of the load. */
    if (format_name) TRY(reply_format_override(&(reply_format){0}, format_name, error));
    TRY(disk_cache_open(&model->spec, &model->disk, error));
    if (model->spec.options.draft)
        TRY(load_with_draft(model, forced, error));
    else
        TRY(load_tokenizer_and_device(model, forced, error));
    if (model->device.plan != model->spec.plan) model_spec_drop_head(&model->spec);
    return start(model, error);
}

/* An adapter is read before the cache takes what memory is left. It is bound to the places of a
 * plan's ops, so is read again if the device then does without the draft head. */
static lathe_status prepare_with_adapter(lathe_model *model, const char *path,
                                         const backend *forced, lathe_error *error) {
    const model_spec *spec = &model->spec;
    bool had_head = plan_has_head(spec->plan);
    TRY(loaded_adapter_read(path, spec, ACCOUNT_REAL, &model->adapter, error));
    TRY(model_prepare(model, forced, error));
    if (had_head && !plan_has_head(spec->plan)) {
        loaded_adapter_release(model->adapter);
        TRY(loaded_adapter_read(path, spec, ACCOUNT_REAL, &model->adapter, error));
    }
    return loaded_adapter_place(model->adapter, &model->device, error);
}

lathe_status model_load_on(const backend *forced, const lathe_model_files *files,
                           const lathe_model_options *options, lathe_model **model,
                           lathe_error *error) {
    if (!model) return FAIL(error, LATHE_ERROR_ARGUMENT, "model is NULL: pass its address");
    *model = NULL;
    lathe_model *loaded = calloc(1, sizeof *loaded);
    if (!loaded) return FAIL_MEMORY(error);
    lathe_status status = model_spec_open(&loaded->spec, files, options, error);
    const model_spec *spec = &loaded->spec;
    if (status == LATHE_OK) status = model_file_verify(spec->source, spec->options.threads, error);
    if (status == LATHE_OK) status = model_spec_add_head(&loaded->spec, error);
    if (status == LATHE_OK) {
        const char *path = model_file_parts(spec->source)->adapter;
        status = path ? prepare_with_adapter(loaded, path, forced, error)
                      : model_prepare(loaded, forced, error);
    }
    /* Which also explains any other failure. */
    if (spec->source && model_file_require_unchanged(spec->source, error) != LATHE_OK)
        status = LATHE_ERROR_IO;
    if (status == LATHE_OK)
        *model = loaded;
    else
        lathe_model_free(loaded);
    return status;
}

lathe_status lathe_model_load(const char *path, const lathe_model_options *options,
                              lathe_model **model, lathe_error *error) {
    return model_load_on(NULL, MODEL_FILES_AT(path), options, model, error);
}

lathe_status lathe_model_load_files(const lathe_model_files *files,
                                    const lathe_model_options *options, lathe_model **model,
                                    lathe_error *error) {
    return model_load_on(NULL, files, options, model, error);
}

lathe_status lathe_model_adapt(lathe_model *base, const char *path, lathe_model **model,
                               lathe_error *error) {
    if (model) *model = NULL;
    if (!base || !path || !model)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "base, adapter and model must not be NULL");
    if (base->base) base = base->base;
    lathe_model *adapted = malloc(sizeof *adapted);
    if (!adapted) return FAIL_MEMORY(error);
    *adapted = (lathe_model){.spec = base->spec,
                             .tokenizer = base->tokenizer,
                             .language = base->language,
                             .engine = base->engine,
                             .info = base->info,
                             .base = base};
    lathe_status status =
        loaded_adapter_read(path, &base->spec, ACCOUNT_REAL, &adapted->adapter, error);
    if (status == LATHE_OK) status = loaded_adapter_place(adapted->adapter, &base->device, error);
    if (status == LATHE_OK)
        *model = adapted;
    else
        lathe_model_free(adapted);
    return status;
}

static void free_shared_parts(lathe_model *model) {
    engine_free(model->engine);
    disk_cache_free(model->disk);
    drafter_free(model->drafter);
    device_close(&model->device);
    reply_language_free(model->language);
    lathe_tokenizer_free(model->tokenizer);
    model_spec_close(&model->spec);
}

void lathe_model_free(lathe_model *model) {
    if (!model) return;
    if (!model->base) free_shared_parts(model);
    loaded_adapter_release(model->adapter);
    free(model);
}

const lathe_tokenizer *lathe_model_tokenizer(const lathe_model *model) { return model->tokenizer; }

bool lathe_model_is_stale(const lathe_model *model) {
    if (model->base) model = model->base;
    return model->device.reads_files &&
           model_file_require_unchanged(model->spec.source, NULL) != LATHE_OK;
}

const lathe_model_info *lathe_model_describe(const lathe_model *model) { return &model->info; }

void lathe_model_activity(const lathe_model *model, lathe_activity *activity) {
    lathe_activity now = engine_load(model->engine);
    sized_struct_write(activity, activity->size, &now, sizeof now);
}
