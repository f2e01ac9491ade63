/* Rotary position frequencies, and the ways of stretching them over a longer context. */
#pragma once

#include "models/loader.h"

/* What a family does that its files do not say. */
typedef struct rotary_defaults {
    bool adjacent_pairs;      /* in GGUF, whose query and key rows are in another order */
    bool may_be_partial;      /* it can leave the end of each head unturned */
    bool differs_by_layer;    /* sliding layers have settings of their own */
    bool has_unrounded_range; /* of YaRN, in GGUF, which has no key for config.json's "truncate" */
    bool has_yarn_multiplier; /* GGUF's yarn_log_multiplier is config.json's mscale_all_dim */
    /* As in DeepSeek: mscale_all_dim multiplies whole scores, and GGUF states a tenth of it. */
    bool yarn_sharpens_scores;
} rotary_defaults;

/* Raises `*context` if the scaling is made for a longer one. */
rotary_op rotary_read(loader *l, rotary_defaults family, bool is_sliding, int32_t head_size,
                      int32_t *context);
/* What multiplies attention's scale in a family where YaRN sharpens scores. */
double rotary_score_gain(loader *l, rotary_defaults family);
