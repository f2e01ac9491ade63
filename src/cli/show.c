/* lathe show: a model's Modelfile, or a part of it. */
#include "cli/show.h"

#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "cli/cli.h"
#include "hub/modelfile.h"

/* At most `most` lines of the text, indented. */
static void write_section(buffer *out, const char *title, const char *text, int most) {
    if (!text || !*text) return;
    buffer_printf(out, "%s%s\n", out->length ? "\n" : "", title);
    for (; *(text += strspn(text, "\n")) && most > 0; most--) {
        int length = (int)strcspn(text, "\n");
        buffer_printf(out, "  %.*s\n", length, text);
        text += length;
    }
    if (*text) buffer_append_string(out, "  ...\n");
}

static lathe_status write_info(buffer *out, const hub_model *model, unsigned abilities,
                               lathe_error *error) {
    json_object *report = hub_inspect(model->files, error);
    if (!report) return error->status;
    double count = json_get_number(report, "parameters", 0);
    buffer_printf(out,
                  "Model\n  architecture      %s\n  parameters        %.1f%s\n"
                  "  context length    %lld\n  embedding length  %lld\n  quantization      %s\n",
                  json_get_string(report, "family", ""), count / (count < 1e9 ? 1e6 : 1e9),
                  count < 1e9 ? "M" : "B", (long long)json_get_integer(report, "context", 0),
                  (long long)json_get_integer(report, "width", 0),
                  json_get_string(report, "quantization", ""));
    json_object_put(report);
    buffer_printf(out, "\nCapabilities\n  completion\n%s%s",
                  abilities & LATHE_CHAT_CALLS ? "  tools\n" : "",
                  abilities & LATHE_CHAT_REASONS ? "  thinking\n" : "");
    buffer parameters = {0};
    modelfile_list_parameters(&parameters, model->files->parameters);
    write_section(out, "Parameters", parameters.data, INT32_MAX);
    out->failed |= parameters.failed;
    buffer_free(&parameters);
    write_section(out, "Adapter", model->files->adapter, 1);
    write_section(out, "Draft", model->files->draft, 1);
    write_section(out, "System", model->files->system, 2);
    write_section(out, "License", model->license, 2);
    return LATHE_OK;
}

static void write_text(buffer *out, const char *text) {
    if (text) buffer_append_string(out, text);
}

static lathe_status write_part(buffer *out, const hub_model *model, const char *part,
                               lathe_error *error) {
    lathe_tokenizer *tokenizer = NULL;
    if (!strcmp(part, "info") || !strcmp(part, "template"))
        TRY(lathe_tokenizer_open_files(model->files, &tokenizer, error));
    lathe_status status = LATHE_OK;
    if (!strcmp(part, "info"))
        status = write_info(out, model, lathe_chat_abilities(tokenizer), error);
    else if (!strcmp(part, "template"))
        write_text(out, lathe_chat_template(tokenizer));
    else if (!strcmp(part, "modelfile"))
        modelfile_write(out, model, *model->stored_name ? model->stored_name : model->files->path);
    else if (!strcmp(part, "parameters"))
        modelfile_list_parameters(out, model->files->parameters);
    else if (!strcmp(part, "system"))
        write_text(out, model->files->system);
    else if (!strcmp(part, "license"))
        write_text(out, model->license);
    else
        status = FAIL(error, LATHE_ERROR_ARGUMENT,
                      "/show takes info, license, modelfile, parameters, system or template");
    lathe_tokenizer_free(tokenizer);
    return status;
}

lathe_status show_model(const hub_model *model, const char *part, lathe_error *error) {
    buffer out = {0};
    lathe_status status = write_part(&out, model, part, error);
    if (out.length && out.data[out.length - 1] != '\n') buffer_append_string(&out, "\n");
    if (status == LATHE_OK && out.failed) status = FAIL_MEMORY(error);
    if (status == LATHE_OK && out.length) cli_write_text(stdout, out.data, out.length);
    if (status == LATHE_OK && !out.length) cli_note("%s has no %s", model->name, part);
    fflush(stdout);
    buffer_free(&out);
    return status;
}

int command_show(int argc, char **argv) {
    bool asked[5] = {0};
    const cli_option options[] = {
        {"modelfile", NULL, "a Modelfile that makes the model again", .flag = &asked[0]},
        {"parameters", NULL, "its parameters", .flag = &asked[1]},
        {"system", NULL, "its system prompt", .flag = &asked[2]},
        {"template", NULL, "the chat template in use", .flag = &asked[3]},
        {"license", NULL, "its licence", .flag = &asked[4]},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary = "Shows a model and its Modelfile in short, or one part in full.",
        .options = options,
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;
    const char *part = NULL;
    for (size_t i = 0; i < COUNT_OF(asked); i++) {
        if (asked[i] && part)
            return cli_usage_error("show", "give --%s or --%s, not both", part, options[i].name);
        if (asked[i]) part = options[i].name;
    }

    lathe_error error;
    hub_model model;
    lathe_status status = hub_resolve(arguments.operands[0], &model, &error);
    if (status == LATHE_OK) status = show_model(&model, part ? part : "info", &error);
    hub_model_free(&model);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
