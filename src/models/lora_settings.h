/* What an adapter's settings say of its mathematics: PEFT's adapter_config.json, or GGUF's keys. */
#pragma once

#include "base/buffer.h"
#include "formats/model_file.h"
#include "text/tokenizer/pattern.h"

/* Starts as {0}. */
typedef struct lora_settings {
    double alpha;
    bool is_unscaled;   /* B A x is added as it is */
    bool is_stabilised; /* rsLoRA: alpha is divided by the root of the rank */
    buffer exceptions;  /* modules with an alpha of their own */
    pattern_scratch *scratch;
} lora_settings;

/* Refuses, by name, any setting that is on and not known to leave the sums as they are. The caller
 * frees `s` either way. */
lathe_status lora_settings_read(const model_file *file, lora_settings *s, lathe_error *error);
void lora_settings_free(lora_settings *s);

/* What multiplies B A x in a module such as model.layers.0.self_attn.q_proj. */
lathe_status lora_settings_scale(const lora_settings *s, const char *module, int64_t rank,
                                 double *scale, lathe_error *error);
