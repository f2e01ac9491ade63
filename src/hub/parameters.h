/* The parameters of an Ollama Modelfile. */
#pragma once

#include "base/buffer.h"
#include "hub/hub.h"

/* Fills in the stops, the context and the unused names from model->files->parameters. */
lathe_status parameters_read(hub_model *model, lathe_error *error);
void parameters_note_unused(hub_model *model, const char *name);
/* `text` is a JSON object, or empty. Each member of `given` replaces the one of its name there. */
void parameters_lay_over(buffer *text, json_object *given);
/* Fails for a value with which the engine would refuse every request. `parameters` may be NULL. */
lathe_status parameters_check_ranges(const json_object *parameters, lathe_error *error);
