/* A row can hold 150,000 logits and is sampled for every token, so nothing here sorts it. Loops
 * over a whole row run LANES at a time and without branches, which compilers turn into vectors. */
#include "plan/sampling.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/half.h"

enum {
    LANES = 8,
    CHUNK = 128, /* a search skips a chunk whose largest value is too small */
    DIGIT_BITS = 11,
    DIGITS = 1 << DIGIT_BITS,
};

/* ---- Passes over a row ---- */

static inline float larger(float a, float b) { return a > b ? a : b; }

static float chunk_largest(const float *row, int32_t start, int32_t length) {
    float largest = -INFINITY;
    if (length - start < CHUNK) {
        for (int32_t i = start; i < length; i++) largest = larger(largest, row[i]);
        return largest;
    }
    const float *chunk = row + start;
    float halves[CHUNK / 2];
    for (int i = 0; i < CHUNK / 2; i++) halves[i] = larger(chunk[i], chunk[CHUNK / 2 + i]);
    for (int i = 0; i < CHUNK / 4; i++) halves[i] = larger(halves[i], halves[CHUNK / 4 + i]);
    for (int i = 0; i < CHUNK / 8; i++) halves[i] = larger(halves[i], halves[CHUNK / 8 + i]);
    for (int i = 0; i < CHUNK / 16; i++) halves[i] = larger(halves[i], halves[CHUNK / 16 + i]);
    for (int i = 0; i < CHUNK / 32; i++) halves[i] = larger(halves[i], halves[CHUNK / 32 + i]);
    for (int i = 0; i < CHUNK / 32; i++) largest = larger(largest, halves[i]);
    return largest;
}

static bool holds_nan(const float *row, int32_t length) {
    int32_t found = 0, at = 0;
    for (; at + CHUNK <= length; at += CHUNK)
        for (int i = 0; i < CHUNK / 2; i++)
            found |= -isunordered(row[at + i], row[at + CHUNK / 2 + i]);
    for (; at < length; at++) found |= isnan(row[at]);
    return found != 0;
}

/* The lowest token among the largest values. */
static lathe_token find_largest(const float *row, int32_t length) {
    float largest = -INFINITY;
    lathe_token token = 0;
    for (int32_t start = 0; start < length; start += CHUNK) {
        float value = chunk_largest(row, start, length);
        if (value <= largest) continue;
        largest = value;
        token = start;
    }
    while (row[token] < largest) token++;
    return token;
}

/* Copies the values that reach `least` to `kept`, and counts them. */
static int32_t keep_from(const float *row, int32_t length, float least, float *kept) {
    int32_t count = 0;
    for (int32_t start = 0; start < length; start += CHUNK) {
        if (chunk_largest(row, start, length) < least) continue;
        for (int64_t i = start, end = min64(start + CHUNK, length); i < end; i++) {
            kept[count] = row[i];
            count += row[i] >= least;
        }
    }
    return count;
}

/* e^x for x <= 0, to two units in the last place; 0 if that would be tiny, or if not `wanted`. */
static inline float exp_of_negative(float x, bool wanted) {
    uint32_t keep = -(uint32_t)(wanted & (x > -80.0F));
    x = float_from_bits(float_bits(x) & keep);
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    float shifted = x * (float)M_LOG2E + rounder;
    float power = shifted - rounder;
    float r = x - power * 0x1.62e4p-1F - power * 0x1.7f7d1cp-20F; /* ln 2, in two parts */
    float r2 = r * r;
    float tail =
        (0.5F + r * (1 / 6.0F)) + r2 * ((1 / 24.0F + r * (1 / 120.0F)) + r2 * (1 / 720.0F));
    float series = 1.0F + (r + r2 * tail);
    return float_from_bits((float_bits(series) + (float_bits(shifted) << 23)) & keep);
}

/* weights = e^((scores - largest) * sharpness), or 0 for scores under `least`. Returns their sum.
 */
static double weigh(const float *restrict scores, int32_t length, float largest, float sharpness,
                    float least, float *restrict weights) {
    double total = 0;
    int32_t at = 0;
    for (; at + CHUNK <= length; at += CHUNK) {
        if (chunk_largest(scores, at, length) < least) {
            memset(weights + at, 0, CHUNK * sizeof *weights);
            continue;
        }
        for (int i = 0; i < CHUNK; i++)
            weights[at + i] =
                exp_of_negative((scores[at + i] - largest) * sharpness, scores[at + i] >= least);
        float sums[LANES] = {0};
        for (int run = at; run < at + CHUNK; run += LANES)
            for (int i = 0; i < LANES; i++) sums[i] += weights[run + i];
        for (int i = 0; i < LANES; i++) total += sums[i];
    }
    for (; at < length; at++) {
        weights[at] = exp_of_negative((scores[at] - largest) * sharpness, scores[at] >= least);
        total += weights[at];
    }
    return total;
}

