/* What encoders share. They read their sizes and name their tensors as decoders do. */
#pragma once

#include "models/decoder.h"

/* As decoder_read_settings, with LayerNorm. `activation_key` is config.json's. */
void encoder_read_settings(decoder *d, const char *activation_key, const char *defaults);
/* Lets a setting of config.json go by another name too. */
void encoder_alias_setting(decoder *d, const char *key, const char *other);
/* Sets d->prefix to `task_prefix` if the file was saved with a head, and reads the table. */
value_id encoder_embed(decoder *d, const char *task_prefix);

value_id encoder_norm(decoder *d, value_id x, names part, bool has_bias);
/* From one tensor that holds the matrices of queries, keys and values. */
projections encoder_project_fused(decoder *d, value_id x, names part, bool has_bias);

/* Whether the file has a head that scores a pair. Those of other tasks are passed over. */
bool encoder_is_reranker(decoder *d);
/* The head's last matrix, which ends the plan. */
void encoder_finish_score(decoder *d, value_id x, names part, pair_form form);
