#include "engine/job.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/common.h"
#include "base/error.h"
#include "engine/dry.h"
#include "engine/host_sampler.h"
#include "engine/load/loaded_adapter.h"
#include "engine/penalties.h"
#include "engine/request.h"
#include "engine/stream.h"
#include "text/reply/formats.h"
#include "text/reply/reply.h"
#include "text/token_filter.h"

/* ---- Creating ---- */

/* An encoder's plan does its own pooling, and gives the result in the last row. */
static pooling pooling_on_host(const job *j) {
    return j->model->traits->is_encoder ? POOL_LAST : j->model->traits->pooling;
}

static int32_t first_output(const job *j, int32_t choice_index, int32_t token_count) {
    if (j->kind == JOB_LOGITS) return j->first_logits;
    if (j->kind == JOB_EMBED)
        return pooling_on_host(j) == POOL_MEAN ? j->group.unpooled_count : token_count - 1;
    return j->request->prompt_logprobs && choice_index == 0 ? 0 : token_count - 1;
}

static bool choice_init(job *j, int32_t index, const lathe_token *prompt) {
    /* Attention is causal, so the first token's state does not depend on the others. */
    bool first_only = j->kind == JOB_EMBED && pooling_on_host(j) == POOL_FIRST;
    int32_t count = first_only ? 1 : (int32_t)j->request->prompt_count;
    int32_t adjustments = penalties_capacity(j->request, j->length_limit, j->model->vocabulary);
    choice *c = &j->choices[index];
    *c = (choice){.job = j, .index = index};
    if (!sequence_init(&c->sequence, &j->group, prompt, count, j->length_limit)) return false;
    c->sequence.outputs_from = first_output(j, index, count);
    c->adjustments = malloc((size_t)(adjustments + 1) * sizeof *c->adjustments);
    if (!c->adjustments || !stop_search_init(&c->search, &j->stops)) return false;
    if (host_sampler_is_wanted(j->request)) {
        c->sampler = host_sampler_create(j->request, j->model->vocabulary);
        if (!c->sampler) return false;
    }
    text_decoder_start(&c->decoder, j->model->tokenizer, prompt, (size_t)count);
    c->decoder.spells_controls = j->request->control_text == LATHE_CONTROL_TEXT_ALL;
    if (j->rules) c->reply = reply_create(j->rules, &c->decoder);
    return c->reply || !j->rules;
}

/* A turn's end that the model spells out stands for a stop token. */
static bool gather_stops(job *j) {
    for (size_t i = 0; i < j->request->stop_count; i++)
        if (!stop_set_add(&j->stops, j->request->stops[i])) return false;
    const char *turn_end = tokenizer_turn_end(j->model->tokenizer);
    return !turn_end || j->request->ignore_stop_tokens || stop_set_add(&j->stops, turn_end);
}

job *job_create(const job_model *model, const job_order *order) {
    const lathe_request *request = &order->request;
    int64_t wanted = (int64_t)request->prompt_count + request->max_tokens;
    job *j = malloc(sizeof *j);
    if (!j) {
        reply_rules_free(order->rules);
        return NULL;
    }
    prefix_origin origin = {.owner = request->cache_owner};
    if (order->adapter) origin.adapter = order->adapter->digest;
    *j = (job){
        .model = model,
        .kind = order->kind,
        .request = request_clone(request, model->traits),
        .rules = order->rules,
        .adapter = loaded_adapter_hold(order->adapter),
        .group.root = prefix_name_root(origin),
        .group.adapter = order->adapter ? &order->adapter->weights : NULL,
        .group.batch = request->batch,
        .group.second_start = (int32_t)request->second_start,
        .group.unpooled_count = (int32_t)request->unpooled_count,
        /* Without prefix reuse, choices still share their prompt, under a root of their own. */
        .group.publish = !request->no_prefix_reuse || request->choices > 1,
        .choices = calloc((size_t)request->choices, sizeof *j->choices),
        .unfinished = request->choices,
        .length_limit = request->max_tokens < 0 ? model->context : min64(wanted, model->context),
        .logits = order->logits,
        .first_logits = order->first_logits,
        .embedding = order->kind == JOB_EMBED ? calloc((size_t)model->width, sizeof(float)) : NULL,
        .queued_at = seconds_now()};
    bool ready =
        j->request && j->choices && (j->embedding || j->kind != JOB_EMBED) && gather_stops(j);
    if (ready && token_filter_is_wanted(request)) {
        j->filter = token_filter_create(model->tokenizer, model->vocabulary, request);
        ready = j->filter != NULL;
    }
    if (ready && dry_is_wanted(request)) {
        j->dry = dry_create(request, model->tokenizer, j->length_limit);
        ready = j->dry != NULL;
    }
    for (int32_t i = 0; ready && i < request->choices; i++)
        ready = choice_init(j, i, request->prompt);
    if (ready) return j;
    job_free(j);
    return NULL;
}

