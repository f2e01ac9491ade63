#include "backends/mlx/run_ahead.h"

#include "base/common.h"

void run_ahead_begin(runner *r, const mx_array *samples) {
    int32_t count = r->step->sequence_count;
    for (int32_t i = 0; i < count; i++) {
        r->foreseen[i] = r->step->sequences[i];
        r->foreseen[i].position++;
    }
    mx_wait(r->opening_end); /* and so for those that read the caches which are written next */
    forward_release(r);
    step next = {.token_count = count, .sequences = r->foreseen, .sequence_count = count};
    /* If there is no memory for it, that is reported when it is asked for. */
    if (forward_open(r, &next, mx_reshape(samples, SHAPE(count)), NULL) == LATHE_OK)
        r->foreseen_count = count;
    r->step = NULL;
}

static bool was_foreseen(const runner *r, const step *s) {
    int32_t count = r->foreseen_count;
    if (s->trace || s->sequence_count != count || s->token_count != count) return false;
    const lathe_token *fed = mx_data(r->tokens);
    for (int32_t i = 0; i < count; i++)
        if (!fed || known_token(r, s->tokens[i]) != fed[i] ||
            s->sequences[i].position != r->foreseen[i].position ||
            s->sequences[i].is_long != r->foreseen[i].is_long)
            return false;
    for (size_t i = 0; i < COUNT_OF(r->caches); i++)
        if (!lanes_are_placed(&r->caches[i], s)) return false;
    return true;
}

bool run_ahead_claim(runner *r, const step *s) {
    bool is_claimed = was_foreseen(r, s);
    if (is_claimed) r->foreseen_count = 0;
    run_ahead_drop(r);
    return is_claimed;
}

void run_ahead_drop(runner *r) {
    if (r->foreseen_count == 0) return;
    r->foreseen_count = 0;
    forward_release(r);
    mx_finish();
}
