#include "engine/schedule/executor.h"

#include <stdlib.h>

#include "base/error.h"

bool executor_init(executor *x, const backend *chosen, runner *r, const scheduler_limits *limits,
                   int32_t vocabulary) {
    *x = (executor){.backend = chosen,
                    .runner = r,
                    .vocabulary = vocabulary,
                    .tokens = calloc((size_t)limits->max_tokens, sizeof *x->tokens),
                    .sequences = calloc((size_t)limits->max_sequences, sizeof *x->sequences),
                    .outputs = calloc((size_t)limits->max_outputs, sizeof *x->outputs),
                    .results = calloc((size_t)limits->max_outputs, sizeof *x->results)};
    return x->tokens && x->sequences && x->outputs && x->results;
}

void executor_free(executor *x) {
    free(x->tokens);
    free(x->sequences);
    free(x->outputs);
    free(x->results);
}

/* A copy may read what an earlier one wrote, so the first failure is that of all the rest. */
int32_t executor_copy_blocks(const executor *x, paged_cache *cache, lathe_error *error) {
    const block_copy *copies = cache->copies.items;
    int32_t made = 0;
    for (; made < cache->copies.count; made++) {
        const block_copy *copy = &copies[made];
        if (x->backend->copy_block(x->runner, copy->kind, copy->from, copy->to, error) != LATHE_OK)
            break;
    }
    for (int32_t i = made; i < cache->copies.count; i++) paged_cache_copy_failed(cache, &copies[i]);
    return made;
}

static void add_turn(executor *x, step *built, const turn *t, const step_client *client) {
    sequence *s = t->sequence;
    for (int32_t position = s->outputs_from; position < turn_end(t); position++) {
        int32_t index = built->output_count++;
        x->outputs[index] = client->ask(client->context, s, position, index);
        x->outputs[index].row = built->token_count + position - s->computed;
    }
    /* A draft model may lack a few of its target's tokens. */
    for (const lathe_token *token = s->tokens + s->computed; token < s->tokens + turn_end(t);
         token++)
        x->tokens[built->token_count++] = *token < x->vocabulary ? *token : 0;
}

lathe_status executor_run(executor *x, const scheduler *s, const step_client *client, bool goes_on,
                          lathe_error *error) {
    step built = {
        .tokens = x->tokens, .sequences = x->sequences, .outputs = x->outputs, .goes_on = goes_on};
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        add_turn(x, &built, t, client);
        x->sequences[built.sequence_count++] = turn_as_step(s, t);
    }
    TRY(x->backend->submit(x->runner, &built, error));
    if (client->fill_masks) client->fill_masks(client->context, s);
    return x->backend->wait(x->runner, x->results, error);
}