void job_free(job *j) {
    if (!j) return;
    for (int32_t i = 0; j->request && j->choices && i < j->request->choices; i++) {
        choice *c = &j->choices[i];
        sequence_free(&c->sequence);
        lookup_free(&c->drafting.lookup);
        free(c->drafting.features);
        free(c->adjustments);
        host_sampler_free(c->sampler);
        reply_free(c->reply);
        buffer_free(&c->unsent);
        stop_search_free(&c->search);
    }
    stop_set_free(&j->stops);
    reply_rules_free(j->rules);
    token_filter_free(j->filter);
    loaded_adapter_release(j->adapter);
    free(j->dry);
    free(j->choices);
    free(j->embedding);
    free(j->request);
    free(j);
}

/* ---- Events ---- */

static void add_progress(const job *j, lathe_event *event) {
    double now = seconds_now();
    double started_at = j->started_at > 0 ? j->started_at : now;
    double prompt_done_at = j->prompt_done_at > 0 ? j->prompt_done_at : now;
    event->prompt_tokens = (int64_t)j->request->prompt_count;
    event->cached_tokens = j->cached_tokens;
    event->generated_tokens = j->generated_tokens;
    event->reasoning_tokens = j->reasoning_tokens;
    event->drafted_tokens = j->drafted_tokens;
    event->accepted_tokens = j->accepted_tokens;
    event->queue_seconds = started_at - j->queued_at;
    event->prompt_seconds = prompt_done_at - started_at;
    event->generation_seconds = now - prompt_done_at;
}

static void emit(const choice *c, lathe_event *event) {
    job *j = c->job;
    event->choice = c->index;
    add_progress(j, event);
    if (c->unsent.failed || !stream_push(j->stream, event)) (void)FAIL_MEMORY(&j->error);
}

void job_end(job *j) {
    lathe_event event = {.kind = LATHE_EVENT_END, .error = j->error.status ? &j->error : NULL};
    add_progress(j, &event);
    stream_end(j->stream, &event);
    j->stream = NULL;
}

static lathe_event token_event(lathe_event_kind kind, lathe_token token, const step_output *output,
                               const step_result *result) {
    return (lathe_event){.kind = kind,
                         .token = token,
                         .logprob = output->want_logprob ? result->logprob : 0,
                         .top = output->top_count > 0 ? result->top : NULL,
                         .top_count = output->top_count};
}

static void finish(choice *c) {
    c->finished = true;
    c->job->unfinished--;
}

/* ---- A reply's parts: reasoning, then the answer, then calls ---- */

/* Sends the reasoning that the parser has given up, and adds its answer to `unsent`. */
static void collect_parts(choice *c) {
    reply_output *parts = &c->reply->parser.output;
    if (parts->reasoning.length > 0)
        emit(c, &(lathe_event){.kind = LATHE_EVENT_REASONING,
                               .text = parts->reasoning.data,
                               .text_length = parts->reasoning.length});
    buffer_append(&c->unsent, span_of(&parts->answer).data, parts->answer.length);
}

static void emit_calls(choice *c) {
    reply_output *parts = &c->reply->parser.output;
    const call_piece *pieces = (const call_piece *)parts->call_pieces.data;
    for (size_t i = 0; i < parts->call_pieces.length / sizeof *pieces; i++)
        emit(c, &(lathe_event){.kind = pieces[i].kind,
                               .call = pieces[i].call,
                               .text = parts->call_text.data + pieces[i].start,
                               .text_length = pieces[i].length});
    reply_output_clear(parts);
}

