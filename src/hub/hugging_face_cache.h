/* The folders of Hugging Face's own client, which lathe only reads. */
#pragma once

#include <json-c/json.h>

#include "hub/disk.h"
#include "hub/manifest.h"

disk_path hugging_face_home(void);

/* Where the client would have put this file. */
disk_path hugging_face_cached_copy(const manifest *model, const manifest_file *file);

/* Finds the newest version that the client has fetched, and adds its files to `tree` in the form
 * of the hub's API. Gives `name` the hub's own capitals. LATHE_ERROR_NOT_FOUND if there is none. */
lathe_status hugging_face_list_cached(model_name *name, disk_path *snapshot, json_object *tree,
                                      lathe_error *error);
