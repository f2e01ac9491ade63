/* SmolLM3: Llama's layers, of which every fourth does not rotate. */
#include "models/decoder.h"

/* Despite its name, no_rope_layers has 1 for a layer that rotates. GGUF has neither setting. */
static bool rotates(loader *l) {
    int32_t layer = l->builder.layer;
    setting list = loader_setting(l, (names){"no_rope_layers", NULL});
    if (list.value) return loader_count_or_zero(l, loader_for_layer(l, list, layer));
    setting interval = loader_setting(l, (names){"no_rope_layer_interval", NULL});
    return (layer + 1) % loader_count(l, interval, 4) != 0;
}

static value_id attention(decoder *d, value_id x) {
    projections p = decoder_project(d, x, BIAS_OPTIONAL);
    x = rotates(d->loader) ? decoder_attend(d, p)
                           : plan_attention(&d->loader->builder, p.q, p.k, p.v, d->attention);
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

void smollm3_build(decoder *d) {
    loader *l = d->loader;
    d->rotary_defaults.adjacent_pairs = true;
    decoder_read_settings(d, "{'rope_theta': 2e6, 'tie_word_embeddings': true}");
    notes_class(l, "SmolLM3");
    setting slides = loader_setting(l, (names){"use_sliding_window", NULL});
    if (loader_flag(l, slides, false)) loader_refuse(l, slides, "windows in this family");
    decoder_build(d, attention, decoder_feed_forward);
}
