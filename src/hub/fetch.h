/* Brings one file into the store. */
#pragma once

#include "hub/sources/source.h"

/* Leaves the file at `target` only once it has passed its digest. It comes from `local_copy` if
 * that is sound, and otherwise from the hub, by way of `partial`, which a later call resumes. */
typedef struct fetch_places {
    disk_path target, partial, local_copy;
} fetch_places;

lathe_status fetch_file(pull_job *job, const hub_source *source, const manifest_file *file,
                        const fetch_places *places, lathe_error *error);
