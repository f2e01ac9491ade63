/* The model store and downloads. Every call may be made from any thread or process at once.
 *
 * Names:
 *   owner/name[:Q4_K_M]              a Hugging Face repository; "hf.co/" may come first
 *   owner/name@REVISION[:Q4_K_M]     the same at a branch, tag or commit
 *   name[:tag]                       a model in Ollama's library
 *   ollama.com/owner/name[:tag]      another model in Ollama's registry; once it is stored,
 *                                    owner/name[:tag] finds it too
 * Case does not matter. Models in the user's Ollama store are found and listed, but never changed.
 */
#pragma once

#include <json-c/json.h>
#include <time.h>

#include "lathe.h"

enum { HUB_NAME_SIZE = 384, HUB_DIGEST_SIZE = 65 };

typedef struct hub_model {
    char name[HUB_NAME_SIZE];        /* as hub_list spells it; for a path, the path's last part */
    char stored_name[HUB_NAME_SIZE]; /* the same, whatever alias replaces that; "" for a path */
    lathe_model_files *files;
    char *license; /* or NULL */
    /* From files->parameters; otherwise NULL or 0. */
    char **stops; /* [stop_count], its "stop" */
    size_t stop_count;
    int32_t context;  /* its "num_ctx" */
    char unused[256]; /* the manifest's settings that have no effect here, by name; or "" */
    /* Of the files and parts that a load obeys, but for the adapter. Models with the same one can
     * share a load. */
    char load_digest[HUB_DIGEST_SIZE];
} hub_model;

/* Finds a stored model by name, and never reads `name` as a path, so a request may supply it.
 * LATHE_ERROR_ARGUMENT: not a name. LATHE_ERROR_NOT_FOUND: not stored. LATHE_ERROR_UNSUPPORTED: in
 * a form that only Ollama reads. A failure leaves nothing to free. */
lathe_status hub_find(const char *name, hub_model *model, lathe_error *error);
/* The same, but an existing file or folder comes first. Only for the command line. */
lathe_status hub_resolve(const char *name_or_path, hub_model *model, lathe_error *error);
/* Whether the text could only have been meant as a path, so that pulling it is pointless. */
bool hub_looks_like_path(const char *text);
lathe_status hub_check_name(const char *name, lathe_error *error);
/* The report of lathe_inspect on the weights, or NULL. The caller releases it. */
json_object *hub_inspect(const lathe_model_files *files, lathe_error *error);
/* Frees the contents, and leaves them zero. */
void hub_model_free(hub_model *model);

/* Lays the model's parameters over the defaults from lathe_request_init. request->stops then
 * points into `model`. */
lathe_status hub_apply_parameters(const hub_model *model, lathe_request *request,
                                  lathe_error *error);

typedef struct hub_entry {
    char name[HUB_NAME_SIZE];
    char digest[HUB_DIGEST_SIZE]; /* SHA-256 of the model's manifest, in hexadecimal */
    uint64_t bytes;
    time_t modified;
    bool in_ollama_store;
} hub_entry;

/* Every whole model, sorted by name. The caller frees `entries` with free(). */
lathe_status hub_list(hub_entry **entries, size_t *count, lathe_error *error);

typedef enum hub_stage {
    HUB_STAGE_MANIFEST, /* asking for the model's files and headers; no other field is set */
    HUB_STAGE_WARNING,  /* only `warning` is set; each is reported once */
    HUB_STAGE_WAITING,  /* another pull is fetching this file */
    HUB_STAGE_CHECKING, /* reading bytes that are already on disk */
    HUB_STAGE_DOWNLOADING,
    HUB_STAGE_FILE_DONE,
} hub_stage;

typedef struct hub_progress {
    hub_stage stage;
    const char *file;
    const char *digest;        /* in hexadecimal */
    uint64_t completed, total; /* bytes of this file */
    const char *warning;
} hub_progress;

/* Called on the pulling thread: often while bytes arrive, and about once a second when none do.
 * Returning false ends the pull with LATHE_ERROR_CANCELLED; the next one resumes it. */
typedef bool hub_progress_callback(void *context, const hub_progress *progress);

/* Downloads a model, or brings it up to date. One that lathe cannot run is refused before its
 * weights are fetched, unless `force` is set. `callback` may be NULL. */
lathe_status hub_pull(const char *name, bool force, hub_progress_callback *callback, void *context,
                      lathe_error *error);

/* A model's files in a temporary folder, with holes in place of its weights: enough to inspect it,
 * but not to run it. Starts as {0}. */
typedef struct hub_preview {
    lathe_model_files *files;
    char *folder;
} hub_preview;

/* Fetches a preview, and refuses or warns as hub_pull would. Close it either way. */
lathe_status hub_preview_open(const char *name, hub_progress_callback *callback, void *context,
                              hub_preview *preview, lathe_error *error);
/* Removes its folder, and leaves it zero. */
void hub_preview_close(hub_preview *preview);

/* Removes a model, or an unfinished download of one, from lathe's own store. A model that is only
 * in Ollama's store is left alone, with LATHE_ERROR_UNSUPPORTED. */
lathe_status hub_remove(const char *name, lathe_error *error);
