/* Qwen1.5, Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values. */
#include <string.h>

#include "base/json.h"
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

/* The text part of Qwen2.5-VL. In text its three rotary axes have one position, and act as one. */
void qwen2_vl_build(decoder *d) {
    loader *l = d->loader;
    d->traits->family = "qwen2"; /* transformers has no class for the text part alone */
    static const char *const groups[] = {"rope_scaling", "rope_parameters"};
    for (int i = 0; i < 2; i++) {
        json_object *group = json_get_object(l->settings, groups[i]);
        if (strcmp(json_get_string(group, "type", ""), "mrope") == 0)
            json_object_object_del(group, "type");
    }
    decoder_read_settings(d, "{'sliding_window': 4096, 'max_window_layers': 80, 'rope_theta': 1e6,"
                             " 'rms_norm_eps': 1e-5, 'mrope_section': [16, 24, 24]}");
    decoder_read_qwen_windows(d);
    decoder_build(d, attention, decoder_feed_forward);
}
