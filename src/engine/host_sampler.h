/* The samplers that no device has, as llama.cpp defines them. The device hands back the row of
 * logits, and the token is drawn here.
 *
 * After adjustments and the mask come top-n-sigma, top-k, typical, top-p, min-p and XTC, with the
 * temperature before or after the last four. Mirostat takes the place of those six, at a fixed
 * temperature. Each keeps ties, and the draw is that of plan/sampling.h, so a sampler that drops
 * nothing changes no token. */
#pragma once

#include "plan/step.h"

/* One reply's. */
typedef struct host_sampler host_sampler;

static inline bool host_sampler_is_wanted(const lathe_request *request) {
    bool has_xtc = request->xtc_probability > 0 && request->xtc_threshold <= 0.5F;
    bool keeps_more = request->min_keep > 1 && (request->top_p < 1 || request->min_p > 0);
    return request->temperature > 0 &&
           (request->mirostat || request->typical_p < 1 || has_xtc || keeps_more ||
            request->top_n_sigma > 0 || request->dynatemp_range > 0);
}

/* `request` must outlive it. NULL if memory ran out. */
host_sampler *host_sampler_create(const lathe_request *request, int32_t vocabulary);
void host_sampler_free(host_sampler *h);

/* [vocabulary], for the device to fill. */
float *host_sampler_logits(host_sampler *h);
/* Replaces the device's result for that row, which must have found a token. */
void host_sampler_draw(host_sampler *h, const step_output *output, step_result *result);