static int32_t reply_length(const choice *c) {
    return c->sequence.token_count - (int32_t)c->job->request->prompt_count;
}

/* Whether the reply, with its latest token, is still too short for a stop string to end. */
static bool is_too_short(const choice *c) {
    int32_t least = c->job->request->min_tokens;
    return least > 0 && reply_length(c) <= least;
}

static size_t length_up_to(const choice *c, stop_scan found) {
    return found.safe + (c->job->request->include_stop ? strlen(found.stop) : 0);
}

static bool may_stop_at(void *context, stop_scan found) {
    const choice *c = context;
    if (is_too_short(c)) return false;
    return !c->reply ||
           reply_may_stop_after(c->reply, (span){c->unsent.data, length_up_to(c, found)});
}

/* Stop strings are looked for in the answer alone. Once that is over, nothing is held back. */
static stop_scan scan_answer(choice *c, bool is_over) {
    const buffer *unsent = &c->unsent;
    if (!c->reply || reply_heeds_stop_strings(c->reply)) {
        stop_scan scan = stop_search_scan(&c->search, unsent->data, unsent->length,
                                          (stop_judge){may_stop_at, c});
        if (scan.stop) return (stop_scan){length_up_to(c, scan), scan.stop};
        if (!is_over) return scan;
    }
    stop_search_restart(&c->search);
    return (stop_scan){.safe = unsent->length};
}

/* Sends the event with the text that is sure to be part of the answer. Returns any stop string that
 * follows that text. */
static const char *emit_token(choice *c, lathe_event *event) {
    buffer *unsent = &c->unsent;
    if (c->reply) collect_parts(c);
    stop_scan scan = scan_answer(c, c->reply && reply_is_calling(c->reply));
    event->text = unsent->data;
    event->text_length = scan.safe;
    emit(c, event);
    if (c->reply) reply_note_sent(c->reply, (span){unsent->data, scan.safe});
    size_t held = scan.stop ? 0 : unsent->length - scan.safe;
    if (held > 0) memmove(unsent->data, unsent->data + scan.safe, held);
    buffer_truncate(unsent, held);
    if (c->reply && !scan.stop) emit_calls(c);
    return scan.stop;
}

static void note_stop_string(const job *j, const char *found, lathe_event *end) {
    bool ends_turn = found == tokenizer_turn_end(j->model->tokenizer);
    end->finish = ends_turn ? LATHE_FINISH_STOP_TOKEN : LATHE_FINISH_STOP_STRING;
    end->stop_string = ends_turn ? NULL : found;
}

static void end_at_stop_string(choice *c, const char *stop_string) {
    lathe_event event = {.kind = LATHE_EVENT_CHOICE_END};
    note_stop_string(c->job, stop_string, &event);
    emit(c, &event);
    finish(c);
}

/* Sends all that was held back. `stop_string` is one that spelled a control token, or NULL.
 * `unseen` is a last token that has added no text, for include_stop to spell out, or -1. */
static void end_reply(choice *c, lathe_finish reason, const char *stop_string, lathe_token unseen) {
    bool by_model = reason == LATHE_FINISH_STOP_TOKEN || reason == LATHE_FINISH_STOP_STRING;
    if (!c->reply) {
        text_decoder_flush(&c->decoder, &c->unsent);
    } else {
        if (reply_finish(c->reply, by_model, &c->job->error) != LATHE_OK) return;
        collect_parts(c);
        emit_calls(c);
    }
    size_t length;
    const char *spelling = lathe_token_bytes(c->job->model->tokenizer, unseen, &length);
    if (spelling && c->job->request->include_stop && !(c->reply && reply_is_calling(c->reply)))
        buffer_append(&c->unsent, spelling, length);
    stop_scan scan = scan_answer(c, true);
    lathe_event event = {.kind = LATHE_EVENT_CHOICE_END,
                         .finish = reason,
                         .stop_string = stop_string,
                         .text = c->unsent.data,
                         .text_length = scan.safe};
    if (scan.stop) note_stop_string(c->job, scan.stop, &event);
    if (by_model && c->reply && reply_has_calls(c->reply)) {
        event.finish = LATHE_FINISH_CALLS;
        event.stop_string = NULL;
    }
    emit(c, &event);
    finish(c);
}

