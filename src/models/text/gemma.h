/* What Gemma 3 and Gemma 4 share. */
#pragma once

#include "models/decoder.h"

void gemma_read_settings(decoder *d, const char *defaults);
/* Multiplies rows of `table` by the square root of `width`. */
value_id gemma_scale_embeddings(decoder *d, value_id x, const weight *table, int32_t width);
/* A norm over the model's width. */
value_id gemma_norm(decoder *d, value_id x, const char *hugging_face, const char *gguf);
void gemma_finish(decoder *d, value_id residual);
