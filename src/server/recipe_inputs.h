/* Texts to embed or score, put together as the model's recipe has it. */
#pragma once

#include "server/prompt.h"

/* Whether this one of the task's prompts is. The others are tokenized as for a completion. */
bool recipe_inputs_apply(const task *t, const lathe_model *model, json_object *input);
/* Makes the `input` of each of a large batch's prompts, on several threads. Whatever fails is left
 * for recipe_inputs_build to report. */
void recipe_inputs_prepare(prompt *prompts, const task *t, const lathe_model *model);
bool recipe_inputs_build(prompt *out, const task *t, const lathe_model *model, json_object *input,
                         const char *field, problem *p);
