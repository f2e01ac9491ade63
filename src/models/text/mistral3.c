/* Ministral 3, and the text part of Mistral Small 3: Mistral's layers. In Ministral, queries beyond
 * the original context are made sharper. */
#include <string.h>

#include "base/json.h"
#include "models/decoder.h"

static const char ministral_defaults[] =
    "{'head_dim': 128, 'rms_norm_eps': 1e-5, 'rope_theta': 1e6, 'rope_parameters':"
    " {'rope_type': 'yarn', 'factor': 16, 'original_max_position_embeddings': 16384,"
    " 'mscale': 1, 'mscale_all_dim': 1, 'llama_4_scaling_beta': 0.1}}";

static setting rotary_setting(const loader *l, names name) {
    if (l->is_gguf) return loader_setting(l, name);
    setting group = loader_setting(l, (names){"rope_scaling", NULL});
    if (!group.value) group = loader_setting(l, (names){"rope_parameters", NULL});
    if (!group.value) group.value = json_get(l->defaults, group.key);
    return loader_member(group.value, name.hugging_face);
}

static setting growth_setting(const loader *l) {
    return rotary_setting(l, (names){"llama_4_scaling_beta", "attention.temperature_scale"});
}

static void read_growth(decoder *d) {
    loader *l = d->loader;
    if (!json_object_get_boolean(growth_setting(l).value)) return;
    double growth = loader_positive(l, growth_setting(l), REQUIRED);
    names original = {"original_max_position_embeddings", "rope.scaling.original_context_length"};
    int32_t period = loader_count(l, rotary_setting(l, original), REQUIRED);
    /* Within the first period nothing grows, and every back end can run the model. */
    if (l->context && l->context <= period) return;
    d->attention.growth = (float)growth;
    d->attention.growth_period = period;
}

static value_id attention(decoder *d, value_id x) {
    return decoder_from_heads(d, decoder_attend(d, decoder_project(d, x, BIAS_NONE)), BIAS_NONE);
}

void ministral3_build(decoder *d) {
    loader *l = d->loader;
    d->rotary_defaults.adjacent_pairs = d->rotary_defaults.has_yarn_multiplier = true;
    decoder_read_settings(d, ministral_defaults);
    decoder_read_window(d);
    read_growth(d);
    /* GGUF has one architecture for both. */
    if (l->is_gguf && !growth_setting(l).value) d->traits->family = "mistral";
    decoder_build(d, attention, decoder_feed_forward);
}

/* The type of a model file with a vision tower, whichever text model it holds. */
void mistral3_build(decoder *d) {
    loader *l = d->loader;
    setting type = loader_setting(l, (names){"model_type", NULL});
    const char *name = loader_text(l, type, "mistral");
    bool is_ministral = strcmp(name, "ministral3") == 0;
    if (!is_ministral && strcmp(name, "mistral") != 0) loader_refuse(l, type, "that text model");
    d->traits->family = is_ministral ? "ministral3" : "mistral";
    (is_ministral ? ministral3_build : mistral_build)(d);
}
