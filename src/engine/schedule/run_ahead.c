#include "engine/schedule/run_ahead.h"

/* At worst, when one step in this many changes the batch, about 2% of the work is lost. */
enum { STEADY_STEPS = 16 };

static bool reply_goes_on(const turn *t) {
    const job *j = choice_of(t->sequence)->job;
    if (choice_of(t->sequence)->sampler) return false; /* the device does not know its token */
    return j->kind == JOB_GENERATE && sequence_pending(t->sequence) == 1 && t->drafts == 0 &&
           t->sequence->token_count + 1 < j->length_limit;
}

bool run_ahead_decide(run_ahead *a, scheduler *s, const speculation *p) {
    bool all_go_on = !a->is_yielding;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) all_go_on &= reply_goes_on(t);
    bool is_same = all_go_on && s->turn_count == a->replies && s->arrivals == a->arrivals;
    a->steady_steps = is_same ? a->steady_steps + 1 : 0;
    a->replies = s->turn_count;
    a->arrivals = s->arrivals;
    a->is_yielding = false;
    /* What is lost after a lone reply keeps nobody waiting. */
    bool is_likely = a->steady_steps >= (s->turn_count == 1 ? 1 : STEADY_STEPS);
    a->has_started =
        is_likely && !speculation_needs_device(p, s) && !p->held_back && scheduler_look_ahead(s);
    return a->has_started;
}

bool run_ahead_defers_arrivals(run_ahead *a, const scheduler *s) {
    a->is_yielding = !a->is_yielding && a->has_started && s->running.count == a->replies;
    return a->is_yielding;
}
