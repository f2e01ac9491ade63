/* lathe's own store. Under $LATHE_HOME/v1, where the number is that of this layout:
 *
 *   models/KEY/manifest.json     written last, by a rename: a model exists only once it does
 *   models/KEY/VERSION/...       the files, under their own names; each has passed its digest
 *   models/KEY/DIGEST.partial    a file that is still arriving
 *   blobs/sha256-DIGEST          a file that waits to become part of a created model
 *   locks/KEY                    held by whoever changes models/KEY; readers need no lock
 *
 * KEY is the name's parts in lower case, joined by "+", then any "@REVISION". VERSION comes from
 * the manifest's digest, so an update is built beside the model that it replaces. */
#pragma once

#include "hub/disk.h"
#include "hub/manifest.h"

typedef struct stored_model {
    manifest contents;
    hub_entry entry;
    disk_path folder; /* that the manifest's file names are relative to */
} stored_model;

/* The model's own folder, models/KEY, which may not exist yet. */
lathe_status store_home_of(const model_name *name, disk_path *home, lathe_error *error);
lathe_status store_blobs_folder(disk_path *folder, lathe_error *error);
/* Where this version's files go. */
lathe_status store_folder_of(const manifest *model, disk_path *folder, lathe_error *error);

/* What the library opens, for a model whose files are in `folder`. For free(); or NULL. */
lathe_model_files *store_model_files(const manifest *model, const char *folder);

/* LATHE_ERROR_NOT_FOUND unless the model is whole. Free model->contents either way. */
lathe_status store_find(const model_name *name, stored_model *model, lathe_error *error);

/* The same for a name as it was typed, in lathe's store and then in Ollama's. */
lathe_status hub_find_stored(const char *name, stored_model *model, lathe_error *error);

typedef lathe_status store_visitor(void *context, const stored_model *model, lathe_error *error);
/* Passes over a model whose reading failed, unless that was for want of memory. Frees `model`. */
lathe_status store_visit_if_whole(lathe_status read, stored_model *model, store_visitor *visit,
                                  void *context, lathe_error *error);
/* Visits every whole model, until `visit` fails. */
lathe_status store_each(store_visitor *visit, void *context, lathe_error *error);

/* LATHE_ERROR_BUSY if another thread or process holds it. Closing `lock` releases it. */
lathe_status store_lock(const model_name *name, int *lock, lathe_error *error);
/* With the lock held and every file in place: publishes the model, and removes what it replaces. */
lathe_status store_commit(const manifest *model, lathe_error *error);
/* LATHE_ERROR_NOT_FOUND if there is no trace of the model. */
lathe_status store_remove(const model_name *name, lathe_error *error);
