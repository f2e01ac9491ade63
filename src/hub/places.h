/* Where a model's file goes, and where its bytes may be already. */
#pragma once

#include "hub/fetch.h"

/* The local copy may be in the hub client's cache, an older version, or another stored model. */
lathe_status places_find(const pull_job *job, const hub_source *source, const manifest *model,
                         const manifest_file *file, fetch_places *places, lathe_error *error);
