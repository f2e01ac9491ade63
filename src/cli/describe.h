/* The commands and their options, as the help, the manual page and the completions read them. */
#pragma once

#include "cli/cli.h"

typedef struct cli_command {
    const char *name; /* NULL ends the table */
    int (*run)(int argc, char **argv);
    const char *summary; /* NULL for one that is not listed */
} cli_command;

extern const cli_command CLI_COMMANDS[];

typedef struct cli_operand_range {
    int fewest, most;
} cli_operand_range;

cli_operand_range cli_operand_range_of(const cli_syntax *syntax);

/* `options` are all that the command takes, and end with a NULL name. */
typedef void cli_describer(const cli_syntax *syntax, const cli_option *options, void *context);

/* Hands the command's tables to `describe`, and does none of its work. This relies on every
 * command starting with cli_parse. */
void cli_describe(const cli_command *command, cli_describer *describe, void *context);

int command_complete(int argc, char **argv);
int command_manual(int argc, char **argv);
