/* Rotary position frequencies, and the ways of stretching them over a longer context. */
#pragma once

#include "models/loader.h"

/* Raises `*context` if the scaling is made for a longer one. Leaves adjacent_pairs false. */
rotary_op rotary_read(loader *l, int32_t head_size, int32_t *context);
