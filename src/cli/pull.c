/* lathe pull: downloads a model into the store. */
#include <stdio.h>

#include "cli/cli.h"
#include "cli/progress.h"

int command_pull(int argc, char **argv) {
    bool force = false;
    const cli_option options[] = {
        {"force", NULL, "download it even if lathe cannot run it", .flag = &force},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "NAME",
        .summary = "Downloads a model, resumes a download, or brings a model up to date.\n"
                   "NAME is one of:\n"
                   "  owner/name          a Hugging Face repository (of a GGUF one, Q4_K_M)\n"
                   "  owner/name:Q8_0     one quantisation from a GGUF repository\n"
                   "  owner/name@REV      a branch, tag or commit; a quantisation may follow\n"
                   "  name[:tag]          a model in Ollama's library\n"
                   "  ollama.com/owner/name[:tag]",
        .options = options,
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    const char *name = arguments.operands[0];
    lathe_error error;
    hub_model model;
    if (progress_pull(name, force, &error) != LATHE_OK ||
        hub_find(name, &model, &error) != LATHE_OK)
        return cli_fail(&error);
    printf("pulled %s\n", model.name);
    hub_model_free(&model);
    return EXIT_SUCCESS;
}
