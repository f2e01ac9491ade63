/* lathe rm: removes models from the store. */
#include <limits.h>
#include <stdio.h>

#include "cli/cli.h"

int command_rm(int argc, char **argv) {
    const cli_syntax syntax = {
        .operands = "NAME...",
        .summary =
            "Removes stored models, or unfinished downloads of them. Ollama's store and the\n"
            "Hugging Face cache are never changed.",
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    int status = EXIT_SUCCESS;
    for (int i = 0; i < arguments.count; i++) {
        lathe_error error;
        if (hub_remove(arguments.operands[i], &error) == LATHE_OK)
            printf("removed %s\n", arguments.operands[i]);
        else
            status = cli_fail(&error);
    }
    return status;
}
