#include "server/service.h"

#include <stdarg.h>
#include <stdio.h>

void service_log(const server_options *options, bool is_warning, const char *format, ...) {
    if (!options->model.log) return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    options->model.log(options->model.log_context, is_warning, line);
}
