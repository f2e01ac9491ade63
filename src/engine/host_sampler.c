#include "engine/host_sampler.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "base/common.h"
#include "plan/sampling.h"

enum { MIROSTAT_FITTED_TOKENS = 100 };

typedef struct candidate {
    lathe_token token;
    float score;  /* its logit, after adjustments */
    float weight; /* in proportion to its probability */
    float key;    /* by which a sampler ranks it, lowest first */
} candidate;

struct host_sampler {
    const lathe_request *request;
    int32_t vocabulary;
    float *logits;         /* [vocabulary] */
    float *scores;         /* [2 * vocabulary], as sample_row's scratch too */
    candidate *candidates; /* [vocabulary], in no order */
    int32_t count;
    double most_surprise; /* Mirostat's mu, in bits */
};

host_sampler *host_sampler_create(const lathe_request *request, int32_t vocabulary) {
    host_sampler *h = malloc(sizeof *h);
    if (!h) return NULL;
    *h = (host_sampler){.request = request,
                        .vocabulary = vocabulary,
                        .logits = malloc((size_t)vocabulary * sizeof *h->logits),
                        .scores = malloc(2 * (size_t)vocabulary * sizeof *h->scores),
                        .candidates = malloc((size_t)vocabulary * sizeof *h->candidates),
                        .most_surprise = 2.0 * request->mirostat_tau};
    if (h->logits && h->scores && h->candidates) return h;
    host_sampler_free(h);
    return NULL;
}

void host_sampler_free(host_sampler *h) {
    if (!h) return;
    free(h->logits);
    free(h->scores);
    free(h->candidates);
    free(h);
}

float *host_sampler_logits(host_sampler *h) { return h->logits; }

/* ---- Candidates ---- */

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

/* Gives the likeliest a weight of 1, and drops those whose weight vanishes. */
static void weigh(host_sampler *h, float temperature) {
    float largest = -INFINITY;
    for (int32_t i = 0; i < h->count; i++)
        if (h->candidates[i].score > largest) largest = h->candidates[i].score;
    int32_t kept = 0;
    for (int32_t i = 0; i < h->count; i++) {
        candidate each = h->candidates[i];
        each.weight = each.score == largest ? 1 : expf((each.score - largest) / temperature);
        if (each.weight > 0) h->candidates[kept++] = each;
    }
    h->count = kept;
}

static double total_weight(const host_sampler *h) {
    double total = 0;
    for (int32_t i = 0; i < h->count; i++) total += h->candidates[i].weight;
    return total;
}

static void keep_weights(host_sampler *h, float least, float most) {
    int32_t kept = 0;
    for (int32_t i = 0; i < h->count; i++)
        if (h->candidates[i].weight >= least && h->candidates[i].weight <= most)
            h->candidates[kept++] = h->candidates[i];
    h->count = kept;
}

static float largest_weight(const host_sampler *h) {
    float largest = 0;
    for (int32_t i = 0; i < h->count; i++)
        if (h->candidates[i].weight > largest) largest = h->candidates[i].weight;
    return largest;
}

/* Moves to the front the fewest of lowest key that number `target` or, `by_weight`, weigh as much,
 * with their ties. Returns how many they are. A quickselect, as sorting a row would take longer
 * than a small model's step. */
static int32_t select_lowest(host_sampler *h, double target, bool by_weight) {
    candidate *all = h->candidates;
    int32_t taken = 0, end = h->count;
    while (taken < end) {
        float pivot =
            all[taken + (int32_t)(sampling_uniform(0, end) * (float)(end - taken - 1))].key;
        int32_t equals = taken, greater = end;
        double below = 0, equal = 0;
        for (int32_t i = taken; i < greater;) {
            double amount = by_weight ? all[i].weight : 1;
            if (all[i].key < pivot)
                below += amount, swap(&all[equals++], &all[i++]);
            else if (all[i].key > pivot)
                swap(&all[--greater], &all[i]);
            else
                equal += amount, i++;
        }
        if (below >= target && equals > taken) {
            end = equals;
            continue;
        }
        taken = greater;
        target -= below + equal;
        if (target <= 0) break;
    }
    return taken;
}

