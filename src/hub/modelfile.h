/* The text of an Ollama Modelfile. */
#pragma once

#include <json-c/json.h>

#include "base/buffer.h"
#include "hub/hub.h"

/* Reads UTF-8, or UTF-16 after a byte-order mark, into a recipe (see create.h) that the caller
 * releases either way. In place of any files it has "from", "adapter" and "draft": lists of what
 * those lines say. Nothing is opened. An error gives the line. */
lathe_status modelfile_parse(const char *text, size_t length, json_object **recipe,
                             lathe_error *error);

/* Sets a parameter from its text. Each "stop" adds to the list. */
lathe_status modelfile_set_parameter(json_object *parameters, const char *name, const char *value,
                                     lathe_error *error);

/* A Modelfile that makes this model again. It starts FROM `base`, which keeps the files. */
void modelfile_write(buffer *out, const hub_model *model, const char *base);
/* A table with a line for each value, and no final newline. `parameters` is JSON text, or NULL. */
void modelfile_list_parameters(buffer *out, const char *parameters);
