#include "engine/speculation/drafter.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "engine/schedule/executor.h"

enum {
    MOST_CACHED = 32768,  /* tokens; past this, a draft's attention costs more than it saves */
    TYPICAL_TURN = 4,     /* tokens */
    MOST_LACKING = 128,   /* relatives may differ in a few added tokens */
    CHECKPOINTS_EACH = 3, /* for a reply: the latest, and the one being made, with one to spare */
};

typedef struct slot {
    sequence sequence; /* first, so that the scheduler's pointer is also the slot's */
    sequence_group group;
    draft_order *order;
} slot;

struct drafter {
    model_spec spec;
    device device;
    scheduler scheduler;
    executor executor;
    draft_sampler sampler;
    slot slots[DRAFTER_MAX_REPLIES];
};

/* ---- Loading ---- */

static lathe_status compare_tokens(const lathe_tokenizer *target, const lathe_tokenizer *draft,
                                   lathe_error *error) {
    int32_t lacking = 0;
    for (lathe_token token = 0; token < tokenizer_size(target); token++) {
        size_t length = 0;
        size_t its_length = 0;
        const char *bytes = lathe_token_bytes(target, token, &length);
        const char *draft_bytes = lathe_token_bytes(draft, token, &its_length);
        if (!bytes || length == 0) continue;
        bool is_lacking = !draft_bytes || its_length == 0;
        if (is_lacking ? ++lacking > MOST_LACKING
                       : length != its_length || memcmp(bytes, draft_bytes, length) != 0)
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "its vocabulary of %d tokens is not the model's of %d (token %d differs): "
                        "use a smaller model of the same family",
                        tokenizer_size(draft), tokenizer_size(target), token);
    }
    return LATHE_OK;
}

static lathe_status check_fit(const model_spec *spec, const lathe_tokenizer *target,
                              lathe_error *error) {
    if (spec->traits.lacks_head)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "it has no output head, so can only embed");
    lathe_tokenizer *own = NULL;
    TRY(tokenizer_load(spec->source, NULL, &own, error));
    lathe_status status = compare_tokens(target, own, error);
    lathe_tokenizer_free(own);
    return status;
}

static void size_cache(model_spec *spec, const model_spec *target) {
    lathe_model_options *options = &spec->options;
    int64_t tokens = options->kv_tokens ? min64(options->kv_tokens, MOST_CACHED) : MOST_CACHED;
    options->context = min64(min64(model_spec_context(target), spec->traits.context), tokens);
    if (options->max_running == 0 || options->max_running > DRAFTER_MAX_REPLIES)
        options->max_running = DRAFTER_MAX_REPLIES;
    options->kv_tokens = min64((int64_t)options->max_running * options->context, tokens);
    uint64_t blocks = (uint64_t)paged_cache_window_claim(spec->plan->window, options->context);
    uint64_t bytes_each = blocks * model_spec_cache_bytes(spec, CACHE_WINDOW) +
                          model_spec_cache_bytes(spec, CACHE_STATE);
    options->checkpoint_bytes = (int64_t)bytes_each * CHECKPOINTS_EACH * options->max_running;
}

lathe_status drafter_open_spec(model_spec *draft, const model_spec *target, lathe_error *error) {
    TRY(model_spec_open(draft, MODEL_FILES_AT(target->options.draft), &target->options, error));
    draft->step_clock = target->step_clock;
    size_cache(draft, target);
    draft->options.cpu_expert_layers = draft->options.cpu_layers = 0;
    return LATHE_OK;
}

static bool allocate(drafter *d, int32_t target_vocabulary) {
    if (!draft_sampler_init(&d->sampler, d->spec.traits.vocabulary, target_vocabulary))
        return false;
    size_t table_size = (size_t)divide_up(d->device.context, KV_BLOCK_TOKENS);
    for (slot *each = d->slots; each < d->slots + DRAFTER_MAX_REPLIES; each++) {
        sequence *s = &each->sequence;
        s->group = &each->group;
        s->blocks = calloc(table_size, sizeof *s->blocks);
        s->window_blocks = calloc(table_size, sizeof *s->window_blocks);
        if (!s->blocks || !s->window_blocks) return false;
    }
    return scheduler_init(&d->scheduler, &d->device.limits) &&
           executor_init(&d->executor, d->device.backend, d->device.runner, &d->device.limits,
                         d->spec.traits.vocabulary);
}

