#include "base/error.h"

#include <stdarg.h>
#include <string.h>

#include "base/message.h"

void error_set(lathe_error *error, lathe_status status, const char *format, ...) {
    if (!error) return;
    char message[sizeof error->message]; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    message_format(message, sizeof message, format, arguments);
    va_end(arguments);
    error->status = status;
    memcpy(error->message, message, sizeof message);
}

void error_prefix(lathe_error *error, const char *format, ...) {
    if (!error) return;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    message_format(context, sizeof context, format, arguments);
    va_end(arguments);
    error_set(error, error->status, "%s: %s", context, error->message);
}
