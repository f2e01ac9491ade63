/* From a path and a manifest's parts to a model's files. */
#pragma once

#include "hub/hub.h"

/* Sets model->files, with any parts that the file itself holds, and all that follows from them.
 * Nothing ever changes at a stored path. A file that cannot be read is left for its load to report.
 */
lathe_status model_parts_take(hub_model *model, const lathe_model_files *given, bool is_stored,
                              lathe_error *error);
