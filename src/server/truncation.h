/* Fitting a long conversation to the context, by leaving out its oldest turns. */
#pragma once

#include "server/prompt.h"

/* Builds the prompt of as much of the conversation as fits, with room for a reply. Instructions and
 * the user's last message always stay, so it may still be too long; if by far, it has no tokens.
 * `*dropped` is the count of messages left out. */
bool truncation_build_prompt(prompt *out, const task *t, const lathe_model *model,
                             const lathe_model_files *files, long long *dropped, problem *p);
