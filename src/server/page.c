#include "server/page.h"

#include <string.h>

#include "base/common.h"
#include "base/embedded_file.h"
#include "server/http/exchange.h"

static const embedded_file FILES[] = {
#include "page_files.inc"
};

/* Only this server's own files run or load, no string can be parsed as HTML, and no other page can
 * frame this one. */
static const char POLICY[] = "default-src 'none'; script-src 'self'; style-src 'self'; "
                             "img-src 'self'; connect-src 'self'; base-uri 'none'; "
                             "form-action 'none'; frame-ancestors 'none'; "
                             "require-trusted-types-for 'script'; trusted-types 'none'";

static const char *type_of(const embedded_file *file) {
    static const char *const TYPES[][2] = {{".html", "text/html; charset=utf-8"},
                                           {".css", "text/css; charset=utf-8"},
                                           {".js", "text/javascript; charset=utf-8"},
                                           {".svg", "image/svg+xml"}};
    for (size_t i = 0; i < COUNT_OF(TYPES); i++)
        if (strstr(file->name, TYPES[i][0])) return TYPES[i][1];
    return "application/octet-stream";
}

static const embedded_file *find_file(const char *name) {
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        if (!strcmp(FILES[i].name, name)) return &FILES[i];
    return NULL;
}

bool page_answer(service *s, http_request *request) {
    if (!http_method_is(request, "GET")) return false;
    const char *path = request->path;
    const embedded_file *file = NULL;
    if (!strcmp(path, "/")) { /* Ollama's clients ask here whether the server is up */
        const char *accepted = http_header(request, "Accept");
        http_add_header(request, "Vary", "Accept");
        if (accepted && strstr(accepted, "text/html")) file = find_file("index.html");
    } else if (!strncmp(path, "/page/", strlen("/page/"))) {
        file = find_file(path + strlen("/page/"));
    }
    if (!file) return false;
    http_add_header(request, "Content-Security-Policy", POLICY);
    http_add_header(request, "X-Content-Type-Options", "nosniff");
    const buffer content = {.data = (char *)file->bytes, .length = file->size};
    exchange_reply_now(s, request, STATUS_OK, type_of(file), &content);
    return true;
}
