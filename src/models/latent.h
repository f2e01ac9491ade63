/* Multi-head latent attention. Each head's keys and values are products of one short latent, so
 * their matrices move to either side of the attention, and only the latent is cached. */
#pragma once

#include "models/decoder.h"

/* A layer's attention, from the model's width and back to it. */
layer_part latent_attention;