static void end_if_full(choice *c) {
    const job *j = c->job;
    if (c->sequence.token_count < j->length_limit) return;
    bool as_asked = j->length_limit - (int32_t)j->request->prompt_count == j->request->max_tokens;
    end_reply(c, as_asked ? LATHE_FINISH_LENGTH : LATHE_FINISH_CONTEXT, NULL, -1);
}

/* ---- Scores ---- */

static int32_t top_count_of(const job *j) {
    return min64(j->request->top_logprobs, j->model->vocabulary);
}

void job_share_scores(job *j, score_cache *scores, int32_t original_context) {
    if (!j->request->prompt_logprobs) return;
    sequence *scored = &j->choices[0].sequence;
    scored->scoring = 1 + top_count_of(j);
    j->scores = scores;
    j->scored = score_cursor_of(scored, top_count_of(j), original_context);
}

bool job_recall_scores(job *j) {
    choice *c = &j->choices[0];
    while (j->scores && c->sequence.state == SEQUENCE_WAITING && !j->error.status) {
        if (stream_is_full(j->stream)) return false;
        const token_score *score = score_cache_recall(j->scores, &j->scored);
        if (!score) break;
        c->sequence.outputs_from = j->scored.done;
        emit(c, &(lathe_event){.kind = LATHE_EVENT_PROMPT_TOKEN,
                               .token = c->sequence.tokens[j->scored.done],
                               .logprob = score->logprob,
                               .top = top_count_of(j) > 0 ? score->top : NULL,
                               .top_count = top_count_of(j)});
    }
    return true;
}

/* ---- Rows ---- */

sampling choice_sampling(const choice *c, int32_t position, int32_t *token_slots,
                         logit_adjustment *adjustments) {
    const lathe_request *request = c->job->request;
    const int32_t place[] = {c->index, position};
    const lathe_token *tokens = c->sequence.tokens;
    int32_t count = penalties_collect(request, tokens, position + 1, token_slots, adjustments);
    if (c->job->dry)
        count = dry_collect(c->job->dry, tokens, position + 1, token_slots, adjustments, count);
    return (sampling){.adjustments = adjustments,
                      .adjustment_count = count,
                      .temperature = request->temperature,
                      .temperature_last = request->temperature_last,
                      .top_k = request->top_k,
                      .top_p = request->top_p,
                      .min_p = request->min_p,
                      .draw = XXH3_64bits_withSeed(place, sizeof place, request->seed)};
}

step_output choice_ask(choice *c, int32_t position, const row_scratch *scratch) {
    const job *j = c->job;
    const lathe_request *request = j->request;
    if (j->kind == JOB_EMBED) return (step_output){.hidden = scratch->hidden};
    if (j->kind == JOB_LOGITS)
        return (step_output){.logits = j->logits + (int64_t)(position - j->first_logits) *
                                                       j->model->vocabulary};

    int32_t top_count = top_count_of(j);
    if (position + 1 < c->sequence.token_count)
        return (step_output){.want_logprob = true,
                             .target = c->sequence.tokens[position + 1],
                             .top_count = top_count};
    if (position + 1 == j->length_limit) return (step_output){0}; /* no room for a reply */
    logit_adjustment *adjustments = scratch->adjustments ? scratch->adjustments : c->adjustments;
    return (step_output){.sample = true,
                         .sampling =
                             choice_sampling(c, position, scratch->token_slots, adjustments),
                         .logits = c->sampler ? host_sampler_logits(c->sampler) : NULL,
                         .want_logprob = request->logprobs,
                         .top_count = request->logprobs ? top_count : 0};
}

static bool has_reply_mask(const choice *c) { return c->reply && reply_is_masked(c->reply); }

bool choice_is_masked(const choice *c) {
    const token_filter *filter = c->job->filter;
    return has_reply_mask(c) || (filter && token_filter_is_active(filter, reply_length(c)));
}

