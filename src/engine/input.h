/* From texts to the tokens that a model embeds or scores, by its recipe. */
#pragma once

#include "lathe.h"

/* Each fails with the reason if the model cannot do that. */
lathe_status input_require_embedder(const lathe_model *model, lathe_error *error);
lathe_status input_require_reranker(const lathe_model *model, lathe_error *error);
