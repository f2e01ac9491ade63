/* Llama 1 to 3, and the models that share its layers: SmolLM2, Mistral and many more. */
#include "models/decoder.h"

static value_id attention(decoder *d, value_id x) {
    return decoder_attend(d, decoder_project(d, x, BIAS_OPTIONAL), BIAS_OPTIONAL);
}

void llama_build(decoder *d) {
    decoder_read_settings(d, 0);
    /* GGUF keeps the query and key rows in Meta's order, which transformers rearranged. */
    d->rotary.adjacent_pairs = d->loader->is_gguf;
    /* It also calls Mistral "llama". */
    if (d->loader->is_gguf) decoder_limit_to_window(d, REQUIRED);
    decoder_build(d, attention);
}

void mistral_build(decoder *d) {
    decoder_read_settings(d, 0);
    decoder_limit_to_window(d, 4096);
    decoder_build(d, attention);
}
