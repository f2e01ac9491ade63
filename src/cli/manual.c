/* lathe manual: the manual page, from the commands' own tables. `make install` saves it. */
#include <stdio.h>

#include "cli/describe.h"

static const char OPENING[] =
    ".SH NAME\n"
    "lathe \\- run and serve large language models\n"
    ".SH SYNOPSIS\n"
    ".B lathe\n"
    ".IR COMMAND \" [\" OPTION ...]\n"
    ".SH DESCRIPTION\n"
    "Results go to standard output; progress, timings and messages go to standard error.\n"
    "A\n.I MODEL\nis a file, a folder, or a name as for\n.BR pull .\n"
    ".SH COMMANDS\n";

static const char CLOSING[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.B LATHE_HOME\n"
    "The model store, in place of $XDG_DATA_HOME/lathe or \\(ti/.local/share/lathe.\n"
    ".TP\n.B LATHE_API_KEY\n"
    "The key that requests to the server must carry.\n"
    ".TP\n.B HF_TOKEN\n"
    "Opens gated and private repositories on Hugging Face.\n"
    ".SH EXIT STATUS\n"
    "0 on success, 1 for a failure, 2 for wrong usage, 3 for an inconclusive verify.\n"
    ".SH EXAMPLES\n"
    ".nf\n"
    "lathe run HuggingFaceTB/SmolLM2\\-135M\\-Instruct \\(dqWhy is the sky blue?\\(dq\n"
    "lathe serve HuggingFaceTB/SmolLM2\\-135M\\-Instruct \\-\\-port 8080\n"
    ".fi\n"
    ".SH SEE ALSO\n"
    "The full manual is in share/doc/lathe, under the prefix that lathe was installed to.\n";

/* As roff shows it unchanged. An indented line keeps its place, as in a list. */
static void print_text(const char *text) {
    for (const char *at = text; *at; at++) {
        if ((at == text || at[-1] == '\n') && (*at == '.' || *at == '\'')) fputs("\\&", stdout);
        const char *escaped = *at == '-'    ? "\\-"
                              : *at == '\\' ? "\\e"
                              : *at == '`'  ? "\\(ga"
                                            : NULL;
        if (escaped)
            fputs(escaped, stdout);
        else
            putchar(*at);
    }
}

static void print_command(const cli_syntax *syntax, const cli_option *options, void *context) {
    printf(".SS lathe %s%s", (const char *)context, *syntax->operands ? " " : "");
    print_text(syntax->operands);
    putchar('\n');
    print_text(syntax->summary);
    putchar('\n');
    for (const cli_option *option = options; option->name; option++) {
        fputs(".TP\n\\fB", stdout);
        if (option->letter) printf("\\-%c\\fR, \\fB", option->letter);
        print_text("--");
        print_text(option->name);
        if (option->value_name) {
            fputs(" \\fI", stdout);
            print_text(option->value_name);
        }
        fputs("\\fR\n", stdout);
        print_text(option->help);
        putchar('\n');
    }
}

int command_manual(int argc, char **argv) {
    const cli_syntax syntax = {.operands = "", .summary = "Prints the manual page, in roff."};
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;
    printf(".TH LATHE 1 \"\" \"lathe %s\"\n%s", lathe_version(), OPENING);
    for (const cli_command *command = CLI_COMMANDS; command->name; command++)
        if (command->summary) cli_describe(command, print_command, (void *)command->name);
    fputs(CLOSING, stdout);
    return EXIT_SUCCESS;
}
