#include "engine/batch.h"

#include <stdlib.h>
#include <string.h>

bool batch_init(batch *b, const scheduler_limits *limits, const job_model *model) {
    size_t outputs = (size_t)limits->max_outputs;
    *b = (batch){.tokens = calloc((size_t)limits->max_tokens, sizeof *b->tokens),
                 .sequences = calloc((size_t)limits->max_sequences, sizeof *b->sequences),
                 .outputs = calloc(outputs, sizeof *b->outputs),
                 .results = calloc(outputs, sizeof *b->results),
                 .hidden = calloc(outputs * (size_t)model->width, sizeof *b->hidden),
                 .token_slots = calloc((size_t)model->vocabulary, sizeof *b->token_slots)};
    return b->tokens && b->sequences && b->outputs && b->results && b->hidden && b->token_slots;
}

void batch_free(batch *b) {
    free(b->tokens);
    free(b->sequences);
    free(b->outputs);
    free(b->results);
    free(b->hidden);
    free(b->token_slots);
}

static void add_turn(batch *b, const turn *t) {
    step *built = &b->step;
    const sequence *s = t->sequence;
    choice *c = choice_of(t->sequence);
    for (int32_t position = s->outputs_from; position < s->computed + t->count; position++) {
        row_scratch scratch = {b->token_slots,
                               b->hidden + (int64_t)built->output_count * c->job->model->width};
        step_output *output = &b->outputs[built->output_count++];
        *output = choice_ask(c, position, &scratch);
        output->row = built->token_count + position - s->computed;
    }
    memcpy(b->tokens + built->token_count, s->tokens + s->computed,
           (size_t)t->count * sizeof *b->tokens);
    built->token_count += t->count;
    b->sequences[built->sequence_count++] = (step_sequence){.token_count = t->count,
                                                            .position = s->computed,
                                                            .blocks = s->blocks,
                                                            .window_blocks = s->window_blocks,
                                                            .state_from = s->recurrent_state,
                                                            .state_to = s->recurrent_state};
}

void batch_build(batch *b, const scheduler *s) {
    b->step = (step){.tokens = b->tokens, .sequences = b->sequences, .outputs = b->outputs};
    for (int32_t i = 0; i < s->turn_count; i++) add_turn(b, &s->turns[i]);
}

void batch_deliver(const batch *b, scheduler *s) {
    int32_t output = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        choice *c = choice_of(t->sequence);
        int32_t end = c->sequence.computed + t->count;
        for (int32_t position = c->sequence.outputs_from; position < end; position++, output++)
            if (!c->job->error.status)
                choice_receive(c, position, &b->outputs[output], &b->results[output]);
        if (c->job->error.status) continue;
        scheduler_advance(s, t);
        if (c->finished) scheduler_remove(s, &c->sequence, true);
    }
}