static void key_by_score(host_sampler *h) {
    for (int32_t i = 0; i < h->count; i++) h->candidates[i].key = -h->candidates[i].score;
}

static int32_t select_likeliest(host_sampler *h, double count) {
    key_by_score(h);
    return select_lowest(h, count, false);
}

/* Keeps those of lowest key that have `share` of the weight, or else `min_keep` of them. */
static void keep_share(host_sampler *h, float share) {
    int32_t kept = select_lowest(h, share * total_weight(h), true);
    h->count = kept < h->request->min_keep ? select_lowest(h, h->request->min_keep, false) : kept;
}

static int32_t count_weights(const host_sampler *h, float least, float most) {
    int32_t count = 0;
    for (int32_t i = 0; i < h->count; i++)
        count += h->candidates[i].weight >= least && h->candidates[i].weight <= most;
    return count;
}

static const candidate *draw(const host_sampler *h, uint64_t bits) {
    const candidate *winner = h->candidates;
    float best = 0;
    for (const candidate *each = h->candidates; each < h->candidates + h->count; each++) {
        float u = sampling_uniform(bits, each->token);
        if (each->weight < best * (1 - u)) continue; /* as -log(u) >= 1 - u */
        float merit = each->weight / -logf(u);
        if (merit > best) best = merit, winner = each;
    }
    return winner;
}

/* ---- Cuts ---- */

/* Top-n-sigma (Tang et al., 2024): keeps the scores within so many deviations of the best. */
static void keep_near_best(host_sampler *h, float deviations) {
    double mean = 0, squares = 0, best = -INFINITY;
    for (int32_t i = 0; i < h->count; i++) {
        mean += h->candidates[i].score;
        if (h->candidates[i].score > best) best = h->candidates[i].score;
    }
    mean /= h->count;
    for (int32_t i = 0; i < h->count; i++)
        squares += (h->candidates[i].score - mean) * (h->candidates[i].score - mean);
    double least = best - deviations * sqrt(squares / h->count);
    int32_t kept = 0;
    for (int32_t i = 0; i < h->count; i++)
        if (!(h->candidates[i].score < least)) h->candidates[kept++] = h->candidates[i];
    h->count = kept;
}

static void keep_likely(host_sampler *h, float min_p) {
    float least = min_p * largest_weight(h);
    if (count_weights(h, least, 1) < h->request->min_keep)
        h->count = select_likeliest(h, h->request->min_keep);
    else
        keep_weights(h, least, 1);
}

/* Typical sampling (Meister et al., 2022): keeps the tokens whose surprise is nearest to the
 * entropy. The total weight cancels out. */
static void keep_typical(host_sampler *h, float share) {
    double total = total_weight(h), mean = 0;
    for (candidate *each = h->candidates; each < h->candidates + h->count; each++) {
        each->key = logf(each->weight);
        mean += each->key * (each->weight / total);
    }
    for (int32_t i = 0; i < h->count; i++)
        h->candidates[i].key = fabsf(h->candidates[i].key - (float)mean);
    keep_share(h, share);
}

/* Of the tokens that are at least as probable as `threshold`, only the least likely stays. */
static void exclude_top_choices(host_sampler *h, float threshold) {
    float least = (float)(threshold * total_weight(h)), last_choice = INFINITY;
    for (int32_t i = 0; i < h->count; i++)
        if (h->candidates[i].weight >= least)
            last_choice = fminf(last_choice, h->candidates[i].weight);
    if (count_weights(h, 0, last_choice) >= h->request->min_keep) keep_weights(h, 0, last_choice);
}

