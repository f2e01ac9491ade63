/* lathe create: makes a model from a Modelfile. */
#include <libgen.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/json_edit.h"
#include "cli/cli.h"
#include "cli/progress.h"
#include "hub/create.h"
#include "hub/modelfile.h"

typedef struct create_job {
    const char *folder; /* of the Modelfile, which its paths start from */
    json_object *recipe;
    hub_listener listener;
} create_job;

static disk_path expand(const create_job *job, const char *typed) {
    const char *home = disk_variable("HOME");
    if (home && strncmp(typed, "~/", 2) == 0) return disk_format("%s%s", home, typed + 1);
    return *typed == '/' ? disk_format("%s", typed) : disk_format("%s/%s", job->folder, typed);
}

/* A path comes before a name, and a name that is not stored is pulled. */
static lathe_status add_source(const create_job *job, const char *typed, const char *key,
                               lathe_error *error) {
    disk_path path = expand(job, typed);
    if (access(path.text, F_OK) == 0 || hub_looks_like_path(typed) || !strcmp(key, "adapters"))
        return hub_import(path.text, job->recipe, key, job->listener, error);
    hub_model model;
    lathe_status status = hub_find(typed, &model, error);
    if (status == LATHE_ERROR_NOT_FOUND) {
        status = progress_pull(typed, false, error);
        if (status == LATHE_OK) status = hub_find(typed, &model, error);
    }
    TRY(status);
    status = strcmp(key, "files") == 0
                 ? hub_start_from(&model, job->recipe, job->listener, error)
                 : hub_import(model.files->path, job->recipe, key, job->listener, error);
    hub_model_free(&model);
    return status;
}

/* Turns the lines of one instruction into the recipe's `key`. Only FROM may come twice, as Ollama
 * gives a projector so. */
static lathe_status add_sources(const create_job *job, const char *member, const char *instruction,
                                const char *key, lathe_error *error) {
    json_object *lines = json_object_get(json_get(job->recipe, member));
    json_object_object_del(job->recipe, member);
    lathe_status status = LATHE_OK;
    if (json_length(lines) > 1 && strcmp(key, "files") != 0)
        status = FAIL(error, LATHE_ERROR_ARGUMENT, "a model takes only one %s", instruction);
    for (size_t i = 0; status == LATHE_OK && i < json_length(lines); i++) {
        const char *typed = json_object_get_string(json_object_array_get_idx(lines, i));
        bool follows_a_name = i && json_get(job->recipe, "from");
        if (!follows_a_name) status = add_source(job, typed, key, error);
        if (status == LATHE_OK && i && json_get(job->recipe, "from"))
            status = FAIL(error, LATHE_ERROR_ARGUMENT, "several FROM lines must all name files");
        if (status != LATHE_OK) error_prefix(error, "%s %.200s", instruction, typed);
    }
    json_object_put(lines);
    return status;
}

static lathe_status read_modelfile(const char *path, json_object **recipe, lathe_error *error) {
    buffer text = {0};
    lathe_status status = cli_read_bytes(strcmp(path, "-") != 0 ? path : NULL, &text, error);
    if (status == LATHE_OK) {
        status = modelfile_parse(text.data, text.length, recipe, error);
        if (status != LATHE_OK) error_prefix(error, "%s", path);
    }
    buffer_free(&text);
    return status;
}

static lathe_status create(create_job *job, const char *name, const char *path, const char *type,
                           lathe_error *error) {
    TRY(hub_check_name(name, error));
    TRY(read_modelfile(path, &job->recipe, error));
    if (type) TRY(json_edit_set(job->recipe, "quantize", json_object_new_string(type), error));
    TRY(add_sources(job, "from", "FROM", "files", error));
    TRY(add_sources(job, "adapter", "ADAPTER", "adapters", error));
    TRY(add_sources(job, "draft", "DRAFT", "draft_files", error));
    return hub_create(name, job->recipe, job->listener, error);
}

int command_create(int argc, char **argv) {
    const char *path = "Modelfile", *type = NULL;
    const cli_option options[] = {
        {"file", "FILE", "the Modelfile, or - for standard input (default: Modelfile)", 'f',
         .text = &path},
        {"quantize", "TYPE", "store the weights in a type of `lathe convert`, such as q4_k_m", 'q',
         .text = &type},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "NAME",
        .summary = "Makes a stored model from an Ollama Modelfile, which gives it its own system\n"
                   "prompt, template, messages, parameters and draft.",
        .options = options,
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    disk_path copy = disk_format("%s", path);
    progress_bar bar = progress_start();
    create_job job = {dirname(copy.text), .listener = {progress_report_creation, &bar}};
    lathe_error error;
    lathe_status status = create(&job, arguments.operands[0], path, type, &error);
    progress_erase(&bar);
    if (status != LATHE_OK) hub_discard_imports(job.recipe);
    json_object_put(job.recipe);
    if (status != LATHE_OK) return cli_fail(&error);
    printf("created %s\n", arguments.operands[0]);
    return EXIT_SUCCESS;
}
