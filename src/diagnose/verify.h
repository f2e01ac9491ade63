/* Checking a back end against the reference. */
#pragma once

#include "engine/load/model_spec.h"

/* lathe_verify, of `forced` if that is not NULL. It changes the spec's options. */
lathe_status verify_tokens(model_spec *spec, const backend *forced, const lathe_token *tokens,
                           size_t count, char **json, lathe_error *error);
