/* The one table of sampling settings. Model files, manifests, the command's options and the HTTP
 * dialects each give a layer of values, and the layers are laid over a request in turn. */
#pragma once

#include "lathe.h"

typedef enum sampling_key {
    SAMPLING_TEMPERATURE,
    SAMPLING_TOP_K,
    SAMPLING_TOP_P,
    SAMPLING_MIN_P,
    SAMPLING_REPEAT_PENALTY,
    SAMPLING_REPEAT_WINDOW,
    SAMPLING_PRESENCE_PENALTY,
    SAMPLING_FREQUENCY_PENALTY,
    SAMPLING_TYPICAL_P,
    SAMPLING_XTC_PROBABILITY,
    SAMPLING_XTC_THRESHOLD,
    SAMPLING_TOP_N_SIGMA,
    SAMPLING_DYNATEMP_RANGE,
    SAMPLING_DYNATEMP_EXPONENT,
    SAMPLING_MIN_KEEP,
    SAMPLING_MIROSTAT,
    SAMPLING_MIROSTAT_TAU,
    SAMPLING_MIROSTAT_ETA,
    SAMPLING_DRY_MULTIPLIER,
    SAMPLING_DRY_BASE,
    SAMPLING_DRY_ALLOWED_LENGTH,
    SAMPLING_DRY_WINDOW,
    SAMPLING_KEYS,
} sampling_key;

/* Whose defaults fill in what neither the model nor the request states. */
typedef enum sampling_defaults {
    DEFAULTS_LATHE,   /* the library and the command */
    DEFAULTS_NEUTRAL, /* OpenAI, vLLM and Anthropic: the model's distribution, untouched */
    DEFAULTS_OLLAMA,
    DEFAULTS_LLAMA_SERVER,
    DEFAULTS_COUNT,
} sampling_defaults;

typedef struct sampling_setting {
    const char *name; /* in lathe_request */
    size_t offset;
    bool is_integer; /* an int32_t there, or else a float */
    double minimum, maximum;
    double defaults[DEFAULTS_COUNT];
    const char *json_name;               /* in HTTP requests and Ollama's manifests */
    const char *hugging_face, *gguf;     /* in a model's files, or NULL */
    const char *option, *operand, *help; /* of `lathe run` */
} sampling_setting;

extern const sampling_setting SAMPLING_SETTINGS[SAMPLING_KEYS];

/* What one source states. Starts as {0}, which states nothing. */
typedef struct sampling_layer {
    bool states[SAMPLING_KEYS];
    double values[SAMPLING_KEYS];
    bool windowed_penalties; /* as in lathe_request, if it states either of those penalties */
} sampling_layer;

/* Whether the value is in the setting's range. NAN is not. */
bool sampling_accepts(sampling_key key, double value);
/* NAN states nothing. An integer must be in range. */
void sampling_layer_set(sampling_layer *layer, sampling_key key, double value);
/* Gives `repeat_window` the size that Ollama and llama.cpp assume, unless the layer states one. */
void sampling_layer_assume_window(sampling_layer *layer);
sampling_layer sampling_layer_of_defaults(sampling_defaults whose);
void sampling_layer_apply(const sampling_layer *layer, lathe_request *request);

double sampling_value(const lathe_request *request, sampling_key key);
