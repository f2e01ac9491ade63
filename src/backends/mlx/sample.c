/* plan/sampling.h as a graph over all of a step's outputs, [outputs, vocabulary]. A stage that no
 * output asks for is left out, so greedy decoding pays for one maximum. */
#include <math.h>
#include <stddef.h>
#include <string.h>

#include "backends/mlx/runner.h"
#include "base/common.h"

typedef struct batch {
    const step_output *outputs;
    int32_t count, vocabulary;
    int32_t most_adjustments, most_top;
    bool masks, draws, cuts_by_rank, cuts_by_share, cuts_first;
    bool wants_logprobs, wants_logits, wants_hidden;
} batch;

static const float LEAST_TEMPERATURE = 0x1p-126F;

static bool is_drawn(const step_output *output) {
    return output->sample && output->sampling.temperature >= LEAST_TEMPERATURE;
}

static int32_t kept_by_rank(const batch *b, const step_output *output) {
    int32_t k = output->sampling.top_k;
    return k > 0 && k < b->vocabulary ? k : b->vocabulary;
}

static batch survey(const runner *r, const step *s) {
    batch b = {s->outputs, s->output_count, .vocabulary = r->plan->ops[r->plan->logits].width};
    for (const step_output *o = b.outputs; o < b.outputs + b.count; o++) {
        if (o->sample)
            b.most_adjustments = (int32_t)max64(b.most_adjustments, o->sampling.adjustment_count);
        b.most_top = (int32_t)min64(max64(b.most_top, o->top_count), b.vocabulary);
        b.masks |= o->sample && o->sampling.allowed;
        b.draws |= is_drawn(o);
        b.cuts_by_rank |= is_drawn(o) && kept_by_rank(&b, o) < b.vocabulary;
        b.cuts_by_share |= is_drawn(o) && o->sampling.top_p < 1;
        b.cuts_first |= is_drawn(o) && o->sampling.temperature_last;
        b.wants_logprobs |= o->want_logprob || o->top_count > 0;
        b.wants_logits |= o->logits != NULL;
        b.wants_hidden |= o->hidden != NULL;
    }
    return b;
}

/* [outputs, 1]: one field of each output. */
static mx_array *column_of(const batch *b, mx_type type, size_t offset) {
    mx_array *column = mx_empty(type, SHAPE(b->count, 1));
    uint8_t *data = mx_data(column);
    size_t bytes = mx_type_bytes(type);
    for (int32_t i = 0; data && i < b->count; i++)
        memcpy(data + i * bytes, (const uint8_t *)&b->outputs[i] + offset, bytes);
    return column;
}

#define COLUMN(b, type, field) column_of((b), (type), offsetof(step_output, field))

static mx_array *number(float value) { return mx_scalar(MX_F32, value); }

/* ---- Sums. One float that ran along a whole row would lose the many small weights. ---- */

enum { RUN = 256 };

/* [outputs, runs, RUN] */
static mx_array *in_runs(const batch *b, const mx_array *weights) {
    int32_t zeros = (int32_t)round_up(b->vocabulary, RUN) - b->vocabulary;
    return mx_reshape(mx_pad_columns(weights, zeros), SHAPE(b->count, -1, RUN));
}

static mx_array *total_of(const batch *b, const mx_array *weights) {
    return mx_unary(MX_ROW_SUM, mx_sum(in_runs(b, weights), -1));
}

static mx_array *running_sums_of(const batch *b, const mx_array *weights) {
    mx_array *within = mx_unary(MX_ROW_RUNNING_SUM, in_runs(b, weights));
    mx_array *totals = mx_reshape(mx_slice(within, -1, RUN - 1, 1), SHAPE(b->count, -1));
    mx_array *before = mx_binary(MX_SUBTRACT, mx_unary(MX_ROW_RUNNING_SUM, totals), totals);
    mx_array *sums = mx_binary(MX_ADD, within, mx_reshape(before, SHAPE(b->count, -1, 1)));
    return mx_slice(mx_reshape(sums, SHAPE(b->count, -1)), -1, 0, b->vocabulary);
}

/* ---- Adjustments and masks ---- */

