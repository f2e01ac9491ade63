#include "server/problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

/* How much of `text`, which starts with an absolute path, names folders. As those may hold spaces,
 * the path is taken to run to the end of its clause. */
static size_t folders_length(const char *text) {
    size_t length = 0;
    for (size_t i = 0; text[i] && !(strchr(":;", text[i]) && text[i + 1] == ' '); i++)
        if (text[i] == '/') length = i + 1;
    return length;
}

static void hide_folders(problem *p) {
    memcpy(p->logged, p->message, sizeof p->logged);
    size_t known = strlen(p->model_folder);
    char *kept = p->message;
    for (const char *at = p->logged; *at;) {
        bool starts_word = at == p->logged || strchr(" \"'(", at[-1]);
        if (starts_word && known > 1 && !strncmp(at, p->model_folder, known))
            at += known;
        else if (starts_word && *at == '/')
            at += folders_length(at);
        else
            *kept++ = *at++;
    }
    *kept = '\0';
    if (!strcmp(p->message, p->logged)) p->logged[0] = '\0';
}

static bool set_from_error(problem *p, const char *field, const lathe_error *error) {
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

/* A slash in another error is the client's own: of a bad name, a pattern or a schema's pointer. */
static bool is_about_files(const problem *p, const lathe_error *error) {
    if (p->status >= STATUS_INTERNAL) return true;
    return !strcmp(p->field, "model") &&
           (*p->model_folder || error->status != LATHE_ERROR_ARGUMENT);
}

bool problem_from_error(problem *p, const char *field, const lathe_error *error) {
    if (p->status) return false;
    set_from_error(p, field, error);
    if (is_about_files(p, error)) hide_folders(p);
    return false;
}

bool problem_out_of_memory(problem *p) {
    return problem_set(p, STATUS_UNAVAILABLE, NULL, "the server is out of memory");
}
