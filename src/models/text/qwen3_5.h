/* The parts of Qwen3.5 that Qwen4-Exp has too. */
#pragma once

#include "models/decoder.h"

void qwen3_5_read_settings(decoder *d, const char *model_type, const char *defaults);

/* Rotates the normalised heads and attends. `x` is the layer's input. */
typedef value_id qwen3_5_attender(decoder *d, value_id x, projections p);

/* With NULL, it attends as usual. */
value_id qwen3_5_gated_attention(decoder *d, value_id x, qwen3_5_attender *attend);
value_id qwen3_5_delta_net(decoder *d, value_id x, activation output_gate);
layer_part qwen3_5_mixture;