/* ---- Cutoffs ---- */

/* Rises with the value; both zeros get one key. */
static inline uint32_t digit_of(float value, int shift) {
    uint32_t bits = float_bits(value + 0.0F);
    uint32_t key = bits ^ (-(bits >> 31) | 0x80000000U);
    return key >> shift & (DIGITS - 1);
}

/* The largest value such that those at or above it number `target` or, `by_sum`, add up to it.
 * A radix selection: each pass settles one digit and drops the values that differ in it. */
static float find_cutoff(float *values, int32_t count, double target, bool by_sum) {
    static const int shifts[] = {32 - DIGIT_BITS, 32 - 2 * DIGIT_BITS, 0};
    for (size_t pass = 0; pass < COUNT_OF(shifts) && count > 1; pass++) {
        double amounts[DIGITS] = {0};
        for (int32_t i = 0; i < count; i++)
            amounts[digit_of(values[i], shifts[pass])] += by_sum ? values[i] : 1.0F;
        uint32_t chosen = 0;
        double passed = 0, above = 0;
        for (uint32_t digit = DIGITS; digit-- > 0;) {
            if (amounts[digit] == 0) continue;
            chosen = digit;
            above = passed;
            passed += amounts[digit];
            if (passed >= target) break;
        }
        target -= above;
        int32_t kept = 0;
        for (int32_t i = 0; i < count; i++) {
            values[kept] = values[i];
            kept += digit_of(values[i], shifts[pass]) == chosen;
        }
        count = kept;
    }
    return values[0];
}

static float top_k_cutoff(const float *scores, int32_t length, int32_t k, float *scratch) {
    if (k <= 0 || k >= length) return -INFINITY;
    /* At least k scores reach the k-th largest of the chunks' maxima. */
    float bound = -INFINITY;
    if (k <= length / CHUNK) {
        int32_t chunks = 0;
        for (int32_t start = 0; start < length; start += CHUNK)
            scratch[chunks++] = chunk_largest(scores, start, length);
        bound = find_cutoff(scratch, chunks, k, false);
    }
    return find_cutoff(scratch, keep_from(scores, length, bound, scratch), k, false);
}

static float top_p_cutoff(const float *weights, int32_t length, double total, float p,
                          float *scratch) {
    if (p >= 1) return 0;
    if (p <= 0) return 1;
    /* Weights under this bound together hold less than the share that is left out. */
    float bound = (float)(0.99 * (1.0 - p) * total / length);
    return find_cutoff(scratch, keep_from(weights, length, bound, scratch), p * total, true);
}

/* ---- Choosing ---- */

/* The largest logit - log(-log(u)) is the largest weight / -log(u). As -log(u) >= 1 - u >= 2^-24,
 * few tokens need the logarithm, and most not even the hash. */
static lathe_token draw_token(const float *weights, int32_t length, float least, uint64_t draw,
                              lathe_token likeliest) {
    lathe_token winner = likeliest;
    float best = weights[winner] / -logf(sampling_uniform(draw, winner));
    least = larger(least, best * 0x1p-24F);
    for (int32_t start = 0; start < length; start += CHUNK) {
        if (chunk_largest(weights, start, length) < least) continue;
        for (lathe_token t = start, end = (lathe_token)min64(start + CHUNK, length); t < end; t++) {
            float u = sampling_uniform(draw, t);
            if (weights[t] < best * (1 - u) || weights[t] < least) continue;
            float merit = weights[t] / -logf(u);
            if (merit <= best) continue;
            best = merit;
            winner = t;
        }
    }
    return winner;
}

/* Raises the weights that reach `least` to a power, and drops the rest. */
static void sharpen(float *weights, int32_t length, float least, float power) {
    for (int32_t start = 0; start < length; start += CHUNK) {
        int64_t end = min64(start + CHUNK, length);
        if (chunk_largest(weights, start, length) < least) {
            memset(weights + start, 0, (size_t)(end - start) * sizeof *weights);
            continue;
        }
        for (int64_t i = start; i < end; i++)
            weights[i] = weights[i] < least ? 0 : powf(weights[i], power);
    }
}

