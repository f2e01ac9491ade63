#include "server/generation.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/vectors.h"
#include "server/infill_files.h"
#include "server/metrics.h"
#include "server/models/model_pool.h"
#include "server/recipe_inputs.h"
#include "server/truncation.h"

/* More events than this at once are left to the handler, so that no request holds up the loop. */
enum { MOST_RELAYED_EVENTS = 64 };

/* ---- Submitting ---- */

static bool can_reason(const generation *g) {
    return task_is_chat(g->task) && lathe_chat_abilities(g->tokenizer) & LATHE_CHAT_REASONS;
}

static bool echoes_scores(const task *t) { return t->echo && t->logprobs; }

/* The dialect's defaults, then the model's own settings, its manifest's, and the task's. */
lathe_request generation_settings(const generation *g) {
    const task *t = g->task;
    lathe_request r;
    lathe_request_init(g->model, &r, sizeof r);
    sampling_layer_apply(&t->defaults, &r);
    lathe_request_recommend(g->model, &r);
    if (hub_apply_parameters(&g->named.source, &r, NULL)) problem_out_of_memory(&g->x->problem);
    sampling_layer_apply(&t->sampling, &r);
    r.temperature_last = t->temperature_last;
    if (!isnan(t->max_tokens)) r.max_tokens = (int32_t)t->max_tokens;
    if (t->has_seed) r.seed = t->seed;
    return r;
}

static lathe_request request_for(const generation *g, const prompt *input) {
    const task *t = g->task;
    lathe_request r = generation_settings(g);
    r.no_prefix_reuse = t->no_prefix_reuse;
    if (t->stop_count) r.stops = t->stops, r.stop_count = t->stop_count;
    r.prompt = prompt_tokens(input);
    r.prompt_count = prompt_length(input);
    if (input->input) lathe_request_set_input(&r, input->input);
    r.choices = t->choices;
    r.biases = (const lathe_logit_bias *)t->biases.data;
    r.bias_count = t->biases.length / sizeof *r.biases;
    r.ignore_stop_tokens = t->ignore_stop_tokens;
    r.stop_tokens = (const lathe_token *)t->stop_tokens.data;
    r.stop_token_count = t->stop_tokens.length / sizeof *r.stop_tokens;
    r.allowed_tokens = (const lathe_token *)t->allowed_tokens.data;
    r.allowed_token_count = t->allowed_tokens.length / sizeof *r.allowed_tokens;
    r.bad_words = (const char *const *)t->bad_words.data;
    r.bad_word_count = t->bad_words.length / sizeof *r.bad_words;
    r.dry_breakers = (const char *const *)t->dry_breakers.data;
    r.dry_breaker_count = t->dry_breakers.length / sizeof *r.dry_breakers;
    r.min_tokens = t->min_tokens;
    r.include_stop = t->include_stop;
    r.control_text = t->control_text;
    r.logprobs = t->logprobs;
    r.prompt_logprobs = t->prompt_logprobs || echoes_scores(t);
    r.top_logprobs = (int32_t)max64(t->top_logprobs, t->top_prompt_logprobs);
    r.chat = input->chat.data;
    r.tool_choice = t->chat.tool_choice;
    r.tool_name = t->chat.tool_name;
    r.no_parallel_calls = t->chat.no_parallel_calls;
    r.reasoning_budget = can_reason(g) ? t->chat.reasoning_budget : 0;
    r.schema = t->schema;
    r.regex = t->regex.data;
    r.grammar = t->grammar;
    r.cache_owner = g->cache_owner;
    r.batch = g->prompt_count > 1 ? (intptr_t)g->x : 0;
    r.notify = exchange_notify;
    r.notify_context = g->x;
    return r;
}

static int64_t count_characters(const char *bytes, size_t length) {
    int64_t count = 0;
    for (size_t i = 0; i < length; i++) count += (bytes[i] & 0xc0) != 0x80;
    return count;
}

