#include "engine/schedule/batch.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

bool batch_init(batch *b, executor *x, head_drafter *head, const scheduler_limits *limits,
                const job_model *model) {
    size_t outputs = (size_t)limits->max_outputs;
    size_t vocabulary = (size_t)model->vocabulary;
    int32_t mask_words = divide_up(model->vocabulary, 32);
    *b = (batch){.executor = x,
                 .head = head,
                 .hidden = calloc(outputs * (size_t)model->width, sizeof *b->hidden),
                 .token_slots = calloc(vocabulary, sizeof *b->token_slots),
                 .masks = calloc(outputs * (size_t)mask_words, sizeof *b->masks),
                 .mask_words = mask_words,
                 .draft_adjustments =
                     calloc(MAX_STEP_DRAFT_TOKENS * vocabulary, sizeof *b->draft_adjustments)};
    return b->hidden && b->token_slots && b->masks && b->draft_adjustments;
}

void batch_free(batch *b) {
    free(b->hidden);
    free(b->token_slots);
    free(b->masks);
    free(b->draft_adjustments);
}

static uint32_t *mask_of(const batch *b, int32_t output) {
    return b->masks + (int64_t)output * b->mask_words;
}

static step_output ask(void *context, sequence *asker, int32_t position, int32_t index) {
    batch *b = context;
    choice *c = choice_of(asker);
    const job_model *model = c->job->model;
    row_scratch scratch = {.token_slots = b->token_slots,
                           .hidden = b->hidden + (int64_t)index * model->width};
    if (position >= asker->token_count)
        scratch.adjustments = b->draft_adjustments + (int64_t)b->draft_count++ * model->vocabulary;
    step_output output = choice_ask(c, position, &scratch);
    if (output.sample && choice_is_masked(c)) output.sampling.allowed = mask_of(b, index);
    if (output.sample) output.features = head_drafter_features(b->head, b->scheduler, index);
    return output;
}

static void fill_masks(void *context, const scheduler *s) {
    const batch *b = context;
    int32_t output = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        const sequence *rows = t->sequence;
        for (int32_t position = rows->outputs_from; position < turn_end(t); position++, output++) {
            if (!b->executor->outputs[output].sampling.allowed) continue;
            uint32_t *mask = mask_of(b, output);
            if (!choice_mask(choice_of(t->sequence), rows->tokens + rows->token_count,
                             position + 1 - rows->token_count, mask))
                memset(mask, 0xff, (size_t)b->mask_words * sizeof *mask);
        }
    }
}

lathe_status batch_run(batch *b, const scheduler *s, bool goes_on, lathe_error *error) {
    b->draft_count = 0;
    b->scheduler = s;
    TRY(executor_run(b->executor, s, &(step_client){ask, fill_masks, b}, goes_on, error));
    return head_drafter_follow(b->head, s, error);
}

/* Whether the draft token in this output's row is the token that the choice has just been given. */
static bool is_accepted(const batch *b, const choice *c, int32_t position, int32_t output) {
    const sequence *s = &c->sequence;
    return !c->finished && s->token_count == position + 1 &&
           s->tokens[position] == b->executor->tokens[b->executor->outputs[output].row];
}

/* Hands over results from `output` on, up to the first rejected draft token. Returns the rows
 * before it. */
static int32_t deliver_turn(const batch *b, const turn *t, int32_t output) {
    choice *c = choice_of(t->sequence);
    int32_t first_draft = c->sequence.computed + t->count;
    c->drafting.accepted = 0;
    for (int32_t position = c->sequence.outputs_from; position < turn_end(t);
         position++, output++) {
        if (c->job->error.status) break;
        if (position >= first_draft) {
            if (!is_accepted(b, c, position, output)) break;
            c->drafting.accepted++;
            c->job->accepted_tokens += !c->drafting.is_forced;
        }
        const step_output *asked = &b->executor->outputs[output];
        if (asked->features) head_drafter_remember(b->head, c, position, asked->features);
        choice_receive(c, position, asked, &b->executor->results[output]);
    }
    return t->count + c->drafting.accepted;
}

void batch_deliver(const batch *b, scheduler *s) {
    int32_t output = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        choice *c = choice_of(t->sequence);
        int32_t kept = deliver_turn(b, t, output);
        output += max64(turn_end(t) - c->sequence.outputs_from, 0);
        if (c->job->error.status) continue;
        scheduler_advance(s, t, kept);
        if (c->finished) scheduler_remove(s, &c->sequence, true);
    }
}
