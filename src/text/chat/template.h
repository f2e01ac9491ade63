/* A model's chat templates, and the variables that it supplies to them. */
#pragma once

#include <json-c/json.h>

#include "text/jinja/jinja.h"

typedef enum named_token_kind {
    NAMED_BOS,
    NAMED_EOS,
    NAMED_UNKNOWN,
    NAMED_PADDING,
    NAMED_SEPARATOR,
    NAMED_CLASS,
    NAMED_MASK,
    NAMED_TOKEN_COUNT,
} named_token_kind;

/* "bos_token" and its kin, as templates and tokenizer_config.json call them. */
extern const char *const NAMED_TOKEN_VARIABLES[NAMED_TOKEN_COUNT];

typedef _Atomic(struct template_capabilities *) probed_capabilities;

typedef struct chat_template {
    char *source;                     /* NULL if there is no such template */
    jinja_template *compiled;         /* NULL if the source does not parse... */
    lathe_error problem;              /* ...which is reported when a chat needs it, not at load */
    probed_capabilities capabilities; /* NULL until the first chat needs them */
} chat_template;

/* A token that a model names beside the usual ones, such as "image_token". */
typedef struct own_token {
    char *variable, *spelling;
} own_token;

enum { MAX_OWN_TOKENS = 256 };

/* Starts as {0}. */
typedef struct chat_templates {
    chat_template usual, with_tools;
    char *named_tokens[NAMED_TOKEN_COUNT]; /* spellings, or NULL */
    own_token own_tokens[MAX_OWN_TOKENS];
    int own_token_count;
    struct learned_format *learned; /* the markup that a Go template shows, or NULL */
    const char *parsed_format; /* the reply format that a Modelfile implies, by name, or NULL */
    bool has_other_calls;      /* the user named a format other than that of written_tools.h */
    char *reply_opener;        /* what ends a chat prompt, or NULL if not known */
} chat_templates;

/* Copies and compiles `source`, Jinja or Go. NULL or an empty string leaves the template absent. */
lathe_status chat_template_set(chat_template *template, const char *source, lathe_error *error);
/* Replaces both templates. The user chose this one, so a syntax error is reported at once. */
lathe_status chat_templates_override(chat_templates *chat, const char *source, lathe_error *error);
lathe_status chat_templates_name_token(chat_templates *chat, named_token_kind name,
                                       const char *spelling, lathe_error *error);
lathe_status chat_templates_name_own_token(chat_templates *chat, const char *variable,
                                           const char *spelling, lathe_error *error);
lathe_status chat_templates_find_opener(chat_templates *chat, lathe_error *error);
void chat_templates_free(chat_templates *chat);

/* The caller releases `*variables` whether or not this succeeds. */
lathe_status chat_parse_variables(const char *text, json_object **variables, lathe_error *error);

/* A template with its variables, ready to be rendered any number of times. */
typedef struct chat_rendering {
    const jinja_template *compiled;
    const char *source;
    json_object *variables;
    const char *trusted_names[NAMED_TOKEN_COUNT + MAX_OWN_TOKENS + 1];
    jinja_template *owned;
    const chat_templates *chat;        /* may be NULL */
    probed_capabilities *capabilities; /* of the model's own template, or NULL for another */
    jinja_budget budget;
} chat_rendering;

/* `source` replaces the model's template; then `chat` may be NULL. `variables` is JSON text. Call
 * chat_rendering_free whether or not this succeeds. */
lathe_status chat_rendering_init(chat_rendering *rendering, const chat_templates *chat,
                                 const char *source, const char *variables, lathe_error *error);
lathe_status chat_render(chat_rendering *rendering, jinja_output *output, lathe_error *error);
void chat_rendering_free(chat_rendering *rendering);

/* Stands for a message in a trial rendering: no filter changes digits, and no template has these.
 */
#define CHAT_MARKER "80417395526108"
