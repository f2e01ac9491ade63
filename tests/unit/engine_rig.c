#include "engine_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/model.h"

/* The first layer's attention slides, and its feed-forward gives way to a convolution. */
static void redesign(plan *p, rig_design design) {
    p->window = design.window;
    p->is_recurrent = design.is_recurrent;
    for (op *o = p->ops; o < p->ops + p->op_count; o++) {
        if (o->layer == 0 && o->kind == OP_ATTENTION) o->attention.window = design.window;
        if (o->layer == 0 && o->kind == OP_GATED_FFN && design.is_recurrent)
            *o = (op){.kind = OP_CONVOLUTION, .width = o->width, .convolution.taps = 4};
    }
}

static lathe_model *load(rig_design design, lathe_model_options options, const char *pooling_mode) {
    char *folder = byte_model_write(pooling_mode ? pooling_mode : "lasttoken");
    options.size = sizeof options;
    options.draft = design.has_draft ? folder : NULL;
    lathe_model *model = calloc(1, sizeof *model);
    if (!model) abort();
    lathe_error error;
    lathe_status status = model_spec_open(&model->spec, MODEL_FILES_AT(folder), &options, &error);
    if (status == LATHE_OK) {
        redesign(model->spec.plan, design);
        model->spec.step_clock = fake_seconds;
        fake_runs_ahead = design.runs_ahead;
        fake_exact_tokens = design.exact_tokens;
        status = model_prepare(model, &fake_backend, &error);
    }
    byte_model_remove(folder);
    if (status != LATHE_OK) fail_msg("%s", error.message);
    return model;
}

lathe_model *rig_load(lathe_model_options options, const char *pooling_mode) {
    options.no_lookup = true;
    return load((rig_design){0}, options, pooling_mode);
}

lathe_model *rig_load_design(rig_design design, lathe_model_options options) {
    return load(design, options, NULL);
}

lathe_activity rig_activity(const lathe_model *model) {
    lathe_activity load = {.size = sizeof load};
    lathe_model_activity(model, &load);
    return load;
}

void rig_free(lathe_model *model) {
    /* Once this has been through, the engine has seen every earlier cancellation. */
    fake_allow_steps(-1);
    lathe_request last = rig_request(model, (lathe_token[]){1}, 1, 1);
    rig_run(model, &last);
    lathe_activity load = rig_activity(model);
    assert_int_equal(load.blocks_in_use + load.window_blocks_in_use + load.running + load.waiting,
                     0);
    lathe_model_free(model);
}

void rig_fill(lathe_token *tokens, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) tokens[i] = (lathe_token)random_below(&seed, 256);
}

lathe_request rig_request(const lathe_model *model, const lathe_token *prompt, size_t count,
                          int32_t max_tokens) {
    lathe_request request;
    lathe_request_init(model, &request, sizeof request);
    request.prompt = prompt;
    request.prompt_count = count;
    request.max_tokens = max_tokens;
    request.temperature = 0;
    return request;
}

lathe_stream *rig_start(lathe_model *model, const lathe_request *request) {
    lathe_stream *stream = NULL;
    lathe_error error;
    if (lathe_generate(model, request, &stream, &error)) fail_msg("%s", error.message);
    return stream;
}

void rig_drain(lathe_stream *stream, rig_result *result) {
    memset(result, 0, sizeof *result);
    result->error = (lathe_error){LATHE_ERROR_BUSY, "the stream stalled"};
    for (const lathe_event *event; (event = lathe_stream_next(stream, 60000));) {
        rig_reply *reply = &result->choices[event->choice];
        strncat(reply->text, event->text, sizeof reply->text - 1 - strlen(reply->text));
        if (event->kind == LATHE_EVENT_TOKEN) reply->tokens[reply->count++] = event->token;
        if (event->kind == LATHE_EVENT_CHOICE_END) reply->finish = event->finish;
        if (event->stop_string)
            snprintf(reply->stop_string, sizeof reply->stop_string, "%s", event->stop_string);
        if (event->kind != LATHE_EVENT_END) continue;
        result->end = *event;
        result->error = event->error ? *event->error : (lathe_error){0};
    }
    lathe_stream_free(stream);
}

const rig_result *rig_run(lathe_model *model, const lathe_request *request) {
    static rig_result result;
    rig_drain(rig_start(model, request), &result);
    assert_string_equal(result.error.message, "");
    return &result;
}

bool rig_is_right(const lathe_request *request, const rig_reply *reply) {
    lathe_token tokens[RIG_LONGEST_PROMPT + BYTE_MODEL_CONTEXT];
    float logits[BYTE_MODEL_VOCABULARY];
    int32_t count = (int32_t)request->prompt_count;
    memcpy(tokens, request->prompt, request->prompt_count * sizeof *tokens);
    for (int32_t i = 0; i < reply->count; i++) {
        fake_expect(tokens, count, logits, NULL);
        for (int32_t other = 0; other < BYTE_MODEL_VOCABULARY; other++)
            if (logits[other] > logits[reply->tokens[i]]) return false;
        tokens[count++] = reply->tokens[i];
    }
    return reply->count == request->max_tokens;
}
