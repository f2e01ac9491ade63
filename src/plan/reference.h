/* The plain twin of every back end: each op on its own, in floats, on one thread. */
#pragma once

#include "plan/backend.h"
#include "plan/routing.h"

/* Its cache holds floats, whatever the options ask for. It traces every value. */
extern const backend reference_backend;

/* Rounding decides a router's near-ties, after which two sound back ends have little in common. So
 * that they can be compared, the reference can choose its experts by another's logits; the shares
 * are still its own. `logits` is [op_count], read in each step: a router's rows, or NULL. */
void reference_follow_routing(runner *reference, const float *const *logits);