static void add_score(const generation *g, reply *r, const lathe_event *event) {
    score_list_add(&r->scores, event, g->task->top_logprobs, r->characters);
    size_t length;
    const char *bytes = lathe_token_bytes(g->tokenizer, event->token, &length);
    if (bytes) r->characters += count_characters(bytes, length);
}

static reply *replies_to(const generation *g, size_t prompt_index) {
    return g->replies + prompt_index * (size_t)g->task->choices;
}

static bool echo_prompt(generation *g, size_t index) {
    const prompt *input = &g->prompts[index];
    char *decoded = NULL;
    size_t length = (size_t)json_object_get_string_len(input->text);
    lathe_error error;
    if (!input->text && lathe_detokenize(g->tokenizer, prompt_tokens(input), prompt_length(input),
                                         &decoded, &length, &error) != LATHE_OK)
        return problem_from_error(&g->x->problem, g->task->input_field, &error);
    const char *text = decoded ? decoded : json_object_get_string(input->text);
    int64_t characters = count_characters(text, length);
    lathe_event first = {.token = prompt_tokens(input)[0], .logprob = NAN};
    for (reply *r = replies_to(g, index); r < replies_to(g, index + 1); r++) {
        parts_append(&r->parts, PART_TEXT, text, length);
        r->echoed_characters = characters;
        if (g->task->logprobs) add_score(g, r, &first);
    }
    lathe_free(decoded);
    return true;
}

static lathe_status submit(generation *g, running_prompt *slot, lathe_error *error) {
    lathe_request request = request_for(g, &g->prompts[slot->index]);
    if (g->x->problem.status) return FAIL_MEMORY(error);
    slot->lacks_room = false;
    slot->submitted_at = seconds_now();
    if (g->task->query) return lathe_rerank(g->model, &request, &slot->stream, error);
    return (g->task->embed ? lathe_embed : lathe_generate)(g->model, &request, &slot->stream,
                                                           error);
}

/* An idle model gives up its memory to a prompt that is within this one's context. */
static bool submit_again(generation *g) {
    lathe_error error = g->shortage;
    g->shortage.status = LATHE_OK;
    for (running_prompt *each = g->running; each < g->running + g->window; each++)
        if (each->lacks_room && (!model_pool_unload_idle(g->x->service->pool, each->submitted_at) ||
                                 submit(g, each, &error) != LATHE_OK))
            return problem_from_error(&g->x->problem, NULL, &error);
    return true;
}

static bool fill_window(generation *g) {
    if (g->shortage.status && !submit_again(g)) return false;
    int64_t slots = max64(g->window / g->task->choices, 1);
    for (int i = 0; i < slots && g->submitted < g->prompt_count; i++) {
        if (g->running[i].stream) continue;
        g->running[i] = (running_prompt){.index = g->submitted};
        lathe_error error;
        lathe_status status = submit(g, &g->running[i], &error);
        /* One of our own will end and free a place. */
        if (status == LATHE_ERROR_BUSY && g->submitted > g->completed) return true;
        if (status != LATHE_OK)
            return task_fail(g->task, status == LATHE_ERROR_CONTEXT ? g->task->input_field : NULL,
                             &error, &g->x->problem);
        g->submitted++;
        if (g->task->echo && !echo_prompt(g, g->running[i].index)) return false;
    }
    return true;
}

/* ---- Events ---- */

static void count_usage(generation *g, running_prompt *from, const lathe_event *event) {
    usage now = {.prompt_tokens = event->prompt_tokens,
                 .cached_tokens = event->cached_tokens,
                 .generated_tokens = event->generated_tokens,
                 .reasoning_tokens = event->reasoning_tokens,
                 .prompt_seconds = event->prompt_seconds,
                 .generation_seconds = event->generation_seconds};
    long long prompts = now.prompt_tokens - from->counted.prompt_tokens;
    long long cached = now.cached_tokens - from->counted.cached_tokens;
    long long generated = now.generated_tokens - from->counted.generated_tokens;
    metrics_count_tokens(g->x->service->metrics, prompts, cached, generated);
    g->usage.prompt_tokens += prompts;
    g->usage.cached_tokens += cached;
    g->usage.generated_tokens += generated;
    g->usage.reasoning_tokens += now.reasoning_tokens - from->counted.reasoning_tokens;
    g->usage.prompt_seconds += now.prompt_seconds - from->counted.prompt_seconds;
    g->usage.generation_seconds += now.generation_seconds - from->counted.generation_seconds;
    from->counted = now;
}

