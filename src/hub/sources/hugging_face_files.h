/* Chooses the files that lathe needs from a Hugging Face repository. `tree` is the array of the
 * repository's entries, as the hub's API lists them. */
#pragma once

#include <json-c/json.h>

#include "hub/manifest.h"

#define HUGGING_FACE_INDEX "model.safetensors.index.json"

/* The entry with this path, or NULL. */
const json_object *hugging_face_entry(const json_object *tree, const char *path);

/* The configuration, tokenizer and weights. `index` is HUGGING_FACE_INDEX's contents, or NULL. */
lathe_status hugging_face_choose_folder(const json_object *tree, const json_object *index,
                                        manifest *model, lathe_error *error);
/* The GGUF file, its parts, or the APR file that the tag asks for, and any "mtp-" file. May fill in
 * the default tag. */
lathe_status hugging_face_choose_gguf(const json_object *tree, manifest *model, lathe_error *error);
/* Appends a manifest for each GGUF model but `chosen`: the larger ones from the smallest up, as
 * they are no worse, then the smaller ones from the largest down. The caller frees them either way.
 */
lathe_status hugging_face_list_others(const json_object *tree, const manifest *chosen,
                                      buffer *manifests, lathe_error *error);
