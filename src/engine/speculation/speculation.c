#include "engine/speculation/speculation.h"

#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"

static const float DRAFT_PRIOR = 0.7F;
/* A draft that does not pay is tried again after this many tokens, then after twice as many... */
enum { FIRST_PAUSE = 16, LONGEST_PAUSE = 512 };

void speculation_init(speculation *p, bool uses_lookup, drafter *d, head_drafter *head,
                      int32_t exact_tokens) {
    *p = (speculation){.uses_lookup = uses_lookup, .drafter = d, .exact_tokens = exact_tokens};
    if (head->model) p->head = head;
    step_meter_init(&p->meter);
}

bool speculation_adopt(const speculation *p, job *j) {
    if (j->kind != JOB_GENERATE) return true;
    for (choice *c = j->choices; c < j->choices + j->request->choices; c++) {
        drafting *g = &c->drafting;
        if (p->head) g->features = malloc((size_t)p->head->width * sizeof *g->features);
        if (p->head && !g->features) return false;
        if (p->uses_lookup &&
            !lookup_init(&g->lookup, c->sequence.tokens, c->sequence.token_count, j->length_limit))
            return false;
    }
    return true;
}

static bool is_past_prompt(const turn *t) {
    return (size_t)t->sequence->computed >= choice_of(t->sequence)->job->request->prompt_count;
}

static int32_t most_drafts_each(const speculation *p, const scheduler *s, int32_t replies) {
    int32_t in_all = p->exact_tokens ? p->exact_tokens - replies : MAX_STEP_DRAFT_TOKENS;
    return (int32_t)min64(MAX_DRAFT_TOKENS,
                          min64(in_all, paged_cache_draft_room(&s->cache)) / replies);
}

/* How many replies the step carries; 0 if it is too busy to speculate in. */
static int32_t count_replies(speculation *p, const scheduler *s) {
    int32_t count = s->turn_count <= MAX_DRAFTING_REPLIES ? s->turn_count : 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        if (!is_past_prompt(t)) step_meter_forget(&p->meter);
        if (!is_past_prompt(t) || sequence_pending(t->sequence) > 1) count = 0;
    }
    p->most_each = count ? most_drafts_each(p, s, count) : 0;
    return p->most_each > 0 ? count : 0;
}

static draft_costs terms_for(const speculation *p, const scheduler *s, const choice *c) {
    /* The row of the last draft token must have room for the token that it gives. */
    int32_t room = c->job->length_limit - c->sequence.token_count - 1;
    return (draft_costs){.check_price = p->meter.check_prices[p->replies],
                         .miss_reruns = paged_cache_reruns_misses(&s->cache),
                         .limit = min64(p->most_each, room)};
}

static draft_length model_draft_length(const speculation *p, choice *c, draft_costs terms) {
    drafting *g = &c->drafting;
    float chances[MAX_DRAFT_TOKENS];
    for (int32_t i = 0; i < MAX_DRAFT_TOKENS; i++)
        chances[i] = acceptance_rate(&g->draft_outcomes, DRAFT_PRIOR);
    double seconds = p->head ? p->head->sampler.step_seconds : drafter_step_seconds(p->drafter);
    terms.make_price = (float)(seconds / p->meter.plain_seconds);
    draft_length best = draft_length_best(chances, &terms);
    if (best.count > 0) {
        g->draft_pause = FIRST_PAUSE;
    } else if (c->sequence.token_count >= g->drafted_at + g->draft_pause && terms.limit > 0) {
        g->draft_pause = min64(max64(2 * g->draft_pause, FIRST_PAUSE), LONGEST_PAUSE);
        g->drafted_at = c->sequence.token_count;
        best.count = min64(2, terms.limit); /* the second step is one that can be timed */
    }
    return best;
}

static bool draft_has_room(const speculation *p, const scheduler *s) {
    if (p->replies > DRAFTER_MAX_REPLIES) return false;
    if (!p->drafter) return p->head && !p->has_started;
    int64_t tokens = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++)
        tokens += t->sequence->token_count + MAX_DRAFT_TOKENS;
    /* Each but the first also needs its last block whole, and a spare one. */
    return tokens + (p->replies - 1) * 2 * KV_BLOCK_TOKENS <= drafter_capacity(p->drafter);
}

/* A token that ends the reply is never run, so is no use as a draft token. */
static int32_t count_before_stop(const job *j, const lathe_token *drafts, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (job_stops_at(j, drafts[i])) return i;
    return count;
}

