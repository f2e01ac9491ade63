/* lathe complete WORD...: what the last word could become, for packaging/completions.
 *
 * The words are those after "lathe", up to the cursor. The first line printed is "files" if the
 * shell should offer file names too, and otherwise "words". Each further line is a candidate, and
 * perhaps a tab and its description. After "--option=", candidates are the values alone. */
#include <stdio.h>
#include <string.h>

#include "cli/describe.h"

typedef struct typed_line {
    char **words; /* [count], after the command's name and before the one being typed */
    int count;
    const char *partial;
} typed_line;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static void offer(const char *candidate, const char *description, const char *partial) {
    if (starts_with(candidate, partial))
        printf("%s%s%s\n", candidate, description ? "\t" : "", description ? description : "");
}

static void offer_stored_models(const char *partial) {
    hub_entry *models;
    size_t count;
    lathe_error error;
    if (hub_list(&models, &count, &error) != LATHE_OK) return;
    for (size_t i = 0; i < count; i++) offer(models[i].name, NULL, partial);
    free(models);
}

/* `name` starts with the value's name in the help, such as MODEL. */
static bool is_named(const char *name, const char *kind) {
    return strcspn(name, " ].|") == strlen(kind) && starts_with(name, kind);
}

static void offer_value(const cli_option *option, const char *partial) {
    const char *name = option->value_name;
    bool is_model = is_named(name, "MODEL");
    puts(is_model || is_named(name, "FILE") || is_named(name, "SCHEMA") ? "files" : "words");
    if (is_model) offer_stored_models(partial);
    for (const char *const *choice = option->choices; choice && *choice; choice++)
        offer(*choice, NULL, partial);
}

static void offer_operand(const cli_syntax *syntax, int index, const char *partial) {
    const char *name = syntax->operands;
    for (int i = 0; i < index && strchr(name, ' '); i++) name = strchr(name, ' ') + 1;
    name += *name == '[';
    bool is_expected = index < cli_operand_range_of(syntax).most && !is_named(name, "PROMPT");
    puts(is_expected && !is_named(name, "NAME") ? "files" : "words");
    if (is_expected && !is_named(name, "FILE") && !is_named(name, "OUT"))
        offer_stored_models(partial);
}

static void offer_options(const cli_option *options, const char *partial) {
    puts("words");
    for (; options->name; options++) {
        char spelling[64];
        snprintf(spelling, sizeof spelling, "--%s", options->name);
        offer(spelling, options->help, partial);
    }
}

/* The option that the first `length` bytes of `word` spell, if it takes a value. */
static const cli_option *option_with_value(const cli_option *options, const char *word,
                                           size_t length) {
    for (; options->name; options++) {
        bool is_short = length == 2 && word[0] == '-' && word[1] == options->letter;
        bool is_long = starts_with(word, "--") && length == 2 + strlen(options->name) &&
                       starts_with(word + 2, options->name);
        if (is_short || is_long) return options->flag ? NULL : options;
    }
    return NULL;
}

static void complete_arguments(const cli_syntax *syntax, const cli_option *options, void *context) {
    const typed_line *line = context;
    const cli_option *awaiting = NULL; /* its value */
    bool options_ended = false;
    int operands = 0;
    for (int i = 0; i < line->count; i++) {
        const char *word = line->words[i];
        if (awaiting)
            awaiting = NULL;
        else if (options_ended || word[0] != '-' || !word[1])
            operands++;
        else if (strcmp(word, "--") == 0)
            options_ended = true;
        else
            awaiting = option_with_value(options, word, strlen(word));
    }
    const char *partial = line->partial, *equals = strchr(partial, '=');
    if (!awaiting && !options_ended && equals) {
        awaiting = option_with_value(options, partial, (size_t)(equals - partial));
        if (awaiting) partial = equals + 1;
    }
    if (awaiting)
        offer_value(awaiting, partial);
    else if (!options_ended && partial[0] == '-')
        offer_options(options, partial);
    else
        offer_operand(syntax, operands, partial);
}

static void offer_commands(const char *partial) {
    puts("words");
    for (const cli_command *command = CLI_COMMANDS; command->name; command++)
        if (command->summary) offer(command->name, command->summary, partial);
    if (partial[0] != '-') return;
    offer("--help", "List the commands", partial);
    offer("--version", "Show the release", partial);
}

int command_complete(int argc, char **argv) {
    if (argc <= 2 || (argc == 3 && strcmp(argv[1], "help") == 0)) {
        offer_commands(argc > 1 ? argv[argc - 1] : "");
        return EXIT_SUCCESS;
    }
    typed_line line = {argv + 2, argc - 3, argv[argc - 1]};
    for (const cli_command *command = CLI_COMMANDS; command->name; command++)
        if (command->summary && strcmp(command->name, argv[1]) == 0)
            cli_describe(command, complete_arguments, &line);
    return EXIT_SUCCESS;
}
