/* Jinja chat templates, rendered as `transformers` renders them.
 *
 * Every byte of every string remembers whether the template or the user wrote it, so that the
 * tokenizer can refuse to read a control token out of a message. */
#pragma once

#include "lathe.h"

struct json_object;

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define JINJA_BOUND(usual) ((usual) / 128) /* a fuzzer cannot wait on each endless template */
#else
#define JINJA_BOUND(usual) (usual)
#endif

/* Templates come with downloaded models, so each one is bounded. */
enum {
    JINJA_MAX_SOURCE_BYTES = 4 << 20,
    JINJA_MAX_SYNTAX_DEPTH = 400, /* of blocks and expressions in the source */
    JINJA_MAX_DEPTH = 1000,       /* of blocks, expressions, macro calls and data, as it runs */
    /* A step is one operation, one item or 16 bytes of text. */
    JINJA_MAX_STEPS = JINJA_BOUND(500000000),
    JINJA_MAX_MEMORY_BYTES = JINJA_BOUND(1 << 30),
};

/* Immutable: any number of threads may render one template at once. */
typedef struct jinja_template jinja_template;

typedef struct jinja_output {
    char *text; /* from malloc; a zero byte follows it */
    size_t length;
    char *from_user; /* [length]: not zero where the user wrote the byte */
} jinja_output;
/* The value in `from_user` of a byte that a tool gave, which the user has not even seen. */
enum { JINJA_FROM_RESULT = 2 };
/* Whether an object is a tool's result, by its role or, under another role, its "tool_call_id". */
bool jinja_is_result(struct json_object *message);

/* Shared by the renderings that one prompt takes, so that trying again cannot multiply the bounds:
 * none starts once they have together spent the steps, or one has run out of steps or memory.
 * Starts as {0}. */
typedef struct jinja_budget {
    int64_t steps;
    lathe_error overrun;
} jinja_budget;

/* A syntax error is LATHE_ERROR_FORMAT. Messages start with "template line N: ". */
lathe_status jinja_compile(const char *source, size_t length, jinja_template **compiled,
                           lathe_error *error);
void jinja_free(jinja_template *compiled);

/* `variables` is a JSON object, which is only read. Each string and key in it is of user origin,
 * except in the variables that `trusted_names` lists (NULL-ended, or NULL), and except a "role"
 * that is one of the standard names, since templates build control tokens out of roles.
 *
 * raise_exception, a run-time error and a passed bound are LATHE_ERROR_ARGUMENT. On failure
 * `output` is left empty. */
lathe_status jinja_render(const jinja_template *compiled, struct json_object *variables,
                          const char *const *trusted_names, jinja_budget *budget,
                          jinja_output *output, lathe_error *error);
/* Frees what `output` holds and empties it. To keep the text, take it and set the field to NULL. */
void jinja_output_free(jinja_output *output);
