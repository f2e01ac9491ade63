/* Ollama's converter writes GGUF in its own way: some names differ from llama.cpp's, and some
 * settings are left to the engine. */
#pragma once

#include "models/loader.h"

/* Makes `l` read a GGUF file as if llama.cpp had written it. */
void ollama_adapt(loader *l);
