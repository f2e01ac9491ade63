/* Files known by their SHA-256, of which models are created. A new one waits in blobs/ of lathe's
 * store until a model has it. The files of every stored model count too, and Ollama's blobs. */
#pragma once

#include "hub/disk.h"
#include "hub/hub.h"

/* The digits of "sha256:..." or "sha256-...", or NULL if the text is neither. */
const char *blob_digits(const char *text);

/* Its path, or "". One that waits starts its day again. */
disk_path blob_find(const char *digest);
/* Whether this very file is a blob already. */
bool blob_identify(const char *path, char digest[HUB_DIGEST_SIZE]);
/* Once a model has it, or it is known to be of no use. */
void blob_stop_waiting(const char *digest);

typedef struct blob_writer blob_writer;

/* It also removes blobs that have waited for a day. */
lathe_status blob_writer_open(blob_writer **writer, lathe_error *error);
lathe_status blob_writer_add(blob_writer *writer, const void *bytes, size_t length,
                             lathe_error *error);
/* The bytes that its disk can spare. */
double blob_writer_room(const blob_writer *writer);
/* Keeps what was added as a blob, if it has this digest. */
lathe_status blob_writer_keep(blob_writer *writer, const char *expected, lathe_error *error);
/* Removes what was not kept. */
void blob_writer_free(blob_writer *writer);

/* Where a long task reports to. `callback` may be NULL. */
typedef struct hub_listener {
    hub_progress_callback *callback;
    void *context;
} hub_listener;

lathe_status hub_tell(hub_listener listener, hub_progress progress, lathe_error *error);

/* Copies a file to `target`, or if that is NULL makes it a blob. */
lathe_status blob_copy(const char *path, const char *target, hub_listener listener,
                       char digest[HUB_DIGEST_SIZE], lathe_error *error);
