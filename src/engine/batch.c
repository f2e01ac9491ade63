#include "engine/batch.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"

bool batch_init(batch *b, const scheduler_limits *limits, const job_model *model) {
    size_t outputs = (size_t)limits->max_outputs;
    size_t vocabulary = (size_t)model->vocabulary;
    int32_t mask_words = divide_up(model->vocabulary, 32);
    *b = (batch){.tokens = calloc((size_t)limits->max_tokens, sizeof *b->tokens),
                 .sequences = calloc((size_t)limits->max_sequences, sizeof *b->sequences),
                 .outputs = calloc(outputs, sizeof *b->outputs),
                 .results = calloc(outputs, sizeof *b->results),
                 .hidden = calloc(outputs * (size_t)model->width, sizeof *b->hidden),
                 .token_slots = calloc(vocabulary, sizeof *b->token_slots),
                 .masks = calloc(outputs * (size_t)mask_words, sizeof *b->masks),
                 .mask_words = mask_words,
                 .guess_adjustments =
                     calloc(MAX_STEP_GUESSES * vocabulary, sizeof *b->guess_adjustments)};
    return b->tokens && b->sequences && b->outputs && b->results && b->hidden && b->token_slots &&
           b->masks && b->guess_adjustments;
}

void batch_free(batch *b) {
    free(b->tokens);
    free(b->sequences);
    free(b->outputs);
    free(b->results);
    free(b->hidden);
    free(b->token_slots);
    free(b->masks);
    free(b->guess_adjustments);
}

static int32_t turn_end(const turn *t) { return t->sequence->computed + t->count + t->guesses; }

static uint32_t *mask_of(const batch *b, int32_t output) {
    return b->masks + (int64_t)output * b->mask_words;
}

static void add_turn(batch *b, const turn *t) {
    step *built = &b->step;
    const sequence *s = t->sequence;
    choice *c = choice_of(t->sequence);
    const job_model *model = c->job->model;
    for (int32_t position = s->outputs_from; position < turn_end(t); position++) {
        int32_t index = built->output_count++;
        row_scratch scratch = {.token_slots = b->token_slots,
                               .hidden = b->hidden + (int64_t)index * model->width};
        if (position >= s->token_count)
            scratch.adjustments =
                b->guess_adjustments + (int64_t)b->guess_count++ * model->vocabulary;
        step_output *output = &b->outputs[index];
        *output = choice_ask(c, position, &scratch);
        output->row = built->token_count + position - s->computed;
        if (output->sample && choice_is_masked(c)) output->sampling.allowed = mask_of(b, index);
    }
    step_sequence rows = turn_as_step(t);
    memcpy(b->tokens + built->token_count, s->tokens + s->computed,
           (size_t)rows.token_count * sizeof *b->tokens);
    built->token_count += rows.token_count;
    b->sequences[built->sequence_count++] = rows;
}

void batch_build(batch *b, const scheduler *s) {
    b->step = (step){.tokens = b->tokens, .sequences = b->sequences, .outputs = b->outputs};
    b->guess_count = 0;
    for (int32_t i = 0; i < s->turn_count; i++) add_turn(b, &s->turns[i]);
}

void batch_fill_masks(batch *b, const scheduler *s) {
    int32_t output = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        const sequence *rows = t->sequence;
        for (int32_t position = rows->outputs_from; position < turn_end(t); position++, output++) {
            if (!b->outputs[output].sampling.allowed) continue;
            uint32_t *mask = mask_of(b, output);
            if (!choice_mask(choice_of(t->sequence), rows->tokens + rows->token_count,
                             position + 1 - rows->token_count, mask))
                memset(mask, 0xff, (size_t)b->mask_words * sizeof *mask);
        }
    }
}

/* Whether the guess in this output's row is the token that the choice has just been given. */
static bool was_guessed(const batch *b, const choice *c, int32_t position, int32_t output) {
    const sequence *s = &c->sequence;
    return !c->finished && s->token_count == position + 1 &&
           s->tokens[position] == b->tokens[b->outputs[output].row];
}

/* Hands over results from `output` on, up to the first wrong guess. Returns the rows before it. */
static int32_t deliver_turn(const batch *b, const turn *t, int32_t output) {
    choice *c = choice_of(t->sequence);
    int32_t first_guess = c->sequence.computed + t->count;
    c->guessing.accepted = 0;
    for (int32_t position = c->sequence.outputs_from; position < turn_end(t);
         position++, output++) {
        if (c->job->error.status) break;
        if (position >= first_guess) {
            if (!was_guessed(b, c, position, output)) break;
            c->guessing.accepted++;
            c->job->accepted_tokens += !c->guessing.is_forced;
        }
        choice_receive(c, position, &b->outputs[output], &b->results[output]);
    }
    return t->count + c->guessing.accepted;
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
