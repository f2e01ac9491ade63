/* Checking a back end against the reference. */
#pragma once

#include "engine/load/blueprint.h"

/* lathe_verify, of `forced` if that is not NULL. It changes the blueprint's options. */
lathe_status verify_tokens(blueprint *b, const backend *forced, const lathe_token *tokens,
                           size_t count, char **json, lathe_error *error);
