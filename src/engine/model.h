/* A loaded model. */
#pragma once

#include "engine/engine.h"
#include "engine/load/loaded_adapter.h"

struct lathe_model {
    model_spec spec;
    lathe_tokenizer *tokenizer;
    struct reply_language *language;
    device device;
    drafter *drafter; /* or NULL */
    disk_cache *disk; /* or NULL */
    engine *engine;
    lathe_model_info info;
    loaded_adapter *adapter; /* or NULL */
    /* If set, this came from lathe_model_adapt. It owns only its adapter, and has no device. */
    lathe_model *base;
};

/* The rest of loading, for a zeroed model whose spec has been opened. */
lathe_status model_prepare(lathe_model *model, const backend *forced, lathe_error *error);
/* lathe_model_load, on `forced` if that is not NULL. */
lathe_status model_load_on(const backend *forced, const lathe_model_files *files,
                           const lathe_model_options *options, lathe_model **model,
                           lathe_error *error);
