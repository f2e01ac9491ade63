/* A plain twin of the quantised products, which rounds activations as the back end does. What is
 * left between the two is the rounding of floats, so a scale that is off by one shows.
 *
 * Some tokens are one number among zeros. Each of their outputs is one weight times that number, in
 * whatever order a kernel sums, and is held to the worst that rounding can do. The other tokens are
 * dense, and their errors are held to the root of the sum of those worst cases' squares. */
#pragma once

#include "backend_trial.h"

enum { TWIN_TOKENS = 24 }; /* that differ; so many in a row reach every group of every matrix */

/* For a plan in which one input meets a matrix of each quantised type. */
trial_options twin_options(void);

/* Runs a step of that many tokens, and fails the test if a product is beyond its bound. */
void twin_advance(trial *t, int32_t count);

/* Of the last step: the largest error among this op's rows, as a share of its bound. */
double twin_error(const trial *t, value_id value);
