/* Turning one row of logits into a step's result, on the host. This defines sampling.
 *
 * After adjustments and the mask, logits are divided by the temperature. Top-k keeps the k largest
 * and their ties. Top-p keeps, of those, the fewest largest whose share reaches p, and their ties.
 * Min-p drops those under min_p times the largest probability. Of what is left, the token with the
 * largest logit + Gumbel noise wins. The noise is a hash of the draw and the token, so no sort or
 * running sum is needed, and a device gets the same token from nearly the same logits.
 *
 * With `temperature_last`, top-p and min-p judge the probabilities at a temperature of 1. */
#pragma once

#include "plan/step.h"

/* Uniform in (0, 1); the token's noise is -log(-log(u)). */
static inline float sampling_uniform(uint64_t draw, lathe_token token) {
    uint64_t bits = draw + 0x9e3779b97f4a7c15U * (uint64_t)(token + 1);
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return ((float)((bits ^ bits >> 31) >> 41) + 0.5F) * 0x1p-23F;
}

/* scores[length] = the logits after adjustments and the mask. */
void sampling_adjust(const sampling *settings, const float *logits, int32_t length, float *scores);

/* Fills `result`, and output->logits if asked. `scratch` holds 2 * vocabulary floats. */
void sample_row(const step_output *output, const float *logits, int32_t vocabulary, float *scratch,
                step_result *result);
