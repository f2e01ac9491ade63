#include "plan/indexer.h"

#include <math.h>

#include "base/half.h"

void indexer_pool(const indexer *x, int32_t position, bool is_long, float *key) {
    const rotary_op *rotary = &x->rotary;
    float squares = 0;
    for (int32_t i = 0; i < x->head_size; i++) {
        key[i] /= (float)x->group_size;
        squares += key[i] * key[i];
    }
    float factor = 1 / sqrtf(squares / (float)x->head_size + x->norm.epsilon);
    for (int32_t i = 0; i < x->head_size; i++) key[i] *= factor * x->norm.gains[i];
    int32_t pairs = (rotary->head_size - rotary->kept_columns) / 2;
    for (int32_t pair = 0; pair < pairs; pair++) {
        float angle = (float)position * rotary_frequencies(rotary, is_long)[pair];
        float cosine = cosf(angle) * rotary->magnitude, sine = sinf(angle) * rotary->magnitude;
        float first = key[pair], second = key[pairs + pair];
        key[pair] = first * cosine - second * sine;
        key[pairs + pair] = second * cosine + first * sine;
    }
}

/* Floats that are not negative have the order of their bits, so the lowest score that is chosen is
 * found a digit at a time, by counting. */
void indexer_choose(const indexer *x, const float *scores, int32_t count, int32_t *chosen) {
    enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };
    uint32_t lowest = 0, known = 0; /* its bits so far, and their mask */
    int32_t wanted = x->chosen;     /* of the scores that start with those bits */
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int32_t counts[DIGITS] = {0};
        for (int32_t i = 0; i < count; i++) {
            uint32_t bits = float_bits(scores[i]);
            if ((bits & known) == lowest) counts[bits >> shift & (DIGITS - 1)]++;
        }
        uint32_t digit = DIGITS - 1;
        while (digit > 0 && counts[digit] < wanted) wanted -= counts[digit--];
        lowest |= digit << shift;
        known |= (uint32_t)(DIGITS - 1) << shift;
    }
    for (int32_t i = 0; i < count; i++) {
        uint32_t bits = float_bits(scores[i]);
        if (bits > lowest || (bits == lowest && wanted-- > 0)) *chosen++ = i;
    }
}
