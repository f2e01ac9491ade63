/* Making a model of one's own, in lathe's store. A recipe is the body of Ollama's /api/create:
 *
 *   "from": a stored model, whose parts are kept unless they are given
 *   "files", "adapters", "draft_files": {NAME: "sha256:..."}, of blobs
 *   "template", "renderer", "parser", "system"; "license": a string, or a list of them
 *   "parameters": {...}, laid over the model's own; "messages": [{"role", "content"}]
 *   "quantize": a type of lathe_convert's
 *
 * It holds no path, so a request may supply it. */
#pragma once

#include <json-c/json.h>

#include "hub/blobs.h"

/* Replaces any model of that name, unless this fails. Files are shared by hard links where they can
 * be. Reports HUB_STAGE_CHECKING while it copies or quantises, and warnings. */
lathe_status hub_create(const char *name, json_object *recipe, hub_listener listener,
                        lathe_error *error);

/* Makes blobs of the file, the parts of a split file, or the folder at `path`, and lists them under
 * `key` in the recipe. Never for a path that a request supplies. */
lathe_status hub_import(const char *path, json_object *recipe, const char *key,
                        hub_listener listener, lathe_error *error);
/* Makes the recipe start from `model`: by its name if it is stored, or else by importing it. */
lathe_status hub_start_from(const hub_model *model, json_object *recipe, hub_listener listener,
                            lathe_error *error);
/* Removes the recipe's blobs that no model has. */
void hub_discard_imports(const json_object *recipe);
