/* How a model's hidden states become a vector or a score, as its sentence-transformers files say.
 * GGUF has keys for some of that, and `lathe convert` adds the rest under "recipe.". */
#pragma once

#include "models/decoder.h"

/* Whether config.json's first class has this in its name. */
bool recipe_names_class(const loader *l, const char *part);
void recipe_read_prompts(loader *l, model_recipe *recipe);

/* Pools an encoder's rows as its traits say, and selects the results. */
value_id recipe_pool(decoder *d, value_id x);
/* Ends an encoder's plan with its pooling and any dense layers. */
void recipe_finish_embedding(decoder *d, value_id x);
/* For a model whose plan ends with a score. */
void recipe_read_scoring(decoder *d, pair_form form);
/* If a decoder is a reranker, ends its plan with a score of the final state, and returns true. */
bool recipe_finish_causal_score(decoder *d);