static mx_array *adjusted(mx_array *const *in) {
    mx_array *logit = in[0], *penalty = in[1], *bias = in[2];
    mx_array *penalised =
        mx_where(mx_binary(MX_GREATER, logit, number(0)), mx_binary(MX_DIVIDE, logit, penalty),
                 mx_binary(MX_MULTIPLY, logit, penalty));
    return mx_binary(MX_ADD, penalised, bias);
}

/* A short list is filled up with its last entry, and an empty one with no change to token 0. */
static mx_array *adjust(const batch *b, mx_array *logits) {
    mx_shape shape = SHAPE(b->count, b->most_adjustments);
    mx_array *tokens = mx_empty(MX_I32, shape);
    mx_array *penalties = mx_empty(MX_F32, shape), *biases = mx_empty(MX_F32, shape);
    lathe_token *token = mx_data(tokens);
    float *penalty = mx_data(penalties), *bias = mx_data(biases);
    if (!token || !penalty || !bias) return NULL;
    for (const step_output *o = b->outputs; o < b->outputs + b->count; o++) {
        logit_adjustment change = {.penalty = 1};
        for (int32_t i = 0; i < b->most_adjustments; i++) {
            if (o->sample && i < o->sampling.adjustment_count) change = o->sampling.adjustments[i];
            *token++ = change.token;
            *penalty++ = change.penalty;
            *bias++ = change.bias;
        }
    }
    mx_array *scores = FUSED(adjusted, mx_take_columns(logits, tokens), penalties, biases);
    scores = mx_where(mx_unary(MX_IS_NAN, scores), number(-INFINITY), scores);
    return mx_put_columns(logits, tokens, scores);
}

static mx_array *mask(const batch *b, mx_array *scores) {
    int32_t words = (int32_t)divide_up(b->vocabulary, 32);
    mx_array *masks = mx_empty(MX_U32, SHAPE(b->count, words, 1));
    uint32_t *word = mx_data(masks);
    for (const step_output *o = b->outputs; word && o < b->outputs + b->count; o++)
        for (int32_t i = 0; i < words; i++)
            *word++ = o->sample && o->sampling.allowed ? o->sampling.allowed[i] : UINT32_MAX;
    mx_array *bits = mx_binary(MX_AND, mx_binary(MX_SHIFT_RIGHT, masks, mx_range(MX_U32, 0, 32)),
                               mx_scalar(MX_U32, 1));
    bits = mx_slice(mx_reshape(bits, SHAPE(b->count, -1)), -1, 0, b->vocabulary);
    return mx_where(bits, scores, number(-INFINITY));
}

/* ---- Drawing ---- */

/* Of inputs score, largest score, temperature and least score. */
static mx_array *weight_of(mx_array *const *in) {
    mx_array *below = mx_binary(MX_SUBTRACT, in[0], in[1]);
    return mx_where(mx_binary(MX_AT_LEAST, in[0], in[3]),
                    mx_unary(MX_EXP, mx_binary(MX_DIVIDE, below, in[2])), number(0));
}

static mx_array *shifted(mx_array *bits, float count) {
    return mx_binary(MX_SHIFT_RIGHT, bits, mx_scalar(MX_U64, count));
}

static mx_array *stirred(mx_array *bits, float count) {
    return mx_binary(MX_XOR, bits, shifted(bits, count));
}

enum {
    IN_WEIGHT,
    IN_CUT_WEIGHT,
    IN_LEAST,
    IN_DRAW,
    IN_ORDINAL,
    IN_FACTORS,
    IN_COUNT = IN_FACTORS + 3
};

/* The largest logit - log(-log(u)) is the largest weight / -log(u); u is sampling_uniform. */
static mx_array *merit_of(mx_array *const *in) {
    mx_array *const *factors = in + IN_FACTORS;
    mx_array *bits =
        mx_binary(MX_ADD, in[IN_DRAW], mx_binary(MX_MULTIPLY, factors[0], in[IN_ORDINAL]));
    bits = mx_binary(MX_MULTIPLY, stirred(bits, 30), factors[1]);
    bits = mx_binary(MX_MULTIPLY, stirred(bits, 27), factors[2]);
    mx_array *whole = mx_cast(mx_cast(shifted(stirred(bits, 31), 41), MX_U32), MX_F32);
    mx_array *u = mx_binary(MX_DIVIDE, mx_binary(MX_ADD, whole, number(0.5F)), number(0x1p23F));
    mx_array *merit = mx_binary(MX_DIVIDE, in[IN_WEIGHT], mx_unary(MX_ABS, mx_unary(MX_LOG, u)));
    return mx_where(mx_binary(MX_AT_LEAST, in[IN_CUT_WEIGHT], in[IN_LEAST]), merit, number(0));
}

