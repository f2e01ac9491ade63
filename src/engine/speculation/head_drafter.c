#include "engine/speculation/head_drafter.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "engine/speculation/shortlist.h"
#include "plan/totals.h"

/* 0 for a head with a vocabulary of its own, which is a shortlist already. */
static float price_of_logits(const plan *p) {
    const op *last = &p->ops[p->draft.logits];
    if (last->kind != OP_LINEAR) return 0;
    return (float)weight_bytes(&last->linear.matrix) / (float)plan_totals_of(p).multiplied.bytes;
}

bool head_drafter_init(head_drafter *h, const executor *model, const plan *p,
                       const scheduler_limits *limits, double (*step_clock)(void)) {
    if (!p || !plan_has_head(p)) return true;
    int32_t width = p->ops[p->features].width;
    size_t row_bytes = (size_t)width * sizeof(float);
    *h = (head_drafter){.model = model,
                        .plan = p,
                        .step_clock = step_clock,
                        .width = width,
                        .logits_price = price_of_logits(p),
                        .tokens = calloc((size_t)limits->max_tokens, sizeof *h->tokens),
                        .features = calloc((size_t)limits->max_outputs, row_bytes),
                        .rows = calloc(DRAFTER_MAX_REPLIES, row_bytes),
                        .expected = calloc(DRAFTER_MAX_REPLIES, row_bytes)};
    return draft_sampler_init(&h->sampler, model->vocabulary, model->vocabulary) && h->tokens &&
           h->features && h->rows && h->expected;
}

void head_drafter_free(head_drafter *h) {
    draft_sampler_free(&h->sampler);
    free(h->tokens);
    free(h->features);
    free(h->rows);
    free(h->expected);
}

static float *row_of(const head_drafter *h, float *rows, int64_t index) {
    return rows + index * h->width;
}

static void copy_row(const head_drafter *h, float *to, const float *from) {
    memcpy(to, from, (size_t)h->width * sizeof *to);
}

float *head_drafter_features(const head_drafter *h, const scheduler *s, int32_t index) {
    return h->model && s->turn_count <= DRAFTER_MAX_REPLIES ? row_of(h, h->features, index) : NULL;
}

void head_drafter_remember(const head_drafter *h, choice *c, int32_t position,
                           const float *features) {
    copy_row(h, c->drafting.features, features);
    c->drafting.features_end = position + 1;
}

static lathe_status run(const head_drafter *h, step *s, step_result *results, lathe_error *error) {
    s->pass = PASS_DRAFT;
    s->tokens = h->tokens;
    TRY(h->model->backend->submit(h->model->runner, s, error));
    return h->model->backend->wait(h->model->runner, results, error);
}

/* A step of more replies than it drafts for leaves a gap in its cache, which can only make later
 * draft tokens less likely to be right. Prompts leave none, as other requests share them. */
bool head_drafter_rests(const scheduler *s) {
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++)
        if (sequence_pending(t->sequence) > 1) return false;
    return s->turn_count > DRAFTER_MAX_REPLIES;
}

/* What the model drew is the next token of every row that will be kept, rejections included. */
lathe_status head_drafter_follow(head_drafter *h, const scheduler *s, lathe_error *error) {
    if (!h->model || !plan_head_has_cache(h->plan) || head_drafter_rests(s)) return LATHE_OK;
    step same_rows = {.sequences = h->model->sequences, .sequence_count = s->turn_count};
    int32_t output = 0;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++) {
        const sequence *rows = t->sequence;
        for (int32_t position = rows->computed; position < turn_end(t); position++) {
            lathe_token next = 0;
            if (position + 1 < rows->token_count)
                next = rows->tokens[position + 1];
            else if (h->model->outputs[output].sample && !h->model->results[output].not_finite)
                next = h->model->results[output].token;
            h->tokens[same_rows.token_count++] = next;
            output += position >= rows->outputs_from;
        }
    }
    return run(h, &same_rows, NULL, error);
}

/* A head without a cache stays at the model's last position for all its draft tokens. */
static step_sequence next_row_of(const head_drafter *h, const draft_order *order) {
    const sequence *s = &order->reply->sequence;
    return (step_sequence){.token_count = 1,
                           .position =
                               s->computed - 1 + (plan_head_has_cache(h->plan) ? order->made : 0),
                           .blocks = s->blocks,
                           .window_blocks = s->window_blocks,
                           .is_long = s->is_long};
}

/* Makes one more draft token for each order, and leaves listed those that want another. */
static lathe_status draft_once(head_drafter *h, draft_order **open, int32_t *count,
                               lathe_error *error) {
    step_sequence sequences[DRAFTER_MAX_REPLIES];
    step_output outputs[DRAFTER_MAX_REPLIES];
    step_result results[DRAFTER_MAX_REPLIES];
    step s = {.rows = h->rows, .sequences = sequences, .outputs = outputs};
    int32_t rows = s.token_count = s.sequence_count = s.output_count = *count;
    double start = h->step_clock();
    for (int32_t i = 0; i < rows; i++) {
        const sequence *reply = &open[i]->reply->sequence;
        h->tokens[i] = reply->tokens[reply->token_count + open[i]->made - 1];
        s.shortlist = max64(s.shortlist, shortlist_length(reply->tokens, reply->token_count,
                                                          h->model->vocabulary, h->logits_price));
        sequences[i] = next_row_of(h, open[i]);
        outputs[i] = draft_sampler_ask(&h->sampler, open[i], i);
        outputs[i].row = i;
        outputs[i].hidden = row_of(h, h->expected, i);
    }
    TRY(run(h, &s, results, error));
    draft_sampler_note_time(&h->sampler, h->step_clock() - start);
    *count = 0;
    for (int32_t i = 0; i < rows; i++) {
        draft_order *order = open[i];
        if (!draft_sampler_take(&h->sampler, order, &results[i]) || order->made == order->wanted ||
            job_stops_at(order->reply->job, results[i].token))
            continue;
        copy_row(h, row_of(h, h->rows, *count), outputs[i].hidden);
        open[(*count)++] = order;
    }
    return LATHE_OK;
}

lathe_status head_drafter_propose(head_drafter *h, draft_order *orders, int32_t count,
                                  lathe_error *error) {
    draft_order *open[DRAFTER_MAX_REPLIES];
    for (int32_t i = 0; i < count; i++) {
        open[i] = &orders[i];
        copy_row(h, row_of(h, h->rows, i), orders[i].reply->drafting.features);
    }
    while (count > 0) TRY(draft_once(h, open, &count, error));
    return LATHE_OK;
}
