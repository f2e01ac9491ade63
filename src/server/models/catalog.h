/* The models that a request may name: those on the command line, then those in the stores. */
#pragma once

#include "base/json.h"
#include "server/problem.h"
#include "server/server.h"

typedef struct catalog_model {
    hub_model source;
    bool is_served; /* named on the command line */
    bool owns_source;
} catalog_model;

/* `name` is never read as a path. NULL or "" means the only model. */
bool catalog_find(const server_options *options, const char *name, catalog_model *model,
                  problem *p);
void catalog_model_free(catalog_model *model);

/* The caller frees `entries` with free(). */
bool catalog_list(const server_options *options, hub_entry **entries, size_t *count, problem *p);
/* The listing's entry for one model; only its name if it is no longer listed. */
hub_entry catalog_entry(const server_options *options, const char *name);