/* [outputs, 1]: the score of the last token that top-k keeps, from scores in falling order. */
static mx_array *least_by_rank(const batch *b, const mx_array *ranked) {
    mx_array *lasts = mx_empty(MX_I32, SHAPE(b->count, 1));
    int32_t *last = mx_data(lasts);
    for (int32_t i = 0; last && i < b->count; i++) last[i] = kept_by_rank(b, &b->outputs[i]) - 1;
    return mx_take_columns(ranked, lasts);
}

/* [outputs, 1]: the weight of the last token that top-p keeps, from weights in falling order. */
static mx_array *least_by_share(const batch *b, const mx_array *weights) {
    mx_array *share = COLUMN(b, MX_F32, sampling.top_p);
    mx_array *sums = running_sums_of(b, weights);
    mx_array *wanted = mx_binary(MX_MULTIPLY, share, mx_slice(sums, -1, b->vocabulary - 1, 1));
    mx_array *least =
        mx_unary(MX_ROW_MAX, mx_where(mx_binary(MX_AT_LEAST, sums, wanted), weights, number(0)));
    return mx_where(mx_binary(MX_AT_LEAST, share, number(1)), number(0), least);
}

/* [outputs, 1]: the temperature at which top-p and min-p judge the weights. */
static mx_array *cut_temperatures(const batch *b) {
    mx_array *column = mx_empty(MX_F32, SHAPE(b->count, 1));
    float *each = mx_data(column);
    for (const step_output *o = b->outputs; each && o < b->outputs + b->count; o++)
        *each++ = o->sampling.temperature_last ? 1 : o->sampling.temperature;
    return column;
}

/* Of inputs drawn token, likeliest token, temperature, least temperature, largest score and
 * infinity. The two constants are inputs because a GPU's formulas get theirs as rounded text. */
static mx_array *drawn_or_likeliest(mx_array *const *in) {
    mx_array *if_finite = mx_where(mx_binary(MX_GREATER, in[5], in[4]), in[0], in[1]);
    return mx_where(mx_binary(MX_AT_LEAST, in[2], in[3]), if_finite, in[1]);
}

static mx_array *draw(const batch *b, mx_array *scores, mx_array *largest, mx_array *likeliest) {
    static const uint64_t factors[] = {0x9e3779b97f4a7c15U, 0xbf58476d1ce4e5b9U,
                                       0x94d049bb133111ebU};
    mx_array *temperature = COLUMN(b, MX_F32, sampling.temperature);
    mx_array *cut_temperature = b->cuts_first ? cut_temperatures(b) : temperature;
    mx_array *least_score = number(-INFINITY), *least_weight = COLUMN(b, MX_F32, sampling.min_p);
    if (b->cuts_by_rank || b->cuts_by_share) {
        mx_array *ranked = mx_unary(MX_NEGATE, mx_unary(MX_ROW_SORT, mx_unary(MX_NEGATE, scores)));
        least_score = least_by_rank(b, ranked);
        if (b->cuts_by_share) {
            mx_array *falling = FUSED(weight_of, ranked, largest, cut_temperature, least_score);
            least_weight = mx_binary(MX_MAX, least_weight, least_by_share(b, falling));
        }
    }
    mx_array *weights = FUSED(weight_of, scores, largest, temperature, least_score);
    mx_array *cut_weights =
        b->cuts_first ? FUSED(weight_of, scores, largest, cut_temperature, least_score) : weights;
    mx_array *in[IN_COUNT] = {[IN_WEIGHT] = weights,
                              [IN_CUT_WEIGHT] = cut_weights,
                              [IN_LEAST] = mx_binary(MX_MIN, least_weight, number(1)),
                              [IN_DRAW] = COLUMN(b, MX_U64, sampling.draw),
                              [IN_ORDINAL] = mx_range(MX_U64, 1, b->vocabulary + 1)};
    for (size_t i = 0; i < COUNT_OF(factors); i++)
        in[IN_FACTORS + i] = mx_copy_of(MX_U64, SHAPE(1), &factors[i]);
    mx_array *drawn = mx_unary(MX_ROW_ARGMAX, mx_fuse(merit_of, in, IN_COUNT));
    return FUSED(drawn_or_likeliest, drawn, likeliest, temperature, number(LEAST_TEMPERATURE),
                 largest, number(INFINITY));
}

