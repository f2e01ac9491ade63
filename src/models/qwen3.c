/* Qwen3 and Qwen3-Embedding: each head's query and key is normalised before it is rotated. */
#include "models/decoder.h"

static value_id attention(decoder *d, value_id x) {
    int32_t head_size = d->traits->head_size;
    projections p = decoder_project(d, x, BIAS_OPTIONAL);
    p.q = decoder_norm(d, p.q, (names){"self_attn.q_norm", "attn_q_norm"}, head_size);
    p.k = decoder_norm(d, p.k, (names){"self_attn.k_norm", "attn_k_norm"}, head_size);
    return decoder_attend(d, p, BIAS_OPTIONAL);
}

void qwen3_build(decoder *d) {
    decoder_read_settings(d, 128);
    decoder_limit_to_layer_windows(d);
    decoder_build(d, attention);
}
