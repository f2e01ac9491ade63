/* What draft heads share. Each takes a token and the model's features at the position before it,
 * and gives logits for the token after, with the features that it expects there. */
#pragma once

#include "models/decoder.h"

/* The model that a head is for. */
typedef struct head_base {
    const plan *plan;
    const model_traits *traits;
    weight table, output;
} head_base;

/* Is given a builder with the model's layers. Adds the rest, or fails the loader, and sets `hidden`
 * to the features that it expects. */
typedef void head_function(decoder *d, const head_base *base);
head_function qwen3_5_head_build, gemma4_assistant_build, eagle3_build;

/* Fails unless the head's idea of one of the model's sizes is right. */
void head_check_size(decoder *d, const char *what, int64_t expected, int64_t actual);
/* Ends the model's pass. `features` is as for plan_begin_head. Returns the head's input rows. */
value_id head_begin(decoder *d, const head_base *base, value_id features, int32_t width);