int32_t choice_fit_drafts(choice *c, const lathe_token *drafts, int32_t count) {
    if (c->sampler) return 0; /* it has room for one row of logits */
    return c->reply ? reply_fit_drafts(c->reply, drafts, count) : count;
}

int32_t choice_forced_tokens(choice *c, lathe_token *tokens, int32_t limit) {
    return c->reply ? reply_forced_tokens(c->reply, tokens, limit) : 0;
}

bool choice_mask(choice *c, const lathe_token *drafts, int32_t count, uint32_t *mask) {
    job *j = c->job;
    if (j->error.status) return false;
    if (!has_reply_mask(c))
        memset(mask, 0xff, (size_t)divide_up(j->model->vocabulary, 32) * sizeof *mask);
    else if (reply_mask(c->reply, drafts, count, mask, &j->error) != LATHE_OK)
        return false;
    /* Drafts lie in the sequence, just past its end. */
    if (j->filter)
        token_filter_narrow(j->filter, c->sequence.tokens + j->request->prompt_count,
                            reply_length(c) + count, mask);
    return !c->reply || reply_drop_fragments(c->reply, drafts, count, mask, &j->error) == LATHE_OK;
}

/* A control token adds no text, so a stop string that spells one is matched on the token itself. */
static const char *stop_spelled_by(const job *j, lathe_token token) {
    if (!tokenizer_is_control(j->model->tokenizer, token)) return NULL;
    size_t length;
    const char *bytes = lathe_token_bytes(j->model->tokenizer, token, &length);
    for (size_t i = 0; bytes && i < j->request->stop_count; i++) {
        const char *stop = j->request->stops[i];
        if (strlen(stop) == length && memcmp(stop, bytes, length) == 0) return stop;
    }
    return NULL;
}

bool job_stops_at(const job *j, lathe_token token) {
    if (j->filter) return token_filter_stops_at(j->filter, token);
    return !j->request->ignore_stop_tokens && tokenizer_is_stop(j->model->tokenizer, token);
}

static bool is_spelled_out(const job *j, lathe_token token) {
    const lathe_tokenizer *tokenizer = j->model->tokenizer;
    const lathe_request *request = j->request;
    if (request->control_text == LATHE_CONTROL_TEXT_ALL) return true;
    if (request->control_text == LATHE_CONTROL_TEXT_NONE ||
        !tokenizer_is_control(tokenizer, token) || tokenizer_is_stop(tokenizer, token))
        return false;
    size_t length;
    const char *bytes = lathe_token_bytes(tokenizer, token, &length);
    return reply_format_is_reasoning_marker(bytes, length);
}

static lathe_status decode(choice *c, lathe_token token, bool ends_reply) {
    job *j = c->job;
    bool is_models_stop = tokenizer_is_stop(j->model->tokenizer, token);
    bool has_text = !ends_reply || (j->request->include_stop && !is_models_stop);
    if (!c->reply) {
        c->decoder.spells_controls = is_spelled_out(j, token);
        if (has_text) text_decoder_push(&c->decoder, token, &c->unsent);
        return LATHE_OK;
    }
    /* A request's own stop token may be the one that closes a call. */
    if (!has_text && !is_models_stop && !reply_is_calling(c->reply)) return LATHE_OK;
    int32_t reasoned = c->reply->reasoning_tokens;
    TRY(reply_push(c->reply, token, &j->error));
    j->reasoning_tokens += c->reply->reasoning_tokens - reasoned;
    return LATHE_OK;
}

static bool may_stop_here(const choice *c) { return !c->reply || reply_may_stop_here(c->reply); }

