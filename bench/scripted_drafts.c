#include "scripted_drafts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/thread.h"

enum { MOST_NOTES = 8192, LARGEST_VOCABULARY = 1 << 20 };

struct draft_script draft_script;

typedef struct note {
    uint64_t draw;
    lathe_token token;
    int32_t position; /* of the row that drew it */
} note;

static note notes[MOST_NOTES];
static int32_t note_count, depth;
static const step *running;
static step watched;
static step_output watched_output;
static float watched_logits[LARGEST_VOCABULARY];
static double started_at;

static const note *find_note(uint64_t draw) {
    for (const note *n = notes; n < notes + note_count; n++)
        if (n->draw == draw) return n;
    return NULL;
}

static int32_t position_of(const step *s, int32_t row) {
    const step_sequence *rows = s->sequences;
    for (; row >= rows->token_count; rows++) row -= rows->token_count;
    return rows->position + row;
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    running = s;
    if (draft_script.watch && s->pass == PASS_DRAFT && s->output_count == 1) {
        watched = *s;
        watched_output = *s->outputs;
        watched_output.logits = watched_logits;
        watched.outputs = &watched_output;
        running = &watched;
    }
    started_at = seconds_now();
    return draft_script.real->submit(r, running, error);
}

static void note_tokens(const step *s, step_result *results) {
    draft_script.model_steps++;
    draft_script.model_rows += s->token_count;
    depth = 0;
    for (int32_t i = 0; i < s->output_count && note_count < MOST_NOTES; i++) {
        const step_output *output = &s->outputs[i];
        int32_t position = position_of(s, output->row);
        if (draft_script.text) results[i].token = draft_script.text[position + 1];
        if (output->sample && !find_note(output->sampling.draw))
            notes[note_count++] = (note){output->sampling.draw, results[i].token, position};
    }
}

static void swap_tokens(const step *s, step_result *results) {
    for (int32_t i = 0; i < s->output_count; i++) {
        uint64_t draw = s->outputs[i].sampling.draw;
        const note *right = find_note(draw);
        if (!right) continue;
        if (s == &watched) draft_script.watch(depth, right->position, *s->tokens, watched_logits);
        bool is_hit = (double)(draw % 1000) < 1000 * draft_script.acceptance;
        is_hit &= !draft_script.misses_off_shortlist || right->token < s->shortlist;
        results[i].token = is_hit ? right->token : right->token == 10 ? 11 : 10;
    }
    depth += s->output_count > 0;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    lathe_status status = draft_script.real->wait(r, results, error);
    if (status != LATHE_OK) return status;
    size_t kind = running->pass == PASS_MODEL ? (size_t)running->token_count : 0;
    if (running->output_count > 0 && kind < COUNT_OF(draft_script.seconds)) {
        draft_script.seconds[kind] += seconds_now() - started_at;
        draft_script.timed_steps[kind]++;
    }
    if (running->pass == PASS_MODEL)
        note_tokens(running, results);
    else
        swap_tokens(running, results);
    return LATHE_OK;
}

static double fake_seconds(void) { return (double)draft_script.model_steps; }

static void require(lathe_status status, const lathe_error *error) {
    if (status == LATHE_OK) return;
    fprintf(stderr, "%s\n", error->message);
    exit(1);
}

lathe_model *draft_script_load(const char *path, lathe_model_options options) {
    static backend wrapped;
    wrapped = *draft_script.real;
    wrapped.submit = submit;
    wrapped.wait = wait_for_step;
    options.size = sizeof options;
    options.no_lookup = true;
    lathe_error error = {.message = "out of memory"};
    lathe_model *model = calloc(1, sizeof *model);
    require(model ? LATHE_OK : LATHE_ERROR_MEMORY, &error);
    require(model_spec_open(&model->spec, MODEL_FILES_AT(path), &options, &error), &error);
    require(model_spec_add_head(&model->spec, &error), &error);
    if (draft_script.has_fake_clock) model->spec.step_clock = fake_seconds;
    require(model_prepare(model, &wrapped, &error), &error);
    return model;
}

void draft_script_run(lathe_model *model, lathe_request request, scripted_reply *reply) {
    lathe_error error;
    lathe_stream *stream = NULL;
    int32_t counts[SCRIPT_CHOICES] = {0};
    memset(reply, 0, sizeof *reply);
    request.ignore_stop_tokens = true;
    require(lathe_generate(model, &request, &stream, &error), &error);
    const lathe_event *event;
    while ((event = lathe_stream_next(stream, -1))->kind != LATHE_EVENT_END) {
        if (event->kind != LATHE_EVENT_TOKEN) continue;
        reply->tokens[event->choice][counts[event->choice]] = event->token;
        reply->logprobs[event->choice][counts[event->choice]++] = event->logprob;
    }
    if (event->error) require(event->error->status, event->error);
    reply->end = *event;
    lathe_stream_free(stream);
}
