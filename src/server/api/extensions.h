/* The fields by which vLLM, llama-server, SGLang and Ollama steer a reply, beyond its sampling
 * settings. Clients send them to any route. Each is obeyed, or refused unless it asks for nothing.
 */
#pragma once

#include "server/task.h"

/* After task_read_sampling. `f` is the body, or Ollama's "options". */
void extensions_read(task *t, fields *f);
void extensions_read_embedding(task *t, fields *body);
/* The prompt that goes before each text to embed or score, and the cutting of long ones. Call it
 * once the texts and the query are read. */
void extensions_read_recipe(task *t, fields *body);
