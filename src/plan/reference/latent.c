/* Latent attention. A cached position is its latent, and then its rotary key. */
#include <math.h>
#include <string.h>

#include "plan/reference/runner.h"

static float *cached_row(const runner *r, value_id value, const step_sequence *sequence,
                         int32_t position) {
    int64_t width = op_cache_of(&r->plan->ops[value]).head_size;
    return block_at(r, CACHE_FULL, sequence->blocks[position / KV_BLOCK_TOKENS]) +
           r->state_offsets[value] + position % KV_BLOCK_TOKENS * width;
}

static void cache_step(const runner *r, const step *s, value_id value) {
    const op *o = &r->plan->ops[value];
    size_t size = (size_t)o->latent.latent_size, rotary_size = (size_t)o->latent.rotary_size;
    const float *latent = rows_of(r, o->inputs[2]), *key = rows_of(r, o->inputs[3]);
    for (int32_t n = 0; n < s->sequence_count; n++) {
        const step_sequence *sequence = &s->sequences[n];
        for (int32_t i = 0; i < sequence->token_count; i++, latent += size, key += rotary_size) {
            float *cached = cached_row(r, value, sequence, sequence->position + i);
            memcpy(cached, latent, size * sizeof *latent);
            memcpy(cached + size, key, rotary_size * sizeof *key);
        }
    }
}

/* `query` counts the heads of all the step's rows. */
static void attend_head(const runner *r, value_id value, const step_sequence *sequence,
                        int32_t position, int64_t query) {
    const op *o = &r->plan->ops[value];
    int32_t size = o->latent.latent_size, rotary_size = o->latent.rotary_size;
    const float *q = rows_of(r, o->inputs[0]) + query * size;
    const float *rotary_q = rows_of(r, o->inputs[1]) + query * rotary_size;
    float *scores = r->scratch, *out = rows_of(r, value) + query * size, largest = -INFINITY;
    for (int32_t p = 0; p <= position; p++) {
        const float *row = cached_row(r, value, sequence, p);
        float dot = reference_dot(q, row, size) + reference_dot(rotary_q, row + size, rotary_size);
        scores[p] = dot * o->latent.scale;
        largest = fmaxf(largest, scores[p]);
    }
    double total = 0;
    memset(out, 0, (size_t)size * sizeof *out);
    for (int32_t p = 0; p <= position; p++) {
        const float *latent = cached_row(r, value, sequence, p);
        float share = expf(scores[p] - largest);
        total += share;
        for (int32_t i = 0; i < size; i++) out[i] += share * latent[i];
    }
    for (int32_t i = 0; i < size; i++) out[i] /= (float)total;
}

void reference_attend_latents(const runner *r, const step *s, value_id value) {
    int32_t heads = r->plan->ops[value].latent.heads;
    int64_t query = 0;
    cache_step(r, s, value);
    for (const step_sequence *each = s->sequences; each < s->sequences + s->sequence_count; each++)
        for (int32_t i = 0; i < each->token_count * heads; i++)
            attend_head(r, value, each, each->position + i / heads, query++);
}