/* ---- Results ---- */

static void build(const runner *r, const batch *b, mx_array *out[READINGS]) {
    mx_array *logits = mx_cast(r->values[r->plan->logits], MX_F32), *scores = logits;
    if (b->most_adjustments) scores = adjust(b, scores);
    if (b->masks) scores = mask(b, scores);
    out[READ_LARGEST_LOGIT] = mx_unary(MX_ROW_MAX, logits);
    out[READ_LARGEST_SCORE] =
        scores == logits ? out[READ_LARGEST_LOGIT] : mx_unary(MX_ROW_MAX, scores);
    out[READ_TOKEN] = mx_unary(MX_ROW_ARGMAX, scores);
    if (b->draws) out[READ_TOKEN] = draw(b, scores, out[READ_LARGEST_SCORE], out[READ_TOKEN]);
    if (b->wants_logprobs)
        out[READ_TOTAL] = total_of(
            b, FUSED(weight_of, logits, out[READ_LARGEST_LOGIT], number(1), number(-INFINITY)));
    if (b->most_top)
        out[READ_TOP_TOKENS] =
            mx_slice(mx_unary(MX_ROW_ARGSORT, mx_unary(MX_NEGATE, logits)), -1, 0, b->most_top);
    if (b->wants_logits || b->wants_logprobs) out[READ_LOGITS] = logits;
    if (b->wants_hidden) out[READ_HIDDEN] = mx_cast(r->values[r->plan->hidden], MX_F32);
}

static step_result result_of(const batch *b, const void *const data[READINGS], int32_t index) {
    const step_output *output = &b->outputs[index];
    float largest = ((const float *)data[READ_LARGEST_LOGIT])[index];
    float largest_score = ((const float *)data[READ_LARGEST_SCORE])[index];
    if (!isfinite(largest) || (output->sample && largest_score == -INFINITY))
        return (step_result){.not_finite = true};
    const lathe_token *chosen = data[READ_TOKEN];
    step_result result = {.token = output->sample ? chosen[index] : output->target};
    if (!output->want_logprob && output->top_count == 0) return result;
    const float *logits = (const float *)data[READ_LOGITS] + (int64_t)index * b->vocabulary;
    float log_total = logf(((const float *)data[READ_TOTAL])[index]);
    if (output->want_logprob) result.logprob = logits[result.token] - largest - log_total;
    for (int32_t i = 0; i < output->top_count; i++) {
        lathe_token token =
            i < b->most_top ? ((const lathe_token *)data[READ_TOP_TOKENS])[index * b->most_top + i]
                            : -1;
        result.top[i] =
            (lathe_logprob){token, token < 0 ? -INFINITY : logits[token] - largest - log_total};
    }
    return result;
}

static void copy_row(float *to, const float *rows, int64_t index, int32_t width) {
    if (to && rows) memcpy(to, rows + index * width, width * sizeof *to);
}

void sample_start(const runner *r, mx_array *held[READINGS]) {
    batch b = survey(r, r->step);
    mx_array *built[READINGS] = {0};
    build(r, &b, built);
    for (reading i = 0; i < READINGS; i++) {
        if (!built[i]) continue;
        mx_hold(&held[i], mx_contiguous(built[i]));
        mx_want(held[i]);
    }
    mx_start();
}

void sample_read(runner *r, const step *s, mx_array *held[READINGS], step_result *results) {
    batch b = survey(r, s);
    const void *data[READINGS] = {0};
    /* The first is read last: if it is there, MLX has not failed. */
    for (int i = READINGS - 1; i >= 0; i--) data[i] = held[i] ? mx_data(held[i]) : NULL;
    for (int32_t i = 0; data[0] && i < b.count; i++) {
        results[i] = result_of(&b, data, i);
        r->sampled[i] = results[i].token;
        copy_row(b.outputs[i].logits, data[READ_LOGITS], i, b.vocabulary);
        copy_row(b.outputs[i].hidden, data[READ_HIDDEN], i, r->plan->ops[r->plan->hidden].width);
    }
    for (reading i = 0; i < READINGS; i++) mx_hold(&held[i], NULL);
}
