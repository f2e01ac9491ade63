/* From the MODEL argument and the shared flags to a loaded model. */
#include "base/error.h"
#include "base/model_files.h"
#include "cli/cli.h"
#include "cli/progress.h"

static void log_warnings(void *context, bool is_warning, const char *line) {
    if (is_warning) cli_log(context, is_warning, line);
}

/* A flag is -1 if not given, where the library takes 0 for its default and -1 for none. */
static int32_t count_option(int64_t flag) { return flag < 0 ? 0 : flag == 0 ? -1 : (int32_t)flag; }

lathe_status cli_model_options(const cli_model_flags *flags, lathe_model_options *options,
                               buffer *chat_template, lathe_error *error) {
    if (flags->cache_dir_mb && !flags->cache_dir)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "--cache-dir-mb needs a --cache-dir");
    if (flags->chat_template_path)
        TRY(cli_read_text(flags->chat_template_path, chat_template, error));
    *options = (lathe_model_options){
        .size = sizeof *options,
        .device = flags->device,
        .kv_type = flags->kv_type,
        .chat_template = chat_template->data,
        .threads = (int32_t)flags->threads,
        .context = (int32_t)flags->context,
        .log = cli_log,
        .reply_format = flags->reply_format,
        .no_lookup = flags->no_lookup,
        .cache_dir = flags->cache_dir,
        .cache_dir_bytes = flags->cache_dir_mb * 1000000,
        .no_draft_head = flags->no_draft_head,
        .cpu_expert_layers = count_option(flags->cpu_experts),
        .cpu_layers = count_option(flags->cpu_layers),
    };
    int64_t gpu_mb = flags->gpu_memory_mb ? flags->gpu_memory_mb : flags->memory_mb;
    lathe_memory_limit((uint64_t)flags->memory_mb * 1000000, (uint64_t)gpu_mb * 1000000);
    if (flags->checkpoint_mb >= 0)
        options->checkpoint_bytes = flags->checkpoint_mb ? flags->checkpoint_mb * 1000000 : -1;
    return LATHE_OK;
}

lathe_status cli_find_model(const char *argument, bool pull, hub_model *model, lathe_error *error) {
    lathe_status status = hub_resolve(argument, model, error);
    if (status == LATHE_ERROR_NOT_FOUND && pull && !hub_looks_like_path(argument)) {
        status = progress_pull(argument, false, error);
        if (status == LATHE_OK)
            status = hub_find(argument, model, error);
        else if (status != LATHE_ERROR_UNSUPPORTED)
            error_prefix(error, "%s is no file or folder here, and pulling it failed", argument);
    }
    if (status == LATHE_OK && *model->unused)
        cli_note("warning: lathe does not use these parts of %s's Modelfile: %s", model->name,
                 model->unused);
    return status;
}

lathe_status cli_add_adapter(hub_model *model, const char *path, lathe_error *error) {
    if (model->files->adapter)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "--lora would give %s a second adapter, and a model takes one", model->name);
    lathe_model_files files = *model->files;
    files.adapter = path;
    lathe_model_files *copy = model_files_copy(&files);
    if (!copy) return FAIL_MEMORY(error);
    free(model->files);
    model->files = copy;
    *model->stored_name = 0; /* the store's model of that name has no adapter */
    return LATHE_OK;
}

lathe_status cli_find_draft(const cli_model_flags *flags, lathe_model_options *options,
                            hub_model *draft, lathe_error *error) {
    if (!flags->draft) return LATHE_OK;
    lathe_status status = cli_find_model(flags->draft, true, draft, error);
    if (status != LATHE_OK) error_prefix(error, "--draft");
    options->draft = draft->files ? draft->files->path : NULL;
    return status;
}

lathe_status cli_model_find(cli_model *model, const char *argument, bool pull, lathe_error *error) {
    TRY(cli_model_options(&model->flags, &model->options, &model->chat_template, error));
    TRY(cli_find_model(argument, pull, &model->stored, error));
    for (size_t i = 0; i < model->flags.loras.count; i++)
        TRY(cli_add_adapter(&model->stored, model->flags.loras.items[i], error));
    model->options.log = log_warnings;
    if (!model->options.context) model->options.context = model->stored.context;
    return cli_find_draft(&model->flags, &model->options, &model->draft, error);
}

lathe_status cli_model_load(cli_model *model, lathe_error *error) {
    return lathe_model_load_files(model->stored.files, &model->options, &model->loaded, error);
}

void cli_model_free(cli_model *model) {
    lathe_model_free(model->loaded);
    hub_model_free(&model->stored);
    hub_model_free(&model->draft);
    hub_preview_close(&model->preview);
    buffer_free(&model->chat_template);
}

static lathe_status preview_model(cli_model *model, const char *name, lathe_error *error) {
    model->options.log = log_warnings;
    lathe_status status = progress_preview(name, &model->preview, error);
    if (status == LATHE_ERROR_NOT_FOUND || status == LATHE_ERROR_IO)
        error_prefix(error, "%s is not a file, a folder or a stored model", name);
    return status;
}

int cli_model_command(cli_syntax syntax, int argc, char **argv, cli_model_job *job,
                      const void *settings) {
    cli_model model = {0};
    syntax.model_flags = &model.flags;
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;
    lathe_error error;
    const char *name = arguments.operands[0];
    lathe_status status = cli_model_find(&model, name, syntax.pulls, &error);
    bool has_options = model.options.size != 0;
    if (status == LATHE_ERROR_NOT_FOUND && syntax.previews && has_options &&
        !hub_looks_like_path(name))
        status = preview_model(&model, name, &error);
    if (status == LATHE_OK) status = job(&model, arguments.operands + 1, settings, &error);
    cli_model_free(&model);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}

lathe_status cli_open_tokenizer(const char *argument, lathe_tokenizer **tokenizer,
                                lathe_error *error) {
    hub_model model;
    TRY(hub_resolve(argument, &model, error));
    lathe_status status = lathe_tokenizer_open_files(model.files, tokenizer, error);
    hub_model_free(&model);
    return status;
}

lathe_status cli_end_status(const lathe_event *end, lathe_error *error) {
    if (!end->error) return LATHE_OK;
    *error = *end->error;
    return error->status;
}
