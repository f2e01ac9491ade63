#include "server/service.h"

#include <stdarg.h>

#include "base/message.h"

void service_log(const server_options *options, bool is_warning, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    message_log(options->model.log, options->model.log_context, is_warning, format, arguments);
    va_end(arguments);
}
