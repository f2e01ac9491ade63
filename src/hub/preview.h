/* Asks the loader about a model before its weights are fetched. The loader is shown the real small
 * files, and weight files of the real size that hold only their headers. */
#pragma once

#include "hub/sources/source.h"

bool preview_is_weights(const manifest_file *file);

/* Fails with the loader's reason if lathe cannot run job->model, and warns if it would not fit in
 * memory. Succeeds with no preview->files where no preview can be made. Close it either way. */
lathe_status preview_check(pull_job *job, const hub_source *source, hub_preview *preview,
                           lathe_error *error);