/* A dynamic one rises with the candidates' entropy, as a share of the most that it could be. */
static void apply_temperature(host_sampler *h) {
    const lathe_request *request = h->request;
    double temperature = request->temperature, range = request->dynatemp_range;
    if (range > 0 && h->count > 1) {
        double most_entropy = log(h->count), entropy = 0;
        weigh(h, 1);
        double total = total_weight(h), lowest = fmax(temperature - range, 0);
        for (int32_t i = 0; i < h->count; i++)
            entropy -= h->candidates[i].weight / total * log(h->candidates[i].weight / total);
        temperature = lowest + (temperature + range - lowest) *
                                   pow(entropy / most_entropy, request->dynatemp_exponent);
    }
    weigh(h, fmaxf((float)temperature, FLT_MIN));
}

static lathe_token draw_truncated(host_sampler *h, const sampling *settings) {
    const lathe_request *request = h->request;
    if (request->top_n_sigma > 0) keep_near_best(h, request->top_n_sigma);
    if (settings->top_k > 0) h->count = select_likeliest(h, settings->top_k);
    if (settings->temperature_last)
        weigh(h, 1);
    else
        apply_temperature(h);
    if (request->typical_p < 1) keep_typical(h, request->typical_p);
    if (settings->top_p < 1) {
        key_by_score(h);
        keep_share(h, settings->top_p);
    }
    if (settings->min_p > 0) keep_likely(h, settings->min_p);
    /* The noise of a token that does not exist is independent of the others'. */
    if (request->xtc_threshold <= 0.5F &&
        sampling_uniform(settings->draw, h->vocabulary) < request->xtc_probability)
        exclude_top_choices(h, request->xtc_threshold);
    if (settings->temperature_last) apply_temperature(h);
    return draw(h, settings->draw)->token;
}

/* ---- Mirostat (Basu et al., 2021) ---- */

static int compare_keys(const void *a, const void *b) {
    float first = ((const candidate *)a)->key, second = ((const candidate *)b)->key;
    return (first > second) - (first < second);
}

/* Fits Zipf's law to the likeliest tokens, and gives the top-k that would bound the surprise. */
static double mirostat_top_k(host_sampler *h) {
    int32_t fitted = select_likeliest(h, MIROSTAT_FITTED_TOKENS);
    qsort(h->candidates, (size_t)fitted, sizeof *h->candidates, compare_keys);
    double products = 0, squares = 0;
    for (int32_t i = 1; i < min64(fitted, MIROSTAT_FITTED_TOKENS); i++) {
        double rank_step = log((i + 1.0) / i);
        products += rank_step * log((double)h->candidates[i - 1].weight / h->candidates[i].weight);
        squares += rank_step * rank_step;
    }
    double exponent = squares > 0 ? products / squares : 0, excess = exponent - 1;
    double k =
        pow(excess * exp2(h->most_surprise) / (1 - pow(h->vocabulary, -excess)), 1 / exponent);
    return k >= 1 ? floor(k) : 1;
}

static lathe_token draw_by_mirostat(host_sampler *h, const sampling *settings) {
    weigh(h, settings->temperature);
    if (h->request->mirostat == 1)
        h->count = select_likeliest(h, mirostat_top_k(h));
    else
        keep_weights(h, (float)fmin(exp2(-h->most_surprise) * total_weight(h), 1), 1);
    const candidate *chosen = draw(h, settings->draw);
    double surprise = -log2(chosen->weight / total_weight(h));
    h->most_surprise -= h->request->mirostat_eta * (surprise - h->request->mirostat_tau);
    return chosen->token;
}

void host_sampler_draw(host_sampler *h, const step_output *output, step_result *result) {
    sampling_adjust(&output->sampling, h->logits, h->vocabulary, h->scores);
    h->count = 0;
    for (lathe_token token = 0; token < h->vocabulary; token++)
        if (h->scores[token] > -INFINITY)
            h->candidates[h->count++] = (candidate){.token = token, .score = h->scores[token]};
    if (h->count <= 1) return; /* a forced token, which must not move Mirostat's bound either */
    result->token =
        (h->request->mirostat ? draw_by_mirostat : draw_truncated)(h, &output->sampling);
    if (!output->want_logprob) return;
    step_output scored = {
        .want_logprob = true, .target = result->token, .top_count = output->top_count};
    sample_row(&scored, h->logits, h->vocabulary, h->scores, result);
}