static void time_token(generation *g, reply *r) {
    metrics *m = g->x->service->metrics;
    double now = seconds_now();
    double *first = &g->x->work.first_token_seconds;
    if (*first == 0) metrics_observe(m, TIMING_FIRST_TOKEN, *first = now - g->x->arrived);
    if (r->tokens.length) metrics_observe(m, TIMING_BETWEEN_TOKENS, now - r->last_token_time);
    r->last_token_time = now;
}

static void take_prompt_token(generation *g, size_t index, const lathe_event *event) {
    const task *t = g->task;
    for (int i = 0; echoes_scores(t) && i < t->choices; i++)
        add_score(g, replies_to(g, index) + i, event);
    if (!t->prompt_logprobs) return;
    score_list_add(&g->prompt_scores[index], event, t->top_prompt_logprobs, 0);
    if (score_list_failed(&g->prompt_scores[index])) problem_out_of_memory(&g->x->problem);
}

static void take_token(generation *g, reply *r, const lathe_event *event) {
    time_token(g, r);
    /* An echoed prompt's tokens may spell more than its text, such as a BOS. */
    if (!r->tokens.length) r->characters = r->echoed_characters;
    if (g->task->logprobs) add_score(g, r, event);
    buffer_append(&r->tokens, &event->token, sizeof event->token);
    size_t length = event->text_length;
    r->ended =
        line_limits_end(&g->task->lines, &r->line, event->text, &length, event->generation_seconds);
    parts_append(&r->parts, PART_TEXT, event->text, length);
    if (!r->ended) return;
    parts_end(&r->parts);
    r->finish = LATHE_FINISH_LENGTH;
}

/* The event's own copy dies with its stream. */
static const char *find_stop(const generation *g, const char *matched) {
    for (size_t i = 0; matched && i < g->task->stop_count; i++)
        if (!strcmp(g->task->stops[i], matched)) return g->task->stops[i];
    return NULL;
}

static void take_choice_end(const generation *g, reply *r, const lathe_event *event) {
    parts_append(&r->parts, PART_TEXT, event->text, event->text_length);
    parts_end(&r->parts);
    r->ended = true;
    r->finish = event->finish;
    r->stop_string = find_stop(g, event->stop_string);
}

static void take_embedding(const generation *g, reply *r, const float *values) {
    int count = g->task->dimensions ? g->task->dimensions : lathe_model_describe(g->model)->width;
    buffer_append(&r->embedding, values, (size_t)count * sizeof *values);
    if (!r->embedding.failed && (g->task->dimensions || !g->task->keeps_length))
        vector_normalise((float *)r->embedding.data, count);
}

static void name_input(const generation *g, size_t index, char field[FIELD_NAME_SIZE]) {
    snprintf(field, FIELD_NAME_SIZE, g->prompt_count > 1 ? "%s[%zu]" : "%s", g->task->input_field,
             index);
}

static void take_end(generation *g, running_prompt *from, const lathe_event *event) {
    metrics *m = g->x->service->metrics;
    if (event->error && event->error->status == LATHE_ERROR_MEMORY && event->prompt_seconds == 0) {
        from->lacks_room = true;
        g->shortage = *event->error;
    } else {
        char field[FIELD_NAME_SIZE];
        name_input(g, from->index, field);
        if (event->error)
            problem_from_error(&g->x->problem, g->task->embed ? field : NULL, event->error);
        metrics_observe(m, TIMING_QUEUE, event->queue_seconds);
        g->x->work.queue_seconds = fmax(g->x->work.queue_seconds, event->queue_seconds);
        if (++g->completed == g->prompt_count)
            metrics_observe(m, TIMING_REQUEST, seconds_now() - g->x->arrived);
    }
    lathe_stream_free(from->stream);
    from->stream = NULL;
}