static lathe_status load(drafter *d, const model_spec *target, const lathe_tokenizer *tokenizer,
                         const backend *forced, lathe_error *error) {
    TRY(drafter_open_spec(&d->spec, target, error));
    TRY(model_file_verify(d->spec.source, target->options.threads, error));
    TRY(check_fit(&d->spec, tokenizer, error));
    TRY(device_open(&d->device, &d->spec, forced, error));
    return allocate(d, target->traits.vocabulary) ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status drafter_open(const model_spec *target, const lathe_tokenizer *target_tokenizer,
                          const backend *forced, drafter **out, lathe_error *error) {
    drafter *d = calloc(1, sizeof *d);
    if (!d) return FAIL_MEMORY(error);
    lathe_status status = load(d, target, target_tokenizer, forced, error);
    if (status != LATHE_OK) {
        error_prefix(error, "cannot use the draft %s", target->options.draft);
        drafter_free(d);
        return status;
    }
    model_spec_log(target, false, "the draft guesses for sequences of up to %d tokens in all",
                   drafter_capacity(d));
    *out = d;
    return LATHE_OK;
}

void drafter_free(drafter *d) {
    if (!d) return;
    for (slot *each = d->slots; each < d->slots + DRAFTER_MAX_REPLIES; each++) {
        free(each->sequence.blocks);
        free(each->sequence.window_blocks);
    }
    executor_free(&d->executor);
    draft_sampler_free(&d->sampler);
    scheduler_free(&d->scheduler);
    device_close(&d->device);
    model_spec_close(&d->spec);
    free(d);
}

int32_t drafter_capacity(const drafter *d) { return d->device.context; }

double drafter_step_seconds(const drafter *d) { return d->sampler.step_seconds; }

/* ---- Drafting ---- */

static step_output ask(void *context, sequence *asker, int32_t position, int32_t index) {
    (void)position;
    return draft_sampler_ask(&((drafter *)context)->sampler, ((const slot *)asker)->order, index);
}

static void take_results(drafter *d) {
    scheduler *s = &d->scheduler;
    const step_result *result = d->executor.results;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        sequence *advanced = t->sequence;
        draft_order *order = ((slot *)advanced)->order;
        scheduler_advance(s, t, t->count);
        if (sequence_pending(advanced) > 0) continue;
        advanced->token_count += draft_sampler_take(&d->sampler, order, result);
        if (sequence_pending(advanced) == 0 || order->made == order->wanted)
            scheduler_remove(s, advanced, !result->not_finite);
        result++;
    }
}

static bool is_typical(const scheduler *s) {
    int32_t tokens = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) tokens += t->count;
    return tokens <= TYPICAL_TURN * s->turn_count;
}

static lathe_status run_step(drafter *d, lathe_error *error) {
    scheduler *s = &d->scheduler;
    double start = d->spec.step_clock();
    scheduler_choose(s);
    if (executor_copy_blocks(&d->executor, &s->cache, error) < s->cache.copies.count)
        return LATHE_ERROR_DEVICE;
    if (s->turn_count == 0) return LATHE_OK;
    TRY(executor_run(&d->executor, s, &(step_client){.ask = ask, .context = d}, false, error));
    take_results(d);
    /* A step that had much to catch up on is no guide to the others. */
    if (is_typical(s)) draft_sampler_note_time(&d->sampler, d->spec.step_clock() - start);
    return LATHE_OK;
}

static void enter(drafter *d, slot *place, draft_order *order) {
    job *j = order->reply->job;
    place->group = (sequence_group){.root = j->group.root, .publish = true};
    place->order = order;
    order->made = 0;
    sequence *s = &place->sequence;
    s->tokens = order->reply->sequence.tokens;
    s->token_count = order->reply->sequence.token_count;
    s->outputs_from = s->token_count - 1;
    s->branch_point_count = 0;
    scheduler_add(&d->scheduler, s);
}

/* Leaving makes a checkpoint after the real tokens, from which the next call goes on. */
static void leave_checkpoint(drafter *d, slot *place) {
    bool goes_on = place->sequence.state == SEQUENCE_RUNNING && place->order->made > 0;
    scheduler_remove(&d->scheduler, &place->sequence, true);
    place->group.publish = false;
    if (goes_on) scheduler_add(&d->scheduler, &place->sequence);
}

lathe_status drafter_propose(drafter *d, draft_order *orders, int32_t count, lathe_error *error) {
    int32_t most_wanted = 0;
    for (int32_t i = 0; i < count; i++) {
        enter(d, &d->slots[i], &orders[i]);
        most_wanted = max64(most_wanted, orders[i].wanted);
    }
    lathe_status status = run_step(d, error);
    for (int32_t i = 0; status == LATHE_OK && i < count; i++) leave_checkpoint(d, &d->slots[i]);
    for (int32_t i = 1; status == LATHE_OK && i < most_wanted; i++) status = run_step(d, error);
    for (int32_t i = 0; i < count; i++)
        scheduler_remove(&d->scheduler, &d->slots[i].sequence, status == LATHE_OK);
    if (status != LATHE_OK) error_prefix(error, "the draft model failed");
    return status;
}
