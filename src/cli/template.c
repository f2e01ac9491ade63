/* lathe template: a chat template and its variables to the prompt. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "cli/cli.h"

static bool is_template_file(const char *argument) {
    const char *extension = strrchr(argument, '.');
    return extension && (!strcasecmp(extension, ".jinja") || !strcasecmp(extension, ".jinja2") ||
                         !strcasecmp(extension, ".j2"));
}

static lathe_status print_prompt(const lathe_tokenizer *tokenizer, const char *source,
                                 const char *variables, lathe_error *error) {
    char *text;
    size_t length;
    TRY(lathe_template_render(tokenizer, source, variables, &text, &length, error));
    cli_write_text(stdout, text, length);
    lathe_free(text);
    return LATHE_OK;
}

int command_template(int argc, char **argv) {
    const char *source_path = NULL;
    const cli_syntax syntax = {
        .operands = "MODEL|FILE.jinja",
        .summary = "Reads a JSON object of template variables (messages, tools,\n"
                   "add_generation_prompt, bos_token...) on standard input, and prints the prompt.",
        .options = (cli_option[]){{"chat-template", "FILE",
                                   "render FILE, with MODEL's bos_token and its kin",
                                   .text = &source_path},
                                  {0}},
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    const char *argument = arguments.operands[0];
    lathe_error error;
    lathe_tokenizer *tokenizer = NULL;
    buffer source = {0}, variables = {0};
    lathe_status status = LATHE_OK;
    if (!source_path && is_template_file(argument))
        source_path = argument;
    else
        status = cli_open_tokenizer(argument, &tokenizer, &error);
    if (status == LATHE_OK && source_path) status = cli_read_text(source_path, &source, &error);
    if (status == LATHE_OK) status = cli_read_text(NULL, &variables, &error);
    if (status == LATHE_OK) status = print_prompt(tokenizer, source.data, variables.data, &error);
    buffer_free(&source);
    buffer_free(&variables);
    lathe_tokenizer_free(tokenizer);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
