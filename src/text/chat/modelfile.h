/* Choosing among a Modelfile's renderer, its Go template and the model's own Jinja, as Ollama does.
 */
#pragma once

#include "text/chat/template.h"

/* Call it once `chat` has the model's own templates. `config` holds the model's settings. */
lathe_status chat_adopt_modelfile(chat_templates *chat, const lathe_model_files *files,
                                  const json_object *config, lathe_error *error);
