/* Lines for the person at the terminal. */
#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"
#include "cli/cli.h"

/* Passing the text through an error makes it one printable line, whatever it quotes. */
static lathe_error format_line(const char *format, va_list arguments) {
    lathe_error line;
    vsnprintf(line.message, sizeof line.message, format, arguments);
    error_set(&line, LATHE_OK, "%s", line.message);
    return line;
}

void cli_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    lathe_error line = format_line(format, arguments);
    va_end(arguments);
    fprintf(stderr, "lathe: %s\n", line.message);
}

int cli_fail(const lathe_error *error) {
    cli_note("%s", error->message);
    return EXIT_FAILURE;
}

int cli_usage_error(const char *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    lathe_error line = format_line(format, arguments);
    va_end(arguments);
    fprintf(stderr, "lathe: %s; see `lathe %s --help`\n", line.message, command);
    return EXIT_USAGE;
}
