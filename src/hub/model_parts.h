/* Gathering the parts of a model's Modelfile, from its manifest and from its own file. */
#pragma once

#include "hub/manifest.h"

/* Each fills in all of `model` but its names, with any parts that the file itself holds. Nothing
 * ever changes at a stored path. A file that cannot be read is left for its load to report. The
 * caller frees `model` either way. */
lathe_status model_parts_take_path(hub_model *model, const char *path, lathe_error *error);
lathe_status model_parts_take_stored(hub_model *model, const manifest *contents, const char *folder,
                                     lathe_error *error);