static void receive_sample(choice *c, const step_output *output, const step_result *result) {
    job *j = c->job;
    lathe_token token = result->token;
    lathe_event event = token_event(LATHE_EVENT_TOKEN, token, output, result);
    bool is_overruled = c->reply && reply_overrules_stop(c->reply, token);
    bool is_stop = job_stops_at(j, token) && !is_overruled &&
                   (tokenizer_is_stop(j->model->tokenizer, token) || may_stop_here(c));
    j->generated_tokens++;
    if (decode(c, token, is_stop) != LATHE_OK) return;
    if (is_stop) {
        emit(c, &event);
        const lathe_tokenizer *tokenizer = j->model->tokenizer;
        bool is_unseen = tokenizer_is_stop(tokenizer, token) &&
                         (!tokenizer_is_control(tokenizer, token) || is_spelled_out(j, token));
        end_reply(c, LATHE_FINISH_STOP_TOKEN, NULL, is_unseen ? token : -1);
        return;
    }
    c->sequence.tokens[c->sequence.token_count++] = token;
    const char *in_text = emit_token(c, &event), *spelled = stop_spelled_by(j, token);
    if (in_text)
        end_at_stop_string(c, in_text);
    else if (spelled && !is_overruled && !is_too_short(c) && may_stop_here(c))
        end_reply(c, LATHE_FINISH_STOP_STRING, spelled, token);
    else
        end_if_full(c);
}

static void fail_not_finite(job *j, int32_t position) {
    error_set(&j->error, LATHE_ERROR_DEVICE,
              "the model gave NaN, or no token was allowed, at position %d: check the file and the "
              "device with `lathe verify`",
              position);
}

static bool allows_nothing(const job *j, const uint32_t *mask) {
    if (!j->filter || !mask) return false;
    for (int32_t i = 0; i < divide_up(j->model->vocabulary, 32); i++)
        if (mask[i]) return false;
    return true;
}

static void emit_score(const choice *c, float logit) {
    float score = c->job->model->traits->recipe.scores_by_logit ? logit : 1 / (1 + expf(-logit));
    emit(c, &(lathe_event){.kind = LATHE_EVENT_SCORE, .score = score, .logit = logit});
}

/* A decoder's embedding is always scaled to unit length, so the sum serves as its mean. */
static void pool(choice *c, int32_t position, const float *hidden) {
    job *j = c->job;
    int32_t width = j->model->width;
    for (int32_t i = 0; i < width; i++) j->embedding[i] += hidden[i];
    if (position + 1 < c->sequence.token_count) return;

    double squares = 0;
    for (int32_t i = 0; i < width; i++) squares += (double)j->embedding[i] * j->embedding[i];
    if (!isfinite(squares)) {
        fail_not_finite(j, position);
        return;
    }
    const model_recipe *recipe = &j->model->traits->recipe;
    if (recipe->pair) {
        emit_score(c, *j->embedding);
        finish(c);
        return;
    }
    double scale = recipe->keeps_length && !j->request->unit_length ? 1
                   : squares > 0                                    ? 1 / sqrt(squares)
                                                                    : 0;
    for (int32_t i = 0; i < width; i++) j->embedding[i] = (float)(j->embedding[i] * scale);
    emit(c, &(lathe_event){.kind = LATHE_EVENT_EMBEDDING, .embedding = j->embedding});
    finish(c);
}

void choice_receive(choice *c, int32_t position, const step_output *output,
                    const step_result *result) {
    job *j = c->job;
    bool is_last = position + 1 == c->sequence.token_count;
    if (is_last && j->prompt_done_at == 0) j->prompt_done_at = seconds_now();

    if (result->not_finite && allows_nothing(j, output->sampling.allowed)) {
        error_set(&j->error, LATHE_ERROR_ARGUMENT,
                  "no token can follow the reply's first %d: the allowed tokens, bad words or "
                  "min_tokens rule out all that it may have there; relax them",
                  reply_length(c));
    } else if (result->not_finite) {
        fail_not_finite(j, position);
    } else if (j->kind == JOB_EMBED) {
        pool(c, position, output->hidden);
    } else if (j->kind == JOB_LOGITS) {
        if (is_last) finish(c);
    } else if (!is_last) {
        lathe_event event = token_event(LATHE_EVENT_PROMPT_TOKEN, output->target, output, result);
        if (j->scores) score_cache_record(j->scores, &j->scored, result);
        emit(c, &event);
    } else if (output->sample) {
        step_result drawn = *result;
        if (c->sampler) host_sampler_draw(c->sampler, output, &drawn);
        receive_sample(c, output, &drawn);
    } else {
        end_if_full(c);
    }
}
