/* Other files of a project, ahead of a fill-in-the-middle prompt. */
#pragma once

#include "server/prompt.h"

/* Puts the task's `infill_files` into a prompt that is built, in the form that llama-server does.
 * The oldest are left out if there is no room; `*dropped` counts them. */
bool infill_files_add(prompt *built, const task *t, const lathe_model *model, long long *dropped,
                      problem *p);
