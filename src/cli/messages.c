/* Lines for the person at the terminal. */
#include <stdarg.h>
#include <stdio.h>

#include "base/message.h"
#include "cli/cli.h"

enum { LINE_BYTES = sizeof((lathe_error *)NULL)->message };

void cli_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char line[LINE_BYTES];
    message_format(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "lathe: %s\n", line);
}

void cli_log(void *context, bool is_warning, const char *line) {
    (void)context;
    cli_note("%s%s", is_warning ? "warning: " : "", line);
}

int cli_fail(const lathe_error *error) {
    cli_note("%s", error->message);
    return EXIT_FAILURE;
}

int cli_usage_error(const char *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char line[LINE_BYTES];
    message_format(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "lathe: %s; see `lathe %s --help`\n", line, command);
    return EXIT_USAGE;
}