/* Whether the task's limits on lines have ended all of a prompt's replies that the engine has not.
 */
static bool is_cut_short(const generation *g, size_t index) {
    if (!g->task->lines.least_indent && g->task->lines.seconds == 0) return false;
    for (const reply *r = replies_to(g, index); r < replies_to(g, index + 1); r++)
        if (!r->ended) return false;
    return true;
}

/* Returns the reply that has news from the event, if any. */
static reply *take_event(generation *g, running_prompt *from, const lathe_event *event) {
    count_usage(g, from, event);
    reply *r = replies_to(g, from->index) + event->choice;
    if (r->ended && event->kind != LATHE_EVENT_END) return NULL;
    r->usage = from->counted;
    switch (event->kind) {
    case LATHE_EVENT_PROMPT_TOKEN: take_prompt_token(g, from->index, event); return NULL;
    case LATHE_EVENT_END: take_end(g, from, event); return NULL;
    case LATHE_EVENT_TOKEN: take_token(g, r, event); break;
    case LATHE_EVENT_CHOICE_END: take_choice_end(g, r, event); break;
    case LATHE_EVENT_EMBEDDING: take_embedding(g, r, event->embedding); break;
    case LATHE_EVENT_REASONING:
        parts_append(&r->parts, PART_REASONING, event->text, event->text_length);
        break;
    case LATHE_EVENT_CALL_START: parts_start_call(&r->parts, event->text, event->call); break;
    case LATHE_EVENT_ARGUMENTS:
        parts_append(&r->parts, PART_CALL, event->text, event->text_length);
        break;
    case LATHE_EVENT_CALL_END: parts_complete_call(&r->parts); break;
    case LATHE_EVENT_SCORE: r->score = event->score, r->logit = event->logit; break;
    }
    if (r->parts.failed || score_list_failed(&r->scores) || r->tokens.failed || r->embedding.failed)
        problem_out_of_memory(&g->x->problem);
    if (is_cut_short(g, from->index)) take_end(g, from, event);
    return r->parts.has_news || score_count(&r->scores) || r->ended || !r->shown ? r : NULL;
}

/* Looks at each stream in turn, so that a fast one cannot starve the others. */
static const lathe_event *poll_streams(generation *g, running_prompt **from) {
    size_t slots = (size_t)min64((int64_t)g->prompt_count, g->window);
    for (size_t i = 0; i < slots; i++) {
        *from = &g->running[g->next_slot++ % slots];
        const lathe_event *event = (*from)->stream ? lathe_stream_next((*from)->stream, 0) : NULL;
        if (event) return event;
    }
    return NULL;
}

/* Returns whether it wrote the reply, which may be NULL. */
static bool show(generation *g, reply *r) {
    if (!r || !g->writer || g->x->problem.status) return false;
    g->writer(g, r, g->writer_context);
    r->shown = true;
    r->shown_token_bytes = r->tokens.length;
    parts_mark_shown(&r->parts);
    score_list_clear(&r->scores);
    return true;
}

/* An exchange_relay. What follows the end of a prompt's stream may block, so is the handler's. */
static bool relay_events(void *context) {
    generation *g = context;
    size_t completed = g->completed;
    for (int i = 0; i < MOST_RELAYED_EVENTS; i++) {
        running_prompt *from;
        const lathe_event *event = poll_streams(g, &from);
        if (!event) return true;
        show(g, take_event(g, from, event));
        if (g->completed > completed || g->shortage.status || g->x->problem.status) break;
    }
    return false;
}

/* A stream's opening may repeat much of the request, and scores take long to write. */
static bool is_quick_to_show(const generation *g) {
    return !g->writer || (g->x->streaming && !g->task->echo && !g->task->logprobs);
}

