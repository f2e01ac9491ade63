/* The folders of Hugging Face's own client, which lathe only reads. */
#pragma once

#include <json-c/json.h>

#include "hub/disk.h"
#include "hub/manifest.h"

disk_path hugging_face_home(void);

/* Where the client would have put this file. */
disk_path hugging_face_cached_copy(const manifest *model, const manifest_file *file);

/* Where it would have put that commit's files, or links to them. */
disk_path hugging_face_snapshot(const model_name *name, const char *commit);

/* Finds the version of the name's revision that the client fetched last, and adds its files to
 * `tree` in the form of the hub's API. Gives `name` the hub's own capitals. LATHE_ERROR_NOT_FOUND
 * if there is none. */
lathe_status hugging_face_list_cached(model_name *name, disk_path *snapshot, json_object *tree,
                                      lathe_error *error);
/* A cache without links does not state digests. Computes them for the files chosen from it. */
lathe_status hugging_face_fill_digests(manifest *model, const char *snapshot, lathe_error *error);
