/* Back ends that live in a shared library of their own. */
#pragma once

#include "plan/backend.h"

/* Loads the file that the environment's `variable` names, or else `file_name` from beside the
 * program or library that holds this code. LATHE_ERROR_NOT_FOUND means that neither is there.
 * A plug-in stays loaded, as GPU runtimes leave threads and exit handlers behind. */
lathe_status plugin_load(const char *variable, const char *file_name, const backend **out,
                         lathe_error *error);