static bool is_heartbeat_due(const generation *g) {
    return g->writer && seconds_now() - g->x->flushed >= LIMIT_QUIET_SECONDS;
}

bool generation_finish(generation *g) {
    exchange *x = g->x;
    reply heartbeat = {.is_heartbeat = true};
    while (!x->problem.status && g->completed < g->prompt_count && exchange_is_wanted(x) &&
           fill_window(g)) {
        running_prompt *from;
        const lathe_event *event = poll_streams(g, &from);
        if (!event && !is_heartbeat_due(g))
            exchange_wait(x, is_quick_to_show(g) ? relay_events : NULL, g);
        else if (show(g, event ? take_event(g, from, event) : &heartbeat))
            exchange_flush(x);
    }
    return !x->problem.status;
}

void generation_stream(generation *g, generation_writer *writer, void *context) {
    g->writer = writer;
    g->writer_context = context;
    generation_finish(g);
}

/* ---- Setting up ---- */

static bool is_wanted(void *context) { return exchange_is_wanted(context); }

static bool acquire_model(generation *g) {
    exchange *x = g->x;
    if (!catalog_find(x->service->options, g->task->model, &g->named, &x->problem)) return false;
    lathe_error error;
    double start = seconds_now();
    if (model_pool_acquire(x->service->pool, &g->named, is_wanted, x, &g->model, &error) !=
        LATHE_OK) {
        error_prefix(&error, "cannot load %s", g->named.source.name);
        return problem_from_error(&x->problem, "model", &error);
    }
    x->model = g->model;
    g->usage.load_seconds = seconds_now() - start;
    g->tokenizer = lathe_model_tokenizer(g->model);
    return true;
}

static bool check_purpose(generation *g) {
    const task *t = g->task;
    lathe_recipe recipe = {.size = sizeof recipe};
    lathe_model_recipe(g->model, &recipe);
    g->window = recipe.is_encoder ? ENCODER_WINDOW : GENERATION_WINDOW;
    bool only_loads = !t->query && !task_is_chat(t) && !task_prompt_count(t);
    if (only_loads || t->only_tokenizes ||
        (t->query   ? recipe.can_rerank
         : t->embed ? recipe.can_embed
                    : recipe.can_generate))
        return true;
    return problem_set(
        &g->x->problem, STATUS_BAD_REQUEST, "model", "%s cannot %s: it is %s", g->named.source.name,
        t->query   ? "rerank"
        : t->embed ? "embed"
                   : "chat or complete text",
        recipe.can_rerank     ? "a reranker, for /v1/rerank"
        : recipe.can_generate ? "a language model, with no head that scores a document"
                              : "an embedding model, for /v1/embeddings or /api/embed");
}

static bool check_against_model(generation *g) {
    const task *t = g->task;
    const lathe_model_info *info = lathe_model_describe(g->model);
    if (t->dimensions > info->width)
        return problem_set(&g->x->problem, STATUS_BAD_REQUEST, "dimensions",
                           "must be at most %d, the model's width", info->width);
    const lathe_logit_bias *biases = (const lathe_logit_bias *)t->biases.data;
    for (size_t i = 0; i < t->biases.length / sizeof *biases; i++)
        if (biases[i].token >= info->vocabulary)
            return problem_set(&g->x->problem, STATUS_BAD_REQUEST, "logit_bias",
                               "%d is not a token id from 0 to %d", biases[i].token,
                               info->vocabulary - 1);
    return true;
}

/* `bound` is "" or "over ". */
static bool refuse_length(generation *g, const char *field, const char *bound, size_t length) {
    lathe_error error;
    error_set(&error, LATHE_ERROR_CONTEXT,
              "the prompt is too long: it has %s%zu tokens, and the maximum context length is "
              "%d tokens, reply included; shorten it, or serve with a larger --context",
              bound, length, lathe_model_describe(g->model)->context);
    return problem_from_error(&g->x->problem, field, &error);
}