void sampling_adjust(const sampling *settings, const float *logits, int32_t length, float *scores) {
    memcpy(scores, logits, (size_t)length * sizeof *scores);
    for (int32_t i = 0; i < settings->adjustment_count; i++) {
        const logit_adjustment *change = &settings->adjustments[i];
        float logit = logits[change->token];
        float score =
            (logit > 0 ? logit / change->penalty : logit * change->penalty) + change->bias;
        scores[change->token] = isnan(score) ? -INFINITY : score;
    }
    if (!settings->allowed) return;
    for (int32_t start = 0; start < length; start += 32) {
        uint32_t word = settings->allowed[start / 32];
        if (word == UINT32_MAX) continue;
        for (int64_t i = 0, count = min64(32, length - start); i < count; i++)
            scores[start + i] = word >> i & 1 ? scores[start + i] : -INFINITY;
    }
}

/* `likeliest` is that of the raw logits. Returns -1 if no token is left. */
static lathe_token choose(const sampling *settings, const float *logits, int32_t length,
                          lathe_token likeliest, float *scratch) {
    const float *scores = logits;
    if (settings->adjustment_count > 0 || settings->allowed) {
        sampling_adjust(settings, logits, length, scratch);
        scores = scratch;
        likeliest = find_largest(scores, length);
    }
    float largest = scores[likeliest];
    if (largest == -INFINITY) return -1;
    if (settings->temperature < 0x1p-126F || largest == INFINITY) return likeliest;

    float *weights = scratch + length;
    float least_score = top_k_cutoff(scores, length, settings->top_k, weights);
    float sharpness = 1 / settings->temperature;
    bool cuts_first = settings->temperature_last && (settings->top_p < 1 || settings->min_p > 0);
    double total = weigh(scores, length, largest, cuts_first ? 1 : sharpness, least_score, weights);
    float least_weight = top_p_cutoff(weights, length, total, settings->top_p, scratch);
    least_weight = larger(least_weight, settings->min_p);
    if (cuts_first) sharpen(weights, length, least_weight, sharpness);
    return draw_token(weights, length, cuts_first ? 0 : least_weight, settings->draw, likeliest);
}

/* ---- Log-probabilities ---- */

/* Likeliest first, the lower token first among equals. `logprob` is left holding the logit. */
static void list_top(const float *logits, int32_t length, int32_t count, lathe_logprob *top) {
    int32_t listed = 0;
    for (lathe_token token = 0; token < length; token++) {
        if (listed == count && logits[token] <= top[count - 1].logprob) continue;
        int32_t place = listed < count ? listed++ : count - 1;
        for (; place > 0 && top[place - 1].logprob < logits[token]; place--)
            top[place] = top[place - 1];
        top[place] = (lathe_logprob){token, logits[token]};
    }
    for (; listed < count; listed++) top[listed] = (lathe_logprob){-1, -INFINITY};
}

static void report_logprobs(const step_output *output, const float *logits, int32_t length,
                            float largest, float *scratch, step_result *result) {
    float log_total = (float)log(weigh(logits, length, largest, 1, -INFINITY, scratch));
    if (output->want_logprob) result->logprob = logits[result->token] - largest - log_total;
    if (output->top_count > 0) list_top(logits, length, output->top_count, result->top);
    for (int32_t i = 0; i < output->top_count; i++)
        result->top[i].logprob = result->top[i].logprob - largest - log_total;
}

void sample_row(const step_output *output, const float *logits, int32_t vocabulary, float *scratch,
                step_result *result) {
    if (output->logits) memcpy(output->logits, logits, (size_t)vocabulary * sizeof *logits);
    /* Token 0 stands in after a failure, as the next step may already name this result. */
    *result = (step_result){.not_finite = true};
    if (holds_nan(logits, vocabulary)) return;
    lathe_token likeliest = find_largest(logits, vocabulary);
    if (isinf(logits[likeliest])) return;
    result->token = output->target;
    if (output->sample) {
        lathe_token chosen = choose(&output->sampling, logits, vocabulary, likeliest, scratch);
        result->token = chosen < 0 ? 0 : chosen;
        if (chosen < 0) return;
    }
    result->not_finite = false;
    if (output->want_logprob || output->top_count > 0)
        report_logprobs(output, logits, vocabulary, logits[likeliest], scratch, result);
}
