/* A loaded model. */
#pragma once

#include "engine/device.h"
#include "engine/engine.h"

struct lathe_model {
    blueprint blueprint;
    lathe_tokenizer *tokenizer;
    device device;
    engine *engine;
    lathe_model_info info;
};

/* lathe_model_load, on `forced` if that is not NULL. */
lathe_status model_load_on(const backend *forced, const char *path,
                           const lathe_model_options *options, lathe_model **model,
                           lathe_error *error);
