/* Qwen1.5, Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values. */
#include "models/decoder.h"

static value_id attention(decoder *d, value_id x) {
    x = decoder_attend(d, decoder_project(d, x, BIAS_REQUIRED));
    return decoder_from_heads(d, x, BIAS_NONE);
}

void qwen2_build(decoder *d) {
    decoder_read_settings(d, "{'sliding_window': 4096, 'max_window_layers': 28}");
    decoder_read_qwen_windows(d);
    decoder_build(d, attention, decoder_feed_forward);
}
