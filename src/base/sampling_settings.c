#include "base/sampling_settings.h"

#include <math.h>

#define FIELD(member) .name = #member, .offset = offsetof(lathe_request, member)
#define EVERYWHERE(value) .defaults = {value, value, value, value}

/* Ollama's defaults are DefaultOptions in its api/types.go, and llama-server's are
 * common_params_sampling in its common/common.h. A top_k of -1 is off, as 0 is. */
/* clang-format off */
const sampling_setting SAMPLING_SETTINGS[SAMPLING_KEYS] = {
    [SAMPLING_TEMPERATURE] = {
        FIELD(temperature), .minimum = 0, .maximum = 1000, .defaults = {0.7, 1, 0.8, 0.8},
        .json_name = "temperature", .hugging_face = "temperature", .gguf = "general.sampling.temp",
        .option = "temperature", "T", "0 always takes the likeliest token"},
    [SAMPLING_TOP_K] = {
        FIELD(top_k), .is_integer = true, .minimum = -1, .maximum = INT32_MAX,
        .defaults = {40, 0, 40, 40},
        .json_name = "top_k", .hugging_face = "top_k", .gguf = "general.sampling.top_k",
        .option = "top-k", "K", "draw from the K likeliest tokens; 0 for all"},
    [SAMPLING_TOP_P] = {
        FIELD(top_p), .minimum = 0, .maximum = 1, .defaults = {0.95, 1, 0.9, 0.95},
        .json_name = "top_p", .hugging_face = "top_p", .gguf = "general.sampling.top_p",
        .option = "top-p", "P", "draw from the likeliest tokens that add up to P"},
    [SAMPLING_MIN_P] = {
        FIELD(min_p), .minimum = 0, .maximum = 1, .defaults = {0, 0, 0, 0.05},
        .json_name = "min_p", .hugging_face = "min_p", .gguf = "general.sampling.min_p",
        .option = "min-p", "P", "drop tokens under P times as likely as the best"},
    [SAMPLING_REPEAT_PENALTY] = {
        FIELD(repeat_penalty), .minimum = 0.001, .maximum = 1000, EVERYWHERE(1),
        .json_name = "repeat_penalty", .hugging_face = "repetition_penalty",
        .gguf = "general.sampling.penalty_repeat",
        .option = "repeat-penalty", "X", "discourage recent tokens; 1 for none"},
    [SAMPLING_REPEAT_WINDOW] = {
        FIELD(repeat_window), .is_integer = true, .minimum = -1, .maximum = INT32_MAX,
        .defaults = {-1, -1, 64, 64},
        .json_name = "repeat_last_n",
        .option = "repeat-window", "N", "tokens that count as recent; -1 for all"},
    [SAMPLING_PRESENCE_PENALTY] = {
        FIELD(presence_penalty), .minimum = -1000, .maximum = 1000, EVERYWHERE(0),
        .json_name = "presence_penalty",
        .option = "presence-penalty", "X", "discourage tokens that are in the reply"},
    [SAMPLING_FREQUENCY_PENALTY] = {
        FIELD(frequency_penalty), .minimum = -1000, .maximum = 1000, EVERYWHERE(0),
        .json_name = "frequency_penalty",
        .option = "frequency-penalty", "X", "the same, for each time that they appear"},
    [SAMPLING_TYPICAL_P] = {
        FIELD(typical_p), .minimum = 0, .maximum = 1000,
        EVERYWHERE(1), .json_name = "typical_p",
        .option = "typical-p", "P", "draw from the most typical tokens that add up to P"},
    [SAMPLING_XTC_PROBABILITY] = {
        FIELD(xtc_probability), .minimum = 0, .maximum = 1,
        EVERYWHERE(0), .json_name = "xtc_probability",
        .option = "xtc-probability", "P", "how often XTC drops the top choices; 0 for never"},
    [SAMPLING_XTC_THRESHOLD] = {
        FIELD(xtc_threshold), .minimum = 0, .maximum = 1,
        EVERYWHERE(0.1), .json_name = "xtc_threshold",
        .option = "xtc-threshold", "P", "the probability that makes a top choice"},
    [SAMPLING_TOP_N_SIGMA] = {
        FIELD(top_n_sigma), .minimum = -1000, .maximum = 1000,
        EVERYWHERE(0), .json_name = "top_n_sigma",
        .option = "top-n-sigma", "X", "keep logits within X deviations of the best; 0 for all"},
    [SAMPLING_DYNATEMP_RANGE] = {
        FIELD(dynatemp_range), .minimum = -1000, .maximum = 1000,
        EVERYWHERE(0), .json_name = "dynatemp_range",
        .option = "dynatemp-range", "X", "how far entropy moves the temperature either way"},
    [SAMPLING_DYNATEMP_EXPONENT] = {
        FIELD(dynatemp_exponent), .minimum = 0, .maximum = 1000,
        EVERYWHERE(1), .json_name = "dynatemp_exponent",
        .option = "dynatemp-exponent", "X", "the power of the entropy that does so"},
    [SAMPLING_MIN_KEEP] = {
        FIELD(min_keep), .is_integer = true, .minimum = 0, .maximum = INT32_MAX,
        EVERYWHERE(0), .json_name = "min_keep",
        .option = "min-keep", "N", "the fewest tokens that the cuts after top-k leave"},
    [SAMPLING_MIROSTAT] = {
        FIELD(mirostat), .is_integer = true, .minimum = 0, .maximum = 2,
        EVERYWHERE(0), .json_name = "mirostat",
        .option = "mirostat", "V", "hold surprise steady, by version 1 or 2; 0 for off"},
    [SAMPLING_MIROSTAT_TAU] = {
        FIELD(mirostat_tau), .minimum = 0, .maximum = 1000,
        EVERYWHERE(5), .json_name = "mirostat_tau",
        .option = "mirostat-tau", "X", "the surprise that it aims at, in bits"},
    [SAMPLING_MIROSTAT_ETA] = {
        FIELD(mirostat_eta), .minimum = 0, .maximum = 1000,
        EVERYWHERE(0.1), .json_name = "mirostat_eta",
        .option = "mirostat-eta", "X", "how fast it corrects"},
    [SAMPLING_DRY_MULTIPLIER] = {
        FIELD(dry_multiplier), .minimum = 0, .maximum = 1000,
        EVERYWHERE(0), .json_name = "dry_multiplier",
        .option = "dry-multiplier", "X", "discourage repeated runs of tokens; 0 for none"},
    [SAMPLING_DRY_BASE] = {
        FIELD(dry_base), .minimum = 0, .maximum = 1000,
        EVERYWHERE(1.75), .json_name = "dry_base",
        .option = "dry-base", "X", "how that grows with each token of a run"},
    [SAMPLING_DRY_ALLOWED_LENGTH] = {
        FIELD(dry_allowed_length), .is_integer = true, .minimum = 0, .maximum = INT32_MAX,
        EVERYWHERE(2), .json_name = "dry_allowed_length",
        .option = "dry-allowed-length", "N", "the longest run that may repeat freely"},
    [SAMPLING_DRY_WINDOW] = {
        FIELD(dry_window), .is_integer = true, .minimum = -1, .maximum = INT32_MAX,
        EVERYWHERE(64), .json_name = "dry_penalty_last_n",
        .option = "dry-window", "N", "tokens in which runs are sought; -1 for all"},
};
/* clang-format on */

