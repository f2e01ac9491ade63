/* Qwen1.5, Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values. */
#include "models/decoder.h"

static value_id attention(decoder *d, value_id x) {
    return decoder_attend(d, decoder_project(d, x, BIAS_REQUIRED), BIAS_NONE);
}

void qwen2_build(decoder *d) {
    decoder_read_settings(d, 0);
    decoder_limit_to_layer_windows(d);
    decoder_build(d, attention);
}
