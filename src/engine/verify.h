/* Checking a back end against the reference. */
#pragma once

#include "plan/backend.h"

/* lathe_verify, of `forced` if that is not NULL. */
lathe_status verify_on(const backend *forced, const char *path, const lathe_model_options *options,
                       const lathe_token *tokens, size_t count, char **json, lathe_error *error);