bool sampling_accepts(sampling_key key, double value) {
    return value >= SAMPLING_SETTINGS[key].minimum && value <= SAMPLING_SETTINGS[key].maximum;
}

void sampling_layer_set(sampling_layer *layer, sampling_key key, double value) {
    if (isnan(value)) return;
    layer->states[key] = true;
    bool is_off_if_negative =
        key == SAMPLING_TOP_K || key == SAMPLING_TOP_N_SIGMA || key == SAMPLING_DYNATEMP_RANGE;
    layer->values[key] = is_off_if_negative ? fmax(value, 0) : value;
}

void sampling_layer_assume_window(sampling_layer *layer) {
    if (layer->states[SAMPLING_REPEAT_WINDOW]) return;
    sampling_layer_set(layer, SAMPLING_REPEAT_WINDOW,
                       SAMPLING_SETTINGS[SAMPLING_REPEAT_WINDOW].defaults[DEFAULTS_OLLAMA]);
}

sampling_layer sampling_layer_of_defaults(sampling_defaults whose) {
    sampling_layer layer = {0};
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++)
        sampling_layer_set(&layer, key, SAMPLING_SETTINGS[key].defaults[whose]);
    return layer;
}

void sampling_layer_apply(const sampling_layer *layer, lathe_request *request) {
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        if (!layer->states[key]) continue;
        void *field = (char *)request + SAMPLING_SETTINGS[key].offset;
        if (SAMPLING_SETTINGS[key].is_integer)
            *(int32_t *)field = (int32_t)layer->values[key];
        else
            *(float *)field = (float)layer->values[key];
    }
    if (layer->states[SAMPLING_PRESENCE_PENALTY] || layer->states[SAMPLING_FREQUENCY_PENALTY])
        request->windowed_penalties = layer->windowed_penalties;
}

double sampling_value(const lathe_request *request, sampling_key key) {
    const void *field = (const char *)request + SAMPLING_SETTINGS[key].offset;
    if (SAMPLING_SETTINGS[key].is_integer) return *(const int32_t *)field;
    return *(const float *)field;
}