static bool build_prompt(generation *g, size_t index) {
    const task *t = g->task;
    problem *p = &g->x->problem;
    prompt *built = &g->prompts[index];
    json_object *input = task_is_chat(t) ? NULL : task_prompts(t)[index];
    size_t context = (size_t)lathe_model_describe(g->model)->context;
    char field[FIELD_NAME_SIZE];
    name_input(g, index, field);
    if (recipe_inputs_apply(t, g->model, input)) {
        if (!recipe_inputs_build(built, t, g->model, input, field, p)) return false;
        g->usage.truncated_tokens += (long long)built->input->cut_count;
        return true;
    }

    const lathe_model_files *files = g->named.source.files;
    long long *dropped = &g->usage.truncated_items;
    if (task_is_chat(t) && t->truncate && !t->only_tokenizes) {
        if (!truncation_build_prompt(built, t, g->model, files, dropped, p)) return false;
        if (!prompt_length(built)) return refuse_length(g, field, "over ", context);
    } else {
        if (task_is_chat(t) && !prompt_write_chat(built, t, g->model, files, p)) return false;
        if (t->only_renders) return true;
        if (!t->only_tokenizes && !t->truncate && prompt_is_far_too_long(built, t, g->model, input))
            return refuse_length(g, field, "over ", context);
        bool is_built = task_is_chat(t) ? prompt_from_messages(built, t, g->model, p)
                                        : prompt_from_input(built, t, g->model, input, p);
        if (!is_built || t->only_tokenizes) return is_built;
        if (t->names_files && !infill_files_add(built, t, g->model, dropped, p)) return false;
    }

    size_t length = prompt_length(built);
    size_t room = context - (!t->embed && t->max_tokens != 0); /* a reply needs a token's worth */
    if (!length) return problem_set(p, STATUS_BAD_REQUEST, field, "is empty");
    if (length <= room && *t->shortening_field && length > (size_t)t->shortens_above)
        return problem_set(p, STATUS_BAD_REQUEST, t->shortening_field,
                           "the prompt has %zu tokens, and lathe does not shorten it to %d; raise "
                           "this, leave it out, or send fewer",
                           length, t->shortens_above);
    if (length <= room) return true;
    if (!t->truncate || task_is_chat(t)) return refuse_length(g, field, "", length);
    prompt_truncate(built, g->model, room);
    g->usage.truncated_tokens += (long long)(length - room);
    return true;
}

/* Each reply may repeat its prompt, so a small request could ask for a vast response. */
static bool check_repetition(const task *t, size_t tokens, problem *p) {
    if ((t->echo || t->repeats_prompts) && tokens > LIMIT_ECHOED)
        return problem_set(p, STATUS_BAD_REQUEST, t->echo ? "echo" : t->input_field,
                           "would repeat %zu tokens, and the limit is %d a request", tokens,
                           LIMIT_ECHOED);
    size_t scores = echoes_scores(t) ? tokens * (size_t)(1 + t->top_logprobs) : 0;
    if (t->prompt_logprobs) scores += tokens * (size_t)(1 + t->top_prompt_logprobs);
    return scores <= LIMIT_PROMPT_SCORES ||
           problem_set(p, STATUS_BAD_REQUEST, t->prompt_logprobs ? "prompt_logprobs" : "logprobs",
                       "would give %zu log-probabilities of prompts, and the limit is %d a "
                       "request; ask for fewer alternatives, prompts or choices",
                       scores, LIMIT_PROMPT_SCORES);
}

