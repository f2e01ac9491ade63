#include "server/problem.h"

#include <stdarg.h>
#include <stdio.h>

bool problem_set(problem *p, http_status status, const char *field, const char *format, ...) {
    if (p->status) return false;
    p->status = (int)status;
    size_t used = 0;
    if (field) {
        snprintf(p->field, sizeof p->field, "%s", field);
        used = (size_t)snprintf(p->message, sizeof p->message, "%s: ", p->field);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(p->message + used, sizeof p->message - used, format, arguments);
    va_end(arguments);
    return false;
}

bool problem_from_error(problem *p, const char *field, const lathe_error *error) {
    if (p->status) return false;
    switch (error->status) {
    case LATHE_ERROR_CONTEXT:
        p->code = "context_length_exceeded";
        return problem_set(p, STATUS_BAD_REQUEST, field, "%s", error->message);
    case LATHE_ERROR_ARGUMENT:
    case LATHE_ERROR_FORMAT:
    case LATHE_ERROR_UNSUPPORTED:
        return problem_set(p, STATUS_BAD_REQUEST, field, "%s", error->message);
    case LATHE_ERROR_NOT_FOUND:
        p->code = "model_not_found";
        return problem_set(p, STATUS_NOT_FOUND, field, "%s", error->message);
    case LATHE_ERROR_BUSY: return problem_set(p, STATUS_BUSY, NULL, "%s", error->message);
    case LATHE_ERROR_CANCELLED:
    case LATHE_ERROR_MEMORY: return problem_set(p, STATUS_UNAVAILABLE, NULL, "%s", error->message);
    default: return problem_set(p, STATUS_INTERNAL, NULL, "%s", error->message);
    }
}

bool problem_out_of_memory(problem *p) {
    return problem_set(p, STATUS_UNAVAILABLE, NULL, "the server is out of memory");
}
