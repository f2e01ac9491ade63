/* For another template language, which then shares Jinja's bounds, origins and entry points. */
#pragma once

#include "text/jinja/value.h"

typedef struct template_language {
    /* The source is UTF-8, and lasts only as long as the call. */
    const void *(*parse)(context *c, text source);
    void (*render)(context *c, const void *tree, dict *variables);
} template_language;

lathe_status jinja_compile_in(const template_language *language, const char *source, size_t length,
                              jinja_template **compiled, lathe_error *error);
/* What `parse` gave; or NULL if `compiled` is NULL or in another language. */
const void *jinja_tree_in(const template_language *language, const jinja_template *compiled);
