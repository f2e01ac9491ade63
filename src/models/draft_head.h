/* Draft heads: small networks that guess a model's next tokens from its own hidden rows. */
#pragma once

#include "models/family.h"

/* Whether the file holds a head, and whether it holds that alone. */
bool draft_head_is_in(const model_file *source);
bool draft_head_is_whole_file(const model_file *source);

/* A second plan: that of `model`, with the head in `source` as its draft pass. It points into both,
 * which must outlive it. Fails, naming the cause, if the head was made for another model.
 * `context` is as for family_build_plan. */
lathe_status draft_head_build_plan(const model_file *source, const plan *model,
                                   const model_traits *traits, int32_t context, plan **out,
                                   lathe_error *error);
