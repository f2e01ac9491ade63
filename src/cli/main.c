/* The `lathe` program: picks the subcommand. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli/describe.h"

const cli_command CLI_COMMANDS[] = {
    {"run", command_run, "Answer a prompt, or chat"},
    {"serve", command_serve, "Serve a chat page and the OpenAI, Ollama and Anthropic APIs"},
    {"embed", command_embed, "Turn texts into vectors"},
    {"rerank", command_rerank, "Score texts as answers to a query"},
    {"pull", command_pull, "Download a model"},
    {"list", command_list, "List the stored models"},
    {"rm", command_rm, "Remove a stored model"},
    {"create", command_create, "Make a model from a Modelfile"},
    {"cp", command_cp, "Give a model another name"},
    {"show", command_show, "Show a model's Modelfile"},
    {"ps", command_ps, "List the models that a server has loaded"},
    {"stop", command_stop, "Have a server unload a model"},
    {"inspect", command_inspect, "Describe a model"},
    {"tokenize", command_tokenize, "Turn text into token ids"},
    {"template", command_template, "Render a chat template"},
    {"perplexity", command_perplexity, "Measure how well a model predicts a text"},
    {"verify", command_verify, "Compare a device with the plain CPU path"},
    {"convert", command_convert, "Write a model in another format or type"},
    {"bench", command_bench, "Time prompt processing and generation"},
    {"manual", command_manual, NULL},
    {"complete", command_complete, NULL},
    {0},
};

static void print_help(FILE *stream) {
    fputs("Usage: lathe COMMAND [OPTION...]\n\nRuns large language models.\n\nCommands:\n", stream);
    for (const cli_command *command = CLI_COMMANDS; command->name; command++)
        if (command->summary) fprintf(stream, "  %-12s%s\n", command->name, command->summary);
    fputs(
        "\nTry: lathe run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n"
        "`lathe COMMAND --help` lists a command's options; `lathe --version` gives the release.\n",
        stream);
}

static int run_command(int argc, char **argv) {
    for (const cli_command *command = CLI_COMMANDS; command->name; command++)
        if (strcmp(argv[0], command->name) == 0) return command->run(argc, argv);
    cli_note("there is no command \"%s\"; see `lathe --help`", argv[0]);
    return EXIT_USAGE;
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "help") == 0 && argc > 2)
        return run_command(2, (char *[]){argv[2], "--help", NULL});
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("lathe %s\n", lathe_version());
        return EXIT_SUCCESS;
    }
    return run_command(argc - 1, argv + 1);
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); /* a limit on file size is then reported like a full disk */
    int status = dispatch(argc, argv);
    const char *carriage_return = argc > 1 ? strrchr(argv[argc - 1], '\r') : NULL;
    if (status != EXIT_SUCCESS && carriage_return && !carriage_return[1])
        cli_note("the last argument ends with a carriage return; was the script saved with CRLF?");
    errno = EIO; /* for a write that failed earlier */
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_SUCCESS) {
        cli_note("cannot write the output: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    return status;
}