static bool build_prompts(generation *g) {
    const task *t = g->task;
    problem *p = &g->x->problem;
    size_t count = task_is_chat(t) ? 1 : task_prompt_count(t);
    if (!count) return true;
    g->prompts = calloc(count, sizeof *g->prompts);
    g->replies = calloc(count * (size_t)t->choices, sizeof *g->replies);
    g->prompt_scores = calloc(count, sizeof *g->prompt_scores);
    if (!g->prompts || !g->replies || !g->prompt_scores) return problem_out_of_memory(p);
    g->prompt_count = count;
    g->reply_count = count * (size_t)t->choices;
    for (size_t i = 0; i < g->reply_count; i++) g->replies[i].index = (int)i;

    if (t->chat.reasoning_field[0] && !can_reason(g))
        field_ignore(&g->x->body, t->chat.reasoning_field);
    if (t->embed) recipe_inputs_prepare(g->prompts, t, g->model);
    size_t tokens = 0;
    for (size_t i = 0; i < count; i++) {
        if (!build_prompt(g, i)) return false;
        tokens += prompt_length(&g->prompts[i]);
    }
    return check_repetition(t, tokens * (size_t)t->choices, p);
}

/* As in Ollama, a model without a template continues the prompt. */
static bool settle_input(generation *g, task *t) {
    if (!t->bare_prompt || lathe_chat_template(g->tokenizer)) return true;
    if (chat_input_count(&t->chat) > 1) field_ignore(&g->x->body, "system");
    chat_input_free(&t->chat);
    buffer_append(&t->prompts, (const void *)&t->bare_prompt, sizeof(json_object *));
    return !t->prompts.failed || problem_out_of_memory(&g->x->problem);
}

static bool settle_biases(generation *g, task *t) {
    const text_bias *all = (const text_bias *)t->text_biases.data;
    for (size_t i = 0; i < t->text_biases.length / sizeof *all; i++) {
        lathe_token *tokens;
        size_t count;
        lathe_error error;
        if (lathe_tokenize(g->tokenizer, all[i].text, strlen(all[i].text), 0, &tokens, &count,
                           &error) != LATHE_OK)
            return problem_from_error(&g->x->problem, "logit_bias", &error);
        for (size_t k = 0; k < count; k++)
            buffer_append(&t->biases, &(lathe_logit_bias){tokens[k], all[i].bias},
                          sizeof(lathe_logit_bias));
        lathe_free(tokens);
    }
    return !t->biases.failed || problem_out_of_memory(&g->x->problem);
}

static bool choose_id(generation *g) {
    return random_id(g->id) ||
           problem_set(&g->x->problem, STATUS_INTERNAL, NULL, "there are no random numbers");
}

static void generation_free(generation *g) {
    for (int i = 0; i < g->window; i++) lathe_stream_free(g->running[i].stream);
    if (g->model) model_pool_release(g->x->service->pool, g->model, g->task->keep_alive_seconds);
    for (size_t i = 0; i < g->prompt_count; i++) {
        buffer_free(&g->prompts[i].tokens);
        buffer_free(&g->prompts[i].chat);
        lathe_free(g->prompts[i].input);
        score_list_free(&g->prompt_scores[i]);
    }
    for (size_t i = 0; i < g->reply_count; i++) {
        parts_free(&g->replies[i].parts);
        score_list_free(&g->replies[i].scores);
        buffer_free(&g->replies[i].embedding);
        buffer_free(&g->replies[i].tokens);
    }
    free(g->prompts);
    free(g->prompt_scores);
    free(g->replies);
    catalog_model_free(&g->named);
}

static void note_work(const generation *g) {
    request_work *work = &g->x->work;
    snprintf(work->model, sizeof work->model, "%s", g->named.source.name);
    work->usage = g->usage;
    if (!g->reply_count || !g->replies->ended || g->task->embed) return;
    work->finish = reply_was_cut(g->replies) ? "length" : "stop";
}

void generation_run(exchange *x, task *t, void (*respond)(generation *g)) {
    generation g = {.x = x, .task = t, .created = time(NULL)};
    g.cache_owner = client_cache_owner(x->client, &x->body, x->service->options->share_prefixes);
    if (!x->problem.status) {
        fields_list_unread(&x->body);
        if (choose_id(&g) && acquire_model(&g) && check_purpose(&g) && check_against_model(&g) &&
            settle_input(&g, t) && settle_biases(&g, t) && build_prompts(&g))
            respond(&g);
    }
    note_work(&g);
    generation_free(&g);
    task_free(t);
}
