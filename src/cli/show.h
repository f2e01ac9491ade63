/* What `lathe show` and a chat's /show print. */
#pragma once

#include "hub/hub.h"

/* `part` is info, license, modelfile, parameters, system or template. Any other is
 * LATHE_ERROR_ARGUMENT. */
lathe_status show_model(const hub_model *model, const char *part, lathe_error *error);
