/* The parameters of an Ollama Modelfile. */
#pragma once

#include "hub/hub.h"

/* Fills in the stops, the context and the unused names from model->files->parameters. */
lathe_status parameters_read(hub_model *model, lathe_error *error);
void parameters_note_unused(hub_model *model, const char *name);