/* Of `count` draft tokens that follow the sequence's tokens. */
static bool try_drafts(speculation *p, scheduler *s, turn *t, int32_t count) {
    choice *c = choice_of(t->sequence);
    const lathe_token *drafts = c->sequence.tokens + c->sequence.token_count;
    count = count_before_stop(c->job, drafts, count);
    if (count > 0) count = choice_fit_drafts(c, drafts, count);
    p->held_back |= count > 0 && p->has_started;
    if (count == 0 || p->has_started || !scheduler_add_drafts(s, t, count)) return false;
    if (!c->drafting.is_forced) c->job->drafted_tokens += count;
    p->drafts += count;
    return true;
}

static void add_forced_runs(speculation *p, scheduler *s) {
    for (turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        choice *c = choice_of(t->sequence);
        lathe_token *next = c->sequence.tokens + c->sequence.token_count;
        int32_t count = choice_forced_tokens(c, next, terms_for(p, s, c).limit);
        c->drafting.is_forced = count > 0;
        p->has_forced_run |= count > 0 && try_drafts(p, s, t, count);
    }
}

lathe_status speculation_extend(speculation *p, scheduler *s, bool has_started,
                                lathe_error *error) {
    p->replies = count_replies(p, s);
    p->has_forced_run = false;
    p->drafts = 0;
    p->has_started = has_started;
    p->held_back = false;
    if (p->replies) add_forced_runs(p, s);
    if (!p->uses_lookup && !p->drafter && !p->head) p->replies = 0;
    if (!p->replies || !step_meter_is_ready(&p->meter, p->replies)) return LATHE_OK;

    bool may_draft = draft_has_room(p, s);
    draft_order orders[DRAFTER_MAX_REPLIES];
    turn *ordered_for[DRAFTER_MAX_REPLIES];
    int32_t order_count = 0;
    for (turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        choice *c = choice_of(t->sequence);
        if (c->drafting.is_forced) continue;
        lookup *l = &c->drafting.lookup;
        draft_costs terms = terms_for(p, s, c);
        if (p->uses_lookup) lookup_follow(l, c->sequence.tokens, c->sequence.token_count);
        draft_length copied = lookup_draft_length(l, &terms);
        bool can_draft = may_draft && !c->sampler && (!p->head || head_drafter_knows(c));
        draft_length drafted = can_draft ? model_draft_length(p, c, terms) : (draft_length){0, 1};
        /* A head writes to the reply's own blocks as it goes. */
        if (drafted.count > 0 && drafted.speed >= copied.speed &&
            (!p->head ||
             paged_cache_reserve(&s->cache, t->sequence, drafted.count, s->running.count - 1))) {
            c->drafting.drafted_at = c->sequence.token_count;
            ordered_for[order_count] = t;
            orders[order_count++] = (draft_order){.reply = c, .wanted = drafted.count};
        } else {
            lookup_propose(l, c->sequence.tokens, copied.count);
            try_drafts(p, s, t, copied.count);
        }
    }
    if (order_count > 0)
        TRY(p->head ? head_drafter_propose(p->head, orders, order_count, error)
                    : drafter_propose(p->drafter, orders, order_count, error));
    for (int32_t i = 0; i < order_count; i++) {
        /* To make none is a miss, or a head whose numbers are damaged would be asked for ever. */
        orders[i].reply->drafting.drafted = max64(orders[i].made, 1);
        try_drafts(p, s, ordered_for[i], orders[i].made);
    }
    return LATHE_OK;
}

bool speculation_needs_device(const speculation *p, const scheduler *s) {
    return p->head ? !head_drafter_rests(s) : p->drafter != NULL;
}

void speculation_review(speculation *p, const scheduler *s, double seconds) {
    if (!p->replies) return;
    /* Forced runs come before the meter knows a plain step to compare them with. */
    if (!p->has_forced_run) step_meter_record(&p->meter, p->replies, p->drafts, seconds);
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        drafting *g = &choice_of(t->sequence)->drafting;
        if (g->is_forced) continue;
        p->drafted += t->drafts;
        p->accepted += g->accepted;
        /* The draft tokens after the first miss were never put to the test. One that was made and
         * could not be used took as long, so is a miss too. */
        for (int32_t i = 0; i < min64(g->accepted + 1, g->drafted); i++)
            acceptance_add(&g->draft_outcomes, i < g->accepted);
        g->drafted = 0;
    }
}
