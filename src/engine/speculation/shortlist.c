#include "engine/speculation/shortlist.h"

#include "base/common.h"

enum { PARTS = 16, RECENT_TOKENS = 256 };
/* A token that is left off costs about its share of the speed. Time for logits costs this many
 * times its share: three draft tokens, in a round that takes as long as one and a half steps. */
static const float TIME_WEIGHT = 2;
static const float UNSEEN = 0.25F; /* tokens in each part, so that a short text is not trusted */

int32_t shortlist_length(const lathe_token *tokens, int32_t count, int32_t vocabulary,
                         float logits_price) {
    int32_t part_size = (int32_t)divide_up(vocabulary, PARTS), seen[PARTS] = {0};
    int32_t recent = (int32_t)min64(count, RECENT_TOKENS), best = PARTS;
    for (int32_t i = count - recent; i < count; i++) seen[tokens[i] / part_size]++;
    float gain = 0, best_gain = 0;
    for (int32_t kept = PARTS - 1; kept > 0; kept--) {
        gain += TIME_WEIGHT * logits_price / PARTS -
                ((float)seen[kept] + UNSEEN) / ((float)recent + PARTS * UNSEEN);
        if (gain <= best_gain) continue;
        best_gain = gain;
        best = kept;
    }
    return (int32_t)min64((int64_t)best * part_size, vocabulary);
}
