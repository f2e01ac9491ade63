/* Choosing between a Modelfile's Go template and the model's own Jinja, as Ollama does. */
#pragma once

#include "text/chat/template.h"

/* Call it once `chat` has the model's own templates. */
lathe_status chat_adopt_modelfile(chat_templates *chat, const lathe_model_files *files,
                                  lathe_error *error);
