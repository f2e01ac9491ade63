/* The hubs that models come from. Each turns a name into a manifest; pull.c does the rest. */
#pragma once

#include "hub/disk.h"
#include "hub/http.h"
#include "hub/manifest.h"

/* One pull. Starts as {0}, but for the name and the client's callback and retries. */
typedef struct pull_job {
    http_client http;
    manifest model;
    buffer files_url; /* a file's address is this, then its remote path; empty when offline */
    /* Only from Hugging Face. */
    json_object *tree;  /* the repository's files */
    disk_path snapshot; /* where its client would keep this commit's files, by their paths */
    bool keeps_stored;  /* the hub is down, so the version in the store stays */
} pull_job;

typedef struct hub_source {
    const char *host;
    /* Sets up the client, and fills in the manifest and files_url. Writes nothing to disk. */
    lathe_status (*describe)(pull_job *job, lathe_error *error);
    /* Where the hub's own client would have put this file. */
    disk_path (*cached_copy)(const manifest *model, const manifest_file *file);
    /* Given the status of a failed request: says what to do about it, if it can. */
    lathe_status (*explain)(const pull_job *job, lathe_status status, const http_reply *reply,
                            lathe_error *error);
    /* Appends a manifest for each of the repository's other models, those nearest in size first.
     * May be NULL. */
    lathe_status (*list_others)(const pull_job *job, buffer *manifests, lathe_error *error);
} hub_source;

extern const hub_source hugging_face_source, ollama_source;
