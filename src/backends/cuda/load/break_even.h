/* The size of step from which weights reach the GPU sooner than the host multiplies by them. */
#pragma once

#include "backends/cuda/resident.h"

/* A power of two, from timing a feed-forward both ways. 0 if the host is always the faster. */
int32_t break_even_tokens(resident_plan *r);
